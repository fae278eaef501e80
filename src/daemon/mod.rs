//! Wires a mount together: the FUSE session, the background threads and the control socket.

mod calibrate;
pub mod control;
mod ledger;
mod logging;
mod mount;
pub mod mounts;
mod optimizer;
mod settings;
mod status;

pub use mount::run;
pub use optimizer::Outcome;
pub use settings::{Budget, Settings};
pub use status::{Standing, Status, TableStatus};

/// Whether background `work` finished. A panic in it is logged by the hook, and costs only speed.
fn survives(work: impl FnOnce()) -> bool {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).is_ok()
}

/// An I/O error as a phrase, without the number that only repeats it.
pub fn cause(error: impl Into<std::io::Error>) -> String {
    let text = error.into().to_string();
    text.split(" (os error").next().unwrap_or_default().trim().replace('\n', " ")
}
