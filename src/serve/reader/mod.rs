//! Serves the reads of one open file handle, and learns from them.
//!
//! Lock order, outermost first: the I/O gate, a file's prefetch lock, a handle's state, the joint
//! visits or the bursts, one burst, a table.

mod account;
mod benefit;
mod group;
mod joint;
mod learn;
mod miss;
mod remote;
mod requests;
mod run;
mod sidecar;
mod table_file;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use colfs_format::{PAGE, whole_pages};
use colfs_system::bytes_requested;
use colfs_workload::{Origin, Process, table_dir};
use parking_lot::Mutex;
use tracing::error;

use self::account::Served;
use self::benefit::Footprint;
pub(crate) use self::benefit::{Benefit, Sight};
pub(super) use self::joint::JointVisits;
use self::learn::State;
use self::remote::RemoteState;
pub(super) use self::requests::Requests;
use self::run::{Run, continues};
use self::table_file::TableFile;
use super::file_scan::FileScan;
use super::meter::{Heads, Meter};
use super::planner::{CacheView, Location, Purpose};
use super::read_io::ReadIo;
use super::{Caller, Server, Volume};
use crate::device::{PageCache, fetch};
use crate::source::{FileId, FileVersion};
use crate::store::{FileContent, Layout, OpenSource, is_damage};

/// The most that a DataNode sends at a time.
const PACKET: u64 = 64 << 10;

/// Whether a read is part of a request that a DataNode sends to a client.
fn is_request(server: &Server, origin: Origin) -> bool {
    origin == Origin::Paged && server.source.blocks().is_some()
}

/// One read from the kernel. Its offset is in the file as readers see it.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub offset: u64,
    pub length: u32,
    /// The process that called `read`, or `None` if the kernel is filling its page cache.
    pub process: Option<Process>,
    pub caller: Caller,
}

/// What kind of file a handle reads, judged by its path.
#[derive(Clone, Copy, PartialEq, Eq)]
enum FileRole {
    /// It may belong to a table.
    Data,
    /// Hadoop's `.NAME.crc` or a block's `.meta`, read in step with its file.
    Sidecar,
    /// Anything else. Nothing is learned from its reads.
    Other,
}

/// Serves the reads of one open file handle, and records which columns they touch.
pub struct Reader {
    source: OpenSource,
    path: PathBuf,
    role: FileRole,
    cache: PageCache,
    volume: Arc<Volume>,
    /// Present if the file is on a network filesystem with a column cache.
    remote: Option<RemoteState>,
    run: Mutex<Run>,
    state: Mutex<State>,
    footprint: Mutex<Footprint>,
    /// Whether it has read from the start of the file, as a copy does.
    is_copy: AtomicBool,
    /// For a sidecar, the file whose layout has its pages.
    owner: Option<Arc<Reader>>,
    /// For a small file of a table, its part in a scan, from its first read on.
    scan: OnceLock<FileScan>,
    /// For a sidecar, the table that its reads are charged to.
    sidecar_table: Option<String>,
    heads: Mutex<Heads>,
    /// Whether a benchmark reads it, as its first read of a table shows.
    is_replay: OnceLock<bool>,
    /// Whether a DataNode's block scanner reads it, as its first read shows.
    is_scanned: OnceLock<bool>,
    /// Tells it from the other handles in the access log.
    number: u64,
}

impl Reader {
    /// Creates the reader for a newly opened file. `path` is the path that it was opened by, or
    /// `None` to learn nothing from this handle.
    pub fn new(server: &Server, file: Arc<File>, id: FileId, path: Option<PathBuf>) -> Arc<Self> {
        static OPENED: AtomicU64 = AtomicU64::new(1);
        let path = path.unwrap_or_default();
        let source = &server.source;
        let is_in_table = || match source.blocks().inspect(|blocks| blocks.note_read(&path)) {
            Some(_) => source.place_of_file(&path).is_some(),
            None => table_dir(&path).is_some(),
        };
        let role = match source.owner_of(&path) {
            Some(_) => FileRole::Sidecar,
            None if is_in_table() && source.admits(&path) => FileRole::Data,
            None => FileRole::Other,
        };
        let (run, state) = (Mutex::default(), Mutex::new(State::new()));
        let (source, (footprint, is_copy, scan)) = (OpenSource::new(file, id), Default::default());
        let volume = server.volume_of(id, &path);
        let remote = volume.remote().and_then(|remote| RemoteState::new(remote, &source));
        let cache =
            if remote.is_some() { PageCache::Bypassed } else { PageCache::of(&source.file) };
        let mut reader = Self {
            source,
            path,
            role,
            cache,
            volume,
            remote,
            run,
            state,
            footprint,
            is_copy,
            owner: None,
            scan,
            sidecar_table: None,
            is_scanned: OnceLock::new(),
            heads: Heads::new(role == FileRole::Sidecar).into(),
            is_replay: OnceLock::new(),
            number: OPENED.fetch_add(1, Relaxed),
        };
        reader.find_owner(server);
        Arc::new(reader)
    }

