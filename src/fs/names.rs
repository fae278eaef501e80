//! Operations on directory entries.

use std::ffi::{CString, OsStr};
use std::io::{self, Seek, SeekFrom};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use colfs_system::{open_entry, path_of, reopen, stat_entry};
use rustix::fs::{self, AtFlags, CWD, FileType, OFlags, RawDir, RenameFlags, Stat};
use rustix::io::Errno;

use super::creator::Creator;
use super::nodes::NodeFd;
use super::stat_ahead::SLOW_LOOKUP;
use super::swaps::{stash_if_paired, visible_stat};
use super::{Filesystem, HandleId, NodeId, OpenDir};
use crate::source::LockKey;
use crate::store::in_place::{is_reserved, name_on_disk, shown_name, stash_of};

/// A name in a directory.
pub(super) type NameIn<'a> = (NodeId, &'a OsStr);

/// The result of a lookup: a node, its attributes and a descriptor that keeps it reachable.
pub(super) struct Entry {
    pub id: NodeId,
    pub stat: Stat,
    pub fd: NodeFd,
}

/// The file that a name referred to just before it was removed or renamed.
struct Occupant {
    id: NodeId,
    stat: Stat,
}

impl Filesystem {
    /// Looks up a name. A stashed sidecar is found under its usual name.
    pub(super) fn lookup(&self, at: NameIn) -> io::Result<Entry> {
        // The kernel looks a name up before creating it, so this also stops reserved names from
        // being created.
        if is_reserved(at.1) {
            return Err(Errno::INVAL.into());
        }
        let (dir, started) = (self.nodes.fd(at.0)?, Instant::now());
        let _metered =
            self.server.meter_names(|| self.nodes.path(at.0).unwrap_or_default().join(at.1));
        let entry = match (open_entry(&dir, at.1), stash_of(at.1)) {
            (Err(Errno::NOENT), Some(stash)) => match open_entry(&dir, &stash) {
                // A filesystem that refuses the stash's name has no such file.
                Err(Errno::INVAL) => Err(Errno::NOENT),
                entry => entry,
            },
            (entry, _) => entry,
        };
        let (took, entry) = (started.elapsed(), self.register_node(at, entry?)?);
        let volume = || self.server.volume_of(self.server.source.id(&entry.stat), Path::new(""));
        if took > SLOW_LOOKUP && volume().model().is_some_and(|model| model.has_one_arm()) {
            self.stat_ahead.note((at.0, &dir), took);
        }
        Ok(entry)
    }

    /// Registers the file behind `fd` as a node with this name, unless the mount hides it.
    pub(super) fn register_node(&self, (parent, name): NameIn, fd: OwnedFd) -> io::Result<Entry> {
        let stat = visible_stat(&fd)?;
        if self.server.source.is_hidden(&stat) || name == "." || name == ".." {
            return Err(Errno::NOENT.into());
        }
        let is_dir = FileType::from_raw_mode(stat.st_mode).is_dir();
        let (id, fd) = self.nodes.remember(parent, name, fd, is_dir)?;
        if is_dir {
            let path = || self.nodes.path(id).unwrap_or_default();
            self.server.add_volume(self.server.source.id(&stat).device, fd.as_fd(), path);
        }
        Ok(Entry { id, stat, fd })
    }

    /// Creates a directory that belongs to `creator`.
    pub(super) fn mkdir(&self, at: NameIn, mode: u32, creator: Creator) -> io::Result<Entry> {
        let dir = self.nodes.fd(at.0)?;
        creator.create(mode, |mode| fs::mkdirat(&dir, at.1, mode))?;
        self.lookup(at)
    }

    /// Creates a file of the type given in `mode`, such as a FIFO or a device.
    pub(super) fn mknod(
        &self,
        at: NameIn,
        mode: u32,
        device: u32,
        creator: Creator,
    ) -> io::Result<Entry> {
        let (dir, kind) = (self.nodes.fd(at.0)?, FileType::from_raw_mode(mode));
        creator.create(mode, |mode| fs::mknodat(&dir, at.1, kind, mode, device.into()))?;
        self.lookup(at)
    }

    /// Creates a symbolic link to `target`.
    pub(super) fn symlink(&self, at: NameIn, target: &Path, creator: Creator) -> io::Result<Entry> {
        let dir = self.nodes.fd(at.0)?;
        creator.create(0, |_| fs::symlinkat(target, &dir, at.1))?;
        self.lookup(at)
    }

