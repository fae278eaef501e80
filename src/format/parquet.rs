//! The few fields of a Parquet footer that place its column chunks.
//!
//! Field numbers are those of `parquet.thrift` in the format's specification.

use std::ops::Range;

use super::thrift::{Cursor, Kind};
use super::{Chunk, ColumnMap, Unmapped};
use super::{MAX_CHUNKS, MAX_COLUMNS, MAX_DEPTH, MAX_FOOTER_BYTES, MAX_NAME_BYTES};

type Result<T> = std::result::Result<T, Unmapped>;

const MAGIC_BYTES: u64 = 4;
/// The footer's length and the closing magic.
const TRAILER_BYTES: u64 = 8;

pub fn map_columns(
    size: u64,
    read: &mut dyn FnMut(Range<u64>) -> Result<Vec<u8>>,
) -> Result<ColumnMap> {
    if size < MAGIC_BYTES + TRAILER_BYTES {
        return Err(Unmapped::UnknownFormat);
    }
    let end = size - TRAILER_BYTES;
    let length = match read(end..size)?[..] {
        [a, b, c, d, b'P', b'A', b'R', b'1'] => u64::from(u32::from_le_bytes([a, b, c, d])),
        [.., b'P', b'A', b'R', b'E'] => return Err(Unmapped::Encrypted),
        _ => return Err(Unmapped::UnknownFormat),
    };
    if length > end - MAGIC_BYTES {
        return Err(Unmapped::Damaged("it is longer than the file"));
    }
    if length > MAX_FOOTER_BYTES {
        return Err(Unmapped::OverLimit("footer size"));
    }

    let (columns, mut chunks) = file_metadata(&mut Cursor::new(&read(end - length..end)?))?;
    chunks.retain(|chunk| (chunk.column as usize) < columns.len());
    let map = ColumnMap::new(columns, chunks, end - length..size);
    if map.chunks().is_empty() { Err(Unmapped::Empty) } else { Ok(map) }
}

fn file_metadata(cursor: &mut Cursor) -> Result<(Vec<String>, Vec<Chunk>)> {
    let mut schema = Schema::default();
    let mut chunks = Vec::new();
    let mut row_groups = 0;
    cursor.fields(|cursor, id, kind| match (id, kind) {
        (2, Kind::List) => cursor.structs(|cursor| schema.element(cursor)),
        (4, Kind::List) => cursor.structs(|cursor| {
            let before = chunks.len();
            row_group(cursor, row_groups, &mut chunks)?;
            row_groups += u32::from(chunks.len() > before);
            Ok(())
        }),
        (8, Kind::Struct) => Err(Unmapped::Encrypted),
        _ => cursor.skip(kind),
    })?;
    Ok((schema.leaves, chunks))
}

/// Turns the schema tree, which is stored depth first, into the paths of its leaves.
#[derive(Default)]
struct Schema {
    leaves: Vec<String>,
    name_bytes: usize,
    path: String,
    /// For each open group: its children still to come, and the length of its path.
    groups: Vec<(i64, usize)>,
}

impl Schema {
    fn element(&mut self, cursor: &mut Cursor) -> Result<()> {
        let (mut name, mut children, mut typed) = (&[][..], 0, false);
        cursor.fields(|cursor, id, kind| match (id, kind) {
            (1, Kind::Integer) => cursor.skip(kind).map(|()| typed = true),
            (4, Kind::Binary) => cursor.binary().map(|value| name = value),
            (5, Kind::Integer) => cursor.integer().map(|value| children = value),
            _ => cursor.skip(kind),
        })?;

        while self.groups.pop_if(|(left, _)| *left <= 0).is_some() {}
        let Some((left, prefix)) = self.groups.last_mut() else {
            // The root's name is no part of any path.
            self.groups.push((children, 0));
            return Ok(());
        };
        *left -= 1;
        if self.name_bytes + *prefix + name.len() > MAX_NAME_BYTES {
            return Err(Unmapped::OverLimit("the length of column names"));
        }
        self.path.truncate(*prefix);
        self.path.push_str(&String::from_utf8_lossy(name));

        if children > 0 {
            if self.groups.len() == MAX_DEPTH {
                return Err(Unmapped::OverLimit("schema depth"));
            }
            self.path.push('.');
            self.groups.push((children, self.path.len()));
        } else if typed {
            if self.leaves.len() == MAX_COLUMNS {
                return Err(Unmapped::OverLimit("columns"));
            }
            self.name_bytes += self.path.len();
            self.leaves.push(self.path.clone());
        }
        Ok(())
    }
}

fn row_group(cursor: &mut Cursor, row_group: u32, chunks: &mut Vec<Chunk>) -> Result<()> {
    let mut column = 0;
    cursor.fields(|cursor, id, kind| match (id, kind) {
        (1, Kind::List) => cursor.structs(|cursor| {
            if let Some(bytes) = column_chunk(cursor)? {
                if chunks.len() == MAX_CHUNKS {
                    return Err(Unmapped::OverLimit("column chunks"));
                }
                chunks.push(Chunk { bytes, column, row_group });
            }
            column += 1;
            Ok(())
        }),
        _ => cursor.skip(kind),
    })
}

/// `file_offset` (2) is ignored: writers disagree on what it points to.
fn column_chunk(cursor: &mut Cursor) -> Result<Option<Range<u64>>> {
    let (mut bytes, mut in_another_file) = (None, false);
    cursor.fields(|cursor, id, kind| match (id, kind) {
        (1, Kind::Binary) => cursor.binary().map(|path| in_another_file = !path.is_empty()),
        (3, Kind::Struct) => column_metadata(cursor).map(|range| bytes = range),
        _ => cursor.skip(kind),
    })?;
    Ok(bytes.filter(|_| !in_another_file))
}

fn column_metadata(cursor: &mut Cursor) -> Result<Option<Range<u64>>> {
    let (mut length, mut data, mut dictionary) = (0, 0, 0);
    cursor.fields(|cursor, id, kind| match (id, kind) {
        (7, Kind::Integer) => cursor.integer().map(|value| length = value),
        (9, Kind::Integer) => cursor.integer().map(|value| data = value),
        (11, Kind::Integer) => cursor.integer().map(|value| dictionary = value),
        _ => cursor.skip(kind),
    })?;
    // Writers put 0 for a page that is absent.
    let start = [data, dictionary].into_iter().filter(|&at| at >= MAGIC_BYTES as i64).min();
    Ok(start.filter(|_| length > 0).map(|start| start as u64..start as u64 + length as u64))
}

#[cfg(test)]
mod tests;
