//! Offline work on tables, which unlike a mount does write Parquet.

mod generate;
mod sql;
mod synthetic;

pub use generate::{Generated, write_checksums, write_table};
pub use sql::{Dialect, load_statements};
pub use synthetic::{Synthetic, patterns, queries, schema};
