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

use super::planner::Location;
use crate::source::FileId;
use crate::store::LayoutOffset;

/// A prefetch that has not been read after its file has been left alone this long was wasted.
const PATIENCE: Duration = Duration::from_secs(5);
/// Past this many files with visits, all counts are halved, which forgets those visited once.
const MAX_VISITED_FILES: usize = 500_000;

/// Totals since mounting.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Counters<T = u64> {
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
    pub(crate) fn zip<U>(&self, other: &Self, each: impl Fn(&T, &T) -> U) -> Counters<U> {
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
pub(super) type TableCounters = Arc<Counters<AtomicU64>>;

#[derive(Default)]
pub struct ReadStats {
    /// Files of no table, copies of whole files, and reads that came before a file's map.
    pub(super) other: TableCounters,
    tables: DashMap<String, TableCounters>,
    unread: DashMap<FileId, Unread>,
    /// Visits to each file since mounting.
    visits: DashMap<FileId, u64>,
}

/// What was prefetched of a file and has yet to be read.
struct Unread {
    /// Of its source, and of its layout.
    pages: [RangeSet<u64>; 2],
    touched: Instant,
    counters: TableCounters,
}

impl Unread {
    /// The pages of `place`, and the set that they would be in.
    fn find(&mut self, place: &Location) -> (Range<u64>, &mut RangeSet<u64>) {
        match place {
            Location::Source(at) => (whole_pages(at), &mut self.pages[0]),
            Location::Layout(at) => (LayoutOffset::raw(at), &mut self.pages[1]),
        }
    }

    /// Removes `place`, and returns how much of it there was.
    fn take(&mut self, place: &Location) -> u64 {
        self.touched = Instant::now();
        let (pages, set) = self.find(place);
        let shared =
            set.overlapping(&pages).map(|r| r.end.min(pages.end) - r.start.max(pages.start));
        let bytes = shared.sum();
        if bytes > 0 {
            set.remove(pages);
        }
        bytes
    }
}

impl ReadStats {
    pub(super) fn counters(&self, table: &str) -> TableCounters {
        let known = self.tables.get(table).map(|counters| counters.clone());
        known.unwrap_or_else(|| self.tables.entry(table.into()).or_default().clone())
    }

    pub(crate) fn of_table(&self, table: &str) -> Counters {
        self.tables.get(table).map(|counters| load(&counters)).unwrap_or_default()
    }

    /// Keeps the counters of only these tables apart. The others' stay in the total.
    pub(crate) fn retain_tables(&self, is_kept: impl Fn(&str) -> bool) {
        self.tables.retain(|table, counters| {
            if !is_kept(table) {
                self.other
                    .zip(counters, |other, own| other.fetch_add(own.swap(0, Relaxed), Relaxed));
            }
            is_kept(table)
        });
        self.tables.shrink_to_fit();
    }

    pub(crate) fn total(&self) -> Counters {
        let tables = self.tables.iter().map(|counters| load(&counters));
        tables.fold(load(&self.other), |sum, table| sum.zip(&table, |a, b| a + b))
    }

    /// Counts the `runs` of a file that the device is sent to.
    pub(super) fn prefetched(
        &self,
        id: FileId,
        runs: impl Iterator<Item = Location>,
        counters: &TableCounters,
    ) {
        let blank = || Unread {
            pages: Default::default(),
            touched: Instant::now(),
            counters: counters.clone(),
        };
        for run in runs {
            let mut unread = self.unread.entry(id).or_insert_with(blank);
            // Pages that are asked for twice are fetched once.
            let (again, (pages, set)) = (unread.take(&run), unread.find(&run));
            counters.seeks.fetch_add(1, Relaxed);
            counters.bytes_prefetched.fetch_add(pages.end - pages.start - again, Relaxed);
            set.extend((!pages.is_empty()).then_some(pages));
            unread.counters = counters.clone();
        }
    }

    /// Counts as used whatever of `place` had been prefetched.
    pub(super) fn served(&self, id: FileId, place: Location) {
        if let Some(mut unread) = self.unread.get_mut(&id) {
            let used = unread.take(&place);
            unread.counters.bytes_prefetch_used.fetch_add(used, Relaxed);
        }
    }

    /// The visits to a file since mounting.
    pub(crate) fn visits(&self, id: FileId) -> u64 {
        self.visits.get(&id).map_or(0, |visits| *visits)
    }

    /// Counts more visits to a file.
    pub(crate) fn add_visits(&self, id: FileId, count: u64) {
        *self.visits.entry(id).or_default() += count;
    }

    /// Forgets a file's visits, and returns how many they were.
    pub(crate) fn take_visits(&self, id: FileId) -> u64 {
        self.visits.remove(&id).map_or(0, |(_, visits)| visits)
    }

    /// Writes off the prefetches that nobody came for. To be called about once a second.
    pub(crate) fn tick(&self) {
        if self.visits.len() > MAX_VISITED_FILES {
            self.visits.retain(|_, visits| {
                *visits /= 2;
                *visits > 0
            });
        }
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
