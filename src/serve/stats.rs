//! Counts what reads cost, and how much of what was prefetched was then read.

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

/// Prefetched pages that are still unread count as wasted once their file has been idle this long.
const WASTED_AFTER: Duration = Duration::from_secs(5);
/// Past this many files with visits, all counts are halved, which forgets those visited once.
const MAX_VISITED_FILES: usize = 500_000;

/// Read statistics since mounting. `T` is `AtomicU64` while counting, and `u64` in a snapshot.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Counters<T = u64> {
    pub reads: T,
    /// Reads that asked nothing of the device.
    pub cache_hits: T,
    /// Bytes that reads and their prefetches requested from the device.
    pub device_bytes: T,
    /// How many separate byte ranges were requested from the device.
    pub seeks: T,
    pub bytes_from_source: T,
    pub bytes_from_layouts: T,
    /// Reads that found no copy in the page cache and planned a prefetch.
    pub sweeps: T,
    pub bytes_prefetched: T,
    /// Prefetched bytes that were then read.
    pub bytes_prefetch_used: T,
    /// Prefetched bytes that were still unread when their file went idle.
    pub bytes_prefetch_wasted: T,
}

impl<T> Counters<T> {
    /// Combines two sets of counters field by field.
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

/// A mount's read counters by table, with each file's visits and unread prefetched pages.
#[derive(Default)]
pub struct ReadStats {
    /// Counts reads of files in no table, whole-file copies, and reads before a file was mapped.
    pub(super) other: TableCounters,
    tables: DashMap<String, TableCounters>,
    unread: DashMap<FileId, Unread>,
    /// Visits to each file since mounting, by which the optimizer judges whether a build repays.
    visits: DashMap<FileId, u64>,
}

/// What was prefetched of a file and has yet to be read.
struct Unread {
    /// The unread ranges of the source, and then those of the layout.
    pages: [RangeSet<u64>; 2],
    touched: Instant,
    /// Whether the latest read took some of it.
    was_used: bool,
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

    /// Removes `place` from the unread pages, and returns how many of its bytes were among them.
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
    /// The live counters of a table, created on first use.
    pub(super) fn counters(&self, table: &str) -> TableCounters {
        let known = self.tables.get(table).map(|counters| counters.clone());
        known.unwrap_or_else(|| self.tables.entry(table.into()).or_default().clone())
    }

    /// A snapshot of a table's counters, or zeros if it has none.
    pub(crate) fn of_table(&self, table: &str) -> Counters {
        self.tables.get(table).map(|counters| load(&counters)).unwrap_or_default()
    }

    /// Drops the counters of the tables that `is_kept` rejects. Their counts stay in the total.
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

    /// A snapshot of the counters of the whole mount.
    pub(crate) fn total(&self) -> Counters {
        let tables = self.tables.iter().map(|counters| load(&counters));
        tables.fold(load(&self.other), |sum, table| sum.zip(&table, |a, b| a + b))
    }

    /// Counts the `runs` of a file as prefetched, and remembers them as unread.
    pub(super) fn prefetched(
        &self,
        id: FileId,
        runs: impl Iterator<Item = Location>,
        counters: &TableCounters,
    ) {
        let blank = || Unread {
            pages: Default::default(),
            touched: Instant::now(),
            was_used: false,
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
            unread.was_used = used > 0;
            unread.counters.bytes_prefetch_used.fetch_add(used, Relaxed);
        }
    }

    /// Whether the latest read of a file took bytes that had been prefetched for it.
    pub(super) fn is_prefetching(&self, id: FileId) -> bool {
        self.unread.get(&id).is_some_and(|unread| unread.was_used)
    }

    /// The visits to a file since mounting.
    pub(crate) fn visits(&self, id: FileId) -> u64 {
        self.visits.get(&id).map_or(0, |visits| *visits)
    }

    /// Forgets the visits to a file that was deleted.
    pub(crate) fn forget_visits(&self, id: FileId) {
        self.visits.remove(&id);
    }

    /// Hands a file's visits to the file that has taken its place.
    pub(crate) fn move_visits(&self, from: FileId, to: FileId) {
        if let Some((_, visits)) = self.visits.remove(&from) {
            self.visits.insert(to, visits);
        }
    }

    /// Counts more visits to a file.
    pub(crate) fn add_visits(&self, id: FileId, count: u64) {
        *self.visits.entry(id).or_default() += count;
    }

    /// Counts prefetches that were never read as wasted, and bounds the number of files with visit
    /// counts. Call it about once a second.
    pub(crate) fn tick(&self) {
        if self.visits.len() > MAX_VISITED_FILES {
            self.visits.retain(|_, visits| {
                *visits /= 2;
                *visits > 0
            });
        }
        self.unread.retain(|_, unread| {
            let is_over = unread.touched.elapsed() > WASTED_AFTER;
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
