//! Counts who is doing something with each file.

use std::sync::Arc;

use dashmap::DashMap;

use super::FileId;

#[derive(Clone, Default)]
pub struct UseCounts(Arc<DashMap<FileId, usize>>);

/// It counts until it is dropped.
pub struct UseGuard(UseCounts, FileId);

impl UseCounts {
    pub fn add(&self, id: FileId) -> UseGuard {
        *self.0.entry(id).or_default() += 1;
        UseGuard(self.clone(), id)
    }

    pub fn has(&self, id: FileId) -> bool {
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
