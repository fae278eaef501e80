//! Infers which columns one handle wanted from the byte ranges that it read.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::ops::Range;

use colfs_format::{Chunk, ColumnMap, READ_BUFFER};

use super::read_kind::{CHECKSUM_BLOCK, Origin, ReadKind};

/// The longest tail probe that a reader is known to split into several reads.
const MAX_SPLIT_PROBE: u64 = 17 << 10;
/// A handle that walks a long file ends its oldest visit when it has this many.
const MAX_OPEN_VISITS: usize = 64;

/// A read is taken for part of a copy only if it is this long and crosses this many chunks.
const MIN_COPY_BYTES: u64 = 256 << 10;
const MIN_COPY_CHUNKS: usize = 8;

/// What one handle read from one row group. Columns are indexes into the file's map.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Visit {
    pub row_group: u32,
    /// Every column that was read, not counting slivers.
    pub columns: BTreeSet<u32>,
    /// The columns that were certainly wanted: those at the ends of a read, and too large to have
    /// been included by alignment. The others may be gaps that the reader merged.
    pub landmarks: BTreeSet<u32>,
    /// Whether it skipped pages in most of its columns, as a lookup through the page index does.
    pub is_lookup: bool,
    /// Whether a buffered read ran on into a large chunk that was then not read.
    pub has_overrun: bool,
    /// Whether its handle had read the row group before this one.
    pub continues: bool,
}

/// What a handle has read so far, in any row group. One handle serves one query.
#[derive(Clone, Debug, Default)]
pub struct Seen {
    /// The columns read, other than those in `doubtful`.
    pub columns: BTreeSet<u32>,
    /// Columns with small chunks that may have been read only because they share a block with a
    /// wanted one.
    pub doubtful: BTreeSet<u32>,
    /// The columns that were certainly wanted, as in `Visit`.
    pub landmarks: BTreeSet<u32>,
    /// How many row groups it has read.
    pub row_groups: usize,
    /// Whether it has read the page index, which readers do when they have a filter.
    pub used_page_index: bool,
    /// Whether it has skipped pages within a chunk.
    pub skips_pages: bool,
}

/// What has been read of one chunk.
#[derive(Default)]
struct Cover {
    first: bool,
    last: bool,
    /// A read began with this chunk.
    led: bool,
    /// The furthest offset that a read of it has reached.
    reached: u64,
    /// A read began further on than that.
    skipped: bool,
    /// Only the end of a buffered read has reached it.
    overrun: bool,
}

/// A visit that may still get more reads.
struct OpenVisit {
    origin: Origin,
    visit: Visit,
    /// By the offset of the chunk.
    covers: HashMap<u64, Cover>,
    /// The column that the latest read stopped part way through.
    midway: Option<u32>,
}

/// Groups the reads of one handle into visits, and holds those that are unfinished.
#[derive(Default)]
pub struct Tracker {
    open: VecDeque<OpenVisit>,
    /// Whether the handle has made a direct read of columns. If so its paged reads are ignored,
    /// because readers that announce their ranges send each twice, first paged and then exact.
    reads_directly: bool,
    seen: Seen,
    /// The bytes covered by the latest unbroken sequence of reads.
    run: Range<u64>,
    /// Whether the open visits consist of nothing but `run`.
    only_run: bool,
    /// Whether `run` takes no notice of where chunks begin and end, as a copy does not.
    is_copy: bool,
    /// Whether the handle has read anything but `run`.
    has_other_reads: bool,
    tail_probe: u64,
}

impl Tracker {
    /// Whether a reader that stopped at `end` had just finished a chunk.
    pub fn ends_a_chunk(map: &ColumnMap, end: u64) -> bool {
        let before = end.saturating_sub(CHECKSUM_BLOCK)..end;
        end < map.footer().end && map.overlapping(&before).iter().any(|c| c.bytes.end <= end)
    }

