//! Learns from a mount's reads which columns are read together, and how often.
//!
//! A [`Tracker`] turns the reads of one handle into visits. A [`Table`] collects visits into
//! patterns, says when they call for a new plan, and predicts what a reader will ask for next.
//! Nothing here does I/O. Callers pass the time, which only `Workload` reads from a clock.
//!
//! Terms:
//!
//! - A **table** is the files under one directory that share at least half their columns.
//! - A **visit** is what one file handle read from one row group. A **pattern** is the set of
//!   columns in a visit.
//! - A pattern's **weight** counts its visits. Its **heat** is a count that halves with each
//!   **lifetime**, the time after which an unused pattern is forgotten.
//! - A visit is **cold** if it needed the device.
//! - A **scan** is a run of similar visits by one process: in effect, one query.
//! - A **landmark** is a column that a reader certainly wanted, as opposed to one that it read only
//!   through alignment or by merging nearby reads.
//! - A **sliver** is the part of a neighbouring chunk that alignment adds to a read.
//! - An **overrun** is the start of a large neighbour that a buffered read takes along.
//! - A **sample** is an open that is observed although the kernel could serve it unseen. Its visits
//!   count for those of the opens that were not observed.
//! - A **tail probe** is a reader's read of the end of a file to find the footer.

mod binding;
mod cache;
mod columns;
mod file_orders;
mod file_scans;
mod names;
mod partitions;
mod paths;
mod predict;
pub mod rainbow;
mod read_kind;
mod recent;
mod registry;
mod sampling;
mod scans;
mod table;
mod together;
mod tracker;

pub use binding::{Binding, Visitor};
pub use cache::{Adaptation, Pattern, PatternCache};
pub use columns::{ColumnId, ColumnSet};
pub use file_orders::{FileOrders, FinishedFile, NextFile};
pub use file_scans::{FileScans, Stage};
pub use names::ColumnNames;
pub use partitions::{Forecast, Heat, Partitions};
pub use paths::{folded, is_hidden, is_partition, partition_levels, table_dir};
pub use predict::Prediction;
pub use read_kind::{Origin, ReadKind};
pub use registry::{NamedPattern, Workload};
pub use sampling::{SAMPLE_PERIOD, is_sample};
pub use scans::{FileKey, HandleKey, RowGroupRef};
pub use table::{Learned, Table};
pub use together::Together;
pub use tracker::{Seen, Tracker, Visit};

/// A file up to this size is small: a query spends more time seeking to it than reading from it.
pub const SMALL_FILE: u64 = 32 << 20;

/// Time on a clock that runs only while the directory is mounted.
pub type Seconds = f64;

/// The process behind a read, known by its lock owner.
pub type Process = u64;
