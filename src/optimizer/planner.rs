//! Reviews the tables that are due. It has a thread of its own, so that no plan waits for a build.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use colfs_plan::{Effort, Strategy};
use colfs_workload::Table;

use super::commands::Progress;
use super::context::Context;
use super::listing::{FileListing, Lister};
use super::policy::{Mode, Wait};
use super::review::Review;
use super::state::{Event, Phase};
use super::typical::TypicalFile;

/// The most tables in one round of background reviews. They go by priority, and then by heat.
const MAX_TABLES: usize = 16;
/// Tables that fall due together share the annealing time of this many.
const FULL_EFFORTS: f64 = 2.0;

/// Reviews the tables that have been read enough, or differently enough, since their last review.
pub(super) fn review_due(cx: &Context, lister: &mut Lister) {
    let workload = &cx.server.workload;
    let (mut due, is_remote) = (workload.tables(), cx.remote_tables());
    due.retain(|table| {
        let is_dropped = cx.tables.record(table).state().phase() == Phase::Waiting(Wait::Dropped);
        !is_dropped && !is_remote(table) && cx.schedules.is_due(table, workload.adaptation())
    });
    if due.is_empty() {
        return;
    }
    let config = cx.server.config();
    due.sort_by_cached_key(|table| {
        std::cmp::Reverse((config.of(table).priority, table.heat(workload.now()).cold as u64))
    });
    due.truncate(MAX_TABLES);
    let listing = lister.list(&due, Mode::Background);
    review_all(cx, lister, (&due, &listing), Mode::Background, &mut |_| ());
}

/// Reviews each of `tables`, whose files are in `listing`.
pub(super) fn review_all(
    cx: &Context,
    lister: &mut Lister,
    (tables, listing): (&[Arc<Table>], &FileListing),
    mode: Mode,
    progress: &mut dyn FnMut(Progress),
) {
    let mut strategy = cx.settings.strategy;
    if let (Effort::Time(time), Mode::Background) = (&mut strategy.effort, mode) {
        *time = Duration::mul_f64(*time, (FULL_EFFORTS / tables.len() as f64).min(1.0));
    }
    for (done, table) in tables.iter().enumerate().take_while(|_| !cx.commands.is_halted()) {
        progress(Progress { task: "planning".into(), done, total: tables.len() });
        // When `optimize` plans all tables together, each must leave budget for the others.
        let rivals = if mode == Mode::Background { &tables[done..=done] } else { tables };
        let plan = || cx.tables.plan(table).map(|plan| plan.id);
        let (before, share) = (plan(), listing.share(cx, table, rivals));
        if let Err(wait) = review(cx, lister, (table, listing), share, strategy, mode) {
            cx.schedules.postpone(table);
            cx.tables.notify(table, Event::Waits(wait));
        }
        cx.has_new_plans.fetch_or(plan() != before, Relaxed);
    }
}

/// Gathers the inputs for a review of `table` and runs it, or returns what it has to wait for.
fn review(
    cx: &Context,
    lister: &mut Lister,
    (table, listing): (&Table, &FileListing),
    share: f64,
    strategy: Strategy,
    mode: Mode,
) -> Result<(), Wait> {
    if listing.is_excluded(table) {
        return Err(Wait::Excluded);
    }
    let models = cx.calibrator.of_table(&cx.server, listing.files_near(table), mode);
    let models =
        models.inspect_err(|why| cx.add_failure(table.name(), why)).or(Err(Wait::NoModel))?;
    let (started, now) = (Instant::now(), cx.server.workload.now());
    let patterns = table.weighed(now, |heat| mode.weigh(heat));
    let typical = TypicalFile::of(cx, lister, (table, listing), &patterns, (&models.source, share));
    let TypicalFile { shape, extras } = &typical.ok_or(Wait::NoFiles)?;
    cx.tables.record(table).reviewed = Some(Arc::new((shape.clone(), models.clone())));
    let bytes = lister.files_of(table, listing).iter().map(|file| file.version.size).sum();
    cx.tables.record(table).bytes = bytes;
    let (models, files) =
        (&*models.for_placement(shape.placement), listing.wanted(table).collect());
    Review { cx, table, files, shape, extras, share, models, strategy, mode, patterns }
        .run(started);
    Ok(())
}