    /// Notes a read, and returns the visits that it ended.
    pub fn record(&mut self, map: &ColumnMap, bytes: &Range<u64>, origin: Origin) -> Vec<Visit> {
        let kind = ReadKind::of(map, bytes, origin);
        let continues = self.only_run && self.run.end == bytes.start;
        self.has_other_reads |= kind != ReadKind::Columns || !(continues || self.run.is_empty());
        if continues {
            self.run.end = bytes.end;
        } else if kind == ReadKind::Columns || self.open.is_empty() {
            (self.run, self.only_run) = (bytes.clone(), self.open.is_empty());
        }
        self.is_copy = self.only_run && origin == Origin::Direct && is_copy(map, &self.run);
        match kind {
            ReadKind::Columns => {}
            ReadKind::Tail if self.is_copy && continues => return Vec::new(),
            ReadKind::Tail => {
                let size = map.footer().end;
                self.seen.used_page_index |=
                    origin == Origin::Direct && bytes.end < map.footer().start;
                // Hadoop sends a probe in pieces, and the first ones looked like columns.
                let in_pieces = continues && size.saturating_sub(self.run.start) <= MAX_SPLIT_PROBE;
                if in_pieces {
                    self.finish();
                }
                let start = if in_pieces { self.run.start } else { bytes.start };
                self.tail_probe = if start > 0 { size.saturating_sub(start) } else { 0 };
                return Vec::new();
            }
            ReadKind::Footer(_) | ReadKind::Index(_) => return Vec::new(),
        }
        self.reads_directly |= origin == Origin::Direct;
        let chunks = map.overlapping(bytes);
        let mut ended = Vec::new();
        for group in chunks.chunk_by(|a, b| a.row_group == b.row_group) {
            let row_group = group[0].row_group;
            let current =
                |open: &OpenVisit| open.origin == origin && open.visit.row_group == row_group;
            if self.open.iter().any(|open| current(open) && open.is_reread(group, bytes)) {
                ended.extend(self.finish());
            }
            let index = self.open.iter().position(current).unwrap_or_else(|| {
                let continues = self.row_groups().any(|other| other + 1 == row_group);
                let visit = Visit { row_group, continues, ..Visit::default() };
                self.open.push_back(OpenVisit {
                    origin,
                    visit,
                    covers: HashMap::new(),
                    midway: None,
                });
                self.open.len() - 1
            });
            self.open[index].cover(group, bytes, &mut self.seen);
            let is_alike = |open: &&OpenVisit| open.origin == origin;
            self.seen.row_groups = self.open.iter().filter(is_alike).count();
        }
        self.is_copy |= self.only_run && self.run.start == 0 && self.open.len() > MAX_OPEN_VISITS;
        ended.extend(self.end_oldest(self.open.len().saturating_sub(MAX_OPEN_VISITS)));
        ended
    }

    /// Ends every visit.
    pub fn finish(&mut self) -> Vec<Visit> {
        (self.seen, self.only_run) = (Seen::default(), false);
        self.end_oldest(self.open.len())
    }

    /// Where its one read began, if the handle has only read one range of one row group's columns.
    /// Its query may then be reading the rest of that row group through other handles.
    pub fn lone_read(&self) -> Option<u64> {
        (!self.has_other_reads && self.open.len() == 1).then_some(self.run.start)
    }

    /// The row groups that it has unfinished visits to.
    pub fn row_groups(&self) -> impl Iterator<Item = u32> {
        self.open.iter().map(|open| open.visit.row_group)
    }

    /// The columns that it is likely to read in every row group: its landmarks, and those of its first
    /// row group or of most. Any other is probably a gap that the reader has begun to merge.
    pub fn recurring(&self) -> BTreeSet<u32> {
        let is_recurring = |column: &u32| {
            let has_it = |open: &&OpenVisit| open.visit.columns.contains(column);
            self.seen.landmarks.contains(column)
                || self.open.front().filter(has_it).is_some()
                || 2 * self.open.iter().filter(has_it).count() > self.open.len()
        };
        self.seen.columns.iter().copied().filter(is_recurring).collect()
    }

    /// Takes the length of the tail probe that was just recorded, if there was one.
    pub fn take_tail_probe(&mut self) -> Option<u64> {
        Some(std::mem::take(&mut self.tail_probe)).filter(|&bytes| bytes > 0)
    }

    /// What the handle has read since the last call of `finish`.
    pub fn seen(&self) -> &Seen {
        &self.seen
    }

