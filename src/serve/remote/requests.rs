//! Turns the pages that the cache lacks into pieces, and fetches those side by side.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use colfs_format::PAGE;
use rangemap::RangeSet;
use tracing::{debug, trace};

use super::Remote;
use super::handle::{RemoteHandle, Traffic};
use super::piece::{Piece, PieceRef};
use crate::device::open_direct;
use crate::store::CachedPages;

/// A page that nobody has asked for yet counts as this much of a read.
const UNASKED: f64 = 0.1;
/// How many cached pages are compared with a file that its source has renumbered.
const COMPARED_PAGES: usize = 4;

/// Pages that the cache lacks, each with the piece that brings it.
type Awaited = Vec<(Range<u64>, Arc<Piece>)>;

impl RemoteHandle {
    /// Requests what is `asked` for and then what lies `ahead`, except what is cached or on its way.
    pub(super) fn request(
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
        remote.staging.expire();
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
            if is_asked_for {
                piece.ask();
            }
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
            piece.ask();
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
    pub(super) fn fetch(&self, piece: &Arc<Piece>) {
        piece.fetch_once(|| {
            let fetched = self.transfer(&piece.pages);
            let path = &self.file.found.path;
            let data = fetched.inspect_err(|error| debug!(?path, %error, "a request failed")).ok();
            let is_stored = |data: &Bytes| {
                let worth = self.worths(&piece.pages);
                self.cached().is_some_and(|cached| {
                    cached.expect(&piece.pages, |page| UNASKED * worth(page));
                    cached.offer(&piece.pages, data)
                })
            };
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
