//! Says why a table is in its state, what would change that, and when.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use colfs_workload::Table;
use serde::{Deserialize, Serialize};

use super::context::Context;
use super::policy::{MIN_GAIN, MIN_SAVED_MS, Wait};
use super::schedule::FIRST_VISITS;
use super::state::Phase;
use super::tables::TableRecord;
use crate::serve::Balances;
use crate::store::TableId;

/// What `colfs explain` reports.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Explanation {
    pub table: String,
    pub state: Phase,
    pub detail: String,
    /// The facts that led to the state.
    pub why: String,
    /// What would change it.
    pub next: String,
    /// The place of its next build among all that are queued, from 1.
    pub queue_place: Option<usize>,
    pub queue_length: usize,
    /// About how long until its state changes, where that can be told.
    pub eta_seconds: Option<f64>,
    pub device_time: Balances,
    pub pinned: bool,
    pub priority: i32,
    pub budget: String,
    /// The columns that no remembered pattern has, with their bytes, the largest first.
    pub unread_columns: Option<Vec<(String, u64)>>,
}

/// Why a table is in a phase, what would change that, and how soon.
type Reasons = (String, String, Option<Duration>);

impl Context {
    /// A table's phase and its meaning, allowing for what holds the optimizer back.
    pub(crate) fn describe(&self, table: &Table, record: &TableRecord) -> (Phase, String) {
        let phase = match record.state().phase() {
            _ if self.server.source.filter().excludes(table.dir().as_ref()) => {
                Phase::Waiting(Wait::Excluded)
            }
            _ if self.remote_tables()(table) && self.settings.observe => {
                return (
                    Phase::Cached,
                    "on a network; nothing new is cached, because of --observe".into(),
                );
            }
            _ if self.remote_tables()(table) => Phase::Cached,
            phase => phase,
        };
        let has_enough = || table.learned().cache.visits() >= FIRST_VISITS;
        let detail = match (phase, self.hold(phase)) {
            (_, Some((why, ..))) if phase != Phase::Waiting(Wait::Learning) || has_enough() => why,
            (Phase::Waiting(Wait::Learning), _) if has_enough() => {
                match table.learned().cache.patterns().is_empty() {
                    true => "its patterns are gone; waiting for new reads".into(),
                    false => "about to be planned".into(),
                }
            }
            _ => phase.detail().into(),
        };
        (phase, detail)
    }

    /// What keeps a table from leaving `phase`, if it is not the table itself.
    fn hold(&self, phase: Phase) -> Option<Reasons> {
        let is_to_be_built = matches!(phase, Phase::Building | Phase::Settling);
        let is_to_be_planned = matches!(phase, Phase::Waiting(Wait::Learning | Wait::NotRepaid));
        if self.commands.is_paused() && (is_to_be_built || is_to_be_planned) {
            return Some(("held up by `colfs pause`".into(), "Run `colfs resume`.".into(), None));
        }
        let left = self.server.config().quiet_time_left().filter(|_| is_to_be_built)?;
        let next = "Wait for them to end, or run `colfs optimize`.";
        Some(("held up by the quiet hours".into(), next.into(), Some(left)))
    }

    /// Explains the table with this name, or the one that this path is in.
    pub(crate) fn explain(&self, name: &str) -> Result<Explanation> {
        let table = &*self.find_table(name)?;
        let record = self.tables.record(table).clone();
        let (state, detail) = self.describe(table, &record);
        let (queue_place, queue_length, queued) = self.recent.queue_for(TableId::of(table.name()));
        let (why, mut next, mut eta) = self.reasons(table, &record, state);
        if queue_place.is_some() {
            eta = Some(self.time_to_build(queued));
        } else if let Some((_, remedy, left)) = self.hold(state) {
            (next, eta) = (remedy, left);
        }
        let config = self.server.config().of(table);
        Ok(Explanation {
            table: table.name().into(),
            state,
            detail,
            why,
            next,
            queue_place,
            queue_length,
            eta_seconds: eta.map(|eta| eta.as_secs_f64()),
            device_time: self.server.stats.savings.balances(Some(table.name())),
            pinned: config.is_pinned,
            priority: config.priority,
            budget: config.budget.unwrap_or(self.settings.budget).to_string(),
            unread_columns: record.unread_columns(table),
        })
    }

