//! Footer bytes in, a map of byte ranges out.
//!
//! Parsers here do no I/O: they ask the caller for byte ranges. A map only ever steers learning
//! and placement, never which bytes a reader gets, so parsers skip what they cannot place and
//! refuse a file only when nothing useful is left.

mod map;
mod parquet;
mod thrift;

use std::io;
use std::ops::Range;

pub use map::{Chunk, ColumnMap};

/// The largest footer that is parsed.
pub const MAX_FOOTER_BYTES: u64 = 64 << 20;
/// The most leaf columns in a file.
pub const MAX_COLUMNS: usize = 100_000;
/// The most column chunks in a file.
pub const MAX_CHUNKS: usize = 1_000_000;
/// The deepest nesting of a schema.
pub const MAX_DEPTH: usize = 256;
/// The most bytes in all column paths together.
pub const MAX_NAME_BYTES: usize = 16 << 20;

/// Why a file has no column map, and so is served unchanged.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unmapped {
    #[error("not Parquet, or not yet written to its end")]
    UnknownFormat,
    #[error("encrypted")]
    Encrypted,
    #[error("holds no column data")]
    Empty,
    #[error("damaged footer: {0}")]
    Damaged(&'static str),
    #[error("over the limit on {0}")]
    OverLimit(&'static str),
    #[error("footer unreadable: {0}")]
    Unreadable(io::ErrorKind),
}

/// Maps a file of `size` bytes, calling `read` for exactly the ranges that it needs.
pub fn map_columns(
    size: u64,
    mut read: impl FnMut(Range<u64>) -> io::Result<Vec<u8>>,
) -> Result<ColumnMap, Unmapped> {
    parquet::map_columns(size, &mut |range| {
        read(range).map_err(|error| Unmapped::Unreadable(error.kind()))
    })
}

/// Maps a file that is held in memory.
pub fn map_bytes(file: &[u8]) -> Result<ColumnMap, Unmapped> {
    map_columns(file.len() as u64, |r| Ok(file[r.start as usize..r.end as usize].to_vec()))
}
