//! The file that holds the cached pages of one source file. `docs/store.md` gives the format.
//!
//! It is sparse, and each page lies at its own offset behind two tables: of checksums, and of heats.
//! A page is held if its checksum is not zero. Every read checks that, so no write needs a sync.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use bytes::{Buf, BufMut};
use colfs_format::{PAGE, joined};
use colfs_system::read_range;
use rustix::fs::{Advice, FallocateFlags, OFlags, fadvise, fallocate};

use super::heat::Heat;
use crate::device::fetch;
use crate::source::{FileVersion, SourceFile, Time};
use crate::store::disk::StoreDir;
use crate::store::{TableId, damaged};

const MAGIC: &[u8; 8] = b"COLFSCAC";
const VERSION: u32 = 1;
const HEADER_BYTES: u64 = 1024;
/// What the header leaves for the path of the source file.
const PATH_BYTES: usize = 960;
/// The size of a page's slot in each table.
const SLOT_BYTES: u64 = 4;
/// The most of the tables that is read into memory at an open.
const PRELOADED_BYTES: u64 = 1 << 20;

/// Which version of which table's file the pages are of.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Header {
    pub table: TableId,
    pub source: FileVersion,
    /// `None` if it is too long to keep.
    pub path: Option<PathBuf>,
}

impl Header {
    /// The header for a `file` of `table`.
    pub(super) fn new(file: &SourceFile, table: TableId) -> Self {
        let path = Some(file.path.clone()).filter(|path| path.as_os_str().len() <= PATH_BYTES);
        Self { table, source: file.version, path }
    }

    fn encode(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        bytes.put_u32_le(VERSION);
        for number in [self.table.0, self.source.inode, self.source.size] {
            bytes.put_u64_le(number);
        }
        for time in [self.source.mtime, self.source.ctime] {
            bytes.put_i64_le(time.seconds);
            bytes.put_u32_le(time.nanos);
        }
        bytes.extend(self.path.iter().flat_map(|path| path.as_os_str().as_bytes()));
        bytes.resize(HEADER_BYTES as usize - size_of::<u32>(), 0);
        bytes.put_u32_le(crc32fast::hash(&bytes));
        bytes
    }

    /// Reads the header of an entry's file.
    pub(super) fn read(file: &File) -> io::Result<Self> {
        let bytes = read_range(file, 0..HEADER_BYTES).map_err(cut_short)?;
        let rest = &mut &bytes[MAGIC.len() + size_of_val(&VERSION)..];
        let [table, inode, size] = [(); 3].map(|()| rest.get_u64_le());
        let [mtime, ctime] =
            [(); 2].map(|()| Time { seconds: rest.get_i64_le(), nanos: rest.get_u32_le() });
        let path =
            rest[..PATH_BYTES].split(|&byte| byte == 0).next().filter(|path| !path.is_empty());
        let path = path.map(|path| OsStr::from_bytes(path).into());
        let header =
            Self { table: TableId(table), source: FileVersion { inode, size, mtime, ctime }, path };
        if header.encode() == bytes { Ok(header) } else { Err(damaged("its header is not valid")) }
    }
}

fn cut_short(error: io::Error) -> io::Error {
    if error.kind() == io::ErrorKind::UnexpectedEof { damaged("it is cut short") } else { error }
}

/// The space that the header and the tables take, for a source file of `size` bytes.
pub(super) fn overhead(size: u64) -> u64 {
    (HEADER_BYTES + 2 * SLOT_BYTES * size.div_ceil(PAGE)).next_multiple_of(PAGE)
}

/// The space that `pages` take.
pub(super) fn space(pages: &Range<u64>) -> u64 {
    (pages.end - pages.start).next_multiple_of(PAGE)
}

/// An open file of cached pages. Its methods take ranges of the source file that start on a page, and
/// end on one or at the end of the file.
pub(crate) struct Entry {
    file: File,
    /// The size of the source file.
    pub(super) size: u64,
}

/// One of the two tables.
#[derive(Clone, Copy)]
enum Slots {
    Checksums,
    Heats,
}

impl Entry {
    /// Creates the file `name`, holding no page.
    pub(super) fn create(disk: &StoreDir, name: &str, header: &Header) -> io::Result<Self> {
        disk.remove(name)?;
        let file = disk.open(name, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL)?;
        let size = header.source.size;
        // Where this is not offered, the tables only take their space later.
        let _ = fallocate(&file, FallocateFlags::empty(), 0, overhead(size));
        file.set_len(overhead(size) + size.next_multiple_of(PAGE))?;
        disk.write(&file, &header.encode(), 0)?;
        Ok(Self::new(file, size))
    }

    /// Opens the file `name`, which was made for a source file of `size` bytes.
    pub(super) fn open(disk: &StoreDir, name: &str, size: u64) -> io::Result<Self> {
        let file = disk.open(name, OFlags::RDWR)?;
        fetch(&file, &(0..overhead(size).min(PRELOADED_BYTES)));
        Ok(Self::new(file, size))
    }

    fn new(file: File, size: u64) -> Self {
        // Readahead would fill memory with the zeros of its holes.
        let _ = fadvise(&file, 0, None, Advice::Random);
        Self { file, size }
    }