    fn reasons(&self, table: &Table, record: &TableRecord, phase: Phase) -> Reasons {
        let visits = table.learned().cache.visits();
        let gain = record.estimate.map_or(1.0, |estimate| estimate.gain);
        // Reads are taken to go on at the rate that brought the table this far.
        let time_to_finish = |done: f64| {
            let seconds = self.server.stats.uptime() * (1.0 - done).max(0.0) / done;
            Duration::try_from_secs_f64(seconds).ok()
        };
        let plain = |why: &str, next: &str| (why.into(), next.into(), None);
        match phase {
            Phase::Waiting(Wait::Learning) if visits >= FIRST_VISITS => (
                format!("It has had {visits:.0} visits to row groups, and has no plan yet."),
                "Its next review, or `colfs optimize`.".into(),
                Some(self.schedules.wait(table)),
            ),
            Phase::Waiting(Wait::Learning) => (
                format!(
                    "It has had {visits:.0} visits to row groups, and a first plan needs \
                     {FIRST_VISITS}. Copies and reads of footers do not count."
                ),
                "More queries, or `colfs optimize`.".into(),
                time_to_finish(visits / FIRST_VISITS)
                    .map(|wait| wait.max(self.schedules.wait(table))),
            ),
            Phase::Waiting(Wait::NoFiles) => plain(
                "The files that were read are gone, cannot be read, or are no longer in the table.",
                "Queries on its current files. `colfs status` lists those that cannot be read.",
            ),
            Phase::Waiting(Wait::Excluded) => plain(
                "--include, --exclude or the --config file leaves out all its files.",
                "Change the file and run `colfs reload`, or mount with other flags.",
            ),
            Phase::Waiting(Wait::NoModel) => plain(
                "Its device has not been probed, so no gain can be predicted.",
                "If `colfs status` says that the probe failed, mount with --seek-model.",
            ),
            Phase::Waiting(Wait::NoGain) => plain(
                &format!(
                    "Its best plan predicts {gain:.2}x. A build needs {MIN_GAIN}x, and \
                     {MIN_SAVED_MS} ms saved on each visit."
                ),
                "A larger budget, or queries that read fewer columns.",
            ),
            Phase::Waiting(Wait::NotRepaid) => (
                format!(
                    "Its plan predicts {gain:.2}x, but the reads that needed the device would have \
                     repaid only {:.0}% of a build.",
                    100.0 * record.payback
                ),
                "More reads that miss the cache, `pin = true`, or `colfs optimize`.".into(),
                time_to_finish(record.payback),
            ),
            Phase::Waiting(Wait::Observed) => plain(
                &format!("Its plan predicts {gain:.2}x, and this mount builds nothing."),
                "Mount without --observe, if the verdict in `colfs status` is for it.",
            ),
            Phase::Waiting(Wait::Rejected) => plain(
                "Its patterns were replayed twice, and took longer on the layout each time.",
                "Other queries or another seek model, or `colfs optimize --force`.",
            ),
            Phase::Waiting(Wait::Cold) => plain(
                "No query has read it for --lifetime.",
                "New queries. `pin = true` keeps layouts however seldom they are read.",
            ),
            Phase::Waiting(Wait::Dropped) => {
                plain("`colfs drop` was run on it.", "Run `colfs optimize` with its name.")
            }
            Phase::Settling => (
                "Some files changed within --settle, or are small and wait for others.".into(),
                "Wait, or run `colfs optimize`.".into(),
                record.settles_at.and_then(|time| time.duration_since(SystemTime::now()).ok()),
            ),
            Phase::Building => plain(
                &format!("Its plan predicts {gain:.2}x, and some files do not have it yet."),
                "Wait. A higher `priority` or `colfs optimize` gets it done sooner.",
            ),
            Phase::Incomplete => plain(
                "Some builds failed, or free space is short. `colfs status` has each file's reason.",
                "Remove the cause. A build is tried again within a minute.",
            ),
            Phase::Cached => plain(
                "It is on a network filesystem, where no layout would help. The store keeps what is read.",
                "Nothing. `colfs optimize` fetches its hot columns for the files that lack them.",
            ),
            Phase::Optimized => plain(
                &format!("Its plan predicts {gain:.2}x, and has every layout that it calls for."),
                "It is planned again when its queries change, and new files get layouts.",
            ),
        }
    }
}
