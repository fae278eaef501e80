//! Follows what was prefetched of a file until it is read, and credits the guess that fetched it.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use colfs_format::whole_pages;
use colfs_plan::SeekModel;
use rangemap::RangeMap;

use super::payoff::{Payoff, ReaderKind, Tally};
use super::planner::Location;
use crate::store::LayoutOffset;

/// Who answers for a prefetch that may include guesses.
#[derive(Clone, Copy)]
pub(super) struct Guess<'a> {
    /// The accounts of the file's table.
    pub payoff: &'a Arc<Payoff>,
    /// The kind of reader that it is made for.
    pub kind: ReaderKind,
    /// What the same reads would cost on the source.
    pub source: &'a SeekModel,
}

/// The guesses in one file that are not yet booked to its table. They are held back because a
/// prefetch looks like a loss until it has been read.
struct Stake {
    payoff: Arc<Payoff>,
    tallies: [Tally; ReaderKind::ALL.len()],
    seek_ms: f64,
    ms_per_byte: f64,
}

/// What was prefetched of a file and has yet to be read.
pub(super) struct Unread {
    /// The unread ranges of the source, and then those of the layout, with whom they were guessed
    /// for.
    pages: [RangeMap<u64, Option<ReaderKind>>; 2],
    /// When it was last added to or read.
    pub touched: Instant,
    /// Where in the file the latest read ended, if it took some of these pages.
    used_until: Option<u64>,
    stake: Option<Stake>,
}

impl Unread {
    /// Nothing is unread yet.
    pub(super) fn new() -> Self {
        Self { pages: Default::default(), touched: Instant::now(), used_until: None, stake: None }
    }

    /// Adds a prefetched `run`, and returns how many of its bytes were not already unread.
    pub(super) fn add(&mut self, run: &Location, kind: Option<ReaderKind>) -> u64 {
        let ((again, _), (pages, unread)) = (self.take(run), self.find(run));
        let bytes = pages.end - pages.start - again;
        unread.extend((!pages.is_empty()).then_some((pages, kind)));
        self.used_until = None;
        bytes
    }

    /// Charges the whole cost of a prefetch to `guess`. The read that missed earns its own part
    /// back, like any other.
    pub(super) fn charge(&mut self, guess: Guess, cost_ms: f64) {
        let stake = self.stake.get_or_insert_with(|| Stake {
            payoff: guess.payoff.clone(),
            tallies: Default::default(),
            seek_ms: guess.source.access_ms().max(f64::EPSILON),
            ms_per_byte: guess.source.transfer_ms(1.0),
        });
        stake.tallies[guess.kind as usize].cost_ms += cost_ms;
    }

    /// Notes that `bytes` of the file were read from `place`. Returns how much of that was unread.
    pub(super) fn serve(&mut self, bytes: &Range<u64>, place: &Location) -> u64 {
        let (used, kind) = self.take(place);
        if let Some((stake, kind)) = self.stake.as_mut().zip(kind) {
            let seek_ms = if self.used_until == Some(bytes.start) { 0.0 } else { stake.seek_ms };
            stake.tallies[kind as usize].saved_ms += seek_ms + stake.ms_per_byte * used as f64;
        }
        self.used_until = (used > 0).then_some(bytes.end);
        used
    }

    /// Whether the latest read took some of these pages.
    pub(super) fn was_used(&self) -> bool {
        self.used_until.is_some()
    }

    /// Books what the guesses have cost and saved so far. Later reads may still add to the savings.
    pub(super) fn settle(&mut self) {
        let Some(Stake { payoff, tallies, seek_ms, .. }) = &mut self.stake else { return };
        for (kind, tally) in ReaderKind::ALL.into_iter().zip(std::mem::take(tallies)) {
            payoff.settle(kind, tally, *seek_ms);
        }
    }

    /// How many bytes are unread.
    pub(super) fn bytes(&self) -> u64 {
        self.pages.iter().flat_map(RangeMap::iter).map(|(run, _)| run.end - run.start).sum()
    }

    /// The pages of `place`, and the map that they would be in.
    fn find(&mut self, place: &Location) -> (Range<u64>, &mut RangeMap<u64, Option<ReaderKind>>) {
        match place {
            Location::Source(at) => (whole_pages(at), &mut self.pages[0]),
            Location::Layout(at) => (LayoutOffset::raw(at), &mut self.pages[1]),
        }
    }

    /// Removes `place` from the unread pages. Returns how many of its bytes were among them, and
    /// whom they were guessed for.
    fn take(&mut self, place: &Location) -> (u64, Option<ReaderKind>) {
        self.touched = Instant::now();
        let (pages, unread) = self.find(place);
        let (mut bytes, mut kind) = (0, None);
        for (run, guessed_for) in unread.overlapping(&pages) {
            bytes += run.end.min(pages.end) - run.start.max(pages.start);
            kind = kind.or(*guessed_for);
        }
        if bytes > 0 {
            unread.remove(pages);
        }
        (bytes, kind)
    }
}
