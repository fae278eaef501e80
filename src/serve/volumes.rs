//! The filesystems that a mount reads from, each with its own device and seek model.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use colfs_plan::{CostModels, FAR_MS, SeekModel};
use colfs_system::is_gone;
use dashmap::DashMap;
use parking_lot::RwLock;
use rustix::fs::fstat;

use super::{Remote, Server};
use crate::device::{Client, Drive, ProbeError, is_local_disk};
use crate::source::{FileId, Source};
use crate::store::{ColumnCache, Store};

/// Why a mount uses a filesystem. If several roles apply, it gets the first listed here.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// It holds the source directory.
    Source,
    /// It holds the store.
    Store,
    /// It is mounted at this path under the source.
    Nested(PathBuf),
}

/// What is known of a device's costs.
#[derive(Clone)]
enum Costs {
    NotProbed,
    /// Probing failed. Holds the error, and whether the filesystem seems to be in memory.
    Unknown(String, bool),
    Known(SeekModel),
}

/// One filesystem, and the device under it.
pub struct Volume {
    pub role: Role,
    pub drive: Drive,
    /// Whether only this kernel changes its files, and their pages can be evicted. Only then can the
    /// kernel's cache of the mount stand in for the volume's own.
    pub is_local_disk: bool,
    /// What reaches its files, unless it is surely local.
    client: Option<Client>,
    costs: RwLock<Costs>,
    /// Present if it is read through the column cache, or was until a probe found it to be local.
    remote: Option<Arc<Remote>>,
}

impl Volume {
    /// A volume with a `given` model, if any. If it may be on a network, it is taken to be so and is
    /// read through the `cache`, unless the model is that of a device.
    fn new(
        role: Role,
        dir: BorrowedFd,
        given: Option<SeekModel>,
        cache: Option<&Arc<ColumnCache>>,
    ) -> Arc<Self> {
        let cache = cache.filter(|_| given.as_ref().is_none_or(|model| model.network.is_some()));
        let client = Client::of(dir);
        let volume = Self {
            role,
            drive: Drive::under(dir),
            is_local_disk: is_local_disk(dir),
            client,
            costs: Costs::NotProbed.into(),
            remote: cache.and_then(|cache| Remote::new(client?, cache)),
        };
        if let Some(model) = given {
            volume.set_model(model);
        }
        Arc::new(volume)
    }

    /// What reads it, if it is a network filesystem with a column cache.
    pub(crate) fn remote(&self) -> Option<&Arc<Remote>> {
        self.remote.as_ref().filter(|remote| !remote.is_local.load(Relaxed))
    }

    /// Whether it looks like a network filesystem, though it was probed as a disk.
    fn seems_remote(&self) -> bool {
        self.client.is_some_and(|client| match &*self.costs.read() {
            _ if client == Client::Kernel => true,
            Costs::Known(model) => model.access_ms() >= FAR_MS,
            Costs::Unknown(_, is_memory) => !is_memory,
            Costs::NotProbed => false,
        })
    }

    /// Frees what reading it as a network has left behind. Call it about once a second, on a thread
    /// that may wait for the source.
    pub(crate) fn tend(&self) {
        self.remote.iter().for_each(|remote| remote.tend());
    }

    /// The device's seek model, if it is known.
    pub fn model(&self) -> Option<SeekModel> {
        if let Costs::Known(model) = &*self.costs.read() { Some(model.clone()) } else { None }
    }

    /// Why probing the device failed, if it did.
    pub(crate) fn probe_error(&self) -> Option<String> {
        if let Costs::Unknown(why, _) = &*self.costs.read() { Some(why.clone()) } else { None }
    }

    /// Records the device's seek model, replacing any earlier model or error.
    pub(crate) fn set_model(&self, model: SeekModel) {
        if let Some((remote, network)) = self.remote.as_ref().zip(model.network.as_deref()) {
            remote.link.set_model(*network);
        }
        *self.costs.write() = Costs::Known(model);
    }

    /// Records that probing failed, which leaves the device without a model.
    pub(crate) fn set_probe_error(&self, error: &ProbeError) {
        *self.costs.write() =
            Costs::Unknown(error.to_string(), matches!(error, ProbeError::Cached));
    }

    /// The seek model for reading layouts from this volume. Unlike `model`, it also covers a
    /// filesystem in memory, which cannot be probed but can hold layouts.
    pub(super) fn store_model(&self) -> Option<SeekModel> {
        let is_memory = matches!(*self.costs.read(), Costs::Unknown(_, true));
        self.model().or_else(|| is_memory.then(SeekModel::memory))
    }
}

/// Every [`Volume`] of a mount.
pub struct Volumes {
    /// The volume of the source directory.
    pub source: Arc<Volume>,
    /// The volume of the store. It is the same as `source` if they share a filesystem.
    pub store: Arc<Volume>,
    store_device: u64,
    /// The volumes seen so far in the source tree, by the `device` of a `FileId`.
    under_source: DashMap<u64, Arc<Volume>>,
    /// The model from `--seek-model`, which applies to every device.
    given: Option<SeekModel>,
}

impl Volumes {
    /// Starts with the volumes of the source and the store. Nested ones are added as they are seen.
    pub fn new(source: &Source, store: &Store, given: Option<SeekModel>) -> io::Result<Self> {
        let store_device = source.id(&fstat(store.dir())?).device;
        let cache = cache_for(store, 0).filter(|_| store_device != 0);
        let root = Volume::new(Role::Source, source.root(), given.clone(), cache);
        let apart =
            (store_device != 0).then(|| Volume::new(Role::Store, store.dir(), given.clone(), None));
        Ok(Self {
            store: apart.unwrap_or_else(|| root.clone()),
            under_source: [(0, root.clone())].into_iter().collect(),
            source: root,
            store_device,
            given,
        })
    }

