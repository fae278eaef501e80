//! Replacing a Parquet file with a layout of itself, and undoing that.
//!
//! A *replacement* is the reordered file on disk. It holds a *prologue* that identifies it, a
//! layout with every page of the *original*, and a *trailer* whose patched footer makes it valid
//! Parquet. Its *marker* is an extended attribute that gives the original's size without a seek.
//! The *sidecar* is Hadoop's checksum file, `.NAME.crc`, and the *stash* is that file under the
//! hidden name it has while the original is replaced. Access *beneath the mount* goes directly to
//! the source directory.
//!
//! A replacement is the only copy of the data, so nothing here deletes a file unless it has just
//! shown that another has the same bytes. `docs/in-place.md` gives the format and the steps.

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

/// Replaces and restores the files of one source directory.
pub(crate) struct Swapper<'a> {
    pub source: &'a Source,
    /// Where a swap under way is noted, so that the next mount can clear up after a crash.
    pub store: Option<&'a Store>,
    /// The mount that serves the files, if there is one.
    pub mount: Option<&'a dyn Follower>,
}

/// A mount, whose inode and open handles must move to the new file when two files are swapped.
pub(crate) trait Follower {
    /// Acquires everything that the move needs, so that nothing can fail after the exchange.
    fn prepare(&self, old: &File, new: &File) -> std::io::Result<Box<dyn Handover + '_>>;
}

/// A [`Follower`] that is ready for one swap.
pub(crate) trait Handover {
    /// The lock to hold while the files are exchanged, in addition to the lock on their name.
    fn key(&self) -> LockKey;
    /// Moves the mount to the other file. Called after each exchange, including one that undoes
    /// another.
    fn follow(&mut self);
}

/// Called before every change to the disk, so that tests can make each one fail or race with it.
fn step() -> std::io::Result<()> {
    #[cfg(test)]
    tests::step()?;
    Ok(())
}
