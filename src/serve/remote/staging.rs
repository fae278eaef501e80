//! Keeps pieces in memory from their request until the cache has taken them or they have been read.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;

use super::file::RemoteFile;
use super::piece::Piece;

/// The pieces of a file that has not been read for this long are dropped.
const IDLE: Duration = Duration::from_secs(3);
/// A smaller piece counts as this large, which bounds their number.
const MIN_WEIGHT: usize = 64 << 10;

/// The pieces in memory, the oldest first.
pub(super) struct Staging {
    limit: usize,
    pieces: Mutex<VecDeque<(Arc<RemoteFile>, Arc<Piece>)>>,
}

fn weight(piece: &Piece) -> usize {
    MIN_WEIGHT.max((piece.pages.end - piece.pages.start) as usize)
}

impl Staging {
    /// Room for `limit` bytes.
    pub(super) fn new(limit: usize) -> Self {
        Self { limit, pieces: Mutex::default() }
    }

    /// Adds a piece, and returns whether it did. One that nobody has asked for is refused once such
    /// pieces fill three quarters of the room. The rest is for those that are being read.
    pub(super) fn add(&self, file: &Arc<RemoteFile>, piece: &Arc<Piece>) -> bool {
        self.expire();
        let mut pieces = self.pieces.lock();
        let (mut total, mut ahead) = (weight(piece), weight(piece));
        for (_, piece) in &*pieces {
            total += weight(piece);
            ahead += if piece.is_asked_for.load(Relaxed) { 0 } else { weight(piece) };
        }
        if !piece.is_asked_for.load(Relaxed) && ahead > self.limit / 4 * 3 {
            return false;
        }
        pieces.retain(|(_, old)| {
            let goes = total > self.limit && old.is_asked_for.load(Relaxed);
            total -= if goes { weight(old) } else { 0 };
            !goes
        });
        pieces.push_back((file.clone(), piece.clone()));
        true
    }

    /// Drops a piece that has failed, or that the cache holds.
    pub(super) fn remove(&self, piece: &Arc<Piece>) {
        self.pieces.lock().retain(|(_, other)| !Arc::ptr_eq(other, piece));
    }

    /// Drops the pieces of the files that are no longer read.
    pub(super) fn expire(&self) {
        let is_wanted = |(file, piece): &(Arc<RemoteFile>, Arc<Piece>)| {
            !piece.has_arrived() || file.last_read.lock().elapsed() < IDLE
        };
        self.pieces.lock().retain(is_wanted);
    }
}
