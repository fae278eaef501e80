//! Serves a handle on a network filesystem through the column cache, for as long as its file stays as
//! it was opened. After that, and for a file without columns, each read is passed on to the source.

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use colfs_format::{Unmapped, whole_pages};
use colfs_workload::{Origin, ReadKind, RowGroupRef};
use parking_lot::Mutex;

use super::account::Served;
use super::{FileRole, Reader, Request, TableFile};
use crate::serve::Server;
use crate::serve::meter::Meter;
use crate::serve::remote::{Remote, RemoteHandle, Traffic, ahead};
use crate::source::{FileVersion, MapResult};
use crate::store::{OpenSource, TableId};

/// An open handle asks the source for its file's version this often. In between it goes by what the
/// kernel has last heard, which costs no round trip.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Later row groups are fetched only if readers of one go on to the next this often.
const MIN_CONTINUATION: f64 = 0.5;

/// What a reader of a file on a network filesystem has beside its other state.
pub(super) struct RemoteState {
    remote: Arc<Remote>,
    /// The file's version at the open.
    version: FileVersion,
    /// When the source last confirmed that, and the count of changes through the mount by then.
    checked: Mutex<(Instant, u64)>,
    /// Whether its reads are passed on from now on.
    is_passed_on: AtomicBool,
    handle: OnceLock<RemoteHandle>,
    bytes_read: AtomicU64,
}

impl RemoteState {
    /// The state for a file that was just opened. `None` for one that was reordered in place.
    pub(super) fn new(remote: &Arc<Remote>, source: &OpenSource) -> Option<Self> {
        let checked = (Instant::now(), remote.changes());
        let version = FileVersion::of(&source.file).ok();
        let version = version.filter(|_| matches!(source.size_if_replaced(), Ok(None)))?;
        // A file that has only just changed could change again, and show the same version.
        let is_settled = version.time_until_settled(Duration::ZERO).is_zero();
        Some(Self {
            remote: remote.clone(),
            version,
            checked: checked.into(),
            is_passed_on: (!is_settled).into(),
            handle: OnceLock::new(),
            bytes_read: 0.into(),
        })
    }
}

impl Reader {
    /// Whether this read is likely to wait for a network.
    pub(crate) fn needs_network(&self, server: &Server, request: Request) -> bool {
        let pages = whole_pages(&(request.offset..request.offset + u64::from(request.length)));
        self.remote.as_ref().is_some_and(|state| match state.handle.get() {
            _ if state.is_passed_on.load(Relaxed) || self.role == FileRole::Other => true,
            Some(handle) => !handle.cached().is_some_and(|cached| cached.holds(&pages)),
            None => !server.store.cache.may_hold(&self.path, &pages),
        })
    }

    /// Answers a read, and returns where in `buffer` the bytes lie.
    pub(super) fn read_remote(
        self: &Arc<Self>,
        (server, state): (&Server, &RemoteState),
        request: Request,
        buffer: &mut Vec<u8>,
    ) -> io::Result<Range<usize>> {
        let (started, mut traffic, mut table_file) = (Instant::now(), Traffic::default(), None);
        let end = state.version.size.min(request.offset.saturating_add(request.length.into()));
        let read @ (bytes, origin) = (&(request.offset..end), Origin::of(request.process));
        let mut found = None;
        if self.may_use_cache(server, state) {
            if bytes.is_empty() {
                return Ok(0..0);
            }
            let is_query =
                self.role == FileRole::Data && !self.streams(server, read, state.version.size);
            if let Some(handle) = self.remote_handle(server, state, is_query) {
                let map = || self.map_remote(server, handle, &mut traffic);
                table_file = is_query
                    .then(|| self.observe(server, state.version, (bytes, request.process), map))
                    .flatten();
                state.bytes_read.fetch_add(bytes.end - bytes.start, Relaxed);
                let ahead = || self.ahead((server, state), table_file.as_deref(), read);
                found = handle.read(bytes, ahead, buffer, &mut traffic);
            }
        }
        // The source also answers if a request failed, so that any error is its own for this read.
        let found = match found {
            Some(found) => found,
            None => {
                let length = state.remote.link.count(|| self.pass_on(request, buffer))?;
                traffic = Traffic {
                    requests: traffic.requests + 1,
                    bytes: traffic.bytes + length as u64,
                };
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

    /// Whether the file is one for the cache, and is still as it was opened.
    fn may_use_cache(&self, server: &Server, state: &RemoteState) -> bool {
        if self.role == FileRole::Other || state.is_passed_on.load(Relaxed) {
            return false;
        }
        // This comes first, so that a writer that has just left is among the changes.
        let is_written = server.source.is_written(self.source.id);
        let (now, (then, changes)) =
            ((Instant::now(), state.remote.changes()), *state.checked.lock());
        let version = match now.0 - then < CHECK_INTERVAL && now.1 == changes {
            true => FileVersion::last_shown(&self.source.file),
            false => FileVersion::of(&self.source.file).inspect(|_| *state.checked.lock() = now),
        };
        let has_changed = is_written
            || state.handle.get().is_some_and(RemoteHandle::is_discarded)
            || version.as_ref().is_ok_and(|version| *version != state.version);
        state.is_passed_on.fetch_or(has_changed, Relaxed);
        !has_changed && version.is_ok()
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
                matches!(source.known_map(self.source.id, state.version), Some(Err(_)));
            let is_plain = is_unmapped || !source.admits(&data);
            let place = (!is_plain).then(|| source.place_of_file(&data)).flatten();
            state.is_passed_on.fetch_or(place.is_none(), Relaxed);
            let is_wanted =
                is_query || self.role == FileRole::Sidecar || server.store.cache.knows(&self.path);
            let table = TableId::of(&place.filter(|_| is_wanted)?.table);
            let open =
                || state.remote.open(self.source.file.clone(), self.found(state.version), table);
            Some(state.handle.get_or_init(open))
        })
    }

    /// Maps the file. One that proves to have no columns leaves the cache.
    fn map_remote(
        &self,
        server: &Server,
        handle: &RemoteHandle,
        traffic: &mut Traffic,
    ) -> Option<MapResult> {
        let map = handle.map(&server.source, traffic)?;
        if map.as_ref().is_err_and(|why| !matches!(why, Unmapped::Unreadable(_))) {
            server.store.cache.discard(&self.path);
        }
        Some(map)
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
