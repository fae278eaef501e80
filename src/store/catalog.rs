//! The layouts in a store, and the atomic swap between them.
//!
//! A read asks here each time, so a swap reaches open handles at once. A layout serves only the
//! exact version of the file that it names, which makes it harmless for a read to get one that was
//! just replaced or removed.

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use dashmap::DashMap;
use parking_lot::Mutex;
use rustix::fs::OFlags;
use tracing::warn;

use super::disk::{Disk, Draft, SET_ASIDE};
use super::in_place::Marker;
use super::layout::read_header;
use super::{Header, Layout, OpenError};
use crate::cache::{BoundedCache, bounded};
use crate::device::PAGE;
use crate::source::{FileId, Stamp};

/// The memory for the indexes of open layouts, and the least that each is charged, which bounds
/// their descriptors.
const OPEN_BYTES: usize = 96 << 20;
const MIN_WEIGHT: usize = OPEN_BYTES / 512;

/// A layout, and the file that it belongs to.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    pub id: FileId,
    pub header: Header,
}

#[derive(Clone, Copy)]
struct Entry {
    /// New for each swap, so that an open layout is never taken for its successor.
    serial: u64,
    /// Read on first use, so that mounting costs no seek for each layout.
    header: Option<Header>,
}

pub struct Store {
    pub(super) disk: Disk,
    entries: DashMap<FileId, Entry>,
    open: BoundedCache<(FileId, u64), Arc<Layout>>,
    /// Those inside replacements, by the version of the file.
    embedded: BoundedCache<(FileId, Stamp), Arc<Layout>>,
    serials: AtomicU64,
    /// Held to change a layout's file and its entry as one.
    changes: Mutex<()>,
}

impl Store {
    /// Opens or creates the store at `path` from `parent`, and locks it.
    pub fn open(parent: BorrowedFd, path: &Path) -> Result<Self, OpenError> {
        Self::new(Disk::claim(parent, path)?)
    }

    /// Opens a store that a daemon may be using, to read it only.
    pub fn inspect(parent: BorrowedFd, path: &Path) -> Result<Self, OpenError> {
        Self::new(Disk::inspect(parent, path)?)
    }

    fn new(disk: Disk) -> Result<Self, OpenError> {
        let names = disk.names()?;
        let weigh = |layout: &Arc<Layout>| layout.heap_bytes().max(MIN_WEIGHT);
        let ids = names.iter().filter_map(|name| id_of(name));
        Ok(Self {
            entries: ids.map(|id| (id, Entry { serial: 0, header: None })).collect(),
            disk,
            open: bounded(OPEN_BYTES, weigh),
            embedded: bounded(OPEN_BYTES, weigh),
            serials: AtomicU64::new(1),
            changes: Mutex::new(()),
        })
    }

