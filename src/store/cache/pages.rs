//! Reads the cached pages of one file, and adds to them.

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use tracing::debug;

use super::entry::space;
use super::{CacheSettings, CachedPages, ColumnCache, State};
use crate::store::is_damage;

/// Its methods take ranges that start on a page, and end on one or at the end of the file. A failure
/// of the store only ever makes pages seem absent.
impl CachedPages {
    /// Whether the cache still has this entry, rather than a later one or none.
    pub(crate) fn is_current(&self) -> bool {
        self.cache.lock().is_some_and(|(state, _)| state.index.has(self.key, &self.entry))
    }

    /// Deletes this entry, unless the cache has another by now.
    pub(crate) fn discard(&self) {
        self.change(|state, _| {
            state.index.remove(self.key);
            Ok(())
        });
    }

    /// The runs of `pages` that it holds.
    pub(crate) fn held(&self, pages: &Range<u64>) -> Vec<Range<u64>> {
        self.entry.held(pages).unwrap_or_default()
    }

    /// Whether it holds all of `pages`.
    pub(crate) fn holds(&self, pages: &Range<u64>) -> bool {
        self.entry.holds(pages)
    }

    /// Fills `buffer` with `pages`, and returns whether it could.
    pub(crate) fn read(&self, pages: &Range<u64>, buffer: &mut [u8]) -> bool {
        self.entry.read(pages, buffer).unwrap_or_else(|error| {
            // A page that is evicted during a read looks damaged too, and so does one that was being
            // written when the machine failed.
            debug!(%error, "cannot read cached pages");
            self.change(|state, _| {
                if is_damage(&error) {
                    for run in self.entry.held(pages)? {
                        state.index.evict(self.key, &self.entry, &run)?;
                    }
                }
                Ok(())
            });
            false
        })
    }

    /// Notes a read of `pages`. `worth` tells what it counts for, by where a page starts.
    pub(crate) fn note_read(&self, pages: &Range<u64>, worth: impl Fn(u64) -> f64) {
        let ColumnCache { clock, size, .. } = &*self.cache;
        clock.advance(pages.end - pages.start, size.load(Relaxed));
        let _ = self.entry.reheat(pages, |page, heat| heat.plus(clock.heat(worth(page))));
    }

    /// Makes each of `pages` at least as hot as the `reads` that are expected of it would.
    pub(crate) fn expect(&self, pages: &Range<u64>, reads: impl Fn(u64) -> f64) {
        let _ = self.entry.reheat(pages, |page, heat| heat.max(self.cache.clock.heat(reads(page))));
    }

    /// Stores those of `pages` that there is room for, or that displace colder ones. `data` has their
    /// bytes. Returns whether it now holds them all.
    pub(crate) fn offer(&self, pages: &Range<u64>, data: &[u8]) -> bool {
        let stored = self.change(|state, settings| {
            let mut has_all = true;
            for (run, heat) in self.entry.runs(pages, false)? {
                let limit = self.cache.limit_for(&state.index, settings, 0);
                if settings.is_frozen || !state.make_room(space(&run), heat, limit) {
                    has_all = false;
                    continue;
                }
                let within = (run.start - pages.start) as usize..(run.end - pages.start) as usize;
                self.entry.put(&state.index.disk, &run, &data[within])?;
                state.index.resize(self.key, space(&run) as i64);
            }
            Ok(has_all)
        });
        // Making room for one run may have evicted another.
        stored == Some(true) && self.holds(pages)
    }

    /// Runs `change` with the cache locked, if this entry is still in it. A failure deletes the entry.
    fn change<T>(
        &self,
        change: impl FnOnce(&mut State, CacheSettings) -> io::Result<T>,
    ) -> Option<T> {
        let (mut state, settings) = self.cache.lock()?;
        let changed =
            state.index.has(self.key, &self.entry).then(|| change(&mut state, settings))?;
        changed.inspect_err(|error| state.index.give_up(self.key, error)).ok()
    }
}
