//! One request to a network filesystem, and its bytes while they are in memory.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};

use bytes::Bytes;

/// Pages of a file that are fetched as one, by whichever thread gets to them first.
pub(super) struct Piece {
    pub pages: Range<u64>,
    /// Whether any reader has asked for some of it.
    pub is_asked_for: AtomicBool,
    is_claimed: AtomicBool,
    /// `None` inside if the request failed.
    bytes: OnceLock<Option<Bytes>>,
}

impl Piece {
    /// A piece that nobody has begun to fetch.
    pub(super) fn new(pages: Range<u64>) -> Arc<Self> {
        Arc::new(Self {
            pages,
            is_asked_for: false.into(),
            is_claimed: false.into(),
            bytes: OnceLock::new(),
        })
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
