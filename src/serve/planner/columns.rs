//! What to prefetch for a query, going by which part of the file it missed.

use std::collections::BTreeMap;
use std::ops::Range;

use colfs_format::ColumnMap;
use colfs_plan::CostModels;
use colfs_workload::{Origin, Prediction, ReadKind, Seen};

use super::prefetch::{PrefetchPlan, PrefetchPlanner};
use super::{ReadPlanner, readahead};
use crate::store::tail_to_copy;

/// What is known of a query when one of its reads misses the cache.
pub(crate) struct TableRead<'a> {
    /// Where the file's columns are.
    pub map: &'a ColumnMap,
    /// What reading the source and the layout costs.
    pub models: &'a CostModels,
    /// The most that this table's readers take from the end of a file to find its footer.
    pub tail_probe: u64,
    /// The columns that the handle has read so far.
    pub seen: &'a Seen,
    /// Predicts which columns it will read next in a given row group.
    pub predict: &'a dyn Fn(u32) -> Vec<Prediction>,
    /// Whether it has read a given column in a row group other than the given one.
    pub read_elsewhere: &'a dyn Fn(u32, u32) -> bool,
    /// How many bytes it has read sequentially just before this read.
    pub run: u64,
}

impl TableRead<'_> {
    /// What to fetch for a miss of `bytes`.
    pub(super) fn prefetch(&self, file: ReadPlanner, bytes: &Range<u64>) -> PrefetchPlan {
        let (map, models) = (self.map, self.models);
        let planner = PrefetchPlanner { file, map, models };
        let footers = map.groups().iter().map(|group| &group.footer);
        match ReadKind::of(map, bytes, Origin::Direct) {
            ReadKind::Columns => self.prefetch_columns(&planner, bytes),
            // Readers work backwards through the tail, and may want no column at all.
            ReadKind::Tail => {
                let tail = file.layout.map_or(map.footer(), |_| tail_to_copy(map, self.tail_probe));
                planner.plan_metadata(bytes.start.min(tail.start)..file.size, footers)
            }
            ReadKind::Footer(group) => planner.plan_metadata(bytes.clone(), footers.skip(group)),
            // An index is read a column at a time.
            ReadKind::Index(group) => {
                let rest = map.groups()[group].index.end.min(bytes.start + planner.largest_chunk());
                let later = map.groups()[group..].iter().map(|group| &group.index);
                planner.plan_metadata(bytes.start..bytes.end.max(rest), later)
            }
        }
    }

    fn prefetch_columns(&self, planner: &PrefetchPlanner, bytes: &Range<u64>) -> PrefetchPlan {
        let Self { map, seen, .. } = *self;
        let row_group = map.overlapping(bytes).last().map_or(0, |chunk| chunk.row_group);
        // A doubtful column has a small chunk that may have been read only because it shares a
        // block with a wanted one. At least one is likely to be wanted, so they share the chance.
        let odds = 1.0 / (1.0 + seen.doubtful.len() as f64);
        let doubtful = seen.doubtful.iter().map(|&column| Prediction {
            column,
            probability: odds,
            seeks: odds,
        });
        // If a column appears twice, the later entry wins, so a prediction overrides a doubt.
        let mut likely: BTreeMap<_, _> =
            doubtful.chain((self.predict)(row_group)).map(|p| (p.column, p)).collect();

        // If the reader seems to be taking every column in order, this is the range to read ahead.
        let scan = readahead::within_scan(map, bytes, &seen.columns, |column| {
            likely.get(&column).is_some_and(|prediction| prediction.probability > 0.5)
                || (self.read_elsewhere)(column, row_group)
        });
        let wanted = match scan {
            Some(window) if planner.file.has_source => return PrefetchPlan::of_source(window),
            scan => scan.unwrap_or_else(|| readahead::within_chunk(map, bytes, self.run)),
        };
        likely.extend(seen.columns.iter().map(|&column| (column, Prediction::certain(column))));
        planner.plan(&wanted, row_group, &Vec::from_iter(likely.into_values()))
    }
}
