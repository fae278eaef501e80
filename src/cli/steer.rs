//! `pause`, `resume` and `drop`.

use std::path::PathBuf;

use anyhow::Result;

use crate::daemon::control::{Client, Request};

/// Stop planning and building. Layouts go on serving, and learning goes on
#[derive(clap::Args)]
pub(super) struct Pause {
    mnt: PathBuf,
}

/// Plan and build again after a pause
#[derive(clap::Args)]
pub(super) struct Resume {
    mnt: PathBuf,
}

/// Delete a table's layouts, and build none for it until the next `colfs optimize`
#[derive(clap::Args)]
pub(super) struct Drop {
    mnt: PathBuf,
    /// As `colfs status` names it
    table: String,
}

impl Pause {
    /// Pauses the mount's optimizer.
    pub(super) fn run(self) -> Result<()> {
        Client::call(&self.mnt, &Request::Pause(true), |_| ())
    }
}

impl Resume {
    /// Resumes the mount's optimizer.
    pub(super) fn run(self) -> Result<()> {
        Client::call(&self.mnt, &Request::Pause(false), |_| ())
    }
}

impl Drop {
    /// Asks the daemon to drop the table's layouts, and waits until it has.
    pub(super) fn run(self) -> Result<()> {
        Client::call(&self.mnt, &Request::Drop(self.table.trim_end_matches('/').into()), |_| ())
    }
}
