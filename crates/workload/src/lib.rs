//! Reads in, weighted column sets out.
//!
//! A [`Tracker`] turns the reads of one handle into visits. A [`Table`] collects visits into
//! patterns, says when they call for a new plan, and predicts what a reader will ask for next.
//! Nothing here does I/O or reads a clock: callers pass the time.

mod cache;
mod columns;
mod names;
mod paths;
mod predict;
pub mod rainbow;
mod read_kind;
mod registry;
mod scans;
mod table;
mod tracker;

pub use cache::{Adaptation, Pattern, PatternCache};
pub use columns::{ColumnId, ColumnSet};
pub use names::ColumnNames;
pub use paths::{is_hidden, is_partition, table_dir};
pub use predict::Prediction;
pub use read_kind::{Origin, ReadKind};
pub use registry::{NamedPattern, Workload};
pub use scans::Place;
pub use table::{Binding, Learned, Table};
pub use tracker::{Seen, Tracker, Visit};

/// Time on a clock that runs only while the directory is mounted.
pub type Seconds = f64;

/// The process behind a read, known by its lock owner.
pub type Process = u64;
