//! Follows the queries under way, so that one row group predicts the next.
//!
//! A scan is a run of similar visits by one process. A query reads each row group once, so a visit
//! to a row group that a scan has already read belongs to another query. That separates a repeated
//! query from a continuing one without knowing where queries begin.

use std::collections::HashSet;

use super::{ColumnSet, Process, Seconds};

/// The most scans followed for one table. The least recently active one makes way for a new one.
const MAX_SCANS: usize = 64;
/// The most row groups that a scan remembers having read. At this limit it forgets them all.
const MAX_PLACES: usize = 4096;
/// A scan with no new visit for this long is over.
const PATIENCE: Seconds = 10.0;

/// Tells the files of one table apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileKey(pub u64);

/// One row group of one file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RowGroupRef {
    pub file: FileKey,
    pub row_group: u32,
}

/// One query under way, as inferred from its visits.
#[derive(Debug)]
struct Scan {
    process: Process,
    /// The columns that all its visits read.
    columns: ColumnSet,
    /// The landmarks of its latest visit.
    landmarks: ColumnSet,
    /// The row groups that it has read.
    places: HashSet<RowGroupRef>,
    last_moved: Seconds,
}

/// The scans under way in one table, least recently active first.
#[derive(Debug, Default)]
pub(crate) struct Scans(Vec<Scan>);

impl Scans {
    /// Adds a finished visit to the scan that it continues, or starts a new scan. Returns the
    /// columns that all visits of that scan have read, and how many of the two adjacent row groups
    /// it has read.
    pub(crate) fn advance(
        &mut self,
        process: Process,
        place: RowGroupRef,
        columns: &ColumnSet,
        landmarks: &ColumnSet,
        now: Seconds,
    ) -> (ColumnSet, usize) {
        self.expire(now);
        let continued = self.0.iter().rposition(|scan| {
            scan.may_reach(process, place, now) && scan.resembles(columns, landmarks)
        });
        let (columns, mut places): (ColumnSet, _) = match continued
            .map(|index| self.0.remove(index))
        {
            // A column that only some of its visits read came from alignment or a merged gap.
            Some(scan) => {
                (columns.iter().copied().filter(|&c| scan.columns.has(c)).collect(), scan.places)
            }
            None => (columns.clone(), HashSet::new()),
        };
        let beside = [place.row_group.wrapping_sub(1), place.row_group + 1];
        let beside = beside
            .iter()
            .filter(|&&row_group| places.contains(&RowGroupRef { row_group, ..place }));
        let neighbours = beside.count();

        if places.len() == MAX_PLACES {
            places.clear();
        }
        places.insert(place);
        if self.0.len() == MAX_SCANS {
            self.0.remove(0);
        }
        let landmarks = landmarks.clone();
        self.0.push(Scan { process, columns: columns.clone(), landmarks, places, last_moved: now });
        (columns, neighbours)
    }

    /// Forgets the scans that are over.
    pub(crate) fn expire(&mut self, now: Seconds) {
        self.0.retain(|scan| now - scan.last_moved < PATIENCE);
    }

    /// About how much heap memory the scans hold.
    pub(crate) fn heap_bytes(&self) -> usize {
        let bytes = |Scan { columns, landmarks, places, .. }: &Scan| {
            size_of_val(&**columns)
                + size_of_val(&**landmarks)
                + places.capacity() * size_of::<RowGroupRef>()
        };
        self.0.capacity() * size_of::<Scan>() + self.0.iter().map(bytes).sum::<usize>()
    }

    /// For each scan of `process` that has yet to read `place`, its columns and how many row groups
    /// it has read.
    pub(crate) fn heading_for(
        &self,
        process: Process,
        place: RowGroupRef,
        now: Seconds,
    ) -> impl Iterator<Item = (&ColumnSet, usize)> {
        let heading = self.0.iter().filter(move |scan| scan.may_reach(process, place, now));
        heading.map(|scan| (&scan.columns, scan.places.len()))
    }
}

impl Scan {
    fn may_reach(&self, process: Process, place: RowGroupRef, now: Seconds) -> bool {
        self.process == process && now - self.last_moved < PATIENCE && !self.places.contains(&place)
    }

    /// Whether a visit looks like part of this scan. Visits of one query differ in the columns that
    /// alignment and merged reads add, but each includes nearly all the other's landmarks.
    fn resembles(&self, columns: &ColumnSet, landmarks: &ColumnSet) -> bool {
        let shared = landmarks.shared_with(&self.columns) + self.landmarks.shared_with(columns);
        shared * 20 >= (landmarks.len() + self.landmarks.len()) * 19
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn advance(scans: &mut Scans, file: u64, row_group: u32, columns: &[u32]) -> usize {
        let columns = columns.iter().copied().collect();
        scans.advance(7, RowGroupRef { file: FileKey(file), row_group }, &columns, &columns, 0.0).1
    }

    fn expected(scans: &Scans, process: Process, file: u64, now: Seconds) -> Vec<Vec<u32>> {
        scans
            .heading_for(process, RowGroupRef { file: FileKey(file), row_group: 0 }, now)
            .map(|(columns, _)| columns.to_vec())
            .collect()
    }

    #[test]
    fn a_scan_predicts_only_its_own_process_and_only_new_places() {
        let mut scans = Scans::default();
        assert_eq!(advance(&mut scans, 1, 0, &[1, 2]), 0);
        assert_eq!(advance(&mut scans, 1, 1, &[1, 2]), 1);
        assert_eq!(expected(&scans, 7, 2, 1.0), [[1, 2]]);
        assert!(expected(&scans, 7, 1, 1.0).is_empty(), "it has been there");
        assert!(expected(&scans, 8, 2, 1.0).is_empty(), "another process");
        assert!(expected(&scans, 7, 2, 60.0).is_empty(), "long ago");
    }

    #[test]
    fn gaps_that_only_some_visits_merged_are_not_wanted() {
        let mut scans = Scans::default();
        advance(&mut scans, 1, 0, &[1, 9]);
        let (merged, ends) = ((1..10).collect(), [1, 9].into_iter().collect());
        assert_eq!(
            scans.advance(7, RowGroupRef { file: FileKey(1), row_group: 1 }, &merged, &ends, 0.0),
            (ends, 1)
        );
    }

    #[test]
    fn concurrent_queries_stay_apart() {
        let mut scans = Scans::default();
        advance(&mut scans, 1, 0, &[1, 2]);
        advance(&mut scans, 2, 0, &[1, 3]);
        assert_eq!(expected(&scans, 7, 1, 0.0), [[1, 3]]);
        assert_eq!(expected(&scans, 7, 3, 0.0), [[1, 2], [1, 3]]);
    }
}
