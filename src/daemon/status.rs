//! What `colfs status` reports.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;

use colfs_plan::{CostModels, Placement, SeekModel};
use colfs_system::{BlockCounters, BlockDevice};
use serde::{Deserialize, Serialize};

use super::Daemon;
use crate::device::{LinkStatus, LiveLatencies};
use crate::optimizer::{Building, Phase, Verdict};
use crate::serve::access::AccessLog;
use crate::serve::{Balances, CallerUsage, Counters, PayoffStatus, ReadLatencies, Role, Volume};
use crate::store::{CacheUsage, GroupId, TableId};

/// A snapshot of a mount, as `colfs status --json` prints it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Status {
    #[serde(default)]
    pub device_time: Balances,
    /// What `--observe` concludes.
    #[serde(default)]
    pub verdict: Option<Verdict>,
    pub source: String,
    pub store: String,
    pub pid: u32,
    #[serde(default)]
    pub supervisor_pid: Option<u32>,
    /// The release that the daemon runs.
    #[serde(default)]
    pub version: String,
    #[serde(default)]
    pub config: Option<String>,
    pub budget: String,
    pub files_optimized: usize,
    /// Those among them that were reordered in place.
    pub files_in_place: usize,
    /// The size of the layouts and the column cache, and what files have grown by in place.
    pub store_bytes: u64,
    #[serde(default)]
    pub cache: CacheUsage,
    /// Whether the source seems to be a network filesystem with the store on it, and so no column cache.
    #[serde(default)]
    pub store_seems_remote: bool,
    /// `None` until the probe has finished, or if it failed.
    pub seek_model: Option<CostModels>,
    pub probe_error: Option<String>,
    pub tables: Vec<TableStatus>,
    pub left_alone: Vec<LeftAlone>,
    pub counters: Counters,
    /// The most device time first.
    #[serde(default)]
    pub callers: Vec<CallerStatus>,
    #[serde(default)]
    pub read_latencies: ReadLatencies,
    /// What `--namenode` has found.
    #[serde(default)]
    pub namenode: Option<NameNodeStatus>,
    pub uptime_seconds: f64,
    pub paused: bool,
    pub building: Option<Building>,
    /// The source's, the store's if that is another, and then those mounted under the source.
    pub devices: Vec<DeviceStatus>,
    /// The address that `--metrics` listens on.
    pub metrics: Option<SocketAddr>,
    /// Records of the access log lost to a full queue or a failed write. `None` without a log.
    pub access_log_dropped: Option<u64>,
    /// Handles that the kernel read by itself. `None` without `--passthrough`.
    pub opens_passed_through: Option<u64>,
    /// Handles that were left to the kernel's cache.
    #[serde(default)]
    pub opens_cached: u64,
    /// Whether some reads went unseen, so that `reads` and `cache_hits` are estimates.
    #[serde(default)]
    pub estimated: bool,
    /// The daemon's resident memory.
    #[serde(default)]
    pub memory_bytes: Option<u64>,
    /// The limit set by `--memory`.
    #[serde(default)]
    pub memory_limit_bytes: u64,
}

/// How much the NameNode has explained.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct NameNodeStatus {
    /// The blocks under the warehouse directories, on any disk.
    pub blocks: usize,
    /// What went wrong in the last listing.
    pub error: Option<String>,
}

/// The device work of one user's program.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct CallerStatus {
    /// The user's name, or its number if it has none.
    pub user: String,
    #[serde(flatten)]
    pub caller: CallerUsage,
}

/// One device under a mount: its seek model, its measured latencies and the kernel's counters.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct DeviceStatus {
    /// `source`, `store` or `nested`.
    pub role: String,
    /// Where a nested one is mounted, from the source's root.
    #[serde(default)]
    pub path: Option<String>,
    #[serde(default)]
    pub probe_error: Option<String>,
    pub kernel: Option<BlockCounters>,
    pub model: Option<SeekModel>,
    pub live: LiveLatencies,
    /// Present for a network filesystem with a column cache.
    #[serde(default)]
    pub network: Option<LinkStatus>,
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
            kernel: sampler.block.as_ref().and_then(BlockDevice::counters),
            model: volume.model(),
            live: sampler.live(),
            network: volume.remote().map(|remote| remote.link.status()),
        }
    }

    /// The kernel's name for the device, or `unnamed` if it has none.
    pub(crate) fn name(&self) -> &str {
        self.kernel.as_ref().map_or("unnamed", |kernel| &kernel.name)
    }
}

