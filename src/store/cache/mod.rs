//! The column cache: pages of files on a network filesystem, kept in the store within the budget.
//!
//! Each source file has one *entry*, which is valid for one version of it. Once the cache is full, new
//! pages get in only by displacing colder ones, so a scan does not flush it. Pages that it lacks keep
//! a heat too, so those that are wanted again get in.

mod entry;
mod heat;
mod index;
mod pages;
#[cfg(test)]
mod tests;
mod upkeep;
mod victims;

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use colfs_plan::Budget;
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use self::entry::{Entry, Header, overhead};
use self::heat::{Clock, Heat};
use self::index::{Index, Key};
use self::victims::Victims;
use super::TableId;
use super::disk::StoreDir;
use crate::device::Client;
use crate::source::{FileVersion, SourceFile};

/// The options of `colfs mount` that steer the cache.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CacheSettings {
    /// A share is one of the size of the files that have entries.
    pub budget: Budget,
    /// An entry that goes unused this long is deleted.
    pub lifetime: Duration,
    /// It serves what it has, and takes nothing new.
    pub is_frozen: bool,
    /// The memory for its records, and as much again for bytes on their way from the source.
    pub memory: usize,
}

/// How full the cache is.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct CacheUsage {
    pub files: usize,
    pub bytes: u64,
}

/// The cache of one store.
pub(crate) struct ColumnCache {
    /// Held while any entry gains or loses pages. Reading held pages takes no lock.
    state: Mutex<State>,
    clock: Clock,
    /// The latest limit, for the clock.
    size: AtomicU64,
}

/// The entries, and the pages that are next to go.
struct State {
    /// `None` while the cache is not in use.
    settings: Option<CacheSettings>,
    index: Index,
    victims: Victims,
    /// The entries of earlier processes, until the cache is first used.
    unloaded: Vec<Key>,
    next_expiry: Instant,
}

/// The entry of one version of a file.
pub(crate) struct CachedPages {
    cache: Arc<ColumnCache>,
    key: Key,
    entry: Arc<Entry>,
}

/// Whether an entry is of the file that is now at its path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Likeness {
    Same,
    /// Only the bytes can tell. A FUSE source may give an unchanged file a new inode number.
    Renumbered,
    Changed,
}

fn likeness(stored: &FileVersion, now: &FileVersion, client: Client) -> Likeness {
    // A new ctime may be the only sign of a rewrite. Object stores have none, and repeat the mtime.
    let renumbered = FileVersion { inode: now.inode, ..*stored };
    match client {
        _ if stored == now => Likeness::Same,
        Client::Fuse if renumbered == *now => Likeness::Renumbered,
        _ => Likeness::Changed,
    }
}

impl ColumnCache {
    /// The cache in a store that has files with these `names`. It reads none of them yet.
    pub(super) fn new(disk: Arc<StoreDir>, names: &[String]) -> Self {
        let state = State {
            settings: None,
            index: Index::new(disk),
            victims: Victims::default(),
            unloaded: names.iter().filter_map(|name| Key::named(name)).collect(),
            next_expiry: Instant::now(),
        };
        Self { state: state.into(), clock: Clock::default(), size: 0.into() }
    }

    /// Puts it to use. `saved` gives what [`Self::turnover`] was when earlier processes ended, and is
    /// called only if they have left entries.
    pub(crate) fn start(
        &self,
        settings: CacheSettings,
        saved: impl FnOnce() -> io::Result<u64>,
    ) -> io::Result<()> {
        let mut state = self.state.lock();
        if !state.unloaded.is_empty() {
            self.clock.turnover.store(saved()?, Relaxed);
        }
        state.settings = Some(settings);
        Ok(())
    }

    /// Its settings, if it is in use.
    pub(crate) fn settings(&self) -> Option<CacheSettings> {
        self.state.lock().settings
    }

    /// How far reads have aged its heats. The next process has to go on from there.
    pub(crate) fn turnover(&self) -> u64 {
        self.clock.turnover.load(Relaxed)
    }

    /// Ends all changes to it, so that another daemon can have the store.
    pub(super) fn close(&self) {
        self.state.lock().settings = None;
    }

    /// Locks the cache, if it is in use.
    fn lock(&self) -> Option<(MutexGuard<'_, State>, CacheSettings)> {
        let mut state = self.state.lock();
        let settings = state.settings?;
        if !state.unloaded.is_empty() {
            std::mem::take(&mut state.unloaded).into_iter().for_each(|key| state.index.load(key));
            self.limit_for(&state.index, settings, 0);
        }
        Some((state, settings))
    }

