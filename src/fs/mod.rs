//! Inodes, handles and POSIX operations, behind a thin FUSE adapter.
//!
//! The kernel caches no names, and pages only while they are current, so the mount shows the source
//! as it is now. The daemon acts with its own rights, and where other users may come, the kernel
//! checks theirs first. Each system call is relative to a descriptor and follows no symlink.
//! `docs/semantics.md` states the resulting behaviour.
//!
//! Terms used in this module:
//! - A *node* is an inode that the kernel has looked up. A *handle* is an open file or directory.
//! - A *replacement* is a file that was reordered in place, and so has taken the place of its
//!   *original*. Its *marker* is the extended attribute that identifies it.
//! - A *sidecar* is Hadoop's `.crc` checksum file. It does not match a replacement's bytes, so it
//!   is *stashed*: renamed to a reserved name, while the mount shows it under its old one.
//! - A *leftover* is a temporary file that a swap left beside the file that it swapped.

mod adapter;
mod attributes;
mod creator;
mod files;
mod kernel_cache;
mod names;
mod nodes;
mod number;
mod open_file;
mod originals;
mod passthrough;
mod records;
mod resume;
mod stat_ahead;
mod swaps;
mod watches;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub(crate) use adapter::{Adapter, KernelOffer, WorkerPool, attach, connect, invalidate};
use colfs_system::{catch_panic, reopen};
use dashmap::DashMap;
use parking_lot::Mutex;
use rustix::fs::{OFlags, Stat};

use self::kernel_cache::KernelCache;
use self::nodes::{NodeFd, Nodes};
use self::open_file::OpenFile;
use self::passthrough::Passthrough;
use self::records::{HandleRecord, Record, Records};
use self::stat_ahead::StatAhead;
use self::watches::Watches;
use crate::serve::{Server, Volume};
use crate::source::{FileId, Locks, UseGuard};

/// The mount's number for an inode, which `stat` shows too.
type NodeId = fuser::INodeNo;
/// The number of an open file or directory, which is the id of the request that opened it.
type HandleId = fuser::FileHandle;

/// The mount options that change how requests are served.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Modes {
    /// Reads go through the kernel's page cache, so the daemon does not see their exact ranges.
    pub page_cache: bool,
    /// Other users may use the mount, so the kernel must check their access. Otherwise every caller
    /// has the daemon's own ids and the source's checks suffice, which halves the cost of an open.
    pub shared: bool,
    /// The kernel reads the source by itself where the daemon has nothing to add.
    pub passthrough: bool,
    /// Every read comes to the daemon, even where the kernel's cache could answer it.
    pub every_read: bool,
    /// It lies beneath an HDFS DataNode.
    pub datanode: bool,
    /// It is mounted over its source, which so cannot be changed behind it.
    pub covers_source: bool,
}

impl Modes {
    /// How long the kernel may keep a name, and the attributes of a file that it does not cache. A
    /// DataNode walks five long paths for each request, and has its disk to itself.
    fn name_life(self) -> Duration {
        Duration::from_secs((self.datanode && self.covers_source).into())
    }

    /// Whether handles may be left to the kernel's cache, as they are by default.
    fn uses_kernel_cache(&self) -> bool {
        !(self.page_cache || self.passthrough || self.every_read)
    }
}

/// A directory that is open for listing.
struct OpenDir {
    node: NodeId,
    _fd: NodeFd,
    id: FileId,
    /// The open directory, and while it is being read, a guard that tells swaps so.
    listing: Mutex<(File, Option<UseGuard>)>,
}

impl OpenDir {
    fn new(fs: &Filesystem, (node, fd): (NodeId, NodeFd), stat: &Stat, listing: File) -> Self {
        Self { node, _fd: fd, id: fs.server.source.id(stat), listing: (listing, None).into() }
    }
}

/// The state of one mount: its nodes and handles. Its methods are the POSIX operations.
pub(crate) struct Filesystem {
    server: Arc<Server>,
    modes: Modes,
    nodes: Nodes,
    kernel_cache: KernelCache,
    passthrough: Passthrough,
    files: DashMap<HandleId, Arc<OpenFile>>,
    dirs: DashMap<HandleId, Arc<OpenDir>>,
    records: Arc<Records>,
    /// The handles of the previous process, until they are resumed.
    earlier_handles: Mutex<Vec<HandleRecord>>,
    /// For each append that an earlier process may not have answered, where its file had ended.
    earlier_appends: HashMap<u64, u64>,
    /// The nodes that are being restored for a writer.
    restoring: Locks,
    stat_ahead: StatAhead,
    watches: Watches,
    /// Whether any file has been opened for writing.
    has_written: AtomicBool,
}

