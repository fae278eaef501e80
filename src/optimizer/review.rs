//! Drafts a plan for a table, and decides whether it replaces the old one.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use colfs_plan::{self as plan, Blueprint, CostModels, Costs, Shape};
use colfs_workload::{ColumnId, ColumnSet, Table};
use tracing::{debug, info};

use super::context::Context;
use super::listing::{FileListing, Lister, TableFile};
use super::placement;
use super::policy::{DRIFT, Mode, PaybackModel, Proposal, SAME_BUDGET, SAME_WORKLOAD, Wait};
use super::schedule::Schedules;
use super::state::{Event, Plan};
use super::tables::Estimate;
use crate::source::SourceFile;
use crate::store::{PlanId, metadata_to_copy};

/// The share of the budget that a plan may fill. The index and page boundaries take the rest.
const BUDGET_SLACK: f64 = 0.985;
/// The files that a table's typical file is averaged from. Each costs a read of its footer.
const SAMPLE_FILES: usize = 8;
/// The nice value of the annealing thread in a background review.
const BACKGROUND_NICE: i32 = 10;

/// The inputs to one review of a table.
pub(super) struct Review<'a> {
    pub cx: &'a Context,
    pub table: &'a Table,
    pub files: Vec<&'a SourceFile>,
    /// The table's typical file.
    pub shape: &'a Shape,
    /// The budget, as a share of each file.
    pub share: f64,
    pub models: &'a CostModels,
    pub mode: Mode,
    /// The table's patterns, each with its heat.
    pub patterns: Vec<(ColumnSet, f64)>,
}

impl Review<'_> {
    /// Drafts a new plan unless the current one still fits the workload, and sets the next review.
    pub(super) fn run(&self, schedules: &mut Schedules, started: Instant) {
        let Self { cx, table, .. } = *self;
        let triggered = table.learned().cache.has_triggered(cx.server.workload.adaptation());
        let plan = cx.tables.plan(table).filter(|plan| plan.placement == cx.settings.placement);
        let current = plan.as_ref().map(|plan| (&**plan, self.costs(&plan.blueprint)));
        let gain_holds =
            current.is_some_and(|(plan, costs)| costs.gain() * DRIFT > plan.predicted.gain());
        let mut pending = schedules.is_pending(table);
        if self.mode != Mode::Background || triggered || pending || !gain_holds {
            table.cache_mut().reset_trigger();
            pending = self.replan(current) == Some(Wait::NotRepaid);
        }
        schedules.reschedule(table, started.elapsed(), self.heat(), self.share, pending);
    }

    /// Drafts a plan and adopts it, or returns why not. `current` comes with its present costs.
    fn replan(&self, current: Option<(&Plan, Costs)>) -> Option<Wait> {
        let Self { cx, table, mode, .. } = *self;
        let (blueprint, costs) = self.draft(current.map(|(plan, _)| &plan.blueprint));
        debug!(table = ?table.name(), ?costs, current = ?current.map(|c| c.1), "drafted");
        let bytes = (self.share_needed(&blueprint) * self.table_bytes()) as u64;
        let estimate = Some(Estimate { gain: costs.gain(), bytes });

        // A plan that exceeds the budget has pieces left out when it is built, so its predicted
        // cost no longer holds.
        let is_outgrown = current.is_some_and(|(plan, _)| {
            self.share_needed(&plan.blueprint).min(plan.share) > self.share * SAME_BUDGET
        });
        let current = current.filter(|_| !is_outgrown);
        let current_ms = current.map_or(costs.source_ms, |(_, costs)| costs.layout_ms);
        let repays = self.repays(&blueprint, current_ms - costs.layout_ms);
        let proposal =
            Proposal { costs, current_ms, was_rejected: self.was_rejected(&costs), repays };
        let objection =
            if cx.settings.observe { Some(Wait::Observed) } else { proposal.objection(mode) };

        let event = match (objection, current) {
            (None, _) => {
                info!(table = ?table.name(), gain = costs.gain(), span = blueprint.span, "new plan");
                Event::Adopted(Arc::new(Plan {
                    id: PlanId(rand::random()),
                    blueprint,
                    share: self.share,
                    predicted: costs,
                    previous_ms: current_ms,
                    made: SystemTime::now(),
                    requested: mode != Mode::Background,
                    forced: mode == Mode::Forced,
                    placement: cx.settings.placement,
                }))
            }
            (Some(Wait::Observed), _) => {
                cx.tables.record(table).draft = Some(Arc::new(blueprint));
                Event::Waits(Wait::Observed)
            }
            // The current plan is still worth having.
            (Some(_), Some((plan, costs))) if plan.forced || costs.gain() > DRIFT => {
                cx.tables.record(table).estimate.iter_mut().for_each(|old| old.gain = costs.gain());
                return objection;
            }
            // Keep its layouts, as far as the budget allows, until building smaller ones would
            // repay.
            (Some(Wait::NotRepaid), _) if is_outgrown => return objection,
            (Some(wait), _) => Event::Refused(wait, cx.settings.placement),
        };
        cx.tables.record(table).estimate = estimate;
        cx.tables.notify(table, event);
        objection
    }

    /// Whether building to `blueprint` repays for any file, if it makes a visit `saved_ms` faster.
    fn repays(&self, blueprint: &Blueprint, saved_ms: f64) -> bool {
        let copied_share =
            placement::copied_share(self.shape.placement, self.share_needed(blueprint));
        let model = PaybackModel {
            models: self.models,
            heat: self.heat(),
            table_bytes: self.table_bytes(),
            copied_share,
        };
        let stats = &self.cx.server.stats;
        self.files
            .iter()
            .any(|f| model.payback(f.version.size, stats.visits(f.id), saved_ms) >= 1.0)
    }

    /// Whether a plan about as good as one with these `costs` has measured slower than the source.
    fn was_rejected(&self, costs: &Costs) -> bool {
        let rejected = self.cx.tables.record(self.table).state().trial().rejected.clone();
        rejected.is_some_and(|rejected| {
            rejected.models == *self.models
                && self.costs(&rejected.blueprint).layout_ms < SAME_WORKLOAD * costs.layout_ms
        })
    }

    /// Searches for the best column order, at a low priority. That needs a separate thread, since a
    /// lowered priority cannot be raised again and the optimizer's thread has to time reads.
    fn draft(&self, current: Option<&Blueprint>) -> (Blueprint, Costs) {
        let budget = BUDGET_SLACK * self.share * self.shape.file_bytes();
        let strategy = &self.cx.settings.strategy;
        let draft = || {
            let _ = rustix::process::nice(if self.mode == Mode::Background {
                BACKGROUND_NICE
            } else {
                0
            });
            plan::draft(self.shape, &self.patterns, self.models, budget, strategy, current)
        };
        let drafted = std::thread::scope(|scope| scope.spawn(draft).join());
        let (blueprint, costs) = drafted.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        (blueprint, self.with_lookups(costs))
    }

    fn costs(&self, blueprint: &Blueprint) -> Costs {
        self.with_lookups(Costs::of(blueprint, self.shape, &self.patterns, self.models))
    }

    /// Corrects `costs` for the visits that are page lookups. Those make a seek for each column,
    /// with a layout or without.
    fn with_lookups(&self, Costs { source_ms, layout_ms }: Costs) -> Costs {
        let share = self.table.learned().lookup_share;
        Costs { source_ms, layout_ms: layout_ms + share * (source_ms - layout_ms) }
    }

    /// The share of each file's size that a layout built to `blueprint` takes.
    fn share_needed(&self, blueprint: &Blueprint) -> f64 {
        blueprint.bytes(self.shape) / self.shape.file_bytes()
    }

    fn heat(&self) -> f64 {
        self.patterns.iter().map(|(_, heat)| heat).sum()
    }

    fn table_bytes(&self) -> f64 {
        self.files.iter().map(|file| file.version.size as f64).sum()
    }
}

