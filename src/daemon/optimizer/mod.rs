//! The background thread that plans, builds, measures and tidies.
//!
//! Each round lists the files of the tables in use, reviews the tables whose workload has moved,
//! and builds what their plans call for. It keeps nothing between rounds that a listing could tell
//! it, so files may come, go and change behind the mount at any time.

mod builds;
mod forget;
mod in_place;
mod measure;
mod models;
mod orders;
mod review;
mod schedule;
mod survey;
mod throttle;
mod tidy;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use colfs_workload::{NamedPattern, Table};
pub use orders::{Orders, Outcome, Task};
use tracing::warn;

use self::forget::Whereabouts;
use self::orders::Order;
use self::schedule::Schedule;
use self::survey::{Memory, Survey};
use super::control::Progress;
use super::mount::Daemon;
use super::{Standing, calibrate, catch_panic};
use crate::serve::{Role, Server};

const TICK: Duration = Duration::from_millis(500);
/// Files are listed twice in a settle time, but within these bounds, and so seldom that listing
/// takes at most this share of the time.
const SURVEY_INTERVAL: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));
const SURVEY_SHARE: f64 = 0.02;
const PAUSED: &str = "the mount is paused; run `colfs resume`";
const PAUSE_AFTER_PANIC: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mode {
    /// Only what repays, and out of readers' way.
    Background,
    /// `colfs optimize`: everything that gains, now.
    Requested,
    /// `colfs optimize --force`: everything, now.
    Forced,
}

struct Optimizer<'a> {
    daemon: &'a Daemon,
    server: &'a Server,
    memory: Memory,
    schedules: HashMap<String, Schedule>,
    next_survey: Instant,
    whereabouts: Whereabouts,
    /// When each volume was last probed.
    probed: BTreeMap<Role, Instant>,
    /// What has gone wrong in the round or the task under way.
    failures: BTreeSet<String>,
    next_forgetting: Instant,
    next_restore: Instant,
}

pub fn run(daemon: &Daemon) {
    let server = &*daemon.server;
    // The lowest best-effort priority. The idle class would starve under a steady workload.
    // SAFETY: the call takes only integers, and affects only this thread.
    unsafe { libc::syscall(libc::SYS_ioprio_set, 1, 0, 2 << 13 | 7) };
    let (memory, schedules, whereabouts, probed, failures) = Default::default();
    let mut optimizer = Optimizer {
        daemon,
        server,
        memory,
        schedules,
        next_survey: Instant::now(),
        whereabouts,
        probed,
        failures,
        next_forgetting: Instant::now(),
        next_restore: Instant::now(),
    };
    optimizer.guarded(|optimizer| optimizer.calibrate(&server.volumes.source, Mode::Background));

    let mut pause = Duration::ZERO;
    while let Ok(order) = daemon.orders.next(pause) {
        let finished = match order {
            Some(order) => optimizer.guarded(|optimizer| optimizer.obey(order)),
            None => optimizer.guarded(Optimizer::background_round),
        };
        pause = if finished { TICK } else { PAUSE_AFTER_PANIC };
    }
}