    pub fn dir(&self) -> BorrowedFd<'_> {
        self.disk.dir()
    }

    /// Lets another daemon have the store. Nothing may write to it afterwards.
    pub fn close(&self) {
        let _changes = self.changes.lock();
        self.entries.clear();
        self.disk.unlock();
    }

    /// Opens the daemon's log for appending.
    pub fn open_log(&self) -> io::Result<File> {
        self.disk.open("colfs.log", OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND)
    }

    pub fn has(&self, id: FileId) -> bool {
        self.entries.contains_key(&id)
    }

    /// The layout that may serve this version of a file.
    pub fn serving(&self, id: FileId, stamp: &Stamp) -> Option<Arc<Layout>> {
        let entry = *self.entries.get(&id)?;
        if entry.header.is_some_and(|header| header.source != *stamp) {
            return None;
        }
        self.load(id, entry).filter(|layout| layout.header.source == *stamp)
    }

    /// The layout inside a file that has this `marker`.
    pub fn embedded(
        &self,
        file: &File,
        key: (FileId, Stamp),
        marker: &Marker,
    ) -> io::Result<Arc<Layout>> {
        self.embedded.get_or_insert_with(&key, || marker.open(file).map(Arc::new))
    }

    /// Lets go of deleted replacements, and so of their space. To be called about once a second.
    pub fn tick(&self) {
        let is_deleted =
            |layout: &Layout| layout.file.metadata().is_ok_and(|meta| meta.nlink() == 0);
        let open: Vec<_> = self.embedded.iter().collect();
        open.iter()
            .filter(|(_, layout)| is_deleted(layout))
            .for_each(|(key, _)| _ = self.embedded.remove(key));
    }

    /// A file's layout, whichever version it was made from.
    pub fn layout(&self, id: FileId) -> Option<Arc<Layout>> {
        let entry = *self.entries.get(&id)?;
        self.load(id, entry)
    }

    fn load(&self, id: FileId, entry: Entry) -> Option<Arc<Layout>> {
        let open = || self.disk.open(&name_of(id), OFlags::RDONLY).and_then(Layout::open);
        let layout = self.open.get_or_insert_with(&(id, entry.serial), || open().map(Arc::new));
        let layout = layout.inspect_err(|error| self.failed(id, entry.serial, error)).ok()?;
        if entry.header.is_none() {
            self.remember(id, entry.serial, layout.header);
        }
        Some(layout)
    }

    pub fn header(&self, id: FileId) -> Option<Header> {
        let entry = *self.entries.get(&id)?;
        entry.header.or_else(|| {
            let header = self.disk.open(&name_of(id), OFlags::RDONLY).and_then(|f| read_header(&f));
            let header = header.inspect_err(|error| self.failed(id, entry.serial, error)).ok()?;
            self.remember(id, entry.serial, header);
            Some(header)
        })
    }

    fn remember(&self, id: FileId, serial: u64, header: Header) {
        if let Some(mut entry) = self.entries.get_mut(&id).filter(|entry| entry.serial == serial) {
            entry.header = Some(header);
        }
    }

    pub fn summaries(&self) -> Vec<Summary> {
        let ids: Vec<FileId> = self.entries.iter().map(|entry| *entry.key()).collect();
        ids.into_iter().filter_map(|id| Some(Summary { id, header: self.header(id)? })).collect()
    }

    /// Swaps in a synced file, or with none, announces that the header was rewritten.
    pub(super) fn publish(
        &self,
        id: FileId,
        header: Header,
        draft: Option<&mut Draft>,
    ) -> io::Result<()> {
        let _changes = self.changes.lock();
        match draft {
            Some(draft) => draft.commit()?,
            None if !self.has(id) => return Ok(()),
            None => {}
        }
        let entry = Entry { serial: self.serials.fetch_add(1, Relaxed), header: Some(header) };
        if let Some(old) = self.entries.insert(id, entry) {
            self.open.remove(&(id, old.serial));
        }
        Ok(())
    }

    /// Deletes a file's layout, if it has one.
    pub fn retire(&self, id: FileId) {
        if !self.has(id) {
            return;
        }
        let _changes = self.changes.lock();
        if let Some((_, entry)) = self.entries.remove(&id) {
            self.open.remove(&(id, entry.serial));
            if let Err(error) = self.disk.remove(&name_of(id)) {
                warn!(layout = name_of(id), %error, "cannot delete a layout");
            }
        }
    }

    /// Stops using a layout that could not be read, unless it has been replaced already.
    pub fn report_failure(&self, id: FileId, layout: &Layout, error: &io::Error) {
        let entry = self.entries.get(&id).map(|entry| *entry).filter(|_| !layout.is_whole);
        if let Some(entry) = entry.filter(|entry| entry.header == Some(layout.header)) {
            self.failed(id, entry.serial, error);
        }
    }

    fn failed(&self, id: FileId, serial: u64, error: &io::Error) {
        let passing =
            matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM));
        let _changes = self.changes.lock();
        if passing || self.entries.remove_if(&id, |_, entry| entry.serial == serial).is_none() {
            return;
        }
        self.open.remove(&(id, serial));
        let name = name_of(id);
        warn!(layout = name, %error, "set a damaged layout aside; its source serves instead");
        // Its header stays as evidence, and its space is given back.
        let aside = format!("{name}{SET_ASIDE}");
        let file =
            self.disk.rename(&name, &aside).and_then(|()| self.disk.open(&aside, OFlags::WRONLY));
        let _ = file.and_then(|file| file.set_len(PAGE));
    }
}

pub(super) fn name_of(id: FileId) -> String {
    format!("{:x}-{:x}.layout", id.device, id.inode)
}

pub(super) fn id_of(name: &str) -> Option<FileId> {
    let (device, inode) = name.strip_suffix(".layout")?.split_once('-')?;
    let number = |hex| u64::from_str_radix(hex, 16).ok();
    Some(FileId { device: number(device)?, inode: number(inode)? })
}
