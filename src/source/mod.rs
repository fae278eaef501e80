//! The directory under the mount: finding files, and what is known about each.
//!
//! Everything goes through one descriptor that was opened before mounting. The mount may cover the
//! directory itself, and then any path to it would lead back into the mount.
//!
//! Terms:
//!
//! - A **file version** is a file's inode, size and timestamps. Whatever is derived from the file's
//!   bytes is valid only for that version.
//! - A **column map** gives the byte range of each column chunk, parsed from the footer.
//! - A file that is **left alone** is served unchanged, for a reason that is recorded.
//! - A **swap** exchanges a file with its reordered replacement, under the same name.

mod catalog;
mod filter;
mod handle;
pub(crate) mod hdfs;
mod lease;
mod locks;
mod maps;
mod use_counts;
mod version;
mod walk;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

pub(crate) use catalog::{Listed, LiveFiles, Place};
use colfs_format::{block_id, meta_owner, sidecar_name, sidecar_owner};
use colfs_system::{is_gone, open_entry, reopen};
pub(crate) use filter::{Filter, Selector};
pub(crate) use handle::handle_hash;
pub(crate) use lease::{BreakListener, Lease};
pub(crate) use locks::{LockKey, Locked, Locks};
pub(crate) use maps::{FileMap, MapResult, NO_ROOM_FOR_MAP};
use parking_lot::{Mutex, RwLock};
use rustix::fs::{FileType, Mode, OFlags, Stat, fstat};
pub(crate) use use_counts::UseGuard;
pub(crate) use version::{FileId, FileVersion, Time};
pub(crate) use walk::{SourceFile, Unlisted};

use self::catalog::Catalog;
use self::hdfs::{Blocks, Namespace};
use self::maps::Maps;
use self::use_counts::UseCounts;
use crate::memory::MemoryLimits;

/// The most files whose reason for being left alone is remembered.
const MAX_LEFT_ALONE: usize = 1000;
/// How long a rename waits for listings of its directory to end.
const LISTING_PATIENCE: Duration = Duration::from_millis(500);

/// The directory that a mount serves, with its files' column maps, writers and locks.
pub struct Source {
    /// Which files are learned from and optimised.
    filter: RwLock<Arc<Filter>>,
    /// Keeps filesystem operations apart from in-place swaps.
    pub locks: Locks,
    root: OwnedFd,
    device: u64,
    hidden: OnceLock<FileId>,
    catalog: Catalog,
    /// Its blocks, if it is the disk of a DataNode.
    blocks: Option<Blocks>,
    maps: Maps,
    left_alone: Mutex<BTreeMap<PathBuf, String>>,
    /// Handles open for writing through the mount.
    writers: UseCounts,
    /// Directories that are being read through the mount.
    listings: UseCounts,
}

