//! Wires a mount together: the FUSE session, the background threads, the control socket and
//! the web server.

mod calibrate;
pub mod control;
mod journal;
mod ledger;
mod logging;
mod mount;
pub mod mounts;
mod optimizer;
mod overview;
mod preflight;
mod process;
mod settings;
mod status;
mod systemd;
mod web;

pub use mount::run;
pub use optimizer::Outcome;
pub use overview::Overview;
pub use settings::Settings;
pub use status::{DeviceStatus, Standing, Status, TableStatus};
pub use web::page;

/// Whether background `work` finished. A panic in it is logged by the hook, and costs only speed.
fn catch_panic(work: impl FnOnce()) -> bool {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).is_ok()
}

/// Names come from files, and must not be able to steer a terminal or turn the text around.
pub fn printable(text: &str) -> String {
    let steers =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars()
        .map(|c| if steers(c) { c.escape_default().to_string() } else { c.into() })
        .collect()
}
