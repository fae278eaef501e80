//! Removes the entries of the cache that are no longer wanted.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use colfs_plan::Budget;

use super::entry::overhead;
use super::heat::Heat;
use super::index::Key;
use super::{CacheSettings, ColumnCache, State};
use crate::store::TableId;

/// About the memory that the record of an entry takes.
const RECORD_BYTES: usize = 384;
/// How often unused entries are looked for.
const EXPIRY_INTERVAL: Duration = Duration::from_secs(10);
/// A file that was found to be there is looked for again once it has gone unused this many times as long.
const DOUBT_GROWTH: u32 = 4;

impl ColumnCache {
    /// Deletes the entry of the file at `path`.
    pub(crate) fn discard(&self, path: &Path) {
        let key = Key::of(path);
        if let Some((mut state, _)) = self.lock()
            && state.index.records.contains_key(&key)
        {
            state.index.remove(key);
        }
    }

    /// Deletes the entries of a table's files.
    pub(crate) fn discard_table(&self, table: TableId) {
        if let Some((mut state, _)) = self.lock() {
            let own = state.index.records.iter().filter(|(_, record)| record.header.table == table);
            for key in Vec::from_iter(own.map(|(&key, _)| key)) {
                state.index.remove(key);
            }
        }
    }

    /// Deletes what earlier processes left, for a mount that has no use for it.
    pub(crate) fn clear(&self) {
        let State { index, unloaded, .. } = &mut *self.state.lock();
        unloaded.drain(..).for_each(|key| index.remove(key));
    }

    /// Keeps to the limits on space, memory and age. Call it about once a second.
    pub(crate) fn tend(&self) {
        let Some((mut state, settings)) = self.lock() else { return };
        if state.index.records.is_empty() || settings.is_frozen {
            return;
        }
        let limit = self.limit_for(&state.index, settings, 0);
        let fits = state.make_room(0, Heat::MAX, limit);
        if !fits || state.next_expiry <= Instant::now() {
            state.expire(settings, limit);
        }
    }

    /// The paths of at `most` so many files that may have been deleted behind the mount: they have been
    /// `idle` that long, and others have come since. Each would go on adding to a budget that is a share.
    /// They are taken to be there unless they are discarded.
    pub(crate) fn doubted(&self, idle: Duration, most: usize) -> Vec<PathBuf> {
        let is_share = |settings: &CacheSettings| matches!(settings.budget, Budget::Share(_));
        let Some((mut state, _)) = self.lock().filter(|it| is_share(&it.1)) else {
            return Vec::new();
        };
        let (newest, now) = (state.index.last_created, SystemTime::now());
        let doubted = state.index.records.values_mut().filter_map(|record| {
            let unused = record.last_found.duration_since(record.last_used).unwrap_or_default();
            let since = now.duration_since(record.last_used).ok()?;
            let is_due = newest > record.last_found.max(record.last_used)
                && since > idle.max(DOUBT_GROWTH * unused);
            is_due.then(|| record.last_found = now).and_then(|()| record.header.path.clone())
        });
        doubted.take(most).collect()
    }
}

impl State {
    /// Deletes the entries that have gone unused for a lifetime. The least recently used go too, while
    /// there are too many for the memory, or their tables take half of the `limit`.
    fn expire(&mut self, settings: CacheSettings, limit: u64) {
        self.next_expiry = Instant::now() + EXPIRY_INTERVAL.min(settings.lifetime);
        let records = self.index.records.iter();
        let mut records =
            Vec::from_iter(records.map(|(&key, it)| (it.last_used, key, it.header.source.size)));
        records.sort_by_key(|&(last_used, ..)| std::cmp::Reverse(last_used));
        let mut tables = 0;
        for (newer, (last_used, key, size)) in records.into_iter().enumerate() {
            tables += overhead(size);
            let is_old = last_used.elapsed().is_ok_and(|age| age > settings.lifetime);
            if is_old || tables > limit / 2 || newer >= settings.memory / RECORD_BYTES {
                self.index.remove(key);
            }
        }
    }
}
