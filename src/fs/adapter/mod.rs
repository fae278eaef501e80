//! The FUSE side of [`Filesystem`]: each handler is one call and one reply.
//!
//! A pool of *workers* (threads) takes requests from the kernel. Requests that may be slow run in
//! *lanes*, each of which limits how many workers one kind of request can occupy.

mod connection;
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

pub(crate) use self::connection::{KernelOffer, attach, connect};
use self::connection::{id_of, negotiate};
pub(crate) use self::invalidate::invalidate;
use self::reply::Pending;
use self::slow::Lanes;
use self::workers::ActiveRequest;
pub(crate) use self::workers::WorkerPool;
use super::Filesystem;
use super::attributes::SetAttributes;
use super::creator::{Acting, Caller, Creator};
use super::files::Write;
use super::names::NameIn;
use super::originals::Change;
use crate::serve;
use crate::store::in_place::name_key;

/// Implements fuser's callbacks by calling `Filesystem` and replying with the result.
pub(crate) struct Adapter {
    fs: Arc<Filesystem>,
    workers: Arc<WorkerPool>,
    lanes: Lanes,
    /// Spare read buffers. They form a stack, so each request gets the one most likely to be in the
    /// CPU cache.
    buffers: Mutex<Vec<Vec<u8>>>,
}

impl Adapter {
    /// An adapter whose lanes are sized for `threads` worker threads.
    pub(crate) fn new(fs: Arc<Filesystem>, workers: Arc<WorkerPool>, threads: usize) -> Self {
        Self { fs, workers, lanes: Lanes::new(threads), buffers: Mutex::default() }
    }

