//! The reads of one open file.
//!
//! Locking, outermost first: the device's gate, a file's turn to sweep, a handle's state, a table.

mod bypass;
mod learn;
mod miss;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use colfs_format::{PAGE, sidecar_owner, whole_pages};
use colfs_system::bytes_requested;
use colfs_workload::{Binding, Process, table_dir};
use parking_lot::Mutex;
use tracing::error;

pub use self::bypass::Bypass;
use self::learn::State;
use super::access::{self, Record};
use super::assemble::Copies;
use super::stats::TableCounters;
use super::{PrefetchPlan, Server, Side, Volume};
use crate::device::PageCache;
use crate::source::{FileId, FileMap, FileVersion};
use crate::store::Layout;
use crate::store::in_place::Marker;

/// How much of a checksum sidecar is fetched at once.
const SIDECAR_WINDOW: u64 = 4 << 20;
/// How far a pass through a replacement is fetched ahead.
const PASS_WINDOW: u64 = 16 << 20;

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
    map: Arc<FileMap>,
    binding: Arc<Binding>,
    counters: TableCounters,
}

pub struct Reader {
    file: Arc<File>,
    id: FileId,
    path: PathBuf,
    role: Role,
    cache: PageCache,
    volume: Arc<Volume>,
    /// What the file was last found to be.
    marked: Mutex<Option<(FileVersion, Option<Marker>)>>,
    /// The layout inside it, if it is a replacement. The handle has nothing else to read.
    embedded: Mutex<Option<(Marker, Arc<Layout>)>>,
    /// The latest reads, while each has run on from the one before.
    run: Mutex<Option<Range<u64>>>,
    state: Mutex<State>,
}

impl Reader {
    /// `path` is the one that it was opened by, or `None` to learn nothing from this handle.
    pub fn new(server: &Server, file: Arc<File>, id: FileId, path: Option<PathBuf>) -> Arc<Self> {
        let path = path.unwrap_or_default();
        let role = match path.file_name() {
            Some(name) if sidecar_owner(name).is_some() => Role::Sidecar,
            _ if table_dir(&path).is_some() && server.source.filter.admits(&path) => Role::Data,
            _ => Role::Other,
        };
        let (run, state) = (Mutex::new(None), Mutex::new(State::new()));
        let (cache, marked) = (PageCache::of(&file), Mutex::new(None));
        let (volume, embedded) = (server.volume_of(id, &path), Mutex::new(None));
        let reader =
            Arc::new(Self { cache, volume, file, id, path, role, marked, embedded, run, state });
        // Asking takes the right to read the file, which may be lost while it is open. If it fails
        // now, each read asks again.
        let _ = FileVersion::of(&reader.file).and_then(|version| reader.marker(&version));
        reader
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn id(&self) -> FileId {
        self.id
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its marker, if this version of the file is a replacement.
    pub fn marker(&self, version: &FileVersion) -> io::Result<Option<Marker>> {
        let mut marked = self.marked.lock();
        let marker = match *marked {
            Some((known, marker)) if known == *version => marker,
            Some((_, None)) if !Marker::is_possible(version) => None,
            known => match (Marker::of_open(&self.file, version), known) {
                (Err(error), Some((known, marker)))
                    if error.kind() == io::ErrorKind::PermissionDenied
                        && known.size == version.size =>
                {
                    marker
                }
                (marker, _) => marker?,
            },
        };
        *marked = Some((*version, marker));
        Ok(marker)
    }

    /// The version of the file as the mount shows it, and its layout if it is a replacement.
    fn version(&self, server: &Server) -> io::Result<(FileVersion, Option<Arc<Layout>>)> {
        let version = FileVersion::of(&self.file)?;
        let Some(marker) = self.marker(&version)? else { return Ok((version, None)) };
        let held = self.embedded.lock().clone().filter(|(held, _)| *held == marker);
        let layout = match held {
            Some((_, layout)) => layout,
            None => {
                let layout = server.store.embedded(&self.file, (self.id, version), &marker)?;
                *self.embedded.lock() = Some((marker, layout.clone()));
                layout
            }
        };
        Ok((FileVersion { size: layout.header.source.size, ..version }, Some(layout)))
    }

    /// Reads into `buffer`, and returns the bytes.
    pub fn read<'a>(
        self: &Arc<Self>,
        server: &Server,
        request: Request,
        buffer: &'a mut Vec<u8>,
    ) -> io::Result<&'a [u8]> {
        let found = match self.try_read(server, request, buffer) {
            // A replacement that is truncated under a read looks damaged to that read.
            Err(error) if crate::store::is_damage(&error) => self.try_read(server, request, buffer),
            found => found,
        };
        Ok(&buffer
            [found.inspect_err(|error| error!(path = ?self.path, %error, "a read failed"))?])
    }

