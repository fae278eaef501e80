//! What has been learned about one table.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use colfs_format::{ColumnMap, MAX_COLUMNS};
use parking_lot::{
    MappedRwLockReadGuard, MappedRwLockWriteGuard, Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard,
};
use serde::{Deserialize, Serialize};

use super::predict::predict;
use super::sampling::Sampling;
use super::scans::{FileKey, Scans};
use super::{
    Adaptation, ColumnId, ColumnNames, ColumnSet, PatternCache, Prediction, Process, RowGroupRef,
    Seconds, Seen, Visit,
};

/// Tail probes longer than this are not worth a copy.
const MAX_TAIL_PROBE: u64 = 1 << 20;
/// Every read of a table is observed until it has had this many visits.
const LEARNING_VISITS: f64 = 64.0;
/// About how many visits the share of lookups is averaged over.
const RECENT_VISITS: f64 = 256.0;
/// The memory that a table takes beside its names and patterns, including its counters and its
/// schedule.
const TABLE_BYTES: usize = 2048;

/// The part of a table that survives a remount.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Learned {
    /// The name of every column seen in the table's files.
    pub columns: ColumnNames,
    /// The table's patterns.
    pub cache: PatternCache,
    /// The most bytes that a reader has taken from the end of a file to find its footer.
    pub tail_probe: u64,
    /// Visits to a row group that is not the last of its file.
    crossings_possible: f64,
    /// Pairs of consecutive row groups that one scan read.
    crossings: f64,
    /// The share of its recent visits that were page lookups, which a layout does not help.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub lookup_share: f64,
    /// Whether some of its opens went unobserved, which makes its weights estimates.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_estimated: bool,
}

fn is_zero(share: &f64) -> bool {
    *share == 0.0
}

impl Learned {
    /// The chance that a reader of one row group also reads the next.
    pub fn continuation(&self) -> f64 {
        ((self.crossings + 1.0) / (self.crossings_possible + 1.0)).min(1.0)
    }
}

/// The part of a table that reads change, kept under one lock.
#[derive(Debug, Default)]
struct State {
    learned: Learned,
    scans: Scans,
}

/// The files under one directory that share most of their columns.
#[derive(Debug)]
pub struct Table {
    name: String,
    dir: String,
    adaptation: Adaptation,
    state: RwLock<State>,
    sampling: Mutex<Sampling>,
    forgotten: AtomicBool,
}

impl Table {
    /// A table that starts from what is in `learned`, with no scans under way.
    pub(super) fn new(name: String, dir: String, learned: Learned, adaptation: Adaptation) -> Self {
        let state = RwLock::new(State { learned, scans: Scans::default() });
        Self { name, dir, adaptation, state, sampling: Mutex::default(), forgotten: false.into() }
    }

    /// Marks the table as removed from its workload, for those who still hold it.
    pub(super) fn set_forgotten(&self) {
        self.forgotten.store(true, Relaxed);
    }

    /// Whether the table has been removed from its workload.
    pub fn is_forgotten(&self) -> bool {
        self.forgotten.load(Relaxed)
    }

    /// About how much memory it holds.
    pub fn heap_bytes(&self) -> usize {
        let State { learned, scans } = &*self.state.read();
        TABLE_BYTES + learned.columns.heap_bytes() + learned.cache.heap_bytes() + scans.heap_bytes()
    }

    /// Forgets the patterns that have outlived their lifetime, and the scans that are over. A table
    /// that is read unseen does not lose its last patterns, since its layouts would go with them.
    pub fn expire(&self, now: Seconds) {
        let State { learned, scans } = &mut *self.state.write();
        let oldest = now - learned.cache.lifetime(&self.adaptation);
        let all_expire = learned.cache.last_used().is_some_and(|last| last < oldest);
        if !(all_expire && self.sampling.lock().was_open_after(oldest)) {
            learned.cache.expire(now, &self.adaptation);
        }
        scans.expire(now);
    }

    /// Whether too little is known of it to let any read go unobserved.
    pub fn is_learning(&self) -> bool {
        let cache = &self.learned().cache;
        cache.visits() < LEARNING_VISITS || cache.patterns().is_empty()
    }

    /// Counts an open that the kernel could serve unseen. If it is to be a sample, returns how many
    /// opens it stands for. Most samples wait until one `is_affordable`.
    pub fn sample(&self, now: Seconds, is_affordable: bool) -> Option<u64> {
        if !self.learned().is_estimated {
            self.state.write().learned.is_estimated = true;
        }
        self.sampling.lock().open(now, self.adaptation.lifetime.as_secs_f64(), is_affordable)
    }

    /// Notes that it is still open through a handle that is not observed.
    pub fn note_unseen(&self, now: Seconds) {
        self.sampling.lock().note_unseen(now);
    }

    /// Its directory, with `#2`, `#3` and so on for further schemas in the same one.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its directory, as given by [`super::table_dir`].
    pub fn dir(&self) -> &str {
        &self.dir
    }