impl Filesystem {
    /// A filesystem that serves the source of `server`, through the FUSE `device`. It starts with the
    /// nodes in the memory file `records`, and nothing open.
    pub(crate) fn new(
        server: Arc<Server>,
        modes: Modes,
        device: OwnedFd,
        records: File,
    ) -> io::Result<Self> {
        let (records, earlier) = Records::open(records)?;
        let (records, mut earlier_handles) = (Arc::new(records), Vec::new());
        let nodes = Nodes::new(server.source.root().try_clone_to_owned()?, records.clone());
        let mut earlier_appends = HashMap::new();
        for record in earlier {
            match record {
                Record::Node { id, parent, is_dir, name } => {
                    nodes.resume(id, (parent, name), is_dir)
                }
                Record::Number { own, shown } => nodes.numbers.set(own, shown),
                Record::Handle(handle) => earlier_handles.push(handle),
                Record::Append { request, end, .. } => _ = earlier_appends.insert(request, end),
            }
        }
        let (files, dirs) = Default::default();
        Ok(Self {
            server,
            modes,
            nodes,
            kernel_cache: KernelCache::default(),
            stat_ahead: StatAhead::default(),
            passthrough: Passthrough::new(device),
            files,
            dirs,
            records,
            earlier_handles: earlier_handles.into(),
            earlier_appends,
            restoring: Locks::default(),
            watches: Watches::new(),
            has_written: false.into(),
        })
    }

    /// Ends idle visits, and frees unused descriptors and pages. Call it about once a second.
    pub(crate) fn tick(&self) {
        self.nodes.age();
        self.server.stats.tick();
        self.server.store.tick();
        self.server.finish_idle_visits();
        for file in self.open_files() {
            file.reader().finish_if_idle(&self.server);
            self.kernel_cache.evict_duplicates(&self.server, &file);
            self.kernel_cache.note_open(&self.server, &file);
        }
    }

    /// Starts leaving reads to the `kernel`'s cache and calls `ready`. It then lets writers past the
    /// leases that protect that cache, until the process ends.
    pub(crate) fn tend_leases(&self, kernel: fuser::Notifier, ready: impl FnOnce()) -> ! {
        self.kernel_cache.connect(kernel);
        ready();
        loop {
            catch_panic(|| self.kernel_cache.tend_leases());
        }
    }

    /// Whether requests go to the source under their callers' ids. An NFS server may deny root what it
    /// allows them.
    fn acts_as_callers(&self) -> bool {
        self.modes.shared && self.server.volumes.source.remote().is_some()
    }

    /// Subtracts from a node's lookup count, and forgets the node when that reaches zero.
    fn forget(&self, id: NodeId, lookups: u64) {
        if self.nodes.forget(id, lookups, self.kernel_cache.is_open(id)) {
            self.kernel_cache.forget(id);
        }
    }

    /// How many opens have been left to the kernel's cache.
    pub(crate) fn opens_cached(&self) -> u64 {
        self.kernel_cache.granted()
    }

    /// Records the visits of handles that are closed, but whose FUSE release has not arrived yet.
    pub(crate) fn catch_up(&self) {
        self.open_files().iter().for_each(|file| file.reader().finish_if_closed(&self.server));
        self.server.finish_paused_visits();
    }

    /// Ends every visit, as before saving for the last time.
    pub(crate) fn finish_visits(&self) {
        self.open_files().iter().for_each(|file| file.reader().finish(&self.server));
        self.server.finish_paused_visits();
    }

    /// Makes what was written through the mount durable, as unmounting a disk does.
    pub(crate) fn sync_if_written(&self) -> io::Result<()> {
        if self.has_written.load(Relaxed) { self.sync_volumes() } else { Ok(()) }
    }

    fn sync_volumes(&self) -> io::Result<()> {
        self.server.forget_unmounted_volumes();
        let sync = |volume: Arc<Volume>| {
            let dir = reopen(self.server.dir_of(&volume)?, OFlags::RDONLY | OFlags::DIRECTORY)?;
            Ok(rustix::fs::syncfs(dir)?)
        };
        // One that fails must not keep the others from being synced.
        Vec::from_iter(self.server.volumes.all().into_iter().map(sync)).into_iter().collect()
    }

    /// How many opens the kernel has served by itself, or `None` without `--passthrough`.
    pub(crate) fn opens_passed_through(&self) -> Option<u64> {
        self.modes.passthrough.then(|| self.passthrough.granted())
    }

    fn open_files(&self) -> Vec<Arc<OpenFile>> {
        self.files.iter().map(|file| file.clone()).collect()
    }
}
