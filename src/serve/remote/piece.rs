//! One request to a network filesystem, and its bytes while they are in memory.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use bytes::Bytes;
use parking_lot::Mutex;
use rangemap::{RangeMap, RangeSet};

/// Pages of a file that are fetched as one, by whichever thread gets to them first.
pub(super) struct Piece {
    pub pages: Range<u64>,
    /// When a reader last asked for some of it.
    asked: Mutex<Option<Instant>>,
    is_claimed: AtomicBool,
    /// `None` inside if the request failed.
    bytes: OnceLock<Option<Bytes>>,
}

impl Piece {
    /// A piece that nobody has begun to fetch.
    pub(super) fn new(pages: Range<u64>) -> Arc<Self> {
        Arc::new(Self {
            pages,
            asked: None.into(),
            is_claimed: false.into(),
            bytes: OnceLock::new(),
        })
    }

    /// Notes that a reader asks for some of it.
    pub(super) fn ask(&self) {
        *self.asked.lock() = Some(Instant::now());
    }

    /// When a reader last did so.
    pub(super) fn asked(&self) -> Option<Instant> {
        *self.asked.lock()
    }

    /// Whether some thread has begun to fetch it.
    pub(super) fn is_claimed(&self) -> bool {
        self.is_claimed.load(Relaxed)
    }

    /// Calls `fetch` for its bytes, unless another thread has done so.
    pub(super) fn fetch_once(&self, fetch: impl FnOnce() -> Option<Bytes>) {
        if !self.is_claimed.swap(true, Relaxed) {
            let mut bytes = None;
            colfs_system::catch_panic(|| bytes = fetch());
            // A reader that has waited is about to use it.
            self.asked.lock().iter_mut().for_each(|asked| *asked = Instant::now());
            self.bytes.get_or_init(|| bytes);
        }
    }

    /// Whether its request has begun and not ended.
    pub(super) fn is_under_way(&self) -> bool {
        self.is_claimed() && self.bytes.get().is_none()
    }

    /// Waits for the bytes of `pages`, which lie within it. `None` if the request failed.
    pub(super) fn wait(&self, pages: &Range<u64>) -> Option<&[u8]> {
        let [start, end] = [pages.start, pages.end].map(|at| (at - self.pages.start) as usize);
        Some(&self.bytes.wait().as_ref()?[start..end])
    }
}

/// A part of a file, and the piece that has it.
pub(super) type Part = (Range<u64>, Arc<Piece>);

/// The pieces that have been requested of one file. One that has left memory stays listed, so that its
/// pages are not prefetched again for the query that has read them.
#[derive(Default)]
pub(super) struct Pieces(RangeMap<u64, PieceRef>);

impl Pieces {
    /// The parts of `pages` that are on their way or in memory.
    pub(super) fn live_parts(&self, pages: &RangeSet<u64>) -> Vec<Part> {
        let listed =
            pages.iter().flat_map(|run| self.0.overlapping(run).map(move |found| (run, found)));
        listed
            .filter_map(|(run, (covered, piece))| Some((overlap(run, covered), piece.get()?)))
            .collect()
    }

    /// The parts of `pages` that have not been requested.
    pub(super) fn unlisted(&self, pages: &RangeSet<u64>) -> Vec<Range<u64>> {
        pages.iter().flat_map(|run| self.0.gaps(run)).collect()
    }

    /// Lists a new piece, except where it reaches into earlier ones, which will be here sooner.
    pub(super) fn add(&mut self, piece: &Arc<Piece>) {
        for run in Vec::from_iter(self.0.gaps(&piece.pages)) {
            self.0.insert(run, PieceRef(Arc::downgrade(piece)));
        }
    }

    /// Forgets the pieces that have left memory, if any of them had some of what is `missing` now. That
    /// shows that another query has begun.
    pub(super) fn begin_again_for(&mut self, missing: &RangeSet<u64>) {
        if missing.iter().any(|run| self.0.overlaps(run)) {
            self.0 =
                std::mem::take(&mut self.0).into_iter().filter(|it| it.1.get().is_some()).collect();
        }
    }
}

/// What two ranges that overlap have in common.
pub(super) fn overlap(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// Leads to a piece without keeping it in memory.
#[derive(Clone)]
struct PieceRef(Weak<Piece>);

impl PieceRef {
    /// The piece, if it is on its way or in memory.
    fn get(&self) -> Option<Arc<Piece>> {
        self.0.upgrade().filter(|piece| !matches!(piece.bytes.get(), Some(None)))
    }
}

impl PartialEq for PieceRef {
    fn eq(&self, other: &Self) -> bool {
        self.0.ptr_eq(&other.0)
    }
}

impl Eq for PieceRef {}
