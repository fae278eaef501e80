//! Learns from an open handle: maps its file, and turns its reads into visits.

use std::ops::Range;
use std::sync::Arc;

use colfs_system::read_range;
use colfs_workload::{FileKey, Origin, Process, Seconds, Tracker, Visit};
use parking_lot::MutexGuard;

use super::{FileRole, Reader, Sight, TableFile};
use crate::serve::Server;
use crate::serve::access::{self, Record};
use crate::serve::planner::Purpose;
use crate::serve::read_io::ReadIo;
use crate::source::{FileMap, FileVersion, MapResult, SourceFile};

/// A handle that reads nothing for this long has finished its visits.
const IDLE: Seconds = 5.0;
/// The most reads to remember while the file is mapped in the background.
const MAX_BACKLOG: usize = 4096;

/// What a handle has read so far, and what is known about its file.
#[derive(Default)]
pub(super) struct State {
    /// How far the handle has read, as long as it has only read sequentially from offset 0.
    pub streamed: Option<u64>,
    /// Groups the reads into visits.
    pub tracker: Tracker,
    /// The process that last read through the handle, if that is known.
    pub process: Option<Process>,
    /// A descriptor was closed, and there has been no read since.
    pub closed: bool,
    /// Whether any visit has ended.
    pub has_visited: bool,
    /// How many misses in a row have waited for other reads in vain.
    pub idle_gathers: u8,
    /// The file version that was last mapped, and its table if it belongs to one.
    table_file: Option<(FileVersion, Option<Arc<TableFile>>)>,
    /// The reads so far, while the file is mapped in the background.
    backlog: Option<Vec<(Range<u64>, Origin)>>,
    /// Whether the kernel has released the handle.
    released: bool,
    last_read: Seconds,
}

impl State {
    /// The state of a handle that has read nothing yet.
    pub(super) fn new() -> Self {
        Self { streamed: Some(0), ..Self::default() }
    }

    fn knows(&self, version: FileVersion) -> bool {
        self.table_file.as_ref().is_some_and(|(known, _)| *known == version)
    }

    /// The file as part of its table, once it is mapped.
    pub(super) fn table_file(&self) -> Option<Arc<TableFile>> {
        self.table_file.as_ref()?.1.clone()
    }
}

impl Reader {
    /// Notes that a descriptor was closed. It may have been a duplicate or a forked child's, so the
    /// visits go on until the release, unless someone asks for them first.
    pub(crate) fn close(&self) {
        self.state.lock().closed = true;
    }

    /// Ends the handle's last visits, when the kernel releases it.
    pub(crate) fn finish(&self, server: &Server) {
        let mut state = self.state.lock();
        state.released = true;
        self.end_visits(server, &mut state);
        drop(state);
        server.stats.settle(self.source.id);
    }

    /// Ends the handle's visits if a descriptor was closed and nothing has been read since.
    pub(crate) fn finish_if_closed(&self, server: &Server) {
        let mut state = self.state.lock();
        if state.closed {
            self.end_visits(server, &mut state);
        }
    }

    /// Ends the handle's visits if it has read nothing for `IDLE`. Skips a handle that is locked.
    pub(crate) fn finish_if_idle(&self, server: &Server) {
        let Some(mut state) = self.state.try_lock() else { return };
        if server.workload.now() - state.last_read > IDLE {
            let visits = state.tracker.finish();
            self.report(server, &mut state, visits);
        }
    }

    fn end_visits(&self, server: &Server, state: &mut State) {
        if let (Some(1..), FileRole::Data) = (state.streamed, self.role)
            && let Ok((version, _)) = self.source.current(&server.store)
            && let Some(Ok(map)) = server.source.known_map(self.source.id, version)
        {
            self.switch_version(server, state, version, Some(map));
        }
        let visits = state.tracker.finish();
        self.report(server, state, visits);
    }

    /// Learns from a read, mapping the file first if that is quick.
    pub(super) fn observe(
        self: &Arc<Self>,
        io: &ReadIo,
        version: FileVersion,
        bytes: &Range<u64>,
        process: Option<Process>,
    ) -> Option<Arc<TableFile>> {
        let server = io.server;
        let mut state = self.state.lock();
        if !state.knows(version) {
            let mapped = match state.backlog {
                Some(_) => server.source.known_map(self.source.id, version),
                // Unlock while mapping: it may wait for the I/O gate, whose holders take this lock.
                None => MutexGuard::unlocked(&mut state, || self.map_now(io, version, bytes)),
            };
            match mapped {
                _ if state.knows(version) => {}
                Some(map) => self.switch_version(server, &mut state, version, map.ok()),
                None if state.backlog.is_some() => {}
                None if server.mapper.enqueue(self.clone()) => state.backlog = Some(Vec::new()),
                None => self.switch_version(server, &mut state, version, None),
            }
        }
        state.process = process.or(state.process);
        state.last_read = server.workload.now();
        let origin = Origin::of(process);
        if let Some(backlog) = &mut state.backlog {
            backlog.extend((backlog.len() < MAX_BACKLOG).then(|| (bytes.clone(), origin)));
            return None;
        }
        self.end_stream(server, &mut state);
        self.record(server, &mut state, bytes, origin);
        state.table_file()
    }

