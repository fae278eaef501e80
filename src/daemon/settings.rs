//! The settings of a mount.

use std::net::SocketAddr;
use std::path::PathBuf;

use colfs_plan::SeekModel;
use colfs_workload::Adaptation;
use fuser::MountOption;

use crate::fs::Modes;
use crate::memory::MemoryLimits;
use crate::optimizer;
use crate::source::Filter;

/// Everything that `colfs mount` was given, parsed and ready for the daemon.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub source: PathBuf,
    pub mountpoint: PathBuf,
    pub store: Option<PathBuf>,
    pub memory: MemoryLimits,
    pub optimizer: optimizer::Settings,
    pub modes: Modes,
    /// The model from `--seek-model`, which is used instead of probing.
    pub seek_model: Option<SeekModel>,
    pub adaptation: Adaptation,
    pub options: Vec<MountOption>,
    pub filter: Filter,
    pub metrics: Option<SocketAddr>,
    pub access_log: Option<PathBuf>,
    pub access_log_bytes: u64,
    pub log: Option<PathBuf>,
    /// The daemon runs in the background, with no terminal to log to.
    pub detached: bool,
}
