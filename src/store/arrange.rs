//! Turns a table's blueprint into the list of page ranges that one file's layout holds.

use std::ops::Range;

use colfs_format::{ColumnMap, GroupMetadata, PAGE, joined, whole_pages};
use colfs_plan::{Blueprint, Piece};
use colfs_workload::ColumnId;

use super::header::file_bytes;

/// The most bytes of page indexes and bloom filters to copy. The rest is read from the source.
const MAX_INDEX_BYTES: u64 = 2 << 20;
/// A row group's own index is copied if the row group is at least this many times its size.
const INDEX_RATIO: u64 = 32;
/// The largest layout, which bounds the memory of its index.
pub(super) const MAX_LAYOUT_BYTES: u64 = 32 << 30;
/// A file gets no layout if its pieces times its spans exceed this.
const MAX_EXTENTS: usize = 2 * colfs_format::MAX_CHUNKS;

/// The pages at the end of a file that go in its layout. `probe` is the most bytes that a reader
/// has been seen to read from the end to find the footer.
fn tail_to_copy(map: &ColumnMap, probe: u64) -> Range<u64> {
    let footer = map.footer();
    let indexes = map.tail().start.max(footer.start.saturating_sub(MAX_INDEX_BYTES));
    whole_pages(&(indexes.min(footer.end.saturating_sub(probe))..footer.end))
}

/// The pages that a layout starts with: the row groups' footers and the tail, which are all that
/// mapping needs, and then the row groups' indexes where those are small.
pub(crate) fn metadata_to_copy(map: &ColumnMap, probe: u64) -> Vec<Range<u64>> {
    let is_small = |GroupMetadata { index, footer }: &&GroupMetadata| {
        !index.is_empty() && (index.end - index.start) * INDEX_RATIO <= footer.end - index.start
    };
    let footers = map.groups().iter().map(|group| whole_pages(&group.footer));
    let mut pages: Vec<_> = footers.chain([tail_to_copy(map, probe)]).collect();
    pages.sort_by_key(|pages| pages.start);
    let indexes = map.groups().iter().filter(is_small).map(|group| whole_pages(&group.index));
    joined(pages.into_iter().chain(indexes).filter(|pages| !pages.is_empty()))
}

/// The ranges of the source to copy, in order, for a layout of at most `budget` bytes. Empty if
/// nothing fits. `index` finds a column of the table in this file.
pub(crate) fn arrange(
    blueprint: &Blueprint,
    map: &ColumnMap,
    index: impl Fn(ColumnId) -> Option<u32>,
    metadata: Vec<Range<u64>>,
    budget: u64,
) -> Vec<Range<u64>> {
    let spans = (0..map.row_groups()).step_by(blueprint.span as usize);
    let spans: Vec<_> =
        spans.map(|first| first..map.row_groups().min(first + blueprint.span)).collect();
    let held = |piece: &&Piece| piece.columns.iter().any(|&id| index(id).is_some());
    let pieces: Vec<&Piece> = blueprint.pieces.iter().filter(held).collect();
    if pieces.len() * spans.len() > MAX_EXTENTS {
        return Vec::new();
    }
    let extents_of = |piece: &Piece, span: &Range<u32>| {
        let columns: Vec<u32> = piece.columns.iter().filter_map(|&id| index(id)).collect();
        let chunks =
            span.clone().flat_map(|g| columns.iter().flat_map(move |&c| map.chunks_of(g, c)));
        let mut pages: Vec<_> = chunks.map(|chunk| whole_pages(&chunk.bytes)).collect();
        pages.sort_by_key(|pages| pages.start);
        joined(pages)
    };
    // Indexed by piece, then by span.
    let mut extents: Vec<Vec<_>> = (pieces.iter())
        .map(|piece| spans.iter().map(|span| extents_of(piece, span)).collect())
        .collect();

    let mut ranked: Vec<_> = pieces.iter().zip(&mut extents).collect();
    ranked.sort_by(|a, b| b.0.worth.total_cmp(&a.0.worth));
    let budget = budget.min(MAX_LAYOUT_BYTES);
    let mut count = metadata.len() as u64;
    let mut pages = metadata.iter().map(|extent| (extent.end - extent.start) / PAGE).sum();
    if file_bytes(count, pages) > budget {
        return Vec::new();
    }
    for (_, extents) in ranked {
        let sizes = extents.iter().flatten().map(|extent| (extent.end - extent.start) / PAGE);
        let more = sizes.fold((count, pages), |(count, pages), size| (count + 1, pages + size));
        if file_bytes(more.0, more.1) <= budget {
            (count, pages) = more;
        } else {
            extents.fill(Vec::new());
        }
    }
    let columns =
        (0..spans.len()).flat_map(|span| extents.iter().flat_map(move |p| p[span].clone()));
    joined(metadata.into_iter().chain(columns))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Three row groups of four columns, each of ten pages and starting four bytes into a page.
    fn arranged(span: u32, pieces: &[(&[u32], f64)], budget_pages: u64) -> Vec<(u64, u64)> {
        let map = ColumnMap::regular(&[10 * PAGE; 4], 3);
        let pieces =
            pieces.iter().map(|&(columns, worth)| Piece { columns: columns.into(), worth });
        let blueprint = Blueprint { span, pieces: pieces.collect() };
        let index = |id| (id < 4).then_some(id);
        let extents =
            arrange(&blueprint, &map, index, metadata_to_copy(&map, 0), budget_pages * PAGE);
        extents.iter().map(|extent| (extent.start / PAGE, extent.end / PAGE)).collect()
    }

    #[test]
    fn the_tail_comes_first_and_a_span_keeps_a_column_together() {
        let pieces: [(&[u32], f64); 3] = [(&[2], 1.0), (&[0], 1.0), (&[9], 1.0)];
        let expected = [(120, 123), (20, 31), (60, 71), (0, 11), (40, 51), (100, 111), (80, 91)];
        assert_eq!(arranged(2, &pieces, 1000), expected);
    }

    #[test]
    fn a_tight_budget_loses_the_least_worthy_piece() {
        let pieces: [(&[u32], f64); 2] = [(&[0], 1.0), (&[2], 2.0)];
        assert_eq!(arranged(3, &pieces, 70).len(), 7);
        assert_eq!(arranged(3, &pieces, 69), [(120, 123), (20, 31), (60, 71), (100, 111)]);
        assert_eq!(arranged(3, &pieces, 3), []);
    }
}