    /// Every volume: the source's, the store's if it differs, and then the nested ones by path.
    pub fn all(&self) -> Vec<Arc<Volume>> {
        let known = self.under_source.iter().map(|volume| volume.clone());
        let mut all: Vec<_> = known.chain([self.store.clone()]).collect();
        all.sort_by(|a, b| a.role.cmp(&b.role));
        all.dedup_by(|a, b| Arc::ptr_eq(a, b));
        all
    }

    /// Whether any volume is read through the column cache, or has been.
    pub(crate) fn may_have_network(&self) -> bool {
        self.under_source.iter().any(|volume| volume.remote.is_some())
    }

    /// Whether the source may be a network filesystem that lacks a column cache because the store is on it.
    pub(crate) fn store_seems_remote(&self) -> bool {
        let is_given_a_disk = self.given.as_ref().is_some_and(|model| model.network.is_none());
        Arc::ptr_eq(&self.source, &self.store) && !is_given_a_disk && self.store.seems_remote()
    }

    /// Returns a test for whether a path from the source's root is on a network filesystem with a
    /// column cache. It asks no filesystem.
    pub(crate) fn remote_paths(&self) -> impl Fn(&Path) -> bool + use<> {
        let all = self.all();
        move |path| {
            let innermost = all.iter().rfind(|volume| match &volume.role {
                Role::Source => true,
                Role::Store => false,
                Role::Nested(top) => path.starts_with(top),
            });
            innermost.is_some_and(|volume| volume.remote().is_some())
        }
    }

    /// The models that apply to the files of a volume, once both are known.
    pub(crate) fn models(&self, volume: &Volume) -> Option<CostModels> {
        Some(CostModels { source: volume.model()?, store: self.store.store_model()? })
    }
}

/// The column cache, for the files on `device`. Layouts that were built for them stay in use instead.
fn cache_for(store: &Store, device: u64) -> Option<&Arc<ColumnCache>> {
    (!store.has_layouts_on(device)).then_some(&store.cache)
}

impl Server {
    /// The volume of a directory, added if it is new. The first directory seen on a filesystem is
    /// taken to be its mount point.
    pub(crate) fn add_volume(
        &self,
        device: u64,
        dir: BorrowedFd,
        path: impl FnOnce() -> PathBuf,
    ) -> Arc<Volume> {
        let Volumes { under_source, store, store_device, given, .. } = &self.volumes;
        let new = || match device == *store_device {
            true => store.clone(),
            false => Volume::new(
                Role::Nested(path()),
                dir,
                given.clone(),
                cache_for(&self.store, device),
            ),
        };
        let known = under_source.get(&device).map(|volume| volume.clone());
        known.unwrap_or_else(|| under_source.entry(device).or_insert(new()).clone())
    }

    /// Drops what is cached of a file that is changed or loses its `path` through the mount.
    pub(crate) fn discard_cached(&self, file: FileId, path: impl FnOnce() -> Option<PathBuf>) {
        let remote = self.volumes.under_source.get(&file.device).and_then(|it| it.remote.clone());
        remote.inspect(|remote| remote.discard(file, &path().unwrap_or_default()));
    }

    /// The volume of the file at `path`. It goes by the file's directory, since overlayfs gives
    /// files device numbers of their own.
    pub(crate) fn volume_of(&self, file: FileId, path: &Path) -> Arc<Volume> {
        let volumes = &self.volumes;
        let known = volumes.under_source.get(&file.device).map(|volume| volume.clone());
        let find = || {
            let mut volume = None;
            for path in Vec::from_iter(path.ancestors().skip(1)).into_iter().rev() {
                let dir = self.source.resolve(path).ok()?;
                let device = self.source.id(&fstat(&dir).ok()?).device;
                volume = Some(self.add_volume(device, dir.as_fd(), || path.into()));
            }
            Some(volumes.under_source.entry(file.device).or_insert(volume?).clone())
        };
        // The wrong model costs only speed, and only until the next open.
        known.or_else(find).unwrap_or_else(|| volumes.source.clone())
    }

    /// A directory on a volume. None is kept open, so that a nested one can be unmounted.
    pub(crate) fn dir_of(&self, volume: &Volume) -> io::Result<OwnedFd> {
        match &volume.role {
            Role::Source => self.source.root().try_clone_to_owned(),
            Role::Store => self.store.dir().try_clone_to_owned(),
            Role::Nested(path) => self.source.resolve(path),
        }
    }

    /// Forgets the nested filesystems that have been unmounted or moved.
    pub(crate) fn forget_unmounted_volumes(&self) {
        let under_source = &self.volumes.under_source;
        for volume in self.volumes.all().iter().filter(|v| matches!(v.role, Role::Nested(_))) {
            let is_there = match self.dir_of(volume).and_then(|dir| Ok(fstat(dir)?)) {
                Ok(stat) => under_source
                    .get(&self.source.id(&stat).device)
                    .is_some_and(|there| Arc::ptr_eq(&there, volume)),
                Err(error) => !is_gone(&error),
            };
            if !is_there {
                under_source.retain(|_, other| !Arc::ptr_eq(other, volume));
            }
        }
    }
}
