//! The state that the optimizer's parts share with each other and with the daemon's other threads.

use std::collections::{BTreeSet, HashSet};
use std::fmt::Display;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use colfs_plan::{Budget, CostModels, Placement, Strategy};
use colfs_system::is_gone;
use colfs_workload::Table;
use parking_lot::Mutex;
use tracing::warn;

use super::commands::CommandQueue;
use super::history;
use super::models::Calibrator;
use super::policy::Wait;
use super::recent::RecentBuilds;
use super::schedule::Schedules;
use super::state::{Event, Phase};
use super::tables::TableStates;
use crate::fs::Filesystem;
use crate::serve::Server;
use crate::source::SourceFile;

/// Files are listed twice per `--settle` time, but within these bounds.
const MIN_LISTING_INTERVAL: Duration = Duration::from_secs(1);
const MAX_LISTING_INTERVAL: Duration = Duration::from_secs(10);
/// The largest fraction of time spent listing, so that a large warehouse is listed less often.
const LISTING_SHARE: f64 = 0.02;

/// The options of `colfs mount` that steer the optimizer.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub budget: Budget,
    /// How long a file must be unchanged before it gets a layout.
    pub settle: Duration,
    /// Learn and predict, but build nothing.
    pub observe: bool,
    /// Where layouts go. A file that is not safe to replace gets one in the store all the same.
    pub placement: Placement,
    /// Rebuild layouts that are up to date, to measure what building costs readers.
    pub rebuild_forever: bool,
    /// Seek models are measured and kept current, rather than given with `--seek-model`.
    pub probes: bool,
    pub strategy: Strategy,
    /// The most bytes a second that builds move.
    pub build_rate: Option<u64>,
}

/// The mount as the optimizer sees it.
pub(crate) struct Context {
    pub settings: Settings,
    pub server: Arc<Server>,
    pub fs: Arc<Filesystem>,
    pub tables: TableStates,
    pub commands: CommandQueue,
    pub recent: RecentBuilds,
    pub(super) schedules: Schedules,
    pub(super) calibrator: Calibrator,
    /// Set by a review, so that the builder looks at the plans again.
    pub(super) has_new_plans: AtomicBool,
    /// Set by a reload, so that the builder tries everything again.
    pub(super) has_new_config: AtomicBool,
    /// What has gone wrong in the round or the command under way.
    failures: Mutex<BTreeSet<String>>,
}

impl Context {
    /// Creates the context, loading the table states that the last mount saved.
    pub(crate) fn load(
        settings: Settings,
        server: Arc<Server>,
        fs: Arc<Filesystem>,
    ) -> io::Result<Self> {
        let (failures, schedules, calibrator, has_new_plans, has_new_config) = Default::default();
        let (commands, recent) = (CommandQueue::default(), history::load(&server)?);
        if history::is_kept_paused(&server)? {
            commands.start_paused();
        }
        let tables = TableStates::load(server.clone())?;
        let this = Self {
            settings,
            server,
            fs,
            tables,
            commands,
            recent,
            schedules,
            calibrator,
            has_new_plans,
            has_new_config,
            failures,
        };
        this.reconsider();
        Ok(this)
    }

    /// Saves the device time and the swaps, if they have changed.
    pub(crate) fn save_history(&self) {
        history::save(&self.server, &self.recent);
    }

    /// Has every table looked at again, since the settings may have changed.
    pub(crate) fn reconsider(&self) {
        let excluded =
            self.tables.matching(|state| state.phase() == Phase::Waiting(Wait::Excluded));
        excluded.iter().for_each(|table| self.tables.notify(table, Event::Waits(Wait::Learning)));
        self.schedules.retain(&HashSet::new());
        self.has_new_config.store(true, Relaxed);
    }

    /// The space that a table's layouts may take, and whether that is apart from the mount's budget.
    pub(super) fn budget_of(&self, table: &Table) -> (Budget, bool) {
        let own = self.server.config().of(table).budget;
        (own.unwrap_or(self.settings.budget), own.is_some())
    }

    /// Returns a test for whether a table is on a network filesystem, and so is served by the column
    /// cache. Nothing may look at its files unasked, since each call may be slow and billed.
    pub(super) fn remote_tables(&self) -> impl Fn(&Table) -> bool + use<> {
        let is_remote = self.server.volumes.remote_paths();
        move |table| is_remote(table.dir().as_ref())
    }

    /// Whether a table's layouts are built and kept however little it is read.
    pub(super) fn is_pinned(&self, table: &Table) -> bool {
        self.server.config().of(table).is_pinned
    }

    /// Records a failure on a file or a table, to be returned by the command under way.
    pub(super) fn add_failure(&self, subject: impl Display, error: impl Display) {
        self.failures.lock().insert(format!("{subject}: {error}"));
    }

    /// The failures since they were last taken.
    pub(super) fn take_failures(&self) -> Vec<String> {
        std::mem::take(&mut *self.failures.lock()).into_iter().collect()
    }

    /// Records a failure on `path` in `status`, the log and the result of the command under way.
    pub(crate) fn report(&self, path: &Path, error: impl Display) {
        if self.server.source.note_left_alone(path, Some(error.to_string())) {
            warn!(?path, %error, "cannot optimise");
        }
        self.add_failure(path.display(), error);
    }

    /// Reports a file that could not be read. A permission error does not count as a failure, so it
    /// appears only in `status`.
    pub(super) fn report_unreadable(&self, path: &Path, error: &io::Error) {
        if !is_transient(error) {
            self.server.source.note_left_alone(path, Some(error.to_string()));
        } else if !is_gone(error) {
            self.report(path, error);
        }
    }

    /// When to list again, after a listing that began at `started`.
    pub(super) fn next_listing(&self, started: Instant) -> Instant {
        next_check(
            started,
            (self.settings.settle / 2).clamp(MIN_LISTING_INTERVAL, MAX_LISTING_INTERVAL),
        )
    }

    /// The cost models for the device that one file is on, if that has been probed and is no network.
    pub(super) fn models_of_file(&self, file: &SourceFile) -> Option<CostModels> {
        let volume = self.server.volume_of(file.id, &file.path);
        self.server.volumes.models(&volume).filter(|_| volume.remote().is_none())
    }
}

/// When to look at the source again, at least `interval` after a look that began at `started`.
pub(super) fn next_check(started: Instant, interval: Duration) -> Instant {
    Instant::now() + interval.max(started.elapsed().div_f64(LISTING_SHARE))
}

/// Whether an error may be temporary. A permission error is taken to be permanent.
pub(super) fn is_transient(error: &io::Error) -> bool {
    error.kind() != io::ErrorKind::PermissionDenied
}
