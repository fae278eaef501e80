//! Keeps pieces in memory from their request until the cache has taken them or they have been read.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::file::RemoteFile;
use super::piece::Piece;

/// A piece is kept for this long after it was read, for the reads of the rest of it.
const AFTER_READ: Duration = Duration::from_millis(500);
/// One that nobody has asked for goes once its file has been idle this long, or if room is short, for
/// `AFTER_READ`.
const IDLE: Duration = Duration::from_secs(10);
/// A smaller piece counts as this large, which bounds their number.
pub(super) const MIN_WEIGHT: usize = 64 << 10;

/// Pieces with their files, the oldest first.
type Queue = VecDeque<(Arc<RemoteFile>, Arc<Piece>)>;

/// The pieces in memory.
pub(super) struct Staging {
    limit: usize,
    pieces: Mutex<Queue>,
}

fn weight(piece: &Piece) -> usize {
    MIN_WEIGHT.max((piece.pages.end - piece.pages.start) as usize)
}

impl Staging {
    /// Room for `limit` bytes.
    pub(super) fn new(limit: usize) -> Self {
        Self { limit, pieces: Mutex::default() }
    }

    /// How many bytes it has room for.
    pub(super) fn limit(&self) -> usize {
        self.limit
    }

    /// Adds a piece, and returns whether it did. One that nobody has asked for is refused once such
    /// pieces fill three quarters of the room. The rest is for those that are being read.
    pub(super) fn add(&self, file: &Arc<RemoteFile>, piece: &Arc<Piece>) -> bool {
        let mut pieces = self.pieces.lock();
        let is_refused = |pieces: &Queue| {
            let ahead =
                pieces.iter().map(|(_, piece)| piece).filter(|piece| piece.asked().is_none());
            piece.asked().is_none()
                && ahead.chain([piece]).map(|it| weight(it)).sum::<usize>() > self.limit / 4 * 3
        };
        if is_refused(&pieces) {
            expire(&mut pieces, AFTER_READ);
            if is_refused(&pieces) {
                return false;
            }
        }
        let mut total =
            weight(piece) + pieces.iter().map(|(_, piece)| weight(piece)).sum::<usize>();
        pieces.retain(|(_, old)| {
            let goes = total > self.limit && old.asked().is_some();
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

    /// Drops the pieces that are unlikely to be read any more.
    pub(super) fn expire(&self) {
        expire(&mut self.pieces.lock(), IDLE);
    }
}

fn expire(pieces: &mut Queue, idle: Duration) {
    pieces.retain(|(file, piece)| match piece.asked() {
        _ if piece.is_under_way() => true,
        Some(asked) => asked.elapsed() < AFTER_READ,
        None => file.last_read.lock().elapsed() < idle,
    });
}