/// A table's typical file: the mean of its most visited files, preferring the newest among equals.
pub(super) fn typical_file(
    cx: &Context,
    lister: &mut Lister,
    table: &Table,
    listing: &FileListing,
) -> Option<Shape> {
    let mut files: Vec<&SourceFile> = listing.files_near(table).iter().collect();
    let visits = |found: &SourceFile| cx.server.stats.visits(found.id);
    files.sort_by_cached_key(|found| std::cmp::Reverse((visits(found), found.version.mtime)));
    let sample: Vec<TableFile> =
        files.iter().filter_map(|f| lister.open_in(f, table)).take(SAMPLE_FILES).collect();

    let row_groups: f64 = sample.iter().map(|opened| f64::from(opened.map.row_groups())).sum();
    let mut columns: Vec<(ColumnId, f64)> = Vec::new();
    let mut places = HashMap::new();
    for TableFile { map, binding, .. } in &sample {
        for chunk in map.chunks() {
            let place = *places.entry(binding.id(chunk.column)).or_insert_with_key(|&id| {
                columns.push((id, 0.0));
                columns.len() - 1
            });
            columns[place].1 += chunk.size() as f64 / row_groups;
        }
    }
    let (placement, index_bytes) = placement::choose(cx, table, &sample);

    let learned = table.learned();
    let tails = sample.iter().flat_map(|opened| metadata_to_copy(&opened.map, learned.tail_probe));
    let tail_bytes = tails.map(|tail| (tail.end - tail.start) as f64).sum::<f64>();
    let files = sample.len() as f64;
    (!sample.is_empty()).then(|| Shape {
        columns,
        tail_bytes: (tail_bytes + index_bytes as f64) / files,
        placement,
        row_groups: (row_groups / files).round() as u32,
        continuation: learned.continuation(),
    })
}
