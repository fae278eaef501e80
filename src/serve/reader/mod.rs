//! The reads of one open file.
//!
//! Locking, outermost first: the device's gate, a file's turn to sweep, a handle's state, a table.

mod learn;
mod miss;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use tracing::{error, trace};

use self::learn::State;
use super::assemble::Copies;
use super::{Server, Side, Sweep};
use crate::device::{PAGE, PageCache};
use crate::format::ColumnMap;
use crate::source::{FileId, Stamp};
use crate::workload::{Binding, Process, table_dir};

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
    pub fn new(file: File, id: FileId, path: Option<PathBuf>) -> Arc<Self> {
        let path = path.unwrap_or_default();
        let role = match path.file_name().map(|name| name.as_encoded_bytes()) {
            Some([b'.', .., b'.', b'c', b'r', b'c']) => Role::Sidecar,
            _ if table_dir(&path).is_some() => Role::Data,
            _ => Role::Other,
        };
        let state = Mutex::new(State::new());
        Arc::new(Self { cache: PageCache::of(&file), file, id, path, role, state })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn id(&self) -> FileId {
        self.id
    }

    /// Reads into `buffer`, and returns the bytes.
    pub fn read<'a>(
        self: &Arc<Self>,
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

    fn serve(
        self: &Arc<Self>,
        plain: &Copies,
        stamp: Stamp,
        bytes: &Range<u64>,
        process: Option<Process>,
        buffer: &mut Vec<u8>,
    ) -> io::Result<Range<usize>> {
        let server = plain.server;
        trace!(path = ?self.path, handle = ?Arc::as_ptr(self), ?bytes, process, "read");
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
}
