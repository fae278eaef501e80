//! The background threads that decide which layouts to build, and build them.
//!
//! One drafts a plan for each table whose workload has moved (`planner`, `review`). The other works
//! in rounds. A round lists the files of the tables in use (`listing`), deletes layouts that are no
//! longer wanted (`garbage`, `restore`) and builds those that the plans call for (`builder`, `groups`). It keeps
//! nothing between rounds that a listing could tell it, so files may change behind the mount at any
//! time.
//!
//! Tables on a network filesystem get no layouts. A third thread fills the column cache for their new
//! files (`warmer`).
//!
//! The decisions are pure functions: `policy` says what is worth building, and `state` how a table
//! moves between learning and having layouts.
//!
//! Terms used in this module:
//! - A *review* drafts a plan for a table, and decides whether to adopt it.
//! - A pattern's *heat* measures its recent visits. A table's heat is the sum over its patterns.
//! - A build *repays* if the read time that it is expected to save is at least what it costs.
//! - A file has *settled* once it has been unchanged for the `--settle` time.
//! - A *share* is the space budget as a fraction of each file's size.

mod arrivals;
mod builder;
pub(crate) mod calibrate;
mod commands;
mod context;
mod demand;
mod explain;
mod forget;
mod garbage;
mod gather;
mod groups;
mod history;
mod listing;
mod measure;
mod models;
mod names;
mod network;
mod placement;
mod planner;
mod policy;
mod recent;
mod restore;
mod review;
mod schedule;
mod state;
mod tables;
mod throttle;
mod typical;
mod verdict;
mod warm;
pub(crate) mod warmer;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use colfs_system::{catch_panic, lower_io_priority};
use colfs_workload::{NamedPattern, Table};
pub(crate) use commands::{Outcome, Progress, Task};
pub(crate) use context::{Context, Settings};
pub(crate) use explain::Explanation;
pub(crate) use history::keep_paused;
use parking_lot::Mutex;
pub(crate) use recent::{Building, Swap};
pub(crate) use state::Phase;
use tracing::{error, info};
pub(crate) use verdict::Verdict;

use self::builder::{Backoff, Builder};
use self::commands::Command;
use self::forget::{MissingTables, forget_coldest};
use self::garbage::GarbageCollector;
use self::listing::{FileListing, Lister};
use self::policy::{Mode, Wait};
use self::restore::{Restorer, abandon_if_cold};
use self::state::Event;
use crate::serve::Role;
use crate::source::FileId;
use crate::store::TableId;

/// How often an idle optimizer checks whether a table is due for review.
const TICK: Duration = Duration::from_millis(500);
/// The pause after a panic, so that one that repeats does not flood the log.
const PAUSE_AFTER_PANIC: Duration = Duration::from_secs(30);
const PAUSED: &str = "the mount is paused; run `colfs resume`";

/// Runs the steps of each round in order, and holds what each remembers for the next.
struct Optimizer<'a> {
    cx: &'a Context,
    lister: Lister,
    /// The planner's lister. Holding it keeps the planner from reviewing.
    planning: &'a Mutex<Lister>,
    garbage: GarbageCollector,
    restorer: Restorer,
    missing: MissingTables,
    backoffs: HashMap<FileId, Backoff>,
    next_listing: Instant,
}

/// The body of the optimizer's thread. It returns once the command queue is stopped.
pub(crate) fn run(cx: &Arc<Context>) {
    lower_io_priority();
    let source = &cx.server.volumes.source;
    catch_panic(|| cx.calibrator.calibrate(&cx.server, source, Mode::Background));
    let planning = &Mutex::new(Lister::new(cx.clone()));
    std::thread::scope(|scope| {
        let planner = std::thread::Builder::new().name("planner".into());
        if let Err(error) = planner.spawn_scoped(scope, || plan(cx, planning)) {
            error!(%error, "cannot start planning; only `colfs optimize` will make plans");
        }
        let (garbage, restorer, missing, backoffs) = Default::default();
        let (lister, next_listing) = (Lister::new(cx.clone()), Instant::now());
        Optimizer { cx, lister, planning, garbage, restorer, missing, backoffs, next_listing }
            .work();
    });
}

/// The body of the planner's thread.
fn plan(cx: &Context, planning: &Mutex<Lister>) {
    let mut pause = TICK;
    while cx.commands.idle(pause) {
        let finished = catch_panic(|| {
            let mut lister = planning.lock();
            if !cx.commands.has_waiting() {
                planner::review_due(cx, &mut lister);
            }
        });
        pause = if finished { TICK } else { PAUSE_AFTER_PANIC };
    }
}

