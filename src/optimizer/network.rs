//! Gives each network filesystem its model: a saved one if that still applies, or else a probed one.

use std::io;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use colfs_plan::{NetworkModel, SeekModel};
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::calibrate::{filesystem, key_of};
use crate::device::{Client, probe_link};
use crate::serve::{Remote, Role, Server, Volume};

/// A FUSE source that answers sooner may only have been busy, so the next mount probes it again.
const CLEARLY_REMOTE_MS: f64 = 5.0;

/// The saved model of a filesystem that was found to be on a network.
#[derive(Serialize, Deserialize)]
struct Saved {
    filesystem: u64,
    model: NetworkModel,
}

/// Loads or probes the model of a volume that may be on a network, or finds that it is not.
pub(super) fn calibrate(server: &Server, volume: &Volume, remote: &Remote) -> io::Result<()> {
    let top = if let Role::Nested(path) = &volume.role { path } else { Path::new("") };
    let (key, filesystem) = (key_of("network", top), filesystem(server.dir_of(volume)?)?);
    let saved = server.store.load_all::<Saved>(&key)?.pop();
    if let Some(saved) = saved.filter(|saved| saved.filesystem == filesystem) {
        volume.set_model(SeekModel::of_network(saved.model));
        return Ok(());
    }
    let model = probe_link(&server.source.file_to_probe(top)?)?;
    if !remote.client.is_remote(&model) {
        remote.is_local.store(true, Relaxed);
        return Ok(());
    }
    info!(role = ?volume.role, ?model, "probed the network");
    volume.set_model(SeekModel::of_network(model));
    let is_clear = remote.client == Client::Kernel || model.first_byte_ms >= CLEARLY_REMOTE_MS;
    let saved = (is_clear && server.store.is_open())
        .then(|| server.store.save(&key, &Saved { filesystem, model }));
    if let Some(Err(error)) = saved {
        warn!(%error, "cannot save the network's model");
    }
    Ok(())
}
