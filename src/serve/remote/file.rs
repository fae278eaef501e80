//! What all the handles of one version of a remote file share.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use colfs_format::whole_pages;
use parking_lot::Mutex;
use rangemap::RangeMap;

use super::piece::PieceRef;
use crate::source::{FileMap, SourceFile};
use crate::store::CachedPages;

/// One version of a file on a network filesystem, while it is being read.
pub(super) struct RemoteFile {
    pub found: SourceFile,
    /// Its entry in the cache, if there is room for one.
    pub cached: OnceLock<Option<CachedPages>>,
    pub map: OnceLock<Arc<FileMap>>,
    /// The pieces that have been requested. One that has left memory stays listed, so that its pages
    /// are not prefetched again for the query that has read them.
    pub pieces: Mutex<RangeMap<u64, PieceRef>>,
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

    /// The runs of `pages` that the cache holds.
    pub(super) fn held(&self, pages: &Range<u64>) -> Vec<Range<u64>> {
        self.cached().map(|cached| cached.held(pages)).unwrap_or_default()
    }
}
