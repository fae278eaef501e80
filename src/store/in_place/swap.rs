//! Puts one file in another's place, without losing what anyone writes meanwhile.
//!
//! Locks on the name and the inode hold back users of the mount. A lease detects a writer beneath
//! the mount: the writer blocks in its `open` of the old file while the swap is undone.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use colfs_system::is_gone;
use rustix::fs::RenameFlags;
use tracing::warn;
use twox_hash::XxHash3_64;

use super::names::SWAP;
use super::new_file::{NewFile, refused};
use super::target::SwapTarget;
use super::{Handover, Swapper};
use crate::source::{FileVersion, Lease, SourceFile};
use crate::store::BuildError;

/// How long to wait after the exchange before deleting the old file. A writer may have looked it up
/// by name already, but not yet have run into the lease.
const GRACE: Duration = Duration::from_millis(if cfg!(test) { 0 } else { 30 });
/// The key prefix of the state files that record swaps under way.
const NOTE: &str = "swap-";

/// Which way a swap goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    /// Puts a replacement in the file's place.
    Replace,
    /// Puts the original back. This must work wherever a file was copied to, so it goes ahead even
    /// without leases or `RENAME_EXCHANGE`.
    Restore,
}

impl Swapper<'_> {
    /// Puts `new_file` in the place of `old`, and cleans up whether or not that worked. The swap is
    /// first recorded in the store, so that the next mount can clean up after a crash.
    pub(super) fn swap(
        &self,
        target: &SwapTarget,
        old: (&File, &SourceFile),
        new_file: &NewFile,
        direction: Direction,
    ) -> Result<(), BuildError> {
        let _swapping = target.lock_for_swap();
        let path = target.path.as_os_str().as_encoded_bytes();
        match self.store.map_or(Ok(()), |store| store.save(&note_of(path), &path)) {
            // A writer is waiting, and a full store must not stop it.
            Err(error) if direction == Direction::Restore => {
                warn!(path = ?target.path, %error, "cannot note a swap in the store");
            }
            noted => noted?,
        }
        let prepared = target.clear_swap().and_then(|()| match direction {
            Direction::Replace => target.stash_sidecar(),
            Direction::Restore => Ok(()),
        });
        let swapped = prepared
            .map_err(Into::into)
            .and_then(|()| self.exchange(target, old, new_file, direction));
        // Retry at once: after a write to the file, a leftover can no longer be shown to be a copy.
        let cleared = self.finish(target).or_else(|error| {
            warn!(path = ?target.path, %error, "cannot clear up after a swap; trying again");
            self.finish(target)
        });
        swapped.and(cleared.map_err(Into::into))
    }

    /// Exchanges the two files, and undoes that if a writer appears. Whichever step fails, the
    /// mount ends up serving the file that has the name.
    fn exchange(
        &self,
        target: &SwapTarget,
        (old, found): (&File, &SourceFile),
        new_file: &NewFile,
        direction: Direction,
    ) -> Result<(), BuildError> {
        let (name, swap, new) = (&target.name, &target.beside(SWAP), &new_file.file);
        let discard = |file| if target.is(swap, file)? { target.remove(swap) } else { Ok(()) };
        let mut handover = self.mount.map(|mount| mount.prepare(old, new)).transpose()?;
        let node = handover.as_deref().map(Handover::key);
        let mut rename = |flags| {
            target.rename(swap, name, flags)?;
            handover.iter_mut().for_each(|handover| handover.follow());
            io::Result::Ok(())
        };

        let (locked, is_quiet) = target.lock_for_renaming(node);
        if direction == Direction::Replace && !is_quiet {
            return Err(BuildError::Listed);
        }
        let lease = match Lease::take(old)? {
            Lease::Refused => return Err(BuildError::Busy),
            Lease::Unavailable if direction == Direction::Replace => {
                return Err(BuildError::Changed);
            }
            lease => lease,
        };
        let before = state_of(old)?;
        if FileVersion::of(old)? != found.version
            || !target.is(name, old)?
            || (direction == Direction::Replace && target.has(&target.sidecar)?)
        {
            return Err(BuildError::Changed);
        }
        new_file.link(swap)?;
        match rename(RenameFlags::EXCHANGE) {
            Ok(()) if target.is(swap, old)? => {}
            // Another file had just been renamed over it.
            Ok(()) => {
                rename(RenameFlags::EXCHANGE)?;
                discard(new)?;
                return Err(BuildError::Changed);
            }
            Err(error)
                if direction == Direction::Restore
                    && error.kind() == io::ErrorKind::InvalidInput =>
            {
                rename(RenameFlags::empty())?;
                return Ok(target.sync()?);
            }
            Err(error) => {
                discard(new)?;
                return Err(match error.kind() {
                    io::ErrorKind::NotFound => BuildError::Changed,
                    _ => refused(error, "its filesystem will not exchange it for another"),
                });
            }
        }
        let placed = FileVersion::of(new)?;
        drop(locked);

        let synced = target.sync();
        std::thread::sleep(GRACE);
        if !lease.saw_writer()? && state_of(old)? == before {
            return Ok(synced.and_then(|()| discard(old))?);
        }
        // If the new file has been touched too, both are kept.
        let _locked = target.lock_for_renaming(node);
        let lease = Lease::take(new)?;
        if !lease.saw_writer()? && target.is(name, new)? && FileVersion::of(new)? == placed {
            rename(RenameFlags::EXCHANGE)?;
            if !lease.saw_writer()? {
                discard(new)?;
            }
        }
        Err(BuildError::Busy)
    }

    fn finish(&self, target: &SwapTarget) -> io::Result<()> {
        target.clear_up()?;
        let note = note_of(target.path.as_os_str().as_encoded_bytes());
        self.store.map_or(Ok(()), |store| store.forget(&note))
    }

    /// Deals with whatever a swap left beside the file at `path`, once a swap under way is over.
    pub(crate) fn clear_up(&self, path: &Path) -> io::Result<()> {
        let target = SwapTarget::new(self.source, path)?;
        let _swapping = target.lock_for_swap();
        self.finish(&target)
    }

    /// Clears up after the swaps that an earlier mount did not finish.
    pub(crate) fn recover(&self) -> io::Result<()> {
        let Some(store) = self.store else { return Ok(()) };
        for path in store.load_all::<Vec<u8>>(NOTE)? {
            let (note, path) = (note_of(&path), OsString::from_vec(path));
            match self.clear_up(path.as_ref()) {
                Ok(()) => {}
                Err(error) if is_gone(&error) => store.forget(&note)?,
                Err(error) => {
                    warn!(?path, %error, "cannot clear up after a swap; `colfs restore` will");
                }
            }
        }
        Ok(())
    }
}

/// The key under which the store notes a swap under way.
fn note_of(path: &[u8]) -> String {
    format!("{NOTE}{:016x}", XxHash3_64::oneshot(path))
}

/// The `stat` fields that reveal a change, except the ctime, which the exchange itself updates.
fn state_of(file: &File) -> io::Result<impl PartialEq + use<>> {
    let meta = file.metadata()?;
    Ok((meta.len(), meta.modified()?, meta.mode(), meta.uid(), meta.gid(), meta.nlink()))
}
