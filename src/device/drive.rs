//! One device, as the read path uses it.

use std::os::fd::BorrowedFd;

use colfs_plan::SeekModel;
use colfs_system::BlockDevice;
use parking_lot::Mutex;

use super::sampler::LatencySampler;
use super::{ONE_REQUEST, Run, arm, fetch};

/// Issues prefetches to one device in the way that suits it, and times some of them.
pub struct Drive {
    /// Times some of the prefetches, to correct the device's cost model.
    pub sampler: LatencySampler,
    /// Held while a prefetch is issued to a single disk, since any other request would move its arm
    /// away.
    arm: Mutex<()>,
}

impl Drive {
    /// The drive that holds the directory `dir`.
    pub(crate) fn under(dir: BorrowedFd) -> Self {
        Self { sampler: LatencySampler::new(BlockDevice::under(dir)), arm: Mutex::new(()) }
    }

    /// Prefetches `runs` into the page cache, and returns when the last is under way.
    pub(crate) fn prefetch(&self, runs: Vec<Run>, model: Option<&SeekModel>) {
        if runs.is_empty() {
            return;
        }
        let arm = model.is_some_and(SeekModel::has_one_arm).then(|| self.arm.lock());
        // One request waits for the arm but does not keep it, so the disk can order it among others.
        let arm = arm.filter(|_| !matches!(&runs[..], [(_, r)] if r.end - r.start <= ONE_REQUEST));
        match arm {
            // If the sampler chose to time these runs, it has already read them.
            _ if model.is_some_and(|model| self.sampler.sample(&runs, model)) => {}
            Some(_) => arm::feed(runs),
            None => runs.iter().for_each(|(file, run)| fetch(file, run)),
        }
    }
}
