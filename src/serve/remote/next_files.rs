//! Fetches a query's columns from the files that it is expected to read next. Without this, a table of
//! many small files costs a round trip for each, one after another.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use colfs_workload::{FinishedFile, NextFile};

use super::{Remote, Traffic};
use crate::serve::Server;
use crate::store::TableId;

/// The next files get one part in this many of the memory for pieces. The rest is for those being read.
const MEMORY_PARTS: usize = 3;
/// A next file gets at most this many times the bytes that were read of the last, in case it is far larger.
const GROWTH: u64 = 2;

impl Remote {
    /// Notes a `file` of which a query has read so many bytes, and queues the ones that should follow.
    pub(in crate::serve) fn prefetch_after(
        self: &Arc<Self>,
        server: &Arc<Server>,
        file: FinishedFile,
        bytes_read: u64,
    ) {
        let (schema, room) = (file.schema, (self.staging.limit() / MEMORY_PARTS) as u64);
        let next_files = self.file_orders.lock().finish(file, room, server.workload.now());
        for next in next_files {
            let server = Arc::downgrade(server);
            self.fetchers().add(false, move || {
                colfs_system::catch_panic(|| {
                    server
                        .upgrade()
                        .and_then(|it| prefetch(&it, &next, schema, GROWTH * bytes_read));
                });
            });
        }
    }
}

/// Requests up to `allowance` bytes of a file. Whatever stops that is left for its reader to meet.
fn prefetch(server: &Server, next: &NextFile, schema: u64, mut allowance: u64) -> Option<()> {
    let (source, mut traffic) = (&server.source, Traffic::default());
    let is_wanted = next.fetched.strong_count() > 0 && source.admits(&next.path);
    let table = TableId::of(&is_wanted.then(|| source.place_of_file(&next.path))??.table);
    let handle = server.open_remote(source.open_file(&next.path).ok()?, table)?;
    let map = handle.map(source, &mut traffic).ok().filter(|map| map.schema_hash() == schema)?;

    let wanted = map.chunks().iter().filter(|chunk| next.columns.contains(&chunk.column));
    let within_allowance = wanted.map_while(|chunk| {
        allowance = allowance.checked_sub(chunk.size())?;
        Some(chunk.bytes.clone())
    });
    let fetched = next.fetched.upgrade()?;
    handle.request(&[], &Vec::from_iter(within_allowance), &mut traffic);
    fetched.store(traffic.bytes, Relaxed);
    Some(())
}
