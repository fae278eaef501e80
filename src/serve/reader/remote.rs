//! Serves a handle on a network filesystem through the column cache, for as long as its file stays as
//! it was opened. After that, and for a file without columns, each read is passed on to the source.

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use colfs_format::whole_pages;
use colfs_workload::{Origin, ReadKind, RowGroupRef};

use super::account::Served;
use super::{FileRole, Reader, Request, TableFile};
use crate::serve::Server;
use crate::serve::meter::Meter;
use crate::serve::remote::{Freshness, Remote, RemoteHandle, Traffic, ahead};
use crate::source::FileVersion;
use crate::store::{OpenSource, TableId};

/// Later row groups are fetched only if readers of one go on to the next this often.
const MIN_CONTINUATION: f64 = 0.5;

/// What a reader of a file on a network filesystem has beside its other state.
pub(super) struct RemoteState {
    remote: Arc<Remote>,
    freshness: Freshness,
    /// Whether its reads may go through the cache.
    uses_cache: AtomicBool,
    handle: OnceLock<RemoteHandle>,
    bytes_read: AtomicU64,
}

impl RemoteState {
    /// The state for an open file, whose reads are passed on for now. `None` for one that was reordered
    /// in place.
    pub(super) fn new(remote: &Arc<Remote>, source: &OpenSource) -> Option<Self> {
        let changes = remote.changes();
        let version = FileVersion::of(&source.file).ok();
        let version = version.filter(|_| matches!(source.size_if_replaced(), Ok(None)))?;
        let (uses_cache, handle, bytes_read) = Default::default();
        let freshness = Freshness::new(version, changes);
        Some(Self { remote: remote.clone(), freshness, uses_cache, handle, bytes_read })
    }
}

impl Drop for RemoteState {
    fn drop(&mut self) {
        self.handle.get().into_iter().for_each(RemoteHandle::close);
    }
}

impl Reader {
    /// Lets the column cache serve this handle, if its file had the same version just `before` the open.
    /// A FUSE source gives the attributes of whatever is at a path, so only that ties them to the handle.
    pub(crate) fn use_cache_if_at(&self, before: FileVersion) {
        // A file that has only just changed could change again, and show the same version.
        let is_settled = || before.time_until_settled(Duration::ZERO).is_zero();
        if let Some(state) = self.remote.as_ref().filter(|_| self.role != FileRole::Other) {
            state.uses_cache.store(state.freshness.version == before && is_settled(), Relaxed);
        }
    }

    /// Whether this read is likely to wait for a network.
    pub(crate) fn needs_network(&self, server: &Server, request: Request) -> bool {
        let pages = whole_pages(&(request.offset..request.offset + u64::from(request.length)));
        self.remote.as_ref().is_some_and(|state| match state.handle.get() {
            _ if !state.uses_cache.load(Relaxed)
                || state.freshness.must_ask(state.remote.changes()) =>
            {
                true
            }
            Some(handle) => !handle.cached().is_some_and(|cached| cached.holds(&pages)),
            None => !server.store.cache.may_hold(&self.path, &pages),
        })
    }

    /// Answers a read, and returns where in `buffer` the bytes lie.
    pub(super) fn read_remote(
        self: &Arc<Self>,
        server: &Server,
        state: &RemoteState,
        request: Request,
        buffer: &mut Vec<u8>,
    ) -> io::Result<Range<usize>> {
        let (started, mut traffic, mut table_file) = (Instant::now(), Traffic::default(), None);
        let (version, origin) = (state.freshness.version, Origin::of(request.process));
        let bytes =
            request.offset..version.size.min(request.offset.saturating_add(request.length.into()));
        let through_cache = AssertUnwindSafe(|| {
            if !self.still_uses_cache(server, state) {
                return None;
            } else if bytes.is_empty() {
                return Some(0..0);
            }
            let is_query = self.role == FileRole::Data
                && !self.streams(server, (&bytes, origin), version.size);
            let handle = self.remote_handle(server, state, is_query)?;
            if is_query {
                let map = || Some(handle.map(&server.source, &mut traffic));
                table_file = self.observe(server, version, (&bytes, request.process), map);
            }
            state.bytes_read.fetch_add(bytes.end - bytes.start, Relaxed);
            let ahead = || self.ahead((server, state), table_file.as_deref(), (&bytes, origin));
            handle.read(&bytes, ahead, buffer, &mut traffic)
        });
        // The source also answers after a panic or a failed request, so any error is its own for this read.
        let found = match catch_unwind(through_cache) {
            Ok(Some(found)) => found,
            Ok(None) | Err(_) => {
                let length = state.remote.link.count(|| self.pass_on(request, buffer))?;
                traffic.add(length as u64);
                0..length
            }
        };

        let bytes = request.offset..request.offset + found.len() as u64;
        self.run.lock().add(&bytes, origin);
        let table_file = table_file.as_deref();
        let counters = table_file.map_or(&server.stats.other, |file| &file.counters);
        counters.seeks.fetch_add(traffic.requests, Relaxed);
        let (meter, device_bytes, took) = (Meter::default(), traffic.bytes, started.elapsed());
        self.account(server, Served { request, bytes, table_file, meter, device_bytes, took });
        Ok(found)
    }

