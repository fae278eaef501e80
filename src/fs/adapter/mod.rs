//! The FUSE side of [`Filesystem`]: each handler is one call and one reply.

mod backings;
mod invalidate;
mod lane;
mod open;
mod reply;
mod slow;
mod workers;

use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use fuser::*;
use parking_lot::Mutex;
use rustix::fs::{self, AtFlags, OFlags, SeekFrom, Timestamps};
use tracing::warn;

use self::backings::Backings;
pub use self::invalidate::invalidate;
use self::reply::errno;
use self::slow::Lanes;
pub use self::workers::WorkerPool;
use super::Filesystem;
use super::attributes::Changes;
use super::creator::{Caller, Creator};
use super::files::Write;
use super::originals::Change;
use crate::serve;
use crate::store::in_place::name_key;

const MAX_REQUEST_BYTES: u32 = 1 << 20;
/// More readahead than this makes unwanted columns look read.
const PAGE_CACHE_READAHEAD: u32 = 16 << 10;
const MAX_BACKGROUND_REQUESTS: u16 = 64;
/// The kernel passes `syncfs` on to a daemon with root that asks for it. fuser has no name for it.
const FUSE_HAS_SYNCFS: InitFlags = InitFlags::from_bits_retain(1 << 43);

pub struct Adapter {
    fs: Arc<Filesystem>,
    modes: Modes,
    workers: Arc<WorkerPool>,
    backings: Backings,
    lanes: Lanes,
    /// A stack hands each request the buffer that is still in the processor's cache.
    buffers: Mutex<Vec<Vec<u8>>>,
}

#[derive(Clone, Copy)]
pub struct Modes {
    /// Reads go through the kernel's cache rather than arriving exact.
    pub page_cache: bool,
    /// Other users may come, so the kernel must check their access. Otherwise every caller has
    /// the daemon's own ids and the source's checks suffice, which halves the cost of an open.
    pub shared: bool,
    /// The kernel reads the source by itself where the daemon has nothing to add.
    pub passthrough: bool,
}

impl Adapter {
    /// `threads` is how many take requests.
    pub fn new(
        fs: Arc<Filesystem>,
        modes: Modes,
        workers: Arc<WorkerPool>,
        threads: usize,
    ) -> Self {
        let (backings, buffers) = Default::default();
        Self { fs, modes, workers, backings, lanes: Lanes::new(threads), buffers }
    }
}

fn creator(owner: Owner, umask: u32) -> Creator {
    Creator { uid: owner.uid, gid: owner.gid, umask }
}

fn caller(request: &Request) -> Caller {
    Caller { uid: request.uid(), gid: request.gid(), pid: request.pid() }
}

fn oflags(flags: i32) -> OFlags {
    OFlags::from_bits_retain(flags as u32)
}

