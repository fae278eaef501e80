//! Counts what reads cost, and whether what was prefetched came to be read.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use colfs_format::whole_pages;
use dashmap::DashMap;
use rangemap::RangeSet;
use serde::{Deserialize, Serialize};

use super::Side;
use crate::source::FileId;

/// A prefetch that has not been read after its file has been left alone this long was wasted.
const PATIENCE: Duration = Duration::from_secs(5);

/// Totals since mounting.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Counters<T = u64> {
    pub reads: T,
    /// Reads that asked nothing of the device.
    pub cache_hits: T,
    pub device_bytes: T,
    /// Separate runs of bytes that the device was sent to.
    pub seeks: T,
    pub bytes_from_source: T,
    pub bytes_from_layouts: T,
    /// Reads that found no copy in the page cache and planned a prefetch.
    pub sweeps: T,
    pub bytes_prefetched: T,
    pub bytes_prefetch_used: T,
    pub bytes_prefetch_wasted: T,
}

impl<T> Counters<T> {
    pub fn zip<U>(&self, other: &Self, each: impl Fn(&T, &T) -> U) -> Counters<U> {
        Counters {
            reads: each(&self.reads, &other.reads),
            cache_hits: each(&self.cache_hits, &other.cache_hits),
            device_bytes: each(&self.device_bytes, &other.device_bytes),
            seeks: each(&self.seeks, &other.seeks),
            bytes_from_source: each(&self.bytes_from_source, &other.bytes_from_source),
            bytes_from_layouts: each(&self.bytes_from_layouts, &other.bytes_from_layouts),
            sweeps: each(&self.sweeps, &other.sweeps),
            bytes_prefetched: each(&self.bytes_prefetched, &other.bytes_prefetched),
            bytes_prefetch_used: each(&self.bytes_prefetch_used, &other.bytes_prefetch_used),
            bytes_prefetch_wasted: each(&self.bytes_prefetch_wasted, &other.bytes_prefetch_wasted),
        }
    }
}

/// The counters of one table, or of everything else.
pub type TableCounters = Arc<Counters<AtomicU64>>;

#[derive(Default)]
pub struct ReadStats {
    /// Files of no table, copies of whole files, and reads that came before a file's map.
    pub(super) other: TableCounters,
    tables: DashMap<String, TableCounters>,
    unread: DashMap<FileId, Unread>,
}

/// What was prefetched of a file and has yet to be read.
struct Unread {
    /// By [`Side`].
    pages: [RangeSet<u64>; 2],
    touched: Instant,
    counters: TableCounters,
}

impl Unread {
    /// Returns how much of `pages` there was.
    fn take(&mut self, side: Side, pages: Range<u64>) -> u64 {
        let set = &mut self.pages[side as usize];
        let shared =
            set.overlapping(&pages).map(|r| r.end.min(pages.end) - r.start.max(pages.start));
        let bytes = shared.sum();
        if bytes > 0 {
            set.remove(pages);
        }
        self.touched = Instant::now();
        bytes
    }
}

impl ReadStats {
    pub(super) fn counters(&self, table: &str) -> TableCounters {
        let known = self.tables.get(table).map(|counters| counters.clone());
        known.unwrap_or_else(|| self.tables.entry(table.into()).or_default().clone())
    }

    pub fn of_table(&self, table: &str) -> Counters {
        self.tables.get(table).map(|counters| load(&counters)).unwrap_or_default()
    }

    /// Keeps the counters of only these tables apart. The others' stay in the total.
    pub fn retain_tables(&self, is_kept: impl Fn(&str) -> bool) {
        self.tables.retain(|table, counters| {
            if !is_kept(table) {
                self.other
                    .zip(counters, |other, own| other.fetch_add(own.swap(0, Relaxed), Relaxed));
            }
            is_kept(table)
        });
        self.tables.shrink_to_fit();
    }

    pub fn total(&self) -> Counters {
        let tables = self.tables.iter().map(|counters| load(&counters));
        tables.fold(load(&self.other), |sum, table| sum.zip(&table, |a, b| a + b))
    }

    pub(super) fn prefetched(
        &self,
        id: FileId,
        side: Side,
        runs: &[Range<u64>],
        counters: &TableCounters,
    ) {
        let blank = || Unread {
            pages: Default::default(),
            touched: Instant::now(),
            counters: counters.clone(),
        };
        for run in runs.iter().filter(|run| !run.is_empty()) {
            let mut unread = self.unread.entry(id).or_insert_with(blank);
            // Pages that are asked for twice are fetched once.
            let new = run.end - run.start - unread.take(side, run.clone());
            unread.pages[side as usize].insert(run.clone());
            unread.counters = counters.clone();
            counters.bytes_prefetched.fetch_add(new, Relaxed);
        }
    }

    pub(super) fn served(&self, id: FileId, side: Side, bytes: &Range<u64>) {
        if let Some(mut unread) = self.unread.get_mut(&id) {
            let used = unread.take(side, whole_pages(bytes));
            unread.counters.bytes_prefetch_used.fetch_add(used, Relaxed);
        }
    }

    /// Writes off the prefetches that nobody came for. To be called about once a second.
    pub fn tick(&self) {
        self.unread.retain(|_, unread| {
            let is_over = unread.touched.elapsed() > PATIENCE;
            if is_over {
                let left = unread.pages.iter().flat_map(RangeSet::iter).map(|r| r.end - r.start);
                unread.counters.bytes_prefetch_wasted.fetch_add(left.sum(), Relaxed);
            }
            !is_over
        });
    }
}

fn load(counters: &TableCounters) -> Counters {
    counters.zip(counters, |counter, _| counter.load(Relaxed))
}
