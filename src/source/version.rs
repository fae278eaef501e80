//! Which file this is, and which version of it.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::{AtFlags, Stat, StatxFlags, StatxTimestamp, fstat, statx};
use twox_hash::XxHash3_64;

use super::lease::Lease;

/// By this long after a change the kernel has written the changed pages back, and the next write to
/// any of them moves the file's times again.
const WRITTEN_BACK: Duration = Duration::from_secs(60);
/// The longest wait for a file that has only just changed.
const MAX_WAIT: Duration = Duration::from_secs(3);

/// Identifies a file by its device and inode, whatever its name or contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileId {
    /// Zero for the source directory's own filesystem, whose number may change at a reboot.
    pub device: u64,
    pub inode: u64,
}

/// A file timestamp as `stat` gives it, counted from the Unix epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time {
    pub seconds: i64,
    pub nanos: u32,
}

impl From<Time> for SystemTime {
    fn from(time: Time) -> Self {
        let seconds = Duration::from_secs(time.seconds.unsigned_abs());
        let whole = if time.seconds < 0 { UNIX_EPOCH - seconds } else { UNIX_EPOCH + seconds };
        whole.checked_add(Duration::from_nanos(time.nanos.into())).unwrap_or(whole)
    }
}

/// A version of a file. Anything derived from its bytes is valid only while this is unchanged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileVersion {
    pub inode: u64,
    pub size: u64,
    pub mtime: Time,
    pub ctime: Time,
}

impl FileVersion {
    /// The current version of an open file.
    pub fn of(file: impl AsFd) -> io::Result<Self> {
        Ok(Self::from(&fstat(file)?))
    }

    /// The version that the kernel last heard of from a network filesystem. It asks no server.
    pub(crate) fn last_shown(file: impl AsFd) -> io::Result<Self> {
        Self::by_statx(file, AtFlags::STATX_DONT_SYNC)
    }

    /// The version that a network filesystem shows when the kernel asks it afresh.
    pub(crate) fn shown_now(file: impl AsFd) -> io::Result<Self> {
        Self::by_statx(file, AtFlags::STATX_FORCE_SYNC)
    }

    fn by_statx(file: impl AsFd, sync: AtFlags) -> io::Result<Self> {
        let stat = statx(file, c"", AtFlags::EMPTY_PATH | sync, StatxFlags::BASIC_STATS)?;
        let time = |time: StatxTimestamp| Time { seconds: time.tv_sec, nanos: time.tv_nsec };
        let (mtime, ctime) = (time(stat.stx_mtime), time(stat.stx_ctime));
        Ok(Self { inode: stat.stx_ino, size: stat.stx_size, mtime, ctime })
    }

    /// The current version of an open file, if any later change to its bytes is sure to change that
    /// version. It is not while the file has a writer, whose writes to a mapping may move no time.
    pub(crate) fn if_telling(file: &File) -> Option<Self> {
        let lease = Lease::take(file).ok()?;
        let settle = match lease {
            Lease::Held(_) => Duration::ZERO,
            Lease::Unavailable => WRITTEN_BACK,
            Lease::Refused => return None,
        };
        Self::of(file).ok().filter(|version| version.has_settled(settle))
    }

    /// A hash that is the same after the file has been renamed.
    pub(crate) fn fingerprint(&self) -> u64 {
        let parts = [self.inode, self.mtime.seconds as u64, self.mtime.nanos.into()];
        XxHash3_64::oneshot(parts.map(u64::to_le_bytes).as_flattened())
    }

    /// Whether the versions differ at most in ctime, as after a rename or a chmod. A rewrite that
    /// restored the mtime looks the same, so the contents must still be compared.
    pub(crate) fn matches_but_for_ctime(&self, other: &Self) -> bool {
        *self == Self { ctime: self.ctime, ..*other }
    }

    /// Sleeps until any further change must move the file's ctime. Returns false at once if that is
    /// far off, as when the ctime lies in the future.
    pub(crate) fn wait_until_telling(&self) -> bool {
        let wait = Some(self.time_until_settled(Duration::ZERO)).filter(|&wait| wait < MAX_WAIT);
        wait.map(std::thread::sleep).is_some()
    }

    /// Whether [`Self::time_until_settled`] has run out.
    pub(crate) fn has_settled(&self, settle: Duration) -> bool {
        self.time_until_settled(settle).is_zero()
    }

    /// How much longer until the file has been unchanged for `settle`, and for long enough that
    /// any further change must move its ctime.
    pub fn time_until_settled(&self, settle: Duration) -> Duration {
        let tick = Duration::from_millis(if self.ctime.nanos == 0 { 2000 } else { 20 });
        match SystemTime::from(self.ctime).elapsed() {
            Ok(age) => settle.max(tick).saturating_sub(age),
            Err(ahead) => settle.max(tick).saturating_add(ahead.duration()),
        }
    }
}

impl From<&Stat> for FileVersion {
    fn from(stat: &Stat) -> Self {
        Self {
            inode: stat.st_ino,
            size: stat.st_size as u64,
            mtime: Time { seconds: stat.st_mtime, nanos: stat.st_mtime_nsec as u32 },
            ctime: Time { seconds: stat.st_ctime, nanos: stat.st_ctime_nsec as u32 },
        }
    }
}
