//! File system call helpers that work relative to a descriptor and follow no symlink.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::fs::{Advice, AtFlags, Mode, OFlags, Stat, fadvise, openat, statat};
use rustix::io::Errno;

/// The `/proc` path of the object behind `fd`, for calls that refuse an `O_PATH` descriptor.
pub fn path_of(fd: impl AsFd) -> String {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd())
}

/// Opens the file behind `fd` again with other flags, even if it was renamed or unlinked.
pub fn reopen(fd: impl AsFd, flags: OFlags) -> io::Result<File> {
    Ok(rustix::fs::open(path_of(&fd), flags | OFlags::CLOEXEC, Mode::empty())?.into())
}

/// A descriptor that names a directory entry itself, even a symlink, without opening it.
pub fn open_entry(dir: impl AsFd, name: &OsStr) -> rustix::io::Result<OwnedFd> {
    openat(dir, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

/// The attributes of a directory entry itself, or `None` if there is none of this name.
pub fn stat_entry(dir: impl AsFd, name: impl AsRef<OsStr>) -> io::Result<Option<Stat>> {
    match statat(dir, name.as_ref(), AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
        // No file has a name that the filesystem refuses.
        Err(Errno::NAMETOOLONG | Errno::INVAL) => Ok(None),
        stat => Ok(Some(stat?)),
    }
}

/// Whether an error shows that nothing is at a path, rather than that it could not be reached.
pub fn is_gone(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

/// Reads exactly `bytes` of a file.
pub fn read_range(file: &File, bytes: Range<u64>) -> io::Result<Vec<u8>> {
    let mut buffer = vec![0; (bytes.end - bytes.start) as usize];
    std::os::unix::fs::FileExt::read_exact_at(file, &mut buffer, bytes.start)?;
    Ok(buffer)
}

/// Drops the clean pages of `file` from the page cache.
pub fn evict(file: &File) {
    let _ = fadvise(file, 0, None, Advice::DontNeed);
}

/// Drops the clean pages that lie within `bytes` from the page cache.
pub fn evict_range(file: &File, bytes: &Range<u64>) {
    if let Some(length) = NonZeroU64::new(bytes.end.saturating_sub(bytes.start)) {
        let _ = fadvise(file, bytes.start, Some(length), Advice::DontNeed);
    }
}

/// An I/O error's message on one line, without the redundant `(os error N)`.
pub fn cause(error: impl Into<std::io::Error>) -> String {
    let text = error.into().to_string();
    text.split(" (os error").next().unwrap_or_default().trim().replace('\n', " ")
}