    /// Creates a hard link to a node.
    pub(super) fn link(&self, id: NodeId, at: NameIn) -> io::Result<Entry> {
        let (file, dir) = (self.nodes.fd(id)?, self.nodes.fd(at.0)?);
        fs::linkat(CWD, path_of(&file), &dir, at.1, AtFlags::SYMLINK_FOLLOW)?;
        self.lookup(at)
    }

    /// The target of a symbolic link.
    pub(super) fn readlink(&self, id: NodeId) -> io::Result<CString> {
        Ok(fs::readlinkat(self.nodes.fd(id)?, "", Vec::new())?)
    }

    /// Unlinks a file, or with `REMOVEDIR`, a directory.
    pub(super) fn remove(&self, at: NameIn, flags: AtFlags) -> io::Result<()> {
        let dir = self.nodes.fd(at.0)?;
        let name = name_on_disk(&dir, at.1)?;
        let occupant = self.occupant(&dir, &name)?.ok_or(Errno::NOENT)?;
        if !flags.contains(AtFlags::REMOVEDIR) {
            self.nodes.release(occupant.id);
            self.discard_cached(&occupant, at);
        }
        remove_hidden_twin(&dir, &name)?;
        fs::unlinkat(&dir, &*name, flags)?;
        self.lost_a_name(&occupant, at);
        Ok(())
    }

    /// Renames or exchanges entries, and updates the names of their nodes and any stashed sidecar.
    pub(super) fn rename(&self, from: NameIn, to: NameIn, flags: RenameFlags) -> io::Result<()> {
        let (from_dir, to_dir) = (self.nodes.fd(from.0)?, self.nodes.fd(to.0)?);
        let (from_name, taken) = (name_on_disk(&from_dir, from.1)?, name_on_disk(&to_dir, to.1)?);
        let moving = self.occupant(&from_dir, &from_name)?.ok_or(Errno::NOENT)?;
        let displaced = self.occupant(&to_dir, &taken)?;
        // A stashed sidecar follows its file, and stays stashed.
        let to_name = match stash_of(to.1) {
            _ if !flags.is_empty() && displaced.is_some() => taken,
            Some(stash) if from_name != from.1 => stash.into(),
            _ => to.1.into(),
        };

        remove_hidden_twin(&from_dir, &from_name)?;
        self.discard_cached(&moving, from);
        displaced.iter().for_each(|displaced| self.discard_cached(displaced, to));
        let renaming = self.nodes.renaming();
        fs::renameat_with(&from_dir, &*from_name, &to_dir, &*to_name, flags)?;
        self.nodes.moved(moving.id, from, to);
        let is_exchange = flags.contains(RenameFlags::EXCHANGE);
        let displaced = displaced.filter(|displaced| displaced.id != moving.id);
        if let Some(other) = displaced.as_ref().filter(|_| is_exchange) {
            self.nodes.moved(other.id, to, from);
        }
        drop(renaming);
        displaced.iter().filter(|_| !is_exchange).for_each(|other| self.lost_a_name(other, to));

        // Remove the overwritten sidecar if it is under its other name (stashed or not), or the
        // mount would show it, now or later.
        if let Some(twin) = stash_of(&to_name).or_else(|| shown_name(&to_name)) {
            remove_if_there(&to_dir, &twin)?;
        }
        // The rename has succeeded and the mount shows it correctly. A failure here affects only
        // programs that read the source directly.
        let other = is_exchange.then(|| stash_if_paired(&from_dir, from.1));
        if let Err(error) = stash_if_paired(&to_dir, to.1).and(other.unwrap_or(Ok(()))) {
            tracing::warn!(name = ?to.1, %error, "a .crc may be left beside a reordered file");
        }
        Ok(())
    }

    fn occupant(&self, dir: &OwnedFd, name: &OsStr) -> io::Result<Option<Occupant>> {
        let fd = match open_entry(dir, name) {
            Err(Errno::NOENT) => return Ok(None),
            fd => fd?,
        };
        let stat = fs::fstat(&fd)?;
        if self.server.source.is_hidden(&stat) {
            return Err(Errno::PERM.into());
        }
        Ok(Some(Occupant { id: self.nodes.number_at(&fd, c"")?, stat }))
    }

    /// Drops what the column cache has of a file that is about to leave the name that it is `at`.
    fn discard_cached(&self, occupant: &Occupant, at: NameIn) {
        let path = || Some(self.nodes.path(at.0)?.join(at.1));
        self.server.discard_cached(self.server.source.id(&occupant.stat), path);
    }

