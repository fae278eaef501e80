//! Where a file's bytes lie on its device, from the FIEMAP ioctl.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;

const FS_IOC_FIEMAP: u32 = 0xC020_660B;
/// The most extents that are asked for of one file.
const MAX_EXTENTS: usize = 512;
/// The flags of extents that are unknown, delayed, encoded, unaligned or unwritten. Reading such an
/// extent is not a plain read at its physical offset.
const NOT_PLAIN_DATA: u32 = 0x2 | 0x4 | 0x8 | 0x100 | 0x800;

/// Bytes that are consecutive both in the file and on the device.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(super) struct Extent {
    /// The offset in the file.
    pub logical: u64,
    /// The offset on the device.
    pub physical: u64,
    pub length: u64,
    reserved: [u64; 2],
    flags: u32,
    padding: [u32; 3],
}

impl Extent {
    /// An extent with no flags, for when the filesystem reports none itself.
    pub(super) fn new(logical: u64, physical: u64, length: u64) -> Self {
        Self { logical, physical, length, ..Self::default() }
    }
}

/// The kernel's `struct fiemap`, followed by room for `N` extents.
#[repr(C)]
struct Request<const N: usize> {
    start: u64,
    length: u64,
    flags: u32,
    mapped: u32,
    capacity: u32,
    reserved: u32,
    extents: [Extent; N],
}

/// The first written extents of `file`, or `None` if its filesystem does not tell.
pub(super) fn written_extents(file: &File) -> Option<Vec<Extent>> {
    extents::<MAX_EXTENTS>(file, &(0..u64::MAX))
}

/// Where `bytes` of a file start on the device, if they lie there in one piece.
pub(super) fn place_of(file: &File, bytes: &Range<u64>) -> Option<u64> {
    let extent = extents::<1>(file, bytes)?.pop()?;
    let inside = bytes.start.checked_sub(extent.logical)?;
    (bytes.end <= extent.logical + extent.length).then_some(extent.physical + inside)
}

fn extents<const N: usize>(file: &File, bytes: &Range<u64>) -> Option<Vec<Extent>> {
    let mut request = Request {
        start: bytes.start,
        length: bytes.end - bytes.start,
        flags: 0,
        mapped: 0,
        capacity: N as u32,
        reserved: 0,
        extents: [Extent::default(); N],
    };
    // SAFETY: `Request` is a `struct fiemap` followed by room for the `capacity` extents that the
    // kernel may write.
    if unsafe { libc::ioctl(file.as_raw_fd(), FS_IOC_FIEMAP as _, &raw mut request) } != 0 {
        return None;
    }
    let mapped = request.extents.iter().take(request.mapped as usize);
    Some(mapped.filter(|extent| extent.flags & NOT_PLAIN_DATA == 0).copied().collect())
}
