//! Drafts a plan for a table, and decides whether it replaces the old one.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use colfs_plan::{self as plan, Blueprint, CostModels, Costs, Shape};
use colfs_workload::{ColumnId, ColumnSet, Table};
use tracing::{debug, info, warn};

use super::schedule::SAME_BUDGET;
use super::survey::{Member, Survey};
use super::{Mode, Optimizer};
use crate::daemon::Standing;
use crate::daemon::ledger::{Outlook, Plan};
use crate::source::SourceFile;
use crate::store::{Summary, metadata_to_copy};

/// The rise in cost under the current plan that calls for a new one.
const DRIFT: f64 = 1.05;
/// What a plan must promise to be built: a factor, and milliseconds a visit. A flash device is
/// promised large factors of times too short to notice beside FUSE's own.
const MIN_GAIN: f64 = 1.15;
const MIN_SAVED_MS: f64 = 1.0;
/// How much cheaper than the current plan a new one must be: unasked, and when asked.
const MIN_IMPROVEMENT: (f64, f64) = (1.1, 1.02);
/// A rejected plan within this factor of a new one shows that the workload is the same.
const SAME_WORKLOAD: f64 = 1.25;
/// The index and the luck of page boundaries take a little of the budget.
const BUDGET_SLACK: f64 = 0.985;
const SAMPLE_FILES: usize = 8;

