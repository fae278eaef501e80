//! Counts who is doing something with each file.

use std::sync::Arc;

use dashmap::DashMap;

use super::FileId;

#[derive(Clone, Default)]
pub struct Claims(Arc<DashMap<FileId, usize>>);

/// It counts until it is dropped.
pub struct Claim(Claims, FileId);

impl Claims {
    pub fn add(&self, id: FileId) -> Claim {
        *self.0.entry(id).or_default() += 1;
        Claim(self.clone(), id)
    }

    pub fn has(&self, id: FileId) -> bool {
        self.0.contains_key(&id)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.0.remove_if_mut(&self.1, |_, count| {
            *count -= 1;
            *count == 0
        });
    }
}
