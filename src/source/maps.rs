//! The column maps of the source's files, within a limit on memory.

use std::io;
use std::ops::{Deref, Range};
use std::sync::Arc;

use colfs_format::{Chunk, ColumnMap, MAX_CHUNKS, PartialMap, Unmapped, starts_columnar};

use super::hdfs::FilePart;
use super::{FileId, FileVersion, Source, SourceFile};
use crate::cache::{BoundedCache, bounded};
use crate::memory::{MemoryLimits, Pool, Reservation};

/// The memory reserved for each byte of a footer: the footer itself, and up to twice as much again
/// for its parsed chunks.
const PARSING_FACTOR: usize = 3;
/// The most that the chunks of one footer take while they are parsed and sorted.
const MAX_PARSED_BYTES: usize = 2 * size_of::<Chunk>() * MAX_CHUNKS;
/// Footers up to this size are parsed without reserving memory, since they are too small to be
/// worth waiting for it.
const SMALL_FOOTER: usize = 128 << 10;
/// What a cache entry costs beside its map.
const ENTRY_BYTES: usize = 1024;

/// The reason shown for a file that is served unchanged because its map did not fit in memory.
pub(crate) const NO_ROOM_FOR_MAP: &str =
    "open files left no room for its column map within --memory";

/// Why a block has no map while its file cannot be read through WebHDFS.
const OUT_OF_REACH: Unmapped = Unmapped::Unreadable(io::ErrorKind::HostUnreachable);

/// A column map, which counts against the limit for as long as anyone holds it.
#[derive(Debug)]
pub struct FileMap {
    map: ColumnMap,
    _memory: Reservation,
}

impl Deref for FileMap {
    type Target = ColumnMap;

    fn deref(&self) -> &ColumnMap {
        &self.map
    }
}

/// A file's map, or why it has none.
pub(crate) type MapResult = Result<Arc<FileMap>, Unmapped>;

/// The cache of column maps by file version, and the memory pools that bound maps and parsing.
pub(super) struct Maps {
    cache: BoundedCache<(FileId, FileVersion), MapResult>,
    /// The memory for maps, whether in the cache or in open handles.
    held: Arc<Pool>,
    /// The memory for footers while they are parsed.
    parsing: Arc<Pool>,
    /// The same for those from other machines, which no read of a local file may wait for.
    fetching: Arc<Pool>,
}

impl Maps {
    /// An empty cache within `limits`.
    pub(super) fn new(limits: &MemoryLimits) -> Self {
        let weigh = |map: &MapResult| ENTRY_BYTES + map.as_ref().map_or(0, |map| map.heap_bytes());
        Self {
            // The rest is left for maps that only open handles still hold.
            cache: bounded(limits.maps / 4 * 3, weigh),
            held: Pool::new(limits.maps),
            parsing: Pool::new(limits.footers),
            fetching: Pool::new(limits.footers / 2),
        }
    }

    /// Reads and parses a file's metadata, with memory from `pool`. `None` if the ranges needed beyond
    /// the tail are not `quick` to read.
    fn parse(
        &self,
        pool: &Arc<Pool>,
        size: u64,
        mut read: impl FnMut(Range<u64>) -> io::Result<Vec<u8>>,
        quick: impl FnOnce(&[Range<u64>]) -> bool,
    ) -> Option<MapResult> {
        let (mut total, mut longest, mut reserved, mut memory) = (0, 0, 0, None::<Reservation>);
        let mut read = |bytes: Range<u64>| {
            let length = (bytes.end - bytes.start) as usize;
            (total, longest) = (total + length, length.max(longest));
            // A long footer is read in windows, of which only one is held at a time.
            let needed = (PARSING_FACTOR * total).min(PARSING_FACTOR * longest + MAX_PARSED_BYTES);
            match &mut memory {
                _ if needed > 2 * pool.limit() => {
                    return Err(io::ErrorKind::FileTooLarge.into());
                }
                Some(memory) => memory.grow(needed - reserved),
                None if total <= SMALL_FOOTER => {}
                None => memory = Some(pool.reserve(needed)),
            }
            reserved = needed;
            read(bytes)
        };
        let map = match PartialMap::read(size, &mut read) {
            Ok(outline) if !quick(&outline.still_needs()) => return None,
            outline => outline.and_then(|outline| outline.finish(read)),
        };
        Some(match map {
            Err(Unmapped::Unreadable(io::ErrorKind::FileTooLarge)) => {
                Err(Unmapped::OverLimit("footer size within --memory"))
            }
            map => map.and_then(|map| self.hold(map)),
        })
    }

    /// The map of a block that is a part of a file in HDFS. The whole file's map is kept too, for its
    /// other blocks.
    fn of_part(&self, part: &FilePart) -> MapResult {
        let bytes = part.bytes.clone().filter(|_| part.is_within_reach()).ok_or(OUT_OF_REACH)?;
        let key @ (_, FileVersion { size, .. }) = part.whole();
        let whole = self.cache.get(&key).unwrap_or_else(|| {
            let map = self.parse(&self.fetching, size, part.reader(), |_| true);
            let map = map.expect("it may be slow");
            if !matches!(map, Err(Unmapped::Unreadable(_))) {
                self.cache.insert(key, map.clone());
            }
            map
        });
        let map = whole?.part(bytes);
        if map.chunks().is_empty() { Err(Unmapped::Empty) } else { self.hold(map) }
    }

