//! Sends the requests that may be slow to their lanes.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use fuser::ReplyEmpty;

use super::Adapter;
use super::lane::Lane;
use super::reply::{Pending, Reply};
use crate::fs::originals::Change;
use crate::fs::{Filesystem, NodeId};
use crate::memory::Pool;
use crate::source::LockKey;

/// The threads that are left when all lanes are full answer for names and attributes.
pub(super) struct Lanes {
    pub reads: Lane<Adapter>,
    /// Writes, syncs and copies.
    pub writes: Lane<Adapter>,
    /// Copying back files that were reordered in place.
    pub restores: Lane<Adapter>,
    /// Clearing up beside such files, which must not wait behind the copies.
    pub clearing: Lane<Adapter>,
    /// For the data of the writes that are queued. Past it, each further write takes a thread.
    pub queued_data: Arc<Pool>,
}

impl Lanes {
    /// Of 56 threads, they take 36, 12, 2 and 2.
    pub(super) fn new(threads: usize) -> Self {
        let [reads, writes, restores, clearing] =
            [36, 12, 2, 2].map(|share| Lane::new(threads * share / 56));
        Self { reads, writes, restores, clearing, queued_data: Pool::new(32 << 20) }
    }
}

impl Adapter {
    /// Runs `operation` on a node, with it and any `name` locked, and passes its result to `done`.
    pub(super) fn change<T>(
        &self,
        (id, name): (NodeId, Option<LockKey>),
        change: Change,
        operation: impl FnOnce(&Filesystem) -> io::Result<T> + Send + 'static,
        done: impl FnOnce(&Filesystem, io::Result<T>) + Send + 'static,
    ) {
        let keys = Vec::from_iter(name.into_iter().chain([LockKey::Node(id.0)]));
        let lane =
            if change == Change::Discards { &self.lanes.clearing } else { &self.lanes.restores };
        match self.fs.lock_if_original(id, change, &keys).transpose() {
            Some(locked) => done(&self.fs, locked.and_then(|fs| operation(&fs))),
            None => lane.run(self, move |this| {
                done(&this.fs, this.fs.change_replacement(id, change, &keys, operation));
            }),
        }
    }

    /// Runs `operation` on some names, once what swaps left beside `leftovers` is cleared up.
    pub(super) fn after_clearing(
        &self,
        leftovers: io::Result<Vec<PathBuf>>,
        reply: Pending<ReplyEmpty>,
        operation: impl FnOnce(&Filesystem) -> io::Result<()> + Send + 'static,
    ) {
        match leftovers {
            Ok(paths) if !paths.is_empty() => self.lanes.clearing.run(self, |this| {
                this.fs.clear_up(paths);
                reply.send(&this.fs, operation(&this.fs));
            }),
            checked => reply.send(&self.fs, checked.and_then(|_| operation(&self.fs))),
        }
    }

    /// Runs an `operation` that waits for the device to write.
    pub(super) fn writing<T>(
        &self,
        reply: Pending<impl Reply<T> + Send + 'static>,
        operation: impl FnOnce(&Filesystem) -> io::Result<T> + Send + 'static,
    ) {
        self.lanes.writes.run(self, |this| reply.send(&this.fs, operation(&this.fs)));
    }
}
