//! Gives each volume of a mount its seek model: a saved one if that still applies, or else a
//! freshly probed one.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use colfs_plan::{CostModels, SeekModel};
use rustix::fs::fstatvfs;
use serde::{Deserialize, Serialize};
use tracing::{info, warn};
use twox_hash::XxHash3_64;

use crate::device::{self, ProbeError};
use crate::serve::{Role, Server, Volume};

/// The name under which the seek models of the source and the store are saved.
const KEY: &str = "devices";
/// How long a mount spends probing each device.
const PROBE_TIME: Duration = Duration::from_millis(1500);

/// The saved seek models of the source and the store.
#[derive(Serialize, Deserialize)]
struct Saved {
    /// The ids of their filesystems.
    filesystems: [u64; 2],
    #[serde(rename = "devices")]
    models: CostModels,
}

/// The model of a filesystem that is mounted under the source.
#[derive(Serialize, Deserialize)]
struct SavedNested {
    filesystem: u64,
    model: SeekModel,
}

/// The id of the filesystem that holds `dir`, which tells whether a saved model is still of it.
pub(super) fn filesystem(dir: impl AsFd) -> io::Result<u64> {
    Ok(fstatvfs(dir)?.f_fsid)
}

fn filesystems(server: &Server) -> io::Result<[u64; 2]> {
    Ok([filesystem(server.source.root())?, filesystem(server.store.dir())?])
}

/// The name under which the model of this `kind` of filesystem at `path` is saved.
pub(super) fn key_of(kind: &str, path: &Path) -> String {
    format!("{kind}-{:016x}", XxHash3_64::oneshot(path.as_os_str().as_encoded_bytes()))
}

/// Loads the seek models that an earlier mount saved, if the filesystems are still the same.
pub(crate) fn load(server: &Server) -> io::Result<()> {
    if let Some(saved) = server.store.load_all::<Saved>(KEY)?.pop()
        && saved.filesystems == filesystems(server)?
    {
        server.volumes.store.set_model(saved.models.store);
        // The model of a network is loaded by `network`, which knows when to trust it.
        if saved.models.source.network.is_none() {
            server.volumes.source.set_model(saved.models.source);
        }
    }
    Ok(())
}

/// Loads or probes a volume's seek model, or records why that failed.
pub(crate) fn calibrate(server: &Server, volume: &Volume) {
    match find_model(server, volume) {
        Ok(model) => {
            volume.set_model(model);
            save(server, volume);
        }
        Err(error) => {
            warn!(role = ?volume.role, %error, "no seek model, so nothing will be built there");
            volume.set_probe_error(&error);
        }
    }
}

fn find_model(server: &Server, volume: &Volume) -> Result<SeekModel, ProbeError> {
    let dir = server.dir_of(volume)?;
    let top = match &volume.role {
        Role::Source => Some(Path::new("")),
        Role::Store => None,
        Role::Nested(path) => {
            match server.store.load_all::<SavedNested>(&key_of("nested", path))?.pop() {
                Some(saved) if saved.filesystem == filesystem(&dir)? => return Ok(saved.model),
                _ => Some(&**path),
            }
        }
    };
    let files = top.map(|top| server.source.files_to_probe(top)).transpose()?;
    let has_store = std::ptr::eq(volume, &*server.volumes.store);
    let scratch_dir = if has_store { server.store.dir() } else { dir.as_fd() };
    match device::probe(scratch_dir, files.into_iter().flatten(), PROBE_TIME, &server.io_gate) {
        Err(ProbeError::Cached) if volume.role == Role::Store => Ok(SeekModel::memory()),
        probe => {
            let model = probe?.model;
            let (seek_ms, mb_per_s) = (model.access_ms(), model.bytes_per_second / 1e6);
            info!(role = ?volume.role, seek_ms, mb_per_s, "probed the device");
            Ok(model)
        }
    }
}

/// Corrects the models where real reads have come to disagree with them.
pub(crate) fn keep_current(server: &Server) {
    for volume in server.volumes.all() {
        let Some(old) = volume.model() else { continue };
        let new = volume.drive.sampler.live().correct(&old);
        if new != old {
            info!(role = ?volume.role, seek_ms = new.access_ms(), "corrected the seek model from real reads");
            volume.set_model(new);
            save(server, &volume);
        }
    }
}

fn save(server: &Server, volume: &Volume) {
    let (store, volumes) = (&server.store, &server.volumes);
    let save = || match (&volume.role, volume.model(), volumes.models(&volumes.source)) {
        (Role::Nested(path), Some(model), _) => {
            let filesystem = filesystem(server.dir_of(volume)?)?;
            store.save(&key_of("nested", path), &SavedNested { filesystem, model })
        }
        (.., Some(models)) => store.save(KEY, &Saved { filesystems: filesystems(server)?, models }),
        _ => Ok(()),
    };
    if let Err(error) = save() {
        warn!(%error, "cannot save the seek model");
    }
}