    /// Whether `column` has been read in a row group other than this one. A read still in progress
    /// does not count, or threads that go through row groups in step would each take the other's
    /// read as evidence.
    pub fn read_elsewhere(&self, column: u32, row_group: u32) -> bool {
        self.open.iter().any(|OpenVisit { visit, midway, .. }| {
            visit.row_group != row_group
                && visit.columns.contains(&column)
                && *midway != Some(column)
        })
    }

    fn end_oldest(&mut self, count: usize) -> Vec<Visit> {
        let counts = |open: &OpenVisit| {
            !self.is_copy && (open.origin == Origin::Direct || !self.reads_directly)
        };
        let ended = self.open.drain(..count).filter(counts).map(OpenVisit::end);
        ended.filter(|visit| !visit.columns.is_empty()).collect()
    }
}

/// Whether a handle that has read just these `bytes` is copying the file, or a part of it. A query's
/// reads start or end with a chunk.
fn is_copy(map: &ColumnMap, bytes: &Range<u64>) -> bool {
    let chunks = map.overlapping(bytes);
    let starts_a_chunk = || {
        let near = map.overlapping(&(bytes.start..bytes.start + CHECKSUM_BLOCK));
        bytes.start > 0 && near.iter().any(|chunk| chunk.bytes.start >= bytes.start)
    };
    (bytes.start == 0 && bytes.end >= map.footer().end)
        || (bytes.end - bytes.start >= MIN_COPY_BYTES
            && chunks.len() >= MIN_COPY_CHUNKS
            && !starts_a_chunk()
            && !Tracker::ends_a_chunk(map, bytes.end))
}

impl OpenVisit {
    fn end(self) -> Visit {
        let skipped = self.covers.values().filter(|cover| cover.skipped).count();
        let has_overrun = self.covers.values().any(|cover| cover.overrun);
        Visit { is_lookup: 2 * skipped > self.visit.columns.len(), has_overrun, ..self.visit }
    }

    /// Whether `bytes` is a request for `chunk` from its start. A read that passes over the chunk,
    /// continues it, or only takes a sliver of it is not.
    fn leads(&self, chunk: &Chunk, bytes: &Range<u64>) -> bool {
        let sliver = self.origin.sliver();
        (bytes.start..=bytes.start + sliver).contains(&chunk.bytes.start)
            && bytes.end.min(chunk.bytes.end) - chunk.bytes.start > 2 * sliver
    }

    fn is_reread(&self, chunks: &[Chunk], bytes: &Range<u64>) -> bool {
        let led = |chunk: &Chunk| self.covers.get(&chunk.bytes.start).is_some_and(|c| c.led);
        chunks.iter().any(|chunk| self.leads(chunk, bytes) && led(chunk))
    }

