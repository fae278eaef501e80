//! Puts one file in another's place, without losing what anyone writes meanwhile.
//!
//! Users of the mount are held back by [`Source::steady`]. A writer beneath it is caught by a
//! lease: it waits in its `open` of the old file while that gets its name back.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use rustix::fs::RenameFlags;
use tracing::warn;
use twox_hash::XxHash3_64;

use super::Swapper;
use super::draft::{Draft, refused};
use super::names::{SIDECAR, SWAP};
use super::site::Site;
use crate::source::{Found, Lease, Source, Stamp};
use crate::store::BuildError;

/// A writer may have found the old file by its name, and have yet to reach the lease.
const GRACE: Duration = Duration::from_millis(if cfg!(test) { 0 } else { 30 });
const NOTE: &str = "swap-";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Replace,
    /// This must work wherever a file was copied to, so it does without what a filesystem lacks.
    Restore,
}

impl Swapper<'_> {
    pub(super) fn swap(
        &self,
        site: &Site,
        old: (&File, &Found),
        draft: &Draft,
        way: Way,
    ) -> Result<(), BuildError> {
        let _one_at_a_time = self.source.swapping.lock();
        let path = site.path.as_os_str().as_encoded_bytes();
        let note = format!("{NOTE}{:016x}", XxHash3_64::oneshot(path));
        let noted = self.store.map_or(Ok(()), |store| store.save(&note, &path));
        if way == Way::Replace {
            noted?;
        }
        let prepared = site.clear_swap().and_then(|()| match way {
            Way::Replace => site.stash_sidecar(),
            Way::Restore => Ok(()),
        });
        let swapped =
            prepared.map_err(Into::into).and_then(|()| self.exchange(site, old, draft, way));
        let cleared = site.clear_up().and_then(|()| self.store.map_or(Ok(()), |s| s.forget(&note)));
        swapped.and(cleared.map_err(Into::into))
    }

    fn exchange(
        &self,
        site: &Site,
        (old, found): (&File, &Found),
        draft: &Draft,
        way: Way,
    ) -> Result<(), BuildError> {
        let (name, swap, new) = (&site.name, &site.beside(SWAP), &draft.file);
        let exchange = || site.rename(swap, name, RenameFlags::EXCHANGE);
        let discard = |file| if site.is(swap, file) { site.remove(swap) } else { Ok(()) };

        let (steady, is_quiet) = self.source.hold(&site.dir)?;
        if way == Way::Replace && !is_quiet {
            return Err(BuildError::Listed);
        }
        let lease = match Lease::take(old) {
            Ok(None) => return Err(BuildError::Busy),
            Err(error) if way == Way::Replace => return Err(error.into()),
            lease => lease.ok().flatten(),
        };
        let before = state_of(old)?;
        if Stamp::of(old)? != found.stamp
            || !site.is(name, old)
            || (way == Way::Replace && site.has(&site.beside(SIDECAR)))
        {
            return Err(BuildError::Changed);
        }
        draft.link(swap)?;
        match exchange() {
            Ok(()) if site.is(swap, old) => (self.follow)(old, new),
            // Another file had just been renamed over it.
            Ok(()) => {
                return exchange()
                    .and_then(|()| discard(new))
                    .map_err(Into::into)
                    .and(Err(BuildError::Changed));
            }
            Err(error) if way == Way::Restore && error.kind() == io::ErrorKind::InvalidInput => {
                site.rename(swap, name, RenameFlags::empty())?;
                (self.follow)(old, new);
                return Ok(site.sync()?);
            }
            Err(error) => {
                discard(new)?;
                return Err(match error.kind() {
                    io::ErrorKind::NotFound => BuildError::Changed,
                    _ => refused(error, "its filesystem will not exchange it for another"),
                });
            }
        }
        let placed = Stamp::of(new)?;
        drop(steady);

        let synced = site.sync();
        std::thread::sleep(GRACE);
        if !lease.as_ref().is_some_and(Lease::is_broken) && state_of(old)? == before {
            return Ok(synced.and_then(|()| discard(old))?);
        }
        // If the new file has been touched too, both are kept.
        let _steady = self.source.hold(&site.dir)?;
        let unwritten = Lease::take(new);
        if !matches!(unwritten, Ok(None)) && site.is(name, new) && Stamp::of(new)? == placed {
            exchange()?;
            (self.follow)(new, old);
            if !unwritten.is_ok_and(|lease| lease.is_some_and(|lease| lease.is_broken())) {
                discard(new)?;
            }
        }
        Err(BuildError::Busy)
    }

    /// Clears up after the swaps that an earlier mount did not finish.
    pub fn recover(&self) -> io::Result<()> {
        let Some(store) = self.store else { return Ok(()) };
        for path in store.load_all::<Vec<u8>>(NOTE)? {
            let note = format!("{NOTE}{:016x}", XxHash3_64::oneshot(&path));
            match clear_up(self.source, OsString::from_vec(path).as_ref()) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    warn!(%error, "cannot clear up after a swap; `colfs restore` will");
                }
                _ => store.forget(&note)?,
            }
        }
        Ok(())
    }
}

pub fn clear_up(source: &Source, path: &Path) -> io::Result<()> {
    Site::new(source, path)?.clear_up()
}

/// All that `stat` shows of a change, but for the ctime, which an exchange moves.
fn state_of(file: &File) -> io::Result<impl PartialEq + use<>> {
    let meta = file.metadata()?;
    Ok((meta.len(), meta.modified()?, meta.mode(), meta.uid(), meta.gid(), meta.nlink()))
}
