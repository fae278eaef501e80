//! An open layout file: copies of pages of one source file, in planned order.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use colfs_format::PAGE;
use colfs_system::read_range;
use rustix::fs::{Advice, fadvise};

use super::arrange::MAX_LAYOUT_BYTES;
use super::header::{HEADER_BYTES, data_start, page_checksum};
use super::{Header, LayoutOffset, PageMap, damaged};
use crate::device::PageCache;

#[derive(Debug)]
pub struct Layout {
    pub file: Arc<File>,
    pub cache: PageCache,
    pub header: Header,
    pub pages: PageMap,
    checksums: Vec<u32>,
}

impl Layout {
    pub fn open(file: File) -> io::Result<Self> {
        let header = read_header(&file)?;
        Self::with_header(file.into(), header, 0)
    }

    /// Opens the layout that starts at `origin` of a replacement.
    pub(super) fn open_whole(file: Arc<File>, origin: u64) -> io::Result<Self> {
        let mut bytes = [0; HEADER_BYTES];
        file.read_exact_at(&mut bytes, origin)?;
        let header = Header::decode(&bytes)?;
        if header.extents > header.pages
            || header.file_bytes() > file.metadata()?.len().min(MAX_LAYOUT_BYTES)
        {
            return Err(damaged("its size is wrong"));
        }
        let layout = Self::with_header(file, header, origin)?;
        let size = header.source.size.min(i64::MAX as u64);
        if layout.pages.covers(size) { Ok(layout) } else { Err(damaged("it lacks a page")) }
    }

    fn with_header(file: Arc<File>, header: Header, origin: u64) -> io::Result<Self> {
        // The kernel's readahead knows nothing of the plan. Prefetch takes its place.
        let _ = fadvise(&file, 0, None, Advice::Random);
        let index = read_range(&file, origin + header.index().start..origin + header.index().end)?;
        let (extents, checksums) = header.decode_index(&index)?;
        let pages =
            PageMap::new(extents, data_start(origin, header.extents.into(), header.pages.into()));
        Ok(Self { cache: PageCache::of(&file), file, header, pages, checksums })
    }

    /// Fills `pages` from the copy at offset `copy` of the pages at offset `source`.
    ///
    /// Every page is checked on every read. That costs less than the copy beside it, and covers
    /// damage that arrives after the first.
    pub fn read(&self, copy: LayoutOffset, source: u64, pages: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(pages, copy.0)?;
        let checksums = &self.checksums[((copy - self.pages.data().start) / PAGE) as usize..];
        let offsets = (source..).step_by(PAGE as usize);
        let mut checks = pages.chunks(PAGE as usize).zip(offsets).zip(checksums);
        match checks.all(|((page, offset), &checksum)| page_checksum(offset, page) == checksum) {
            true => Ok(()),
            false => Err(damaged("a page fails its checksum")),
        }
    }

    pub(crate) fn heap_bytes(&self) -> usize {
        self.pages.heap_bytes() + size_of_val(&self.checksums[..])
    }
}

pub(super) fn read_header(file: &File) -> io::Result<Header> {
    let size = file.metadata()?.len();
    let mut bytes = [0; HEADER_BYTES];
    file.read_exact_at(&mut bytes[..HEADER_BYTES.min(size as usize)], 0)?;
    let header = Header::decode(&bytes)?;
    if size == header.file_bytes() { Ok(header) } else { Err(damaged("its size is wrong")) }
}
