//! Reads a device's counters, and empties the caches in front of it.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use colfs_system::{BlockDevice, evict};
use serde::{Deserialize, Serialize};

use super::files::files_under;

/// A snapshot of a device's counters, or the difference between two.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct MeterReading {
    pub reads: f64,
    pub read_bytes: f64,
    /// The seconds that the device spent serving requests.
    pub busy_s: f64,
}

impl std::ops::Sub for MeterReading {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            reads: self.reads - earlier.reads,
            read_bytes: self.read_bytes - earlier.read_bytes,
            busy_s: self.busy_s - earlier.busy_s,
        }
    }
}

/// Where the counters of the device under test come from.
pub(crate) enum Meter {
    /// An emulated disk's `stats` file.
    Emulated(PathBuf),
    /// The kernel's counters for a block device, which count other programs too.
    Kernel(BlockDevice),
    /// The filesystem has no one block device.
    Absent,
}

impl Meter {
    /// The meter for the block device that holds `dir`.
    pub(crate) fn under(dir: &Path) -> io::Result<Self> {
        Ok(BlockDevice::under(File::open(dir)?).map_or(Self::Absent, Self::Kernel))
    }

    /// The counters now. All are zero if there is no device.
    pub(crate) fn read(&self) -> Result<MeterReading> {
        match self {
            Self::Emulated(path) => {
                let context = || format!("cannot read the counters in {}", path.display());
                let mut buffer = [0; 1024];
                let length = File::open(path).and_then(|mut file| file.read(&mut buffer));
                serde_json::from_slice(&buffer[..length.with_context(context)?])
                    .with_context(context)
            }
            Self::Kernel(block) => {
                let counters = block.counters().context("cannot read the kernel's counters")?;
                let (reads, read_bytes) = (counters.reads as f64, counters.read_bytes as f64);
                Ok(MeterReading { reads, read_bytes, busy_s: counters.busy_seconds })
            }
            Self::Absent => Ok(MeterReading::default()),
        }
    }

    /// The counters once they have stopped moving, so that a prefetch is charged to its query.
    /// Gives up waiting after a while, since other work may share the device.
    pub(crate) fn settled(&self) -> Result<MeterReading> {
        let mut reading = self.read()?;
        for _ in 0..10 {
            std::thread::sleep(std::time::Duration::from_millis(15));
            if std::mem::replace(&mut reading, self.read()?).reads == reading.reads {
                break;
            }
        }
        Ok(reading)
    }

    /// Runs `work` with an emulated disk's delays off.
    pub(crate) fn without_delays<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let Self::Emulated(path) = self else { return work() };
        let set = |on: &[u8]| File::options().append(true).open(path)?.write_all(on);
        set(b"0")?;
        let result = work();
        rustix::fs::sync();
        set(b"1")?;
        result
    }
}

/// Empties the whole machine's caches, which takes root.
pub(crate) fn drop_all_caches() -> io::Result<()> {
    rustix::fs::sync();
    fs::write("/proc/sys/vm/drop_caches", "3")
}

/// Drops the data of every file under `dirs` from the page cache. Their metadata stays.
pub(crate) fn evict_files(dirs: &[&Path]) -> io::Result<()> {
    for dir in dirs {
        let paths = files_under(dir)?;
        paths.iter().flat_map(|path| File::open(dir.join(path))).for_each(|file| evict(&file));
    }
    Ok(())
}
