//! Turns results into FUSE replies, and FUSE's types into the kernel's.

use std::io;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fuser::{
    Errno, FileAttr, FileType, Generation, INodeNo, ReplyAttr, ReplyEmpty, ReplyEntry, ReplyWrite,
    ReplyXattr, TimeOrNow,
};
use rustix::fs::{self, Stat, Timespec, UTIME_NOW, UTIME_OMIT};
use tracing::warn;

use crate::fs::NodeId;
use crate::fs::names::Entry;
use crate::source::{FileVersion, Time};

/// With a cached name, a reader silently opened a table that had been renamed over.
pub const UNCACHED: Duration = Duration::ZERO;

/// Most errors are ordinary answers. Those that point at the machine are logged.
pub fn errno(error: io::Error) -> Errno {
    if matches!(
        error.raw_os_error(),
        None | Some(libc::EIO | libc::EMFILE | libc::ENFILE | libc::ENOMEM)
    ) {
        warn!(%error, "a request failed");
    }
    Errno::from_i32(error.raw_os_error().unwrap_or(libc::EIO))
}

pub fn empty(reply: ReplyEmpty, result: io::Result<()>) {
    match result {
        Ok(()) => reply.ok(),
        Err(error) => reply.error(errno(error)),
    }
}

pub fn written(reply: ReplyWrite, result: io::Result<usize>) {
    match result {
        Ok(length) => reply.written(length as u32),
        Err(error) => reply.error(errno(error)),
    }
}

pub fn entry(reply: ReplyEntry, result: io::Result<Entry>) {
    match result {
        Ok(entry) => reply.entry(&UNCACHED, &attributes(entry.id, &entry.stat), Generation(0)),
        Err(error) => reply.error(errno(error)),
    }
}

pub fn attr(reply: ReplyAttr, id: INodeNo, result: io::Result<Stat>) {
    match result {
        Ok(stat) => reply.attr(&UNCACHED, &attributes(id.0, &stat)),
        Err(error) => reply.error(errno(error)),
    }
}

/// A `room` of zero asks only for the size.
pub fn xattr(reply: ReplyXattr, room: u32, result: io::Result<Vec<u8>>) {
    match result {
        Ok(value) if room == 0 => reply.size(value.len() as u32),
        Ok(value) if value.len() > room as usize => reply.error(Errno::ERANGE),
        Ok(value) => reply.data(&value),
        Err(error) => reply.error(errno(error)),
    }
}

pub fn attributes(id: NodeId, stat: &Stat) -> FileAttr {
    let version = FileVersion::from(stat);
    FileAttr {
        ino: INodeNo(id),
        size: version.size,
        blocks: stat.st_blocks as u64,
        atime: Time { seconds: stat.st_atime, nanos: stat.st_atime_nsec as u32 }.into(),
        mtime: version.mtime.into(),
        ctime: version.ctime.into(),
        crtime: UNIX_EPOCH,
        kind: kind(fs::FileType::from_raw_mode(stat.st_mode)),
        perm: (stat.st_mode & 0o7777) as u16,
        nlink: stat.st_nlink as u32,
        uid: stat.st_uid,
        gid: stat.st_gid,
        rdev: stat.st_rdev as u32,
        blksize: stat.st_blksize as u32,
        flags: 0,
    }
}

pub fn kind(kind: fs::FileType) -> FileType {
    match kind {
        fs::FileType::Directory => FileType::Directory,
        fs::FileType::Symlink => FileType::Symlink,
        fs::FileType::Fifo => FileType::NamedPipe,
        fs::FileType::Socket => FileType::Socket,
        fs::FileType::CharacterDevice => FileType::CharDevice,
        fs::FileType::BlockDevice => FileType::BlockDevice,
        fs::FileType::RegularFile | fs::FileType::Unknown => FileType::RegularFile,
    }
}

pub fn timespec(time: Option<TimeOrNow>) -> Timespec {
    let exact = |time: SystemTime| match time.duration_since(UNIX_EPOCH) {
        Ok(after) => Timespec::try_from(after).unwrap_or_default(),
        Err(before) => -Timespec::try_from(before.duration()).unwrap_or_default(),
    };
    match time {
        Some(TimeOrNow::SpecificTime(time)) => exact(time),
        Some(TimeOrNow::Now) => Timespec { tv_sec: 0, tv_nsec: UTIME_NOW },
        None => Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
    }
}
