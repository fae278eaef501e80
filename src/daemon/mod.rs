//! Wires a mount together: the FUSE session, the background threads, the control socket and
//! the web server.
//!
//! A mount is *dead* if its daemon has gone. A daemon is *detached* if it runs in the background.
//! It *lingers* if MNT has been unmounted but a bind mount still uses it, and then serves without
//! its store. A *supervisor* is the parent of a daemon, and replaces it if it dies.

mod client;
mod control;
pub(crate) mod coverage;
mod datanode;
mod logging;
mod manifest;
mod mount;
pub(crate) mod mounts;
mod open;
mod overview;
mod preflight;
mod process;
mod protocol;
mod resources;
mod restart;
mod runtime;
mod settings;
mod status;
mod supervisor;
mod systemd;
mod viewers;
mod web;

use std::io;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

use anyhow::{Context, Result, ensure};
pub(crate) use client::Client;
use colfs_plan::Placement;
use crossbeam_channel::{Sender, bounded};
pub(crate) use datanode::DataNodeSettings;
pub(crate) use mount::{run, take_over};
pub(crate) use overview::Overview;
use parking_lot::Mutex;
pub(crate) use process::installed_program;
pub(crate) use protocol::Request;
pub(crate) use restart::check_handover;
pub(crate) use settings::Settings;
pub(crate) use status::{CallerStatus, DeviceStatus, Status, TableStatus};
pub(crate) use supervisor::Reported;
pub(crate) use web::page;

use self::resources::Resources;
use crate::config::Config;
use crate::fs::{Filesystem, WorkerPool};
use crate::optimizer;
use crate::serve::Server;

/// The program that this process runs, even if its file has been replaced since.
const OWN_PROGRAM: &str = "/proc/self/exe";

/// What the threads of a mount share.
struct Daemon {
    settings: Settings,
    resources: Arc<Resources>,
    server: Arc<Server>,
    fs: Arc<Filesystem>,
    workers: Arc<WorkerPool>,
    /// How many threads take the kernel's requests.
    threads: usize,
    optimizer: Arc<optimizer::Context>,
    events: Sender<Event>,
    /// Held while the kernel is told to drop what it has cached.
    invalidating: Mutex<()>,
    /// Whether the socket for viewers is open.
    has_viewers: AtomicBool,
    is_restarting: AtomicBool,
    /// The age of the column cache when that was last saved.
    saved_turnover: AtomicU64,
}

/// What the main thread waits for.
enum Event {
    Signal,
    /// Asks the daemon to save and unlock the store. The sender is dropped once it has.
    Release(Sender<()>),
    /// Asks it to hand over to a program, and to answer the client if it cannot.
    Restart(PathBuf, UnixStream),
    Unmounted(io::Result<()>),
}

impl Daemon {
    /// If MNT is no longer this daemon's mount, saves and unlocks the store, so that MNT can be
    /// mounted again while bind mounts keep this daemon serving. Returns whether it did.
    fn release(&self) -> Result<bool> {
        if self.resources.manifest.get().mount().is_uppermost()? {
            return Ok(false);
        }
        // Two daemons would each swap files under the other's open handles.
        ensure!(
            self.settings.optimizer.placement == Placement::Store
                && self.status().files_in_place == 0,
            "a bind mount or a container still has it, and files are reordered in place; \
             unmount that too before mounting again"
        );
        self.server.store.linger()?;
        let (done, released) = bounded(0);
        // These fail only once the main thread has finished, when there is nothing left to wait
        // for.
        let _ = self.events.send(Event::Release(done));
        let _ = released.recv();
        Ok(true)
    }

    /// Pauses or resumes the optimizer. A pause that `is_kept` holds for later mounts too.
    fn pause(&self, is_paused: bool, is_kept: bool) -> Result<()> {
        self.optimizer.commands.set_paused(is_paused)?;
        self.resources.manifest.update(|manifest| manifest.is_paused = is_paused)?;
        if is_kept || !is_paused {
            optimizer::keep_paused(&self.server, is_kept)
                .context("cannot save that in the store")?;
        }
        Ok(())
    }

    /// Reads `--config` again. Returns the `match` of each entry that applies to no known table.
    fn reload(&self) -> Result<Vec<String>> {
        let path = self.settings.config.as_ref();
        let path =
            path.context("it was mounted without --config; mount it again with that flag")?;
        let (text, config) = Config::read(path)
            .map_err(|error| anyhow::anyhow!("{error}; the old settings stay"))?;
        let tables = self.server.workload.tables();
        let idle = config.entries.iter().filter(|entry| {
            entry.exclude.is_none() && !tables.iter().any(|table| entry.applies_to(table))
        });
        let idle = idle.map(|entry| entry.selector.to_string()).collect();
        self.resources.manifest.update(|manifest| {
            manifest.config_text = Some(text);
            self.server.configure(config, &self.settings.filter);
        })?;
        self.optimizer.reconsider();
        tracing::info!(?path, "reloaded");
        Ok(idle)
    }
}

/// Escapes control and bidirectional-text characters. Names come from files, and must not be able
/// to control a terminal or reorder the text around them.
pub(crate) fn printable(text: &str) -> String {
    let steers =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars()
        .map(|c| if steers(c) { c.escape_default().to_string() } else { c.into() })
        .collect()
}
