//! Operations on open files.

use std::fs::File;
use std::io::{self, IoSlice};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use colfs_format::sidecar_owner;
use colfs_system::{path_of, reopen};
use rustix::fs::{self, FallocateFlags, Mode, OFlags, SeekFrom};
use rustix::io::{Errno, ReadWriteFlags, pwritev2};

use super::creator::{Caller, Creator};
use super::names::{Entry, NameIn};
use super::nodes::NodeFd;
use super::open_file::{OpenFile, Serving};
use super::swaps::stash_if_paired;
use super::{Filesystem, HandleId, NodeId};
use crate::device::fetch;
use crate::serve::{Reader, Request};

/// The flags of an open that are passed on. Appending is decided for each write, since the kernel
/// may write mapped pages through any handle.
pub(super) const PASSED_ON: OFlags =
    OFlags::RWMODE.union(OFlags::SYNC).union(OFlags::DSYNC).union(OFlags::NOATIME);

/// The kernel adds this flag to the open with which it runs a program.
const FMODE_EXEC: OFlags = OFlags::from_bits_retain(0x20);

/// The most that one `copy_file_range` request copies. The reply's count has 32 bits, and a caller
/// must loop anyway.
const MAX_COPY_BYTES: u64 = 1 << 30;

/// How a write is to be made.
#[derive(Clone, Copy)]
pub(super) struct Write {
    pub offset: u64,
    pub append: bool,
    /// It writes back a mapped page, which the kernel may keep locked until the reply.
    pub is_writeback: bool,
    /// The writer lacks the privilege to keep set-user-id and set-group-id bits.
    pub drop_privileges: bool,
    /// The kernel's number for it, which stays the same if it is sent again after a crash.
    pub request: u64,
}

impl Filesystem {
    /// Opens a node as `handle`. Truncating retires the file's layout.
    pub(super) fn open(
        &self,
        (id, handle): (NodeId, HandleId),
        flags: OFlags,
        caller: Caller,
    ) -> io::Result<Arc<OpenFile>> {
        let node = self.nodes.fd(id)?;
        let stat = fs::fstat(&node)?;
        if flags.contains(OFlags::TRUNC) {
            // The kernel refuses to truncate a running program. For a read-only open it does so only
            // after our answer, when the bytes would be gone.
            if flags & OFlags::RWMODE == OFlags::RDONLY && self.is_running(id) {
                return Err(Errno::TXTBSY.into());
            }
            self.server.store.retire(self.server.source.id(&stat));
            if !caller.is_root() {
                drop_privileges(&node)?;
            }
        }
        let file = reopen(&node, flags & (PASSED_ON | OFlags::TRUNC))?;
        let open = self.open_file((id, node), &stat, file, flags);
        open.reader().use_cache_if_at((&stat).into());
        // FUSE does not pass on fio's request to empty the cache, so a replay asks by this flag.
        if flags & (OFlags::RWMODE | OFlags::SYNC) == OFlags::RDONLY | OFlags::SYNC
            && self.server.stats.callers.is_replaying(caller.pid)
        {
            open.reader().evict(&self.server);
        }
        Ok(self.add_file(handle, open))
    }

    fn is_running(&self, node: NodeId) -> bool {
        self.files.iter().any(|open| open.node == node && open.flags.contains(FMODE_EXEC))
    }

    /// Creates and opens a file that belongs to `creator`.
    pub(super) fn create(
        &self,
        (at, handle): (NameIn, HandleId),
        mode: u32,
        flags: OFlags,
        creator: Creator,
    ) -> io::Result<(Entry, Arc<OpenFile>)> {
        let dir = self.nodes.fd(at.0)?;
        let exclusive = flags & PASSED_ON | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = creator.create(mode, |mode| match fs::openat(&dir, at.1, exclusive, mode) {
            // The file appeared behind the mount, and the kernel has not checked the caller's
            // access to it. `ESTALE` makes the kernel look it up again.
            Err(Errno::EXIST) if !flags.contains(OFlags::EXCL) => Err(Errno::STALE),
            opened => opened,
        })?;
        if sidecar_owner(at.1).is_some() {
            stash_if_paired(&dir, at.1)?;
        }
        let entry = self.register_node(at, reopen(&file, OFlags::PATH)?.into())?;
        let open = self.open_file((entry.id, entry.fd.clone()), &entry.stat, file.into(), flags);
        Ok((entry, self.add_file(handle, open)))
    }

    /// The state for a handle on `file`, which the daemon serves.
    pub(super) fn open_file(
        &self,
        node: (NodeId, NodeFd),
        stat: &fs::Stat,
        file: File,
        flags: OFlags,
    ) -> OpenFile {
        let id = self.server.source.id(stat);
        let (serving, path) = match flags & OFlags::RWMODE {
            OFlags::RDONLY if self.modes.page_cache => (Serving::Paged, self.nodes.path(node.0)),
            OFlags::RDONLY => (Serving::Direct, self.nodes.path(node.0)),
            _ => {
                self.has_written.store(true, Relaxed);
                let writer = self.server.source.add_writer(id);
                self.server.discard_cached(id, || self.nodes.path(node.0));
                (Serving::Writing(writer), None)
            }
        };
        OpenFile::new(node, Reader::new(&self.server, file.into(), id, path), serving, flags)
    }

