//! `--passthrough`: decides which handles the kernel reads straight from the source.
//!
//! The kernel is given a *backing file* to read. All open handles of an inode must name the same
//! backing file, or all name none, or the open fails. So the first open of a node chooses its
//! backing file until the last handle is released, and handles that the daemon serves name it too.

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Once};

use colfs_system::reopen;
use colfs_workload::{SAMPLE_PERIOD, is_sample};
use dashmap::DashMap;
use fuser::BackingId;
use rustix::fs::OFlags;
use tracing::warn;

use super::NodeId;
use super::open_file::{OpenFile, Serving};
use crate::serve::{Benefit, Server, Sight};

/// The passthrough state of a mount. It does nothing until it is enabled.
#[derive(Default)]
pub(super) struct Passthrough {
    is_enabled: AtomicBool,
    /// Each node that is open, with its backing file and its number of handles.
    backings: DashMap<NodeId, (Option<Arc<BackingId>>, usize)>,
    candidates: AtomicU64,
    granted: AtomicU64,
}

impl Passthrough {
    /// Turns passthrough on, once the kernel has agreed to it.
    pub(super) fn enable(&self) {
        self.is_enabled.store(true, Relaxed);
    }

    /// Counts a new handle, and returns the backing file that its open must name. `register` gives
    /// the kernel one.
    pub(super) fn open(
        &self,
        open: &OpenFile,
        register: impl FnOnce(File) -> io::Result<BackingId>,
    ) -> Option<Arc<BackingId>> {
        self.is_enabled.load(Relaxed).then(|| {
            let mut entry = self
                .backings
                .entry(open.node)
                .or_insert_with(|| (register_backing(open, register), 0));
            entry.1 += 1;
            entry.0.clone()
        })?
    }

    /// Leaves a new handle that has a backing file to the kernel, if the daemon has nothing to add.
    pub(super) fn consider(&self, server: &Server, open: &OpenFile) {
        let is_candidate = matches!(*open.serving(), Serving::Direct) && !open.has_o_direct;
        let benefit = if is_candidate { open.reader().benefit(server) } else { Benefit::Serving };
        match benefit {
            Benefit::Serving => {}
            Benefit::Learning if is_sample(self.candidates.fetch_add(1, Relaxed)) => {
                open.reader().set_sight(Sight::Sample(SAMPLE_PERIOD));
            }
            Benefit::Learning | Benefit::None => {
                self.granted.fetch_add(1, Relaxed);
                open.serve(Serving::PassedThrough);
            }
        }
    }

    /// Counts the release of a handle, and drops the node's backing file after the last one.
    pub(crate) fn release(&self, node: NodeId) {
        self.backings.remove_if_mut(&node, |_, (_, handles)| {
            *handles -= 1;
            *handles == 0
        });
    }

    /// How many handles have been left to the kernel.
    pub(super) fn granted(&self) -> u64 {
        self.granted.load(Relaxed)
    }
}

/// Registers a handle's file as a backing file, unless it is a replacement, whose bytes on disk are
/// not those to show.
fn register_backing(
    open: &OpenFile,
    register: impl FnOnce(File) -> io::Result<BackingId>,
) -> Option<Arc<BackingId>> {
    static WARNING: Once = Once::new();
    let reader = open.reader();
    let source =
        Some(reader.source()).filter(|source| matches!(source.size_if_replaced(), Ok(None)))?;
    // It is read-only, since it may outlast the handle and would count as a writer.
    let registered = register(reopen(&source.file, OFlags::RDONLY).ok()?).inspect_err(|error| {
        WARNING.call_once(|| warn!(%error, "cannot pass a file through; the daemon serves it"));
    });
    registered.ok().map(Arc::new)
}
