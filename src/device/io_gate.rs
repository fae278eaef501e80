//! Shares the device between readers and background work.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::RwLock;

/// Readers that have left the device alone this long are taken to be gone.
const QUIET: Duration = Duration::from_millis(500);

/// Knows whether readers are using the device, and can hold them back for a measurement.
pub struct IoGate {
    gate: RwLock<()>,
    epoch: Instant,
    /// Until when readers count as active, in milliseconds after `epoch`.
    busy_until: AtomicU64,
}

impl Default for IoGate {
    fn default() -> Self {
        Self { gate: RwLock::new(()), epoch: Instant::now(), busy_until: AtomicU64::new(0) }
    }
}

impl IoGate {
    /// Runs a reader's request that needs the device. Calls must not nest.
    pub(crate) fn reading<T>(&self, read: impl FnOnce() -> T) -> T {
        let _shared = self.gate.read();
        let result = read();
        self.busy_until.store((self.epoch.elapsed() + QUIET).as_millis() as u64, Relaxed);
        result
    }

    /// Runs a short measurement while no reader's request reaches the device.
    pub(crate) fn alone<T>(&self, measure: impl FnOnce() -> T) -> T {
        let _exclusive = self.gate.write();
        measure()
    }

    /// Whether readers use the device now, or did a moment ago.
    pub(crate) fn is_busy(&self) -> bool {
        self.gate.is_locked()
            || (self.epoch.elapsed().as_millis() as u64) < self.busy_until.load(Relaxed)
    }
}
