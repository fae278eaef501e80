//! Builds a daemon's parts from the mount's resources, and saves what they have learned.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use anyhow::{Result, anyhow};
use colfs_plan::Placement;
use colfs_system::cause;
use colfs_workload::Workload;
use crossbeam_channel::Sender;

use super::resources::Resources;
use super::{Daemon, Event, Settings};
use crate::config::Config;
use crate::fs::{Filesystem, WorkerPool};
use crate::optimizer::{self, calibrate};
use crate::serve::Server;
use crate::serve::access::AccessLog;
use crate::source::Source;
use crate::store::{CacheSettings, Store, StoreDir};

/// The name under which the age of the column cache's heats is saved.
const TURNOVER: &str = "turnover";

impl Daemon {
    /// Opens the source and the store, and loads the saved state.
    pub(super) fn open(
        settings: Settings,
        resources: Arc<Resources>,
        threads: usize,
        events: Sender<Event>,
    ) -> Result<Self> {
        let (manifest, store_path) = (resources.manifest.get(), settings.store_path());
        let server = Arc::new(open_server(&settings, &resources)?);
        let config = manifest.config_text.as_deref().map(Config::parse).transpose()?;
        server.configure(config.unwrap_or_default(), &settings.filter);
        let (device, records) = (resources.device.try_clone()?, resources.records.try_clone()?);
        let fs = Arc::new(Filesystem::new(server.clone(), settings.modes, device, records)?);
        let load = || {
            if settings.seek_model.is_none() {
                calibrate::load(&server)?;
            }
            fs.swapper().recover()?;
            optimizer::Context::load(settings.optimizer.clone(), server.clone(), fs.clone())
        };
        let optimizer = load().map_err(|error| {
            anyhow!(
                "cannot read the store {}: {}; mount again, or delete that file to do without it",
                store_path.display(),
                cause(error)
            )
        })?;
        if manifest.is_paused {
            optimizer.commands.start_paused();
        }
        Ok(Self {
            settings,
            resources,
            server,
            fs,
            workers: WorkerPool::new(thread::available_parallelism().map_or(1, usize::from)),
            threads,
            optimizer: optimizer.into(),
            events,
            invalidating: Default::default(),
            is_restarting: false.into(),
            has_viewers: Default::default(),
            saved_turnover: Default::default(),
        })
    }

    /// Saves what has changed since it was last saved.
    pub(super) fn save_changes(&self) {
        self.optimizer.tables.save_visited();
        self.optimizer.save_history();
        self.save_turnover();
    }

    /// Ends every visit and saves everything, as the process is about to end.
    pub(super) fn save(&self) {
        self.fs.finish_visits();
        self.optimizer.tables.save_all();
        self.optimizer.save_history();
        self.save_turnover();
    }

    fn save_turnover(&self) {
        let (store, turnover) = (&self.server.store, self.server.store.cache.turnover());
        if self.saved_turnover.swap(turnover, Relaxed) != turnover
            && let Err(error) = store.save(TURNOVER, &turnover)
        {
            tracing::warn!(%error, "cannot save the age of the column cache");
        }
    }
}

fn open_server(settings: &Settings, resources: &Resources) -> Result<Server> {
    let mut source = Source::at(resources.source.try_clone()?)?;
    let dir = StoreDir::locked(resources.store.try_clone()?, resources.lock.try_clone()?);
    let mut store = dir.and_then(Store::in_dir).map_err(|error| {
        anyhow!("cannot use the store {}: {error}", settings.store_path().display())
    })?;
    source.limit_memory(&settings.memory);
    store.limit_memory(&settings.memory);
    source.hide(store.dir())?;
    let optimizer::Settings { budget, observe, placement, .. } = settings.optimizer;
    if placement == Placement::Store && settings.datanode.is_none() {
        // A file has a layout or is cached, never both, so the two share their memory.
        let (lifetime, memory) = (settings.adaptation.lifetime, settings.memory.layouts);
        let saved = || Ok(store.load_all(TURNOVER)?.pop().unwrap_or(0));
        store.cache.start(CacheSettings { budget, lifetime, is_frozen: observe, memory }, saved)?;
    } else {
        store.cache.clear();
    }
    if let Some(datanode) = &settings.datanode {
        source.set_blocks(datanode.open(&store)?);
    }

    let workload = Workload::new(settings.adaptation, settings.memory.tables);
    let mut server = Server::new(source, store, workload, settings.seek_model.clone())?;
    if let Some(path) = &settings.access_log {
        let advice = |error| {
            anyhow!("cannot open {}: {}; choose another --access-log", path.display(), cause(error))
        };
        server.access_log = Some(AccessLog::open(path, settings.access_log_bytes).map_err(advice)?);
    }
    Ok(server)
}
