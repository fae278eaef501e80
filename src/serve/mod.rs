//! Answers one read: picks the copy to serve it from, prefetches, and reports what it saw.
//!
//! The backing page cache is the only record of what was prefetched. A read takes whichever copy
//! the cache holds, and a read that finds none plans a sweep. So a warm read does no planning,
//! handles and processes agree on replicas without sharing state, and eviction needs no handling.

pub(crate) mod access;
mod mapper;
pub(crate) mod planner;
mod read_io;
mod reader;
mod stats;
mod volumes;

use std::io;
use std::path::Path;
use std::sync::Arc;

use colfs_format::ColumnMap;
use colfs_plan::SeekModel;
use colfs_workload::{Binding, Workload};
use parking_lot::Mutex;
pub(crate) use reader::Benefit;
pub use reader::{Reader, Request};
pub(crate) use stats::Counters;
pub(crate) use volumes::{Role, Volume, Volumes};

use self::access::AccessLog;
use self::mapper::Mapper;
use self::stats::ReadStats;
use crate::device::IoGate;
use crate::source::Source;
use crate::store::Store;

/// What the readers of one mount share.
pub struct Server {
    pub source: Source,
    pub store: Store,
    pub workload: Workload,
    pub io_gate: IoGate,
    pub mapper: Mapper,
    pub stats: ReadStats,
    pub access_log: Option<AccessLog>,
    pub volumes: Volumes,
    /// Held to plan and start a sweep of a file, by its inode number.
    prefetch_turns: [Mutex<()>; 251],
}

impl Server {
    /// With a `model`, no device needs probing.
    pub fn new(
        source: Source,
        store: Store,
        workload: Workload,
        model: Option<SeekModel>,
    ) -> io::Result<Self> {
        Ok(Self {
            volumes: Volumes::new(&source, &store, model)?,
            source,
            store,
            workload,
            io_gate: IoGate::default(),
            mapper: Mapper::default(),
            prefetch_turns: [const { Mutex::new(()) }; _],
            stats: ReadStats::default(),
            access_log: None,
        })
    }

    /// The table of a file that is in no staging directory.
    pub(crate) fn bind(&self, path: &Path, map: &ColumnMap) -> Option<Arc<Binding>> {
        let binding = self.workload.bind(path, map);
        if binding.is_none() {
            self.source
                .note_left_alone(path, Some("over the limit on tables, or on --memory".into()));
        }
        binding
    }
}
