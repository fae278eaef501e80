//! Sends the requests that may be slow to their lanes. A lane limits how many FUSE threads one
//! kind of request can occupy, so that a `stat` does not wait behind slow requests.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use fuser::{ReplyAttr, ReplyEmpty};

use super::Adapter;
use super::lane::Lane;
use super::reply::{Pending, Reply, UNCACHED};
use crate::fs::originals::Change;
use crate::fs::{Filesystem, HandleId, NodeId};
use crate::memory::Pool;
use crate::source::LockKey;

/// One lane for each kind of slow request. Unless disks and a network are slow at once, some threads are
/// left over even when the lanes are full, to answer requests for names and attributes.
pub(super) struct Lanes {
    pub reads: Lane<Adapter>,
    /// Reads that wait for a network, which must not hold up those that the column cache answers.
    pub fetches: Lane<Adapter>,
    /// Writes, syncs and copies.
    pub writes: Lane<Adapter>,
    /// Restoring the originals of files that were reordered in place.
    pub restores: Lane<Adapter>,
    /// Removing the temporary files that swaps left, and truncating replacements to nothing.
    /// Neither needs the original back, so they must not wait behind a slow restore.
    pub clearing: Lane<Adapter>,
    /// Dropping stale pages from the kernel's cache. That waits for reads, so it cannot share their
    /// lane.
    pub refreshes: Lane<Adapter>,
    /// Memory for the data of queued writes. Once it is used up, each further write takes a thread.
    pub queued_data: Arc<Pool>,
}

impl Lanes {
    /// Divides `threads` among the lanes. Of the usual 54, they get 32, 32, 12, 2, 2 and 3.
    pub(super) fn new(threads: usize) -> Self {
        let [reads, fetches, writes, restores, clearing, refreshes] =
            [32, 32, 12, 2, 2, 3].map(|share| Lane::new(threads * share / 54));
        Self {
            reads,
            fetches,
            writes,
            restores,
            clearing,
            refreshes,
            queued_data: Pool::new(32 << 20),
        }
    }
}

impl Adapter {
    /// Runs `operation` with a node and any `name` locked, and passes its result to `done`. If it
    /// changes a replacement, it runs in a lane, since the file may have to be restored first.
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

    /// Runs `operation`, first clearing up what swaps left beside the paths in `leftovers`.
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

    /// Answers a request for a node's attributes. The kernel names a `handle` when it asks on behalf
    /// of a read call, which must find no stale page.
    pub(super) fn attributes(
        &self,
        id: NodeId,
        handle: Option<HandleId>,
        reply: Pending<ReplyAttr>,
    ) {
        let fs = self.fs.lock_node(id);
        let stat = match fs.stat(id) {
            Ok(stat) => stat,
            failed => return reply.send(&fs, failed.map(|stat| (id, stat))),
        };
        let size = stat.st_size as u64;
        let reading = handle.and_then(|handle| fs.file(handle).ok());
        let reading = reading.filter(|open| fs.checks_reads_of(open));
        let life = match &reading {
            Some(open) => fs.kernel_cache.check(id, &open.reader().source().file, size),
            None => fs.kernel_cache.admits(id, size).then_some(fs.modes.name_life()),
        };
        let is_for_read = reading.is_some();
        let stale = life.is_none().then(|| reading.or_else(|| fs.cached_handle(id))).flatten();
        let Some(open) = stale else {
            return reply.send(&fs, Ok((id, stat, life.unwrap_or(UNCACHED))));
        };
        drop(fs);
        self.lanes.refreshes.run(self, move |Self { fs, .. }| {
            reply.send(fs, fs.refresh(&open, is_for_read).map(|stat| (id, stat)));
        });
    }

    /// Runs an `operation` in the write lane, because it waits for the device.
    pub(super) fn writing<T>(
        &self,
        reply: Pending<impl Reply<T> + Send + 'static>,
        operation: impl FnOnce(&Filesystem) -> io::Result<T> + Send + 'static,
    ) {
        self.lanes.writes.run(self, |this| reply.send(&this.fs, operation(&this.fs)));
    }
}
