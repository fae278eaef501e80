//! The directory under the mount: finding files, and what is known about each.
//!
//! Everything goes through one descriptor that was opened before mounting. The mount may cover the
//! directory itself, and then any path to it would lead back into the mount.

mod claims;
mod filter;
mod handle;
mod lease;
mod stamp;
mod table_format;
mod walk;
pub mod xattr;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Component, Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock, RwLockWriteGuard};
use rustix::fs::{FileType, Mode, OFlags, Stat, fstat, openat};

pub use claims::Claim;
pub use filter::Filter;
pub use handle::handle_hash;
pub use lease::Lease;
pub use stamp::{FileId, Stamp, Time};
pub use walk::Found;

use self::claims::Claims;
use crate::cache::{BoundedCache, bounded};
use crate::device::reopen;
use crate::format::{self, ColumnMap, Outline, Unmapped};

/// The memory for column maps of files that are not open.
const CACHED_MAP_BYTES: usize = 96 << 20;
/// The most files whose reason for being left alone is remembered.
const MAX_LEFT_ALONE: usize = 1000;
const LISTING_PATIENCE: Duration = Duration::from_millis(500);

type Mapped = Result<Arc<ColumnMap>, Unmapped>;

pub struct Source {
    pub filter: Filter,
    /// Held from the first step of an in-place swap to its last. It comes before `steady`.
    pub swapping: Mutex<()>,
    /// Written while a swap changes what a name leads to, and read by whatever relies on that.
    pub steady: RwLock<()>,
    root: OwnedFd,
    device: u64,
    hidden: OnceLock<FileId>,
    maps: BoundedCache<(FileId, Stamp), Mapped>,
    left_alone: Mutex<BTreeMap<PathBuf, String>>,
    listing_errors: AtomicU64,
    unlisted: Mutex<BTreeSet<PathBuf>>,
    /// Handles open for writing through the mount.
    writers: Claims,
    /// Directories that are being read through the mount.
    listings: Claims,
}

