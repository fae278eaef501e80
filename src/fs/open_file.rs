//! An open file of the mount, and how its reads are served.

use std::sync::Arc;

use parking_lot::RwLock;

use super::NodeId;
use super::nodes::NodeFd;
use crate::serve::Reader;
use crate::source::UseGuard;

/// How a handle is served. It is settled by the time that the open is answered.
pub(super) enum Serving {
    /// Every read comes to the daemon, exactly as it was made.
    Direct,
    /// Reads go through the kernel's cache, and only its misses come to the daemon.
    Cached,
    /// The kernel reads the source by itself.
    PassedThrough,
    /// It is open for writing, which keeps its file from being built or swapped.
    Writing(#[expect(dead_code, reason = "it counts a writer until it is dropped")] UseGuard),
}

/// One handle.
pub(super) struct OpenFile {
    /// The node that it was opened on.
    pub node: NodeId,
    /// Whether it was opened with `O_DIRECT`, whose unaligned reads only the daemon accepts.
    pub has_o_direct: bool,
    serving: RwLock<Serving>,
    /// The node's descriptor, and the reader. Both change when the file is swapped in place.
    file: RwLock<(NodeFd, Arc<Reader>)>,
}

impl OpenFile {
    /// A handle on a node, which stays within reach through its descriptor while this lasts.
    pub(super) fn new(
        (node, fd): (NodeId, NodeFd),
        reader: Arc<Reader>,
        serving: Serving,
        has_o_direct: bool,
    ) -> Self {
        Self { node, has_o_direct, serving: serving.into(), file: (fd, reader).into() }
    }

    /// What answers its reads now.
    pub(super) fn reader(&self) -> Arc<Reader> {
        self.file.read().1.clone()
    }

    /// Moves it over to the file that has taken its file's place. Returns the reader before.
    pub(super) fn move_to(&self, node: NodeFd, reader: Arc<Reader>) -> Arc<Reader> {
        std::mem::replace(&mut *self.file.write(), (node, reader)).1
    }

    /// How it is served.
    pub(crate) fn serving(&self) -> impl std::ops::Deref<Target = Serving> {
        self.serving.read()
    }

    /// Leaves it to the kernel.
    pub(super) fn pass_through(&self) {
        *self.serving.write() = Serving::PassedThrough;
    }
}
