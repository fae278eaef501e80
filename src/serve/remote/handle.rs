//! Reads one remote file, from the cache where it can and otherwise by requests side by side.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use bytes::Bytes;
use colfs_format::PAGE;
use colfs_system::read_range;
use rangemap::RangeSet;
use tracing::{debug, trace};

use super::file::RemoteFile;
use super::piece::{Piece, PieceRef};
use super::{Remote, ahead};
use crate::device::open_direct;
use crate::source::{MapResult, Source};
use crate::store::CachedPages;

/// How many cached pages are compared with a file that its source has renumbered.
const COMPARED_PAGES: usize = 4;
/// A read waits for its file's map if that takes no more than this beyond the footer.
const QUICK_BYTES: u64 = 16 << 20;

/// One version of a remote file, as someone who has it open reads it.
#[derive(Clone)]
pub(crate) struct RemoteHandle {
    pub(super) remote: Arc<Remote>,
    pub(super) file: Arc<RemoteFile>,
    /// The source's file as it was opened.
    pub(super) own: Arc<File>,
}

/// What a read has asked of the source, for itself and ahead.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Traffic {
    pub requests: u64,
    pub bytes: u64,
}

/// Pages that the cache lacks, each with the piece that brings it.
type Awaited = Vec<(Range<u64>, Arc<Piece>)>;

