//! The background thread that decides which layouts to build, and builds them.
//!
//! It works in rounds. A round lists the files of the tables in use (`listing`), drafts a plan for
//! each table whose workload has moved (`review`), deletes layouts that are no longer wanted
//! (`garbage`, `restore`) and builds those that the plans call for (`builder`). It keeps nothing
//! between rounds that a listing could tell it, so files may change behind the mount at any time.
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

mod builder;
pub(crate) mod calibrate;
mod commands;
mod context;
mod forget;
mod garbage;
mod listing;
mod measure;
mod models;
mod placement;
mod policy;
mod recent;
mod restore;
mod review;
mod schedule;
mod state;
mod tables;
mod throttle;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use colfs_system::{catch_panic, lower_io_priority};
use colfs_workload::{NamedPattern, Table};
pub(crate) use commands::{Outcome, Progress, Task};
pub(crate) use context::{Context, Settings};
pub(crate) use recent::{Building, Swap};
pub(crate) use state::Phase;
use tracing::info;

use self::builder::{Backoff, Builder};
use self::commands::Command;
use self::forget::{MissingTables, forget_coldest};
use self::garbage::GarbageCollector;
use self::listing::{FileListing, Lister};
use self::models::Calibrator;
use self::policy::{Mode, Wait};
use self::restore::{Restorer, abandon_if_cold};
use self::review::{Review, typical_file};
use self::schedule::Schedules;
use self::state::Event;
use crate::serve::Role;
use crate::source::FileId;

/// How often an idle optimizer checks whether a table is due for review.
const TICK: Duration = Duration::from_millis(500);
/// The pause after a panic, so that one that repeats does not flood the log.
const PAUSE_AFTER_PANIC: Duration = Duration::from_secs(30);
const PAUSED: &str = "the mount is paused; run `colfs resume`";

/// Runs the steps of each round in order, and holds what each remembers for the next.
struct Optimizer<'a> {
    cx: &'a Context,
    lister: Lister,
    schedules: Schedules,
    calibrator: Calibrator,
    garbage: GarbageCollector,
    restorer: Restorer,
    missing: MissingTables,
    backoffs: HashMap<FileId, Backoff>,
    next_listing: Instant,
}

/// The body of the optimizer's thread. It returns once the command queue is stopped.
pub(crate) fn run(cx: &Arc<Context>) {
    lower_io_priority();
    let (schedules, calibrator, garbage, restorer, missing, backoffs) = Default::default();
    let (lister, next_listing) = (Lister::new(cx.clone()), Instant::now());
    let mut optimizer = Optimizer {
        cx,
        lister,
        schedules,
        calibrator,
        garbage,
        restorer,
        missing,
        backoffs,
        next_listing,
    };
    let source = &cx.server.volumes.source;
    catch_panic(|| optimizer.calibrator.calibrate(&cx.server, source, Mode::Background));

    let mut pause = Duration::ZERO;
    while let Ok(command) = cx.commands.next(pause) {
        cx.take_failures();
        let finished = catch_panic(|| match command {
            Some(command) => optimizer.execute(command),
            None => optimizer.background_round(),
        });
        cx.recent.set_building(None);
        pause = if finished { TICK } else { PAUSE_AFTER_PANIC };
    }
}

