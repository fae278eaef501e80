//! Does the I/O that the [planner](super::planner) asks for, and counts it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use colfs_format::whole_pages;
use colfs_plan::{CostModels, SeekModel};

use super::file_scan::FileScan;
use super::meter::Meter;
use super::payoff::ReaderKind;
use super::planner::{
    CacheView, GroupScan, Location, Overhead, Part, PrefetchPlan, Purpose, ReadPlanner,
};
use super::stats::TableCounters;
use super::unread::Guess;
use super::{Server, Volume};
use crate::device::{PageCache, Run};
use crate::source::FileId;
use crate::store::{FileContent, LayoutOffset};

/// What one read of one file works with.
#[derive(Clone, Copy)]
pub(super) struct ReadIo<'a> {
    /// The mount.
    pub server: &'a Server,
    /// Where the read is counted.
    pub counters: &'a TableCounters,
    /// Where its cost is noted.
    pub meter: &'a Meter,
    /// Which file is read.
    pub id: FileId,
    /// Where its bytes are.
    pub content: FileContent<'a>,
    /// How the page cache can be asked about its source.
    pub source_cache: PageCache,
    /// The filesystem that its source is on.
    pub volume: &'a Volume,
    /// Who answers for its prefetch, if that may include guesses.
    pub guess: Option<Guess<'a>>,
    /// Its handle's part in a scan of small files, once it has one.
    pub scan: &'a OnceLock<FileScan>,
}

impl CacheView for ReadIo<'_> {
    fn holds(&self, place: &Location) -> Option<bool> {
        // A question that fails counts as a miss, so that the prefetch still happens.
        let ask = |cache: PageCache, file, bytes| {
            cache.holds(file, &bytes).or(cache.is_visible().then_some(false))
        };
        match (place, self.content.source(), self.content.layout()) {
            (Location::Layout(at), _, Some(layout)) => {
                ask(layout.cache, &layout.file, LayoutOffset::raw(at))
            }
            // Offsets beyond the file's end are those of its sidecar's pages in the layout.
            (Location::Source(at), Some(file), _) if at.start < self.content.size() => {
                ask(self.source_cache, file, at.start..at.end.min(self.content.size()))
            }
            _ => Some(false),
        }
    }
}