    /// Starts an `operation` on a directory entry. Keep the first result until the reply is sent.
    fn begin<R>(
        &self,
        request: &Request,
        operation: &'static str,
        at: NameIn,
        reply: R,
    ) -> ((Option<Acting>, ActiveRequest<'_>), Pending<R>) {
        let active = self.workers.begin(request.pid());
        let acting = self.fs.acts_as_callers().then(|| caller(request).act()).flatten();
        ((acting, active), Pending { reply, operation, at: (at.0, at.1.into()) })
    }

    /// Like [`Self::begin`], for an operation on a node.
    fn begin_on<R>(
        &self,
        request: &Request,
        operation: &'static str,
        id: INodeNo,
        reply: R,
    ) -> ((Option<Acting>, ActiveRequest<'_>), Pending<R>) {
        self.begin(request, operation, (id, "".as_ref()), reply)
    }

    /// Like [`Self::begin_on`], for I/O through a handle. That has the rights of whoever opened it.
    fn begin_io<R>(
        &self,
        request: &Request,
        operation: &'static str,
        id: INodeNo,
        reply: R,
    ) -> (ActiveRequest<'_>, Pending<R>) {
        (self.workers.begin(request.pid()), Pending { reply, operation, at: (id, "".into()) })
    }

    /// The handle for a request that opens something. If a process that crashed had opened it
    /// already, that one is closed, since the kernel never heard of it.
    fn new_handle(&self, request: &Request) -> FileHandle {
        let (id, is_resent) = id_of(request);
        if is_resent {
            self.fs.release(FileHandle(id));
            self.fs.release_dir(FileHandle(id));
        }
        FileHandle(id)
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
        if negotiate(self.fs.modes, config)?.contains(InitFlags::FUSE_PASSTHROUGH) {
            self.fs.passthrough.enable();
        }
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let (_active, reply) = self.begin(request, "lookup", (parent, name), reply);
        let fs = self.fs.lock_name(name);
        let entry = fs.lookup((parent, name));
        let entry = entry.inspect(|e| fs.kernel_cache.screen(e.id, e.stat.st_size as u64));
        reply.send(&fs, entry.map(|entry| (entry, fs.modes.name_life())));
    }

    fn forget(&self, request: &Request, id: INodeNo, lookups: u64) {
        let _active = self.workers.begin(request.pid());
        self.fs.forget(id, lookups);
    }

    /// Handles the batch as one active request. fuser's default would start one for each node, and
    /// the thread might be parked with nodes still to forget.
    fn batch_forget(&self, request: &Request, nodes: &[Forget]) {
        let _active = self.workers.begin(request.pid());
        nodes.iter().for_each(|node| self.fs.forget(node.ino(), node.nlookup()));
    }

    fn getattr(
        &self,
        request: &Request,
        id: INodeNo,
        handle: Option<FileHandle>,
        reply: ReplyAttr,
    ) {
        let (_active, reply) = self.begin_on(request, "getattr", id, reply);
        self.attributes(id, handle, reply);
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
        let (_active, reply) = self.begin_on(request, "setattr", id, reply);
        let times = atime.or(mtime).map(|_| Timestamps {
            last_access: reply::timespec(atime),
            last_modification: reply::timespec(mtime),
        });
        let changes = SetAttributes { mode, uid, gid, size, times, handle };
        let change = match size {
            Some(0) => Change::Discards,
            Some(_) => Change::NeedsOriginal(fs::Access::WRITE_OK),
            None => Change::None,
        };
        let set = move |fs: &Filesystem| fs.set_attributes(id, changes).map(|stat| (id, stat));
        self.change((id, None), change, set, |fs, stat| reply.send(fs, stat));
    }

    fn access(&self, request: &Request, id: INodeNo, mask: AccessFlags, reply: ReplyEmpty) {
        let (_active, reply) = self.begin_on(request, "access", id, reply);
        reply.send(
            &self.fs,
            self.fs.lock_node(id).access(id, fs::Access::from_bits_retain(mask.bits() as _)),
        );
    }

    fn readlink(&self, request: &Request, id: INodeNo, reply: ReplyData) {
        let (_active, reply) = self.begin_on(request, "readlink", id, reply);
        reply.send(&self.fs, self.fs.lock_node(id).readlink(id));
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
        let (_active, reply) = self.begin(request, "mknod", (parent, name), reply);
        reply.send(
            &self.fs,
            self.fs.lock_name(name).mknod((parent, name), mode, device, creator(owner, umask)),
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
        let (_active, reply) = self.begin(request, "mkdir", (parent, name), reply);
        reply.send(
            &self.fs,
            self.fs.lock_name(name).mkdir((parent, name), mode, creator(owner, umask)),
        );
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let (_active, reply) = self.begin(request, "unlink", (parent, name), reply);
        let (leftovers, name) = (self.fs.with_leftovers(&[(parent, name)]), name.to_owned());
        self.after_clearing(leftovers, reply, move |fs| {
            fs.lock_name(&name).remove((parent, &name), AtFlags::empty())
        });
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let (_active, reply) = self.begin(request, "rmdir", (parent, name), reply);
        let owned = name.to_owned();
        let remove = move |fs: &Filesystem| fs.remove((parent, &owned), AtFlags::REMOVEDIR);
        match remove(&self.fs) {
            // The directory may hold only leftovers. If it cannot be listed, `ENOTEMPTY` is a more
            // useful error than the listing's.
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {
                let leftovers = self.fs.leftovers_in((parent, name)).unwrap_or_default();
                self.after_clearing(Ok(leftovers), reply, remove);
            }
            removed => reply.send(&self.fs, removed),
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
        let (_active, reply) = self.begin(request, "symlink", (parent, name), reply);
        reply.send(
            &self.fs,
            self.fs.lock_name(name).symlink((parent, name), target, creator(owner, 0)),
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
        let (_active, reply) = self.begin(request, "rename", (parent, name), reply);
        let flags = fs::RenameFlags::from_bits_retain(flags.bits());
        // A process that crashed may have made the exchange, and a second one would undo it.
        if id_of(request).1 && flags.contains(fs::RenameFlags::EXCHANGE) {
            return reply.send(&self.fs, Err(rustix::io::Errno::IO.into()));
        }
        let leftovers = self.fs.with_leftovers(&[(parent, name), (new_parent, new_name)]);
        let (from, to) = (name.to_owned(), new_name.to_owned());
        self.after_clearing(leftovers, reply, move |fs| {
            let fs = fs.lock(&[name_key(&from), name_key(&to)]);
            fs.rename((parent, &from), (new_parent, &to), flags)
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
        let (_active, reply) = self.begin(request, "link", (parent, name), reply);
        let (key, name) = (name_key(name), name.to_owned());
        let link = move |fs: &Filesystem| fs.link(id, (parent, &name));
        let change = Change::NeedsOriginal(fs::Access::EXISTS);
        self.change((id, Some(key)), change, link, |fs, entry| reply.send(fs, entry));
    }

    fn open(&self, request: &Request, id: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let (_active, reply) = self.begin_on(request, "open", id, reply);
        let (flags, caller) = (oflags(flags.0), caller(request));
        let handle = self.new_handle(request);
        let change = match flags & OFlags::RWMODE {
            _ if flags.contains(OFlags::TRUNC) => Change::Discards,
            OFlags::RDONLY => Change::None,
            _ => Change::NeedsOriginal(fs::Access::WRITE_OK),
        };
        let open = move |fs: &Filesystem| fs.open((id, handle), flags, caller);
        self.change((id, None), change, open, move |fs, file| {
            open::opened(fs, (reply, handle), file)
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
        let (_active, reply) = self.begin(request, "create", (parent, name), reply);
        let (creator, handle) = (creator(owner, umask), self.new_handle(request));
        let fs = self.fs.lock_name(name);
        let made = fs.create(((parent, name), handle), mode, oflags(flags), creator);
        open::created(&fs, (reply, handle), made);
    }

    fn read(
        &self,
        request: &Request,
        id: INodeNo,
        handle: FileHandle,
        offset: u64,
        length: u32,
        _: OpenFlags,
        owner: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let (_active, reply) = self.begin_io(request, "read", id, reply);
        let caller =
            serve::Caller { uid: request.uid().unwrap_or(u32::MAX), thread: request.pid() };
        let request =
            serve::Request { offset, length, process: owner.map(|owner| owner.0), caller };
        let open = match self.fs.file(handle) {
            Ok(open) => open,
            Err(error) => return reply.send(&self.fs, Err::<&[u8], _>(error)),
        };
        let needs_network = open.reader().needs_network(&self.fs.server, request);
        let lane = if needs_network { &self.lanes.fetches } else { &self.lanes.reads };
        lane.run(self, move |this| {
            let mut buffer = this.buffers.lock().pop().unwrap_or_default();
            reply.send(&this.fs, this.fs.read(open, request, &mut buffer));
            this.buffers.lock().push(buffer);
        });
    }

    fn write(
        &self,
        request: &Request,
        id: INodeNo,
        handle: FileHandle,
        offset: u64,
        data: &[u8],
        how: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let (_active, reply) = self.begin_io(request, "write", id, reply);
        let is_writeback = how.contains(WriteFlags::FUSE_WRITE_CACHE);
        let append = flags.0 & libc::O_APPEND != 0 && !is_writeback;
        let drop_privileges = how.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID);
        let write =
            Write { offset, append, is_writeback, drop_privileges, request: id_of(request).0 };
        let lanes = &self.lanes;
        match lanes.writes.is_full().then(|| lanes.queued_data.try_reserve(data.len())).flatten() {
            Some(memory) => {
                let data = data.to_vec();
                lanes.writes.run(self, move |this| {
                    reply.send(&this.fs, this.fs.write(handle, &data, write));
                    drop(memory);
                });
            }
            None => {
                let _turn = lanes.writes.enter(self);
                reply.send(&self.fs, self.fs.write(handle, data, write));
            }
        }
    }

    fn copy_file_range(
        &self,
        request: &Request,
        id: INodeNo,
        from: FileHandle,
        from_offset: u64,
        _: INodeNo,
        to: FileHandle,
        to_offset: u64,
        length: u64,
        _: CopyFileRangeFlags,
        reply: ReplyWrite,
    ) {
        let (_active, reply) = self.begin_io(request, "copy_file_range", id, reply);
        self.writing(reply, move |fs| fs.copy((from, from_offset), (to, to_offset), length));
    }

    fn syncfs(&self, request: &Request, id: INodeNo, reply: ReplyEmpty) {
        let (_active, reply) = self.begin_io(request, "syncfs", id, reply);
        self.writing(reply, Filesystem::sync_volumes);
    }

    fn flush(
        &self,
        request: &Request,
        id: INodeNo,
        handle: FileHandle,
        _: LockOwner,
        reply: ReplyEmpty,
    ) {
        let (_active, reply) = self.begin_io(request, "flush", id, reply);
        reply.send(&self.fs, self.fs.flush(handle));
    }

    fn release(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let _active = self.workers.begin(request.pid());
        self.fs.release(handle);
        reply.ok();
    }

    fn fsync(
        &self,
        request: &Request,
        id: INodeNo,
        handle: FileHandle,
        data_only: bool,
        reply: ReplyEmpty,
    ) {
        let (_active, reply) = self.begin_io(request, "fsync", id, reply);
        self.writing(reply, move |fs| fs.sync(handle, data_only));
    }

    fn fallocate(
        &self,
        request: &Request,
        id: INodeNo,
        handle: FileHandle,
        offset: u64,
        length: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let (_active, reply) = self.begin_io(request, "fallocate", id, reply);
        let mode = fs::FallocateFlags::from_bits_retain(mode as u32);
        self.writing(reply, move |fs| fs.allocate(handle, mode, offset, length));
    }

    fn lseek(
        &self,
        request: &Request,
        id: INodeNo,
        handle: FileHandle,
        offset: i64,
        whence: i32,
        reply: ReplyLseek,
    ) {
        let (_active, reply) = self.begin_io(request, "lseek", id, reply);
        // The kernel answers the other kinds itself.
        let to = if whence == libc::SEEK_DATA { SeekFrom::Data } else { SeekFrom::Hole };
        reply.send(&self.fs, self.fs.seek(handle, to(offset as u64)));
    }

    fn opendir(&self, request: &Request, id: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let (_active, reply) = self.begin_on(request, "opendir", id, reply);
        let handle = self.new_handle(request);
        reply.send(&self.fs, self.fs.lock_node(id).open_dir((id, handle)).map(|()| handle));
    }

    fn readdir(
        &self,
        request: &Request,
        id: INodeNo,
        handle: FileHandle,
        offset: u64,
        reply: ReplyDirectory,
    ) {
        let (_active, mut reply) = self.begin_on(request, "readdir", id, reply);
        let add = |id, next, kind, name: &OsStr| reply.reply.add(id, next, reply::kind(kind), name);
        let listed = self.fs.list((id, handle), offset, add);
        reply.send(&self.fs, listed);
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
        self.fs.release_dir(handle);
        reply.ok();
    }

    fn fsyncdir(
        &self,
        request: &Request,
        id: INodeNo,
        handle: FileHandle,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let (_active, reply) = self.begin_io(request, "fsyncdir", id, reply);
        self.writing(reply, move |fs| fs.sync_dir(handle));
    }

    fn statfs(&self, request: &Request, id: INodeNo, reply: ReplyStatfs) {
        let (_active, reply) = self.begin_on(request, "statfs", id, reply);
        reply.send(&self.fs, self.fs.lock_node(id).statfs(id));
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
        let (_active, reply) = self.begin_on(request, "setxattr", id, reply);
        let flags = fs::XattrFlags::from_bits_retain(flags as u32);
        reply.send(
            &self.fs,
            self.fs.lock_node(id).set_xattr(id, name, value, flags, caller(request)),
        );
    }

    fn getxattr(&self, request: &Request, id: INodeNo, name: &OsStr, room: u32, reply: ReplyXattr) {
        let (_active, reply) = self.begin_on(request, "getxattr", id, reply);
        reply.send(&self.fs, self.fs.lock_node(id).xattr(id, name).map(|value| (room, value)));
    }

    fn listxattr(&self, request: &Request, id: INodeNo, room: u32, reply: ReplyXattr) {
        let (_active, reply) = self.begin_on(request, "listxattr", id, reply);
        let names = self.fs.lock_node(id).xattr_names(id, caller(request));
        reply.send(&self.fs, names.map(|names| (room, names)));
    }

    fn removexattr(&self, request: &Request, id: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let (_active, reply) = self.begin_on(request, "removexattr", id, reply);
        reply.send(&self.fs, self.fs.lock_node(id).remove_xattr(id, name));
    }
}