impl Optimizer<'_> {
    fn guarded(&mut self, work: impl FnOnce(&mut Self)) -> bool {
        self.failures.clear();
        let finished = catch_panic(|| work(self));
        self.daemon.journal.building.lock().take();
        finished
    }

    /// Tells `status`, the log and whoever asked for the work that `path` could not be dealt with.
    fn report(&mut self, path: &Path, error: impl Display) {
        if self.server.source.note_left_alone(path, Some(error.to_string())) {
            warn!(?path, %error, "cannot optimise");
        }
        self.failures.insert(format!("{}: {error}", path.display()));
    }

    /// When to list again, after a listing that began at `started`.
    fn next_listing(&self, started: Instant) -> Instant {
        let interval =
            (self.daemon.settings.settle / 2).clamp(SURVEY_INTERVAL.0, SURVEY_INTERVAL.1);
        Instant::now() + interval.max(started.elapsed().div_f64(SURVEY_SHARE))
    }

    fn background_round(&mut self) {
        if Instant::now() >= self.next_forgetting {
            self.forget_gone();
        }
        self.forget_coldest(&self.server.workload.tables());
        let (tables, now) = (self.server.workload.tables(), self.server.workload.now());
        tables.iter().for_each(|table| table.expire(now));
        tables.iter().for_each(|table| self.give_back_if_cold(table));
        if self.daemon.settings.seek_model.is_none() {
            calibrate::keep_current(self.server);
        }
        let is_paused = self.daemon.orders.is_paused();
        let due: Vec<_> = tables.into_iter().filter(|t| !is_paused && self.is_due(t)).collect();
        if !due.is_empty() || Instant::now() >= self.next_survey {
            self.round(&due, Mode::Background, &mut |_| ());
        }
    }

    fn obey(&mut self, order: Order) {
        let outcome = match &order.task {
            Task::Optimize { force, patterns } => {
                let mode = if *force { Mode::Forced } else { Mode::Requested };
                self.optimize(mode, patterns, &mut |progress| order.report(progress))
            }
            Task::Drop(name) => self.drop_layouts(name),
            Task::Report => Ok(Outcome::default()),
        };
        self.daemon.journal.building.lock().take();
        order.finish(outcome);
    }

    fn optimize(
        &mut self,
        mode: Mode,
        patterns: &[NamedPattern],
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Outcome> {
        ensure!(!self.daemon.orders.is_paused(), PAUSED);
        let unknown_columns = self.prepare(mode, patterns)?.into_iter().collect();
        let mut tables = self.server.workload.tables();
        tables.retain(|table| mode == Mode::Forced || !table.learned().cache.patterns().is_empty());
        let files_built = self.round(&tables, mode, progress);
        ensure!(!self.daemon.orders.is_paused(), PAUSED);
        let volumes = &self.server.volumes;
        if mode == Mode::Requested
            && volumes.all().iter().all(|v| v.role == Role::Store || volumes.models(v).is_none())
        {
            let errors = volumes.all().into_iter().find_map(|volume| volume.probe_error());
            bail!("{}", errors.unwrap_or_default());
        }
        let failures = std::mem::take(&mut self.failures).into_iter().collect();
        Ok(Outcome { files_built, failures, unknown_columns })
    }

    fn drop_layouts(&mut self, name: &str) -> Result<Outcome> {
        let table = self.server.workload.tables().into_iter().find(|table| table.name() == name);
        let table =
            table.ok_or_else(|| anyhow!("no table {name} is known; `colfs status` lists them"))?;
        let settings = &self.daemon.settings;
        ensure!(!(settings.in_place && self.daemon.orders.is_paused()), PAUSED);
        let abandoned = self.try_abandon(&table, Standing::Dropped);
        let survey = self.survey(std::slice::from_ref(&table));
        for file in
            survey.files_near(&table).iter().filter(|f| !survey.replaced.contains_key(&f.id))
        {
            self.check_whole(file);
        }
        let left = match settings.in_place && !settings.observe {
            true => self.restore_table(&table, &survey, Mode::Requested),
            false => self.replacements_of(&table, &survey).len(),
        };
        abandoned.map_err(|error| anyhow!("cannot drop all of {name}: {error}; try again"))?;
        let failures = self.failures.iter().cloned();
        let failures =
            Vec::from_iter(survey.unlisted_near(&table).map(ToString::to_string).chain(failures));
        ensure!(failures.is_empty(), "cannot restore {}", failures.join("; "));
        ensure!(left == 0, "{left} files stay reordered in place; unmount and run `colfs restore`");
        Ok(Outcome::default())
    }

    /// Finds the tables to optimise, and adds `patterns`. Returns the columns that no table has.
    fn prepare(&mut self, mode: Mode, patterns: &[NamedPattern]) -> Result<BTreeSet<String>> {
        if mode == Mode::Forced && self.daemon.settings.observe {
            bail!("this mount builds nothing; mount it without --observe");
        }
        self.calibrate(&self.server.volumes.source, mode);
        // These may be about tables that nobody has read through this mount yet.
        let names: std::collections::HashSet<&str> = patterns.iter().map(|p| &*p.table).collect();
        let unnumbered = names.iter().filter_map(|name| Some(name.rsplit_once('#')?.0));
        let dirs = names.iter().copied().chain(unnumbered).map(String::from).collect();
        self.discover(if mode == Mode::Forced { None } else { Some(dirs) });
        self.server.workload.import(patterns).map_err(|fault| match self.failures.first() {
            Some(failure) => anyhow!("{fault}, as far as can be told: {failure}"),
            None => anyhow!("{fault}; give patterns from a mount of the same SRC"),
        })
    }

    /// Returns how many layouts it built.
    fn round(
        &mut self,
        due: &[Arc<Table>],
        mode: Mode,
        progress: &mut dyn FnMut(Progress),
    ) -> usize {
        let started = Instant::now();
        let survey: Survey = self.survey(due);
        self.next_survey = self.next_listing(started);

        for (done, table) in due.iter().enumerate().take_while(|_| !self.daemon.orders.is_halted())
        {
            progress(Progress { task: "planning".into(), done, total: due.len() });
            // Asked to plan them all, each must leave room for the others.
            let rivals = if mode == Mode::Background { &due[done..=done] } else { due };
            match self.devices_of_table(table, &survey, mode) {
                Ok(devices) => {
                    self.review(table, &survey, self.share(&survey, rivals), &devices, mode)
                }
                Err(why) => {
                    self.postpone(table, Standing::NoModel);
                    self.failures.insert(format!("{}: {why}", table.name()));
                }
            }
        }
        self.tidy(&survey);
        if self.daemon.settings.observe || self.daemon.orders.is_paused() {
            return 0;
        }
        if self.daemon.settings.in_place {
            self.restore_abandoned(&survey, mode);
        }
        self.build_all(&survey, mode, progress)
    }
}
