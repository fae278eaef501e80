//! Reads files on a network filesystem, where a request costs the same wherever it lands.
//!
//! No layout would help there. Instead the bytes that readers fetch are kept in the store's column
//! cache, and what it lacks is requested side by side. The page cache of the source is bypassed.
//!
//! A *piece* is the pages of one request. It is *staged* in memory until the cache takes it, or if
//! the cache turns it down, until it has been read.

pub(super) mod ahead;
mod connections;
mod fetchers;
mod file;
mod freshness;
mod handle;
mod next_files;
mod piece;
mod requests;
mod staging;

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::Duration;

use colfs_workload::FileOrders;
use parking_lot::Mutex;

use self::connections::Connections;
use self::fetchers::Fetchers;
use self::file::RemoteFile;
pub(super) use self::freshness::Freshness;
pub(crate) use self::handle::{RemoteHandle, Traffic};
use self::staging::Staging;
use super::Server;
use crate::device::{Client, Link};
use crate::source::{FileId, FileVersion, SourceFile};
use crate::store::{CachedPages, ColumnCache, TableId};

/// So many times the requests that a source serves in the time of one are kept under way. The probe
/// tries only a few, and the processor limits what it sees.
const OVERSUPPLY: f64 = 4.0;

/// One network filesystem under the mount.
pub(crate) struct Remote {
    pub client: Client,
    pub link: Link,
    /// Set once a probe has found that it is local after all.
    pub is_local: AtomicBool,
    cache: Arc<ColumnCache>,
    /// The files that are being read.
    files: Mutex<HashMap<PathBuf, Weak<RemoteFile>>>,
    /// How often a file has been discarded.
    changes: AtomicU64,
    file_orders: Mutex<FileOrders>,
    connections: Connections,
    staging: Staging,
    fetchers: Fetchers,
}

impl Remote {
    /// A filesystem that `client` reaches. `None` if the mount has no `cache` for it.
    pub(super) fn new(client: Client, cache: &Arc<ColumnCache>) -> Option<Arc<Self>> {
        Some(Arc::new(Self {
            client,
            link: Link::default(),
            is_local: false.into(),
            cache: cache.clone(),
            files: Mutex::default(),
            changes: 0.into(),
            file_orders: Mutex::default(),
            connections: Connections::default(),
            staging: Staging::new(cache.settings()?.memory),
            fetchers: Fetchers::new(),
        }))
    }

    /// Starts to read a file that is open as `own`, and that is in the directory of `table`. It may
    /// have to ask the source whether what is cached is still of that file.
    pub(crate) fn open(
        self: &Arc<Self>,
        own: Arc<File>,
        found: SourceFile,
        table: TableId,
    ) -> RemoteHandle {
        let handle = RemoteHandle {
            remote: self.clone(),
            file: self.shared(found),
            own,
            is_closed: Arc::default(),
        };
        let RemoteFile { found, cached, .. } = &*handle.file;
        cached
            .get_or_init(|| self.cache.open(found, table, self.client, |old| handle.is_alike(old)));
        handle
    }

    /// Starts to read a file side by side, keeping nothing of it.
    pub(super) fn open_uncached(
        self: &Arc<Self>,
        own: Arc<File>,
        found: SourceFile,
    ) -> RemoteHandle {
        let file = RemoteFile::new(found).into();
        RemoteHandle { remote: self.clone(), file, own, is_closed: Arc::default() }
    }

    /// What the other handles of this version of a file share, or else a fresh start.
    fn shared(&self, found: SourceFile) -> Arc<RemoteFile> {
        let mut files = self.files.lock();
        let is_usable = |file: &Arc<RemoteFile>| {
            file.found == found && file.cached().is_none_or(CachedPages::is_current)
        };
        files.get(&found.path).and_then(Weak::upgrade).filter(is_usable).unwrap_or_else(|| {
            let file = Arc::new(RemoteFile::new(found));
            files.insert(file.found.path.clone(), Arc::downgrade(&file));
            file
        })
    }

    /// Forgets all that is known of a file, which is changed or removed through the mount.
    pub(crate) fn discard(&self, id: FileId, path: &Path) {
        let file = self.files.lock().remove(path).and_then(|file| file.upgrade());
        file.inspect(|file| file.is_discarded.store(true, Relaxed));
        self.cache.discard(path);
        // NFS cannot delete a file that is open.
        self.connections.close(id);
        self.changes.fetch_add(1, Relaxed);
    }

    /// A number that moves whenever a file is discarded.
    pub(super) fn changes(&self) -> u64 {
        self.changes.load(Relaxed)
    }

    /// Frees the memory and the handles that are no longer in use. Call it about once a second, on a
    /// thread that may wait for the source.
    pub(crate) fn tend(&self) {
        self.staging.expire();
        self.files.lock().retain(|_, file| file.strong_count() > 0);
        self.connections.expire();
    }

    /// The threads that fetch, started if they are not yet.
    fn fetchers(self: &Arc<Self>) -> &Fetchers {
        let this = Arc::downgrade(self);
        self.fetchers
            .start(move || Some((OVERSUPPLY * this.upgrade()?.link.model().parallelism) as usize));
        &self.fetchers
    }
}

impl Server {
    /// Starts to read a file of `table` that colfs has opened for itself. `None` if it is not on a
    /// network, or may be changing.
    pub(crate) fn open_remote(
        &self,
        (file, found): (File, SourceFile),
        table: TableId,
    ) -> Option<RemoteHandle> {
        let volume = self.volume_of(found.id, &found.path);
        let is_steady = found.version.has_settled(Duration::ZERO)
            && FileVersion::of(&file).ok() == Some(found.version)
            && !self.source.is_written(found.id);
        Some(volume.remote().filter(|_| is_steady)?.open(file.into(), found, table))
    }
}