/// One table's phase, layouts, gains and read counters.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct TableStatus {
    pub table: String,
    pub state: Phase,
    /// What `state` means, in words.
    pub detail: String,
    #[serde(default)]
    pub device_time: Balances,
    pub columns: usize,
    /// How many of them no pattern has, and about what they take. `None` until it has been planned.
    #[serde(default)]
    pub unread_columns: Option<usize>,
    #[serde(default)]
    pub unread_bytes: Option<u64>,
    pub patterns: usize,
    /// The weight of all its visits so far. Unlike heat, it does not decay.
    pub visits: f64,
    /// Files in its directories when the optimizer last listed them, if it has.
    pub files: Option<usize>,
    pub files_optimized: usize,
    pub files_in_place: usize,
    /// Those that share a layout with others, and how many such groups there are.
    #[serde(default)]
    pub files_in_groups: usize,
    #[serde(default)]
    pub groups: usize,
    /// Why `--in-place` leaves most of its files alone.
    pub not_in_place: Option<String>,
    pub store_bytes: u64,
    /// What the column cache has of its directory, if it is the first table there.
    #[serde(default)]
    pub cache: CacheUsage,
    /// How often a file has got a layout since mounting, and the space that all those took.
    pub builds: u64,
    #[serde(default)]
    pub bytes_built: u64,
    /// How many row groups keep a column's chunks together in its plan.
    pub span: Option<u32>,
    /// How many times faster a visit would be, by the latest prediction, acted on or not.
    pub predicted_gain: Option<f64>,
    /// The space that its layouts would take, by the same prediction.
    pub predicted_bytes: Option<u64>,
    /// How many times faster a layout was than its source, when patterns were replayed on both.
    pub measured_gain: Option<f64>,
    /// Whether its visits, `reads` and `cache_hits` were weighed up from a sample of its opens.
    #[serde(default)]
    pub estimated: bool,
    pub counters: Counters,
    /// What prefetching has cost and saved, for each kind of reader.
    #[serde(default)]
    pub prefetch: Vec<PayoffStatus>,
}

/// A file that colfs serves unchanged, and why.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct LeftAlone {
    pub path: String,
    pub reason: String,
}

/// What the store has of one table.
#[derive(Default)]
struct Stored {
    files: usize,
    bytes: u64,
    files_in_groups: usize,
    groups: HashSet<GroupId>,
}

