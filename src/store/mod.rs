//! Layout files and saved state, in a directory private to one daemon.
//!
//! Nothing in it is the only copy of anything but what was learned, so the answer to any damage is
//! to set the file aside and carry on. Any other error may pass, and costs nothing stored. `docs/store.md` gives the formats. [`in_place`] is the
//! exception: it keeps a layout in the source, instead of the file.

mod arrange;
mod build;
mod catalog;
mod content;
mod disk;
mod error;
mod header;
mod ids;
pub(crate) mod in_place;
mod layout;
mod open_source;
mod pages;
mod state;
#[cfg(test)]
mod tests;
mod verify;

pub(crate) use arrange::{arrange, metadata_to_copy, tail_to_copy};
pub use build::LayoutSpec;
pub use catalog::Store;
pub(crate) use catalog::Summary;
pub(crate) use content::{DeviceWork, FileContent};
pub(crate) use disk::OpenError;
use error::damaged;
pub(crate) use error::{BuildError, is_damage};
pub use header::Header;
pub use ids::{LayoutOffset, PlanId, TableId};
pub(crate) use layout::Layout;
pub(crate) use open_source::OpenSource;
pub use pages::PageMap;
pub(crate) use pages::Segment;
pub use state::decode_state;
pub(crate) use verify::{Finding, Verdict, verify, verify_in_place};

/// The store's name inside the source, unless it is put elsewhere.
pub(crate) const DEFAULT_NAME: &str = ".colfs";
