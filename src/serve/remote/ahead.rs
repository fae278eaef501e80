//! Decides what to fetch beside a read that the cache cannot answer. No I/O.
//!
//! A wait for the network costs as much as megabytes do, but each byte may be billed. So only what is
//! likely to be read is fetched, and never much more than the reader has shown that it wants.

use std::collections::BTreeSet;
use std::ops::Range;

use colfs_format::{Chunk, ColumnMap};
use colfs_workload::{Prediction, Seen};

/// What is fetched of a file's end, in the hope of getting its whole footer in one wait.
const TAIL_BYTES: u64 = 256 << 10;
/// A sidecar is fetched in windows of this size, since its reads are tiny and scattered.
const SIDECAR_WINDOW: u64 = 256 << 10;
/// The most that is read ahead of a sequential pass.
const MAX_READAHEAD: u64 = 16 << 20;
/// A run of this many bytes and chunks is taken for a pass through the columns.
const PASS: (u64, usize) = (2 << 20, 4);
/// A column is fetched with the row group that is being read if it is this likely, and with later ones
/// if it is `CERTAIN`.
const LIKELY: f64 = 0.75;
const CERTAIN: f64 = 0.99;
/// A reader that is new to a table gets this much ahead, or this many times what it has read.
const FIRST_ALLOWANCE: u64 = 4 << 20;
const GROWTH: u64 = 4;
/// More than this would not fit in memory anyway.
const MAX_ALLOWANCE: u64 = 128 << 20;

/// The end of a file of `size` bytes, if `bytes` look for its footer.
pub(crate) fn of_tail(bytes: &Range<u64>, size: u64) -> Option<Range<u64>> {
    (bytes.end == size).then(|| size.saturating_sub(TAIL_BYTES)..size)
}

/// The window of a sidecar around `bytes`.
pub(crate) fn of_sidecar(bytes: &Range<u64>) -> Range<u64> {
    bytes.start / SIDECAR_WINDOW * SIDECAR_WINDOW..bytes.end.next_multiple_of(SIDECAR_WINDOW)
}

/// What follows `bytes`, which come after a sequential `run` of so many.
pub(crate) fn of_pass(bytes: &Range<u64>, run: u64) -> Range<u64> {
    bytes.end..bytes.end + MAX_READAHEAD.min(run)
}

/// What is known of a query that reads columns.
pub(crate) struct Query<'a> {
    pub map: &'a ColumnMap,
    pub seen: &'a Seen,
    /// Those of its columns that it is likely to read in every row group.
    pub recurring: &'a BTreeSet<u32>,
    /// The columns that it is expected to read in this row group.
    pub predictions: &'a [Prediction],
    /// How many bytes its handle has read, and how many of those sequentially just before now.
    pub bytes_read: u64,
    pub run: u64,
    /// How many row groups it has read through other handles.
    pub scanned: usize,
    /// Whether the table's readers mostly go on from one row group to the next.
    pub continues: bool,
}

