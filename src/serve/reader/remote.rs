//! Serves a handle on a network filesystem through the column cache, for as long as its file stays as
//! it was opened. After that each read is passed on to the source, as are most of a file without columns.

use std::io;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use colfs_format::whole_pages;
use colfs_workload::{FinishedFile, Origin, ReadKind, RowGroupRef};

use super::account::Served;
use super::{FileRole, Reader, Request, TableFile};
use crate::serve::Server;
use crate::serve::meter::Meter;
use crate::serve::read_io::read_fully;
use crate::serve::remote::{Freshness, Remote, RemoteHandle, Traffic, ahead};
use crate::source::FileVersion;
use crate::store::{OpenSource, TableId};

/// Later row groups are fetched only if readers of one go on to the next this often.
const MIN_CONTINUATION: f64 = 0.5;

/// What a reader of a file on a network filesystem has beside its other state.
pub(super) struct RemoteState {
    remote: Arc<Remote>,
    freshness: Freshness,
    /// Whether the file is known to have the version that it was opened at.
    is_unchanged: AtomicBool,
    handle: OnceLock<RemoteHandle>,
    /// For a pass through a file that is not cached.
    uncached: OnceLock<RemoteHandle>,
    bytes_read: AtomicU64,
    /// What its requests have taken of the room for pieces, in all.
    memory: AtomicU64,
}

impl RemoteState {
    /// The state for an open file, whose reads are passed on for now. `None` for one that was reordered
    /// in place.
    pub(super) fn new(remote: &Arc<Remote>, source: &OpenSource) -> Option<Self> {
        let changes = remote.changes();
        let version = FileVersion::of(&source.file).ok();
        let version = version.filter(|_| matches!(source.size_if_replaced(), Ok(None)))?;
        let (is_unchanged, handle, uncached, bytes_read, memory) = Default::default();
        let freshness = Freshness::new(version, changes);
        Some(Self {
            remote: remote.clone(),
            freshness,
            is_unchanged,
            handle,
            uncached,
            bytes_read,
            memory,
        })
    }
}

impl Drop for RemoteState {
    fn drop(&mut self) {
        self.handle.get().into_iter().chain(self.uncached.get()).for_each(RemoteHandle::close);
    }
}

impl Reader {
    /// Lets the column cache serve this handle, if its file had the same version just `before` the open.
    /// A FUSE source gives the attributes of whatever is at a path, so only that ties them to the handle.
    pub(crate) fn use_cache_if_at(&self, before: FileVersion) {
        if let Some(state) = &self.remote {
            // A file that has only just changed could change again, and show the same version.
            let is_unchanged =
                state.freshness.version == before && before.has_settled(Duration::ZERO);
            state.is_unchanged.store(is_unchanged, Relaxed);
        }
    }

