//! The reads of one open file.
//!
//! Locking, outermost first: the device's gate, a file's turn to sweep, a handle's state, a table.

mod miss;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{Mutex, MutexGuard};
use tracing::{error, trace};

use self::miss::tail_sweep;
use super::assemble::Copies;
use super::{Server, Side, Sweep};
use crate::device::{PAGE, PageCache};
use crate::format::ColumnMap;
use crate::source::{FileId, Found, Stamp};
use crate::workload::{Binding, Origin, Process, Seconds, Tracker, Visit, table_dir};

/// A handle that reads nothing for this long has finished its visits.
const IDLE: Seconds = 5.0;
/// How much of a checksum sidecar is fetched at once.
const SIDECAR_WINDOW: u64 = 4 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub offset: u64,
    pub length: u32,
    /// Only a read call carries one. The page cache reads on nobody's behalf.
    pub process: Option<Process>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// It may belong to a table.
    Data,
    /// Hadoop's `.NAME.crc`, read in step with its file.
    Sidecar,
    Other,
}

/// A version of a file that belongs to a table.
struct View {
    map: Arc<ColumnMap>,
    binding: Arc<Binding>,
}

#[derive(Default)]
struct State {
    /// How far the handle has read, while all its reads have run on from offset 0.
    streamed: Option<u64>,
    view: Option<(Stamp, Option<Arc<View>>)>,
    tracker: Tracker,
    process: Option<Process>,
    last_read: Seconds,
    /// A descriptor was closed, and there has been no read since.
    closed: bool,
}

pub struct Reader {
    file: File,
    id: FileId,
    path: PathBuf,
    role: Role,
    cache: PageCache,
    state: Mutex<State>,
}

