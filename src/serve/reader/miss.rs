//! What a reader does when the page cache holds no copy: guess, plan a sweep, and start it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use colfs_format::whole_pages;
use colfs_plan::CostModels;
use colfs_workload::{Origin, Place, ReadKind};
use tracing::trace;

use super::{Reader, View};
use crate::serve::assemble::{Copies, Part};
use crate::serve::{Forecast, PrefetchPlan, PrefetchPlanner, readahead};
use crate::store::tail_to_copy;

/// Most readers ask for many chunks at once. Where seeks are slow, a miss waits this long for the
/// others, so that one sweep serves them all.
const GATHER: Duration = Duration::from_micros(600);
/// The most that is fetched of the row groups' footers, which a layout has before its tail.
const MAX_BEFORE_TAIL: u64 = 4 << 20;

impl Reader {
    /// Starts a sweep that holds `bytes`, unless another read's has by now.
    pub(super) fn prefetch(&self, copies: &Copies, view: &View, bytes: &Range<u64>) -> Vec<Part> {
        let server = copies.server;
        let Some(models) = copies.models() else { return Vec::new() };
        // Two threads advising the same range would take turns and shred it into tiny requests.
        let _turn = server.sweeping[self.id.inode as usize % server.sweeping.len()].lock();
        if let Some(parts) = copies.cached(bytes) {
            return parts;
        }
        let kind = ReadKind::of(&view.map, bytes, Origin::Direct);
        if models.source.seeks_slowly() && kind == ReadKind::Columns {
            std::thread::sleep(GATHER);
        }
        copies.after(&self.sweep(copies, view, (bytes, kind), &models), bytes)
    }

    /// Where the cache cannot be asked: starts a sweep if reading `bytes` `took` as long as a miss.
    pub(super) fn prefetch_if_slow(
        &self,
        copies: &Copies,
        view: &View,
        bytes: &Range<u64>,
        took: Duration,
    ) {
        let Some(models) = copies.models().filter(|d| d.source.seeks_slowly()) else { return };
        let transfer_ms = models.source.transfer_ms((bytes.end - bytes.start) as f64);
        if took.as_secs_f64() * 1e3 > transfer_ms + models.source.access_ms() / 2.0 {
            let kind = ReadKind::of(&view.map, bytes, Origin::Direct);
            copies.server.io_gate.reading(|| self.sweep(copies, view, (bytes, kind), &models));
        }
    }

    fn sweep(
        &self,
        copies: &Copies,
        view: &View,
        (bytes, kind): (&Range<u64>, ReadKind),
        models: &CostModels,
    ) -> PrefetchPlan {
        let sweep =
            self.plan(copies, view, (bytes, kind), &models.for_layouts(copies.whole().is_some()));
        trace!(path = ?self.path, ?bytes, ?sweep, "miss");
        copies.counters.sweeps.fetch_add(1, Relaxed);
        copies.fetch(&sweep);
        sweep
    }

    fn plan(
        &self,
        copies: &Copies,
        View { map, binding, .. }: &View,
        (demand, kind): (&Range<u64>, ReadKind),
        models: &CostModels,
    ) -> PrefetchPlan {
        let layout = copies.layout.map(|layout| (&layout.pages, layout.header.span));
        let holds = |side, range: &Range<u64>| copies.holds(side, range);
        let planner = PrefetchPlanner {
            map,
            layout,
            has_source: copies.whole().is_none(),
            models,
            holds: &holds,
        };
        let footers = map.groups().iter().map(|group| &group.footer);
        match kind {
            ReadKind::Tail => {
                // Readers work backwards through the tail, and need want no column at all.
                let probe = binding.table().learned().tail_probe;
                let tail = if layout.is_some() { tail_to_copy(map, probe) } else { map.footer() };
                return planner.plan_metadata(demand.start.min(tail.start)..copies.size, footers);
            }
            ReadKind::Footer(group) => {
                return planner.plan_metadata(demand.clone(), footers.skip(group));
            }
            ReadKind::Index(group) => {
                // It is read a column at a time.
                let index = &map.groups()[group].index;
                let rest = index.end.min(demand.start + planner.largest_chunk());
                let later = map.groups()[group..].iter().map(|group| &group.index);
                return planner.plan_metadata(demand.start..demand.end.max(rest), later);
            }
            ReadKind::Columns => {}
        }
        let (seen, process) = {
            let state = self.state.lock();
            (state.tracker.seen().clone(), state.process)
        };
        let row_group = map.overlapping(demand).last().map_or(0, |chunk| chunk.row_group);
        let place = Place { file: self.id.inode, row_group };
        let guesses = binding.predict(&seen, place, process, copies.server.workload.now());

        // At least one of the doubtful columns is likely to be wanted.
        let odds = 1.0 / (1.0 + seen.doubtful.len() as f64);
        let doubtful =
            seen.doubtful.iter().map(|&column| Forecast { column, probability: odds, seeks: odds });
        let guessed = guesses.iter().filter_map(|guess| {
            let column = binding.index(guess.column)?;
            Some(Forecast { column, probability: guess.probability, seeks: guess.seeks })
        });
        // Of those that name one column, the last counts.
        let mut forecasts: BTreeMap<_, _> =
            doubtful.chain(guessed).map(|f| (f.column, f)).collect();

        let scan = readahead::within_scan(map, demand, &seen.columns, |column| {
            forecasts.get(&column).is_some_and(|forecast| forecast.probability > 0.5)
                || self.state.lock().tracker.read_elsewhere(column, row_group)
        });
        if let Some(window) = scan.as_ref().filter(|_| planner.has_source) {
            return PrefetchPlan { layout: Vec::new(), source: vec![whole_pages(window)] };
        }
        forecasts.extend(seen.columns.iter().map(|&column| (column, Forecast::certain(column))));
        let forecasts: Vec<_> = forecasts.into_values().collect();
        let demand =
            scan.unwrap_or_else(|| readahead::within_chunk(map, demand, self.run_before(demand)));
        planner.plan(&demand, row_group, &forecasts)
    }
}

/// Fetches what mapping a file needs forwards, since a parser reads it backwards: a layout's whole
/// copy of it, or else as much as the reader is asking for anyway.
pub fn opening_sweep(copies: &Copies, demand: &Range<u64>) -> PrefetchPlan {
    let copied = copies.layout.and_then(|layout| {
        let (tail, copy) = layout.pages.placed().find(|(source, _)| source.end >= copies.size)?;
        let end = copy + tail.end - tail.start;
        Some(layout.pages.data().start.max(copy.saturating_sub(MAX_BEFORE_TAIL))..end)
    });
    let asked = (copied.is_none() && demand.end == copies.size).then(|| whole_pages(demand));
    PrefetchPlan { layout: Vec::from_iter(copied), source: Vec::from_iter(asked) }
}
