//! Groups neighbouring columns into the units that a layout moves.
//!
//! A layout copies whole pages, so a tiny column moved alone drags a page along. Neighbours that
//! are tiny, or always read together, are cheaper as one.

use colfs_workload::{ColumnId, ColumnSet};

use super::Shape;
use super::shape::with_margins;

/// The price of space against reading: storing a byte costs as much as reading one in this share of
/// all visits.
const SPACE_WEIGHT: f64 = 0.002;

/// A run of neighbouring columns that a layout moves as one.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Unit {
    /// Only the columns in the run that some pattern reads.
    pub columns: Vec<ColumnId>,
    /// The length of the run in one row group, including any unread columns inside it.
    pub bytes: f64,
    /// The indexes of the patterns that read any of its columns. These are not column ids.
    pub readers: ColumnSet,
    /// The total weight of those patterns.
    pub weight: f64,
}

/// Groups the columns that `patterns` read into units, in the order of the source.
pub(crate) fn units(shape: &Shape, patterns: &[(ColumnSet, f64)]) -> Vec<Unit> {
    let places = shape.places();
    let mut readers = vec![Vec::new(); shape.columns.len()];
    for (index, (columns, _)) in (0..).zip(patterns) {
        let read = columns.iter().filter_map(|&id| *places.get(id as usize)?);
        read.for_each(|place| readers[place].push(index));
    }
    let unit = |columns, bytes, readers: ColumnSet| {
        let weight = readers.iter().map(|&index| patterns[index as usize].1).sum();
        Unit { columns, bytes, readers, weight }
    };
    let space = SPACE_WEIGHT * patterns.iter().map(|(_, weight)| weight).sum::<f64>();
    // What a unit costs in bytes read and stored. Neighbours merge unless that raises it.
    let burden = |unit: &Unit| (unit.weight + space) * with_margins(unit.bytes);

    // Each unit with the offset at which it starts.
    let mut units: Vec<(f64, Unit)> = Vec::new();
    let mut end = 0.0;
    for (&(id, bytes), readers) in shape.columns.iter().zip(readers) {
        end += bytes;
        if readers.is_empty() {
            continue;
        }
        let mut next = (end - bytes, unit(vec![id], bytes, readers.into_iter().collect()));
        while let Some((start, last)) = units.last_mut() {
            let readers = last.readers.iter().chain(next.1.readers.iter()).copied().collect();
            let mut both = unit(Vec::new(), end - *start, readers);
            if burden(&both) > burden(last) + burden(&next.1) {
                break;
            }
            both.columns = std::mem::take(&mut last.columns);
            both.columns.extend(next.1.columns);
            next = (*start, both);
            units.pop();
        }
        units.push(next);
    }
    units.into_iter().map(|(_, unit)| unit).collect()
}
