//! The block device under a directory, and the kernel's counters for it.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use rustix::fs::{fstat, major, minor};
use serde::{Deserialize, Serialize};

/// The unit in which the kernel counts block I/O, whatever the device's own sector size.
const SECTOR: u64 = 512;

/// A block device, with its sysfs `stat` file held open for reading the counters.
pub struct BlockDevice {
    name: String,
    stat: File,
}

/// Totals since the device appeared, for every program that uses it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct BlockCounters {
    /// The kernel's name for the device, such as `sda1`.
    pub name: String,
    pub reads: u64,
    pub read_bytes: u64,
    pub writes: u64,
    pub written_bytes: u64,
    /// The time during which the device had requests in flight.
    pub busy_seconds: f64,
}

impl BlockDevice {
    /// The device that holds `dir`. `None` if its filesystem has no single device, as with NFS or
    /// Btrfs.
    pub fn under(dir: impl AsFd) -> Option<Self> {
        let number = fstat(dir).ok()?.st_dev;
        let path = fs::canonicalize(format!("/sys/dev/block/{}:{}", major(number), minor(number)));
        let path = path.ok()?;
        let name = path.file_name()?.to_string_lossy().into();
        Some(Self { name, stat: File::open(path.join("stat")).ok()? })
    }

    /// The device's current totals, or `None` if they cannot be read.
    pub fn counters(&self) -> Option<BlockCounters> {
        let mut line = [0; 512];
        let length = self.stat.read_at(&mut line, 0).ok()?;
        let fields = str::from_utf8(&line[..length]).ok()?.split_whitespace();
        let fields: Vec<u64> = fields.map_while(|field| field.parse().ok()).collect();
        let [reads, _, read, _, writes, _, written, _, _, busy_ms] = *fields.first_chunk()?;
        Some(BlockCounters {
            name: self.name.clone(),
            reads,
            read_bytes: read * SECTOR,
            writes,
            written_bytes: written * SECTOR,
            busy_seconds: busy_ms as f64 / 1e3,
        })
    }
}

/// The bytes that this thread has asked of devices so far. A read that leaves it unchanged was a
/// cache hit, or waited for another thread's prefetch.
pub fn bytes_requested() -> u64 {
    // SAFETY: all zeros are a valid `rusage`, and the call only writes to it.
    let usage = unsafe {
        let mut usage = std::mem::zeroed::<libc::rusage>();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage
    };
    usage.ru_inblock as u64 * SECTOR
}