impl Source {
    /// Opens the directory at `path`. Call it before mounting, since the mount may cover that path.
    pub fn open(path: &Path) -> io::Result<Self> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Self::at(rustix::fs::open(path, flags, Mode::empty())?)
    }

    /// The source whose directory is open as `root`.
    pub(crate) fn at(root: OwnedFd) -> io::Result<Self> {
        Ok(Self {
            filter: RwLock::default(),
            locks: Locks::default(),
            device: fstat(&root)?.st_dev,
            root,
            hidden: OnceLock::new(),
            catalog: Catalog::default(),
            blocks: None,
            maps: Maps::new(&MemoryLimits::default()),
            left_alone: Mutex::default(),
            writers: UseCounts::default(),
            listings: UseCounts::default(),
        })
    }

    /// Applies `limits` to column maps and footer parsing, discarding any maps already cached.
    pub(crate) fn limit_memory(&mut self, limits: &MemoryLimits) {
        self.maps = Maps::new(limits);
    }

    /// Which files are learned from and optimised.
    pub(crate) fn filter(&self) -> Arc<Filter> {
        self.filter.read().clone()
    }

    /// Whether the filter lets a file through. Of a DataNode's files it admits only blocks, which go
    /// by the paths of their files in HDFS.
    pub(crate) fn admits(&self, path: &Path) -> bool {
        match &self.blocks {
            Some(blocks) => blocks.file_of(path).is_some_and(|file| self.filter().admits(&file)),
            None => self.filter().admits(path),
        }
    }

    /// Makes it the disk of a DataNode.
    pub(crate) fn set_blocks(&mut self, blocks: Blocks) {
        self.blocks = Some(blocks);
    }

    /// Its blocks, if it is the disk of a DataNode.
    pub(crate) fn blocks(&self) -> Option<&Blocks> {
        self.blocks.as_ref()
    }

    /// What the NameNode has said of those, if there is one to ask.
    pub(crate) fn namespace(&self) -> Option<&Namespace> {
        self.blocks.as_ref()?.namespace.as_ref()
    }

    /// Changes the filter, for the handles that are opened from now on.
    pub(crate) fn set_filter(&self, filter: Filter) {
        *self.filter.write() = filter.into();
    }

    /// The descriptor of the directory, which all paths are relative to.
    pub fn root(&self) -> BorrowedFd<'_> {
        self.root.as_fd()
    }

    /// The identity of the file that `stat` describes.
    pub fn id(&self, stat: &Stat) -> FileId {
        FileId {
            device: if stat.st_dev == self.device { 0 } else { stat.st_dev },
            inode: stat.st_ino,
        }
    }

    /// Keeps the store's directory out of sight, wherever under the root it may be.
    pub(crate) fn hide(&self, store: BorrowedFd) -> io::Result<()> {
        let _ = self.hidden.set(self.id(&fstat(store)?));
        Ok(())
    }

    /// Whether `stat` describes the store's directory, which the mount does not show.
    pub(crate) fn is_hidden(&self, stat: &Stat) -> bool {
        self.hidden.get() == Some(&self.id(stat))
    }

    /// Whether an entry with this inode number has to be checked with [`Self::is_hidden`].
    pub(crate) fn may_be_hidden(&self, inode: u64) -> bool {
        self.hidden.get().is_some_and(|hidden| hidden.inode == inode)
    }

    /// Opens a regular file for background reading, following no symlink on the way to it.
    pub fn open_file(&self, path: &Path) -> io::Result<(File, SourceFile)> {
        let fd = self.resolve(path)?;
        let stat = fstat(&fd)?;
        if !FileType::from_raw_mode(stat.st_mode).is_file() {
            return Err(io::ErrorKind::NotFound.into());
        }
        // Only the owner may ask for the access time to be left alone.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK;
        let file = match reopen(&fd, flags | OFlags::NOATIME) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => reopen(&fd, flags),
            opened => opened,
        }?;
        Ok((
            file,
            SourceFile { path: path.into(), id: self.id(&stat), version: FileVersion::from(&stat) },
        ))
    }

    /// Opens the sidecar of the file at `path`, as `open_file` does.
    pub(crate) fn open_sidecar(&self, path: &Path) -> io::Result<(File, SourceFile)> {
        let name = path.file_name().unwrap_or_default();
        let meta = match block_id(name).zip(path.parent()) {
            Some((_, dir)) => hdfs::meta_among(self.names_in(dir)?, name),
            None => None,
        };
        self.open_file(&path.with_file_name(meta.map_or_else(|| sidecar_name(name), Into::into)))
    }

    /// The file whose checksums are in the file at `path`, if that is a sidecar.
    pub(crate) fn owner_of(&self, path: &Path) -> Option<PathBuf> {
        let name = path.file_name()?;
        let owner = if self.blocks.is_some() { meta_owner(name) } else { sidecar_owner(name) };
        Some(path.with_file_name(owner?))
    }

    /// Opens the sidecar of the file at `path`, and waits until any further change would show in its
    /// version. Hadoop closes a sidecar after its file, so it may be the last to settle.
    pub(crate) fn open_settled_sidecar(&self, path: &Path) -> Option<(File, SourceFile)> {
        let (file, found) = self.open_sidecar(path).ok()?;
        found.version.wait_until_telling().then_some((file, found))
    }

    /// Opens `path` below the root as an `O_PATH` descriptor, following no symlink.
    pub(crate) fn resolve(&self, path: &Path) -> io::Result<OwnedFd> {
        path.components().try_fold(self.root.try_clone()?, |dir, component| match component {
            Component::Normal(name) => Ok(open_entry(&dir, name)?),
            _ => Err(io::ErrorKind::InvalidInput.into()),
        })
    }

    /// Records why a file is served unchanged, or with `None` that it no longer is. Returns whether
    /// that differs from what was recorded.
    pub(crate) fn note_left_alone(&self, path: &Path, reason: Option<String>) -> bool {
        let mut left_alone = self.left_alone.lock();
        let is_news = left_alone.remove(path) != reason;
        if let Some(reason) = reason.filter(|_| left_alone.len() < MAX_LEFT_ALONE) {
            left_alone.insert(path.into(), reason);
        }
        is_news
    }

    /// The files that are served unchanged, with the reason for each. Those that have gone are
    /// forgotten, unless it would take a call to a network to tell.
    pub(crate) fn left_alone(
        &self,
        is_remote: impl Fn(&Path) -> bool,
    ) -> BTreeMap<PathBuf, String> {
        let mut noted = self.left_alone.lock().clone();
        let gone = noted.extract_if(.., |path, _| {
            !is_remote(path) && self.resolve(path).is_err_and(|error| is_gone(&error))
        });
        gone.for_each(|(path, _)| _ = self.note_left_alone(&path, None));
        noted
    }

    /// Counts a writer of the file until the guard is dropped.
    pub(crate) fn add_writer(&self, id: FileId) -> UseGuard {
        self.writers.add(id)
    }

    /// Whether the file is open for writing through the mount.
    pub(crate) fn is_written(&self, id: FileId) -> bool {
        self.writers.has(id)
    }

    /// Counts a listing of `dir` as in progress until the guard is dropped.
    pub(crate) fn add_listing(&self, dir: FileId) -> UseGuard {
        self.listings.add(dir)
    }

    /// Locks `keys` and the listing of `dir`, for renaming there. An entry that moves during a
    /// listing may be missed or seen twice, so this waits a while for listings to end, and also
    /// returns whether they did.
    pub(crate) fn lock_for_renaming(&self, dir: FileId, keys: &[LockKey]) -> (Locked<'_>, bool) {
        let (keys, started) = ([keys, &[LockKey::Listing(dir)]].concat(), Instant::now());
        loop {
            let locked = self.locks.exclusive(&keys);
            let is_quiet = !self.listings.has(dir);
            if is_quiet || started.elapsed() > LISTING_PATIENCE {
                return (locked, is_quiet);
            }
            drop(locked);
            std::thread::sleep(LISTING_PATIENCE / 100);
        }
    }

    /// Whether anyone is known to have the file open for writing, or mapped writable.
    ///
    /// Writing to a mapped page that is already dirty changes no timestamp, so the file version
    /// alone cannot tell. A read lease can, where this process may take one.
    pub(crate) fn has_writers(&self, id: FileId, file: &File) -> io::Result<bool> {
        Ok(matches!(Lease::take(file)?, Lease::Refused) || self.is_written(id))
    }
}