impl Query<'_> {
    /// What it will want after `bytes`, which end in `row_group`, the soonest first.
    pub(crate) fn ahead(&self, bytes: &Range<u64>, row_group: u32) -> Vec<Range<u64>> {
        let Self { map, seen, .. } = *self;
        if seen.skips_pages {
            return Vec::new();
        }
        let last = map.overlapping(bytes).last().filter(|last| seen.columns.contains(&last.column));
        let rest_of_chunk = last.map(|last| bytes.end.min(last.bytes.end)..last.bytes.end);

        let run = bytes.start - self.run..bytes.end;
        let is_pass = run.end - run.start >= PASS.0 && map.overlapping(&run).len() >= PASS.1;
        let pass = is_pass.then(|| self.pass_after(&run));

        let likely = |least| {
            let likely = self.predictions.iter().filter(move |guess| guess.probability >= least);
            likely.map(|guess| guess.column)
        };
        let chunks = |group, column| map.chunks_of(group, column).map(|chunk| chunk.bytes.clone());
        let unseen = likely(LIKELY).filter(|column| !seen.columns.contains(column));
        let here = unseen.flat_map(|column| chunks(row_group, column));

        let columns = BTreeSet::from_iter(self.recurring.iter().copied().chain(likely(CERTAIN)));
        let done = self.scanned + seen.row_groups;
        let groups = (row_group + 1..map.row_groups()).take(2 * done * usize::from(self.continues));
        let later = groups.flat_map(|group| columns.iter().flat_map(move |&c| chunks(group, c)));

        let mut allowance = match self.scanned {
            0 => (GROWTH * self.bytes_read).clamp(FIRST_ALLOWANCE, MAX_ALLOWANCE),
            _ => MAX_ALLOWANCE,
        };
        let all = rest_of_chunk.into_iter().chain(pass).chain(here).chain(later);
        let within_allowance = all.filter(|range| !range.is_empty()).map_while(|range| {
            let length = allowance.min(range.end - range.start);
            allowance -= length;
            (length > 0).then_some(range.start..range.start + length)
        });
        within_allowance.collect()
    }

    /// What to read ahead of a sequential `run`. A reader that merges two columns across a long gap
    /// makes such a run too, but stops at the next landmark.
    fn pass_after(&self, run: &Range<u64>) -> Range<u64> {
        let (pass, crossed) = (of_pass(run, run.end - run.start), self.map.overlapping(run));
        let is_landmark = |chunk: &&Chunk| self.seen.landmarks.contains(&chunk.column);
        // For a reader that takes one chunk at a time, each is a landmark.
        if 2 * crossed.iter().filter(is_landmark).count() > crossed.len() {
            return pass;
        }
        let stop = self.map.overlapping(&(run.end - 1..pass.end)).iter().find(is_landmark);
        pass.start..stop.map_or(pass.end, |chunk| pass.end.min(chunk.bytes.end))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seen(column: u32) -> Seen {
        Seen { columns: [column].into(), row_groups: 1, ..Seen::default() }
    }

    fn query<'a>(map: &'a ColumnMap, seen: &'a Seen) -> Query<'a> {
        let recurring = &seen.columns;
        Query {
            map,
            seen,
            recurring,
            predictions: &[],
            bytes_read: 0,
            run: 0,
            scanned: 0,
            continues: true,
        }
    }

    #[test]
    fn a_read_brings_the_rest_of_its_chunk_the_likely_columns_and_the_next_row_groups() {
        let (map, seen) = (ColumnMap::regular(&[10, 20, 30], 9), seen(0));
        let guess = |column, probability| Prediction { column, probability, seeks: 1.0 };
        let predictions = &[guess(1, 0.5), guess(2, 0.8)];
        let query = Query { predictions, ..query(&map, &seen) };
        assert_eq!(query.ahead(&(4..8), 0), [8..14, 34..64, 64..74, 124..134]);
        assert_eq!(Query { continues: false, ..query }.ahead(&(4..8), 0), [8..14, 34..64]);
    }

    #[test]
    fn readahead_stops_at_the_end_of_a_merged_gap_but_not_at_each_chunk_of_a_pass() {
        const MIB: u64 = 1 << 20;
        let (map, seen) = (ColumnMap::regular(&[MIB / 2; 20], 1), Seen::default());
        let bytes = 4 + 2 * MIB..4 + 3 * MIB;
        let ahead_mib = |landmarks: &[u32]| {
            let seen = Seen { landmarks: landmarks.iter().copied().collect(), ..seen.clone() };
            let ahead = Query { run: 2 * MIB, ..query(&map, &seen) }.ahead(&bytes, 0);
            ahead.iter().map(|range| (range.end - range.start) / MIB).sum::<u64>()
        };
        assert_eq!([&[0, 19], &[0, 7], &[0, 5]].map(|it| ahead_mib(it)), [3, 1, 0]);
        assert_eq!(ahead_mib(&[0, 1, 2, 3, 4, 5]), 3);
    }

    #[test]
    fn a_new_reader_of_a_large_chunk_and_a_lookup_get_little() {
        let (map, seen) = (ColumnMap::regular(&[1 << 30], 2), seen(0));
        let first = 100..100 + FIRST_ALLOWANCE;
        assert_eq!(query(&map, &seen).ahead(&(4..100), 0), [first]);
        assert!(query(&map, &Seen { skips_pages: true, ..seen }).ahead(&(4..100), 0).is_empty());
    }
}
