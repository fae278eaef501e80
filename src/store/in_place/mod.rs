//! Replacing a Parquet file with a layout of itself, and undoing that.
//!
//! A replacement holds every page of its original in planned order, and after them a footer that
//! makes it Parquet too. It is the only copy of the data, so nothing here deletes a file unless it
//! has just shown that another has the same bytes. `docs/in-place.md` gives the format and the steps.

mod arrange;
mod format;
mod names;
mod new_file;
mod replace;
mod restore;
mod safety;
mod swap;
mod target;
#[cfg(test)]
mod tests;

use std::fs::File;

pub use format::decode_prologue;
pub(super) use format::{CUT_SHORT, PROLOGUE_BYTES, check, starts_as_replacement};
pub(crate) use format::{Marker, XATTR, is_marked};
pub(crate) use names::{
    has_leftover, is_reserved, left_beside, name_key, name_on_disk, shown_name, stash_of,
};
pub(crate) use replace::ReplaceSpec;
pub(crate) use safety::examine;

use super::Store;
use crate::source::{LockKey, Source};

/// Swaps the files of one source.
pub(crate) struct Swapper<'a> {
    pub source: &'a Source,
    /// Where a swap under way is noted, so that the next mount can clear up after a crash.
    pub store: Option<&'a Store>,
    /// The mount that serves the files, if there is one.
    pub mount: Option<&'a dyn Follower>,
}

/// A mount, whose inode and open handles have to follow a file from one version to the other.
pub(crate) trait Follower {
    /// Takes all that following needs, so that nothing can fail once the files are exchanged.
    fn prepare(&self, old: &File, new: &File) -> std::io::Result<Box<dyn Handover + '_>>;
}

/// A [`Follower`] that is ready for one swap.
pub(crate) trait Handover {
    /// What must be locked while the files are exchanged, beside their name.
    fn key(&self) -> LockKey;
    /// The files have been exchanged, or exchanged back.
    fn follow(&mut self);
}

/// Comes before every change to the disk, so that tests can fail each in turn or race with it.
fn step() -> std::io::Result<()> {
    #[cfg(test)]
    tests::step()?;
    Ok(())
}