    fn add_file(&self, handle: HandleId, open: OpenFile) -> Arc<OpenFile> {
        let is_eligible = self.modes.uses_kernel_cache()
            && open.may_be_left_to_kernel()
            && open.reader().volume().is_local_disk;
        self.kernel_cache.open(&self.server, &open, is_eligible);
        let open = Arc::new(open);
        self.files.insert(handle, open.clone());
        // A mapping may use pages from an earlier open, and then the daemon sees no read.
        if matches!(*open.serving(), Serving::Cached | Serving::Sampled) {
            self.watches.add(open.node, &open.reader());
        }
        open
    }

    /// Whether the kernel's pages are checked against the file before each read call on `open`.
    pub(super) fn checks_reads_of(&self, open: &OpenFile) -> bool {
        matches!(*open.serving(), Serving::Cached)
            || (self.modes.page_cache && open.reader().volume().is_local_disk)
    }

    /// One of a node's handles that are left to the kernel's cache.
    pub(super) fn cached_handle(&self, node: NodeId) -> Option<Arc<OpenFile>> {
        let is_cached = |open: &OpenFile| matches!(*open.serving(), Serving::Cached);
        self.files.iter().find(|open| open.node == node && is_cached(open)).map(|open| open.clone())
    }

    /// The open file for a handle, or `ESTALE` if a crash has lost it.
    pub(super) fn file(&self, handle: HandleId) -> io::Result<Arc<OpenFile>> {
        Ok(self.files.get(&handle).ok_or(Errno::STALE)?.clone())
    }

    /// Retires an open file's layout, and then runs `modify_file` on the file. If the disk is
    /// full, other layouts make room and it is run again.
    pub(super) fn modify_file<T>(
        &self,
        handle: HandleId,
        mut modify_file: impl FnMut(&File) -> io::Result<T>,
    ) -> io::Result<T> {
        self.modify(handle, |reader| {
            self.server.with_room(reader.volume(), || modify_file(&reader.source().file))
        })
    }

    fn modify<T>(
        &self,
        handle: HandleId,
        modify: impl FnOnce(&Reader) -> io::Result<T>,
    ) -> io::Result<T> {
        let open = self.file(handle)?;
        let reader = open.reader();
        self.server.store.retire(reader.source().id);
        self.watches.expecting(open.node, || modify(&reader))
    }

    /// Like [`Self::modify_file`], for a change that may add data at the end of the file.
    fn add_data<T>(
        &self,
        handle: HandleId,
        write: impl FnMut(&File) -> io::Result<T>,
    ) -> io::Result<T> {
        let open = self.file(handle)?;
        let modify = || self.modify_file(handle, write);
        self.kernel_cache.writing(open.node, open.reader().source(), modify)
    }

