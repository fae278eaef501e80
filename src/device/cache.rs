//! The page cache of the backing filesystem, which is the only data cache that colfs has.

use std::fs::File;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::ptr;

use rustix::fs::{Advice, fadvise, fstat};
use rustix::param::page_size;
use rustix::process::geteuid;

/// The kernel silently cuts one piece of advice to the device's largest request. Most devices take
/// the first of these; the second is the default readahead window, which all do.
const LARGE_ADVICE: u64 = 1 << 20;
const SMALL_ADVICE: u64 = 128 << 10;
/// How many pieces of a file stand for all of it, and their size.
const SAMPLES: u64 = 16;
const SAMPLE_BYTES: u64 = 256 << 10;
/// The same on every architecture, but not in `libc` for all of them.
const SYS_CACHESTAT: libc::c_long = 451;

/// Starts reading `bytes` into the page cache, skipping what is there or on its way.
pub fn fetch(file: &File, bytes: &Range<u64>) {
    for start in bytes.clone().step_by(LARGE_ADVICE as usize) {
        let end = bytes.end.min(start + LARGE_ADVICE);
        // Each call after the first finds nothing to do, unless the one before was cut short.
        for from in (start..end).step_by(SMALL_ADVICE as usize) {
            // Advice that fails costs only speed.
            let _ = fadvise(file, from, NonZeroU64::new(end - from), Advice::WillNeed);
        }
    }
}

/// Drops the clean pages of `file` from the page cache.
pub fn evict(file: &File) {
    let _ = fadvise(file, 0, None, Advice::DontNeed);
}

/// How the page cache can be asked about one file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageCache {
    /// Linux 6.5 and later. Pages on their way from the device count as held.
    Cachestat,
    /// Older kernels. Pages on their way count as missing, which only repeats some advice.
    Mincore,
    /// The kernel tells only those who own the file or may write to it.
    Hidden,
}

impl PageCache {
    pub fn of(file: &File) -> Self {
        let user = geteuid();
        if cachestat(file, &(0..1)).is_some() {
            Self::Cachestat
        } else if user.is_root() || fstat(file).is_ok_and(|stat| stat.st_uid == user.as_raw()) {
            Self::Mincore
        } else {
            Self::Hidden
        }
    }

    /// Whether `bytes` can be read with no new request to the device, if that can be known.
    pub fn holds(self, file: &File, bytes: &Range<u64>) -> Option<bool> {
        let page = page_size() as u64;
        let bytes = bytes.start / page * page..bytes.end.next_multiple_of(page);
        let held = match self {
            _ if bytes.is_empty() => 0,
            Self::Cachestat => cachestat(file, &bytes)?,
            Self::Mincore => mincore(file, &bytes)?,
            Self::Hidden => return None,
        };
        Some(held * page >= bytes.end - bytes.start)
    }

    /// Whether pieces from all over a file are held. Asking about every page of a large one would
    /// take milliseconds.
    pub fn seems_to_hold_all(self, file: &File, size: u64) -> bool {
        let mut starts = (0..size).step_by(SAMPLE_BYTES.max(size / SAMPLES) as usize);
        starts.all(|start| self.holds(file, &(start..size.min(start + SAMPLE_BYTES))) == Some(true))
    }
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
    use std::os::unix::fs::FileExt;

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
