//! Gives a mount its seek models: saved ones if they still apply, or else freshly probed.

use std::time::Duration;

use rustix::fs::fstatvfs;
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use crate::device::{self, Devices, ProbeError, SeekModel};
use crate::serve::Server;

const KEY: &str = "devices";
/// The device time that a mount spends on each device, once.
const PROBE_TIME: Duration = Duration::from_millis(1500);

#[derive(Serialize, Deserialize)]
struct Saved {
    /// The ids of the source's and the store's filesystems.
    filesystems: [u64; 2],
    devices: Devices,
}

fn filesystems(server: &Server) -> [u64; 2] {
    [server.source.root(), server.store.dir()]
        .map(|dir| fstatvfs(dir).map_or(0, |stat| stat.f_fsid))
}

/// The models from an earlier mount of the same filesystems.
pub fn saved(server: &Server) -> Option<Devices> {
    let saved: Saved = server.store.load_all(KEY).ok()?.pop()?;
    (saved.filesystems == filesystems(server)).then_some(saved.devices)
}

pub fn probe(server: &Server) -> Result<Devices, ProbeError> {
    let (source_dir, store_dir) = (server.source.root(), server.store.dir());
    let shared = server.store_drive.is_none();

    let files = server.source.local_files();
    let scratch_dir = if shared { store_dir } else { source_dir };
    let source = device::probe(scratch_dir, files, PROBE_TIME, &server.traffic)?.model;
    let store = match shared {
        true => source.clone(),
        false => match device::probe(store_dir, [], PROBE_TIME, &server.traffic) {
            Err(ProbeError::Cached) => SeekModel::memory(),
            probe => probe?.model,
        },
    };
    info!(
        seek_ms = source.access_ms(),
        mb_per_s = source.bytes_per_second / 1e6,
        "probed the device"
    );

    Ok(save(server, Devices { source, store }))
}

/// Corrects the models where real reads have come to disagree with them.
pub fn keep_current(server: &Server) {
    let Some(old) = server.devices() else { return };
    let store_drive = server.store_drive.as_ref().unwrap_or(&server.source_drive);
    let source = server.source_drive.gauge.live().correct(&old.source);
    let new = Devices { source, store: store_drive.gauge.live().correct(&old.store) };
    if new != *old {
        info!(seek_ms = new.source.access_ms(), "corrected the seek model from real reads");
        server.set_devices(save(server, new));
    }
}

fn save(server: &Server, devices: Devices) -> Devices {
    let saved = Saved { filesystems: filesystems(server), devices };
    if let Err(error) = server.store.save(KEY, &saved) {
        warn!(%error, "cannot save the seek model");
    }
    saved.devices
}
