//! Tells the kernel how a new handle is to be read.

use std::fs::File;
use std::io;
use std::sync::Once;

use fuser::{BackingId, FileHandle, FopenFlags, Generation, ReplyCreate, ReplyOpen};
use tracing::warn;

use super::Adapter;
use super::backings::Backing;
use super::reply::{UNCACHED, attributes};
use crate::fs::names::Entry;
use crate::fs::{HandleId, NodeId};

impl Adapter {
    pub(super) fn opened(&self, reply: ReplyOpen, node: NodeId, handle: HandleId) {
        let (id, flags) = (FileHandle(handle), self.served());
        match self.backing(node, handle, |file| reply.open_backing(file)) {
            Some(backing) if self.fs.bypass(handle) => {
                reply.opened_passthrough(id, FopenFlags::FOPEN_NOFLUSH, &backing);
            }
            Some(backing) => reply.opened_passthrough(id, flags, &backing),
            None => reply.opened(id, flags),
        }
    }

    pub(super) fn created(&self, reply: ReplyCreate, entry: &Entry, handle: HandleId) {
        let (id, flags) = (FileHandle(handle), self.served());
        let attributes = attributes(entry.id, &entry.stat);
        match self.backing(entry.id, handle, |file| reply.open_backing(file)) {
            Some(backing) => {
                reply.created_passthrough(
                    &UNCACHED,
                    &attributes,
                    Generation(0),
                    id,
                    flags,
                    &backing,
                );
            }
            None => reply.created(&UNCACHED, &attributes, Generation(0), id, flags),
        }
    }

    /// The flags of a handle that the daemon serves. Direct I/O overrides a backing file for
    /// everything but mappings.
    fn served(&self) -> FopenFlags {
        if self.modes.page_cache { FopenFlags::empty() } else { FopenFlags::FOPEN_DIRECT_IO }
    }

    fn backing(
        &self,
        node: NodeId,
        handle: HandleId,
        register: impl FnOnce(File) -> io::Result<BackingId>,
    ) -> Backing {
        static WARNING: Once = Once::new();
        let warn = |error: &io::Error| {
            WARNING.call_once(|| warn!(%error, "cannot pass a file through; the daemon serves it"));
        };
        let register = || register(self.fs.backing_file(handle)?).inspect_err(warn).ok();
        self.modes.passthrough.then(|| self.backings.acquire(node, register))?
    }
}
