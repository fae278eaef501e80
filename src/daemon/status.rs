//! What `colfs status` reports.

use std::collections::HashMap;
use std::net::SocketAddr;

use colfs_plan::{CostModels, SeekModel};
use colfs_system::{Block, BlockCounters};
use serde::{Deserialize, Serialize};

use super::journal::Building;
use super::ledger::table_id;
use super::mount::Daemon;
use crate::device::Live;
use crate::serve::access::AccessLog;
use crate::serve::{Counters, Role, Volume};

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub source: String,
    pub store: String,
    pub pid: u32,
    pub budget: String,
    pub files_optimized: usize,
    /// Those among them that were reordered in place.
    pub files_in_place: usize,
    /// The size of the layouts in the store, and what files have grown by in place.
    pub store_bytes: u64,
    /// `None` until the probe has finished, or if it failed.
    pub seek_model: Option<CostModels>,
    pub probe_error: Option<String>,
    pub tables: Vec<TableStatus>,
    pub left_alone: Vec<LeftAlone>,
    pub counters: Counters,
    pub uptime_seconds: f64,
    pub paused: bool,
    pub building: Option<Building>,
    /// The source's, the store's if that is another, and then those mounted under the source.
    pub devices: Vec<DeviceStatus>,
    /// The address that `--metrics` listens on.
    pub metrics: Option<SocketAddr>,
    pub access_log_dropped: Option<u64>,
    /// Handles that the kernel read by itself. `None` without `--passthrough`.
    pub opens_passed_through: Option<u64>,
    /// What the daemon holds, and `--memory`.
    #[serde(default)]
    pub memory_bytes: Option<u64>,
    #[serde(default)]
    pub memory_limit_bytes: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DeviceStatus {
    /// `source`, `store` or `nested`.
    pub role: String,
    /// Where a nested one is mounted, from the source's root.
    #[serde(default)]
    pub path: Option<String>,
    #[serde(default)]
    pub probe_error: Option<String>,
    pub kernel: Option<BlockCounters>,
    pub model: Option<SeekModel>,
    pub live: Live,
}

impl DeviceStatus {
    fn of(volume: &Volume) -> Self {
        let (role, path) = match &volume.role {
            Role::Source => ("source", None),
            Role::Store => ("store", None),
            Role::Nested(path) => ("nested", Some(path.to_string_lossy().into())),
        };
        let sampler = &volume.drive.sampler;
        Self {
            role: role.into(),
            path,
            probe_error: volume.probe_error(),
            kernel: sampler.block.as_ref().and_then(Block::counters),
            model: volume.model(),
            live: sampler.live(),
        }
    }

    pub fn name(&self) -> &str {
        self.kernel.as_ref().map_or("unnamed", |kernel| &kernel.name)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TableStatus {
    pub table: String,
    pub state: Standing,
    pub detail: String,
    pub columns: usize,
    pub patterns: usize,
    pub visits: f64,
    pub files: Option<usize>,
    pub files_optimized: usize,
    pub files_in_place: usize,
    /// Why `--in-place` leaves most of its files alone.
    pub not_in_place: Option<String>,
    pub store_bytes: u64,
    /// Layouts swapped in since mounting.
    pub builds: u64,
    pub span: Option<u32>,
    pub predicted_gain: Option<f64>,
    pub predicted_bytes: Option<u64>,
    pub measured_gain: Option<f64>,
    pub counters: Counters,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LeftAlone {
    pub path: String,
    pub reason: String,
}

/// What a table has, or is waiting for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    #[default]
    Learning,
    NoModel,
    NoGain,
    NotRepaid,
    Observed,
    Settling,
    Building,
    Optimized,
    Incomplete,
    Rejected,
    Cold,
    Dropped,
}

impl Standing {
    /// As in JSON.
    pub fn name(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().into()
    }

    pub fn detail(self) -> &'static str {
        match self {
            Self::Learning => "waiting for more reads",
            Self::NoModel => "waiting for a seek model",
            Self::NoGain => "too little to gain on this device within the budget",
            Self::NotRepaid => "waiting until reads would repay a build",
            Self::Observed => "planned only, because of --observe",
            Self::Settling => "waiting for files to settle",
            Self::Building => "building layouts",
            Self::Optimized => "optimized",
            Self::Incomplete => "some files are left alone",
            Self::Rejected => "its layout measured slower than the source, and was dropped",
            Self::Cold => "not read for a lifetime; its space was given back",
            Self::Dropped => "its layouts were dropped; `colfs optimize` builds them again",
        }
    }
}

impl Daemon {
    pub fn status(&self) -> Status {
        let server = &self.server;
        let mut stored = HashMap::<u64, (usize, u64)>::new();
        for summary in server.store.summaries().into_iter().flatten() {
            let (files, bytes) = stored.entry(summary.header.table).or_default();
            (*files, *bytes) = (*files + 1, *bytes + summary.header.file_bytes());
        }
        let mut replaced = (0, 0);
        let tables = server.workload.tables().into_iter().map(|table| {
            let course = self.ledger.course(&table).clone();
            let learned = table.learned();
            let (files_optimized, store_bytes) =
                stored.get(&table_id(&table)).copied().unwrap_or_default();
            replaced = (replaced.0 + course.replaced.0, replaced.1 + course.replaced.1);
            TableStatus {
                table: table.name().into(),
                state: course.standing,
                detail: course.standing.detail().into(),
                columns: learned.columns.len(),
                patterns: learned.cache.reported().count(),
                visits: learned.cache.visits(),
                files: course.files,
                files_optimized: files_optimized + course.replaced.0,
                files_in_place: course.replaced.0,
                not_in_place: course.not_in_place.filter(|_| self.settings.in_place),
                store_bytes: store_bytes + course.replaced.1,
                builds: course.builds,
                span: course.plan.map(|plan| plan.blueprint.span),
                predicted_gain: course.outlook.map(|outlook| outlook.gain),
                predicted_bytes: course.outlook.map(|outlook| outlook.bytes),
                measured_gain: course.measured.map(|costs| costs.gain()),
                counters: server.stats.of_table(table.name()),
            }
        });
        // Before the totals are taken, so that those are never less.
        let tables = tables.collect();
        let volumes = &server.volumes;
        let left_alone = server.source.left_alone().into_iter();
        let left_alone = left_alone
            .map(|(path, reason)| LeftAlone { path: path.to_string_lossy().into(), reason });
        Status {
            source: self.settings.source.to_string_lossy().into(),
            store: self.store_path.to_string_lossy().into(),
            pid: std::process::id(),
            budget: self.settings.budget.to_string(),
            files_optimized: replaced.0 + stored.values().map(|(files, _)| files).sum::<usize>(),
            files_in_place: replaced.0,
            store_bytes: replaced.1 + stored.values().map(|(_, bytes)| bytes).sum::<u64>(),
            seek_model: volumes.models(&volumes.source),
            probe_error: volumes.source.probe_error().or_else(|| volumes.store.probe_error()),
            tables,
            left_alone: left_alone.collect(),
            counters: server.stats.total(),
            uptime_seconds: server.workload.now(),
            paused: self.orders.is_paused(),
            building: self.journal.building.lock().clone(),
            devices: volumes.all().iter().map(|volume| DeviceStatus::of(volume)).collect(),
            metrics: self.settings.metrics,
            access_log_dropped: server.access_log.as_ref().map(AccessLog::dropped),
            opens_passed_through: self.settings.passthrough.then(|| server.bypass.granted()),
            memory_bytes: colfs_system::resident_bytes(),
            memory_limit_bytes: self.settings.memory.total,
        }
    }
}
