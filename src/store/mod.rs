//! Layout files and saved state, in a directory private to one daemon.
//!
//! Nothing in it is the only copy of anything but what was learned, so the answer to any damage is
//! to set the file aside and carry on. Any other error may pass, and costs nothing stored. `docs/store.md` gives the formats. [`in_place`] is the
//! exception: it keeps a layout in the source, instead of the file.

mod arrange;
mod build;
mod catalog;
mod disk;
mod header;
pub mod in_place;
mod layout;
mod original;
mod pages;
mod state;
#[cfg(test)]
mod tests;
mod verify;

pub use arrange::{arrange, metadata_to_copy, tail_to_copy};
pub use build::{BuildError, DeviceWork, LayoutSpec};
pub use catalog::{Store, Summary};
pub use disk::OpenError;
pub use header::Header;
pub use layout::Layout;
pub use original::Original;
pub use pages::{PageMap, Segment};
pub use state::decode_state;
pub use verify::{Finding, Verdict, verify, verify_in_place};

/// The store's name inside the source, unless it is put elsewhere.
pub const DEFAULT_NAME: &str = ".colfs";

fn damaged(what: &'static str) -> std::io::Error {
    std::io::Error::new(std::io::ErrorKind::InvalidData, what)
}

/// Whether an error shows that a file's bytes are wrong or cut short. A failure to read them, be
/// it `EIO` or a lack of descriptors or memory, shows nothing about them.
pub fn is_damage(error: &std::io::Error) -> bool {
    use std::io::ErrorKind::{InvalidData, UnexpectedEof};
    error.raw_os_error().is_none() && matches!(error.kind(), InvalidData | UnexpectedEof)
}
