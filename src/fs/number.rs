//! Inode numbers.
//!
//! A source's own numbers will not do: ext4 gives a freed number to the next file, and SRC may
//! span filesystems. A hash of the kernel's file handle, which includes a generation, is new for
//! each file and stays the same however often the kernel forgets it, with no table to keep.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd};

use rustix::fs::{AtFlags, statat};
use twox_hash::XxHash3_64;

use super::NodeId;

pub const ROOT: NodeId = 1;
const MAX_HANDLE_BYTES: usize = 128;

#[repr(C)]
struct FileHandle {
    length: u32,
    kind: i32,
    bytes: [u8; MAX_HANDLE_BYTES],
}

/// The number of the entry `name` of `dir`, or with an empty name, of `dir` itself.
pub fn number_at(dir: impl AsFd, name: &CStr) -> io::Result<NodeId> {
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
    let hash = if status == 0 {
        XxHash3_64::oneshot_with_seed(mount as u64, &handle.bytes[..handle.length as usize])
    } else {
        // Not every filesystem has handles.
        let stat = statat(dir, name, AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW)?;
        XxHash3_64::oneshot_with_seed(stat.st_dev, &stat.st_ino.to_le_bytes())
    };
    // Some programs take an inode number to be signed.
    Ok((hash >> 1).max(ROOT + 1))
}