    /// Whether this read is likely to wait for a network.
    pub(crate) fn needs_network(&self, server: &Server, request: Request) -> bool {
        let Some(state) = &self.remote else { return false };
        let pages = whole_pages(&(request.offset..request.offset + u64::from(request.length)));
        let is_cached = || match state.handle.get() {
            Some(handle) => handle.cached().is_some_and(|cached| cached.holds(&pages)),
            None => server.store.cache.may_hold(&self.path, &pages),
        };
        let must_ask = state.freshness.must_ask(state.remote.changes());
        must_ask || !state.is_unchanged.load(Relaxed) || !is_cached()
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
            if !self.is_unchanged(server, state) {
                return None;
            } else if bytes.is_empty() {
                return Some(0..0);
            }
            let is_query = self.role == FileRole::Data
                && !self.streams(server, (&bytes, origin), version.size);
            let Some(handle) = self.cached_handle(server, state, is_query) else {
                let run = self.run.lock().before(&bytes, origin);
                let ahead = || vec![ahead::of_pass(&bytes, run)];
                return self.uncached_handle(state, run)?.read(&bytes, ahead, buffer, &mut traffic);
            };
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
                buffer.resize(buffer.len().max(request.length as usize), 0);
                let asked = &mut buffer[..request.length as usize];
                let length = state
                    .remote
                    .link
                    .count(|| read_fully(&self.source.file, asked, request.offset))?;
                traffic.add(length as u64);
                0..length
            }
        };

        let bytes = request.offset..request.offset + found.len() as u64;
        self.run.lock().add(&bytes, origin);
        let table_file = table_file.as_deref();
        let counters = table_file.map_or(&server.stats.other, |file| &file.counters);
        counters.seeks.fetch_add(traffic.requests, Relaxed);
        state.memory.fetch_add(traffic.memory(), Relaxed);
        let (meter, device_bytes, took) = (Meter::default(), traffic.bytes, started.elapsed());
        self.account(server, Served { request, bytes, table_file, meter, device_bytes, took });
        Ok(found)
    }

    /// Prefetches from the files that this handle's query is expected to go on to. Call it at the
    /// release, before the visits end.
    pub(crate) fn prefetch_next_files(&self, server: &Arc<Server>) {
        let Some(remote) = &self.remote else { return };
        let state = self.state.lock();
        let seen = state.tracker.seen();
        // A reader that has left some rows out would do so in the next file too.
        let is_whole = |file: &Arc<TableFile>| {
            seen.row_groups >= file.map.row_groups() as usize && !seen.skips_pages
        };
        let Some(file) = state.table_file().filter(is_whole) else { return };
        let finished = FinishedFile {
            process: state.process.unwrap_or(0),
            path: &self.path,
            schema: file.map.schema_hash(),
            columns: state.tracker.recurring(),
            memory: remote.memory.load(Relaxed),
        };
        drop(state);
        let bytes_read = remote.bytes_read.load(Relaxed);
        remote.remote.prefetch_after(server, finished, bytes_read, &file.counters);
    }

    /// Whether the file still has its version. Once it has not, every read is passed on.
    fn is_unchanged(&self, server: &Server, state: &RemoteState) -> bool {
        // Writers are looked for first, so that one that has just left is among the changes.
        state.is_unchanged.load(Relaxed) && {
            let is_unchanged = !server.source.is_written(self.source.id)
                && state.freshness.holds(&self.source.file, state.remote.changes())
                && !state.handle.get().is_some_and(RemoteHandle::is_discarded);
            state.is_unchanged.fetch_and(is_unchanged, Relaxed) && is_unchanged
        }
    }

    /// The handle through which the cache serves this file, unless it has no columns. A mere copy of
    /// a file does not get it into the cache.
    fn cached_handle<'a>(
        &self,
        server: &Server,
        state: &'a RemoteState,
        is_query: bool,
    ) -> Option<&'a RemoteHandle> {
        state.handle.get().or_else(|| {
            let (source, version) = (&server.source, state.freshness.version);
            let data = source.owner_of(&self.path).unwrap_or_else(|| self.path.clone());
            let is_wanted = match self.role {
                FileRole::Data
                    if matches!(source.known_map(self.source.id, version), Some(Err(_))) =>
                {
                    false
                }
                FileRole::Data => is_query || server.store.cache.knows(&self.path),
                FileRole::Sidecar => source.admits(&data),
                FileRole::Other => false,
            };
            let table = TableId::of(&is_wanted.then(|| source.place_of_file(&data))??.table);
            let (own, found) = (self.source.file.clone(), self.found(version));
            Some(state.handle.get_or_init(|| state.remote.open(own, found, table)))
        })
    }

    /// A handle that reads ahead of a long `run`, if the source would fetch it one block at a time.
    fn uncached_handle<'a>(&self, state: &'a RemoteState, run: u64) -> Option<&'a RemoteHandle> {
        let model = state.remote.link.model();
        let open = || {
            state
                .remote
                .open_uncached(self.source.file.clone(), self.found(state.freshness.version))
        };
        (model.has_blocks && run >= model.request_bytes).then(|| state.uncached.get_or_init(open))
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
            return match self.role {
                FileRole::Sidecar => vec![ahead::of_sidecar(bytes)],
                _ => vec![ahead::of_pass(bytes, run)],
            };
        };
        let last = file.map.overlapping(bytes).last();
        let (ReadKind::Columns, Some(last)) = (ReadKind::of(&file.map, bytes, origin), last) else {
            return Vec::new();
        };
        let (seen, recurring, process) = {
            let state = self.state.lock();
            (state.tracker.seen().clone(), state.tracker.recurring(), state.process)
        };
        let (place, now) =
            (RowGroupRef { file: file.key(), row_group: last.row_group }, server.workload.now());
        let continuation = file.binding.table().learned().continuation();
        let query = ahead::Query {
            map: &file.map,
            seen: &seen,
            recurring: &recurring,
            predictions: &file.binding.predict(&seen, place, process, now),
            bytes_read: state.bytes_read.load(Relaxed),
            run,
            scanned: file.binding.scanned(&seen, place, process, now),
            continues: continuation >= MIN_CONTINUATION,
        };
        query.ahead(bytes, last.row_group)
    }
}