    /// Replaces its header with one for a file of the same size.
    pub(super) fn restamp(&self, disk: &StoreDir, header: &Header) -> io::Result<()> {
        disk.write(&self.file, &header.encode(), 0)
    }

    /// Where the slots of `pages` lie.
    fn place(&self, table: Slots, pages: &Range<u64>) -> Range<u64> {
        let before = table as u64 * self.size.div_ceil(PAGE);
        let at = |page| HEADER_BYTES + SLOT_BYTES * (before + page);
        at(pages.start / PAGE)..at(pages.end.div_ceil(PAGE))
    }

    fn slots(&self, table: Slots, pages: &Range<u64>) -> io::Result<Vec<u32>> {
        let bytes = read_range(&self.file, self.place(table, pages)).map_err(cut_short)?;
        Ok(bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect())
    }

    fn set_slots(
        &self,
        table: Slots,
        pages: &Range<u64>,
        values: impl Iterator<Item = u32>,
    ) -> io::Result<()> {
        let bytes = Vec::from_iter(values.flat_map(u32::to_le_bytes));
        self.file.write_all_at(&bytes, self.place(table, pages).start)
    }

    /// Each page of `pages`.
    fn each(&self, pages: &Range<u64>) -> impl Iterator<Item = Range<u64>> + use<'_> {
        pages.clone().step_by(PAGE as usize).map(|start| start..self.size.min(start + PAGE))
    }

    /// The runs of `pages` that it holds.
    pub(crate) fn held(&self, pages: &Range<u64>) -> io::Result<Vec<Range<u64>>> {
        let all = self.each(pages).zip(self.slots(Slots::Checksums, pages)?);
        Ok(joined(all.filter(|&(_, checksum)| checksum != 0).map(|(page, _)| page)))
    }

    /// Whether it holds all of `pages`, as far as the file goes.
    pub(super) fn holds(&self, pages: &Range<u64>) -> bool {
        let pages = pages.start..pages.end.min(self.size);
        pages.is_empty() || self.held(&pages).is_ok_and(|held| held == [pages])
    }

    /// The runs of `pages` that it holds, or that it does not, split where their heat changes.
    pub(super) fn runs(
        &self,
        pages: &Range<u64>,
        is_held: bool,
    ) -> io::Result<Vec<(Range<u64>, Heat)>> {
        let slots = self.slots(Slots::Checksums, pages)?.into_iter();
        let all = self.each(pages).zip(slots.zip(self.slots(Slots::Heats, pages)?));
        let chosen = all.filter(|&(_, (checksum, _))| (checksum != 0) == is_held);
        let mut runs = Vec::from_iter(chosen.map(|(page, (_, heat))| (page, Heat(heat))));
        runs.dedup_by(|(page, heat), (run, run_heat)| {
            let continues = page.start == run.end && heat == run_heat;
            if continues {
                run.end = page.end;
            }
            continues
        });
        Ok(runs)
    }

    /// Fills `buffer` with `pages`. Returns false if it does not hold them all.
    pub(super) fn read(&self, pages: &Range<u64>, buffer: &mut [u8]) -> io::Result<bool> {
        let checksums = self.slots(Slots::Checksums, pages)?;
        if checksums.contains(&0) {
            return Ok(false);
        }
        self.file.read_exact_at(buffer, overhead(self.size) + pages.start).map_err(cut_short)?;
        match checksums_of(pages.start, buffer).eq(checksums) {
            true => Ok(true),
            false => Err(damaged("a page fails its checksum")),
        }
    }

    /// Changes the heat of each of `pages`, held or not, given where it starts. Of two changes at once,
    /// one may be lost.
    pub(super) fn reheat(
        &self,
        pages: &Range<u64>,
        change: impl Fn(u64, Heat) -> Heat,
    ) -> io::Result<()> {
        let heats = self.each(pages).zip(self.slots(Slots::Heats, pages)?);
        self.set_slots(
            Slots::Heats,
            pages,
            heats.map(|(page, heat)| change(page.start, Heat(heat)).0),
        )
    }

    /// Stores `data` as the bytes of `pages`.
    pub(super) fn put(&self, disk: &StoreDir, pages: &Range<u64>, data: &[u8]) -> io::Result<()> {
        disk.write(&self.file, data, overhead(self.size) + pages.start)?;
        self.set_slots(Slots::Checksums, pages, checksums_of(pages.start, data))
    }

    /// Gives up `pages`, and their space.
    pub(super) fn evict(&self, disk: &StoreDir, pages: &Range<u64>) -> io::Result<()> {
        self.set_slots(Slots::Checksums, pages, self.each(pages).map(|_| 0))?;
        let start = overhead(self.size) + pages.start;
        disk.punch(&self.file, &(start..start + space(pages)))
    }
}

/// The checksum of each page of `data`, which begins at `start`. Each also depends on where its page
/// belongs, and none is zero.
fn checksums_of(start: u64, data: &[u8]) -> impl Iterator<Item = u32> {
    data.chunks(PAGE as usize).zip(start / PAGE..).map(|(page, number)| {
        let mut hasher = crc32fast::Hasher::new_with_initial(number as u32);
        hasher.update(page);
        hasher.finalize().max(1)
    })
}
