//! Encodes and decodes the header and index at the start of a layout file.

use std::io;
use std::ops::Range;

use bytes::{Buf, BufMut};
use colfs_format::PAGE;

use super::{LayoutOffset, PlanId, TableId, damaged};
use crate::source::{FileVersion, Time};

const MAGIC: &[u8; 8] = b"COLFSLAY";
const VERSION: u32 = 1;
/// The header's size. It fits in one sector, so a crash cannot leave it half rewritten.
pub(super) const HEADER_BYTES: usize = 88;
const EXTENT_BYTES: u64 = 12;
const CHECKSUM_BYTES: u64 = 4;

/// The fixed-size start of a layout: what it was built from, and how large it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The exact version of the file that the pages came from.
    pub source: FileVersion,
    /// The table that it was built for.
    pub table: TableId,
    /// The plan that it follows.
    pub plan: PlanId,
    /// How many consecutive row groups have a column's chunks stored together.
    pub span: u32,
    /// The number of extents in the index.
    pub extents: u32,
    /// The number of pages in the layout, counting each duplicate.
    pub pages: u32,
    /// The CRC-32 of the index, which lists the extents and the page checksums.
    pub index_checksum: u32,
}

impl Header {
    /// The header as it is stored, ending with its checksum.
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        bytes.put_u32_le(VERSION);
        bytes.put_u32_le(self.span);
        for number in [self.table.0, self.plan.0, self.source.inode, self.source.size] {
            bytes.put_u64_le(number);
        }
        for time in [self.source.mtime, self.source.ctime] {
            bytes.put_i64_le(time.seconds);
            bytes.put_u32_le(time.nanos);
        }
        for number in [self.extents, self.pages, self.index_checksum] {
            bytes.put_u32_le(number);
        }
        bytes.put_u32_le(crc32fast::hash(&bytes));
        bytes
    }

    /// Parses a stored header. A wrong magic number, version or checksum counts as damage.
    pub fn decode(bytes: &[u8; HEADER_BYTES]) -> io::Result<Self> {
        let (body, mut checksum) = bytes.split_at(HEADER_BYTES - 4);
        let mut rest = body.strip_prefix(MAGIC).ok_or_else(|| damaged("it is not a layout"))?;
        if rest.get_u32_le() != VERSION {
            return Err(damaged("its format version is unknown"));
        }
        if checksum.get_u32_le() != crc32fast::hash(body) {
            return Err(damaged("its header fails its checksum"));
        }
        let span = rest.get_u32_le().max(1);
        let [table, plan, inode, size] = [(); 4].map(|()| rest.get_u64_le());
        let [mtime, ctime] =
            [(); 2].map(|()| Time { seconds: rest.get_i64_le(), nanos: rest.get_u32_le() });
        let [extents, pages, index_checksum] = [(); 3].map(|()| rest.get_u32_le());
        let source = FileVersion { inode, size, mtime, ctime };
        let (table, plan) = (TableId(table), PlanId(plan));
        Ok(Self { source, table, plan, span, extents, pages, index_checksum })
    }

    /// Where the index lies, in bytes from the start of the header.
    pub fn index(&self) -> Range<u64> {
        index(self.extents.into(), self.pages.into())
    }

    /// The size of a layout file with this header.
    pub(crate) fn file_bytes(&self) -> u64 {
        file_bytes(self.extents.into(), self.pages.into())
    }

    /// Checks and parses the index. Returns the extents, and the checksum of each page.
    pub fn decode_index(&self, mut bytes: &[u8]) -> io::Result<(Vec<Range<u64>>, Vec<u32>)> {
        let index = self.index();
        if bytes.len() as u64 != index.end - index.start
            || crc32fast::hash(bytes) != self.index_checksum
        {
            return Err(damaged("its index fails its checksum"));
        }
        let source_pages = self.source.size.min(i64::MAX as u64).div_ceil(PAGE);
        let mut pages = 0;
        let mut extent = || {
            let (first, count) = (bytes.get_u64_le(), u64::from(bytes.get_u32_le()));
            pages += count;
            let end = first.checked_add(count).filter(|&end| count > 0 && end <= source_pages);
            end.map(|end| first * PAGE..end * PAGE)
        };
        let extents: Option<Vec<_>> = (0..self.extents).map(|_| extent()).collect();
        let extents = extents.filter(|_| pages == u64::from(self.pages));
        let extents = extents.ok_or_else(|| damaged("its index does not fit its source"))?;
        Ok((extents, (0..self.pages).map(|_| bytes.get_u32_le()).collect()))
    }
}

/// The index as it is stored: the extents, then the checksum of each page.
pub(super) fn encode_index(extents: &[Range<u64>], checksums: &[u32]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for extent in extents {
        bytes.put_u64_le(extent.start / PAGE);
        bytes.put_u32_le(((extent.end - extent.start) / PAGE) as u32);
    }
    checksums.iter().for_each(|&checksum| bytes.put_u32_le(checksum));
    bytes
}

/// The size of a layout file with this many extents and pages.
pub(super) fn file_bytes(extents: u64, pages: u64) -> u64 {
    data_start(0, extents, pages).0 + pages * PAGE
}

/// Where the pages start, in a file that has its header at `origin`.
pub(super) fn data_start(origin: u64, extents: u64, pages: u64) -> LayoutOffset {
    LayoutOffset((origin + index(extents, pages).end).next_multiple_of(PAGE))
}

fn index(extents: u64, pages: u64) -> Range<u64> {
    HEADER_BYTES as u64..HEADER_BYTES as u64 + extents * EXTENT_BYTES + pages * CHECKSUM_BYTES
}

/// A page's CRC-32, seeded with its page number in the source so that an intact page in the wrong
/// place fails too.
pub(super) fn page_checksum(source_offset: u64, page: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial((source_offset / PAGE) as u32);
    hasher.update(page);
    hasher.finalize()
}
