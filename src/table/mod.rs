//! Offline work on tables, which unlike a mount does write Parquet.

mod generate;
mod sql;
mod synthetic;

pub use generate::{Generated, write_table};
pub use sql::load_statements;
pub use synthetic::{Synthetic, queries, schema};
