//! How far to read on from a read that seems to be a piece of a longer one. No I/O.

use std::collections::BTreeSet;
use std::ops::Range;

use colfs_format::{Chunk, ColumnMap};

/// A read this large is taken for a piece, since FUSE cuts a longer one up.
const LARGE_READ: u64 = 512 << 10;
const MAX_IN_CHUNK: u64 = 8 << 20;
/// Smaller pieces are extended by this many times what has been read in one run.
const GROWTH_IN_CHUNK: u64 = 16;

/// Neighbouring columns of this many bytes, all of them read, show a scan. One chunk counts for
/// at most a part of it, since a large column says nothing about its neighbours.
const SCAN_EVIDENCE: u64 = 2 << 20;
const CHUNK_EVIDENCE: u64 = SCAN_EVIDENCE / 4;
/// A scan is taken to go on for this many times its evidence.
const GROWTH_IN_SCAN: u64 = 4;
const MAX_IN_SCAN: u64 = 48 << 20;

/// `demand`, and more of its chunk. The reader has come `run` bytes without a jump.
pub(super) fn within_chunk(map: &ColumnMap, demand: &Range<u64>, run: u64) -> Range<u64> {
    let (chunk, ahead) = match map.overlapping(demand) {
        [.., last] if demand.end - demand.start >= LARGE_READ => (last, MAX_IN_CHUNK),
        // A buffered read that runs over into a chunk says nothing about that one.
        [only] => (only, MAX_IN_CHUNK.min(GROWTH_IN_CHUNK * run)),
        _ => return demand.clone(),
    };
    demand.start..chunk.bytes.end.clamp(demand.end, demand.end + ahead)
}

/// `demand`, and more of its row group, if the columns `seen` around it leave none out. Columns that
/// were all `expected`, when others after them are not, only happen to be neighbours.
pub(super) fn within_scan(
    map: &ColumnMap,
    demand: &Range<u64>,
    seen: &BTreeSet<u32>,
    expected: impl Fn(u32) -> bool,
) -> Option<Range<u64>> {
    let last =
        map.overlapping(demand).last().filter(|_| demand.end - demand.start >= LARGE_READ)?;
    let (before, after) =
        map.chunks().split_at(map.chunks().partition_point(|c| c.bytes.start < last.bytes.start));
    let is_near = |chunk: &&Chunk| chunk.row_group == last.row_group;
    let is_read = |chunk: &&Chunk| is_near(chunk) && seen.contains(&chunk.column);
    let ahead = after.iter().take_while(is_read);
    let mut run = before.iter().rev().take_while(is_read).chain(ahead.clone());
    let evidence: u64 = run.clone().map(|chunk| chunk.size().min(CHUNK_EVIDENCE)).sum();
    let rest = after.iter().take_while(is_near);
    let is_expected = |chunk: &Chunk| expected(chunk.column);
    if evidence < SCAN_EVIDENCE || (run.all(is_expected) && !rest.clone().all(is_expected)) {
        return None;
    }
    let end = ahead.last()?.bytes.end + GROWTH_IN_SCAN * evidence;
    let end = end.min(rest.last()?.bytes.end);
    Some(demand.start..end.clamp(demand.end, demand.end + MAX_IN_SCAN))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chunk_that_is_read_in_pieces_is_read_ahead() {
        let map = ColumnMap::regular(&[30_000_000; 2], 1);
        let ahead = |demand: Range<u64>, run| within_chunk(&map, &demand, run).end - demand.end;
        assert_eq!(
            [0, 1000, 1 << 20].map(|run| ahead(2_000_000..2_065_536, run)),
            [0, 16_000, 8 << 20]
        );
        assert_eq!(ahead(29_000_000..29_065_536, 1 << 20), 934_468, "to the end of the chunk");
        assert_eq!(ahead(29_990_000..30_055_536, 1 << 20), 0);
        assert_eq!(ahead(4..1 << 20, 0), 8 << 20);
    }

    #[test]
    fn a_scan_is_read_ahead_as_far_as_its_evidence_goes() {
        const CHUNK: u64 = 128 << 10;
        let map = ColumnMap::regular(&[CHUNK; 200], 2);
        // The chunks covered when the reader has seen `seen`, and now asks for the last eight.
        let covered = |seen: Range<u32>, expected: Range<u32>| {
            let start = |column: u32| 4 + CHUNK * u64::from(column);
            let demand = start(seen.end - 8)..start(seen.end);
            let window = within_scan(&map, &demand, &seen.collect(), |c| expected.contains(&c));
            window.map(|window| window.start / CHUNK..window.end / CHUNK)
        };
        assert_eq!(covered(10..25, 0..0), None);
        assert_eq!(covered(10..26, 0..0), Some(18..90));
        assert_eq!(covered(0..100, 0..0), Some(92..200), "to the end of the row group");
        assert_eq!(covered(10..26, 10..30), None, "a query that is known to stop");
        assert_eq!(covered(10..26, 10..20), Some(18..90), "it did not stop");
        assert_eq!(covered(10..26, 0..200), Some(18..90), "a scan that is known");

        let map = ColumnMap::regular(&[30_000_000; 3], 1);
        let two_large_columns = within_scan(&map, &(4..1 << 20), &[0, 1].into(), |_| false);
        assert_eq!(two_large_columns, None);
    }
}
