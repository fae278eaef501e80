//! Learns from an open handle: maps its file, and turns its reads into visits.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use colfs_system::read_range;
use colfs_workload::{HandleKey, Origin, Process, ReadKind, Seconds, Tracker, Visit};
use parking_lot::MutexGuard;

use super::joint::Fragment;
use super::requests::{Burst, DATANODE};
use super::table_file::Circumstances;
use super::{FileRole, Reader, Sight, TableFile, is_request};
use crate::serve::Server;
use crate::serve::planner::Purpose;
use crate::serve::read_io::ReadIo;
use crate::source::{FileMap, FileVersion, MapResult, SourceFile};

/// A handle that reads nothing for this long has finished its visits.
const IDLE: Seconds = 5.0;
/// The most reads to remember while the file is mapped in the background.
const MAX_BACKLOG: usize = 4096;
/// A read waits for its file's map if that takes one more range of at most this length.
const QUICK_BYTES: u64 = 1 << 20;

/// A handle announces its columns again once they have grown by one part in this many.
const ANNOUNCED_GROWTH: usize = 16;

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
    /// Names the handle to its table.
    key: HandleKey,
    /// How many columns and row groups it has told its process's other readers of.
    announced: (usize, usize),
    last_read: Seconds,
    /// For a DataNode's request, the burst that it is part of.
    pub burst: Option<Arc<Burst>>,
}

impl State {
    /// The state of a handle that has read nothing yet.
    pub(super) fn new() -> Self {
        Self { streamed: Some(0), key: HandleKey(rand::random()), ..Self::default() }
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
        self.leave_scan(server);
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
        if state.burst.is_some() {
            // Only now is it known whether its last read needed the device.
            self.advance_burst(server, state);
            state.burst = None;
            state.tracker.finish();
        }
        let (lone_read, mut visits) = (state.tracker.lone_read(), state.tracker.finish());
        if let Some(offset) = lone_read.filter(|_| state.process.is_some() && !state.has_visited)
            && let (Some(file), Some(visit)) = (state.table_file(), visits.pop())
        {
            let mut circumstances = self.circumstances(state);
            if circumstances.weight > 1 && !file.binding.table().has_joint_visits.load(Relaxed) {
                visits.push(visit);
            } else {
                // A sample of the fragments would teach patterns that no query has.
                circumstances.weight = (circumstances.weight == 1).into();
                state.has_visited = true;
                let fragment = Fragment { visit, offset, time: state.last_read };
                server.joint_visits.add(server, &file, fragment, circumstances);
            }
        }
        self.report(server, state, visits);
    }

    /// Learns from a read. If the file has no map yet, `map_now` gives it one if that is quick.
    pub(super) fn observe(
        self: &Arc<Self>,
        server: &Server,
        version: FileVersion,
        (bytes, process): (&Range<u64>, Option<Process>),
        map_now: impl FnOnce() -> Option<MapResult>,
    ) -> Option<Arc<TableFile>> {
        let (origin, mut state) = (Origin::of(process), self.mapped(server, version, map_now));
        state.process =
            process.or(state.process).or(is_request(server, origin).then_some(DATANODE));
        state.last_read = server.workload.now();
        if let Some(backlog) = &mut state.backlog {
            backlog.extend((backlog.len() < MAX_BACKLOG).then(|| (bytes.clone(), origin)));
            return None;
        }
        self.end_stream(server, &mut state);
        self.record(server, &mut state, bytes, origin);
        state.table_file()
    }

    /// The file as part of its table, for a read of its sidecar by `process`.
    pub(super) fn map_for_sidecar(
        self: &Arc<Self>,
        io: &ReadIo,
        version: FileVersion,
        process: Option<Process>,
    ) -> Option<Arc<TableFile>> {
        let mut state = self.mapped(io.server, version, || self.map_now(io, version, &(0..0)));
        state.process =
            io.server.source.blocks().map_or(process, |_| Some(DATANODE)).or(state.process);
        state.table_file()
    }

