//! Replacing a Parquet file with a layout of itself, and undoing that.
//!
//! A replacement holds every page of its original in planned order, and after them a footer that
//! makes it Parquet too. It is the only copy of the data, so nothing here deletes a file unless it
//! has just shown that another has the same bytes. `docs/in-place.md` gives the format and the steps.

mod arrange;
mod draft;
mod format;
mod names;
mod replace;
mod restore;
mod safety;
mod site;
mod swap;
#[cfg(test)]
mod tests;

use std::fs::File;

pub use format::{Marker, XATTR, decode_prologue};
pub use names::{is_reserved, is_sidecar, pair_of, shown_name, stash_of};
pub use replace::Order;
pub use restore::Restored;
pub use safety::examine;

pub(super) use format::check;

use super::Store;
use crate::source::Source;

/// Swaps the files of one source.
pub struct Swapper<'a> {
    pub source: &'a Source,
    /// Where a swap under way is noted, so that the next mount can clear up after a crash.
    pub store: Option<&'a Store>,
    /// Told that the second file has taken the first one's place, with [`Source::steady`] held.
    pub follow: &'a dyn Fn(&File, &File),
}

/// Comes before every change to the disk, so that tests can fail each in turn or race with it.
fn step() -> std::io::Result<()> {
    #[cfg(test)]
    tests::step()?;
    Ok(())
}