    /// Notes that a file is no longer `at` a name. If that was its last link, retires its layout and
    /// forgets its visits.
    fn lost_a_name(&self, occupant: &Occupant, at: NameIn) {
        self.nodes.unlinked(occupant.id, at);
        if occupant.stat.st_nlink == 1 {
            let id = self.server.source.id(&occupant.stat);
            self.server.store.retire(id);
            self.server.stats.forget_visits(id);
        }
    }

    /// Opens a directory for listing, as `handle`.
    pub(super) fn open_dir(&self, (id, handle): (NodeId, HandleId)) -> io::Result<()> {
        let node = self.nodes.fd(id)?;
        let listing = reopen(&node, OFlags::RDONLY | OFlags::DIRECTORY)?;
        let dir = OpenDir::new(self, (id, node), &fs::fstat(&listing)?, listing);
        self.dirs.insert(handle, Arc::new(dir));
        self.record_dir(handle, id, None);
        Ok(())
    }

    fn dir(&self, handle: HandleId) -> io::Result<Arc<OpenDir>> {
        Ok(self.dirs.get(&handle).ok_or(Errno::STALE)?.clone())
    }

    /// Passes `add` each entry from `offset` on, with the offset after it, until it returns that
    /// it is full. Offsets are the source's own, so a listing of any size needs no memory.
    pub(super) fn list(
        &self,
        (id, handle): (NodeId, HandleId),
        offset: u64,
        mut add: impl FnMut(NodeId, u64, FileType, &OsStr) -> bool,
    ) -> io::Result<()> {
        let dir = self.dir(handle)?;
        let (listing, under_way) = &mut *dir.listing.lock();
        let _locked = self.lock(&[LockKey::Listing(dir.id)]);
        under_way.get_or_insert_with(|| self.server.source.add_listing(dir.id));
        listing.seek(SeekFrom::Start(offset))?;
        let mut buffer = [MaybeUninit::uninit(); 8192];
        let mut entries = RawDir::new(&*listing, &mut buffer);
        let mut is_over = true;
        let _metered = self.server.meter_names(|| self.nodes.path(id).unwrap_or_default());
        while let Some(entry) = entries.next() {
            let entry = entry?;
            let (name, mut kind) = (entry.file_name(), entry.file_type());
            if kind == FileType::Unknown || self.server.source.may_be_hidden(entry.ino()) {
                match stat_entry(&*listing, OsStr::from_bytes(name.to_bytes())) {
                    Ok(Some(stat)) if self.server.source.is_hidden(&stat) => continue,
                    Ok(Some(stat)) => kind = FileType::from_raw_mode(stat.st_mode),
                    // Its name is listed all the same, as the source would list it.
                    Ok(None) | Err(_) => {}
                }
            }
            let real = OsStr::from_bytes(name.to_bytes());
            let shown = match shown_name(real) {
                Some(shown) if name_on_disk(&*listing, &shown)? == real => Some(shown),
                _ => None,
            };
            if shown.is_none() && is_reserved(real) {
                continue;
            }
            let number = match name.to_bytes() {
                b"." => id,
                b".." => self.nodes.parent(id),
                _ => self.nodes.number_at(&*listing, name).unwrap_or(fuser::INodeNo(entry.ino())),
            };
            if add(number, entry.next_entry_cookie(), kind, shown.as_deref().unwrap_or(real)) {
                return Ok(());
            }
            is_over = false;
        }
        // Only an empty reply tells the reader that the listing is over, so keep the guard until
        // then.
        under_way.take_if(|_| is_over);
        Ok(())
    }

    /// Runs `fsync` on an open directory.
    pub(super) fn sync_dir(&self, handle: HandleId) -> io::Result<()> {
        self.dir(handle)?.listing.lock().0.sync_all()
    }

    /// Frees a directory handle.
    pub(super) fn release_dir(&self, handle: HandleId) {
        self.erase_handle(handle);
        self.dirs.remove(&handle);
    }
}

/// Removes the stashed copy of the sidecar `name`, if any. When both exist the stash is out of
/// date, and it would become visible once the sidecar is gone.
fn remove_hidden_twin(dir: &OwnedFd, name: &OsStr) -> io::Result<()> {
    stash_of(name).map_or(Ok(()), |stash| remove_if_there(dir, &stash))
}

fn remove_if_there(dir: &OwnedFd, name: &OsStr) -> io::Result<()> {
    match fs::unlinkat(dir, name, AtFlags::empty()) {
        Err(Errno::NOENT | Errno::INVAL) => Ok(()),
        removed => Ok(removed?),
    }
}
