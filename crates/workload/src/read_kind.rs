//! Classifies a read as one of column data or of metadata, even when its range covers some of both.

use std::ops::Range;

use colfs_format::{ColumnMap, PAGE};

use super::Process;

/// Hadoop's checksummed reads are aligned to this.
pub(crate) const CHECKSUM_BLOCK: u64 = 512;

/// How a read reached the mount.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// A read call, with its exact range.
    Direct,
    /// The kernel's page cache, for a page fault or readahead: whole pages, and maybe extra ones.
    Paged,
}

impl Origin {
    /// The origin of a read by `process`. The kernel names none when it fills its cache.
    pub fn of(process: Option<Process>) -> Self {
        if process.is_some() { Self::Direct } else { Self::Paged }
    }

    /// The most that alignment adds at either end of a read.
    pub(super) fn sliver(self) -> u64 {
        match self {
            Self::Direct => CHECKSUM_BLOCK - 1,
            Self::Paged => PAGE - 1,
        }
    }
}

/// Which part of a file a read is meant for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadKind {
    /// Column chunks.
    Columns,
    /// The end of the file. A read that looks for the footer may start among the columns.
    Tail,
    /// The footer of this row group. A buffered read may run on into the next.
    Footer(usize),
    /// The index of this row group.
    Index(usize),
}

impl ReadKind {
    /// Classifies a read of `bytes`, allowing for the alignment that its `origin` adds.
    pub fn of(map: &ColumnMap, bytes: &Range<u64>, origin: Origin) -> Self {
        let (footer, sliver) = (map.footer(), origin.sliver());
        let reaches_footer = match origin {
            Origin::Direct => bytes.end >= footer.end || bytes.end > footer.start + sliver,
            Origin::Paged => bytes.end > footer.start,
        };
        if reaches_footer || bytes.start >= map.tail().start {
            return Self::Tail;
        }
        let slack = if bytes.start.is_multiple_of(sliver + 1) { sliver } else { 0 };
        let starts_with = |part: &Range<u64>| {
            bytes.start + slack >= part.start
                && bytes.end.min(part.end) > bytes.start.max(part.start) + slack
        };
        let group = map.groups().partition_point(|group| group.footer.end <= bytes.start + slack);
        match map.groups().get(group) {
            Some(metadata) if starts_with(&metadata.index) => Self::Index(group),
            Some(metadata) if starts_with(&metadata.footer) => Self::Footer(group),
            _ => Self::Columns,
        }
    }
}

#[cfg(test)]
mod tests {
    use colfs_format::{Chunk, GroupMetadata};

    use super::*;

    #[test]
    fn a_read_of_a_row_groups_metadata_is_known_by_where_it_starts() {
        let starts = [3, 100_003];
        let chunk = |(row_group, at)| Chunk { bytes: at + 5000..at + 90_000, column: 0, row_group };
        let group = |at| GroupMetadata { index: at..at + 5000, footer: at + 90_000..at + 100_000 };
        let chunks = (0..).zip(starts).map(chunk).collect();
        let map = ColumnMap::new(vec!["a".into()], chunks, 210_000..220_000);
        let map = map.with_groups(starts.map(group).into());

        let kind = |bytes| ReadKind::of(&map, &bytes, Origin::Direct);
        assert_eq!(kind(90_003..100_003), ReadKind::Footer(0));
        assert_eq!(kind(89_600..155_136), ReadKind::Footer(0), "aligned and buffered");
        assert_eq!(kind(99_840..101_376), ReadKind::Index(1));
        assert_eq!(kind(4608..90_112), ReadKind::Columns, "a sliver of each");
        assert_eq!(kind(89_600..90_112), ReadKind::Columns);
        assert_eq!(kind(190_003..200_003), ReadKind::Tail);
    }
}