impl Optimizer<'_> {
    /// Does the periodic upkeep, and runs a round if a review or a listing is due.
    fn background_round(&mut self) {
        let cx = self.cx;
        let gone = self.missing.forget(cx);
        self.after_forgetting(gone, "are gone");
        self.after_forgetting(forget_coldest(cx), "were the coldest, to stay within the limits");
        let (mut tables, now) = (cx.server.workload.tables(), cx.server.workload.now());
        tables.iter().for_each(|table| table.expire(now));
        tables.iter().for_each(|table| abandon_if_cold(cx, table));
        if cx.settings.probes {
            calibrate::keep_current(&cx.server);
        }
        let is_paused = cx.commands.is_paused();
        tables.retain(|table| !is_paused && self.schedules.is_due(cx, table));
        if !tables.is_empty() || Instant::now() >= self.next_listing {
            self.round(&tables, Mode::Background, &mut |_| ());
        }
    }

    /// Frees what other parts still hold of the `count` tables that were just forgotten.
    fn after_forgetting(&mut self, count: usize, why: &str) {
        if count == 0 {
            return;
        }
        info!(count, "forgot tables that {why}");
        let tables = self.cx.server.workload.tables();
        let names: HashSet<&str> = tables.iter().map(|table| table.name()).collect();
        self.schedules.retain(&names);
        self.cx.server.stats.retain_tables(|name| names.contains(name));
        self.cx.server.workload.drop_bindings();
        self.lister.forget_tables_of_files();
        colfs_system::trim_above(0);
    }

    fn execute(&mut self, command: Command) {
        let outcome = match &command.task {
            Task::Optimize { force, patterns } => {
                let mode = if *force { Mode::Forced } else { Mode::Requested };
                self.optimize(mode, patterns, &mut |progress| command.report(progress))
            }
            Task::Drop(name) => self.drop_layouts(name).map(|()| Outcome::default()),
            Task::Barrier => Ok(Outcome::default()),
        };
        self.cx.recent.set_building(None);
        command.finish(outcome);
    }

    /// Carries out `colfs optimize`: a round for every table that has patterns.
    fn optimize(
        &mut self,
        mode: Mode,
        patterns: &[NamedPattern],
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Outcome> {
        let Context { commands, server, .. } = self.cx;
        ensure!(!commands.is_paused(), PAUSED);
        let unknown_columns = self.prepare(mode, patterns)?.into_iter().collect();
        let mut tables = server.workload.tables();
        tables.retain(|table| mode == Mode::Forced || !table.learned().cache.patterns().is_empty());
        let files_built = self.round(&tables, mode, progress);
        ensure!(!commands.is_paused(), PAUSED);
        let volumes = server.volumes.all();
        let has_model =
            volumes.iter().any(|v| v.role != Role::Store && server.volumes.models(v).is_some());
        if mode == Mode::Requested && !has_model {
            bail!("{}", volumes.iter().find_map(|volume| volume.probe_error()).unwrap_or_default());
        }
        Ok(Outcome { files_built, failures: self.cx.take_failures(), unknown_columns })
    }

    fn drop_layouts(&mut self, name: &str) -> Result<()> {
        let table = self.cx.server.workload.tables().into_iter().find(|table| table.name() == name);
        let table =
            table.ok_or_else(|| anyhow!("no table {name} is known; `colfs status` lists them"))?;
        ensure!(!(placement::may_replace(self.cx) && self.cx.commands.is_paused()), PAUSED);
        self.restorer.drop_table(self.cx, &mut self.lister, &table)
    }

    /// Finds the tables to optimise, and adds `patterns`. Returns the columns that no table has.
    fn prepare(&mut self, mode: Mode, patterns: &[NamedPattern]) -> Result<BTreeSet<String>> {
        let Context { settings, server, .. } = self.cx;
        ensure!(
            !(mode == Mode::Forced && settings.observe),
            "this mount builds nothing; mount it without --observe"
        );
        self.calibrator.calibrate(server, &server.volumes.source, mode);
        // The patterns may name tables that nobody has read through this mount yet. A table's name
        // is its directory, with `#` and a number if that holds several.
        let names: HashSet<&str> = patterns.iter().map(|pattern| &*pattern.table).collect();
        let unnumbered = names.iter().filter_map(|name| Some(name.rsplit_once('#')?.0));
        let dirs = names.iter().copied().chain(unnumbered).map(String::from).collect();
        self.lister.discover(if mode == Mode::Forced { None } else { Some(dirs) });
        server.workload.import(patterns).map_err(|fault| match self.cx.take_failures().first() {
            Some(failure) => anyhow!("{fault}, as far as can be told: {failure}"),
            None => anyhow!("{fault}; give patterns from a mount of the same SRC"),
        })
    }

    /// Lists files, reviews the tables that are `due`, collects garbage and builds. Returns how
    /// many layouts it built.
    fn round(
        &mut self,
        due: &[Arc<Table>],
        mode: Mode,
        progress: &mut dyn FnMut(Progress),
    ) -> usize {
        let (cx, started) = (self.cx, Instant::now());
        let listing = self.lister.list(due);
        self.next_listing = cx.next_listing(started);

        for (done, table) in due.iter().enumerate().take_while(|_| !cx.commands.is_halted()) {
            progress(Progress { task: "planning".into(), done, total: due.len() });
            // When `optimize` plans all tables together, each must leave budget for the others.
            let rivals = if mode == Mode::Background { &due[done..=done] } else { due };
            if let Err(wait) = self.review(table, &listing, listing.share(cx, rivals), mode) {
                self.schedules.postpone(table);
                cx.tables.notify(table, Event::Waits(wait));
            }
        }
        self.garbage.collect(cx, &mut self.lister, &listing);
        if cx.settings.observe || cx.commands.is_paused() {
            return 0;
        }
        let Self { lister, schedules, calibrator, backoffs, .. } = self;
        self.restorer.restore_abandoned(cx, lister, &listing, mode);
        let mut builder = Builder { cx, lister, schedules, calibrator, backoffs };
        let (built, is_finished) = builder.build_all(&listing, mode, progress);
        if !is_finished {
            self.next_listing = Instant::now();
        }
        built
    }

    /// Gathers the inputs for a review of `table` and runs it, or returns what it has to wait for.
    fn review(
        &mut self,
        table: &Table,
        listing: &FileListing,
        share: f64,
        mode: Mode,
    ) -> Result<(), Wait> {
        let cx = self.cx;
        let models = self.calibrator.of_table(&cx.server, table, listing, mode);
        let models =
            models.inspect_err(|why| cx.add_failure(table.name(), why)).or(Err(Wait::NoModel))?;
        let started = Instant::now();
        let shape = &typical_file(cx, &mut self.lister, table, listing).ok_or(Wait::Learning)?;
        cx.tables.record(table).reviewed = Some(Arc::new((shape.clone(), models.clone())));
        let models = &*models.for_placement(shape.placement);
        let (files, patterns) =
            (self.lister.files_of(table, listing), table.heats(cx.server.workload.now()));
        Review { cx, table, files, shape, share, models, mode, patterns }
            .run(&mut self.schedules, started);
        Ok(())
    }
}
