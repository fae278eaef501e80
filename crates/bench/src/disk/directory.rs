//! A directory whose files are as slow to read as if they were on the drive. It needs no root.
//!
//! It passes on only what a table and a store need. Each file lies in one piece on the drive, and
//! names, attributes and writes cost nothing.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, DirEntryExt, FileExt, MetadataExt};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use colfs_system::path_of;
use fuser::*;
use parking_lot::Mutex;

use super::FOREVER;
use super::drive::{Drive, Place, Transfer};

/// How far apart the files start on the drive.
const FILE_SPACING: u64 = 1 << 30;
/// How many readahead requests may be outstanding. With the default of 12 the drive's queue would
/// never fill.
const MAX_BACKGROUND_REQUESTS: u16 = 256;

/// The FUSE filesystem that shows a real directory through the drive.
pub(super) struct SlowDirectory {
    drive: Drive,
    /// Every file and directory met so far, with where it starts on the drive. They are kept open,
    /// so that no inode number is used twice.
    nodes: Mutex<HashMap<INodeNo, (Arc<File>, u64)>>,
}

impl SlowDirectory {
    /// Shows the directory `root`.
    pub(super) fn new(drive: Drive, root: &Path) -> io::Result<Self> {
        let root = (INodeNo::ROOT, (Arc::new(File::open(root)?), 0));
        Ok(Self { drive, nodes: Mutex::new([root].into()) })
    }

    fn file(&self, ino: INodeNo) -> Arc<File> {
        self.nodes.lock()[&ino].0.clone()
    }

    fn path(&self, parent: INodeNo, name: &OsStr) -> PathBuf {
        Path::new(&path_of(self.file(parent))).join(name)
    }

    fn enter(&self, path: &Path) -> io::Result<FileAttr> {
        let file = File::options().read(true).write(!path.is_dir()).open(path)?;
        let (ino, mut nodes) = (INodeNo(file.metadata()?.ino()), self.nodes.lock());
        let start = nodes.len() as u64 * FILE_SPACING;
        attributes(ino, &nodes.entry(ino).or_insert((file.into(), start)).0)
    }
}

fn attributes(ino: INodeNo, file: &File) -> io::Result<FileAttr> {
    let stat = file.metadata()?;
    Ok(FileAttr {
        ino,
        size: stat.len(),
        blocks: stat.blocks(),
        atime: UNIX_EPOCH,
        mtime: stat.modified()?,
        ctime: UNIX_EPOCH + Duration::new(stat.ctime() as u64, stat.ctime_nsec() as u32),
        crtime: UNIX_EPOCH,
        kind: kind(stat.is_dir()),
        perm: stat.mode() as u16 & 0o7777,
        nlink: stat.nlink() as u32,
        uid: stat.uid(),
        gid: stat.gid(),
        rdev: 0,
        blksize: 4096,
        flags: 0,
    })
}

fn kind(is_dir: bool) -> FileType {
    if is_dir { FileType::Directory } else { FileType::RegularFile }
}

/// Answers with `$ok` if `$result` matches, and otherwise with its error.
macro_rules! answer {
    ($reply:ident, $result:expr, $value:pat => $ok:expr) => {
        match $result {
            Ok($value) => $ok,
            Err(error) => $reply.error(io::Error::from(error).into()),
        }
    };
}

impl Filesystem for SlowDirectory {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let _ = config.set_max_background(MAX_BACKGROUND_REQUESTS);
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let found = self.enter(&self.path(parent, name));
        answer!(reply, found, stat => reply.entry(&FOREVER, &stat, Generation(0)));
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        answer!(reply, attributes(ino, &self.file(ino)), stat => reply.attr(&FOREVER, &stat));
    }

    fn setattr(
        &self,
        _: &Request,
        ino: INodeNo,
        mode: Option<u32>,
        _uid: Option<u32>,
        _gid: Option<u32>,
        size: Option<u64>,
        _atime: Option<TimeOrNow>,
        _mtime: Option<TimeOrNow>,
        _ctime: Option<SystemTime>,
        _: Option<FileHandle>,
        _crtime: Option<SystemTime>,
        _chgtime: Option<SystemTime>,
        _bkuptime: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _kill_suid_gid: bool,
        reply: ReplyAttr,
    ) {
        let file = self.file(ino);
        let set = || {
            mode.map_or(Ok(()), |mode| file.set_permissions(Permissions::from_mode(mode)))?;
            size.map_or(Ok(()), |size| file.set_len(size))?;
            attributes(ino, &file)
        };
        answer!(reply, set(), stat => reply.attr(&FOREVER, &stat));
    }

    fn mkdir(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _umask: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        let path = self.path(parent, name);
        let made = DirBuilder::new().mode(mode).create(&path).and_then(|()| self.enter(&path));
        answer!(reply, made, stat => reply.entry(&FOREVER, &stat, Generation(0)));
    }

    fn create(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _umask: u32,
        _flags: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        let path = self.path(parent, name);
        let made = File::options().write(true).create_new(true).mode(mode).open(&path);
        answer!(reply, made.and_then(|_| self.enter(&path)), stat => {
            reply.created(&FOREVER, &stat, Generation(0), FileHandle(0), FopenFlags::empty())
        });
    }

    fn unlink(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        answer!(reply, fs::remove_file(self.path(parent, name)), () => reply.ok());
    }

    fn rename(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        _: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let (from, to) = (self.path(parent, name), self.path(new_parent, new_name));
        answer!(reply, fs::rename(from, to), () => reply.ok());
    }

    fn readdir(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        let mut list = || {
            for (next, entry) in (1..).zip(fs::read_dir(path_of(self.file(ino)))?) {
                let entry = entry?;
                let (ino, kind) = (INodeNo(entry.ino()), kind(entry.file_type()?.is_dir()));
                if next > offset && reply.add(ino, next, kind, entry.file_name()) {
                    break;
                }
            }
            io::Result::Ok(())
        };
        answer!(reply, list(), () => reply.ok());
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        answer!(reply, rustix::fs::fstatvfs(self.file(INodeNo::ROOT)), space => {
            let (blocks, free, size) = (space.f_blocks, space.f_bavail, space.f_frsize as u32);
            reply.statfs(blocks, free, free, space.f_files, space.f_ffree, size, 255, size)
        });
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        reply.opened(FileHandle(0), FopenFlags::FOPEN_KEEP_CACHE);
    }

    fn read(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        length: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let (file, start) = self.nodes.lock()[&ino].clone();
        answer!(reply, file.metadata(), stat => {
            let length = stat.len().saturating_sub(offset).min(length.into()) as u32;
            let place = Place { file, offset, on_disk: start + offset };
            self.drive.submit(place, Transfer::Read(length, reply))
        });
    }

    fn write(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let written = self.file(ino).write_all_at(data, offset);
        answer!(reply, written, () => reply.written(data.len() as u32));
    }
}
