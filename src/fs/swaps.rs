//! Keeps files that are reordered in place looking as they did.
//!
//! A swap gives a name another inode. Its node and its open handles move over to that, and
//! operations that rely on a name or a node hold [`Source::steady`](crate::source::Source::steady).

use std::borrow::Cow;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::ops::Deref;
use std::os::fd::AsFd;

use parking_lot::RwLockReadGuard;
use rustix::fs::{self, AtFlags, FileType, OFlags, Stat};
use rustix::io::Errno;
use tracing::{error, info};

use super::{Filesystem, NodeId};
use crate::device::{path_of, reopen};
use crate::serve::Reader;
use crate::source::{Stamp, open_entry};
use crate::store::BuildError;
use crate::store::in_place::{Marker, Swapper, pair_of, stash_of};

/// The filesystem, while no swap can happen.
pub struct Steady<'a> {
    fs: &'a Filesystem,
    _guard: RwLockReadGuard<'a, ()>,
}

impl Deref for Steady<'_> {
    type Target = Filesystem;

    fn deref(&self) -> &Filesystem {
        self.fs
    }
}

/// The name that an entry has in the source, where a sidecar may be stashed.
pub fn on_disk<'a>(dir: impl AsFd, name: &'a OsStr) -> Cow<'a, OsStr> {
    let has = |name: &OsStr| fs::statat(&dir, name, AtFlags::SYMLINK_NOFOLLOW).is_ok();
    stash_of(name).filter(|stash| !has(name) && has(stash)).map_or(name.into(), Cow::Owned)
}

/// The attributes of the file behind `fd`, with the size of its original.
pub fn shown(fd: impl AsFd) -> io::Result<Stat> {
    let mut stat = fs::fstat(&fd)?;
    match marker(&fd, &stat) {
        // Its owner must still be able to find it, to make it readable again.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
        marker => stat.st_size = marker?.map_or(stat.st_size, |marker| marker.original_size as _),
    }
    Ok(stat)
}

fn marker(fd: impl AsFd, stat: &Stat) -> io::Result<Option<Marker>> {
    let is_file = FileType::from_raw_mode(stat.st_mode).is_file();
    if is_file { Marker::of(fd, &Stamp::from(stat)) } else { Ok(None) }
}

/// Stashes the sidecar if `name`, which is new, has made a pair of one and a replacement.
pub fn stash_if_paired(dir: impl AsFd, name: &OsStr) {
    let (file, sidecar) = pair_of(name);
    let is_replaced = || {
        let fd = open_entry(&dir, file).ok()?;
        marker(&fd, &fs::fstat(&fd).ok()?).ok()?
    };
    if let Some(stash) = stash_of(&sidecar).filter(|_| is_replaced().is_some()) {
        let _ = fs::renameat(&dir, &sidecar, &dir, stash);
    }
}

impl Filesystem {
    pub(super) fn steady(&self) -> Steady<'_> {
        Steady { fs: self, _guard: self.server.source.steady.read() }
    }

    /// Like [`Self::steady`], once the swap under way has removed its other file.
    pub(super) fn settled(&self) -> Steady<'_> {
        drop(self.server.source.swapping.lock());
        self.steady()
    }

    /// Like [`Self::steady`], once the node is no replacement. Only an original can be written to
    /// or given a second name, and `access` is the right that this takes.
    pub(super) fn restored(&self, id: NodeId, access: fs::Access) -> io::Result<Steady<'_>> {
        for _ in 0..10 {
            let steady = self.steady();
            let fd = self.nodes.fd(id)?;
            if marker(&fd, &fs::fstat(&fd)?)?.is_none() {
                return Ok(steady);
            }
            fs::access(path_of(&fd), access)?;
            drop(steady);
            self.restore(id)?;
        }
        Err(Errno::BUSY.into())
    }

    fn restore(&self, id: NodeId) -> io::Result<()> {
        let _one_at_a_time = self.restoring.lock();
        let path = self.nodes.path(id).ok_or(Errno::STALE)?;
        let opened = self.server.source.open_file(&path).ok();
        let is_node =
            |(file, _): &(File, _)| self.nodes.number_at(file, c"").is_ok_and(|n| n == id);
        let Some((file, found)) = opened.filter(is_node) else { return Ok(()) };
        match self.swapper(|swapper| swapper.restore((&file, &found), |_| Ok(()))) {
            Ok(restored) => info!(?path, restored, "restoring a file that is about to change"),
            Err(BuildError::Busy | BuildError::Changed) => {}
            Err(error) => {
                error!(?path, %error, "cannot restore a file that is about to change");
                let errno =
                    if let BuildError::Io(error) = error { error.raw_os_error() } else { None };
                return Err(io::Error::from_raw_os_error(errno.unwrap_or(libc::EIO)));
            }
        }
        Ok(())
    }

    /// Lends out a swapper whose swaps this filesystem follows.
    pub fn swapper<T>(&self, work: impl FnOnce(&Swapper) -> T) -> T {
        let follow = |old: &File, new: &File| {
            if let Err(error) = self.follow(old, new) {
                error!(%error, "cannot move a file's handles over to its replacement");
            }
        };
        work(&Swapper {
            source: &self.server.source,
            store: Some(&self.server.store),
            follow: &follow,
        })
    }

    fn follow(&self, old: &File, new: &File) -> io::Result<()> {
        let server = &self.server;
        let (old_id, new_id) =
            (server.source.id(&fs::fstat(old)?), server.source.id(&fs::fstat(new)?));
        self.nodes.exchange(old, new)?;
        server.store.retire(old_id);
        if let Some((_, visits)) = server.visits.remove(&old_id) {
            server.visits.insert(new_id, visits);
        }
        for open in self.open_files().iter().filter(|open| open.reader().id() == old_id) {
            let file = reopen(new, OFlags::RDONLY).or_else(|_| new.try_clone())?;
            let successor = Reader::new(server, file, new_id, Some(open.reader().path().into()));
            open.set_reader(successor).finish(server);
        }
        Ok(())
    }
}