    /// Locks the table for reading, and returns what has been learned.
    pub fn learned(&self) -> MappedRwLockReadGuard<'_, Learned> {
        RwLockReadGuard::map(self.state.read(), |state| &state.learned)
    }

    /// Locks the table for writing, and returns its patterns.
    pub fn cache_mut(&self) -> MappedRwLockWriteGuard<'_, PatternCache> {
        RwLockWriteGuard::map(self.state.write(), |state| &mut state.learned.cache)
    }

    /// Each pattern with its heat.
    pub fn heats(&self, now: Seconds) -> Vec<(ColumnSet, f64)> {
        let learned = self.learned();
        learned.cache.heats(now, &self.adaptation).map(|(c, heat)| (c.clone(), heat)).collect()
    }

    /// Whether a file with `columns` belongs to this table. They must share at least half of the
    /// smaller of the two schemas, and the table must have room for the new columns.
    pub(super) fn admits(&self, columns: &[String]) -> bool {
        let ids = &self.learned().columns;
        let shared = columns.iter().filter(|&name| ids.id(name).is_some()).count();
        shared * 2 >= columns.len().min(ids.len())
            && ids.len() + columns.len() - shared <= MAX_COLUMNS
    }

    /// The id of each column, giving new columns the next free ones.
    pub(super) fn intern(&self, columns: &[String]) -> Vec<ColumnId> {
        self.state.write().learned.columns.intern(columns)
    }
}

/// Translates between the column indexes of files with one schema and the column ids of their
/// table.
#[derive(Debug)]
pub struct Binding {
    table: Arc<Table>,
    ids: Vec<ColumnId>,
    indexes: HashMap<ColumnId, u32>,
}

impl Binding {
    /// Binds a schema to `table`, adding the columns that the table lacks.
    pub(super) fn new(table: Arc<Table>, columns: &[String]) -> Self {
        let ids = table.intern(columns);
        Self { table, indexes: ids.iter().copied().zip(0..).collect(), ids }
    }

    /// The table that the schema belongs to.
    pub fn table(&self) -> &Arc<Table> {
        &self.table
    }

    /// Estimates its memory, for the cache of bindings.
    pub(super) fn heap_bytes(&self) -> usize {
        256 + self.ids.len() * 24
    }

    /// The table's id for a column of the file.
    pub fn id(&self, index: u32) -> ColumnId {
        self.ids[index as usize]
    }

    /// The file's index for a column of the table, if it has that column.
    pub fn index(&self, id: ColumnId) -> Option<u32> {
        self.indexes.get(&id).copied()
    }

    /// Learns from a finished visit to `file`, which has the given `map`. The visit stands for
    /// `weight` visits. With a weight of 0 it only helps to predict the rest of its scan.
    pub fn record(
        &self,
        (visit, weight): (&Visit, u64),
        (file, map): (FileKey, &ColumnMap),
        process: Option<Process>,
        now: Seconds,
    ) {
        let (columns, landmarks) = (self.set(&visit.columns), self.set(&visit.landmarks));
        let State { learned, scans, .. } = &mut *self.table.state.write();
        let place = RowGroupRef { file, row_group: visit.row_group };
        let (wanted, crossed) =
            scans.advance(process.unwrap_or(0), place, &columns, &landmarks, now);
        match weight {
            0 => return,
            1 => {
                learned.crossings += crossed as f64;
                learned.crossings_possible += f64::from(visit.row_group + 1 < map.row_groups());
            }
            // A sample misses the row groups that its query reads through other handles.
            _ => learned.is_estimated = true,
        }
        let weight = weight as f64;
        let step = weight / (weight + learned.cache.visits().min(RECENT_VISITS));
        learned.lookup_share += step * (f64::from(visit.is_lookup) - learned.lookup_share);
        if wanted.is_empty() || wanted == columns {
            learned.cache.add(columns, weight, now, &self.table.adaptation);
        } else {
            learned.cache.add_overread(columns, wanted, weight, now, &self.table.adaptation);
        }
    }

    /// Notes that a reader took `bytes` from the end of a file to find the footer. The longest such
    /// read is kept, up to `MAX_TAIL_PROBE`.
    pub fn record_tail_probe(&self, bytes: u64) {
        if bytes <= MAX_TAIL_PROBE && bytes > self.table.learned().tail_probe {
            self.table.state.write().learned.tail_probe = bytes;
        }
    }

    /// Predicts the columns that a reader at `place` will want, from those it has `seen`. It uses a
    /// matching scan by the same process if there is one, and otherwise the table's patterns.
    pub fn predict(
        &self,
        seen: &Seen,
        place: RowGroupRef,
        process: Option<Process>,
        now: Seconds,
    ) -> Vec<Prediction> {
        let landmarks = self.set(&seen.landmarks);
        let State { learned, scans, .. } = &*self.table.state.read();
        let fitting = scans
            .heading_for(process.unwrap_or(0), place, now)
            .filter(|(columns, _)| landmarks.shared_with(columns) == landmarks.len());
        let mut guesses = predict(fitting.map(|(columns, _)| (columns, 1.0)), &landmarks, None);
        if guesses.is_empty() {
            let patterns = learned.cache.heats(now, &self.table.adaptation);
            guesses = predict(patterns, &landmarks, Some(learned.columns.len()));
        }
        let in_file = |predict: Prediction| {
            Some(Prediction { column: self.index(predict.column)?, ..predict })
        };
        guesses.into_iter().filter_map(in_file).collect()
    }

    /// How many row groups the longest scan has read that a reader at `place` may be part of.
    pub fn scanned(
        &self,
        seen: &Seen,
        place: RowGroupRef,
        process: Option<Process>,
        now: Seconds,
    ) -> usize {
        let (landmarks, state) = (self.set(&seen.landmarks), self.table.state.read());
        let scans = state.scans.heading_for(process.unwrap_or(0), place, now);
        let fitting =
            scans.filter(|(columns, _)| landmarks.shared_with(columns) == landmarks.len());
        fitting.map(|(_, row_groups)| row_groups).max().unwrap_or(0)
    }

    fn set(&self, indexes: &BTreeSet<u32>) -> ColumnSet {
        indexes.iter().map(|&index| self.id(index)).collect()
    }
}
