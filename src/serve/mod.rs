//! Answers one read: picks the copy to serve it from, prefetches, and reports what it saw.
//!
//! The backing page cache is the only record of what was prefetched. A read takes whichever copy
//! the cache holds, and a read that finds none plans a sweep. So a warm read does no planning,
//! handles and processes agree on replicas without sharing state, and eviction needs no handling.

pub mod access;
mod assemble;
mod mapper;
mod prefetch;
mod readahead;
mod reader;
mod usage;

use std::path::Path;
use std::sync::Arc;

use dashmap::DashMap;
use parking_lot::{Mutex, RwLock};

pub use prefetch::{Forecast, Side, Sweep, Sweeper};
pub use reader::{Reader, Request};
pub use usage::Counters;

use self::access::AccessLog;
use self::mapper::Mapper;
use self::reader::Bypass;
use self::usage::Usage;
use crate::device::{Devices, Drive, Traffic};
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
    pub usage: Usage,
    pub bypass: Bypass,
    pub access_log: Option<AccessLog>,
    pub source_drive: Drive,
    /// `None` if the store is on the source's.
    pub store_drive: Option<Drive>,
    /// Unknown until the device has been probed.
    devices: RwLock<Option<Arc<Devices>>>,
    /// Visits to each file since mounting.
    pub visits: DashMap<FileId, u64>,
    /// Held to plan and start a sweep of a file, by its inode number.
    sweeping: [Mutex<()>; 251],
}

impl Server {
    pub fn new(source: Source, store: Store, workload: Workload) -> Self {
        let device_of = |dir| rustix::fs::fstat(dir).map(|stat| stat.st_dev).ok();
        let is_apart = device_of(source.root()) != device_of(store.dir());
        Self {
            source_drive: Drive::under(source.root()),
            store_drive: is_apart.then(|| Drive::under(store.dir())),
            source,
            store,
            workload,
            traffic: Traffic::default(),
            mapper: Mapper::default(),
            devices: RwLock::default(),
            visits: DashMap::new(),
            sweeping: [const { Mutex::new(()) }; _],
            usage: Usage::default(),
            bypass: Bypass::default(),
            access_log: None,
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
}
