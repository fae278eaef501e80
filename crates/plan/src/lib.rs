//! Decides which columns a layout holds and in what order. Pure and seeded: no I/O, and no clock
//! unless a time limit is given.
//!
//! [`solve()`] orders and duplicates abstract items for the least seek cost. [`draft()`] applies it to
//! a table: it picks the columns for a budget and the row-group span, all priced by one
//! [`SeekModel`]. [`choose()`] and [`plan_runs`] are the decisions left for read time: which replicas to
//! read, and which ranges to prefetch.
//!
//! Terms:
//!
//! - A **visit** is what one file handle read from one row group. A **pattern** is the set of
//!   columns in a visit, weighted by how often it occurs.
//! - A **layout** is a reordered copy of a file's columns. A **blueprint** is the plan that all of
//!   a table's layouts are built to.
//! - A **unit** is a run of neighbouring columns that move together. A **piece** is one copy of a
//!   unit in a blueprint, and copies of the same unit are **replicas**.
//! - The **span** is how many consecutive row groups keep their chunks of a piece together.
//! - An **item** is the solver's view of a unit: only a size. A **route** is the ascending
//!   positions that a pattern reads in an order of items, and a **boundary** is a place between two
//!   positions or at either end.

mod anneal;
mod baseline;
mod blueprint;
mod budget;
mod choose;
mod cost;
mod draft;
mod duplicate;
mod model;
mod network;
mod options;
mod placement;
mod problem;
mod runs;
mod shape;
mod sift;
mod solve;
#[cfg(test)]
mod tests;
mod units;

pub use blueprint::{Blueprint, Piece};
pub use budget::Budget;
pub use choose::{Replica, choose, nearest};
pub use cost::{Costs, Trace, recommend_row_group_bytes};
pub use draft::{Strategy, draft};
pub use model::{CostModels, Curve, SeekModel};
pub use network::{FAR_MS, NetworkModel, REQUEST_SIZES};
pub use options::{Algorithm, Effort, Options};
pub use placement::Placement;
pub use problem::{Pattern, Problem, Solution};
pub use runs::{Want, plan_runs};
pub use shape::Shape;
pub use solve::solve;