impl Source {
    pub fn open(path: &Path) -> io::Result<Self> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root = rustix::fs::open(path, flags, Mode::empty())?;
        Ok(Self {
            filter: Filter::default(),
            swapping: Mutex::default(),
            steady: RwLock::default(),
            unlisted: Mutex::default(),
            device: fstat(&root)?.st_dev,
            root,
            hidden: OnceLock::new(),
            maps: bounded(CACHED_MAP_BYTES, |map: &Mapped| {
                1024 + map.as_ref().map_or(0, |map| map.heap_bytes())
            }),
            listing_errors: AtomicU64::new(0),
            left_alone: Mutex::default(),
            writers: Claims::default(),
            listings: Claims::default(),
        })
    }

    pub fn root(&self) -> BorrowedFd<'_> {
        self.root.as_fd()
    }

    pub fn id(&self, stat: &Stat) -> FileId {
        FileId {
            device: if stat.st_dev == self.device { 0 } else { stat.st_dev },
            inode: stat.st_ino,
        }
    }

    /// Keeps the store's directory out of sight, wherever under the root it may be.
    pub fn hide(&self, store: BorrowedFd) -> io::Result<()> {
        let _ = self.hidden.set(self.id(&fstat(store)?));
        Ok(())
    }

    pub fn is_hidden(&self, stat: &Stat) -> bool {
        self.hidden.get() == Some(&self.id(stat))
    }

    /// Whether an entry with this inode number has to be checked with [`Self::is_hidden`].
    pub fn may_be_hidden(&self, inode: u64) -> bool {
        self.hidden.get().is_some_and(|hidden| hidden.inode == inode)
    }

    /// Opens a regular file for background reading, following no symlink on the way to it.
    pub fn open_file(&self, path: &Path) -> io::Result<(File, Found)> {
        let fd = self.resolve(path)?;
        let stat = fstat(&fd)?;
        if !FileType::from_raw_mode(stat.st_mode).is_file() {
            return Err(io::ErrorKind::NotFound.into());
        }
        // Only the owner may ask for the access time to be left alone.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK;
        let file = reopen(&fd, flags | OFlags::NOATIME).or_else(|_| reopen(&fd, flags))?;
        Ok((file, Found { path: path.into(), id: self.id(&stat), stamp: Stamp::from(&stat) }))
    }

    /// An `O_PATH` descriptor, reached through no symlink.
    pub fn resolve(&self, path: &Path) -> io::Result<OwnedFd> {
        path.components().try_fold(self.root.try_clone()?, |dir, component| match component {
            Component::Normal(name) => Ok(open_entry(&dir, name)?),
            _ => Err(io::ErrorKind::InvalidInput.into()),
        })
    }

    /// The column map of one version of a file. `read` is called only if it is not yet known.
    pub fn map(&self, file: &Found, read: impl FnMut(Range<u64>) -> io::Result<Vec<u8>>) -> Mapped {
        // This may take long, so it leaves nothing in the cache for others to wait on.
        self.known_map(file.id, file.stamp).unwrap_or_else(|| {
            let map = self.settle_map(file, format::map_columns(file.stamp.size, read))?;
            self.maps.insert((file.id, file.stamp), map.clone());
            map
        })
    }

    /// Like [`Self::map`], but gives up unless the ranges that it needs beyond the tail are
    /// `quick` to read. Callers at the same time share the work.
    pub fn map_if(
        &self,
        file: &Found,
        mut read: impl FnMut(Range<u64>) -> io::Result<Vec<u8>>,
        quick: impl FnOnce(&[Range<u64>]) -> bool,
    ) -> Option<Mapped> {
        let parse = || match Outline::read(file.stamp.size, &mut read) {
            Ok(outline) if !quick(&outline.still_needs()) => Err(None),
            outline => self.settle_map(file, outline.and_then(|o| o.finish(read))).map_err(Some),
        };
        let map = self.maps.get_or_insert_with(&(file.id, file.stamp), parse);
        map.map_or_else(|failure| failure.map(Err), Some)
    }

    /// What to remember of a file. A failed read says nothing about it.
    fn settle_map(
        &self,
        file: &Found,
        map: Result<ColumnMap, Unmapped>,
    ) -> Result<Mapped, Unmapped> {
        self.note_left_alone(&file.path, map.as_ref().err().map(Unmapped::to_string));
        match map {
            Err(failure @ Unmapped::Unreadable(_)) => Err(failure),
            map => Ok(map.map(Arc::new)),
        }
    }

    pub fn known_map(&self, id: FileId, stamp: Stamp) -> Option<Mapped> {
        self.maps.get(&(id, stamp))
    }

    /// Records why a file is served unchanged, or that it no longer is.
    pub fn note_left_alone(&self, path: &Path, reason: Option<String>) {
        let mut left_alone = self.left_alone.lock();
        left_alone.remove(path);
        if let Some(reason) = reason.filter(|_| left_alone.len() < MAX_LEFT_ALONE) {
            left_alone.insert(path.into(), reason);
        }
    }

    /// The files that are served unchanged, with the reason for each.
    pub fn left_alone(&self) -> BTreeMap<PathBuf, String> {
        let mut noted = self.left_alone.lock().clone();
        let gone = noted.extract_if(.., |path, _| self.resolve(path).is_err());
        gone.for_each(|(path, _)| self.note_left_alone(&path, None));
        noted
    }

    /// Counts a writer of the file until the guard is dropped.
    pub fn add_writer(&self, id: FileId) -> Claim {
        self.writers.add(id)
    }

    pub fn add_listing(&self, dir: FileId) -> Claim {
        self.listings.add(dir)
    }

    /// Holds [`Self::steady`] for renaming in `dir`. An entry that moves during a listing may be
    /// missed or seen twice, so this waits a while for those to end, and says whether they did.
    pub fn hold(&self, dir: &File) -> io::Result<(RwLockWriteGuard<'_, ()>, bool)> {
        let (id, started) = (self.id(&fstat(dir)?), Instant::now());
        let mut steady = self.steady.write();
        while self.listings.has(id) && started.elapsed() < LISTING_PATIENCE {
            RwLockWriteGuard::unlocked(&mut steady, || std::thread::sleep(LISTING_PATIENCE / 100));
        }
        Ok((steady, !self.listings.has(id)))
    }

    /// Whether anyone is known to have the file open for writing, or mapped writable.
    ///
    /// A store to a dirty mapped page moves no timestamp, so stamps alone cannot tell. A read
    /// lease can, where this process may take one.
    pub fn has_writers(&self, id: FileId, file: &File) -> bool {
        matches!(Lease::take(file), Ok(None)) || self.writers.has(id)
    }
}

/// A descriptor that names a directory entry itself, even a symlink, without opening it.
pub fn open_entry(dir: impl AsFd, name: &std::ffi::OsStr) -> rustix::io::Result<OwnedFd> {
    openat(dir, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

/// Reads exactly `bytes` of a file.
pub fn read_range(file: &File, bytes: Range<u64>) -> io::Result<Vec<u8>> {
    let mut buffer = vec![0; (bytes.end - bytes.start) as usize];
    std::os::unix::fs::FileExt::read_exact_at(file, &mut buffer, bytes.start)?;
    Ok(buffer)
}
