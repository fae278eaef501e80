//! Offline table maintenance: compacting, sorting, partitioning and generating tables. Unlike a
//! mount, these write new Parquet files.

mod advise;
mod compact;
mod generate;
mod listing;
mod order;
mod partition;
mod rewrite;
mod rows;
mod sql;
mod staging;
mod synthetic;

pub use advise::{Advice, advise};
pub use compact::compact;
pub use generate::{GenerateOptions, write_checksums, write_table};
pub use listing::{DataFile, Listing, Totals};
pub use order::{NestedOrder, RowOrder};
pub use rewrite::{Arrangement, Outcome, Progress, rewrite};
pub use rows::{Codec, Settings};
pub use sql::{Dialect, load_statements};
pub use synthetic::{Synthetic, patterns, queries, schema};
