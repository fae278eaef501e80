//! Gets a file that was reordered in place ready to be changed or removed.
//!
//! Each step has a quick check, for the thread that took the request, and a part that may take as
//! long as copying the file, for a thread that can be spared.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use colfs_system::{is_gone, open_entry, path_of, reopen};
use rustix::fs::{self, Access, Dir, OFlags};
use rustix::io::Errno;
use tracing::{info, warn};

use super::names::NameIn;
use super::swaps::{NamespaceLock, marker};
use super::{Filesystem, NodeId};
use crate::source::{FileVersion, LockKey};
use crate::store::BuildError;
use crate::store::in_place::{Marker, XATTR, has_leftover, is_marked, left_beside};

/// How many times a restore is tried, since it may lose a race with another change to the file.
const TRIES: usize = 10;

/// What an operation does with a file's bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Change {
    /// It leaves them alone.
    None,
    /// It changes some of them or adds a hard link, so the original must be restored first. The
    /// caller must have this access.
    NeedsOriginal(Access),
    /// It truncates the file to nothing, so the original need not be brought back.
    Discards,
}

impl Filesystem {
    /// Locks `keys` for a change to a node. Returns `None` if the node is a replacement that needs
    /// `change_replacement` instead.
    pub(super) fn lock_if_original(
        &self,
        id: NodeId,
        change: Change,
        keys: &[LockKey],
    ) -> io::Result<Option<NamespaceLock<'_>>> {
        let locked = self.lock(keys);
        if change == Change::None {
            return Ok(Some(locked));
        }
        let fd = self.nodes.fd(id)?;
        let stat = fs::fstat(&fd)?;
        if !fs::FileType::from_raw_mode(stat.st_mode).is_file() {
            return Ok(Some(locked));
        }
        let version = FileVersion::from(&stat);
        let is_replaced = match change {
            Change::NeedsOriginal(access) if marker(&fd, &stat)?.is_some() => {
                fs::access(path_of(&fd), access)?;
                true
            }
            // Ordinary files must stay writable on a filesystem where reading extended attributes
            // fails.
            _ if !Marker::is_possible(&version) && !is_marked(&fd).unwrap_or(false) => false,
            Change::Discards => is_marked(&fd)?,
            // This fails for a truncated replacement, since a write would make its bytes look like
            // ordinary data.
            _ => {
                is_marked(&fd)?
                    && Marker::of_open(&reopen(&fd, OFlags::RDONLY)?, &version)?.is_some()
            }
        };
        Ok((!is_replaced).then_some(locked))
    }

    /// Runs `operation` with `keys` locked, first restoring the node's original unless the
    /// operation discards its contents.
    pub(super) fn change_replacement<T>(
        &self,
        id: NodeId,
        change: Change,
        keys: &[LockKey],
        operation: impl FnOnce(&Self) -> io::Result<T>,
    ) -> io::Result<T> {
        if change == Change::Discards {
            return self.discard_replacement(id, keys, operation);
        }
        for _ in 0..TRIES {
            if let Some(locked) = self.lock_if_original(id, change, keys)? {
                return operation(&locked);
            }
            self.restore(id)?;
        }
        Err(Errno::BUSY.into())
    }

    fn discard_replacement<T>(
        &self,
        id: NodeId,
        keys: &[LockKey],
        truncate: impl FnOnce(&Self) -> io::Result<T>,
    ) -> io::Result<T> {
        let locked = self.lock(keys);
        let (fd, path) = (self.nodes.fd(id)?, self.nodes.path(id));
        let result = truncate(&locked)?;
        // The file is an ordinary one now. A marker or a stash that cannot be removed does not
        // change what the mount shows.
        match fs::removexattr(path_of(&fd), XATTR) {
            Ok(()) | Err(Errno::NODATA) => {}
            Err(error) => warn!(?path, %error, "cannot remove the mark of a truncated file"),
        }
        drop(locked);
        self.clear_up(path);
        Ok(result)
    }

    fn restore(&self, id: NodeId) -> io::Result<()> {
        // Several writers of one file must not each make a copy.
        let _restoring = self.restoring.exclusive(&[LockKey::Node(id.0)]);
        let path = self.nodes.path(id).ok_or(Errno::STALE)?;
        let restore = || match self.server.source.open_file(&path) {
            Ok((file, found)) if self.nodes.number_at(&file, c"")? == id => {
                self.swapper().restore((&file, &found), |_| Ok(()))
            }
            Err(error) if !is_gone(&error) => Err(error.into()),
            _ => Err(BuildError::Changed),
        };
        match restore() {
            Ok(restored) => info!(?path, restored, "restoring a file that is about to change"),
            Err(BuildError::Busy | BuildError::Changed) => {}
            Err(BuildError::Io(error)) => return Err(error),
            Err(error) => return Err(io::Error::other(format!("it cannot be restored: {error}"))),
        }
        Ok(())
    }

    /// The paths of those `entries` that have a leftover beside them. It must be cleared up first,
    /// since only the entry can prove that the leftover is just a copy.
    pub(super) fn with_leftovers(&self, entries: &[NameIn]) -> io::Result<Vec<PathBuf>> {
        let mut paths = Vec::new();
        for &(parent, name) in entries {
            if has_leftover(self.nodes.fd(parent)?, name)? {
                paths.extend(self.nodes.path(parent).map(|dir| dir.join(name)));
            }
        }
        Ok(paths)
    }

    /// If a directory holds nothing but leftovers, the paths of the files that they belonged to.
    pub(super) fn leftovers_in(&self, (parent, name): NameIn) -> io::Result<Vec<PathBuf>> {
        let dir = open_entry(self.nodes.fd(parent)?, name)?;
        let path = self.nodes.path(parent).ok_or(Errno::STALE)?.join(name);
        let mut owners: Vec<OsString> = Vec::new();
        for entry in Dir::new(reopen(dir, OFlags::RDONLY | OFlags::DIRECTORY)?)? {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            match left_beside(name) {
                Some(owner) => owners.push(owner.into()),
                None if name == "." || name == ".." => {}
                None => return Ok(Vec::new()),
            }
        }
        Ok(owners.iter().map(|owner| path.join(owner)).collect())
    }

    /// Clears up the leftovers of each of `paths`, waiting for any swap of it that is under way.
    pub(super) fn clear_up(&self, paths: impl IntoIterator<Item = PathBuf>) {
        for path in paths {
            if let Err(error) = self.swapper().clear_up(&path) {
                warn!(?path, %error, "cannot clear up after a swap; `colfs restore` will");
            }
        }
    }
}