impl Reader {
    /// `path` is the one that it was opened by, or `None` to learn nothing from this handle.
    pub fn new(file: File, id: FileId, path: Option<PathBuf>) -> Self {
        let path = path.unwrap_or_default();
        let role = match path.file_name().map(|name| name.as_encoded_bytes()) {
            Some([b'.', .., b'.', b'c', b'r', b'c']) => Role::Sidecar,
            _ if table_dir(&path).is_some() => Role::Data,
            _ => Role::Other,
        };
        let state = Mutex::new(State { streamed: Some(0), ..State::default() });
        Self { cache: PageCache::of(&file), file, id, path, role, state }
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn id(&self) -> FileId {
        self.id
    }

    /// Reads into `buffer`, and returns the bytes.
    pub fn read<'a>(
        &self,
        server: &Server,
        request: Request,
        buffer: &'a mut Vec<u8>,
    ) -> io::Result<&'a [u8]> {
        server.counters.reads.fetch_add(1, Relaxed);
        let stamp = Stamp::of(&self.file)?;
        let bytes =
            request.offset..stamp.size.min(request.offset.saturating_add(request.length.into()));
        if bytes.is_empty() {
            return Ok(&[]);
        }
        let plain = Copies {
            server,
            id: self.id,
            size: stamp.size,
            source: &self.file,
            source_cache: self.cache,
            layout: None,
        };
        let attempt =
            AssertUnwindSafe(|| self.serve(&plain, stamp, &bytes, request.process, buffer));
        let found = catch_unwind(attempt).unwrap_or_else(|_| {
            error!(path = ?self.path, "a read panicked; the source serves it");
            plain.read(&[], &bytes, buffer)
        })?;
        Ok(&buffer[found])
    }

    /// Notes that a descriptor was closed. It may have been a duplicate or a forked child's, so the
    /// visits go on until the release, unless someone asks for them first.
    pub fn close(&self) {
        self.state.lock().closed = true;
    }

    /// Ends the visits under way.
    pub fn finish(&self, server: &Server) {
        self.end_visits(server, &mut self.state.lock());
    }

    pub fn finish_if_closed(&self, server: &Server) {
        let mut state = self.state.lock();
        if state.closed {
            self.end_visits(server, &mut state);
        }
    }

    fn end_visits(&self, server: &Server, state: &mut State) {
        if let (Some(1..), Role::Data, Ok(stamp)) =
            (state.streamed, self.role, Stamp::of(&self.file))
            && let Some(Ok(map)) = server.source.known_map(self.id, stamp)
        {
            let view = self.bind(server, map);
            self.end_stream(server, state, view.as_deref());
            state.view = Some((stamp, view));
        }
        let visits = state.tracker.finish();
        self.report(server, state, visits);
    }

    pub fn finish_if_idle(&self, server: &Server) {
        let Some(mut state) = self.state.try_lock() else { return };
        if server.workload.now() - state.last_read > IDLE {
            let visits = state.tracker.finish();
            self.report(server, &state, visits);
        }
    }

    fn serve(
        &self,
        plain: &Copies,
        stamp: Stamp,
        bytes: &Range<u64>,
        process: Option<Process>,
        buffer: &mut Vec<u8>,
    ) -> io::Result<Range<usize>> {
        let server = plain.server;
        trace!(path = ?self.path, handle = ?std::ptr::from_ref(self), ?bytes, process, "read");
        if self.role != Role::Data || self.streams(bytes) {
            return self.read_source(plain, bytes, buffer);
        }
        let layout = server.store.serving(self.id, &stamp);
        let copies = Copies { layout: layout.as_deref(), ..*plain };
        let Some(view) = self.observe(&copies, stamp, bytes, process) else {
            return self.read_source(plain, bytes, buffer);
        };
        if let Some(parts) = copies.cached(bytes) {
            return copies.read(&parts, bytes, buffer);
        }
        server.traffic.reading(|| {
            let parts = self.prefetch(&copies, &view, bytes);
            copies.read(&parts, bytes, buffer)
        })
    }

    fn read_source(
        &self,
        plain: &Copies,
        bytes: &Range<u64>,
        buffer: &mut Vec<u8>,
    ) -> io::Result<Range<usize>> {
        if plain.holds(Side::Source, bytes) {
            return plain.read(&[], bytes, buffer);
        }
        plain.server.traffic.reading(|| {
            if self.role == Role::Sidecar {
                // Read as asked, it would add a seek for each chunk of its file.
                let start = bytes.start / SIDECAR_WINDOW * SIDECAR_WINDOW;
                let window = start..plain.size.min(start + SIDECAR_WINDOW);
                plain.fetch(&Sweep { layout: Vec::new(), source: vec![window] });
            }
            plain.read(&[], bytes, buffer)
        })
    }

    /// Whether this read continues a pass from the start of the file, as a copy's does.
    fn streams(&self, bytes: &Range<u64>) -> bool {
        let State { streamed, closed, .. } = &mut *self.state.lock();
        *closed = false;
        // A checksummed read of the first column also starts at 0, but seldom ends on a page.
        let streams =
            *streamed == Some(bytes.start) && (bytes.start > 0 || bytes.end.is_multiple_of(PAGE));
        if streams {
            *streamed = Some(bytes.end);
        }
        streams
    }

    /// A pass from the start counts as a visit only if it stopped where a column does.
    fn end_stream(&self, server: &Server, state: &mut State, view: Option<&View>) {
        if let (Some(end), Some(View { map, .. })) = (state.streamed.take(), view)
            && Tracker::ends_a_chunk(map, end)
        {
            let visits = state.tracker.record(map, &(0..end), Origin::Direct);
            self.report(server, state, visits);
        }
    }

    /// Learns from a read, mapping the file first if need be.
    fn observe(
        &self,
        copies: &Copies,
        stamp: Stamp,
        bytes: &Range<u64>,
        process: Option<Process>,
    ) -> Option<Arc<View>> {
        let server = copies.server;
        let mut state = self.state.lock();
        if state.view.as_ref().is_none_or(|(known, _)| *known != stamp) {
            // Mapping may wait for the device's gate, whose holders take this lock.
            let map = MutexGuard::unlocked(&mut state, || self.map(copies, stamp, bytes));
            if state.view.as_ref().is_none_or(|(known, _)| *known != stamp) {
                let visits = state.tracker.finish();
                self.report(server, &state, visits);
                state.view = Some((stamp, map.and_then(|map| self.bind(server, map))));
            }
        }
        let state = &mut *state;
        let view = state.view.as_ref().and_then(|(_, view)| view.clone());
        self.end_stream(server, state, view.as_deref());
        let view = view?;

        state.process = process.or(state.process);
        state.last_read = server.workload.now();
        let origin = if process.is_some() { Origin::Direct } else { Origin::Paged };
        if bytes.start > 0 && Tracker::is_tail_probe(&view.map, bytes, origin) {
            view.binding.record_tail_probe(stamp.size - bytes.start);
        }
        let visits = state.tracker.record(&view.map, bytes, origin);
        self.report(server, state, visits);
        Some(view)
    }

    fn map(&self, copies: &Copies, stamp: Stamp, demand: &Range<u64>) -> Option<Arc<ColumnMap>> {
        let read = |bytes: Range<u64>| {
            let mut buffer = Vec::new();
            let found = match copies.cached(&bytes) {
                Some(parts) => copies.read(&parts, &bytes, &mut buffer),
                None => copies.server.traffic.reading(|| {
                    let sweep = tail_sweep(copies, demand);
                    copies.fetch(&sweep);
                    copies.read(&copies.after(&sweep, &bytes), &bytes, &mut buffer)
                }),
            }?;
            buffer.truncate(found.end);
            buffer.drain(..found.start);
            Ok(buffer)
        };
        copies.server.source.map(&Found { path: self.path.clone(), id: self.id, stamp }, read).ok()
    }

    fn bind(&self, server: &Server, map: Arc<ColumnMap>) -> Option<Arc<View>> {
        server.bind(&self.path, &map).map(|binding| Arc::new(View { map, binding }))
    }

    fn report(&self, server: &Server, state: &State, visits: Vec<Visit>) {
        let Some((_, Some(view))) = &state.view else { return };
        for visit in visits {
            view.binding.record(
                &visit,
                (self.id.inode, &view.map),
                state.process,
                server.workload.now(),
            );
            *server.visits.entry(self.id).or_default() += 1;
        }
    }
}
