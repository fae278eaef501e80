//! Counts, prices and logs a read that has been served.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use colfs_plan::SeekModel;

use super::{Reader, Request, Sight, TableFile};
use crate::serve::Server;
use crate::serve::access::{self, Record};
use crate::serve::callers::Usage;
use crate::serve::meter::Meter;

/// What is known of a read once it has its bytes.
pub(super) struct Served<'a> {
    pub request: Request,
    pub bytes: Range<u64>,
    pub table_file: Option<&'a TableFile>,
    pub meter: Meter,
    /// What this thread asked of the device meanwhile.
    pub device_bytes: u64,
    pub took: Duration,
}

impl Reader {
    /// Adds a read to the counters, the savings and the access log.
    pub(super) fn account(&self, server: &Server, served: Served) {
        let Served { request, bytes, table_file, meter, device_bytes, took } = served;
        let is_prefetching = |id| server.stats.is_prefetching(id);
        let has_waited = device_bytes > 0
            || is_prefetching(self.source.id)
            || self.group(server).is_some_and(is_prefetching);
        let sight = {
            let footprint = &mut *self.footprint.lock();
            footprint.waited += if has_waited { took } else { Duration::ZERO };
            footprint.add(&bytes);
            footprint.sight
        };
        // The handles that a sample stands for were served from the kernel's cache.
        let unseen = if let Sight::Sample(weight) = sight {
            has_waited.then(|| server.samples.charge(took, server.workload.now()));
            weight - 1
        } else {
            0
        };
        let counters = table_file.map_or(&server.stats.other, |file| &file.counters);
        counters.reads.fetch_add(1 + unseen, Relaxed);
        counters.cache_hits.fetch_add(u64::from(device_bytes == 0) + unseen, Relaxed);
        counters.device_bytes.fetch_add(device_bytes, Relaxed);

        let is_cold = device_bytes > 0 || meter.has_notes();
        server.stats.count_latency(is_cold, took);
        let table = table_file.map(|file| file.binding.table().name());
        let table = table.or(self.sidecar_table.as_deref());
        // A network has no device time, since its requests do not wait for each other.
        if is_cold && self.remote.is_none() {
            let model = self.volume.model().unwrap_or_else(SeekModel::memory);
            let mut bill = meter.bill(
                (request.caller.thread, &bytes, device_bytes),
                &mut self.heads.lock(),
                &model,
            );
            // A sample misses only because colfs gave its pages to the kernel's cache.
            if let Sight::Sample(_) = sight {
                bill.time.without = 0.0;
            }
            server.stats.spend(table, bill.time);
            let usage =
                Usage { seeks: bill.seeks, device_bytes, device_seconds: bill.time.reading };
            if usage.device_seconds > 0.0 {
                server.stats.callers.charge(request.caller, usage);
            }
        }
        if let Some(log) = server.access_log.as_ref().filter(|_| self.path != *"") {
            let read = access::Read {
                time: access::now(),
                path: self.path.to_string_lossy().into(),
                offset: bytes.start,
                length: bytes.end - bytes.start,
                device_bytes,
                ms: took.as_micros() as f64 / 1e3,
                table: table.map(Into::into),
                handle: self.number,
                thread: request.caller.thread,
                cold: Some(is_cold),
                paged: request.process.is_none(),
            };
            log.add(Record::Read(read), None);
        }
    }
}
