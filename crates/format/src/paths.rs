//! Turns a schema tree, which both formats store depth first, into the dotted paths of its columns.

use super::{MAX_COLUMNS, MAX_DEPTH, MAX_NAME_BYTES, Result, Unmapped};

/// Collects column paths from schema nodes, within the limits on depth, count and name length.
#[derive(Default)]
pub(crate) struct Paths {
    /// The dotted path of each column so far, in schema order.
    pub columns: Vec<String>,
    name_bytes: usize,
    path: String,
    /// For each open group: its children still to come, and the length of its path.
    groups: Vec<(u64, usize)>,
}

impl Paths {
    /// Adds the next node in depth-first order. The root is never a column, and its name is not
    /// part of any path.
    pub(crate) fn add(&mut self, name: &[u8], children: u64, is_column: bool) -> Result<()> {
        while self.groups.pop_if(|(left, _)| *left == 0).is_some() {}
        let Some((left, prefix)) = self.groups.last_mut() else {
            self.groups.push((children, 0));
            return Ok(());
        };
        *left -= 1;
        if self.name_bytes + *prefix + name.len() > MAX_NAME_BYTES {
            return Err(Unmapped::OverLimit("the length of column names"));
        }
        self.path.truncate(*prefix);
        self.path.push_str(&String::from_utf8_lossy(name));

        if is_column {
            if self.columns.len() == MAX_COLUMNS {
                return Err(Unmapped::OverLimit("columns"));
            }
            self.name_bytes += self.path.len();
            self.columns.push(self.path.clone());
        }
        if children > 0 {
            if self.groups.len() == MAX_DEPTH {
                return Err(Unmapped::OverLimit("schema depth"));
            }
            self.path.push('.');
            self.groups.push((children, self.path.len()));
        }
        Ok(())
    }
}
