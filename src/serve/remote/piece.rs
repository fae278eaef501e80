//! One request to a network filesystem, and its bytes while they are in memory.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use bytes::Bytes;
use parking_lot::Mutex;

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

    /// Whether its request has ended.
    pub(super) fn has_arrived(&self) -> bool {
        self.bytes.get().is_some()
    }

    /// Waits for the bytes of `pages`, which lie within it. `None` if the request failed.
    pub(super) fn wait(&self, pages: &Range<u64>) -> Option<&[u8]> {
        let [start, end] = [pages.start, pages.end].map(|at| (at - self.pages.start) as usize);
        Some(&self.bytes.wait().as_ref()?[start..end])
    }
}

/// Leads to a piece without keeping it in memory.
#[derive(Clone)]
pub(super) struct PieceRef(Weak<Piece>);

impl PieceRef {
    /// A reference to `piece`.
    pub(super) fn to(piece: &Arc<Piece>) -> Self {
        Self(Arc::downgrade(piece))
    }

    /// The piece, if it is on its way or in memory.
    pub(super) fn get(&self) -> Option<Arc<Piece>> {
        self.0.upgrade().filter(|piece| !matches!(piece.bytes.get(), Some(None)))
    }
}

impl PartialEq for PieceRef {
    fn eq(&self, other: &Self) -> bool {
        self.0.ptr_eq(&other.0)
    }
}

impl Eq for PieceRef {}
