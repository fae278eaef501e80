//! Answers one read: picks the copy to serve it from, prefetches, and reports what it saw.
//!
//! The page cache of the underlying files is the only record of what was prefetched. A read takes
//! whichever copy is cached, and a read that finds none (a *miss*) plans a prefetch. So a warm read
//! does no planning, handles and processes agree on which copy of a duplicated column to use
//! without sharing state, and eviction needs no handling.
//!
//! To *map* a file is to parse its footer to learn where its column chunks are. A *sidecar* is
//! Hadoop's checksum file, `.NAME.crc`. A *replacement* is a file that was reordered in place, so
//! that its layout is its only copy. A *volume* is a filesystem that the mount reads from. One
//! on a network is read in another way, by `remote`.

pub(crate) mod access;
mod callers;
mod file_scan;
mod histogram;
mod lookups;
mod mapper;
mod meter;
mod payoff;
pub(crate) mod planner;
mod read_io;
mod reader;
mod remote;
mod samples;
mod savings;
mod space;
mod stats;
mod unread;
mod volumes;
mod warmth;

use std::io;
use std::sync::Arc;

pub use callers::Caller;
pub(crate) use callers::CallerUsage;
use colfs_format::ColumnMap;
use colfs_plan::SeekModel;
use colfs_workload::{Binding, Workload};
pub(crate) use histogram::Latencies;
use parking_lot::{Mutex, RwLock};
pub(crate) use payoff::PayoffStatus;
pub(crate) use reader::{Benefit, Sight};
pub use reader::{Reader, Request};
pub(crate) use remote::{Remote, RemoteHandle, Traffic};
pub(crate) use savings::{Balance, Balances, DAY, DeviceTime, Histories, History};
pub(crate) use stats::{Counters, ReadLatencies};
pub(crate) use volumes::{Role, Volume, Volumes};
pub(crate) use warmth::Warmth;

use self::access::AccessLog;
use self::mapper::Mapper;
use self::reader::{JointVisits, Requests};
use self::samples::Samples;
use self::stats::ReadStats;
use crate::config::Config;
use crate::device::IoGate;
use crate::source::{Filter, Place, Source, SourceFile};
use crate::store::Store;

/// What the readers of one mount share.
pub struct Server {
    pub source: Source,
    pub store: Store,
    /// What has been learned about how each table is read.
    pub workload: Workload,
    /// Coordinates reads that need the device with colfs's own background I/O.
    pub io_gate: IoGate,
    pub mapper: Mapper,
    pub stats: ReadStats,
    pub access_log: Option<AccessLog>,
    pub volumes: Volumes,
    config: RwLock<Arc<Config>>,
    /// Held while layouts are deleted for want of space.
    giving_back: Mutex<()>,
    samples: Samples,
    joint_visits: JointVisits,
    requests: Requests,
    /// Locks held while planning and starting a file's prefetch, picked by its inode number.
    prefetch_turns: [Mutex<()>; 251],
}

impl Server {
    /// Creates the shared state of a mount. A given `model` applies to every device, so that none
    /// needs probing.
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
            config: RwLock::default(),
            giving_back: Mutex::default(),
            samples: Samples::default(),
            joint_visits: JointVisits::default(),
            requests: Requests::default(),
            stats: ReadStats::default(),
            access_log: None,
        })
    }

    /// The settings that can change while mounted.
    pub(crate) fn config(&self) -> Arc<Config> {
        self.config.read().clone()
    }

    /// Puts new settings into effect, beside the `filter` that the flags give.
    pub(crate) fn configure(&self, config: Config, filter: &Filter) {
        self.source.set_filter(filter.with(config.exclusions()));
        self.store.set_min_free(config.min_free);
        *self.config.write() = config.into();
    }

    /// Links a file to its table. If a limit prevents that, it records the file as left alone and
    /// returns `None`.
    pub(crate) fn bind(
        &self,
        file: &SourceFile,
        place: &Place,
        map: &ColumnMap,
    ) -> Option<Arc<Binding>> {
        let binding = self.workload.bind(&place.table, map);
        match &binding {
            Some(binding) => binding.table().note_file(file.version.fingerprint()),
            None => {
                let reason = "over the limit on tables, or on --memory";
                self.source.note_left_alone(&file.path, Some(reason.into()));
            }
        }
        binding
    }
}
