//! Sets of columns.

use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A column's number in its table, which outlasts changes to the schema.
pub type ColumnId = u32;

/// A set of column ids: sorted, without repeats, and cheap to clone.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ColumnSet(Arc<[ColumnId]>);

impl ColumnSet {
    /// Whether `column` is in the set.
    pub fn has(&self, column: ColumnId) -> bool {
        self.0.binary_search(&column).is_ok()
    }

    /// How many of these columns `other` also has.
    pub(crate) fn shared_with(&self, other: &Self) -> usize {
        self.iter().filter(|&&column| other.has(column)).count()
    }
}

impl FromIterator<ColumnId> for ColumnSet {
    fn from_iter<I: IntoIterator<Item = ColumnId>>(columns: I) -> Self {
        let mut columns = Vec::from_iter(columns);
        columns.sort_unstable();
        columns.dedup();
        Self(columns.into())
    }
}

impl Deref for ColumnSet {
    type Target = [ColumnId];

    fn deref(&self) -> &[ColumnId] {
        &self.0
    }
}