    fn hold(&self, map: ColumnMap) -> MapResult {
        let memory = self.held.try_reserve(map.heap_bytes()).or_else(|| {
            self.cache.retain(|_, map| map.as_ref().is_ok_and(|map| Arc::strong_count(map) > 1));
            self.held.try_reserve(map.heap_bytes())
        });
        let memory = memory.ok_or(Unmapped::Unreadable(io::ErrorKind::OutOfMemory))?;
        Ok(Arc::new(FileMap { map, _memory: memory }))
    }
}

impl Source {
    /// The column map of one version of a file. `read` is called only if it is not yet known.
    pub fn map(
        &self,
        file: &SourceFile,
        read: impl FnMut(Range<u64>) -> io::Result<Vec<u8>>,
    ) -> MapResult {
        // This may take long, so it puts no placeholder in the cache that others would wait on.
        self.known_map(file.id, file.version).unwrap_or_else(|| {
            let map = match self.part_of_file(file) {
                Some(part) => self.maps.of_part(&part),
                None => self.parse_whole(file, read, |_| true).expect("it may be slow"),
            };
            let map = self.cacheable_map(file, map)?;
            self.maps.cache.insert((file.id, file.version), map.clone());
            map
        })
    }

    /// Like [`Self::map`], but gives up unless the ranges that it needs beyond the tail are
    /// `quick` to read. Callers at the same time share the work.
    pub(crate) fn map_if(
        &self,
        file: &SourceFile,
        read: impl FnMut(Range<u64>) -> io::Result<Vec<u8>>,
        quick: impl FnOnce(&[Range<u64>]) -> bool,
    ) -> Option<MapResult> {
        let attempt = || match self.part_of_file(file) {
            // A read must never wait for another machine.
            Some(part) => (!part.is_within_reach()).then_some(Err(OUT_OF_REACH)),
            None => self.parse_whole(file, read, quick),
        };
        let parse = || match attempt() {
            Some(map) => self.cacheable_map(file, map).map_err(Some),
            None => Err(None),
        };
        let map = self.maps.cache.get_or_insert_with(&(file.id, file.version), parse);
        map.map_or_else(|failure| failure.map(Err), Some)
    }

    /// Like [`Self::map_if`], for a file on a network. It holds no memory that a local file waits for.
    pub(crate) fn map_remote_if(
        &self,
        file: &SourceFile,
        read: impl FnMut(Range<u64>) -> io::Result<Vec<u8>>,
        quick: impl FnOnce(&[Range<u64>]) -> bool,
    ) -> MapResult {
        let parse = || {
            let map = self.maps.parse(&self.maps.fetching, file.version.size, read, quick);
            self.cacheable_map(file, map.unwrap_or(Err(Unmapped::OverLimit("metadata to fetch"))))
        };
        self.maps.cache.get_or_insert_with(&(file.id, file.version), parse)?
    }

    fn part_of_file(&self, file: &SourceFile) -> Option<FilePart<'_>> {
        self.blocks()?.part(&file.path, file.version.size)
    }

    /// Maps a file from its own bytes.
    fn parse_whole(
        &self,
        file: &SourceFile,
        mut read: impl FnMut(Range<u64>) -> io::Result<Vec<u8>>,
        quick: impl FnOnce(&[Range<u64>]) -> bool,
    ) -> Option<MapResult> {
        // The last block of a longer file has a footer too, whose offsets do not fit it.
        if self.blocks().is_some() && self.namespace().is_none() && file.version.size >= 4 {
            match read(0..4).map(<[u8; 4]>::try_from) {
                Ok(Ok(start)) if starts_columnar(&start) => {}
                Ok(_) => return Some(Err(Unmapped::UnknownFormat)),
                Err(error) => return Some(Err(Unmapped::Unreadable(error.kind()))),
            }
        }
        self.maps.parse(&self.maps.parsing, file.version.size, read, quick)
    }

    /// Records why the file has no map, if so, and returns `Ok` with a result that may be cached. A
    /// failed read or a lack of memory says nothing about the file, so it is returned as `Err`.
    fn cacheable_map(&self, file: &SourceFile, map: MapResult) -> Result<MapResult, Unmapped> {
        let reason = map.as_ref().err().map(|reason| match reason {
            Unmapped::Unreadable(io::ErrorKind::OutOfMemory) => NO_ROOM_FOR_MAP.into(),
            reason => reason.to_string(),
        });
        self.note_left_alone(&file.path, reason);
        match map {
            Err(failure @ Unmapped::Unreadable(_)) => Err(failure),
            map => Ok(map),
        }
    }

    /// The cached result for this version of a file, if there is one. It reads nothing.
    pub(crate) fn known_map(&self, id: FileId, version: FileVersion) -> Option<MapResult> {
        self.maps.cache.get(&(id, version))
    }

    /// The most memory that work on one footer may take.
    pub(crate) fn footer_memory(&self) -> usize {
        self.maps.parsing.limit()
    }
}
