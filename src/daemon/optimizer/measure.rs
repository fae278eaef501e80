//! Judges a plan on the device, by replaying patterns against its first layout and the source.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use colfs_format::whole_pages;
use colfs_plan::{CostModels, Costs};
use colfs_workload::ColumnSet;
use tracing::{info, warn};

use super::survey::Member;
use super::{Mode, Optimizer};
use crate::daemon::Standing;
use crate::daemon::ledger::{Plan, Rejected};
use crate::device::DirectReader;
use crate::serve::{Forecast, PrefetchPlan, PrefetchPlanner};
use crate::store::Layout;

const SAMPLES: usize = 6;
/// A replay that is over this quickly is repeated, and the best time kept.
const SHORT_MS: f64 = 30.0;
const REPEATS: usize = 3;
/// Readers wait for at most this many reads, and the samples end after this long.
const READS_PER_TURN: usize = 32;
const ENOUGH_MS: f64 = 2000.0;
/// The most that one sample covers.
const MAX_ROW_GROUPS: u32 = 8;
const MAX_BYTES: u64 = 32 << 20;
/// A layout is dropped when it takes this many times the source's time, which is beyond noise.
const WORSE: f64 = 1.05;

impl Optimizer<'_> {
    /// Measures a plan that has not been measured, and returns whether it stands.
    pub(super) fn judge(
        &self,
        plan: &Plan,
        member: &Member,
        layout: &Layout,
        devices: &CostModels,
        mode: Mode,
    ) -> bool {
        let table = member.binding.table();
        if self.daemon.ledger.course(table).measured.is_some() {
            return true;
        }
        let is_worse = |costs: &Costs| costs.layout_ms > WORSE * costs.source_ms && !plan.forced;
        let measure = || self.measure(member, layout, devices, mode);
        // Other programs share the device, so a bad result has to repeat.
        let measured = match measure()
            .and_then(|first| if is_worse(&first) { measure() } else { Ok(first) })
        {
            Ok(measured) if measured.source_ms > 0.0 => measured,
            Ok(_) => return true,
            Err(error) => {
                info!(table = ?table.name(), %error, "cannot measure its layout");
                return true;
            }
        };
        info!(table = ?table.name(), predicted = plan.predicted.gain(), measured = measured.gain(), "gain");

        let mut course = self.daemon.ledger.course(table);
        course.measured = Some(measured);
        if is_worse(&measured) {
            warn!(table = ?table.name(), "its layout is slower than the source; dropping it");
            let rejected = Rejected { blueprint: plan.blueprint.clone(), devices: devices.clone() };
            (course.rejected, course.plan) = (Some(Arc::new(rejected)), course.previous.take());
            match course.plan {
                Some(_) => course.measured = None,
                None => (course.standing, course.to_restore) = (Standing::Rejected, plan.in_place),
            }
        }
        drop(course);
        self.daemon.ledger.save(self.server, table);
        !is_worse(&measured)
    }

    fn measure(
        &self,
        member: &Member,
        layout: &Layout,
        devices: &CostModels,
        mode: Mode,
    ) -> io::Result<Costs> {
        let (source, copy) = (DirectReader::open(&member.file)?, DirectReader::open(&layout.file)?);
        let replay = |sweep: &PrefetchPlan| {
            let copied = sweep.layout.iter().map(|range| (&copy, range));
            let reads: Vec<_> =
                copied.chain(sweep.source.iter().map(|range| (&source, range))).collect();
            let turn = |reads: &[(&DirectReader, &Range<u64>)]| {
                let times =
                    || reads.iter().map(|(file, range)| file.time(range)).sum::<io::Result<f64>>();
                let ms = self.server.io_gate.alone(times)?;
                self.make_way(ms, mode).map(|()| ms)
            };
            reads.chunks(READS_PER_TURN).map(turn).sum::<io::Result<f64>>()
        };

        let mut total = Costs::default();
        for columns in sample(&member.binding.table().heats(self.server.workload.now())) {
            if total.source_ms > ENOUGH_MS {
                break;
            }
            let Some((plain, planned)) = sweeps(member, layout, columns, devices) else { continue };
            let mut best = Costs { source_ms: f64::INFINITY, layout_ms: f64::INFINITY };
            for _ in 0..REPEATS {
                best.source_ms = best.source_ms.min(replay(&plain)?);
                best.layout_ms = best.layout_ms.min(replay(&planned)?);
                if best.source_ms.max(best.layout_ms) > SHORT_MS {
                    break;
                }
            }
            total.source_ms += best.source_ms;
            // A query that the read path sends to the source costs the same, whatever the noise.
            total.layout_ms +=
                if planned.layout.is_empty() { best.source_ms } else { best.layout_ms };
        }
        Ok(total)
    }
}

/// Patterns at evenly spaced points of the total heat, so each is drawn in proportion to its own.
fn sample(patterns: &[(ColumnSet, f64)]) -> impl Iterator<Item = &ColumnSet> {
    let total: f64 = patterns.iter().map(|(_, heat)| heat).sum();
    (0..SAMPLES).filter_map(move |index| {
        let mut left = total * (index as f64 + 0.5) / SAMPLES as f64;
        let reaches = |(_, heat): &&(ColumnSet, f64)| {
            left -= heat;
            left < 0.0
        };
        patterns.iter().find(reaches).map(|(columns, _)| columns)
    })
}

/// What the device is asked for when `columns` of the first span are read: without the layout,
/// just their pages in order, and with it, what the read path would fetch. Both leave out the
/// chunks that are too large to prefetch, which cost the same either way.
fn sweeps(
    member: &Member,
    layout: &Layout,
    columns: &ColumnSet,
    devices: &CostModels,
) -> Option<(PrefetchPlan, PrefetchPlan)> {
    let Member { map, binding, .. } = member;
    let forecasts: Vec<_> =
        columns.iter().filter_map(|&id| binding.index(id)).map(Forecast::certain).collect();
    let span = layout.header.span.min(MAX_ROW_GROUPS);
    let planner = PrefetchPlanner {
        map,
        layout: Some((&layout.pages, span)),
        has_source: !layout.is_whole,
        models: devices,
        holds: &|_, _| false,
    };

    let (mut plain, mut planned) = (PrefetchPlan::default(), PrefetchPlan::default());
    for row_group in 0..span.min(map.row_groups()) {
        let chunks =
            forecasts.iter().flat_map(|forecast| map.chunks_of(row_group, forecast.column));
        let chunks = chunks.filter(|chunk| chunk.size() <= planner.largest_chunk());
        plain.source.extend(chunks.map(|chunk| whole_pages(&chunk.bytes)));
        let sweep = planner.plan(&(0..0), row_group, &forecasts);
        planned.source.extend(sweep.source);
        if row_group == 0 {
            planned.layout = sweep.layout;
        }
    }
    plain.source.sort_by_key(|range| range.start);
    plain.source = colfs_format::joined(plain.source);
    let bytes: u64 = plain.source.iter().map(|range: &Range<u64>| range.end - range.start).sum();
    (1..=MAX_BYTES).contains(&bytes).then_some((plain, planned))
}
