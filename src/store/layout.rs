//! An open layout file: copies of pages of one source file, in planned order.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::{Advice, fadvise};

use super::header::{HEADER_BYTES, page_checksum};
use super::{Header, PageMap, damaged};
use crate::device::{PAGE, PageCache};
use crate::source::read_range;

/// The most that is compared at a time.
const COMPARE_BYTES: u64 = 1 << 20;

#[derive(Debug)]
pub struct Layout {
    pub file: File,
    pub cache: PageCache,
    pub header: Header,
    pub pages: PageMap,
    checksums: Vec<u32>,
}

impl Layout {
    pub fn open(file: File) -> io::Result<Self> {
        // The kernel's readahead knows nothing of the plan. Prefetch takes its place.
        let _ = fadvise(&file, 0, None, Advice::Random);
        let header = read_header(&file)?;
        let (extents, checksums) = header.decode_index(&read_range(&file, header.index())?)?;
        let pages = PageMap::new(extents, header.index().end.next_multiple_of(PAGE));
        Ok(Self { cache: PageCache::of(&file), file, header, pages, checksums })
    }

    /// Fills `pages` from the copy at offset `copy` of the pages at offset `source`.
    ///
    /// Every page is checked on every read. That costs less than the copy beside it, and covers
    /// damage that arrives after the first.
    pub fn read(&self, copy: u64, source: u64, pages: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(pages, copy)?;
        let checksums = &self.checksums[((copy - self.pages.data().start) / PAGE) as usize..];
        let offsets = (source..).step_by(PAGE as usize);
        let mut checks = pages.chunks(PAGE as usize).zip(offsets).zip(checksums);
        match checks.all(|((page, offset), &checksum)| page_checksum(offset, page) == checksum) {
            true => Ok(()),
            false => Err(damaged("a page fails its checksum")),
        }
    }

    /// Whether every copy equals `source`. Without one, only the checksums are tested.
    pub fn matches(&self, source: Option<&File>) -> io::Result<bool> {
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for (extent, copy) in self.pages.placed() {
            for start in extent.clone().step_by(COMPARE_BYTES as usize) {
                let length = COMPARE_BYTES.min(extent.end - start);
                ours.resize(length as usize, 0);
                self.read(copy + start - extent.start, start, &mut ours)?;
                if let Some(source) = source {
                    theirs.resize(length as usize, 0);
                    read_pages(source, self.header.source.size, start, &mut theirs)?;
                    if ours != theirs {
                        return Ok(false);
                    }
                }
            }
        }
        Ok(true)
    }

    pub fn heap_bytes(&self) -> usize {
        self.pages.heap_bytes() + size_of_val(&self.checksums[..])
    }
}

pub fn read_header(file: &File) -> io::Result<Header> {
    let size = file.metadata()?.len();
    let mut bytes = [0; HEADER_BYTES];
    file.read_exact_at(&mut bytes[..HEADER_BYTES.min(size as usize)], 0)?;
    let header = Header::decode(&bytes)?;
    if size == header.file_bytes() { Ok(header) } else { Err(damaged("its size is wrong")) }
}

/// Fills `pages` from a source of `size` bytes, with zeros past its end.
pub fn read_pages(source: &File, size: u64, offset: u64, pages: &mut [u8]) -> io::Result<()> {
    let (data, padding) = pages.split_at_mut(pages.len().min((size - offset) as usize));
    padding.fill(0);
    source.read_exact_at(data, offset)
}
