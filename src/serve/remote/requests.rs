//! Turns the pages that the cache lacks into pieces, and fetches those side by side.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use colfs_format::PAGE;
use tracing::{debug, trace};

use super::Remote;
use super::fetchers::Urgency;
use super::handle::{RemoteHandle, Traffic};
use super::piece::{Part, Piece, overlap};
use crate::device::{Client, make_direct, open_direct};
use crate::source::FileVersion;
use crate::store::CachedPages;

/// A page that nobody has asked for yet counts as this much of a read.
const UNASKED: f64 = 0.1;
/// How many cached pages are compared with a file that its source has renumbered.
const COMPARED_PAGES: usize = 4;

impl RemoteHandle {
    /// Requests what is `asked` for and then what lies `ahead`, except what is cached or on its way.
    /// Returns the parts of the former that the cache lacks.
    pub(super) fn request(
        &self,
        asked: &[Range<u64>],
        ahead: &[Range<u64>],
        traffic: &mut Traffic,
    ) -> Vec<Part> {
        let Self { remote, file, .. } = self;
        remote.staging.expire();
        let (mut pieces, asked) = (file.pieces.lock(), file.all_pages(asked));
        // Pages move from pieces to the cache, so looking in this order finds any that are moving.
        let mut awaited = pieces.live_parts(&asked);
        let mut missing = file.lacking(asked);
        awaited.retain(|(part, _)| missing.overlaps(part));
        awaited.iter().for_each(|(part, _)| missing.remove(part.clone()));
        pieces.begin_again_for(&missing);

        let wanted = missing.iter().cloned().chain(file.lacking(file.all_pages(ahead))).collect();
        let mut requests =
            remote.link.model().requests(pieces.unlisted(&wanted), file.found.version.size);
        requests.sort_by_key(|pages| !missing.overlaps(pages));
        for pages in requests {
            let Some(piece) = self.begin(pages.clone(), missing.overlaps(&pages)) else { break };
            pieces.add(&piece);
            traffic.add(pages.end - pages.start);
            awaited.extend(
                missing.overlapping(&pages).map(|run| (overlap(run, &pages), piece.clone())),
            );
        }
        awaited.iter().for_each(|(_, piece)| piece.ask());
        // The caller fetches the first by itself.
        let others = awaited.iter().skip(1).filter(|(_, piece)| !piece.is_claimed());
        others.for_each(|(_, piece)| self.queue(piece.clone(), Urgency::Awaited));
        awaited
    }

    /// Makes a piece, and queues it if no reader will fetch it. `None` if there is no room for it.
    fn begin(&self, pages: Range<u64>, is_asked_for: bool) -> Option<Arc<Piece>> {
        let piece = Piece::new(pages);
        if is_asked_for {
            piece.ask();
        }
        self.remote.staging.add(&self.file, &piece).then_some(())?;
        trace!(path = ?self.file.found.path, pages = ?piece.pages, is_asked_for, "request");
        if !is_asked_for {
            self.queue(piece.clone(), Urgency::Expected);
        }
        Some(piece)
    }

    /// Has another thread fetch a piece. If this handle is closed or its file discarded first, that is
    /// left to whoever asks.
    fn queue(&self, piece: Arc<Piece>, urgency: Urgency) {
        let this = self.clone();
        self.remote.fetchers().add(urgency, move || {
            if !this.is_closed.load(Relaxed) && !this.is_discarded() {
                this.fetch(&piece);
            }
        });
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

    /// Reads `pages` from the source.
    fn transfer(&self, pages: &Range<u64>) -> io::Result<Bytes> {
        let Remote { client, link, connections, .. } = &*self.remote;
        let of @ (_, version) = (self.file.found.id, self.file.found.version);
        // A FUSE source opens a file again by its path, where another file may be by now. So the reader's
        // own handle is used, unless that would serve one request at a time.
        let is_fuse = *client == Client::Fuse;
        if is_fuse && !link.model().reads_in_turn {
            make_direct(&self.own);
            return link.fetch(&self.own, pages, true);
        }
        let is_same =
            |handle: &File| !is_fuse || FileVersion::shown_now(handle).ok() == Some(version);
        let (handle, is_used) = match connections.take(of) {
            Some(handle) => (handle, true),
            None => match open_direct(&*self.own).ok().filter(is_same) {
                Some(handle) => (handle, false),
                None if is_fuse => {
                    return Err(io::Error::other("the file is no longer at its path"));
                }
                // The server may deny the daemon what it allows the reader.
                None => return link.fetch(&self.own, pages, true),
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
