//! Rounds byte ranges to whole pages, and merges ranges that touch.

use std::ops::Range;

/// The unit in which the page cache reads a device, and in which layouts copy a file.
pub const PAGE: u64 = 4096;

/// `bytes`, widened to whole pages.
pub fn whole_pages(bytes: &Range<u64>) -> Range<u64> {
    bytes.start / PAGE * PAGE..bytes.end.next_multiple_of(PAGE)
}

/// Merges each extent into the one before it, if it starts inside that one or at its end. It does
/// not sort, so extents that are in a layout's order stay in it.
pub fn joined(extents: impl IntoIterator<Item = Range<u64>>) -> Vec<Range<u64>> {
    let mut extents = Vec::from_iter(extents);
    extents.dedup_by(|next, kept| {
        let continues = (kept.start..=kept.end).contains(&next.start);
        if continues {
            kept.end = kept.end.max(next.end);
        }
        continues
    });
    extents
}