    /// Returns where in `buffer` the bytes lie.
    fn try_read(
        self: &Arc<Self>,
        server: &Server,
        request: Request,
        buffer: &mut Vec<u8>,
    ) -> io::Result<Range<usize>> {
        let (requested, started) = (bytes_requested(), Instant::now());
        let (version, embedded) = self.version(server)?;
        let bytes =
            request.offset..version.size.min(request.offset.saturating_add(request.length.into()));
        if bytes.is_empty() {
            return Ok(0..0);
        }
        let plain = Copies {
            server,
            counters: &server.stats.other,
            id: self.id,
            size: version.size,
            source: &self.file,
            source_cache: self.cache,
            volume: &self.volume,
            layout: embedded.as_deref(),
        };
        let mut view = None;
        let attempt = AssertUnwindSafe(|| {
            if self.role != Role::Data || self.streams(&bytes) {
                return self.read_source(&plain, &bytes, buffer);
            }
            let layout = embedded.clone().or_else(|| server.store.serving(self.id, &version));
            let copies = Copies { layout: layout.as_deref(), ..plain };
            view = self.observe(&copies, version, &bytes, request.process);
            match &view {
                Some(view) => self.read_table(
                    &Copies { counters: &view.counters, ..copies },
                    view,
                    &bytes,
                    buffer,
                ),
                None => self.read_source(&plain, &bytes, buffer),
            }
        });
        let found = catch_unwind(attempt).unwrap_or_else(|_| {
            error!(path = ?self.path, "a read panicked; the source serves it");
            plain.read(&[], &bytes, buffer)
        })?;

        let start = bytes.start - self.run_before(&bytes);
        *self.run.lock() = Some(start..bytes.end);
        let counters = view.as_ref().map_or(plain.counters, |view| &view.counters);
        let device_bytes = bytes_requested() - requested;
        counters.reads.fetch_add(1, Relaxed);
        counters.cache_hits.fetch_add((device_bytes == 0).into(), Relaxed);
        counters.device_bytes.fetch_add(device_bytes, Relaxed);
        if let Some(log) = server.access_log.as_ref().filter(|_| self.path != *"") {
            let (time, ms) = (access::now(), started.elapsed().as_micros() as f64 / 1e3);
            let (path, length) = (self.path.to_string_lossy().into(), found.len() as u64);
            log.add(
                Record::Read { time, path, offset: bytes.start, length, device_bytes, ms },
                None,
            );
        }
        Ok(found)
    }

    /// How far the handle has read in one run up to `bytes`.
    fn run_before(&self, bytes: &Range<u64>) -> u64 {
        self.run
            .lock()
            .as_ref()
            .filter(|run| run.end == bytes.start)
            .map_or(0, |run| run.end - run.start)
    }

    fn read_table(
        &self,
        copies: &Copies,
        view: &View,
        bytes: &Range<u64>,
        buffer: &mut Vec<u8>,
    ) -> io::Result<Range<usize>> {
        let started = Instant::now();
        let found = copies.read_or_fetch(bytes, buffer, || self.prefetch(copies, view, bytes))?;
        if copies.hides_misses() {
            self.prefetch_if_slow(copies, view, bytes, started.elapsed());
        }
        Ok(found)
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
        if let Some(layout) = plain.whole() {
            return self.read_unplanned(plain, layout, bytes, buffer);
        }
        plain.server.io_gate.reading(|| {
            // Where the cache cannot be asked, only the first read is taken for a miss.
            let is_miss = self.cache.is_visible() || self.run.lock().is_none();
            if self.role == Role::Sidecar && is_miss {
                // Read as asked, it would add a seek for each chunk of its file.
                let start = bytes.start / SIDECAR_WINDOW * SIDECAR_WINDOW;
                let window = whole_pages(&(start..plain.size.min(start + SIDECAR_WINDOW)));
                plain.fetch(&PrefetchPlan { layout: Vec::new(), source: vec![window] });
                return plain.read(&[], bytes, buffer);
            }
            // A read that runs on from the last is left to the kernel's readahead.
            let (requested, jumps) = (bytes_requested(), self.run_before(bytes) == 0);
            let sampler = &self.volume.drive.sampler;
            match self.volume.model().filter(|_| jumps && self.cache.is_visible()) {
                Some(model) => _ = sampler.sample(&[(&self.file, whole_pages(bytes))], &model),
                None => sampler.pass(),
            }
            let found = plain.read(&[], bytes, buffer);
            plain
                .counters
                .seeks
                .fetch_add((jumps && bytes_requested() > requested).into(), Relaxed);
            found
        })
    }

    /// The kernel's readahead cannot follow a pass through a replacement, so this stands in for it.
    fn read_unplanned(
        &self,
        copies: &Copies,
        layout: &Layout,
        bytes: &Range<u64>,
        buffer: &mut Vec<u8>,
    ) -> io::Result<Range<usize>> {
        copies.read_or_fetch(bytes, buffer, || {
            let ahead = if self.run_before(bytes) > 0 { PASS_WINDOW } else { 0 };
            let pages = whole_pages(&(bytes.start..copies.size.min(bytes.end + ahead)));
            let sweep = PrefetchPlan { layout: layout.pages.gather(pages), source: Vec::new() };
            copies.fetch(&sweep);
            copies.after(&sweep, bytes)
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
}
