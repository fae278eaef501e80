//! The limit on a mount's memory, and how it is divided among the things that grow.

use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

/// The default of `--memory`.
const DEFAULT_BYTES: u64 = 512 << 20;
/// The least that `--memory` accepts.
pub(crate) const MIN_BYTES: u64 = 128 << 20;
/// The memory set aside for what does not grow with the data: code, stacks, request buffers, queues
/// and the planner.
const FIXED_BYTES: u64 = 96 << 20;

/// The bytes that each part of a mount may hold.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MemoryLimits {
    /// The limit for the whole mount, from `--memory`.
    pub total: u64,
    /// Column maps, those of open files included.
    pub maps: usize,
    /// Footers while they are parsed.
    pub footers: usize,
    /// Tables, with their columns, patterns and plans.
    pub tables: usize,
    /// The indexes of layouts that were read lately.
    pub layouts: usize,
    /// The inodes that the kernel knows.
    pub nodes: usize,
}

impl MemoryLimits {
    /// Divides `total`, which is at least [`MIN_BYTES`].
    pub(crate) fn new(total: u64) -> Self {
        let shares = [3, 3, 4, 2, 1];
        let unit = (total - FIXED_BYTES) as usize / shares.iter().sum::<usize>();
        let [maps, footers, tables, layouts, nodes] = shares.map(|share| share * unit);
        Self { total, maps, footers, tables, layouts, nodes }
    }
}

impl Default for MemoryLimits {
    fn default() -> Self {
        Self::new(DEFAULT_BYTES)
    }
}

/// Counts the bytes that are in use for one purpose, against a limit.
#[derive(Debug)]
pub(crate) struct Pool {
    limit: usize,
    used: Mutex<usize>,
    freed: Condvar,
}

/// Bytes of a [`Pool`], which go back to it when this is dropped.
#[derive(Debug)]
pub(crate) struct Reservation {
    pool: Arc<Pool>,
    bytes: usize,
}

impl Pool {
    /// A pool of `limit` bytes, with none in use.
    pub(crate) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: Mutex::new(0), freed: Condvar::new() })
    }

    /// The size of the pool in bytes.
    pub(crate) fn limit(&self) -> usize {
        self.limit
    }

    /// Reserves `bytes` without waiting, or returns `None` if there is no room now.
    pub(crate) fn try_reserve(self: &Arc<Self>, bytes: usize) -> Option<Reservation> {
        let mut used = self.used.lock();
        *used = Some(*used + bytes).filter(|&sum| sum <= self.limit)?;
        Some(Reservation { pool: self.clone(), bytes })
    }

    /// Reserves `bytes`, waiting for room. A request larger than the limit is granted once nothing
    /// else is in use.
    pub(crate) fn reserve(self: &Arc<Self>, bytes: usize) -> Reservation {
        let mut used = self.used.lock();
        self.freed.wait_while(&mut used, |used| *used > 0 && *used + bytes > self.limit);
        *used += bytes;
        Reservation { pool: self.clone(), bytes }
    }
}

impl Reservation {
    /// Adds `bytes` without waiting, even past the limit, since two holders that both waited would
    /// deadlock.
    pub(crate) fn grow(&mut self, bytes: usize) {
        *self.pool.used.lock() += bytes;
        self.bytes += bytes;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        *self.pool.used.lock() -= self.bytes;
        self.pool.freed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pool_refuses_what_does_not_fit_until_room_is_given_back() {
        let pool = Pool::new(10);
        let mut first = pool.try_reserve(6).unwrap();
        assert!(pool.try_reserve(5).is_none() && pool.try_reserve(4).is_some());
        first.grow(4);
        assert!(pool.try_reserve(1).is_none());
        std::thread::scope(|scope| {
            let oversized = scope.spawn(|| pool.reserve(11));
            drop(first);
            let _held = oversized.join().unwrap();
            assert_eq!(*pool.used.lock(), 11);
        });
    }
}
