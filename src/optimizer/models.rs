//! Finds the seek models that a table is planned and built by.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use colfs_plan::{CostModels, SeekModel};
use parking_lot::Mutex;
use tracing::warn;

use super::calibrate::calibrate;
use super::network;
use super::policy::Mode;
use crate::serve::{Role, Server, Volume};
use crate::source::SourceFile;

/// A probe that failed is tried again after this long, or when someone asks.
const PROBE_RETRY: Duration = Duration::from_secs(600);

/// Hard-disk models, for forced builds and restores on a device that has not been probed. They are
/// never stored as a volume's model, so no background build relies on them.
pub(super) fn assumed() -> CostModels {
    CostModels::same(SeekModel::hdd())
}

fn pause_after_failure(mode: Mode) -> Duration {
    if mode == Mode::Background { PROBE_RETRY } else { Duration::from_secs(1) }
}

/// Probes devices when their models are first needed.
#[derive(Default)]
pub(super) struct Calibrator {
    /// When each volume was last probed. It stays locked during a probe.
    probed: Mutex<BTreeMap<Role, Instant>>,
    /// The same for the volumes that may be on a network. Such a probe can hang.
    probed_links: Mutex<BTreeMap<Role, Instant>>,
}

impl Calibrator {
    /// Probes a volume and the store, unless they have models or have only just failed.
    pub(crate) fn calibrate(&self, server: &Server, volume: &Volume, mode: Mode) {
        self.calibrate_link(server, volume, mode);
        let (mut probed, pause) = (self.probed.lock(), pause_after_failure(mode));
        for volume in [volume, &server.volumes.store].into_iter().filter(|it| it.remote().is_none())
        {
            let last = probed.get(&volume.role).filter(|_| volume.probe_error().is_some());
            if volume.model().is_none() && last.is_none_or(|last| last.elapsed() > pause) {
                calibrate(server, volume);
                probed.insert(volume.role.clone(), Instant::now());
            }
        }
    }

    /// Probes a volume that is taken to be on a network, unless it has a model. A failure counts only
    /// once the volume has been read, since it may just have had no file.
    pub(crate) fn calibrate_link(&self, server: &Server, volume: &Volume, mode: Mode) {
        let unprobed = || volume.remote().filter(|remote| remote.link.status().model.is_none());
        let Some(mut probed) = unprobed().map(|_| self.probed_links.lock()) else { return };
        let is_due =
            probed.get(&volume.role).is_none_or(|last| last.elapsed() > pause_after_failure(mode));
        if let Some(remote) = unprobed().filter(|_| is_due)
            && let Err(error) = network::calibrate(server, volume, remote)
            && remote.link.status().requests > 0
        {
            warn!(role = ?volume.role, %error, "cannot probe the network; taking it for an object store");
            probed.insert(volume.role.clone(), Instant::now());
        }
    }

    /// The models for the slowest device that a table's `files` are on, or why there are none.
    pub(crate) fn of_table(
        &self,
        server: &Server,
        files: &[SourceFile],
        mode: Mode,
    ) -> Result<CostModels, String> {
        let mut volumes: Vec<_> =
            files.iter().map(|file| server.volume_of(file.id, &file.path)).collect();
        volumes.sort_by_key(Arc::as_ptr);
        volumes.dedup_by(|a, b| Arc::ptr_eq(a, b));
        if volumes.is_empty() {
            volumes.push(server.volumes.source.clone());
        }
        volumes.iter().for_each(|volume| self.calibrate(server, volume, mode));
        let known = volumes
            .iter()
            .filter(|volume| volume.remote().is_none())
            .filter_map(|volume| server.volumes.models(volume));
        let slowest = known.max_by(|a, b| a.source.access_ms().total_cmp(&b.source.access_ms()));
        slowest.or_else(|| (mode == Mode::Forced).then(assumed)).ok_or_else(|| {
            let mut all = volumes.iter().chain([&server.volumes.store]);
            all.find_map(|volume| volume.probe_error()).unwrap_or_default()
        })
    }
}
