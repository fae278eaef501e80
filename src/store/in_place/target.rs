//! The directory operations of a swap: locking, renaming, stashing the sidecar and cleaning up.
//!
//! `names.rs` explains the hidden names: `PARTIAL`, `SWAP` and `STASH`. `step` does nothing outside
//! tests, which use it to make each change to the disk fail or race.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use colfs_system::{open_entry, reopen, stat_entry};
use rustix::fs::{self, AtFlags, FileType, OFlags, RenameFlags};
use rustix::io::Errno;
use tracing::warn;

use super::format::{Prologue, check};
use super::names::{PARTIAL, STASH, SWAP, beside, name_key, swap_key};
use super::step;
use crate::source::{FileId, Lease, LockKey, Locked, Source};
use crate::store::{FileContent, is_damage};

const COMPARE_BYTES: u64 = 4 << 20;

/// The name whose file is to be swapped, with its open directory.
pub(super) struct SwapTarget<'a> {
    source: &'a Source,
    /// The file's path, relative to the source directory.
    pub path: PathBuf,
    /// The directory that holds the file.
    pub dir: File,
    dir_id: FileId,
    /// The file's name in `dir`.
    pub name: OsString,
    /// The name of its sidecar.
    pub sidecar: OsString,
}

impl<'a> SwapTarget<'a> {
    /// Opens the directory of `path`. The file itself need not exist.
    pub(super) fn new(source: &'a Source, path: &Path) -> io::Result<Self> {
        let (dir, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
        let dir = reopen(source.resolve(dir)?, OFlags::RDONLY | OFlags::DIRECTORY)?;
        let dir_id = source.id(&fs::fstat(&dir)?);
        Ok(Self {
            source,
            path: path.into(),
            dir,
            dir_id,
            name: name.into(),
            sidecar: colfs_format::sidecar_name(name),
        })
    }

    /// Keeps out other swaps of this name. Hold it for a whole swap, and while cleaning up after
    /// one.
    pub(crate) fn lock_for_swap(&self) -> Locked<'a> {
        self.source.locks.exclusive(&[swap_key(&self.name)])
    }

    /// Blocks the mount's operations on the name, and on `node`. The flag is true if nobody is
    /// listing the directory. A listing may miss an entry that is renamed, or show it twice.
    pub(crate) fn lock_for_renaming(&self, node: Option<LockKey>) -> (Locked<'a>, bool) {
        let keys = Vec::from_iter(node.into_iter().chain([name_key(&self.name)]));
        self.source.lock_for_renaming(self.dir_id, &keys)
    }

    /// The hidden name `.NAME` followed by `suffix`, for this file.
    pub(crate) fn beside(&self, suffix: &str) -> OsString {
        beside(&self.name, suffix)
    }

    /// The regular file of this name, if there is one.
    pub(super) fn open(&self, name: &OsStr) -> io::Result<Option<File>> {
        let entry = match open_entry(&self.dir, name) {
            Err(Errno::NOENT | Errno::NAMETOOLONG) => return Ok(None),
            entry => entry?,
        };
        let is_file = FileType::from_raw_mode(fs::fstat(&entry)?.st_mode).is_file();
        is_file.then(|| reopen(&entry, OFlags::RDONLY | OFlags::NONBLOCK)).transpose()
    }

    /// Whether the directory has an entry called `name`.
    pub(crate) fn has(&self, name: &OsStr) -> io::Result<bool> {
        Ok(stat_entry(&self.dir, name)?.is_some())
    }

    /// Whether `name` leads to `file`.
    pub(crate) fn is(&self, name: &OsStr, file: &File) -> io::Result<bool> {
        let (named, open) = (stat_entry(&self.dir, name)?, fs::fstat(file)?);
        Ok(named.is_some_and(|named| (named.st_dev, named.st_ino) == (open.st_dev, open.st_ino)))
    }

    /// Renames an entry within the directory.
    pub(crate) fn rename(&self, from: &OsStr, to: &OsStr, flags: RenameFlags) -> io::Result<()> {
        step()?;
        Ok(fs::renameat_with(&self.dir, from, &self.dir, to, flags)?)
    }