    fn cover(&mut self, chunks: &[Chunk], bytes: &Range<u64>, seen: &mut Seen) {
        let sliver = self.origin.sliver();
        let is_aligned = |offset: u64| offset.is_multiple_of(sliver + 1);
        // An aligned edge of a read may be up to a sliver away from the wanted chunk's edge. An
        // unaligned one is exactly on it.
        let meets = |edge: u64, chunk_edge: u64, chunk: &Chunk| match is_aligned(edge) {
            true => edge.abs_diff(chunk_edge) <= sliver && chunk.size() > 2 * sliver,
            false => edge == chunk_edge,
        };
        self.midway = chunks.last().filter(|last| bytes.end < last.bytes.end).map(|c| c.column);
        for chunk in chunks {
            let leads = self.leads(chunk, bytes);
            let cover = self.covers.entry(chunk.bytes.start).or_default();
            cover.first |= bytes.start <= chunk.bytes.start;
            cover.last |= bytes.end >= chunk.bytes.end;
            cover.led |= leads;
            // A checksummed read of the next chunk may begin with a sliver of this one.
            cover.skipped |= self.origin == Origin::Direct
                && bytes.start > cover.reached.max(chunk.bytes.start) + sliver
                && bytes.start + sliver < chunk.bytes.end;
            cover.reached = cover.reached.max(bytes.end);
            seen.skips_pages |= cover.skipped;
            let shared = chunk.bytes.end.min(bytes.end) - chunk.bytes.start.max(bytes.start);
            let small_and_whole = cover.first && cover.last && chunk.size() <= 2 * sliver;
            let aimed_at = bytes.start == chunk.bytes.start && !is_aligned(bytes.start);
            let is_overrun = self.origin == Origin::Direct
                && bytes.end - bytes.start <= 2 * READ_BUFFER
                && chunk.size() > READ_BUFFER
                && bytes.start + sliver < chunk.bytes.start
                && bytes.end + sliver < chunk.bytes.end;
            if shared > sliver {
                cover.overrun = is_overrun && !self.visit.columns.contains(&chunk.column);
            }
            if (shared > sliver && !is_overrun) || small_and_whole || aimed_at {
                self.visit.columns.insert(chunk.column);
                let by_chance =
                    chunk.size() <= 2 * sliver && is_aligned(bytes.start) && is_aligned(bytes.end);
                if by_chance { &mut seen.doubtful } else { &mut seen.columns }.insert(chunk.column);
                if meets(bytes.start, chunk.bytes.start, chunk)
                    || meets(bytes.end, chunk.bytes.end, chunk)
                {
                    self.visit.landmarks.insert(chunk.column);
                    seen.landmarks.insert(chunk.column);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use colfs_format::PAGE;
    use proptest::prelude::*;

    use super::*;

    fn chunk(map: &ColumnMap, row_group: u32, column: u32) -> Range<u64> {
        map.chunks_of(row_group, column).next().unwrap().bytes.clone()
    }

    fn aligned(bytes: Range<u64>, to: u64) -> Range<u64> {
        bytes.start / to * to..bytes.end.next_multiple_of(to)
    }

    fn visits(map: &ColumnMap, reads: &[(Range<u64>, Origin)]) -> Vec<(u32, Vec<u32>)> {
        let mut tracker = Tracker::default();
        let mut ended: Vec<_> =
            reads.iter().flat_map(|(r, o)| tracker.record(map, r, *o)).collect();
        ended.extend(tracker.finish());
        ended.into_iter().map(|v| (v.row_group, Vec::from_iter(v.columns))).collect()
    }

    #[test]
    fn a_gap_that_a_reader_begins_to_merge_is_expected_only_once_most_row_groups_have_it() {
        let (map, mut tracker) = (ColumnMap::regular(&[5000; 9], 3), Tracker::default());
        for (group, first, last) in [(0, 0, 2), (0, 5, 5), (1, 0, 5), (1, 8, 8)] {
            let bytes = chunk(&map, group, first).start..chunk(&map, group, last).end;
            tracker.record(&map, &bytes, Origin::Direct);
        }
        assert_eq!(tracker.recurring(), [0, 1, 2, 5, 8].into());
        tracker.record(&map, &(chunk(&map, 2, 0).start..chunk(&map, 2, 5).end), Origin::Direct);
        assert_eq!(tracker.recurring(), [0, 1, 2, 3, 4, 5, 8].into());
    }

    #[test]
    fn a_tail_probe_is_no_visit() {
        let map = ColumnMap::regular(&[5000; 20], 1);
        let end = map.footer().end;
        let probes = [(end - 65_536..end, Origin::Direct), (40_960..102_400, Origin::Paged)];
        assert_eq!(visits(&map, &probes), []);
        let pieces = [93_696..97_792, 97_792..100_352, 100_352..end].map(|r| (r, Origin::Direct));
        assert_eq!(visits(&map, &pieces), []);
    }

    #[test]
    fn a_copy_is_no_visit_however_it_is_cut_and_a_run_of_large_columns_is_one() {
        let map = ColumnMap::regular(&[300_000; 10], 70);
        let in_pieces = |bytes: Range<u64>| {
            let piece = |at: u64| (at..bytes.end.min(at + 999_983), Origin::Direct);
            visits(&map, &Vec::from_iter(bytes.clone().step_by(999_983).map(piece)))
        };
        assert_eq!(in_pieces(0..map.footer().end), []);
        assert_eq!(in_pieces(8 << 20..16 << 20), []);
        assert_eq!(in_pieces(4..chunk(&map, 0, 8).end), [(0, Vec::from_iter(0..9))]);
        assert_eq!(in_pieces(aligned(4..chunk(&map, 0, 8).end, 512)), [(0, Vec::from_iter(0..9))]);
    }

    #[test]
    fn a_large_chunk_that_a_buffer_runs_into_counts_only_if_it_is_read_on() {
        let map = ColumnMap::regular(&[5000, 900_000, 5000, 900_000], 1);
        let buffer = |at: u64| (at..at + READ_BUFFER, Origin::Direct);
        let third = chunk(&map, 0, 2).start;
        let reads = [4, third, third + READ_BUFFER].map(buffer);
        assert_eq!(visits(&map, &reads), [(0, vec![0, 2, 3])]);
    }

    #[test]
    fn reading_a_chunk_again_starts_a_new_visit() {
        let map = ColumnMap::regular(&[5000; 4], 2);
        let reads = [(0, 1), (0, 3), (1, 1), (0, 1), (0, 2)];
        let reads = reads.map(|(group, column)| (chunk(&map, group, column), Origin::Direct));
        assert_eq!(visits(&map, &reads), [(0, vec![1, 3]), (1, vec![1]), (0, vec![1, 2])]);
    }

    #[test]
    fn paged_reads_count_only_where_there_are_no_exact_ones() {
        let map = ColumnMap::regular(&[100, 20_000, 20_000], 1);
        let paged = (aligned(chunk(&map, 0, 1), PAGE), Origin::Paged);
        let exact = (chunk(&map, 0, 1), Origin::Direct);
        assert_eq!(visits(&map, &[paged.clone(), exact]), [(0, vec![1])]);
        assert_eq!(visits(&map, &[paged]), [(0, vec![0, 1])]);
    }

    #[test]
    fn only_the_ends_of_a_merged_read_are_landmarks() {
        let map = ColumnMap::regular(&[60, 5000, 5000, 5000, 5000], 1);
        let mut tracker = Tracker::default();
        tracker.record(&map, &(4..chunk(&map, 0, 3).end), Origin::Direct);
        assert_eq!(tracker.seen().columns, [0, 1, 2, 3].into());
        assert_eq!(tracker.seen().landmarks, [0, 3].into());
    }

    #[test]
    fn a_column_counts_as_read_elsewhere_once_that_read_has_ended() {
        let map = ColumnMap::regular(&[5000; 3], 2);
        let (whole, mut tracker) = (chunk(&map, 0, 1), Tracker::default());
        let middle = whole.start + 2000;
        let mut after = |bytes| {
            tracker.record(&map, &bytes, Origin::Direct);
            [(0, 1), (1, 1), (1, 0)].map(|(column, group)| tracker.read_elsewhere(column, group))
        };
        assert_eq!(after(4..middle), [true, false, false]);
        assert_eq!(after(middle..whole.end), [true, true, false]);
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(300))]

        #[test]
        fn aligned_and_split_reads_miss_nothing_and_add_no_large_column(
            columns in prop::collection::vec((prop_oneof![1..600u64, 4097..40_000u64], any::<bool>()), 1..40),
            alignment in prop::sample::select(vec![1, 512]),
            piece in 4096..50_000u64,
        ) {
            let sizes: Vec<u64> = columns.iter().map(|&(size, _)| size).collect();
            let map = ColumnMap::regular(&sizes, 1);
            let wanted = (0..).zip(&columns).filter(|(_, (_, wanted))| *wanted);
            let reads: Vec<_> = wanted
                .map(|(column, _)| aligned(chunk(&map, 0, column), alignment))
                .flat_map(|r| r.clone().step_by(piece as usize).map(move |at| at..r.end.min(at + piece)))
                .map(|bytes| (bytes, Origin::Direct))
                .collect();

            let found = visits(&map, &reads);
            prop_assert!(found.len() <= 1);
            for (column, &(size, wanted)) in (0..).zip(&columns) {
                let reported = found.iter().any(|(_, columns)| columns.contains(&column));
                prop_assert!(reported == wanted || (reported && size < 4096 && alignment > 1));
            }
        }
    }
}
