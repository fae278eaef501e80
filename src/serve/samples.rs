//! Limits what observing a sample of opens may cost.
//!
//! A sample is served from the source, whose pages were evicted when the kernel took the file over.
//! So it may have to wait for the device, for bytes that other handles get from memory.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use colfs_workload::{Seconds, is_sample};
use parking_lot::Mutex;

/// The share of the time that samples may spend waiting for the device.
const SHARE: f64 = 0.01;

/// The budget that a mount's samples share.
#[derive(Default)]
pub(super) struct Samples {
    /// When the waits so far will have been paid off.
    paid_until: Mutex<Seconds>,
    /// The opens of warm files whose table is not known.
    tableless: AtomicU64,
}

impl Samples {
    /// Whether another sample is within the budget.
    pub(super) fn is_affordable(&self, now: Seconds) -> bool {
        now >= *self.paid_until.lock()
    }

    /// Counts the time that one read of a sample waited for the device.
    pub(super) fn charge(&self, waited: Duration, now: Seconds) {
        let mut paid_until = self.paid_until.lock();
        *paid_until = paid_until.max(now) + waited.as_secs_f64() / SHARE;
    }

    /// Counts an open of a warm file whose table is not known, and returns whether to observe it.
    pub(super) fn take_tableless(&self) -> bool {
        is_sample(self.tableless.fetch_add(1, Relaxed) + 1)
    }
}
