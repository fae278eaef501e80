//! Counts the current users of each file, such as its writers or a directory's listings.

use std::sync::Arc;

use dashmap::DashMap;

use super::FileId;

/// How many uses of each file are in progress. Clones share the counts.
#[derive(Clone, Default)]
pub(super) struct UseCounts(Arc<DashMap<FileId, usize>>);

/// One use of a file, which is counted until this is dropped.
pub(crate) struct UseGuard(UseCounts, FileId);

impl UseCounts {
    /// Counts a use of the file until the guard is dropped.
    pub(crate) fn add(&self, id: FileId) -> UseGuard {
        *self.0.entry(id).or_default() += 1;
        UseGuard(self.clone(), id)
    }

    /// Whether any use of the file is in progress.
    pub(crate) fn has(&self, id: FileId) -> bool {
        self.0.contains_key(&id)
    }
}

impl Drop for UseGuard {
    fn drop(&mut self) {
        self.0.0.remove_if_mut(&self.1, |_, count| {
            *count -= 1;
            *count == 0
        });
    }
}
