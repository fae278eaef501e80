//! The drive as a FUSE directory of two files, `disk` and `stats`.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::UNIX_EPOCH;

use fuser::*;

use super::FOREVER;
use super::drive::{Drive, Place, Transfer};

const DISK: INodeNo = INodeNo(2);
const STATS: INodeNo = INodeNo(3);

/// The FUSE filesystem that exposes the drive's contents as `disk` and its counters as `stats`.
pub(super) struct DriveFiles {
    drive: Drive,
    image: Arc<File>,
    bytes: u64,
}

impl DriveFiles {
    /// Exposes `drive`, whose contents are those of `image`.
    pub(super) fn new(drive: Drive, image: File) -> io::Result<Self> {
        Ok(Self { drive, bytes: image.metadata()?.len(), image: image.into() })
    }

    fn place(&self, offset: u64) -> Place {
        Place { file: self.image.clone(), offset, on_disk: offset }
    }

    fn attributes(&self, ino: INodeNo) -> FileAttr {
        FileAttr {
            ino,
            size: if ino == DISK { self.bytes } else { 0 },
            blocks: 0,
            atime: UNIX_EPOCH,
            mtime: UNIX_EPOCH,
            ctime: UNIX_EPOCH,
            crtime: UNIX_EPOCH,
            kind: if ino == INodeNo::ROOT { FileType::Directory } else { FileType::RegularFile },
            perm: 0o700,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            blksize: 4096,
            flags: 0,
        }
    }
}

impl Filesystem for DriveFiles {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // Without `FUSE_ASYNC_DIO`, the loop device would send one command at a time.
        let wanted = InitFlags::FUSE_ASYNC_DIO | InitFlags::FUSE_ATOMIC_O_TRUNC;
        config.add_capabilities(wanted).map_err(|_| io::ErrorKind::Unsupported.into())
    }

    fn lookup(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match name.to_str() {
            Some("disk") => reply.entry(&FOREVER, &self.attributes(DISK), Generation(0)),
            Some("stats") => reply.entry(&FOREVER, &self.attributes(STATS), Generation(0)),
            _ => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply.attr(&FOREVER, &self.attributes(ino));
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        reply.opened(FileHandle(0), FopenFlags::FOPEN_DIRECT_IO);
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
        if ino == DISK {
            return self.drive.submit(self.place(offset), Transfer::Read(length, reply));
        }
        // Counters move between reads, so they are given whole or not at all.
        let text = serde_json::to_vec(&*self.drive.counters.lock()).unwrap_or_default();
        reply.data(if offset == 0 { &text[..text.len().min(length as usize)] } else { &[] });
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
        if ino == DISK {
            return self.drive.submit(self.place(offset), Transfer::Write(data.into(), reply));
        }
        self.drive.delays.store(data.starts_with(b"1"), Relaxed);
        reply.written(data.len() as u32);
    }
}