impl RemoteHandle {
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
        1.0 + self.remote.link.model().request_price() as f64 / size.max(PAGE) as f64
    }

    /// Reads `bytes`, which are part of a chunk of `chunk_size`. If the cache lacks any, what `ahead`
    /// gives is requested too. Returns where in `buffer` they lie, or `None` if a request failed.
    pub(crate) fn read(
        &self,
        (bytes, chunk_size): (&Range<u64>, u64),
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
        self.cached().inspect(|cached| cached.note_use(&pages, self.worth(chunk_size)));
        if read_cached(&pages, buffer) {
            return Some(within(bytes));
        }
        let awaited = self.request(std::slice::from_ref(&pages), &ahead(), traffic);
        let coming = RangeSet::from_iter(awaited.iter().map(|(run, _)| run.clone()));
        coming.gaps(&pages).all(|run| read_cached(&run, buffer)).then_some(())?;
        for (run, piece) in &awaited {
            let was_ahead = piece.has_arrived();
            self.fetch(piece);
            let data = piece.wait(run)?;
            buffer[within(run)].copy_from_slice(data);
            // When it arrived nobody had asked for it, so the cache may have turned it down.
            self.cached().filter(|_| was_ahead).inspect(|cached| _ = cached.offer(run, data));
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

    /// The file's map. `None` if making it would take reads all through the file.
    pub(crate) fn map(&self, source: &Source, traffic: &mut Traffic) -> Option<MapResult> {
        let (found, mut of_groups) = (&self.file.found, Traffic::default());
        let read = |bytes: Range<u64>| {
            let ahead = || Vec::from_iter(ahead::of_tail(&bytes, found.version.size));
            let mut buffer = Vec::new();
            match self.read((&bytes, bytes.end - bytes.start), ahead, &mut buffer, traffic) {
                Some(place) => Ok(buffer[place].to_vec()),
                None => read_range(&self.own, bytes),
            }
        };
        let is_quick = |needs: &[Range<u64>]| {
            let is_quick =
                needs.iter().map(|need| need.end - need.start).sum::<u64>() <= QUICK_BYTES;
            is_quick.then(|| self.request(&[], needs, &mut of_groups)).is_some()
        };
        let map = source.map_if(found, read, is_quick);
        traffic.requests += of_groups.requests;
        traffic.bytes += of_groups.bytes;
        map
    }

    /// Requests what is `asked` for and then what lies `ahead`, except what is cached or on its way.
    fn request(
        &self,
        asked: &[Range<u64>],
        ahead: &[Range<u64>],
        traffic: &mut Traffic,
    ) -> Awaited {
        let Self { remote, file, .. } = self;
        let lacking = |ranges: &[Range<u64>]| {
            let pages = ranges.iter().map(|range| file.pages(range));
            let mut pages = RangeSet::from_iter(pages.filter(|pages| !pages.is_empty()));
            let held = Vec::from_iter(pages.iter().flat_map(|pages| file.held(pages)));
            held.into_iter().for_each(|run| pages.remove(run));
            pages
        };
        // A piece leaves memory only after the cache has taken it, so the pieces come first.
        let mut pieces = file.pieces.lock();
        let is_live = |(_, piece): &(&Range<u64>, &PieceRef)| piece.get().is_some();
        let near = asked.iter().flat_map(|range| pieces.overlapping(file.pages(range)));
        let mut kept = Vec::from_iter(near.filter_map(|(_, piece)| piece.get()));
        let asked = lacking(asked);
        if !asked.iter().flat_map(|run| pieces.overlapping(run)).all(|piece| is_live(&piece)) {
            // What was requested and dropped is wanted again, so another query has begun.
            *pieces =
                pieces.iter().filter(is_live).map(|(run, it)| (run.clone(), it.clone())).collect();
        }
        let wanted = asked.iter().cloned().chain(lacking(ahead)).collect::<RangeSet<_>>();
        let missing = Vec::from_iter(wanted.iter().flat_map(|run| pieces.gaps(run)));
        let mut requests = remote.link.model().requests(missing, file.found.version.size);
        // What lies before the read is of least use, if memory is short.
        let from = asked.first().map_or(0, |run| run.start);
        requests.sort_by_key(|pages| (!asked.overlaps(pages), pages.start < from));
        for pages in requests {
            let (is_asked_for, piece) = (asked.overlaps(&pages), Piece::new(pages.clone()));
            piece.is_asked_for.store(is_asked_for, Relaxed);
            if !remote.staging.add(file, &piece) {
                break;
            }
            trace!(path = ?file.found.path, ?pages, is_asked_for, "request");
            traffic.requests += 1;
            traffic.bytes += pages.end - pages.start;
            // A block may reach into pieces that are nearly here.
            Vec::from_iter(pieces.gaps(&pages))
                .into_iter()
                .for_each(|run| pieces.insert(run, PieceRef::to(&piece)));
            if is_asked_for { kept.push(piece) } else { self.queue(piece, false) }
        }
        let mut awaited = Awaited::new();
        for run in asked.iter() {
            for (covered, piece) in pieces.overlapping(run) {
                let part = run.start.max(covered.start)..run.end.min(covered.end);
                awaited.extend(piece.get().map(|piece| (part, piece)));
            }
        }
        for (number, (_, piece)) in awaited.iter().enumerate() {
            piece.is_asked_for.store(true, Relaxed);
            // The caller fetches the first by itself.
            if number > 0 && !piece.is_claimed() {
                self.queue(piece.clone(), true);
            }
        }
        awaited
    }

    fn queue(&self, piece: Arc<Piece>, is_urgent: bool) {
        let this = self.clone();
        self.remote.fetchers().add(is_urgent, move || this.fetch(&piece));
    }

    /// Makes a piece's request and offers its bytes to the cache, unless another thread does.
    fn fetch(&self, piece: &Arc<Piece>) {
        piece.fetch_once(|| {
            let fetched = self.transfer(&piece.pages);
            let path = &self.file.found.path;
            let data = fetched.inspect_err(|error| debug!(?path, %error, "a request failed")).ok();
            let is_stored =
                |data: &Bytes| self.cached().is_some_and(|it| it.offer(&piece.pages, data));
            if data.as_ref().is_none_or(is_stored) {
                self.remote.staging.remove(piece);
            }
            data
        });
    }

    /// Reads `pages` from the source, on a handle that no other request is using.
    fn transfer(&self, pages: &Range<u64>) -> io::Result<Bytes> {
        let Remote { link, connections, .. } = &*self.remote;
        let of = (self.file.found.id, self.file.found.version);
        let (handle, is_used) = match connections.take(of) {
            Some(handle) => (handle, true),
            None => match open_direct(&*self.own) {
                Ok(handle) => (handle, false),
                // The file may be deleted, or closed to the daemon though not to its reader.
                Err(_) => return link.fetch(&self.own, pages, true),
            },
        };
        let bytes = link.fetch(&handle, pages, is_used)?;
        if !self.is_discarded() {
            connections.put(of, handle);
        }
        Ok(bytes)
    }

    /// Whether some pages of `cached`, from its first to its last, are as the source has them.
    pub(super) fn is_alike(&self, cached: &CachedPages) -> io::Result<bool> {
        let held = cached.held(&(0..self.file.found.version.size));
        let starts = || held.iter().flat_map(|run| run.clone().step_by(PAGE as usize));
        let last = starts().count().saturating_sub(1);
        let numbers = Vec::from_iter((0..COMPARED_PAGES).map(|n| n * last / (COMPARED_PAGES - 1)));
        let chosen = starts().enumerate().filter(|(number, _)| numbers.contains(number));
        let compare = |start: u64| {
            let page = self.pages(&(start..start + 1));
            let fetched = self.transfer(&page)?;
            let mut stored = vec![0; fetched.len()];
            io::Result::Ok(cached.read(&page, &mut stored) && stored == fetched)
        };
        std::thread::scope(|scope| {
            let spawn = |(_, start)| {
                std::thread::Builder::new().spawn_scoped(scope, move || compare(start))
            };
            let threads = chosen.map(spawn).collect::<io::Result<Vec<_>>>()?;
            threads
                .into_iter()
                .try_fold(true, |so_far, it| Ok(it.join().unwrap_or(Ok(false))? && so_far))
        })
    }
}
