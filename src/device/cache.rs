//! The page cache of the backing filesystem, which is the only cache of a local file's data.

use std::fs::File;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::ptr;
use std::sync::LazyLock;

use colfs_system::path_of;
use dashmap::DashMap;
use rustix::fs::{Access, Advice, AtFlags, CWD, Stat, accessat, fadvise, fstat, fstatfs, major};
use rustix::param::page_size;
use rustix::process::geteuid;
use rustix::thread::{CapabilitySet, capabilities};

/// The most bytes asked for in one `fadvise` call. The kernel silently truncates a call to the
/// device's largest request, and most devices take this much.
const LARGE_ADVICE: u64 = 1 << 20;
/// The default readahead window, which every device takes in one call.
const SMALL_ADVICE: u64 = 128 << 10;
/// How many ranges are checked to estimate whether a whole file is cached.
const SAMPLES: u64 = 16;
/// The size of each of those ranges.
const SAMPLE_BYTES: u64 = 256 << 10;
/// The number of the `cachestat` system call. It is the same on every architecture, but not in
/// `libc` for all of them.
const SYS_CACHESTAT: libc::c_long = 451;
/// The `statfs` magic number of overlayfs. It, FUSE and ZFS may keep a file's bytes somewhere other
/// than the file's own page cache.
const OVERLAYFS: u32 = 0x794c_7630;
const ZFS: u32 = 0x2fc1_2fc1;
/// The `statfs` magic number of FUSE.
pub(super) const FUSE: u32 = 0x6573_5546;

/// The `statfs` magic numbers of ext4, XFS, Btrfs, F2FS and bcachefs.
const LOCAL_DISKS: [u32; 5] = [0xef53, 0x5846_5342, 0x9123_683e, 0xf2f5_2010, 0xca45_1a4e];

/// Whether `dir` is on a filesystem that only this kernel changes, and whose only cache is a page
/// cache that can be evicted. Overlayfs is not: a lease there does not see a writable mapping.
pub(crate) fn is_local_disk(dir: BorrowedFd) -> bool {
    fstatfs(dir).is_ok_and(|stat| LOCAL_DISKS.contains(&(stat.f_type as u32)))
}

/// Starts reading `bytes` into the page cache, skipping what is there or on its way.
pub(crate) fn fetch(file: &File, bytes: &Range<u64>) {
    for start in bytes.clone().step_by(LARGE_ADVICE as usize) {
        let end = bytes.end.min(start + LARGE_ADVICE);
        // Each call after the first finds nothing to do, unless the one before was cut short.
        for from in (start..end).step_by(SMALL_ADVICE as usize) {
            // Advice that fails costs only speed.
            let _ = fadvise(file, from, NonZeroU64::new(end - from), Advice::WillNeed);
        }
    }
}

/// How to find out which pages of a file are cached, if that is possible.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageCache {
    /// With `cachestat`, on Linux 6.5 and later. Pages still being read in count as cached.
    Cachestat,
    /// With `mincore`, on older kernels and overlayfs. Pages still being read in count as missing,
    /// which only repeats some `fadvise` calls.
    Mincore,
    /// The cache cannot be queried, but `fadvise` still fills it. The kernel answers only those who
    /// own a file or may write to it, and ZFS has a cache of its own.
    Hidden,
    /// Reads bypass the cache, as on FUSE with direct I/O, so `fadvise` would only fetch the bytes
    /// twice.
    Bypassed,
}

impl PageCache {
    /// Works out which case applies to `file`. A filesystem with no block device is tested once,
    /// and the result is remembered.
    pub fn of(file: &File) -> Self {
        let Ok(stat) = fstat(file) else { return Self::Hidden };
        let asked = match cachestat(file, &(0..1)) {
            Some(_) => Self::Cachestat,
            None if is_told(file, &stat) => Self::Mincore,
            None => Self::Hidden,
        };
        // A filesystem with a block device of its own uses the page cache in the ordinary way.
        if major(stat.st_dev) != 0 {
            return asked;
        }
        static FOUND: LazyLock<DashMap<u64, Option<PageCache>>> = LazyLock::new(DashMap::new);
        let known = FOUND.get(&stat.st_dev).map(|found| *found);
        let found = known.or_else(|| {
            let found = asked.try_out(file, stat.st_size as u64)?;
            FOUND.insert(stat.st_dev, found);
            Some(found)
        });
        match (found, asked) {
            (Some(None), _) | (Some(Some(Self::Mincore)), Self::Hidden) => asked,
            (Some(Some(found)), _) => found,
            (None, _) => Self::Hidden,
        }
    }