    /// Reads a range of an open file into `buffer`, and returns the bytes read.
    pub(super) fn read<'a>(
        &self,
        open: Arc<OpenFile>,
        request: Request,
        buffer: &'a mut Vec<u8>,
    ) -> io::Result<&'a [u8]> {
        let reader = open.reader();
        if request.process.is_none() {
            let bytes = request.offset..request.offset + u64::from(request.length);
            if matches!(*open.serving(), Serving::PassedThrough) {
                // This is readahead into a cache that a passthrough handle never reads, so prefetch
                // the source file instead.
                fetch(&reader.source().file, &bytes);
                return Err(Errno::AGAIN.into());
            }
            self.watches.add(open.node, &reader);
            self.kernel_cache.fill(&open, &bytes);
        }
        reader.read(&self.server, request, buffer)
    }

    /// Runs `copy_file_range` on the source files, which shares their blocks where it can.
    pub(super) fn copy(
        &self,
        (from, mut from_offset): (HandleId, u64),
        (to, mut to_offset): (HandleId, u64),
        length: u64,
    ) -> io::Result<usize> {
        let reader = self.file(from)?.reader();
        // A replacement's bytes on disk are not those that the mount shows. This error makes the
        // kernel copy with reads and writes instead.
        if reader.source().size_if_replaced()?.is_some() {
            return Err(Errno::NOTSUP.into());
        }
        let length = length.min(MAX_COPY_BYTES) as usize;
        self.add_data(to, |file| {
            let (from, to_offset) = (Some(&mut from_offset), Some(&mut to_offset));
            match fs::copy_file_range(&reader.source().file, from, file, to_offset, length) {
                // After `ENOSYS`, the kernel would never send this request again.
                Err(Errno::NOSYS) => Err(Errno::NOTSUP.into()),
                copied => Ok(copied?),
            }
        })
    }

    /// Writes `data` to an open file, and returns how many bytes were written.
    pub(super) fn write(&self, handle: HandleId, data: &[u8], write: Write) -> io::Result<usize> {
        let mut done =
            if write.append { self.begin_append(handle, write.request, data)? } else { 0 };
        let put = |file: &File| {
            if write.drop_privileges {
                drop_privileges(file)?;
            }
            // A disk that fills up takes a part first, and says so only when asked again.
            while let rest @ [_, ..] = &data[done..] {
                let written = match write.append {
                    true => pwritev2(file, &[IoSlice::new(rest)], 0, ReadWriteFlags::APPEND)?,
                    false => file.write_at(rest, write.offset + done as u64)?,
                };
                if written == 0 {
                    break;
                }
                done += written;
            }
            Ok(())
        };
        let result = if write.is_writeback {
            self.modify_file(handle, put)
        } else {
            self.add_data(handle, put)
        };
        if done > 0 { Ok(done) } else { result.map(|()| 0) }
    }

    /// Runs `fallocate` on an open file.
    pub(super) fn allocate(
        &self,
        handle: HandleId,
        mode: FallocateFlags,
        offset: u64,
        length: u64,
    ) -> io::Result<()> {
        let allocate = |file: &File| fs::fallocate(file, mode, offset, length);
        self.modify(handle, |reader| match allocate(&reader.source().file) {
            // Layouts are not given up for a request that would fail without them too.
            Err(Errno::NOSPC) if self.server.could_free(reader.volume(), length) => {
                self.server.with_room(reader.volume(), || Ok(allocate(&reader.source().file)?))
            }
            allocated => Ok(allocated?),
        })
    }

    /// Finds the next data or hole in an open file, for `SEEK_DATA` and `SEEK_HOLE`.
    pub(super) fn seek(&self, handle: HandleId, to: SeekFrom) -> io::Result<u64> {
        let reader = self.file(handle)?.reader();
        let size = reader.source().size_if_replaced()?;
        // A replacement has no holes.
        match (size, to) {
            (None, _) => Ok(fs::seek(&reader.source().file, to)?),
            (Some(size), SeekFrom::Data(offset)) if offset < size => Ok(offset),
            (Some(size), SeekFrom::Hole(offset)) if offset < size => Ok(size),
            (Some(_), _) => Err(Errno::NXIO.into()),
        }
    }

    /// Runs `fsync` on an open file, or with `data_only`, `fdatasync`.
    pub(super) fn sync(&self, handle: HandleId, data_only: bool) -> io::Result<()> {
        let open = self.file(handle)?;
        if data_only {
            open.reader().source().file.sync_data()
        } else {
            open.reader().source().file.sync_all()
        }
    }

    /// Handles a `close`. The caller waits for this, but not for the release after the last close.
    pub(super) fn flush(&self, handle: HandleId) -> io::Result<()> {
        let open = self.file(handle)?;
        if !matches!(*open.serving(), Serving::Writing(_)) {
            open.reader().close();
            return Ok(());
        }
        // A network filesystem reports failed writes when a descriptor is closed.
        let duplicate =
            std::os::fd::IntoRawFd::into_raw_fd(open.reader().source().file.try_clone()?);
        // SAFETY: the descriptor was just made, and nothing else knows it.
        if unsafe { libc::close(duplicate) } == 0 {
            Ok(())
        } else {
            Err(io::Error::last_os_error())
        }
    }

    /// Frees a handle after its last close, and records its visits.
    pub(super) fn release(&self, handle: HandleId) {
        // Record the visits before removing the handle, so that a request for patterns cannot miss
        // them.
        if let Ok(open) = self.file(handle) {
            open.reader().prefetch_next_files(&self.server);
            open.reader().finish(&self.server);
            self.kernel_cache.evict_duplicates(&self.server, &open);
            // A reader may have got past the discard at the open.
            if matches!(*open.serving(), Serving::Writing(_)) {
                self.server
                    .discard_cached(open.reader().source().id, || self.nodes.path(open.node));
            }
        }
        self.erase_handle(handle);
        let Some((_, open)) = self.files.remove(&handle) else { return };
        self.passthrough.release(open.node);
        self.kernel_cache.release(&open);
        // The watch holds a reader, which must be that of a handle that is still open.
        let other = || self.files.iter().find(|other| other.node == open.node).map(|o| o.reader());
        self.watches.hand_over(open.node, other);
    }
}

/// Clears set-user-id and set-group-id, as a write must. The source filesystem does this itself for
/// an unprivileged daemon, but not for root.
fn drop_privileges(file: impl AsFd) -> io::Result<()> {
    let mode = Mode::from_raw_mode(fs::fstat(&file)?.st_mode);
    let privileges = if mode.contains(Mode::XGRP) { Mode::SUID | Mode::SGID } else { Mode::SUID };
    if mode.intersects(privileges) && rustix::process::geteuid().is_root() {
        fs::chmod(path_of(&file), mode - privileges)?;
    }
    Ok(())
}