    /// Maps the file during a read. Returns `None` if that needs several ranges from the middle of
    /// the file that are not cached.
    fn map_now(&self, io: &ReadIo, version: FileVersion, demand: &Range<u64>) -> Option<MapResult> {
        let read = |bytes: Range<u64>| {
            let mut buffer = Vec::new();
            let found =
                io.read_or(&bytes, &mut buffer, || io.fetch(&bytes, Purpose::Mapping(demand)))?;
            buffer.truncate(found.end);
            buffer.drain(..found.start);
            Ok(buffer)
        };
        let is_quick =
            |needs: &[Range<u64>]| needs.len() < 2 || needs.iter().all(|n| io.planner().has(n));
        io.server.source.map_if(&self.found(version), read, is_quick)
    }

    /// Maps the file however long that takes, and learns from the reads that came meanwhile.
    pub(in crate::serve) fn map_late(&self, server: &Server) {
        let Ok((version, None)) = self.source.current(&server.store) else { return };
        let read = |bytes| server.io_gate.reading(|| read_range(&self.source.file, bytes));
        let map = server.source.map(&self.found(version), read).ok();
        let mut state = self.state.lock();
        if state.backlog.is_some() {
            self.switch_version(server, &mut state, version, map);
        }
        if state.released {
            self.end_visits(server, &mut state);
        }
    }

    fn found(&self, version: FileVersion) -> SourceFile {
        SourceFile { path: self.path.clone(), id: self.source.id, version }
    }

    /// Ends the current visits, switches to this version of the file, and replays the reads that
    /// were waiting for its map.
    fn switch_version(
        &self,
        server: &Server,
        state: &mut State,
        version: FileVersion,
        map: Option<Arc<FileMap>>,
    ) {
        let visits = state.tracker.finish();
        self.report(server, state, visits);
        let table_file = map.and_then(|map| {
            let binding = server.bind(&self.path, &map)?;
            Some(TableFile {
                counters: server.stats.counters(binding.table().name()),
                payoff: server.stats.payoff(binding.table().name()),
                binding,
                map,
            })
        });
        state.table_file = Some((version, table_file.map(Arc::new)));
        self.end_stream(server, state);
        for (bytes, origin) in state.backlog.take().unwrap_or_default() {
            self.record(server, state, &bytes, origin);
        }
    }

    /// Ends a sequential read from offset 0. It counts as a visit only if it stopped at the end of
    /// a column chunk.
    fn end_stream(&self, server: &Server, state: &mut State) {
        if let Some(end) = state.streamed.take()
            && state
                .table_file()
                .is_some_and(|table_file| Tracker::ends_a_chunk(&table_file.map, end))
        {
            self.record(server, state, &(0..end), Origin::Direct);
        }
    }

    fn record(&self, server: &Server, state: &mut State, bytes: &Range<u64>, origin: Origin) {
        let Some((_, Some(table_file))) = &state.table_file else { return };
        let visits = state.tracker.record(&table_file.map, bytes, origin);
        if let Some(probe) = state.tracker.take_tail_probe() {
            table_file.binding.record_tail_probe(probe);
        }
        self.report(server, state, visits);
    }

    fn report(&self, server: &Server, state: &mut State, visits: Vec<Visit>) {
        state.has_visited |= !visits.is_empty();
        let Some((_, Some(table_file))) = &state.table_file else { return };
        for visit in visits {
            let file = (FileKey(self.source.id.inode), &**table_file.map);
            let weight = match self.sight() {
                Sight::All => 1,
                Sight::Sample(weight) => weight,
                Sight::Misses => 0,
            };
            table_file.binding.record((&visit, weight), file, state.process, server.workload.now());
            server.stats.add_visits(self.source.id, weight);
            if let Some(log) = &server.access_log {
                let names =
                    visit.columns.iter().map(|&c| table_file.map.columns()[c as usize].clone());
                let record = Record::Visit {
                    time: access::now(),
                    table: table_file.binding.table().name().into(),
                    path: self.path.to_string_lossy().into(),
                    row_group: visit.row_group,
                    columns: names.collect(),
                };
                log.add(record, Some(table_file.map.clone()));
            }
        }
    }
}
