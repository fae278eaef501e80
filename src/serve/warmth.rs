//! Tracks whether a file of a table is read from memory, so that the kernel can take it over.
//!
//! Only some columns of such a file are ever cached, so the page cache cannot say at an open whether
//! the query will miss. The file's latest handles are the best guide.

use std::ops::Range;
use std::sync::{Arc, Weak};

use colfs_workload::{Seconds, Table};

use crate::source::Time;

/// The points that a file needs to count as warm, and those of a handle that met no miss. A copy
/// earns fewer than a query, since a file that is only copied has taught colfs nothing yet.
const WARM: u8 = 4;
const QUERY_POINTS: u8 = 2;
const COPY_POINTS: u8 = 1;
/// How many of the pages that were handed to the kernel are remembered.
const WITNESSES: usize = 16;
/// Once the kernel has asked again for this many of them, it is short of memory for this file.
const EVICTIONS: u8 = 3;

/// What a finished handle that was served directly shows about its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    /// It needed the device, or bytes that a prefetch had just brought.
    Missed,
    /// It read columns, all from memory.
    WarmQuery,
    /// It read the file from its start, all from memory.
    WarmCopy,
    /// It read only metadata, which says nothing of the columns.
    Nothing,
}

/// How one file has been read lately.
#[derive(Default)]
pub(crate) struct Warmth {
    points: u8,
    /// The table that its latest handle found it to be in.
    table: Weak<Table>,
    /// Its ctime when it was found to be neither Parquet nor ORC.
    pub(super) plain_at: Option<Time>,
    /// The offsets of a random few of the reads that filled the kernel's cache.
    witnesses: Vec<u64>,
    fills: u32,
    evictions: u8,
}

impl Warmth {
    /// Whether its latest handles needed no device, and the kernel has kept what it was given.
    pub(crate) fn is_warm(&self) -> bool {
        self.points >= WARM
    }

    /// Its table, if that is known.
    pub(super) fn table(&self) -> Option<Arc<Table>> {
        self.table.upgrade().filter(|table| !table.is_forgotten())
    }

    /// Notes which table the file is in.
    pub(super) fn set_table(&mut self, table: &Arc<Table>) {
        self.table = Arc::downgrade(table);
    }

    /// Learns from a finished handle.
    pub(super) fn record(&mut self, outcome: Outcome) {
        match outcome {
            Outcome::Missed => self.cool(),
            Outcome::WarmQuery => self.points = self.points.saturating_add(QUERY_POINTS),
            Outcome::WarmCopy => self.points = self.points.saturating_add(COPY_POINTS),
            Outcome::Nothing => {}
        }
    }

    /// Notes that the kernel asked for `bytes`, to keep in its cache. If it had them before, it has
    /// evicted them since.
    pub(crate) fn record_fill(&mut self, bytes: &Range<u64>) {
        self.fills = self.fills.saturating_add(1);
        if self.witnesses.iter().any(|offset| bytes.contains(offset)) {
            self.evictions += 1;
        } else if self.witnesses.len() < WITNESSES {
            self.witnesses.push(bytes.start);
        } else if let Some(old) = self.witnesses.get_mut(rand::random_range(..self.fills) as usize)
        {
            *old = bytes.start;
        }
        if self.evictions == EVICTIONS {
            self.cool();
        }
    }

    /// Keeps the file's table from expiring, since a handle that is not observed has it open.
    pub(crate) fn note_unseen(&self, now: Seconds) {
        self.table().inspect(|table| table.note_unseen(now));
    }

    /// Starts again from cold.
    pub(crate) fn cool(&mut self) {
        *self = Self { table: self.table.clone(), plain_at: self.plain_at, ..Self::default() };
    }
}

#[cfg(test)]
mod tests {
    use super::Outcome::*;
    use super::*;

    fn after(outcomes: &[Outcome]) -> Warmth {
        let mut warmth = Warmth::default();
        outcomes.iter().for_each(|&outcome| warmth.record(outcome));
        warmth
    }

    #[test]
    fn it_takes_two_queries_or_four_copies_in_a_row_without_a_miss() {
        assert!(after(&[Missed, WarmQuery, Nothing, WarmQuery]).is_warm());
        assert!(!after(&[WarmQuery, Missed, WarmQuery, Nothing, Nothing]).is_warm());
        assert!(!after(&[WarmCopy; 3]).is_warm() && after(&[WarmCopy; 4]).is_warm());
    }

    #[test]
    fn new_pages_leave_it_warm_and_pages_that_come_back_do_not() {
        let mut warmth = after(&[WarmQuery; 2]);
        (0..1000).for_each(|page| warmth.record_fill(&(page..page + 1)));
        assert!(warmth.is_warm());
        (0..1000).for_each(|page| warmth.record_fill(&(page..page + 1)));
        assert!(!warmth.is_warm());
    }
}
