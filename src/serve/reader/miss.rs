//! What a handle does when the page cache holds no copy of what a query asks for.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use colfs_plan::CostModels;
use colfs_workload::{FileKey, Origin, ReadKind, RowGroupRef};
use parking_lot::MutexGuard;

use super::learn::State;
use super::{Reader, TableFile};
use crate::serve::planner::{Part, Purpose, TableRead, reader_kind};
use crate::serve::read_io::ReadIo;
use crate::serve::unread::Guess;

/// Most readers ask for many chunks at once. Where seeks are slow, a miss waits this long for the
/// others, so that one prefetch serves them all.
const GATHER: Duration = Duration::from_micros(600);
/// A handle stops waiting once this many waits in a row have shown no new column.
const MAX_IDLE_GATHERS: u8 = 2;

impl Reader {
    /// Starts a prefetch that includes `bytes`, unless another read has done so meanwhile, and
    /// returns where to read them.
    pub(super) fn on_miss(
        &self,
        io: &ReadIo,
        file: &TableFile,
        read @ (bytes, _): (&Range<u64>, Origin),
    ) -> Vec<Part> {
        let Some(models) = io.models() else { return io.planner().unplanned(bytes) };
        // Two threads prefetching the same range would interleave and split it into tiny requests.
        let turns = &io.server.prefetch_turns;
        let _turn = turns[io.id.inode as usize % turns.len()].lock();
        io.planner().cached(bytes).unwrap_or_else(|| {
            let kind = ReadKind::of(&file.map, bytes, Origin::Direct);
            if models.source.seeks_slowly() && kind == ReadKind::Columns {
                self.gather();
            }
            self.prefetch(io, file, read, &models)
        })
    }

    /// Waits for the handle's other reads, unless that has brought none before.
    fn gather(&self) {
        let columns = |state: &State| state.tracker.seen().columns.len();
        let mut state = self.state.lock();
        if state.idle_gathers < MAX_IDLE_GATHERS {
            let before = columns(&state);
            MutexGuard::unlocked(&mut state, || std::thread::sleep(GATHER));
            state.idle_gathers = if columns(&state) > before { 0 } else { state.idle_gathers + 1 };
        }
    }

    /// Starts a prefetch if the read of `bytes` `took` as long as a miss would. This is for files
    /// whose page cache cannot be asked.
    pub(super) fn prefetch_if_slow(
        &self,
        io: &ReadIo,
        file: &TableFile,
        read @ (bytes, _): (&Range<u64>, Origin),
        took: Duration,
    ) {
        let Some(models) = io.models().filter(|models| models.source.seeks_slowly()) else {
            return;
        };
        let transfer_ms = models.source.transfer_ms((bytes.end - bytes.start) as f64);
        if took.as_secs_f64() * 1e3 > transfer_ms + models.source.access_ms() / 2.0 {
            io.server.io_gate.reading(|| self.prefetch(io, file, read, &models));
        }
    }

    /// Tells the planner what is known of the query, and starts what it plans.
    fn prefetch(
        &self,
        io: &ReadIo,
        file: &TableFile,
        (bytes, origin): (&Range<u64>, Origin),
        models: &CostModels,
    ) -> Vec<Part> {
        let (seen, process) = {
            let state = self.state.lock();
            (state.tracker.seen().clone(), state.process)
        };
        let (now, place) = (io.server.workload.now(), |row_group| RowGroupRef {
            file: FileKey(io.id.inode),
            row_group,
        });
        let (model, kind) = (&models.source, reader_kind(&file.map, bytes, origin, &seen));
        let seeks = 1.0 + model.transfer_ms((bytes.end - bytes.start) as f64) / model.access_ms();
        let may_guess = file.payoff.allows_guess(kind, seeks);
        let is_of_columns = ReadKind::of(&file.map, bytes, Origin::Direct) == ReadKind::Columns;
        let run = self.run.lock().before(bytes, origin);
        let guess = Guess { payoff: &file.payoff, kind, source: model };
        let read = TableRead {
            map: &file.map,
            models: &models.for_placement(io.content.placement()),
            kind,
            may_guess,
            scanned: &|row_group| file.binding.scanned(&seen, place(row_group), process, now),
            seen: &seen,
            predict: &|row_group| file.binding.predict(&seen, place(row_group), process, now),
            read_elsewhere: &|column, group| {
                self.state.lock().tracker.read_elsewhere(column, group)
            },
            run,
        };
        io.counters.sweeps.fetch_add(1, Relaxed);
        ReadIo { guess: (may_guess && is_of_columns).then_some(guess), ..*io }
            .fetch(bytes, Purpose::Query(read))
    }
}
