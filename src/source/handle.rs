//! Identifies files by the kernel's file handles, which unlike inode numbers are not reused for a
//! later file.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd};

use twox_hash::XxHash3_64;

/// The kernel's `MAX_HANDLE_SZ`.
const MAX_HANDLE_BYTES: usize = 128;

/// The kernel's `struct file_handle`, with room for the largest handle.
#[repr(C)]
struct FileHandle {
    length: u32,
    kind: i32,
    bytes: [u8; MAX_HANDLE_BYTES],
}

/// A hash of the file handle of the entry `name` in `dir`, or of `dir` itself if `name` is empty.
/// `None` where the filesystem has no handles, or a sandbox forbids asking.
pub(crate) fn handle_hash(dir: impl AsFd, name: &CStr) -> io::Result<Option<u64>> {
    let mut handle =
        FileHandle { length: MAX_HANDLE_BYTES as u32, kind: 0, bytes: [0; MAX_HANDLE_BYTES] };
    let mut mount: libc::c_int = 0;
    // SAFETY: `FileHandle` is a `struct file_handle` with room for the length that it states, and
    // every pointer outlives the call.
    let status = unsafe {
        let (dir, flags) = (dir.as_fd().as_raw_fd(), libc::AT_EMPTY_PATH);
        libc::syscall(
            libc::SYS_name_to_handle_at,
            dir,
            name.as_ptr(),
            &raw mut handle,
            &raw mut mount,
            flags,
        )
    };
    if status == 0 {
        let bytes = &handle.bytes[..handle.length as usize];
        return Ok(Some(XxHash3_64::oneshot_with_seed(mount as u64, bytes)));
    }
    let error = io::Error::last_os_error();
    match error.raw_os_error() {
        Some(libc::ENOTSUP | libc::EOVERFLOW | libc::ENOSYS | libc::EPERM) => Ok(None),
        _ => Err(error),
    }
}