    /// Locks the handle's state, once this `version` is mapped or has been queued for that.
    fn mapped(
        self: &Arc<Self>,
        server: &Server,
        version: FileVersion,
        map_now: impl FnOnce() -> Option<MapResult>,
    ) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        if !state.knows(version) {
            let mapped = match state.backlog {
                Some(_) => server.source.known_map(self.source.id, version),
                // Unlock while mapping: it may wait for the I/O gate, whose holders take this lock.
                None => MutexGuard::unlocked(&mut state, map_now),
            };
            match mapped {
                _ if state.knows(version) => {}
                Some(map) => self.switch_version(server, &mut state, version, map.ok()),
                None if state.backlog.is_some() => {}
                None if server.mapper.enqueue(self.clone()) => state.backlog = Some(Vec::new()),
                None => self.switch_version(server, &mut state, version, None),
            }
        }
        state
    }

    /// Maps the file during a read. Returns `None` if that needs more from the middle of the file
    /// than one short range, and that is not cached.
    pub(super) fn map_now(
        &self,
        io: &ReadIo,
        version: FileVersion,
        demand: &Range<u64>,
    ) -> Option<MapResult> {
        let read = |bytes: Range<u64>| {
            let mut buffer = Vec::new();
            let fetch = || io.fetch(&bytes, Purpose::Mapping(demand));
            let found = io.read_or(&bytes, &mut buffer, || io.in_turn(&bytes, fetch))?;
            buffer.truncate(found.end);
            buffer.drain(..found.start);
            Ok(buffer)
        };
        let is_quick = |needs: &[Range<u64>]| {
            matches!(needs, [only] if only.end - only.start <= QUICK_BYTES)
                || needs.iter().all(|need| io.planner().has(need))
        };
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

    /// This `version` of its file.
    pub(super) fn found(&self, version: FileVersion) -> SourceFile {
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
        let table_file = map.and_then(|map| TableFile::new(server, self.found(version), map));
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
        if is_request(server, origin) {
            let file = table_file.clone();
            return self.record_request(server, (state, &file), bytes);
        }
        let visits = state.tracker.record(&table_file.map, bytes, origin);
        if let Some(probe) = state.tracker.take_tail_probe().filter(|_| self.teaches()) {
            table_file.binding.record_tail_probe(probe);
        }
        if state.tracker.row_groups().next().is_none() && origin == Origin::Direct {
            let joint_visits = &server.joint_visits;
            match ReadKind::of(&table_file.map, bytes, origin) {
                ReadKind::Tail => {
                    joint_visits.note_footer(server, table_file, None, state.process);
                    table_file.binding.note_footer(table_file.key(), state.process);
                }
                ReadKind::Footer(group) => {
                    joint_visits.note_footer(server, table_file, Some(group as u32), state.process);
                }
                ReadKind::Columns | ReadKind::Index(_) => {}
            }
        }
        self.report(server, state, visits);
        self.announce(state);
    }

    /// Adds a read to the visit that a DataNode's request is part of. The handle has none of its own.
    fn record_request(
        &self,
        server: &Server,
        (state, file): (&mut State, &Arc<TableFile>),
        bytes: &Range<u64>,
    ) {
        let last = file.map.overlapping(bytes).last().map(|chunk| chunk.row_group);
        let row_group = match (ReadKind::of(&file.map, bytes, Origin::Paged), last) {
            (ReadKind::Columns, Some(row_group)) => row_group,
            (ReadKind::Tail, _) => {
                file.binding.record_tail_probe(file.map.footer().end - bytes.start);
                return file.binding.note_footer(file.key(), state.process);
            }
            _ => return,
        };
        if state.burst.take_if(|burst| burst.row_group != row_group).is_some() {
            state.tracker.finish();
        }
        state.tracker.record(&file.map, bytes, Origin::Paged);
        if state.burst.is_none() {
            let (seen, circumstances) = (state.tracker.seen(), self.circumstances(state));
            state.burst =
                Some(server.requests.join(server, (file, row_group), seen, circumstances));
        }
        self.advance_burst(server, state);
    }

    fn advance_burst(&self, server: &Server, state: &State) {
        if let Some(burst) = &state.burst {
            let is_cold = self.circumstances(state).is_cold;
            burst.advance(state.tracker.seen(), is_cold, server.workload.now());
        }
    }

    /// Tells the table what the handle has read so far, if that is enough news for its cost.
    fn announce(&self, state: &mut State) {
        let (seen, (known, known_groups)) = (state.tracker.seen(), state.announced);
        let columns = seen.columns.len() + seen.doubtful.len();
        if let Some((_, Some(file))) = &state.table_file
            && (columns > known + known / ANNOUNCED_GROWTH || seen.row_groups > known_groups)
            && self.seeks_slowly()
        {
            state.announced = (columns, seen.row_groups);
            let places = (file.key(), state.tracker.row_groups());
            file.binding.announce((state.key, state.process), seen, places, state.last_read);
        }
    }

    /// Records finished `visits`.
    fn report(&self, server: &Server, state: &mut State, visits: Vec<Visit>) {
        state.has_visited |= !visits.is_empty();
        let (Some((_, Some(file))), None) = (&state.table_file, &state.burst) else { return };
        visits.iter().for_each(|visit| file.record(server, visit, self.circumstances(state)));
        let has_ended = !visits.is_empty() || state.tracker.seen().row_groups == 0;
        if has_ended && std::mem::take(&mut state.announced) != (0, 0) {
            file.binding.withdraw(state.key);
        }
    }

    fn circumstances(&self, state: &State) -> Circumstances {
        let footprint = self.footprint.lock();
        // Where the cache cannot be asked, a visit gets the benefit of the doubt. A sample waits only
        // for pages that the kernel's cache has taken over.
        let has_missed = !footprint.waited.is_zero() || !self.cache.is_visible();
        let (weight, is_cold) = match footprint.sight {
            Sight::All => (1, has_missed),
            Sight::Sample(weight) => (weight, false),
            Sight::Misses => (0, has_missed),
        };
        Circumstances {
            process: state.process,
            weight: weight * u64::from(self.teaches()),
            is_cold,
        }
    }

    fn teaches(&self) -> bool {
        self.is_replay.get() != Some(&true)
    }
}
