//! Puts the bytes of one read together from a source and its layout.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;

use colfs_format::whole_pages;
use colfs_plan::{CostModels, SeekModel};

use super::stats::TableCounters;
use super::{PrefetchPlan, Server, Side, Volume};
use crate::device::{PageCache, Run};
use crate::source::FileId;
use crate::store::Layout;

/// Whole pages of the source, and the offset of the copy to read them from, if any.
#[derive(Debug)]
pub struct Part {
    source: Range<u64>,
    copy: Option<u64>,
}

/// The places that one version of a file can be read from.
pub struct Copies<'a> {
    pub server: &'a Server,
    pub counters: &'a TableCounters,
    pub id: FileId,
    pub size: u64,
    pub source: &'a File,
    pub source_cache: PageCache,
    pub volume: &'a Volume,
    pub layout: Option<&'a Layout>,
}

impl Copies<'_> {
    /// The layout, if it is all that there is: `source` is then the replacement that holds it.
    pub fn whole(&self) -> Option<&Layout> {
        self.layout.filter(|layout| layout.is_whole)
    }

    /// The models to plan a sweep by. Without them nothing is prefetched, unless there is a layout,
    /// which was built for a device that seeks or at the operator's word.
    pub fn models(&self) -> Option<CostModels> {
        let known = self.server.volumes.models(self.volume);
        known.or_else(|| self.layout.map(|_| CostModels::same(SeekModel::hdd())))
    }

    /// Whether a miss can be told only afterwards, by how long the read took.
    pub fn hides_misses(&self) -> bool {
        self.layout.map_or(self.source_cache, |layout| layout.cache) == PageCache::Hidden
    }

    /// Whether the page cache is known to hold a range.
    pub fn holds(&self, side: Side, bytes: &Range<u64>) -> bool {
        let held = match (side, self.layout) {
            (Side::Layout, Some(layout)) => layout.cache.holds(&layout.file, bytes),
            _ if self.whole().is_some() => None,
            _ => self.source_cache.holds(self.source, &(bytes.start..bytes.end.min(self.size))),
        };
        held == Some(true)
    }

    /// How to read `bytes` with no new request to the device, if that is possible. No parts at all
    /// means from the source. Where the cache cannot be asked, there is no way to tell beforehand
    /// that a prefetch is due, so that counts as possible.
    pub fn cached(&self, bytes: &Range<u64>) -> Option<Vec<Part>> {
        let unknown = !self.source_cache.is_visible();
        if (unknown && self.layout.is_none()) || self.holds(Side::Source, bytes) {
            return Some(Vec::new());
        }
        let layout = self.layout?;
        self.parts(bytes, |side, range, alone| match side {
            Side::Source => (alone && unknown) || self.holds(side, range),
            Side::Layout => !layout.cache.is_visible() || self.holds(side, range),
        })
    }

    /// Reads `bytes` from the cache, or else from the parts that `fetch` starts reading.
    pub fn read_or_fetch(
        &self,
        bytes: &Range<u64>,
        buffer: &mut Vec<u8>,
        fetch: impl FnOnce() -> Vec<Part>,
    ) -> io::Result<Range<usize>> {
        match self.cached(bytes) {
            Some(parts) => self.read(&parts, bytes, buffer),
            None => self.server.io_gate.reading(|| self.read(&fetch(), bytes, buffer)),
        }
    }

    /// Whether the page cache is known to hold some copy of `bytes`.
    pub fn has(&self, bytes: &Range<u64>) -> bool {
        self.holds(Side::Source, bytes)
            || self.parts(bytes, |side, range, _| self.holds(side, range)).is_some()
    }

    /// How to read `bytes` now that `sweep` is under way.
    pub fn after(&self, sweep: &PrefetchPlan, bytes: &Range<u64>) -> Vec<Part> {
        let usable = |side, range: &Range<u64>, _| {
            side == Side::Source
                || sweep.layout.iter().any(|r| r.contains(&range.start))
                || self.holds(side, range)
        };
        self.parts(bytes, usable).unwrap_or_default()
    }

    /// For each segment, the first `usable` copy, or else the source. `usable` is also told
    /// whether the place is the only one.
    fn parts(
        &self,
        bytes: &Range<u64>,
        usable: impl Fn(Side, &Range<u64>, bool) -> bool,
    ) -> Option<Vec<Part>> {
        let mut parts: Vec<Part> = Vec::new();
        for mut segment in self.layout?.pages.split(whole_pages(bytes)) {
            let onward = parts
                .last()
                .and_then(|last| Some(last.copy? + last.source.end - last.source.start));
            segment.copies.sort_by_key(|&copy| Some(copy) != onward);
            let size = segment.size();
            let copy = segment
                .copies
                .iter()
                .copied()
                .find(|&c| usable(Side::Layout, &(c..c + size), false));
            if copy.is_none() && !usable(Side::Source, &segment.source, segment.copies.is_empty()) {
                return None;
            }
            match parts.last_mut() {
                Some(last) if copy == onward => last.source.end = segment.source.end,
                _ => parts.push(Part { source: segment.source, copy }),
            }
        }
        Some(parts)
    }

    /// Starts the device on a sweep.
    pub fn fetch(&self, sweep: &PrefetchPlan) {
        let Self { server, id, counters, volume, .. } = *self;
        let copied =
            self.layout.map(|layout| (Side::Layout, &*layout.file, layout.cache, &sweep.layout));
        let plain = (Side::Source, self.source, self.source_cache, &sweep.source);
        let mut runs: Vec<Run> = Vec::new();
        for (side, file, cache, ranges) in copied.into_iter().chain([plain]) {
            if cache == PageCache::Bypassed {
                continue;
            }
            server.stats.prefetched(id, side, ranges, counters);
            counters.seeks.fetch_add(ranges.len() as u64, Relaxed);
            runs.extend(ranges.iter().map(|range| (file, range.clone())));
            let store = &*server.volumes.store;
            if side == Side::Layout && self.whole().is_none() && !std::ptr::eq(store, volume) {
                store.drive.sweep(std::mem::take(&mut runs), store.store_model().as_ref());
            }
        }
        volume.drive.sweep(runs, volume.model().as_ref());
    }

    /// Reads `bytes` into `buffer` and returns where they lie in it. Any failure of the layout
    /// sends the whole read to the source, if there is one, and the result is short only at the end of the file.
    pub fn read(
        &self,
        parts: &[Part],
        bytes: &Range<u64>,
        buffer: &mut Vec<u8>,
    ) -> io::Result<Range<usize>> {
        let pages = whole_pages(bytes);
        let length = (bytes.end - bytes.start) as usize;
        if buffer.len() < (pages.end - pages.start) as usize {
            buffer.resize((pages.end - pages.start) as usize, 0);
        }
        let start = (bytes.start - pages.start) as usize;
        if let Some(layout) = self.whole() {
            let is_complete = !parts.is_empty() && parts.iter().all(|part| part.copy.is_some());
            let any = || self.parts(bytes, |side, _, _| side == Side::Layout).unwrap_or_default();
            let parts = if is_complete { parts } else { &any() };
            return self.read_parts(layout, parts, bytes, buffer).map(|()| start..start + length);
        }
        if let Some(layout) = self.layout.filter(|_| parts.iter().any(|part| part.copy.is_some()))
            && self.read_parts(layout, parts, bytes, buffer).is_ok()
        {
            return Ok(start..start + length);
        }
        let length = read_fully(self.source, &mut buffer[..length], bytes.start)?;
        self.counters.bytes_from_source.fetch_add(length as u64, Relaxed);
        self.server.stats.served(self.id, Side::Source, bytes);
        Ok(0..length)
    }

    fn read_parts(
        &self,
        layout: &Layout,
        parts: &[Part],
        bytes: &Range<u64>,
        buffer: &mut [u8],
    ) -> io::Result<()> {
        let origin = whole_pages(bytes).start;
        let within =
            |range: &Range<u64>| (range.start - origin) as usize..(range.end - origin) as usize;
        let mut copied = 0;
        for Part { source, copy } in parts {
            let wanted = source.start.max(bytes.start)..source.end.min(bytes.end);
            let read = match *copy {
                Some(copy) => layout
                    .read(copy, source.start, &mut buffer[within(source)])
                    .inspect(|()| copied += wanted.end - wanted.start)
                    .inspect_err(|error| self.server.store.report_failure(self.id, layout, error)),
                None => self.source.read_exact_at(&mut buffer[within(&wanted)], wanted.start),
            };
            read?;
            match *copy {
                Some(at) => self.server.stats.served(
                    self.id,
                    Side::Layout,
                    &(at..at + source.end - source.start),
                ),
                None => self.server.stats.served(self.id, Side::Source, source),
            }
        }
        self.counters.bytes_from_layouts.fetch_add(copied, Relaxed);
        self.counters.bytes_from_source.fetch_add(bytes.end - bytes.start - copied, Relaxed);
        Ok(())
    }
}

fn read_fully(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    let mut filled = 0;
    while filled < buffer.len() {
        match file.read_at(&mut buffer[filled..], offset + filled as u64) {
            Ok(0) => break,
            Ok(length) => filled += length,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(filled)
}
