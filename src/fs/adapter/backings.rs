//! The source files that the kernel has been given, to read and map by itself.
//!
//! The kernel fails an open that names another backing file than the inode's other handles do, or
//! none where they name one. So the first open of a node settles it until the last is released.

use std::sync::Arc;

use dashmap::DashMap;
use fuser::BackingId;

use crate::fs::NodeId;

pub type Backing = Option<Arc<BackingId>>;

/// Each node that is open, with its number of handles.
#[derive(Default)]
pub struct Backings(DashMap<NodeId, (Backing, usize)>);

impl Backings {
    /// Counts a handle, and calls `register` if it is the node's only one.
    pub fn acquire(&self, node: NodeId, register: impl FnOnce() -> Option<BackingId>) -> Backing {
        let mut entry = self.0.entry(node).or_insert_with(|| (register().map(Arc::new), 0));
        entry.1 += 1;
        entry.0.clone()
    }

    pub fn release(&self, node: NodeId) {
        self.0.remove_if_mut(&node, |_, (_, handles)| {
            *handles -= 1;
            *handles == 0
        });
    }
}