impl ReadIo<'_> {
    /// The planner for this file, as it is cached now.
    pub(super) fn planner(&self) -> ReadPlanner<'_> {
        let layout = self.content.layout().map(|layout| (&layout.pages, layout.header.span));
        let (size, has_source) = (self.content.size(), self.content.source().is_some());
        let group = self.content.layout().and_then(|layout| layout.group.as_ref());
        let group = group.map(|(member, stripes)| GroupScan::alone(stripes, member.number));
        ReadPlanner { size, layout, group, has_source, cache: self }
    }

    /// The id under which prefetches from its layout are kept: that of its group, if it is in one.
    fn layout_id(&self) -> FileId {
        let group = self.content.layout().and_then(|layout| layout.group.as_ref());
        group.map_or(self.id, |(member, _)| member.group.as_file())
    }

    /// Runs `prefetch` for a miss of `bytes`, unless another read brings them in first. Two threads
    /// that fetched the same range would interleave, and split it into tiny requests.
    pub(super) fn in_turn(
        &self,
        bytes: &Range<u64>,
        prefetch: impl FnOnce() -> Vec<Part>,
    ) -> Vec<Part> {
        let turns = &self.server.prefetch_turns;
        let _turn = turns[self.layout_id().inode as usize % turns.len()].lock();
        self.planner().cached(bytes).unwrap_or_else(prefetch)
    }

    /// The cost models for planning a prefetch, or `None` to prefetch nothing. If they are unknown
    /// but the file has a layout, a hard disk is assumed: a layout is built only for a device that
    /// seeks, or at the operator's request.
    pub(crate) fn models(&self) -> Option<CostModels> {
        let known = self.server.volumes.models(self.volume);
        known.or_else(|| self.content.layout().map(|_| CostModels::same(SeekModel::hdd())))
    }

    /// Whether the page cache cannot be asked, so that a miss shows only in how long a read took.
    pub(super) fn hides_misses(&self) -> bool {
        self.content.layout().map_or(self.source_cache, |layout| layout.cache) == PageCache::Hidden
    }

    /// Reads `bytes` from the cache, or else from the parts that `on_miss` starts reading.
    pub(super) fn read_or(
        &self,
        bytes: &Range<u64>,
        buffer: &mut Vec<u8>,
        on_miss: impl FnOnce() -> Vec<Part>,
    ) -> io::Result<Range<usize>> {
        match self.planner().cached(bytes) {
            Some(parts) => self.read(&parts, bytes, buffer),
            None => self.server.io_gate.reading(|| self.read(&on_miss(), bytes, buffer)),
        }
    }

    /// Plans a miss, starts its prefetch, and returns where to read `bytes`.
    pub(crate) fn fetch(&self, bytes: &Range<u64>, purpose: Purpose) -> Vec<Part> {
        let (mut planner, scan) = (self.planner(), self.scan.get());
        if let Some((alone, scan)) = planner.group.zip(scan) {
            planner.group = Some(scan.widen(alone, purpose.stage(bytes)));
        }
        let plan = planner.miss(bytes, purpose);
        tracing::trace!(id = ?self.id, ?bytes, ?plan.prefetch, "miss");
        let (counters, Overhead { footers, checksums, gaps }) =
            (self.counters, plan.prefetch.overhead);
        counters.bytes_of_footers.fetch_add(footers, Relaxed);
        counters.bytes_of_checksums.fetch_add(checksums, Relaxed);
        counters.bytes_of_gaps.fetch_add(gaps, Relaxed);
        if self.content.layout().is_some() && footers + checksums == 0 {
            counters.seeks_beside_layouts.fetch_add(plan.prefetch.source.len() as u64, Relaxed);
        }
        let is_widened = planner.group.is_some_and(|group| group.around.is_some());
        let scan = scan.filter(|_| is_widened && !plan.prefetch.layout.is_empty());
        let models = scan.and_then(|_| self.models());
        let guess = scan.zip(models.as_ref()).map(|(scan, models)| Guess {
            payoff: &scan.payoff,
            kind: ReaderKind::Groups,
            source: &models.source,
        });
        ReadIo { guess: guess.or(self.guess), ..*self }.prefetch(plan.prefetch);
        plan.parts
    }

    /// Counts `runs` as prefetched under `id`, from the device that `model` describes. Returns the
    /// milliseconds that they take.
    fn count_prefetch(&self, id: FileId, runs: Vec<Location>, model: Option<&SeekModel>) -> f64 {
        let places = runs.iter().map(|run| match run {
            Location::Source(at) => (at.start as f64, at.end as f64),
            Location::Layout(at) => (at.start.0 as f64, at.end.0 as f64),
        });
        let model = model.or(self.guess.map(|guess| guess.source));
        let cost_ms = model.map_or(0.0, |model| model.sweep_ms(places));
        self.server.stats.prefetched(id, &runs, self.counters, self.guess.zip(Some(cost_ms)));
        cost_ms
    }

    fn prefetch(&self, PrefetchPlan { layout: copied, source, .. }: PrefetchPlan) {
        let Self { server, volume, content, .. } = *self;
        let (store, mut runs) = (&*server.volumes.store, Vec::<Run>::new());
        if let Some(layout) = content.layout().filter(|layout| layout.cache != PageCache::Bypassed)
        {
            runs.extend(copied.iter().map(|run| (&*layout.file, LayoutOffset::raw(run))));
            let model = content.source().map_or_else(|| volume.model(), |_| store.store_model());
            let (count, places) =
                (copied.len(), copied.into_iter().map(Location::Layout).collect());
            let cost_ms = self.count_prefetch(self.layout_id(), places, model.as_ref());
            self.meter.prefetched_layout(count, cost_ms);
            if content.source().is_some() && !std::ptr::eq(store, volume) {
                store.drive.prefetch(std::mem::take(&mut runs), model.as_ref());
            }
        }
        if let Some(file) = content.source().filter(|_| self.source_cache != PageCache::Bypassed) {
            runs.extend(source.iter().map(|run| (file, run.clone())));
            self.meter.prefetched_source(&source);
            self.count_prefetch(self.id, source.into_iter().map(Location::Source).collect(), None);
        }
        volume.drive.prefetch(runs, volume.model().as_ref());
    }

    /// Reads `bytes` into `buffer` and returns where they lie in it. Any failure of a layout sends
    /// the whole read to the source, if there is one. The result is short only at the end of the
    /// file.
    pub(super) fn read(
        &self,
        parts: &[Part],
        bytes: &Range<u64>,
        buffer: &mut Vec<u8>,
    ) -> io::Result<Range<usize>> {
        let (pages, length) = (whole_pages(bytes), (bytes.end - bytes.start) as usize);
        buffer.resize(buffer.len().max((pages.end - pages.start) as usize), 0);
        let start = (bytes.start - pages.start) as usize;
        let Some(source) = self.content.source() else {
            return self.read_parts(parts, bytes, buffer).map(|()| start..start + length);
        };
        if parts.iter().any(|part| part.copy.is_some())
            && self.read_parts(parts, bytes, buffer).is_ok()
        {
            return Ok(start..start + length);
        }
        let length = read_fully(source, &mut buffer[..length], bytes.start)?;
        self.counters.bytes_from_source.fetch_add(length as u64, Relaxed);
        self.count_served(self.id, bytes, Location::Source(bytes.clone()));
        Ok(0..length)
    }

    fn count_served(&self, id: FileId, bytes: &Range<u64>, place: Location) {
        self.meter.served(bytes, self.server.stats.served(id, bytes, place));
    }

    /// Reads a byte of each part, so that the page cache counts it as used. Returns whether it could.
    pub(super) fn touch(&self, parts: &[Part]) -> bool {
        parts.iter().all(|part| {
            match (part.copy.zip(self.content.layout()), self.content.source()) {
                (Some((copy, layout)), _) => layout.file.read_at(&mut [0], copy.0).is_ok(),
                (None, source) => {
                    source.is_some_and(|file| file.read_at(&mut [0], part.pages.start).is_ok())
                }
            }
        })
    }

    /// Reads `parts` into `buffer`, which starts at the first page of `bytes`.
    pub(super) fn read_parts(
        &self,
        parts: &[Part],
        bytes: &Range<u64>,
        buffer: &mut [u8],
    ) -> io::Result<()> {
        let Self { server, id, content, .. } = *self;
        let origin = whole_pages(bytes).start;
        let within =
            |range: &Range<u64>| (range.start - origin) as usize..(range.end - origin) as usize;
        let mut copied = 0;
        for Part { pages, copy } in parts {
            let wanted = pages.start.max(bytes.start)..pages.end.min(bytes.end);
            if let Some((copy, layout)) = copy.zip(content.layout()) {
                let read = layout.read(copy, pages.start, &mut buffer[within(pages)]);
                read.inspect_err(|error| server.store.report_failure(id, layout, error))?;
                self.count_served(
                    self.layout_id(),
                    &wanted,
                    Location::Layout(copy.extent(pages.end - pages.start)),
                );
                copied += wanted.end - wanted.start;
            } else {
                let source = content.source().ok_or(io::ErrorKind::UnexpectedEof)?;
                source.read_exact_at(&mut buffer[within(&wanted)], wanted.start)?;
                self.count_served(id, &wanted, Location::Source(pages.clone()));
            }
        }
        self.counters.bytes_from_layouts.fetch_add(copied, Relaxed);
        self.counters.bytes_from_source.fetch_add(bytes.end - bytes.start - copied, Relaxed);
        Ok(())
    }
}

/// Fills `buffer` from `offset` on, as far as the file goes, and returns how many bytes came.
pub(super) fn read_fully(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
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
