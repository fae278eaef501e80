//! What `colfs status` reports.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::ledger::table_id;
use super::mount::Daemon;
use crate::device::Devices;
use crate::serve::Counters;

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub source: String,
    pub store: String,
    pub pid: u32,
    pub budget: String,
    pub files_optimized: usize,
    /// The size of all layouts.
    pub store_bytes: u64,
    /// `None` until the probe has finished, or if it failed.
    pub seek_model: Option<Devices>,
    pub probe_error: Option<String>,
    pub tables: Vec<TableStatus>,
    pub left_alone: Vec<LeftAlone>,
    pub counters: Counters,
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
    pub store_bytes: u64,
    /// Layouts swapped in since mounting.
    pub builds: u64,
    pub span: Option<u32>,
    pub predicted_gain: Option<f64>,
    pub predicted_bytes: Option<u64>,
    pub measured_gain: Option<f64>,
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
}

impl Standing {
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
        }
    }
}

impl Daemon {
    pub fn status(&self) -> Status {
        let server = &self.server;
        let mut stored = HashMap::<u64, (usize, u64)>::new();
        for summary in server.store.summaries() {
            let (files, bytes) = stored.entry(summary.header.table).or_default();
            (*files, *bytes) = (*files + 1, *bytes + summary.header.file_bytes());
        }
        let tables = server.workload.tables().into_iter().map(|table| {
            let course = self.ledger.course(&table).clone();
            let learned = table.learned();
            let (files_optimized, store_bytes) =
                stored.get(&table_id(&table)).copied().unwrap_or_default();
            TableStatus {
                table: table.name().into(),
                state: course.standing,
                detail: course.standing.detail().into(),
                columns: learned.columns.len(),
                patterns: learned.cache.reported().count(),
                visits: learned.cache.visits(),
                files: course.files,
                files_optimized,
                store_bytes,
                builds: course.builds,
                span: course.plan.map(|plan| plan.blueprint.span),
                predicted_gain: course.outlook.map(|outlook| outlook.gain),
                predicted_bytes: course.outlook.map(|outlook| outlook.bytes),
                measured_gain: course.measured.map(|costs| costs.gain()),
            }
        });
        let left_alone = server.source.left_alone().into_iter();
        let left_alone = left_alone
            .map(|(path, reason)| LeftAlone { path: path.to_string_lossy().into(), reason });
        Status {
            source: self.settings.source.to_string_lossy().into(),
            store: self.store_path.to_string_lossy().into(),
            pid: std::process::id(),
            budget: self.settings.budget.to_string(),
            files_optimized: stored.values().map(|(files, _)| files).sum(),
            store_bytes: stored.values().map(|(_, bytes)| bytes).sum(),
            seek_model: server.devices().as_deref().cloned(),
            probe_error: self.probe_error.lock().clone(),
            tables: tables.collect(),
            left_alone: left_alone.collect(),
            counters: server.counters(),
        }
    }
}