impl Optimizer<'_> {
    fn work(&mut self) {
        let mut pause = Duration::ZERO;
        while let Ok(command) = self.cx.commands.next(pause) {
            let finished = catch_panic(|| match command {
                Some(command) => self.execute(command),
                None => self.background_round(),
            });
            self.cx.recent.set_building(None);
            pause = if finished { TICK } else { PAUSE_AFTER_PANIC };
        }
    }

    /// Does the periodic upkeep, and runs a round if there is a new plan or a listing is due.
    fn background_round(&mut self) {
        let cx = self.cx;
        cx.take_failures();
        cx.server.keep_space_free();
        cx.server.store.cache.tend();
        // No table may go, or lose its plan, during a review. Waiting would hold up the builds.
        if let Some(mut planning) = self.planning.try_lock() {
            let gone = self.missing.check(cx);
            self.after_forgetting(&mut planning, gone, "are gone or renamed");
            let coldest = forget_coldest(cx);
            self.after_forgetting(
                &mut planning,
                coldest,
                "were the coldest, to stay within the limits",
            );
            let (mut tables, now) = (cx.server.workload.tables(), cx.server.workload.now());
            tables.retain(|table| !cx.is_pinned(table));
            tables.iter().for_each(|table| table.expire(now));
            tables.iter().for_each(|table| abandon_if_cold(cx, table));
        }
        if cx.settings.probes {
            calibrate::keep_current(&cx.server);
        }
        if cx.has_new_config.swap(false, Relaxed) {
            self.backoffs.clear();
            self.next_listing = Instant::now();
        }
        if cx.has_new_plans.swap(false, Relaxed) || Instant::now() >= self.next_listing {
            let listing = self.list(&[], Mode::Background);
            self.build((&cx.server.workload.tables(), &listing), Mode::Background, &mut |_| ());
        }
    }

    /// Frees what other parts still hold of the `count` tables that were just forgotten.
    fn after_forgetting(&mut self, planning: &mut Lister, count: usize, why: &str) {
        if count == 0 {
            return;
        }
        info!(count, "forgot tables that {why}");
        let tables = self.cx.server.workload.tables();
        let names: HashSet<&str> = tables.iter().map(|table| table.name()).collect();
        self.cx.schedules.retain(&names);
        self.cx.server.stats.retain_tables(|name| names.contains(name));
        self.cx.server.workload.drop_bindings();
        self.lister.forget_tables_of_files();
        planning.forget_tables_of_files();
        self.next_listing = Instant::now();
        colfs_system::trim_above(0);
    }

    fn execute(&mut self, command: Command) {
        let _no_reviews = self.planning.lock();
        self.cx.take_failures();
        let outcome = match &command.task {
            Task::Optimize { tables, force, patterns } => {
                let mode = if *force { Mode::Forced } else { Mode::Requested };
                self.optimize(tables, mode, patterns, &mut |progress| command.report(progress))
            }
            Task::Drop(name) => self.drop_layouts(name).map(|()| Outcome::default()),
            Task::Forget { table, columns } => self.forget_patterns(table, columns),
            Task::Barrier => Ok(Outcome::default()),
        };
        self.cx.recent.set_building(None);
        command.finish(outcome);
    }

    /// Carries out `colfs optimize`: a round for the tables with these `names`, or for every table
    /// that has patterns.
    fn optimize(
        &mut self,
        names: &[String],
        mode: Mode,
        patterns: &[NamedPattern],
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Outcome> {
        let Context { commands, server, .. } = self.cx;
        ensure!(!commands.is_paused(), PAUSED);
        let unknown_columns = self.prepare(names, mode, patterns)?.into_iter().collect();
        let chosen = match names {
            [] => server.workload.tables(),
            _ => names.iter().map(|name| self.cx.find_table(name)).collect::<Result<_>>()?,
        };
        let mut tables = chosen.clone();
        tables.retain(|table| mode == Mode::Forced || !table.learned().cache.patterns().is_empty());
        let listing = self.list(&tables, mode);
        let is_remote = self.cx.remote_tables();
        let remote = Vec::from_iter(tables.extract_if(.., |table| is_remote(table)));
        self.cx.warm_all((&remote, &listing), progress);
        planner::review_all(self.cx, &mut self.lister, (&tables, &listing), mode, progress);
        let files_built = self.build((&chosen, &listing), mode, progress);
        ensure!(!commands.is_paused(), PAUSED);
        let volumes = server.volumes.all();
        let has_model = volumes.iter().any(|volume| {
            volume.remote().is_some()
                || (volume.role != Role::Store && server.volumes.models(volume).is_some())
        });
        if mode == Mode::Requested && !has_model {
            bail!("{}", volumes.iter().find_map(|volume| volume.probe_error()).unwrap_or_default());
        }
        let failures = self.cx.take_failures();
        Ok(Outcome { files_built, failures, unknown_columns, ..Outcome::default() })
    }

    fn drop_layouts(&mut self, name: &str) -> Result<()> {
        let table = self.cx.find_table(name)?;
        self.cx.server.store.cache.discard_table(TableId::of(table.dir()));
        if self.cx.remote_tables()(&table) {
            return Ok(());
        }
        ensure!(!(placement::may_replace(self.cx) && self.cx.commands.is_paused()), PAUSED);
        self.restorer.drop_table(self.cx, &mut self.lister, &table)
    }

    /// Carries out `colfs forget`. A table that is left without patterns loses its layouts too.
    fn forget_patterns(&mut self, name: &str, columns: &[String]) -> Result<Outcome> {
        let (cx, table) = (self.cx, self.cx.find_table(name)?);
        let id = |column: &String| {
            let id = table.learned().columns.id(column);
            id.ok_or_else(|| anyhow!("{name} has no column {column}; `colfs patterns` lists them"))
        };
        let patterns_forgotten =
            table.forget_patterns(&columns.iter().map(id).collect::<Result<_>>()?);
        cx.schedules.reset(&table);
        if table.learned().cache.patterns().is_empty() {
            let is_dropped =
                cx.tables.record(&table).state().phase() == Phase::Waiting(Wait::Dropped);
            let wait = if is_dropped { Wait::Dropped } else { Wait::Learning };
            cx.tables.record(&table).estimate = None;
            cx.tables.apply(&table, Event::Abandoned(wait, cx.settings.placement)).1?;
        } else {
            cx.tables.save(&table)?;
        }
        Ok(Outcome { patterns_forgotten, ..Outcome::default() })
    }

    /// Finds the tables to optimise, and adds `patterns`. Returns the columns that no table has.
    fn prepare(
        &mut self,
        asked: &[String],
        mode: Mode,
        patterns: &[NamedPattern],
    ) -> Result<BTreeSet<String>> {
        let Context { settings, server, .. } = self.cx;
        ensure!(
            !(mode == Mode::Forced && settings.observe),
            "this mount builds nothing; mount it without --observe"
        );
        self.cx.calibrator.calibrate(server, &server.volumes.source, mode);
        for volume in server.volumes.all() {
            self.cx.calibrator.calibrate_link(server, &volume, mode);
        }
        let renamed = |pattern: &NamedPattern| NamedPattern {
            table: self.cx.current_name(&pattern.table),
            ..pattern.clone()
        };
        let patterns = &Vec::from_iter(patterns.iter().map(renamed));
        // The patterns may name tables that nobody has read through this mount yet. A table's name
        // is its directory, with `#` and a number if that holds several.
        let names: HashSet<&str> = patterns.iter().map(|pattern| &*pattern.table).collect();
        let unnumbered = names.iter().filter_map(|name| Some(name.rsplit_once('#')?.0));
        let dirs = names.iter().copied().chain(unnumbered).map(String::from);
        let dirs = dirs.chain(asked.iter().filter_map(|name| self.cx.table_dir(name))).collect();
        self.lister.discover((mode != Mode::Forced || !asked.is_empty()).then_some(dirs));
        server.workload.import(patterns).map_err(|fault| match self.cx.take_failures().first() {
            Some(failure) => anyhow!("{fault}, as far as can be told: {failure}"),
            None => anyhow!("{fault}; give patterns from a mount of the same SRC"),
        })
    }

    /// Lists the files of the tables that have a plan or are `due` one.
    fn list(&mut self, due: &[Arc<Table>], mode: Mode) -> FileListing {
        let started = Instant::now();
        let listing = self.lister.list(due, mode);
        self.next_listing = self.cx.next_listing(started);
        listing
    }

    /// Collects garbage, and builds for `tables`. Returns how many layouts it built.
    fn build(
        &mut self,
        (tables, listing): (&[Arc<Table>], &FileListing),
        mode: Mode,
        progress: &mut dyn FnMut(Progress),
    ) -> usize {
        let Self { cx, lister, backoffs, .. } = self;
        self.garbage.collect(cx, lister, listing);
        if cx.settings.observe || cx.is_held(mode) {
            return 0;
        }
        self.restorer.restore_abandoned(cx, lister, listing, mode);
        let (built, is_finished) =
            Builder { cx, lister, backoffs }.build_all((tables, listing), mode, progress);
        if !is_finished {
            self.next_listing = Instant::now();
        }
        built
    }
}