    /// Removes a name, if it is still there.
    pub(super) fn remove(&self, name: &OsStr) -> io::Result<()> {
        step()?;
        match fs::unlinkat(&self.dir, name, AtFlags::empty()) {
            Err(Errno::NOENT) => Ok(()),
            removed => Ok(removed?),
        }
    }

    /// Syncs the directory, to make the changes to its entries durable.
    pub(crate) fn sync(&self) -> io::Result<()> {
        step()?;
        self.dir.sync_all()
    }

    /// Durably renames the sidecar, if there is one, so that readers that bypass the mount do not
    /// find it: its checksums do not fit a replacement. It does nothing while the directory is
    /// being listed, and the swap is then abandoned too.
    pub(crate) fn stash_sidecar(&self) -> io::Result<()> {
        let (locked, is_quiet) = self.lock_for_renaming(None);
        if !is_quiet || !self.has(&self.sidecar)? {
            return Ok(());
        }
        self.rename(&self.sidecar, &self.beside(STASH), RenameFlags::empty())?;
        drop(locked);
        self.sync()
    }

    /// Deals with whatever a swap left beside the file, at whichever step it ended.
    pub(crate) fn clear_up(&self) -> io::Result<()> {
        if self.has(&self.beside(PARTIAL))? {
            self.remove(&self.beside(PARTIAL))?;
        }
        self.clear_swap()?;
        if !self.has(&self.beside(STASH))? {
            return Ok(());
        }
        // Otherwise a power cut could bring the sidecar back beside the replacement.
        self.sync()?;
        let _locked = self.lock_for_renaming(None);
        // The sidecar stays stashed beside a replacement, which is a file with a prologue.
        // Otherwise it gets its name back, unless another sidecar has taken that.
        match self.open(&self.name)? {
            Some(file) if Prologue::read(&file)?.is_some() => Ok(()),
            _ if self.has(&self.sidecar)? => self.remove(&self.beside(STASH)),
            _ => self.rename(&self.beside(STASH), &self.sidecar, RenameFlags::empty()),
        }
    }

    /// Deletes a swap's second file if it has the same original bytes as the file. Otherwise it is
    /// renamed to `.NAME.kept-XXXX` and reported, for the user to decide.
    pub(crate) fn clear_swap(&self) -> io::Result<()> {
        let swap = self.beside(SWAP);
        if !self.has(&swap)? {
            return Ok(());
        }
        if let Some((other, file)) = self.open(&swap)?.zip(self.open(&self.name)?) {
            let lease = Lease::take(&other)?;
            let is_copy = match are_equal(&other, &file) {
                Err(error) if is_damage(&error) => false,
                compared => compared?,
            };
            if is_copy && !lease.saw_writer()? {
                self.sync()?;
                return self.remove(&swap);
            }
        }
        let kept = self.beside(&format!(".kept-{:04x}", rand::random::<u16>()));
        self.rename(&swap, &kept, RenameFlags::NOREPLACE)?;
        warn!(path = ?self.path, ?kept, "it changed during a swap; its other version is beside it");
        let reason = "it was displaced by a swap as it changed; keep this or the file beside it";
        self.source.note_left_alone(&self.path.with_file_name(kept), Some(reason.into()));
        Ok(())
    }
}

/// Whether two files have the same original bytes.
fn are_equal(a: &File, b: &File) -> io::Result<bool> {
    let (layouts, sizes) = ([check(a)?, check(b)?], [a.metadata()?.len(), b.metadata()?.len()]);
    let [a, b] = [(a, 0), (b, 1)].map(|(file, which)| {
        FileContent::of(file, sizes[which], layouts[which].as_ref().map(|(_, layout)| layout))
    });
    for start in (0..a.size()).step_by(COMPARE_BYTES as usize) {
        let bytes = start..a.size().min(start + COMPARE_BYTES);
        if a.size() != b.size() || a.read(bytes.clone())? != b.read(bytes)? {
            return Ok(false);
        }
    }
    Ok(a.size() == b.size())
}
