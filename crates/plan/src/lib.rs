//! Decides what goes where. Pure and seeded: no I/O, and no clock unless a time limit is given.
//!
//! [`solve`] orders and duplicates abstract items for the least seek cost. [`draft`] applies it to
//! a table: it picks the columns for a budget and the row-group span, all priced by one
//! [`SeekModel`]. [`choose`] and [`sweep`] are the decisions left for read time.

mod anneal;
mod baseline;
mod blueprint;
mod budget;
mod choose;
mod cost;
mod duplicate;
mod model;
mod problem;
mod sift;
mod solve;
mod sweep;
#[cfg(test)]
mod tests;
mod units;

pub use blueprint::{Blueprint, Piece, Strategy, draft};
pub use budget::Budget;
pub use choose::{Spot, choose, nearest};
pub use cost::{Costs, Shape, Trace, recommend_row_group_bytes};
pub use model::{CostModels, Curve, SeekModel};
pub use problem::{Pattern, Problem, Solution};
pub use solve::{Algorithm, Effort, Options, solve};
pub use sweep::{Want, sweep};
