//! What a mount is told.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use colfs_plan::{Budget, SeekModel, Strategy};
use colfs_workload::Adaptation;
use fuser::MountOption;

use crate::memory::MemoryLimits;
use crate::source::Filter;

#[derive(Clone, Debug)]
pub struct Settings {
    pub source: PathBuf,
    pub mountpoint: PathBuf,
    pub store: Option<PathBuf>,
    pub budget: Budget,
    pub memory: MemoryLimits,
    /// How long a file must be unchanged before it gets a layout.
    pub settle: Duration,
    /// Learn and predict, but build nothing.
    pub observe: bool,
    /// Replace source files with their layouts, where that is safe.
    pub in_place: bool,
    /// Rebuild layouts that are up to date, to measure what building costs readers.
    pub rebuild_forever: bool,
    /// In place of probing.
    pub seek_model: Option<SeekModel>,
    pub adaptation: Adaptation,
    pub strategy: Strategy,
    pub allow_other: bool,
    pub page_cache: bool,
    pub passthrough: bool,
    pub options: Vec<MountOption>,
    pub filter: Filter,
    /// The most bytes a second that builds move.
    pub build_rate: Option<u64>,
    pub metrics: Option<SocketAddr>,
    pub access_log: Option<PathBuf>,
    pub access_log_bytes: u64,
    pub log: Option<PathBuf>,
    /// There is no terminal to log to.
    pub detached: bool,
}
