//! `colfs umount`: unmounts, and waits for the daemon to save its state.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use colfs_system::cause;

use crate::daemon::control::Client;

/// How long to wait for the daemon. Saving is quick, but a slow disk may have a queue to get
/// through first.
const PATIENCE: Duration = Duration::from_secs(120);

/// Unmount, and wait until the daemon has saved its state and let go of the store
#[derive(clap::Args)]
pub(super) struct Args {
    mnt: PathBuf,
}

impl Args {
    /// Syncs, unmounts, and waits until the store is unlocked.
    pub(super) fn run(self) -> Result<()> {
        let mount = Client::mount_at(&self.mnt)?;
        let shown = mount.path.display();
        // A dead mount, or another user's, can still be unmounted.
        let daemon = Client::connect(&mount).ok();
        let synced = daemon.as_ref().map(|_| Client::connect(&mount)?.sync(PATIENCE));
        mount.unmount(mount.is_dead()).map_err(|error| {
            let cause = cause(error);
            let remedy = match cause.contains("busy") {
                true => "close the files and leave the directories that `fuser -vm` lists",
                false => "run this as the user who mounted it",
            };
            anyhow!("cannot unmount {shown}: {cause}; {remedy}")
        })?;
        let released = daemon.map_or(Ok(false), |daemon| daemon.wait_for_release(PATIENCE));
        synced.transpose().with_context(|| format!("{shown} is unmounted, but was not synced"))?;
        if released.with_context(|| format!("{shown} is unmounted, but its store is locked"))? {
            eprintln!(
                "colfs: {shown} is unmounted and can be mounted again; a bind mount or a container \
                 still has it, and is served without layouts until that is unmounted too"
            );
        }
        Ok(())
    }
}