    /// Whether the cache may serve the file, which it never may again once that has changed.
    fn still_uses_cache(&self, server: &Server, state: &RemoteState) -> bool {
        // Writers are looked for first, so that one that has just left is among the changes.
        state.uses_cache.load(Relaxed) && {
            let is_unchanged = !server.source.is_written(self.source.id)
                && state.freshness.holds(&self.source.file, state.remote.changes())
                && !state.handle.get().is_some_and(RemoteHandle::is_discarded);
            state.uses_cache.fetch_and(is_unchanged, Relaxed) && is_unchanged
        }
    }

    /// The handle through which the cache serves this file, unless it has no columns. A mere copy of
    /// a file does not get it into the cache.
    fn remote_handle<'a>(
        &self,
        server: &Server,
        state: &'a RemoteState,
        is_query: bool,
    ) -> Option<&'a RemoteHandle> {
        state.handle.get().or_else(|| {
            let source = &server.source;
            let data = source.owner_of(&self.path).unwrap_or_else(|| self.path.clone());
            let is_unmapped =
                matches!(source.known_map(self.source.id, state.freshness.version), Some(Err(_)));
            let is_plain = is_unmapped || !source.admits(&data);
            let place = (!is_plain).then(|| source.place_of_file(&data)).flatten();
            state.uses_cache.fetch_and(place.is_some(), Relaxed);
            let is_wanted =
                is_query || self.role == FileRole::Sidecar || server.store.cache.knows(&self.path);
            let table = TableId::of(&place.filter(|_| is_wanted)?.table);
            let open = || {
                state.remote.open(
                    self.source.file.clone(),
                    self.found(state.freshness.version),
                    table,
                )
            };
            Some(state.handle.get_or_init(open))
        })
    }

    /// What to request along with a read that the cache cannot answer.
    fn ahead(
        &self,
        (server, state): (&Server, &RemoteState),
        file: Option<&TableFile>,
        (bytes, origin): (&Range<u64>, Origin),
    ) -> Vec<Range<u64>> {
        let run = self.run.lock().before(bytes, origin);
        let Some(file) = file else {
            let is_sidecar = self.role == FileRole::Sidecar;
            return vec![if is_sidecar {
                ahead::of_sidecar(bytes)
            } else {
                ahead::of_pass(bytes, run)
            }];
        };
        let last = file.map.overlapping(bytes).last();
        let (ReadKind::Columns, Some(last)) = (ReadKind::of(&file.map, bytes, origin), last) else {
            return Vec::new();
        };
        let (seen, process) = {
            let state = self.state.lock();
            (state.tracker.seen().clone(), state.process)
        };
        let (place, now) =
            (RowGroupRef { file: file.key(), row_group: last.row_group }, server.workload.now());
        let continuation = file.binding.table().learned().continuation();
        let query = ahead::Query {
            map: &file.map,
            seen: &seen,
            predictions: &file.binding.predict(&seen, place, process, now),
            bytes_read: state.bytes_read.load(Relaxed),
            run,
            scanned: file.binding.scanned(&seen, place, process, now),
            continues: continuation >= MIN_CONTINUATION,
        };
        query.ahead(bytes, last.row_group)
    }

    /// Reads from the source's own handle, and returns how many bytes came.
    fn pass_on(&self, request: Request, buffer: &mut Vec<u8>) -> io::Result<usize> {
        let (length, mut done) = (request.length as usize, 0);
        buffer.resize(buffer.len().max(length), 0);
        while done < length {
            match self
                .source
                .file
                .read_at(&mut buffer[done..length], request.offset + done as u64)?
            {
                0 => break,
                more => done += more,
            }
        }
        Ok(done)
    }
}
