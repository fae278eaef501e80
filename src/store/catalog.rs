//! The layouts in a store, and the atomic swap between them.
//!
//! Every read looks its layout up here, so a swap reaches open handles at once. A layout serves
//! only the exact file version in its header, so it is harmless for a read to get one that was just
//! replaced or removed.

use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use colfs_format::PAGE;
use dashmap::DashMap;
use parking_lot::Mutex;
use rustix::fs::OFlags;
use tracing::warn;

use super::disk::{SET_ASIDE, StoreDir, TempFile};
use super::group::{Group, Roster};
use super::header::member_bytes;
use super::layout::read_header;
use super::{ColumnCache, GroupId, Header, Layout, Member, OpenError, is_damage};
use crate::cache::{BoundedCache, bounded};
use crate::memory::MemoryLimits;
use crate::source::{FileId, FileVersion};

/// The least memory that an open layout counts for in the cache. This also bounds the number of
/// open descriptors.
const MIN_WEIGHT: usize = 128 << 10;
/// A layout that could not be read is not used for this long, and twice as long after each further
/// failure. A bad sector would otherwise delay every read that the source could serve.
const RETRY_DELAY: Duration = Duration::from_secs(1);
/// How many times `RETRY_DELAY` may double, so that a layout is always tried again.
const MAX_DOUBLINGS: u32 = 10;

/// A layout's header, and the source file that the layout belongs to.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Summary {
    pub id: FileId,
    pub header: Header,
    /// The group that has it, unless it is a file of its own.
    pub group: Option<GroupId>,
}

impl Summary {
    /// The space that it takes in the store.
    pub(crate) fn bytes(&self) -> u64 {
        match self.group {
            Some(_) => member_bytes(self.header.extents.into(), self.header.pages.into()),
            None => self.header.file_bytes(),
        }
    }
}

/// What the store keeps in memory about each layout, whether or not it is open.
#[derive(Clone, Copy)]
struct Entry {
    /// Changes with each swap, so that a cached open layout is never mistaken for its successor.
    serial: u64,
    /// Read on first use, so that mounting costs no seek for each layout.
    header: Option<Header>,
    /// How often reading it has failed, and when it may serve again.
    failures: Option<(u32, Instant)>,
    /// Its place in a group, unless it is a file of its own.
    member: Option<Member>,
}

impl Entry {
    /// The name of the file in the store that has it.
    fn name(&self, id: FileId) -> String {
        self.member.map_or_else(|| name_of(id), |member| member.group.name())
    }
}

/// The key of an open layout in the cache.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key {
    /// A layout file in the store, identified by the `serial` of its entry.
    Stored(FileId, u64),
    /// The layout inside this version of a replacement (a file reordered in place).
    Embedded(FileId, FileVersion),
    Group(GroupId),
}

/// What the cache holds under a key.
#[derive(Clone)]
enum Open {
    Layout(Arc<Layout>),
    Group(Arc<Group>),
}

impl Open {
    /// The layout itself, or that of this `member` of the group.
    fn layout(self, member: Option<Member>) -> io::Result<Arc<Layout>> {
        match self {
            Self::Layout(layout) => Ok(layout),
            Self::Group(group) => group.member(member.map_or(0, |member| member.number)),
        }
    }
}

/// An open store: the catalog of its layouts, and its saved state.
pub struct Store {
    /// The store's directory.
    pub(super) disk: Arc<StoreDir>,
    /// What is kept of the files on network filesystems.
    pub(crate) cache: Arc<ColumnCache>,
    entries: DashMap<FileId, Entry>,
    /// Every group that has a file in the store.
    pub(super) rosters: DashMap<GroupId, Roster>,
    open: BoundedCache<Key, Open>,
    serials: AtomicU64,
    /// Held while a layout's file and its entry are changed, so that the two stay in step.
    changes: Mutex<()>,
    /// Held while the space of groups is given back.
    pub(super) sweeping: Mutex<()>,
}

impl Store {
    /// Opens or creates the store at `path` from `parent`, and locks it.
    pub fn open(parent: BorrowedFd, path: &Path) -> Result<Self, OpenError> {
        Self::in_dir(StoreDir::claim(parent, path)?.0)
    }

    /// The store in a directory that is locked already.
    pub(crate) fn in_dir(disk: StoreDir) -> Result<Self, OpenError> {
        let store = Self::new(disk)?;
        store.enrol_all(store.disk.names()?.iter().filter_map(|name| GroupId::of(name)).collect());
        Ok(store)
    }

    /// Opens a store that a daemon may be using, to read it only.
    pub(crate) fn inspect(parent: BorrowedFd, path: &Path) -> Result<Self, OpenError> {
        Self::new(StoreDir::inspect(parent, path)?)
    }