impl Daemon {
    /// Takes a snapshot of the mount.
    pub(super) fn status(&self) -> Status {
        let server = &self.server;
        let mut stored = HashMap::<TableId, Stored>::new();
        for summary in server.store.summaries().into_iter().flatten() {
            let own = stored.entry(summary.header.table).or_default();
            (own.files, own.bytes) = (own.files + 1, own.bytes + summary.bytes());
            own.files_in_groups += usize::from(summary.group.is_some());
            own.groups.extend(summary.group);
        }
        let cached = server.store.cache.usage();
        let cache = CacheUsage {
            files: cached.values().map(|usage| usage.files).sum(),
            bytes: cached.values().map(|usage| usage.bytes).sum(),
        };
        let (mut extra_bytes, nothing) = (0, Stored::default());
        let tables = server.workload.tables().into_iter().map(|table| {
            let record = self.optimizer.tables.record(&table).clone();
            let (phase, detail) = self.optimizer.describe(&table, &record);
            let unread = record.unread_columns(&table);
            let learned = table.learned();
            let own = stored.get(&TableId::of(table.name())).unwrap_or(&nothing);
            extra_bytes += record.in_place.extra_bytes;
            let state = record.state();
            let cache = cached.get(&TableId::of(table.name())).copied().unwrap_or_default();
            TableStatus {
                table: table.name().into(),
                state: phase,
                detail,
                device_time: server.stats.savings.balances(Some(table.name())),
                unread_columns: unread.as_ref().map(Vec::len),
                unread_bytes: unread.map(|unread| unread.iter().map(|(_, bytes)| bytes).sum()),
                columns: learned.columns.len(),
                patterns: learned.cache.reported().count(),
                visits: learned.cache.visits(),
                files: record.files,
                files_optimized: own.files + record.in_place.files,
                files_in_place: record.in_place.files,
                not_in_place: record
                    .not_in_place
                    .clone()
                    .filter(|_| self.settings.optimizer.placement == Placement::InPlace),
                store_bytes: own.bytes + record.in_place.extra_bytes + cache.bytes,
                cache,
                builds: record.builds,
                bytes_built: record.bytes_built,
                files_in_groups: own.files_in_groups,
                groups: own.groups.len(),
                span: state.plan().map(|plan| plan.blueprint.span),
                predicted_gain: record.estimate.map(|estimate| estimate.gain),
                predicted_bytes: record.estimate.map(|estimate| estimate.bytes),
                measured_gain: state.replayed().map(|costs| costs.gain()),
                estimated: learned.is_estimated,
                counters: server.stats.of_table(table.name()),
                prefetch: server.stats.payoff_of(table.name()),
            }
        });
        // Read the tables' counters before the totals, so that the totals are never the smaller.
        let tables: Vec<_> = tables.collect();
        let files_in_place = tables.iter().map(|table| table.files_in_place).sum();
        let volumes = &server.volumes;
        let left_alone = server.source.left_alone(volumes.remote_paths()).into_iter();
        let left_alone = left_alone
            .map(|(path, reason)| LeftAlone { path: path.to_string_lossy().into(), reason });
        let (opens_cached, opens_passed_through) =
            (self.fs.opens_cached(), self.fs.opens_passed_through());
        let mut users = HashMap::new();
        let callers = server.stats.callers.all().into_iter().map(|caller| {
            let user = users
                .entry(caller.uid)
                .or_insert_with(|| super::process::user_name(caller.uid))
                .clone();
            CallerStatus { user, caller }
        });
        Status {
            device_time: server.stats.savings.balances(None),
            verdict: self.optimizer.verdict(),
            supervisor_pid: self.resources.manifest.get().supervisor,
            version: env!("CARGO_PKG_VERSION").into(),
            config: self.settings.config.as_ref().map(|path| path.to_string_lossy().into()),
            callers: callers.collect(),
            namenode: server.source.namespace().map(|namespace| {
                let (blocks, error) = namespace.state();
                NameNodeStatus { blocks, error }
            }),
            read_latencies: server.stats.latencies(),
            source: self.settings.source.to_string_lossy().into(),
            store: self.settings.store_path().to_string_lossy().into(),
            pid: std::process::id(),
            budget: self.settings.optimizer.budget.to_string(),
            files_optimized: files_in_place + stored.values().map(|own| own.files).sum::<usize>(),
            files_in_place,
            cache,
            store_bytes: extra_bytes
                + cache.bytes
                + stored.values().map(|own| own.bytes).sum::<u64>(),
            store_seems_remote: volumes.store_seems_remote()
                && server.store.cache.settings().is_some(),
            seek_model: volumes.models(&volumes.source),
            probe_error: volumes.source.probe_error().or_else(|| volumes.store.probe_error()),
            tables,
            left_alone: left_alone.collect(),
            counters: server.stats.total(),
            uptime_seconds: server.stats.uptime(),
            paused: self.optimizer.commands.is_paused(),
            building: self.optimizer.recent.building(),
            devices: volumes.all().iter().map(|volume| DeviceStatus::of(volume)).collect(),
            metrics: self.settings.metrics,
            access_log_dropped: server.access_log.as_ref().map(AccessLog::dropped),
            opens_passed_through,
            opens_cached,
            estimated: opens_cached + opens_passed_through.unwrap_or(0) > 0,
            memory_bytes: colfs_system::resident_bytes(),
            memory_limit_bytes: self.settings.memory.total,
        }
    }
}
