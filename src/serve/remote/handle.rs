//! Reads one remote file, from the cache where it can and otherwise from pieces.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use colfs_format::{Chunk, PAGE, Unmapped};
use colfs_system::read_range;
use rangemap::RangeSet;

use super::file::RemoteFile;
use super::staging::MIN_WEIGHT;
use super::{Remote, ahead};
use crate::source::{FileMap, MapResult, Source};
use crate::store::CachedPages;

/// A file is served unchanged if its map takes more than this beyond the footer.
const QUICK_BYTES: u64 = 16 << 20;

/// One version of a remote file, as someone who has it open reads it.
#[derive(Clone)]
pub(crate) struct RemoteHandle {
    pub(super) remote: Arc<Remote>,
    pub(super) file: Arc<RemoteFile>,
    /// The source's file as it was opened.
    pub(super) own: Arc<File>,
    pub(super) is_closed: Arc<AtomicBool>,
}

/// What a read has asked of the source, for itself and ahead.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Traffic {
    pub requests: u64,
    pub bytes: u64,
}

impl Traffic {
    /// Counts a request for so many `bytes`.
    pub(crate) fn add(&mut self, bytes: u64) {
        (self.requests, self.bytes) = (self.requests + 1, self.bytes + bytes);
    }

    /// About how much of the room for pieces it takes.
    pub(in crate::serve) fn memory(&self) -> u64 {
        self.bytes.max(self.requests * MIN_WEIGHT as u64)
    }
}

impl RemoteHandle {
    /// Calls off the prefetches that have not begun.
    pub(crate) fn close(&self) {
        self.is_closed.store(true, Relaxed);
    }

    /// Whether the file may have been changed through the mount.
    pub(crate) fn is_discarded(&self) -> bool {
        self.file.is_discarded.load(Relaxed)
    }

    /// The file's entry in the cache, if it has one.
    pub(crate) fn cached(&self) -> Option<&CachedPages> {
        self.file.cached()
    }

    /// The pages that hold `bytes`, as far as the file goes.
    pub(crate) fn pages(&self, bytes: &Range<u64>) -> Range<u64> {
        self.file.pages(bytes)
    }

    /// How many reads one of a chunk of this `size` counts for. A small chunk saves a whole request
    /// for little space.
    pub(crate) fn worth(&self, size: u64) -> f64 {
        worth(self.remote.link.model().request_price(), size)
    }

    /// Returns the worth of each of `pages`, by where it starts. That goes by its smallest chunk, or in
    /// a file without a map, by the length of `pages`.
    pub(super) fn worths(&self, pages: &Range<u64>) -> impl Fn(u64) -> f64 + use<'_> {
        let (price, length) = (self.remote.link.model().request_price(), pages.end - pages.start);
        move |start| {
            let smallest = |map: &Arc<FileMap>| {
                map.overlapping(&(start..start + PAGE)).iter().map(Chunk::size).min().unwrap_or(0)
            };
            worth(price, self.file.map.get().map_or(length, smallest))
        }
    }

    /// Reads `bytes`. If the cache lacks any, what `ahead` gives is requested too. Returns
    /// where in `buffer` they lie, or `None` if a request failed.
    pub(crate) fn read(
        &self,
        bytes: &Range<u64>,
        ahead: impl FnOnce() -> Vec<Range<u64>>,
        buffer: &mut Vec<u8>,
        traffic: &mut Traffic,
    ) -> Option<Range<usize>> {
        let pages = self.pages(bytes);
        let within =
            |run: &Range<u64>| (run.start - pages.start) as usize..(run.end - pages.start) as usize;
        buffer.resize(buffer.len().max(within(&pages).end), 0);
        *self.file.last_read.lock() = Instant::now();
        let read_cached = |run: &Range<u64>, buffer: &mut [u8]| {
            self.cached().is_some_and(|cached| cached.read(run, &mut buffer[within(run)]))
        };
        self.cached().inspect(|cached| cached.note_read(&pages, self.worths(&pages)));
        if read_cached(&pages, buffer) {
            return Some(within(bytes));
        }
        let awaited = self.request(std::slice::from_ref(&pages), &ahead(), traffic);
        let coming = RangeSet::from_iter(awaited.iter().map(|(run, _)| run.clone()));
        coming.gaps(&pages).all(|run| read_cached(&run, buffer)).then_some(())?;
        for (run, piece) in &awaited {
            self.fetch(piece);
            let data = piece.wait(run)?;
            buffer[within(run)].copy_from_slice(data);
            // The cache may have turned it down while nobody had asked for it.
            self.cached().inspect(|cached| _ = cached.offer(run, data));
        }
        Some(within(bytes))
    }

    /// Fetches those of `ranges` that the cache lacks, and offers them to it. Returns whether all came.
    pub(crate) fn fill(&self, ranges: &[Range<u64>], traffic: &mut Traffic) -> bool {
        self.request(ranges, &[], traffic).iter().all(|(run, piece)| {
            self.fetch(piece);
            let data = piece.wait(run);
            self.cached().zip(data).inspect(|(cached, data)| _ = cached.offer(run, data));
            data.is_some()
        })
    }

    /// The file's map. A file that proves to have none leaves the cache.
    pub(crate) fn map(&self, source: &Source, traffic: &mut Traffic) -> MapResult {
        let (found, mut of_groups) = (&self.file.found, Traffic::default());
        let read = |bytes: Range<u64>| {
            let ahead = || Vec::from_iter(ahead::of_tail(&bytes, found.version.size));
            let mut buffer = Vec::new();
            match self.read(&bytes, ahead, &mut buffer, traffic) {
                Some(place) => Ok(buffer[place].to_vec()),
                None => read_range(&self.own, bytes),
            }
        };
        let is_quick = |needs: &[Range<u64>]| {
            let is_quick =
                needs.iter().map(|need| need.end - need.start).sum::<u64>() <= QUICK_BYTES;
            is_quick.then(|| self.request(&[], needs, &mut of_groups)).is_some()
        };
        let map = source.map_remote_if(found, read, is_quick);
        match &map {
            Ok(map) => _ = self.file.map.set(map.clone()),
            Err(Unmapped::Unreadable(_)) => {}
            Err(_) => self.cached().into_iter().for_each(CachedPages::discard),
        }
        traffic.requests += of_groups.requests;
        traffic.bytes += of_groups.bytes;
        map
    }
}

fn worth(request_price: u64, chunk_size: u64) -> f64 {
    1.0 + request_price as f64 / chunk_size.max(PAGE) as f64
}