    fn new(disk: StoreDir) -> Result<Self, OpenError> {
        let (names, disk) = (disk.names()?, Arc::new(disk));
        let ids = names.iter().filter_map(|name| id_of(name));
        Ok(Self {
            entries: ids
                .map(|id| (id, Entry { serial: 0, header: None, failures: None, member: None }))
                .collect(),
            cache: ColumnCache::new(disk.clone(), &names).into(),
            disk,
            rosters: DashMap::new(),
            open: layout_cache(&MemoryLimits::default()),
            serials: AtomicU64::new(1),
            changes: Mutex::new(()),
            sweeping: Mutex::new(()),
        })
    }

    /// Replaces the cache of open layouts with an empty one that stays within `limits`.
    pub(crate) fn limit_memory(&mut self, limits: &MemoryLimits) {
        self.open = layout_cache(limits);
    }

    /// Whether it has a layout for any file on this device.
    pub(crate) fn has_layouts_on(&self, device: u64) -> bool {
        self.entries.iter().any(|entry| entry.key().device == device)
    }

    /// The descriptor of the store's directory.
    pub fn dir(&self) -> BorrowedFd<'_> {
        self.disk.dir()
    }

    /// Unlocks the store for another daemon. Nothing may write to it afterwards.
    pub(crate) fn close(&self) {
        let _changes = self.changes.lock();
        self.entries.clear();
        self.rosters.clear();
        self.cache.close();
        self.disk.unlock();
    }

    /// Signals to later daemons that this one goes on serving the source without the store. Call it
    /// before `close`.
    pub(crate) fn linger(&self) -> io::Result<()> {
        self.disk.linger()
    }

    /// Whether this daemon still holds the store's lock, and so may write to it.
    pub(crate) fn is_open(&self) -> bool {
        self.disk.is_locked()
    }

    /// Sets the free space that the store leaves on its filesystem, or with `None`, the default.
    pub(crate) fn set_min_free(&self, min_free: Option<colfs_plan::Budget>) {
        *self.disk.min_free.lock() = min_free;
    }

    /// How many bytes less than that are free.
    pub(crate) fn shortfall(&self) -> io::Result<u64> {
        Ok((-self.disk.spare_bytes()?).clamp(0, u64::MAX.into()) as u64)
    }

    /// The free space of the store's filesystem, its reserve included.
    pub(crate) fn free_bytes(&self) -> io::Result<u64> {
        let stat = rustix::fs::fstatvfs(self.disk.dir())?;
        Ok(stat.f_bavail * stat.f_frsize)
    }

    /// Whether the store has a layout for any version of this file.
    pub(crate) fn has(&self, id: FileId) -> bool {
        self.entries.contains_key(&id)
    }

    /// Whether the store has no layout at all.
    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// A file's place in a group and its header there, if it is a member of one.
    pub(crate) fn member(&self, id: FileId) -> Option<(Member, Header)> {
        self.entry(id).and_then(|entry| entry.member.zip(entry.header))
    }

    /// The layout that may serve this version of a file. A member's does only if its group is open
    /// already, since opening that would cost a reader of one file more than it saves.
    pub(crate) fn serving(&self, id: FileId, version: &FileVersion) -> Option<Arc<Layout>> {
        let is_open = |member: Member| self.open.contains_key(&Key::Group(member.group));
        self.entry(id)?.member.is_none_or(is_open).then(|| self.open_serving(id, version))?
    }

    /// Like `serving`, but opens the file's group if it has one.
    pub(crate) fn open_serving(&self, id: FileId, version: &FileVersion) -> Option<Arc<Layout>> {
        let entry = *self.entries.get(&id)?;
        if entry.header.is_some_and(|header| header.source != *version)
            || entry.failures.is_some_and(|(_, until)| Instant::now() < until)
        {
            return None;
        }
        // An error here has already been logged, and the read falls back to the source.
        self.load(id, entry).ok()?.filter(|layout| layout.header.source == *version)
    }

    /// The layout inside this version of a replacement, from the cache or else from `open`.
    pub(crate) fn embedded(
        &self,
        (id, version): (FileId, FileVersion),
        open: impl FnOnce() -> io::Result<Layout>,
    ) -> io::Result<Arc<Layout>> {
        let open = || open().map(|layout| Open::Layout(layout.into()));
        self.open.get_or_insert_with(&Key::Embedded(id, version), open)?.layout(None)
    }

    /// Closes replacements that were deleted, to free their disk space. Call it about once a
    /// second.
    pub(crate) fn tick(&self) {
        let is_deleted = |open: &Open| matches!(open, Open::Layout(l) if l.file.metadata().is_ok_and(|meta| meta.nlink() == 0));
        let embedded = self.open.iter().filter(|(key, _)| matches!(key, Key::Embedded(..)));
        for (key, _) in Vec::from_iter(embedded).iter().filter(|(_, layout)| is_deleted(layout)) {
            self.open.remove(key);
        }
    }

    /// A file's layout, whichever version it was made from. A damaged one is set aside.
    pub fn layout(&self, id: FileId) -> io::Result<Option<Arc<Layout>>> {
        self.entry(id).map_or(Ok(None), |entry| self.load(id, entry))
    }

    fn entry(&self, id: FileId) -> Option<Entry> {
        self.entries.get(&id).map(|entry| *entry)
    }

    fn load(&self, id: FileId, entry: Entry) -> io::Result<Option<Arc<Layout>>> {
        let open = || {
            let file = self.disk.open(&entry.name(id), OFlags::RDONLY)?;
            io::Result::Ok(match entry.member {
                Some(member) => Open::Group(Group::open(member.group, file)?.into()),
                None => Open::Layout(Layout::open(file)?.into()),
            })
        };
        let key = entry.member.map_or(Key::Stored(id, entry.serial), |m| Key::Group(m.group));
        match self.open.get_or_insert_with(&key, open).and_then(|open| open.layout(entry.member)) {
            Ok(layout) => {
                if entry.header.is_none() {
                    self.remember(id, entry.serial, layout.header);
                }
                Ok(Some(layout))
            }
            Err(error) if self.failed(id, entry.serial, &error) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The header of a file's layout. A damaged one is set aside.
    pub fn header(&self, id: FileId) -> io::Result<Option<Header>> {
        let Some(entry) = self.entry(id) else { return Ok(None) };
        if entry.header.is_some() {
            return Ok(entry.header);
        }
        match self.disk.open(&name_of(id), OFlags::RDONLY).and_then(|file| read_header(&file)) {
            Ok(header) => {
                self.remember(id, entry.serial, header);
                Ok(Some(header))
            }
            Err(error) if self.failed(id, entry.serial, &error) => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn remember(&self, id: FileId, serial: u64, header: Header) {
        if let Some(mut entry) = self.entries.get_mut(&id).filter(|entry| entry.serial == serial) {
            entry.header = Some(header);
        }
    }

    /// Every layout, or the error that kept its header from being read.
    pub(crate) fn summaries(&self) -> Vec<io::Result<Summary>> {
        let ids: Vec<FileId> = self.entries.iter().map(|entry| *entry.key()).collect();
        let summary = |id| {
            let group = self.member(id).map(|(member, _)| member.group);
            Ok(self.header(id)?.map(|header| Summary { id, header, group }))
        };
        ids.into_iter().map(summary).filter_map(Result::transpose).collect()
    }

    /// Puts a layout into use. `temp` is its new, synced file, or `None` if only the header of the
    /// existing file was rewritten.
    pub(super) fn publish(
        &self,
        id: FileId,
        header: Header,
        temp: Option<&mut TempFile>,
    ) -> io::Result<()> {
        let _changes = self.changes.lock();
        match (temp, self.entry(id)) {
            (Some(temp), _) => temp.commit()?,
            (None, None) => return Ok(()),
            (None, Some(entry @ Entry { member: Some(member), .. })) => {
                self.entries.insert(id, Entry { header: Some(header), ..entry });
                self.open.remove(&Key::Group(member.group));
                return Ok(());
            }
            (None, Some(_)) => {}
        }
        self.replace(id, header, None);
        Ok(())
    }

    /// Gives a group's new, synced file its name.
    pub(super) fn commit(&self, temp: &mut TempFile) -> io::Result<()> {
        let _changes = self.changes.lock();
        temp.commit()
    }

    /// Puts a member of a committed group into use, and deletes the file's own layout if it had one.
    pub(super) fn publish_member(&self, id: FileId, header: Header, member: Member) {
        let _changes = self.changes.lock();
        if self.replace(id, header, Some(member)).is_some_and(|old| old.member.is_none())
            && let Err(error) = self.disk.remove(&name_of(id))
        {
            warn!(layout = name_of(id), %error, "cannot delete a layout; the next mount will");
        }
    }

    /// Gives a file a new entry, and returns its old one.
    fn replace(&self, id: FileId, header: Header, member: Option<Member>) -> Option<Entry> {
        let serial = self.serials.fetch_add(1, Relaxed);
        let entry = Entry { serial, header: Some(header), failures: None, member };
        self.entries.insert(id, entry).inspect(|old| self.release(id, old))
    }

    /// Lets go of what an entry held, once it has been removed.
    fn release(&self, id: FileId, entry: &Entry) {
        match entry.member {
            Some(member) => self.vacate(member),
            None => drop(self.open.remove(&Key::Stored(id, entry.serial))),
        }
    }

    /// Takes a whole group out of use.
    pub(super) fn forget_group(&self, group: GroupId) {
        if self.rosters.remove(&group).is_some_and(|(_, roster)| roster.present > 0) {
            self.entries.retain(|_, entry| entry.member.is_none_or(|m| m.group != group));
        }
        self.open.remove(&Key::Group(group));
    }

    /// Deletes a file's layout, if it has one. If that fails, it can be tried again. A member's pages
    /// stay until `sweep_groups`.
    pub(crate) fn delete(&self, id: FileId) -> io::Result<()> {
        if !self.has(id) {
            return Ok(());
        }
        let _changes = self.changes.lock();
        if let Some(entry) = self.entry(id) {
            if entry.member.is_none() {
                self.disk.remove(&name_of(id))?;
            }
            self.entries.remove(&id).inspect(|(_, entry)| self.release(id, entry));
        }
        Ok(())
    }

    /// Stops a file's layout from ever serving again, and deletes it if that can be done.
    pub(crate) fn retire(&self, id: FileId) {
        if let Err(error) = self.delete(id) {
            warn!(layout = name_of(id), %error, "cannot delete a layout; the next mount will");
            self.entries.remove(&id);
        }
    }

    /// Handles a failed read of `layout` as `failed` does, unless it has been replaced already.
    pub(crate) fn report_failure(&self, id: FileId, layout: &Layout, error: &io::Error) {
        let place = (Some(layout.header), layout.group.as_ref().map(|&(member, _)| member));
        if let Some(entry) = self.entry(id).filter(|entry| (entry.header, entry.member) == place) {
            self.failed(id, entry.serial, error);
        }
    }

    /// Sets a layout aside if it is damaged, forgets it if its file is missing, and suspends it for
    /// a while after any other error. Returns whether it is gone for good.
    fn failed(&self, id: FileId, serial: u64, error: &io::Error) -> bool {
        let Some(entry) = self.entry(id).filter(|entry| entry.serial == serial) else {
            return true;
        };
        let (name, is_missing) = (entry.name(id), error.kind() == io::ErrorKind::NotFound);
        if !is_damage(error) && !is_missing {
            let now = Instant::now();
            if let Some(mut entry) = self.entries.get_mut(&id).filter(|e| e.serial == serial)
                && let (count, until) = entry.failures.unwrap_or((0, now))
                && until <= now
            {
                entry.failures =
                    Some((count + 1, now + RETRY_DELAY * (1 << count.min(MAX_DOUBLINGS))));
                warn!(layout = name, %error, "cannot read a layout; its source serves for a while");
            }
            return false;
        }
        let _changes = self.changes.lock();
        if self.entries.remove_if(&id, |_, entry| entry.serial == serial).is_none() {
            return true;
        }
        match entry.member {
            Some(member) => self.forget_group(member.group),
            None => self.release(id, &entry),
        }
        if is_missing {
            warn!(layout = name, "a layout has been deleted; its source serves instead");
        } else {
            self.set_aside(&name, error);
        }
        true
    }

    /// Renames the damaged file `name`. Its first page stays as evidence, and the rest is freed.
    pub(super) fn set_aside(&self, name: &str, error: &io::Error) {
        warn!(layout = name, %error, "set a damaged layout aside; its source serves instead");
        let aside = format!("{name}{SET_ASIDE}");
        let file =
            self.disk.rename(name, &aside).and_then(|()| self.disk.open(&aside, OFlags::WRONLY));
        if let Err(error) = file.and_then(|file| file.set_len(PAGE)) {
            warn!(layout = name, %error, "cannot give a damaged layout's space back");
        }
    }
}

fn layout_cache(limits: &MemoryLimits) -> BoundedCache<Key, Open> {
    bounded(limits.layouts, |open| match open {
        Open::Layout(layout) => layout.heap_bytes().max(MIN_WEIGHT),
        Open::Group(group) => group.heap_bytes().max(MIN_WEIGHT),
    })
}

/// The name in the store of a source file's layout: `DEVICE-INODE.layout`, in hexadecimal.
pub(super) fn name_of(id: FileId) -> String {
    format!("{:x}-{:x}.layout", id.device, id.inode)
}

/// The source file that a layout's name refers to, or `None` for any other name.
pub(super) fn id_of(name: &str) -> Option<FileId> {
    let (device, inode) = name.strip_suffix(".layout")?.split_once('-')?;
    let number = |hex| u64::from_str_radix(hex, 16).ok();
    Some(FileId { device: number(device)?, inode: number(inode)? })
}
