//! The background thread that plans, builds, measures and tidies.
//!
//! Each round lists the files of the tables in use, reviews the tables whose workload has moved,
//! and builds what their plans call for. It keeps nothing between rounds that a listing could tell
//! it, so files may come, go and change behind the mount at any time.

mod builds;
mod in_place;
mod measure;
mod orders;
mod pace;
mod review;
mod schedule;
mod survey;
mod tidy;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use tracing::warn;

pub use orders::{Orders, Outcome, Task};

use self::orders::Order;
use self::schedule::Schedule;
use self::survey::{Memory, Survey};
use super::control::Progress;
use super::mount::Daemon;
use super::{Standing, calibrate, survives};
use crate::device::{Devices, SeekModel};
use crate::serve::Server;
use crate::workload::{NamedPattern, Table};

const TICK: Duration = Duration::from_millis(500);
/// Files are listed twice in a settle time, but within these bounds, and so seldom that listing
/// takes at most this share of the time.
const SURVEY_INTERVAL: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));
const SURVEY_SHARE: f64 = 0.02;
const PROBE_RETRY: Duration = Duration::from_secs(600);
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
    next_probe: Instant,
    next_restore: Instant,
}

pub fn run(daemon: &Daemon) {
    let server = &*daemon.server;
    // The lowest best-effort priority. The idle class would starve under a steady workload.
    // SAFETY: the call takes only integers, and affects only this thread.
    unsafe { libc::syscall(libc::SYS_ioprio_set, 1, 0, 2 << 13 | 7) };
    let (memory, schedules) = Default::default();
    let mut optimizer = Optimizer {
        daemon,
        server,
        memory,
        schedules,
        next_survey: Instant::now(),
        next_probe: Instant::now(),
        next_restore: Instant::now(),
    };
    optimizer.guarded(Optimizer::calibrate);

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
        let finished = survives(|| work(self));
        self.daemon.journal.building.lock().take();
        finished
    }

    fn calibrate(&mut self) {
        if self.server.devices().is_some() {
            return;
        }
        self.next_probe = Instant::now() + PROBE_RETRY;
        let probed = calibrate::probe(self.server).map(|devices| self.server.set_devices(devices));
        let probed =
            probed.inspect_err(|error| warn!(%error, "no seek model, so nothing will be built"));
        *self.daemon.probe_error.lock() = probed.err().map(|error| error.to_string());
    }

    fn background_round(&mut self) {
        let tables = self.server.workload.tables();
        let (now, adaptation) = (self.server.workload.now(), self.server.workload.adaptation());
        tables.iter().for_each(|table| table.cache_mut().expire(now, adaptation));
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
        self.prepare(mode, patterns)?;
        let mut tables = self.server.workload.tables();
        tables.retain(|table| mode == Mode::Forced || !table.learned().cache.patterns().is_empty());
        let outcome = self.round(&tables, mode, progress);
        ensure!(!self.daemon.orders.is_paused(), PAUSED);
        Ok(outcome)
    }

    fn drop_layouts(&mut self, name: &str) -> Result<Outcome> {
        let table = self.server.workload.tables().into_iter().find(|table| table.name() == name);
        let table =
            table.ok_or_else(|| anyhow!("no table {name} is known; `colfs status` lists them"))?;
        ensure!(!(self.daemon.settings.in_place && self.daemon.orders.is_paused()), PAUSED);
        self.abandon(&table, Standing::Dropped);
        if self.daemon.settings.in_place && !self.daemon.settings.observe {
            let devices =
                self.server.devices().unwrap_or_else(|| Devices::same(SeekModel::hdd()).into());
            let survey = self.survey(&[]);
            let outcome = self.restore_abandoned(&survey, &devices, Mode::Requested);
            ensure!(outcome.failures.is_empty(), "cannot restore {}", outcome.failures.join("; "));
        }
        let left = self.daemon.ledger.course(&table).replaced.0;
        ensure!(left == 0, "{left} files stay reordered in place; unmount and run `colfs restore`");
        Ok(Outcome::default())
    }

    fn prepare(&mut self, mode: Mode, patterns: &[NamedPattern]) -> Result<()> {
        if mode == Mode::Forced && self.daemon.settings.observe {
            bail!("this mount builds nothing; mount it without --observe");
        }
        self.calibrate();
        match (self.server.devices(), mode) {
            (Some(_), _) => {}
            (None, Mode::Forced) => self.server.set_devices(Devices::same(SeekModel::hdd())),
            (None, _) => bail!("{}", self.daemon.probe_error.lock().as_deref().unwrap_or_default()),
        }
        // These may be about tables that nobody has read through this mount yet.
        let names: std::collections::HashSet<&str> = patterns.iter().map(|p| &*p.table).collect();
        let unnumbered = names.iter().filter_map(|name| Some(name.rsplit_once('#')?.0));
        let dirs = names.iter().copied().chain(unnumbered).map(String::from).collect();
        self.discover(if mode == Mode::Forced { None } else { Some(dirs) });
        let imported = self.server.workload.import(patterns);
        imported.map_err(|fault| anyhow!("{fault}; give patterns from a mount of the same SRC"))
    }

    fn round(
        &mut self,
        due: &[Arc<Table>],
        mode: Mode,
        progress: &mut dyn FnMut(Progress),
    ) -> Outcome {
        let started = Instant::now();
        let survey: Survey = self.survey(due);
        let interval =
            (self.daemon.settings.settle / 2).clamp(SURVEY_INTERVAL.0, SURVEY_INTERVAL.1);
        self.next_survey = Instant::now() + interval.max(started.elapsed().div_f64(SURVEY_SHARE));

        if !due.is_empty() && Instant::now() >= self.next_probe {
            self.calibrate();
        }
        let Some(devices) = self.server.devices() else {
            due.iter().for_each(|table| self.postpone(table, Standing::NoModel));
            return Outcome::default();
        };
        for (done, table) in due.iter().enumerate().take_while(|_| !self.daemon.orders.is_halted())
        {
            progress(Progress { task: "planning".into(), done, total: due.len() });
            // Asked to plan them all, each must leave room for the others.
            let rivals = if mode == Mode::Background { &due[done..=done] } else { due };
            self.review(table, &survey, self.share(&survey, rivals), &devices, mode);
        }
        self.tidy(&survey, &devices);
        if self.daemon.settings.observe || self.daemon.orders.is_paused() {
            return Outcome::default();
        }
        if self.daemon.settings.in_place {
            self.restore_abandoned(&survey, &devices, mode);
        }
        self.build_all(&survey, &devices, mode, progress)
    }
}