impl Optimizer<'_> {
    pub(super) fn give_back_if_cold(&self, table: &Table) {
        let lifetime = self.server.workload.adaptation().lifetime;
        let is_old = |plan: Arc<Plan>| plan.made.elapsed().is_ok_and(|age| age > lifetime);
        if table.learned().cache.patterns().is_empty()
            && self.daemon.ledger.plan(table).is_some_and(is_old)
        {
            info!(table = ?table.name(), "gone cold; giving its space back");
            self.abandon(table, Standing::Cold);
        }
    }

    /// Ends a table's plan, and deletes its layouts.
    pub(super) fn abandon(&self, table: &Table, standing: Standing) {
        if let Err(error) = self.try_abandon(table, standing) {
            warn!(table = ?table.name(), %error, "cannot drop all its layouts yet");
        }
    }

    /// Does as much as it can, and returns the first error.
    pub(super) fn try_abandon(&self, table: &Table, standing: Standing) -> io::Result<()> {
        let mut course = self.daemon.ledger.course(table);
        (course.plan, course.previous, course.standing) = (None, None, standing);
        course.to_restore = self.daemon.settings.in_place;
        drop(course);
        let mut result = self.daemon.ledger.try_save(self.server, table);
        let (store, id) = (&self.server.store, crate::daemon::ledger::table_id(table));
        for layout in store.summaries() {
            let delete =
                |l: Summary| if l.header.table == id { store.delete(l.id) } else { Ok(()) };
            result = result.and(layout.and_then(delete));
        }
        result
    }

    pub(super) fn review(
        &mut self,
        table: &Table,
        survey: &Survey,
        share: f64,
        devices: &CostModels,
        mode: Mode,
    ) {
        let started = Instant::now();
        let Some(shape) = self.shape(table, survey) else {
            return self.postpone(table, Standing::Learning);
        };
        self.daemon.ledger.course(table).shape = Some(Arc::new(shape.clone()));
        self.daemon.ledger.course(table).devices = Some(Arc::new(devices.clone()));
        let devices = &*devices.for_layouts(shape.in_place);
        let triggered = table.learned().cache.has_triggered(self.server.workload.adaptation());
        let patterns = table.heats(self.server.workload.now());
        let review = Review { table, survey, share, devices, mode, shape, patterns };

        let plan = self.daemon.ledger.plan(table);
        let plan = plan.filter(|plan| plan.in_place == self.daemon.settings.in_place);
        let current = plan.as_ref().map(|plan| (&**plan, review.costs(&plan.blueprint)));
        let steady =
            current.is_some_and(|(plan, costs)| costs.gain() * DRIFT > plan.predicted.gain());
        let mut pending = self.is_pending(table);
        if mode != Mode::Background || triggered || pending || !steady {
            table.cache_mut().reset_trigger();
            pending = self.replan(&review, current);
        }
        self.reschedule(table, started.elapsed(), review.heat(), share, pending);
    }

    /// Drafts a plan and acts on it. Returns whether it is better, but has yet to repay.
    fn replan(&self, review: &Review, current: Option<(&Plan, Costs)>) -> bool {
        let Review { table, survey, mode, .. } = *review;
        let (blueprint, costs) = self.draft(review, current.map(|(plan, _)| &plan.blueprint));
        debug!(table = ?table.name(), ?costs, current = ?current.map(|c| c.1), "drafted");
        let share = blueprint.bytes(&review.shape) / review.shape.file_bytes();
        let files = survey.files_near(table).iter().filter(|found| self.may_belong(found, table));
        let files: Vec<&SourceFile> = files.collect();
        let bytes =
            (share * files.iter().map(|found| found.version.size as f64).sum::<f64>()) as u64;
        let outlook = Some(Outlook { gain: costs.gain(), bytes });

        // A plan that outgrows the budget has pieces cut from it, and is not what it was priced as.
        let fits = |plan: &Plan| {
            let needed = plan.blueprint.bytes(&review.shape) / review.shape.file_bytes();
            needed.min(plan.share) <= review.share * SAME_BUDGET
        };
        let is_outgrown = current.is_some_and(|(plan, _)| !fits(plan));
        let current = current.filter(|_| !is_outgrown);
        let previous_ms = current.map_or(costs.source_ms, |(_, costs)| costs.layout_ms);
        let economy = self.economy(
            table,
            &files,
            review.devices,
            if review.shape.in_place { 1.0 } else { share },
        );
        let repays = files.iter().any(|f| economy.payback(f, previous_ms - costs.layout_ms) >= 1.0);
        let refusal = self.objection(review, &costs, previous_ms, repays);

        let mut course = self.daemon.ledger.course(table);
        match (refusal, current) {
            (None, _) => {
                info!(table = ?table.name(), gain = costs.gain(), span = blueprint.span, "new plan");
                course.previous = course.plan.take();
                course.plan = Some(Arc::new(Plan {
                    id: rand::random(),
                    blueprint,
                    share: review.share,
                    predicted: costs,
                    previous_ms,
                    made: SystemTime::now(),
                    requested: mode != Mode::Background,
                    forced: mode == Mode::Forced,
                    in_place: self.daemon.settings.in_place,
                }));
                (course.outlook, course.measured, course.rejected) = (outlook, None, None);
                (course.standing, course.to_restore) = (Standing::Building, false);
                drop(course);
                self.daemon.ledger.save(self.server, table);
            }
            (Some(Standing::Observed), _) => {
                (course.outlook, course.standing) = (outlook, Standing::Observed);
                course.draft = Some(Arc::new(blueprint));
            }
            (Some(_), Some((plan, costs))) if plan.forced || costs.gain() > DRIFT => {
                course.outlook = course.outlook.map(|old| Outlook { gain: costs.gain(), ..old });
            }
            // Its layouts serve on, as far as the budget lets them, until smaller ones would repay.
            (Some(Standing::NotRepaid), _) if is_outgrown => {}
            (Some(standing), _) => {
                (course.outlook, course.standing) = (outlook, standing);
                if course.plan.is_some() {
                    drop(course);
                    self.abandon(table, standing);
                }
            }
        }
        refusal == Some(Standing::NotRepaid)
    }

    /// Why a draft with these `costs` is not to be built, if it is not.
    fn objection(
        &self,
        review: &Review,
        costs: &Costs,
        previous_ms: f64,
        repays: bool,
    ) -> Option<Standing> {
        let unasked = review.mode == Mode::Background;
        let improvement = if unasked { MIN_IMPROVEMENT.0 } else { MIN_IMPROVEMENT.1 };
        if self.daemon.settings.observe {
            Some(Standing::Observed)
        } else if review.mode == Mode::Forced {
            None
        } else if costs.gain() < MIN_GAIN || costs.saved_ms() < MIN_SAVED_MS {
            Some(Standing::NoGain)
        } else if self.was_rejected(review, costs) {
            Some(Standing::Rejected)
        } else if costs.layout_ms * improvement > previous_ms {
            Some(Standing::Optimized)
        } else {
            (unasked && !repays).then_some(Standing::NotRepaid)
        }
    }

    fn was_rejected(&self, review: &Review, costs: &Costs) -> bool {
        let rejected = self.daemon.ledger.course(review.table).rejected.clone();
        rejected.is_some_and(|rejected| {
            rejected.devices == *review.devices
                && review.costs(&rejected.blueprint).layout_ms < SAME_WORKLOAD * costs.layout_ms
        })
    }

    /// Annealing yields the processor to readers. It has a thread of its own because a lowered
    /// priority cannot be raised again, and this one has reads to time.
    fn draft(&self, review: &Review, current: Option<&Blueprint>) -> (Blueprint, Costs) {
        let budget = BUDGET_SLACK * review.share * review.shape.file_bytes();
        let strategy = &self.daemon.settings.strategy;
        let draft = || {
            let _ = rustix::process::nice(if review.mode == Mode::Background { 10 } else { 0 });
            plan::draft(&review.shape, &review.patterns, review.devices, budget, strategy, current)
        };
        let drafted = std::thread::scope(|scope| scope.spawn(draft).join());
        drafted.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// The mean of a few files: the most visited, and among equals the newest.
    fn shape(&mut self, table: &Table, survey: &Survey) -> Option<Shape> {
        let mut files: Vec<&SourceFile> = survey.files_near(table).iter().collect();
        let visits =
            |found: &SourceFile| self.server.visits.get(&found.id).map_or(0, |visits| *visits);
        files.sort_by_cached_key(|found| std::cmp::Reverse((visits(found), found.version.mtime)));
        let sample: Vec<Member> =
            files.iter().filter_map(|f| self.member(f, table)).take(SAMPLE_FILES).collect();

        let row_groups: f64 = sample.iter().map(|member| f64::from(member.map.row_groups())).sum();
        let mut columns: Vec<(ColumnId, f64)> = Vec::new();
        let mut places = HashMap::new();
        for Member { map, binding, .. } in &sample {
            for chunk in map.chunks() {
                let place = *places.entry(binding.id(chunk.column)).or_insert_with_key(|&id| {
                    columns.push((id, 0.0));
                    columns.len() - 1
                });
                columns[place].1 += chunk.size() as f64 / row_groups;
            }
        }
        let is_asked = self.daemon.settings.in_place;
        let objection = is_asked.then(|| self.objection_to_replacing(&sample)).flatten();
        let in_place = is_asked && objection.is_none();
        self.daemon.ledger.course(table).not_in_place = objection;
        // A replacement has a checksum for every page of the file.
        let index_bytes =
            if in_place { sample.iter().map(|m| m.original().size() / 1000).sum() } else { 0 };

        let learned = table.learned();
        let tails =
            sample.iter().flat_map(|member| metadata_to_copy(&member.map, learned.tail_probe));
        let tail_bytes = tails.map(|tail| (tail.end - tail.start) as f64).sum::<f64>();
        let files = sample.len() as f64;
        (!sample.is_empty()).then(|| Shape {
            columns,
            tail_bytes: (tail_bytes + index_bytes as f64) / files,
            in_place,
            row_groups: (row_groups / files).round() as u32,
            continuation: learned.continuation(),
        })
    }
}

/// What one review of a table goes by.
struct Review<'a> {
    table: &'a Table,
    survey: &'a Survey,
    /// The budget, as a share of each file.
    share: f64,
    devices: &'a CostModels,
    mode: Mode,
    shape: Shape,
    /// Each with its heat.
    patterns: Vec<(ColumnSet, f64)>,
}

impl Review<'_> {
    fn costs(&self, blueprint: &Blueprint) -> Costs {
        Costs::of(blueprint, &self.shape, &self.patterns, self.devices)
    }

    fn heat(&self) -> f64 {
        self.patterns.iter().map(|(_, heat)| heat).sum()
    }
}
