//! Sends the requests that may be slow to their lanes. A lane limits how many FUSE threads one
//! kind of request can occupy, so that a `stat` does not wait behind slow requests.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use fuser::{ReplyAttr, ReplyEmpty};

use super::Adapter;
use super::lane::Lane;
use super::reply::{Pending, Reply};
use crate::fs::kernel_cache::Refresh;
use crate::fs::open_file::OpenFile;
use crate::fs::originals::Change;
use crate::fs::{Filesystem, NodeId};
use crate::memory::Pool;
use crate::source::LockKey;

/// One lane for each kind of slow request. Some threads are left over even when all lanes are full,
/// to answer requests for names and attributes.
pub(super) struct Lanes {
    pub reads: Lane<Adapter>,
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
    /// Divides `threads` among the lanes. Of the usual 56, they get 36, 12, 2, 2 and 1.
    pub(super) fn new(threads: usize) -> Self {
        let [reads, writes, restores, clearing, refreshes] =
            [36, 12, 2, 2, 1].map(|share| Lane::new(threads * share / 56));
        Self { reads, writes, restores, clearing, refreshes, queued_data: Pool::new(32 << 20) }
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

    /// Answers the request for attributes that comes before a read call on a cached handle, first
    /// dropping the kernel's pages if the file has changed.
    pub(super) fn before_cached_read(&self, open: Arc<OpenFile>, reply: Pending<ReplyAttr>) {
        let id = open.node;
        let fs = self.fs.lock_node(id);
        if let Some(life) = fs.kernel_cache.check(id, &open.reader().source().file) {
            return reply.send(&fs, fs.stat(id).map(|stat| (id, stat, life)));
        }
        drop(fs);
        self.lanes.refreshes.run(self, move |Self { fs, .. }| {
            fs.watches.catch_up(id);
            let refreshed = fs.kernel_cache.refresh(id, open.reader().source());
            let attributes = refreshed.and_then(|refresh| {
                let mut stat = fs.lock_node(id).stat(id)?;
                // No caller sees this time, since every `stat` asks again.
                if refresh == Refresh::LeftToReply {
                    stat.st_mtime = rand::random::<u32>().into();
                }
                Ok((id, stat))
            });
            reply.send(fs, attributes);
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
