//! Names ORC's columns, and says which of them each type's streams belong to.
//!
//! Every type has streams, not only the leaves. Those of a list, map or union are read whenever
//! anything below it is, so they go with the column that comes next. A struct's null flags are read
//! with any one of its fields, so a struct of several fields is a column of its own.

use super::protobuf::{Value, fields};
use crate::paths::Paths;
use crate::{MAX_COLUMNS, Result, Unmapped};

/// This and the next two are values of ORC's `Type.Kind`.
const LIST: u64 = 10;
const MAP: u64 = 11;
const STRUCT: u64 = 12;
/// The most nodes in a schema tree, including those that are not columns.
const MAX_TYPES: usize = 10 * MAX_COLUMNS;

/// An ORC schema, built up from the footer's types in depth-first order.
#[derive(Default)]
pub(super) struct Schema {
    /// The dotted names of the columns so far.
    pub paths: Paths,
    /// For each type id, the column that its streams belong to. A root struct has none.
    pub column_of: Vec<Option<u32>>,
    /// The names of the types still to come, the next one last.
    names: Vec<Vec<u8>>,
}

impl Schema {
    /// Adds the footer's next `Type` message.
    pub(super) fn add(&mut self, message: &[u8]) -> Result<()> {
        let room = MAX_TYPES.saturating_sub(self.column_of.len() + self.names.len());
        let (mut kind, mut children, mut field_names) = (0, 0, Vec::new());
        fields(message, |number, value| {
            match (number, value) {
                (1, Value::Integer(value)) => kind = value,
                (2, Value::Integer(_)) => children += 1,
                (2, Value::Bytes(packed)) => {
                    children += packed.iter().filter(|&&b| b < 0x80).count()
                }
                (3, Value::Bytes(name)) if field_names.len() < room => field_names.push(name),
                _ => {}
            }
            Ok(())
        })?;
        if children >= room {
            return Err(Unmapped::OverLimit("columns"));
        }

        let is_root = self.column_of.is_empty();
        if is_root && kind != STRUCT {
            self.paths.add(b"", 1, false)?;
        }
        let name = match self.names.pop() {
            Some(name) => name,
            None if is_root => b"value".into(),
            None => return Err(Unmapped::Damaged("its types are not a tree")),
        };
        let next_column = self.paths.columns.len() as u32;
        self.column_of.push((!is_root || kind != STRUCT).then_some(next_column));
        self.paths.add(
            &name,
            children as u64,
            children == 0 || (kind == STRUCT && children > 1),
        )?;

        self.names.extend((0..children).rev().map(|child| match (kind, child) {
            (LIST, _) => b"_elem".into(),
            (MAP, 0) => b"_key".into(),
            (MAP, _) => b"_value".into(),
            _ => {
                field_names.get(child).map_or_else(|| child.to_string().into(), |&name| name.into())
            }
        }));
        Ok(())
    }
}