    /// Tests whether `self` works on this filesystem, by checking that a page that was just read
    /// shows as cached. Returns `Some(None)` if it needs no change, `Some(Some(other))` if `other`
    /// applies instead, and `None` if this file cannot tell.
    fn try_out(self, file: &File, size: u64) -> Option<Option<Self>> {
        let unseen = match fstatfs(file).ok()?.f_type as u32 {
            ZFS => return Some(Some(Self::Hidden)),
            OVERLAYFS => Self::Hidden,
            FUSE => Self::Bypassed,
            _ => return Some(None),
        };
        let last = size.checked_sub(1).filter(|_| self.is_visible())?..size;
        let find =
            || [self, Self::Mincore].into_iter().find(|way| way.holds(file, &last) == Some(true));
        let mut found = find();
        if found.is_none() {
            file.read_exact_at(&mut [0], last.start).ok()?;
            found = find();
            // Evict the test page, or the cached source would be read instead of its layout.
            let _ = fadvise(
                file,
                last.start / colfs_format::PAGE * colfs_format::PAGE,
                None,
                Advice::DontNeed,
            );
        }
        Some(Some(found.unwrap_or(unseen)).filter(|&way| way != self))
    }

    /// Whether [`Self::holds`] has an answer.
    pub(crate) fn is_visible(self) -> bool {
        matches!(self, Self::Cachestat | Self::Mincore)
    }

    /// Whether `bytes` can be read with no new request to the device, if that can be known.
    pub(crate) fn holds(self, file: &File, bytes: &Range<u64>) -> Option<bool> {
        let page = page_size() as u64;
        let bytes = bytes.start / page * page..bytes.end.next_multiple_of(page);
        let held = match self {
            _ if bytes.is_empty() => 0,
            Self::Cachestat => cachestat(file, &bytes)?,
            Self::Mincore => mincore(file, &bytes)?,
            Self::Hidden | Self::Bypassed => return None,
        };
        Some(held * page >= bytes.end - bytes.start)
    }

    /// Estimates whether a whole file is cached, from samples spread over it. Asking about every
    /// page of a large file would take milliseconds.
    pub(crate) fn seems_to_hold_all(self, file: &File, size: u64) -> bool {
        let mut starts = (0..size).step_by(SAMPLE_BYTES.max(size / SAMPLES) as usize);
        starts.all(|start| self.holds(file, &(start..size.min(start + SAMPLE_BYTES))) == Some(true))
    }
}

/// Whether `mincore` tells this process the truth. To others it says that every page is held.
fn is_told(file: &File, stat: &Stat) -> bool {
    stat.st_uid == geteuid().as_raw()
        || capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::FOWNER))
        || accessat(CWD, path_of(file), Access::WRITE_OK, AtFlags::EACCESS).is_ok()
}

fn cachestat(file: &File, bytes: &Range<u64>) -> Option<u64> {
    let range = [bytes.start, bytes.end - bytes.start];
    let mut counts = [0u64; 5];
    // SAFETY: the arrays have the layouts of `struct cachestat_range` and `struct cachestat`, and
    // outlive the call.
    let status = unsafe {
        libc::syscall(SYS_CACHESTAT, file.as_raw_fd(), range.as_ptr(), counts.as_mut_ptr(), 0)
    };
    (status == 0).then_some(counts[0])
}

fn mincore(file: &File, bytes: &Range<u64>) -> Option<u64> {
    let (length, offset) = ((bytes.end - bytes.start) as usize, bytes.start as libc::off_t);
    let mut pages = vec![0u8; length / page_size()];
    // SAFETY: the mapping is new, never dereferenced, and gone before the block ends. `pages` has
    // one byte for each of its pages.
    let status = unsafe {
        let (fd, shared) = (file.as_raw_fd(), libc::MAP_SHARED);
        let address = libc::mmap(ptr::null_mut(), length, libc::PROT_READ, shared, fd, offset);
        if address == libc::MAP_FAILED {
            return None;
        }
        let status = libc::mincore(address, length, pages.as_mut_ptr());
        libc::munmap(address, length);
        status
    };
    (status == 0).then(|| pages.iter().filter(|&&page| page & 1 == 1).count() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn written_pages_are_held_and_holes_are_not() {
        let file = tempfile::tempfile().unwrap();
        file.set_len(64 << 20).unwrap();
        file.write_all_at(&[1; 10_000], 0).unwrap();
        for cache in [PageCache::of(&file), PageCache::Mincore] {
            assert_eq!(cache.holds(&file, &(100..9_000)), Some(true));
            assert_eq!(cache.holds(&file, &(100..32 << 20)), Some(false));
            assert!(
                cache.seems_to_hold_all(&file, 10_000) && !cache.seems_to_hold_all(&file, 64 << 20)
            );
        }
        assert_eq!(PageCache::Hidden.holds(&file, &(0..1)), None);
    }
}
