//! A table's column names, held in little memory.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::ColumnId;

/// Names by [`ColumnId`], and ids by name. It only grows, and is saved as a list of names.
///
/// A mount may know ten million columns. Each takes 8 bytes beside its text, where a string in a
/// list and another in a hash map would take about 150.
#[derive(Clone, Debug, Default)]
pub struct ColumnNames {
    text: String,
    /// Where each name ends in `text`.
    ends: Vec<u32>,
    /// The ids, sorted by name for binary search.
    sorted: Vec<ColumnId>,
}

impl ColumnNames {
    /// The number of columns.
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    /// Whether no column is known yet.
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// The name of a column. Panics if `id` is unknown.
    pub fn name(&self, id: ColumnId) -> &str {
        let start = id.checked_sub(1).map_or(0, |before| self.ends[before as usize]);
        &self.text[start as usize..self.ends[id as usize] as usize]
    }

    /// The names, in order of id.
    pub fn iter(&self) -> impl Iterator<Item = &str> {
        (0..self.len() as ColumnId).map(|id| self.name(id))
    }

    /// The id of the column with this name, if there is one.
    pub fn id(&self, name: &str) -> Option<ColumnId> {
        Some(self.sorted[self.sorted.binary_search_by(|&id| self.name(id).cmp(name)).ok()?])
    }

    /// The id of each of `names`, which are distinct. New ones get the next free ids.
    pub(crate) fn intern(&mut self, names: &[String]) -> Vec<ColumnId> {
        let known = self.len();
        let ids =
            names.iter().map(|name| self.id(name).unwrap_or_else(|| self.push(name))).collect();
        if self.len() > known {
            let mut sorted: Vec<ColumnId> = (0..self.len() as ColumnId).collect();
            sorted.sort_unstable_by_key(|&id| self.name(id));
            self.sorted = sorted;
            self.text.shrink_to_fit();
            self.ends.shrink_to_fit();
        }
        ids
    }

    fn push(&mut self, name: &str) -> ColumnId {
        self.text.push_str(name);
        self.ends.push(self.text.len() as u32);
        self.len() as ColumnId - 1
    }

    /// About how much heap memory the names hold.
    pub fn heap_bytes(&self) -> usize {
        self.text.len() + size_of_val(&self.ends[..]) + size_of_val(&self.sorted[..])
    }
}

impl Serialize for ColumnNames {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

impl<'de> Deserialize<'de> for ColumnNames {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut names = Self::default();
        names.intern(&Vec::deserialize(deserializer)?);
        Ok(names)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_outlast_growth_and_saving() {
        let mut names = ColumnNames::default();
        assert_eq!(names.intern(&["z", "", "é"].map(String::from)), [0, 1, 2]);
        assert_eq!(names.intern(&["a", "z"].map(String::from)), [3, 0]);
        let json = serde_json::to_string(&names).unwrap();
        assert_eq!(json, r#"["z","","é","a"]"#);
        let names: ColumnNames = serde_json::from_str(&json).unwrap();
        assert_eq!(["é", "a", "b"].map(|name| names.id(name)), [Some(2), Some(3), None]);
    }
}