    /// The file that it reads.
    pub fn source(&self) -> &OpenSource {
        &self.source
    }

    /// The filesystem that the file is on.
    pub(crate) fn volume(&self) -> &Volume {
        &self.volume
    }

    /// The path that the file was opened by. It is empty if nothing is learned from this handle.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Reads into `buffer`, and returns the bytes.
    pub fn read<'a>(
        self: &Arc<Self>,
        server: &Server,
        request: Request,
        buffer: &'a mut Vec<u8>,
    ) -> io::Result<&'a [u8]> {
        if let Some(remote) = &self.remote {
            let found = self.read_remote(server, remote, request, buffer)?;
            return Ok(&buffer[found]);
        }
        let found = match self.try_read(server, request, buffer) {
            // A replacement that is truncated during a read looks damaged, so try once more.
            Err(error) if is_damage(&error) => self.try_read(server, request, buffer),
            found => found,
        };
        Ok(&buffer[found?])
    }

    /// Returns where in `buffer` the bytes lie.
    fn try_read(
        self: &Arc<Self>,
        server: &Server,
        request: Request,
        buffer: &mut Vec<u8>,
    ) -> io::Result<Range<usize>> {
        let (requested, started) = (bytes_requested(), Instant::now());
        let (version, embedded) = self.source.current(&server.store)?;
        let bytes =
            request.offset..version.size.min(request.offset.saturating_add(request.length.into()));
        if bytes.is_empty() {
            return Ok(0..0);
        }
        let meter = Meter::default();
        let plain = self.io((server, &meter), version, embedded.as_deref());
        let (id, content) = (plain.id, plain.content);
        let (read, mut table_file) = ((&bytes, Origin::of(request.process)), None);
        let attempt = AssertUnwindSafe(|| {
            if self.is_scrubbing(server, read, request) {
                return self.read_other(&plain, read, buffer);
            }
            let is_cached = || plain.holds(&Location::Source(bytes.clone())) == Some(true);
            if let Some(owner) = self.owner.as_ref().filter(|_| !is_cached())
                && let Some(found) =
                    owner.read_checksums((server, &meter), (version, &bytes), request, buffer)
            {
                return Ok(found);
            }
            if self.role != FileRole::Data || self.streams(server, read, version.size) {
                return self.read_other(&plain, read, buffer);
            }
            self.is_replay.get_or_init(|| server.stats.callers.is_replaying(request.caller.thread));
            self.join_as_member(server, version, request.process);
            let layout = content.source().and_then(|_| server.store.serving(id, &version));
            let io = ReadIo { content: content.with_layout(layout.as_deref()), ..plain };
            let map = || self.map_now(&io, version, &bytes);
            table_file = self.observe(server, version, (&bytes, request.process), map);
            match &table_file {
                Some(file) => {
                    self.follow_scan(server, file, &bytes, request.process);
                    self.read_table(&ReadIo { counters: &file.counters, ..io }, file, read, buffer)
                }
                None => self.read_other(&plain, read, buffer),
            }
        });
        let found = catch_unwind(attempt).unwrap_or_else(|_| {
            error!(path = ?self.path, "a read panicked; the source serves it");
            plain.read(&plain.planner().unplanned(&bytes), &bytes, buffer)
        })?;

        self.run.lock().add(&bytes, read.1);
        let (device_bytes, took) = (bytes_requested() - requested, started.elapsed());
        let (bytes, table_file) =
            (bytes.start..bytes.start + found.len() as u64, table_file.as_deref());
        self.account(server, Served { request, bytes, table_file, meter, device_bytes, took });
        Ok(found)
    }

    /// What reading this version of the file works with, leaving out any layout in the store.
    fn io<'a>(
        &'a self,
        (server, meter): (&'a Server, &'a Meter),
        version: FileVersion,
        embedded: Option<&'a Layout>,
    ) -> ReadIo<'a> {
        ReadIo {
            server,
            counters: &server.stats.other,
            meter,
            id: self.source.id,
            content: FileContent::of(&self.source.file, version.size, embedded),
            source_cache: self.cache,
            volume: &self.volume,
            guess: None,
            scan: &self.scan,
        }
    }

    /// Runs `work` on the file as it is now, with its layout.
    fn with_io<T>(
        &self,
        server: &Server,
        work: impl FnOnce(ReadIo, FileVersion) -> T,
    ) -> io::Result<T> {
        let ((version, embedded), meter) = (self.source.current(&server.store)?, Meter::default());
        let io = self.io((server, &meter), version, embedded.as_deref());
        let layout = io.content.source().and_then(|_| server.store.serving(io.id, &version));
        Ok(work(ReadIo { content: io.content.with_layout(layout.as_deref()), ..io }, version))
    }

    /// A query's read of a file of a table.
    fn read_table(
        &self,
        io: &ReadIo,
        file: &TableFile,
        read @ (bytes, _): (&Range<u64>, Origin),
        buffer: &mut Vec<u8>,
    ) -> io::Result<Range<usize>> {
        let started = Instant::now();
        let found = io.read_or(bytes, buffer, || self.on_miss(io, file, read))?;
        if io.hides_misses() {
            self.prefetch_if_slow(io, file, read, started.elapsed());
        }
        Ok(found)
    }

    /// Any other read: of a sidecar, of a file of no table, or as part of a copy.
    fn read_other(
        &self,
        io: &ReadIo,
        (bytes, origin): (&Range<u64>, Origin),
        buffer: &mut Vec<u8>,
    ) -> io::Result<Range<usize>> {
        let run = self.run.lock().before(bytes, origin);
        let Some(file) = io.content.source() else {
            return io.read_or(bytes, buffer, || io.fetch(bytes, Purpose::Other(run)));
        };
        if run > 0 && origin == Origin::Paged && self.cache != PageCache::Bypassed {
            io.server.io_gate.reading(|| {
                // The lock keeps the next read from overtaking this request.
                let mut run = self.run.lock();
                let ahead = match is_request(io.server, origin) {
                    true => run.read_ahead_of_request(bytes),
                    false => run.read_ahead(bytes),
                };
                ahead.inspect(|ahead| fetch(file, ahead));
            });
        }
        let is_held = io.holds(&Location::Source(bytes.clone()));
        if is_held == Some(true) {
            return io.read(&[], bytes, buffer);
        }
        io.server.io_gate.reading(|| {
            // Where the cache cannot be asked, only the first read is taken for a miss.
            let is_miss = is_held.is_some() || !self.run.lock().has_begun();
            if self.role == FileRole::Sidecar && is_miss && self.seeks_slowly() {
                return io.read(&io.fetch(bytes, Purpose::Checksums), bytes, buffer);
            }
            // A sequential read is left to the kernel's readahead. Others are timed as samples of
            // the device's latency.
            let (requested, sampler) = (bytes_requested(), &self.volume.drive.sampler);
            match self.volume.model().filter(|_| run == 0 && is_held.is_some()) {
                Some(model) => _ = sampler.sample(&[(file, whole_pages(bytes))], &model),
                None => sampler.note_untimed(),
            }
            let found = io.read(&[], bytes, buffer);
            io.counters
                .seeks
                .fetch_add((run == 0 && bytes_requested() > requested).into(), Relaxed);
            found
        })
    }

    /// Whether this read continues a sequential pass from the start of the file, as when it is
    /// copied.
    fn streams(&self, server: &Server, (bytes, origin): (&Range<u64>, Origin), size: u64) -> bool {
        let State { streamed, closed, .. } = &mut *self.state.lock();
        *closed = false;
        // A checksummed read of the first column also starts at 0, but seldom ends on a page.
        let streams = streamed.is_some_and(|end| continues(end, bytes, origin))
            && (bytes.start > 0 || bytes.end.is_multiple_of(PAGE))
            // A DataNode's reads all end on a page, but it copies a block in whole packets.
            && (bytes.start > 0 || !is_request(server, origin) || bytes.end >= size.min(PACKET));
        if streams {
            *streamed = Some(bytes.end).max(*streamed);
            self.is_copy.store(true, Relaxed);
        }
        streams
    }
}
