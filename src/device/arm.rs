//! Issues prefetches to a single spinning disk, in an order that avoids needless seeks.
//!
//! A disk serves the nearest request in its queue. Given all the pieces of a long run at once, and
//! coming from beyond it, it takes the last piece first and works backwards, a seek for each. So a
//! long run is opened with one request, and the rest follows once the head is there.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use colfs_format::PAGE;

use super::{ONE_REQUEST, Run, fetch};

/// Prefetches `runs`, the short ones first, and returns when the last is under way.
pub(super) fn feed(runs: Vec<Run>) {
    let (long, short): (Vec<_>, Vec<_>) =
        runs.into_iter().partition(|(_, r)| r.end - r.start > ONE_REQUEST);
    // The disk orders single requests better than anyone can from outside.
    short.iter().for_each(|(file, run)| fetch(file, run));
    short.iter().for_each(|(file, run)| wait_for(file, run));
    for (file, run) in long {
        let opening = run.start..run.start + ONE_REQUEST;
        fetch(file, &opening);
        wait_for(file, &opening);
        fetch(file, &(opening.end..run.end));
    }
}

/// Blocks until the last page of `run` is in the page cache. An error is left for the read that
/// needs the page.
pub(super) fn wait_for(file: &File, run: &Range<u64>) {
    let _ = file.read_at(&mut [0], run.end.saturating_sub(PAGE));
}