impl fuser::Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let mut wanted = InitFlags::FUSE_DONT_MASK
            | InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_AUTO_INVAL_DATA
            | InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP
            | InitFlags::FUSE_ATOMIC_O_TRUNC
            // An NFS client's handle outlives the kernel's inode, and a node does not.
            | InitFlags::FUSE_NO_EXPORT_SUPPORT
            | FUSE_HAS_SYNCFS;
        wanted.set(InitFlags::FUSE_POSIX_ACL, self.modes.shared);
        wanted.set(InitFlags::FUSE_PASSTHROUGH, self.modes.passthrough);
        let offered = wanted & config.capabilities();
        if offered.contains(InitFlags::FUSE_PASSTHROUGH) {
            let _ = config.set_max_stack_depth(1);
        } else if std::mem::take(&mut self.modes.passthrough) {
            warn!("this kernel has no FUSE passthrough, so the daemon serves every read");
        }
        if self.modes.page_cache {
            let _ = config.set_max_readahead(PAGE_CACHE_READAHEAD);
        } else if !offered.contains(InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP) {
            warn!("this kernel refuses shared mappings here, which Polars needs; use --page-cache");
        }
        let _ = config.set_max_write(MAX_REQUEST_BYTES);
        let _ = config.set_max_background(MAX_BACKGROUND_REQUESTS);
        config.add_capabilities(offered).map_err(|_| io::Error::from_raw_os_error(libc::EPROTO))
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let _active = self.workers.begin(request.pid());
        reply::entry(reply, self.fs.lock_name(name).lookup((parent.0, name)));
    }

    fn forget(&self, request: &Request, id: INodeNo, lookups: u64) {
        let _active = self.workers.begin(request.pid());
        self.fs.nodes.forget(id.0, lookups);
    }

    /// The default would take a shift for each node, and might rest with others still to do.
    fn batch_forget(&self, request: &Request, nodes: &[Forget]) {
        let _active = self.workers.begin(request.pid());
        nodes.iter().for_each(|node| self.fs.nodes.forget(node.ino().0, node.nlookup()));
    }

    fn getattr(&self, request: &Request, id: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let _active = self.workers.begin(request.pid());
        reply::attr(reply, id, self.fs.lock_node(id.0).stat(id.0));
    }

    fn setattr(
        &self,
        request: &Request,
        id: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        atime: Option<TimeOrNow>,
        mtime: Option<TimeOrNow>,
        _ctime: Option<SystemTime>,
        handle: Option<FileHandle>,
        _crtime: Option<SystemTime>,
        _chgtime: Option<SystemTime>,
        _bkuptime: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _kill_suid_gid: bool,
        reply: ReplyAttr,
    ) {
        let _active = self.workers.begin(request.pid());
        let times = atime.or(mtime).map(|_| Timestamps {
            last_access: reply::timespec(atime),
            last_modification: reply::timespec(mtime),
        });
        let changes =
            Changes { mode, uid, gid, size, times, handle: handle.map(|handle| handle.0) };
        let change = match size {
            Some(0) => Change::Discards,
            Some(_) => Change::Keeps(fs::Access::WRITE_OK),
            None => Change::None,
        };
        let set = move |fs: &Filesystem| fs.set_attributes(id.0, changes);
        self.change((id.0, None), change, set, move |_, stat| reply::attr(reply, id, stat));
    }

    fn access(&self, request: &Request, id: INodeNo, mask: AccessFlags, reply: ReplyEmpty) {
        let _active = self.workers.begin(request.pid());
        reply::empty(
            reply,
            self.fs.lock_node(id.0).access(id.0, fs::Access::from_bits_retain(mask.bits() as _)),
        );
    }

    fn readlink(&self, request: &Request, id: INodeNo, reply: ReplyData) {
        let _active = self.workers.begin(request.pid());
        match self.fs.lock_node(id.0).readlink(id.0) {
            Ok(target) => reply.data(target.as_bytes()),
            Err(error) => reply.error(errno(error)),
        }
    }

    fn mknod(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        device: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        let _active = self.workers.begin(request.pid());
        reply::entry(
            reply,
            self.fs.lock_name(name).mknod((parent.0, name), mode, device, creator(owner, umask)),
        );
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        let _active = self.workers.begin(request.pid());
        reply::entry(
            reply,
            self.fs.lock_name(name).mkdir((parent.0, name), mode, creator(owner, umask)),
        );
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let _active = self.workers.begin(request.pid());
        let (leftovers, name) = (self.fs.with_leftovers(&[(parent.0, name)]), name.to_owned());
        self.after_clearing(leftovers, reply, move |fs| {
            fs.lock_name(&name).remove((parent.0, &name), AtFlags::empty())
        });
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let _active = self.workers.begin(request.pid());
        let owned = name.to_owned();
        let remove = move |fs: &Filesystem| fs.remove((parent.0, &owned), AtFlags::REMOVEDIR);
        match remove(&self.fs) {
            // If it cannot be listed, that it is not empty is the better answer.
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {
                let leftovers = self.fs.leftovers_in((parent.0, name)).unwrap_or_default();
                self.after_clearing(Ok(leftovers), reply, remove);
            }
            removed => reply::empty(reply, removed),
        }
    }

    fn symlink(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        let _active = self.workers.begin(request.pid());
        reply::entry(
            reply,
            self.fs.lock_name(name).symlink((parent.0, name), target, creator(owner, 0)),
        );
    }

    fn rename(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let _active = self.workers.begin(request.pid());
        let flags = fs::RenameFlags::from_bits_retain(flags.bits());
        let leftovers = self.fs.with_leftovers(&[(parent.0, name), (new_parent.0, new_name)]);
        let (from, to) = (name.to_owned(), new_name.to_owned());
        self.after_clearing(leftovers, reply, move |fs| {
            let fs = fs.lock(&[name_key(&from), name_key(&to)]);
            fs.rename((parent.0, &from), (new_parent.0, &to), flags)
        });
    }

    fn link(
        &self,
        request: &Request,
        id: INodeNo,
        parent: INodeNo,
        name: &OsStr,
        reply: ReplyEntry,
    ) {
        let _active = self.workers.begin(request.pid());
        let (key, name) = (name_key(name), name.to_owned());
        let link = move |fs: &Filesystem| fs.link(id.0, (parent.0, &name));
        let change = Change::Keeps(fs::Access::EXISTS);
        self.change((id.0, Some(key)), change, link, |_, entry| reply::entry(reply, entry));
    }

    fn open(&self, request: &Request, id: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let _active = self.workers.begin(request.pid());
        let (flags, caller) = (oflags(flags.0), caller(request));
        let change = match flags & OFlags::RWMODE {
            _ if flags.contains(OFlags::TRUNC) => Change::Discards,
            OFlags::RDONLY => Change::None,
            _ => Change::Keeps(fs::Access::WRITE_OK),
        };
        let open = move |fs: &Filesystem| fs.open(id.0, flags, caller);
        self.change((id.0, None), change, open, move |this, handle| match handle {
            Ok(handle) => this.opened(reply, id.0, handle),
            Err(error) => reply.error(errno(error)),
        });
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        flags: i32,
        _: bool,
        owner: Owner,
        reply: ReplyCreate,
    ) {
        let _active = self.workers.begin(request.pid());
        match self.fs.lock_name(name).create(
            (parent.0, name),
            mode,
            oflags(flags),
            creator(owner, umask),
        ) {
            Ok((entry, handle)) => self.created(reply, &entry, handle),
            Err(error) => reply.error(errno(error)),
        }
    }

    fn read(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        length: u32,
        _: OpenFlags,
        owner: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let _active = self.workers.begin(request.pid());
        let request = serve::Request { offset, length, process: owner.map(|owner| owner.0) };
        self.lanes.reads.run(self, move |this| {
            let mut buffer = this.buffers.lock().pop().unwrap_or_default();
            match this.fs.read(handle.0, request, &mut buffer) {
                Ok(data) => reply.data(data),
                Err(error) => reply.error(errno(error)),
            }
            this.buffers.lock().push(buffer);
        });
    }

    fn write(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        data: &[u8],
        how: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let _active = self.workers.begin(request.pid());
        let append = flags.0 & libc::O_APPEND != 0 && !how.contains(WriteFlags::FUSE_WRITE_CACHE);
        let drop_privileges = how.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID);
        let write = Write { offset, append, drop_privileges };
        let lanes = &self.lanes;
        match lanes.writes.is_full().then(|| lanes.queued_data.try_reserve(data.len())).flatten() {
            Some(memory) => {
                let data = data.to_vec();
                lanes.writes.run(self, move |this| {
                    reply::written(reply, this.fs.write(handle.0, &data, write));
                    drop(memory);
                });
            }
            None => {
                let _turn = lanes.writes.enter(self);
                reply::written(reply, self.fs.write(handle.0, data, write));
            }
        }
    }

    fn copy_file_range(
        &self,
        request: &Request,
        _: INodeNo,
        from: FileHandle,
        from_offset: u64,
        _: INodeNo,
        to: FileHandle,
        to_offset: u64,
        length: u64,
        _: CopyFileRangeFlags,
        reply: ReplyWrite,
    ) {
        let _active = self.workers.begin(request.pid());
        self.lanes.writes.run(self, move |this| {
            reply::written(reply, this.fs.copy((from.0, from_offset), (to.0, to_offset), length));
        });
    }

    fn syncfs(&self, request: &Request, _: INodeNo, reply: ReplyEmpty) {
        let _active = self.workers.begin(request.pid());
        self.writing(reply, Filesystem::sync_volumes);
    }

    fn flush(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: LockOwner,
        reply: ReplyEmpty,
    ) {
        let _active = self.workers.begin(request.pid());
        reply::empty(reply, self.fs.flush(handle.0));
    }

    fn release(
        &self,
        request: &Request,
        id: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let _active = self.workers.begin(request.pid());
        self.backings.release(id.0);
        self.fs.release(handle.0);
        reply.ok();
    }

    fn fsync(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        data_only: bool,
        reply: ReplyEmpty,
    ) {
        let _active = self.workers.begin(request.pid());
        self.writing(reply, move |fs| fs.sync(handle.0, data_only));
    }

    fn fallocate(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        length: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let _active = self.workers.begin(request.pid());
        let mode = fs::FallocateFlags::from_bits_retain(mode as u32);
        self.writing(reply, move |fs| fs.allocate(handle.0, mode, offset, length));
    }

    fn lseek(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: i64,
        whence: i32,
        reply: ReplyLseek,
    ) {
        let _active = self.workers.begin(request.pid());
        // The kernel answers the other kinds itself.
        let to = if whence == libc::SEEK_DATA { SeekFrom::Data } else { SeekFrom::Hole };
        match self.fs.seek(handle.0, to(offset as u64)) {
            Ok(offset) => reply.offset(offset as i64),
            Err(error) => reply.error(errno(error)),
        }
    }

    fn opendir(&self, request: &Request, id: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let _active = self.workers.begin(request.pid());
        match self.fs.lock_node(id.0).open_dir(id.0) {
            Ok(handle) => reply.opened(FileHandle(handle), FopenFlags::empty()),
            Err(error) => reply.error(errno(error)),
        }
    }

    fn readdir(
        &self,
        request: &Request,
        id: INodeNo,
        handle: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        let _active = self.workers.begin(request.pid());
        let add =
            |id, next, kind, name: &OsStr| reply.add(INodeNo(id), next, reply::kind(kind), name);
        match self.fs.list((id.0, handle.0), offset, add) {
            Ok(()) => reply.ok(),
            Err(error) => reply.error(errno(error)),
        }
    }

    fn releasedir(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        reply: ReplyEmpty,
    ) {
        let _active = self.workers.begin(request.pid());
        self.fs.release_dir(handle.0);
        reply.ok();
    }

    fn fsyncdir(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let _active = self.workers.begin(request.pid());
        self.writing(reply, move |fs| fs.sync_dir(handle.0));
    }

    fn statfs(&self, request: &Request, id: INodeNo, reply: ReplyStatfs) {
        let _active = self.workers.begin(request.pid());
        match self.fs.lock_node(id.0).statfs(id.0) {
            Ok(s) => {
                let (block, name, fragment) =
                    (s.f_bsize as u32, s.f_namemax as u32, s.f_frsize as u32);
                reply.statfs(
                    s.f_blocks, s.f_bfree, s.f_bavail, s.f_files, s.f_ffree, block, name, fragment,
                );
            }
            Err(error) => reply.error(errno(error)),
        }
    }

    fn setxattr(
        &self,
        request: &Request,
        id: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: i32,
        _: u32,
        reply: ReplyEmpty,
    ) {
        let _active = self.workers.begin(request.pid());
        let flags = fs::XattrFlags::from_bits_retain(flags as u32);
        reply::empty(
            reply,
            self.fs.lock_node(id.0).set_xattr(id.0, name, value, flags, caller(request)),
        );
    }

    fn getxattr(&self, request: &Request, id: INodeNo, name: &OsStr, room: u32, reply: ReplyXattr) {
        let _active = self.workers.begin(request.pid());
        reply::xattr(reply, room, self.fs.lock_node(id.0).xattr(id.0, name));
    }

    fn listxattr(&self, request: &Request, id: INodeNo, room: u32, reply: ReplyXattr) {
        let _active = self.workers.begin(request.pid());
        reply::xattr(reply, room, self.fs.lock_node(id.0).xattr_names(id.0, caller(request)));
    }

    fn removexattr(&self, request: &Request, id: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let _active = self.workers.begin(request.pid());
        reply::empty(reply, self.fs.lock_node(id.0).remove_xattr(id.0, name));
    }
}