    /// The most space that the entries may take, with `more` bytes of source files among them.
    fn limit_for(&self, index: &Index, settings: CacheSettings, more: u64) -> u64 {
        let budget = match settings.budget {
            Budget::Share(share) => (share * (index.source_bytes + more) as f64) as u64,
            Budget::Total(bytes) => bytes,
        };
        let available = index.disk.spare_bytes().unwrap_or(0) + i128::from(index.bytes);
        let limit = available.clamp(0, budget.into()) as u64;
        self.size.store(limit, Relaxed);
        limit
    }

    /// The entry for one version of a `file`, which is made if there is room. If only the
    /// bytes can tell whether the present entry is of it, `is_alike` has to compare some.
    pub(crate) fn open(
        self: &Arc<Self>,
        file: &SourceFile,
        table: TableId,
        client: Client,
        is_alike: impl FnOnce(&CachedPages) -> io::Result<bool>,
    ) -> Option<CachedPages> {
        let (key, header, version) = (Key::of(&file.path), Header::new(file, table), file.version);
        let pages = |entry| CachedPages { cache: self.clone(), key, entry };
        let (mut state, settings) = self.lock()?;
        if let Some(record) = state.index.records.get_mut(&key) {
            record.last_used = SystemTime::now();
            match likeness(&record.header.source, &version, client) {
                Likeness::Same => return state.index.open(key).map(pages),
                Likeness::Renumbered => {
                    let old = pages(state.index.open(key)?);
                    let is_alike = MutexGuard::unlocked(&mut state, || is_alike(&old)).ok()?;
                    if !state.index.has(key, &old.entry) || state.settings.is_none() {
                        return None;
                    }
                    if is_alike && old.entry.restamp(&state.index.disk, &header).is_ok() {
                        state.index.records.get_mut(&key)?.header = header;
                        return Some(old);
                    }
                }
                Likeness::Changed => {}
            }
            state.index.remove(key);
        }
        let limit = self.limit_for(&state.index, settings, version.size);
        let tables = overhead(version.size);
        let has_room =
            !settings.is_frozen && tables < limit / 2 && state.make_room(tables, Heat::MAX, limit);
        has_room.then(|| state.index.create(key, header).map(pages))?
    }

    /// Whether the file at `path` has an entry, of any version.
    pub(crate) fn knows(&self, path: &Path) -> bool {
        self.lock().is_some_and(|(state, _)| state.index.records.contains_key(&Key::of(path)))
    }

    /// Whether such an entry holds all of `pages`. It does not wait for a cache that is busy.
    pub(crate) fn may_hold(&self, path: &Path, pages: &Range<u64>) -> bool {
        let entry = self.state.try_lock().and_then(|mut state| state.index.open(Key::of(path)));
        entry.is_some_and(|entry| entry.holds(pages))
    }

    /// What each table has in it.
    pub(crate) fn usage(&self) -> HashMap<TableId, CacheUsage> {
        let mut tables = HashMap::<_, CacheUsage>::new();
        for record in self.lock().iter().flat_map(|(state, _)| state.index.records.values()) {
            let usage = tables.entry(record.header.table).or_default();
            (usage.files, usage.bytes) = (usage.files + 1, usage.bytes + record.bytes);
        }
        tables
    }

    /// The share of its files that it has room for, if they come to at least `source_bytes`.
    pub(crate) fn share(&self, source_bytes: u64) -> f64 {
        self.lock().map_or(0.0, |(state, settings)| {
            settings.budget.share_of(source_bytes.max(state.index.source_bytes) as f64)
        })
    }

    /// Whether it would take `bytes` that are worth so many `reads`.
    pub(crate) fn would_take(&self, bytes: u64, reads: f64) -> bool {
        self.lock().is_some_and(|(mut state, settings)| {
            let State { index, victims, .. } = &mut *state;
            index.bytes + bytes <= self.limit_for(index, settings, 0)
                || victims.coldest(index).is_some_and(|heat| self.clock.heat(reads).displaces(heat))
        })
    }
}

impl State {
    /// Evicts pages that `heat` displaces until `bytes` more fit the `limit`. Returns whether they do.
    fn make_room(&mut self, bytes: u64, heat: Heat, limit: u64) -> bool {
        while self.index.bytes + bytes > limit {
            if !self.victims.coldest(&mut self.index).is_some_and(|cold| heat.displaces(cold)) {
                return false;
            }
            self.victims.evict_next(&mut self.index);
        }
        true
    }
}
