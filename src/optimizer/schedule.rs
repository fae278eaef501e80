//! Decides when each table is reviewed.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use colfs_workload::Table;

use super::context::Context;
use super::policy::{SAME_BUDGET, Wait};
use super::state::{Phase, Plan};

/// The visits that make a first plan worth drafting.
pub(super) const FIRST_VISITS: f64 = 8.0;
/// A table is reviewed again once its new visits amount to this fraction of its heat.
const FRESH_SHARE: f64 = 0.25;
/// The least time between reviews of a table, and the largest fraction of time that they may take.
const COOLDOWN: Duration = Duration::from_secs(3);
const REVIEW_SHARE: f64 = 0.1;
/// When a table is next reviewed.
struct Schedule {
    not_before: Instant,
    /// The visit count at which it is due even if no pattern is new.
    visits: f64,
    /// A better plan was found, but did not yet repay.
    pending: bool,
    /// The budget that it was last planned for.
    share: Option<f64>,
}

/// The schedule of every table.
#[derive(Default)]
pub(super) struct Schedules(HashMap<String, Schedule>);

impl Schedules {
    fn schedule(&mut self, table: &Table) -> &mut Schedule {
        let first = || Schedule {
            not_before: Instant::now() + COOLDOWN,
            visits: FIRST_VISITS,
            pending: true,
            share: None,
        };
        self.0.entry(table.name().into()).or_insert_with(first)
    }

    /// Forgets every table but those with these names.
    pub(crate) fn retain(&mut self, names: &HashSet<&str>) {
        self.0.retain(|name, _| names.contains(&**name));
    }

    /// Whether a table has been read enough, or differently enough, to be reviewed now.
    pub(super) fn is_due(&mut self, cx: &Context, table: &Table) -> bool {
        let (visits, triggered, in_use) = {
            let cache = &table.learned().cache;
            let triggered = cache.has_triggered(cx.server.workload.adaptation());
            (cache.visits(), triggered, !cache.patterns().is_empty())
        };
        in_use && cx.tables.record(table).state().phase() != Phase::Waiting(Wait::Dropped) && {
            let schedule = self.schedule(table);
            Instant::now() >= schedule.not_before
                && (visits >= schedule.visits || (triggered && visits >= FIRST_VISITS))
        }
    }

    /// Puts off the review of a table that cannot be planned now, until it has been read some more.
    pub(super) fn postpone(&mut self, table: &Table) {
        table.cache_mut().reset_trigger();
        let visits = table.learned().cache.visits() * (1.0 + FRESH_SHARE);
        let schedule = self.schedule(table);
        (schedule.not_before, schedule.visits) = (Instant::now() + COOLDOWN, visits);
    }

    /// Schedules a new plan for a table if its `share` of the budget has changed enough.
    pub(super) fn note_share(&mut self, table: &Table, plan: &Plan, share: f64) {
        let schedule = self.schedule(table);
        let before = schedule.share.replace(share).unwrap_or(plan.share);
        if share > before * SAME_BUDGET || before > share * SAME_BUDGET {
            (schedule.visits, schedule.pending) = (0.0, true);
        } else {
            schedule.share = Some(before);
        }
    }

    /// Whether the next review must draft a plan even if the workload has not changed.
    pub(super) fn is_pending(&mut self, table: &Table) -> bool {
        self.schedule(table).pending
    }

    /// Sets the next review of a table after one that `took` so long and found this `heat`.
    pub(super) fn reschedule(
        &mut self,
        table: &Table,
        took: Duration,
        heat: f64,
        share: f64,
        pending: bool,
    ) {
        let visits = table.learned().cache.visits() + (FRESH_SHARE * heat).max(1.0);
        let not_before = Instant::now() + COOLDOWN.max(took.div_f64(REVIEW_SHARE));
        *self.schedule(table) = Schedule { not_before, visits, pending, share: Some(share) };
    }
}
