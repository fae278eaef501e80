//! Answers one read: picks the copy to serve it from, prefetches, and reports what it saw.
//!
//! The backing page cache is the only record of what was prefetched. A read takes whichever copy
//! the cache holds, and a read that finds none plans a sweep. So a warm read does no planning,
//! handles and processes agree on replicas without sharing state, and eviction needs no handling.

mod assemble;
mod mapper;
mod prefetch;
mod reader;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use dashmap::DashMap;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

pub use prefetch::{Forecast, Side, Sweep, Sweeper};
pub use reader::{Reader, Request};

use self::mapper::Mapper;
use crate::device::{Arm, Devices, Traffic};
use crate::format::ColumnMap;
use crate::source::{FileId, Source};
use crate::store::Store;
use crate::workload::{Binding, Workload};

/// What the readers of one mount share.
pub struct Server {
    pub source: Source,
    pub store: Store,
    pub workload: Workload,
    pub traffic: Traffic,
    pub mapper: Mapper,
    /// Unknown until the device has been probed.
    devices: RwLock<Option<Arc<Devices>>>,
    /// Visits to each file since mounting.
    pub visits: DashMap<FileId, u64>,
    /// Held to plan and start a sweep of a file, by its inode number.
    sweeping: [Mutex<()>; 251],
    arm: Arm,
    counters: Counters<AtomicU64>,
}

/// Totals since mounting.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Counters<T = u64> {
    pub reads: T,
    pub bytes_from_source: T,
    pub bytes_from_layouts: T,
    /// Reads that found no copy in the page cache and planned a prefetch.
    pub sweeps: T,
    pub bytes_prefetched: T,
}

impl Server {
    pub fn new(source: Source, store: Store, workload: Workload) -> Self {
        Self {
            source,
            store,
            workload,
            traffic: Traffic::default(),
            mapper: Mapper::default(),
            devices: RwLock::default(),
            visits: DashMap::new(),
            sweeping: [const { Mutex::new(()) }; _],
            arm: Arm::default(),
            counters: Counters::default(),
        }
    }

    pub fn devices(&self) -> Option<Arc<Devices>> {
        self.devices.read().clone()
    }

    pub fn set_devices(&self, devices: Devices) {
        *self.devices.write() = Some(Arc::new(devices));
    }

    /// The table of a file that is in no staging directory.
    pub fn bind(&self, path: &Path, map: &ColumnMap) -> Option<Arc<Binding>> {
        let binding = self.workload.bind(path, map);
        if binding.is_none() {
            self.source.note_left_alone(path, Some("over the limit on tables".into()));
        }
        binding
    }

    pub fn counters(&self) -> Counters {
        let counters = &self.counters;
        Counters {
            reads: counters.reads.load(Relaxed),
            bytes_from_source: counters.bytes_from_source.load(Relaxed),
            bytes_from_layouts: counters.bytes_from_layouts.load(Relaxed),
            sweeps: counters.sweeps.load(Relaxed),
            bytes_prefetched: counters.bytes_prefetched.load(Relaxed),
        }
    }
}
