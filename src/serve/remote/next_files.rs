//! Fetches a query's columns from the files that it is expected to read next. Without this, a table of
//! many small files costs a round trip for each, one after another.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use colfs_workload::{FinishedFile, NextFile};

use super::fetchers::Urgency;
use super::{Remote, Traffic};
use crate::serve::Server;
use crate::serve::stats::TableCounters;
use crate::store::TableId;

/// The next files get one part in this many of the memory for pieces. The rest is for those being read.
const MEMORY_PARTS: usize = 3;
/// A next file gets at most this many times the bytes that were read of the last, in case it is far larger.
const GROWTH: u64 = 2;

/// What to fetch of one file.
struct Prefetch {
    file: NextFile,
    schema: u64,
    /// The most bytes of its columns.
    allowance: u64,
    counters: TableCounters,
}

impl Remote {
    /// Notes a `file` of which a query has read so many bytes, and queues the ones that should follow.
    /// Their requests are added to `counters`.
    pub(in crate::serve) fn prefetch_after(
        self: &Arc<Self>,
        server: &Arc<Server>,
        file: FinishedFile,
        bytes_read: u64,
        counters: &TableCounters,
    ) {
        let (schema, room) = (file.schema, (self.staging.limit() / MEMORY_PARTS) as u64);
        let next_files = self.file_orders.lock().note_file(file, room, server.workload.now());
        for file in next_files {
            let (allowance, counters) = (GROWTH * bytes_read, counters.clone());
            let prefetch = Prefetch { file, schema, allowance, counters };
            let (server, remote) = (Arc::downgrade(server), self.clone());
            self.fetchers().add(Urgency::NextFile, move || {
                colfs_system::catch_panic(|| {
                    server.upgrade().inspect(|server| prefetch.run(server, &remote));
                });
            });
        }
    }
}

impl Prefetch {
    fn run(&self, server: &Server, remote: &Remote) {
        let mut traffic = Traffic::default();
        self.request(server, remote, &mut traffic);
        self.file.report.upgrade().inspect(|memory| memory.store(traffic.memory(), Relaxed));
        self.counters.seeks.fetch_add(traffic.requests, Relaxed);
        self.counters.device_bytes.fetch_add(traffic.bytes, Relaxed);
    }

    /// Opens the file and requests its columns. Whatever stops that is left for its reader to meet.
    fn request(&self, server: &Server, remote: &Remote, traffic: &mut Traffic) -> Option<()> {
        let (source, NextFile { path, columns, report }) = (&server.source, &self.file);
        if report.strong_count() == 0 || !source.admits(path) {
            return None;
        }
        let (changes, table) = (remote.changes(), TableId::of(&source.place_of_file(path)?.table));
        let handle = server.open_remote(source.open_file(path).ok()?, table)?;
        // A change through the mount during the open may have found no handle to discard.
        if remote.changes() != changes {
            return None;
        }
        let map =
            handle.map(source, traffic).ok().filter(|map| map.schema_hash() == self.schema)?;

        let mut allowance = self.allowance;
        let wanted = map.chunks().iter().filter(|chunk| columns.contains(&chunk.column));
        let within_allowance = wanted.map_while(|chunk| {
            allowance = allowance.checked_sub(chunk.size())?;
            Some(chunk.bytes.clone())
        });
        handle.request(&[], &Vec::from_iter(within_allowance), traffic);
        Some(())
    }
}
