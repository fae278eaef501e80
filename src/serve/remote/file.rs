//! What all the handles of one version of a remote file share.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use colfs_format::whole_pages;
use parking_lot::Mutex;
use rangemap::RangeSet;

use super::piece::Pieces;
use crate::source::{FileMap, SourceFile};
use crate::store::CachedPages;

/// One version of a file on a network filesystem, while it is being read.
pub(super) struct RemoteFile {
    pub found: SourceFile,
    /// Its entry in the cache, if there is room for one.
    pub cached: OnceLock<Option<CachedPages>>,
    pub map: OnceLock<Arc<FileMap>>,
    pub pieces: Mutex<Pieces>,
    pub last_read: Mutex<Instant>,
    /// Set once it may have been changed through the mount.
    pub is_discarded: AtomicBool,
}

impl RemoteFile {
    /// A file of which nothing has been requested.
    pub(super) fn new(found: SourceFile) -> Self {
        let (cached, map, pieces, is_discarded) = Default::default();
        Self { found, cached, map, pieces, last_read: Instant::now().into(), is_discarded }
    }

    /// Its entry in the cache, if it has one.
    pub(super) fn cached(&self) -> Option<&CachedPages> {
        self.cached.get()?.as_ref()
    }

    /// The pages that hold `bytes`, as far as the file goes.
    pub(super) fn pages(&self, bytes: &Range<u64>) -> Range<u64> {
        let (pages, size) = (whole_pages(bytes), self.found.version.size);
        pages.start.min(size)..pages.end.min(size)
    }

    /// The pages that hold any of `ranges`.
    pub(super) fn all_pages(&self, ranges: &[Range<u64>]) -> RangeSet<u64> {
        ranges.iter().map(|bytes| self.pages(bytes)).filter(|pages| !pages.is_empty()).collect()
    }

    /// Those of `pages` that the cache lacks.
    pub(super) fn lacking(&self, mut pages: RangeSet<u64>) -> RangeSet<u64> {
        if let Some(cached) = self.cached() {
            for run in Vec::from_iter(pages.iter().flat_map(|run| cached.held(run))) {
                pages.remove(run);
            }
        }
        pages
    }
}
