//! What steers one run of the solver.

use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus;
use serde::{Deserialize, Serialize};

/// How columns are put in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Algorithm {
    /// Simulated annealing, with duplicates if there is a budget
    Scoa,
    /// The order of the schema
    Schema,
    /// The most often read first
    Frequency,
    /// Each pattern's unplaced columns as a fragment, at the cheapest boundary
    Autopart,
}

/// How long to anneal. Only a fixed number of iterations gives the same result every time.
#[derive(Clone, Copy, Debug)]
pub enum Effort {
    Time(Duration),
    Iterations(u64),
}

/// The settings for one run of the solver.
#[derive(Clone, Debug)]
pub struct Options {
    pub algorithm: Algorithm,
    pub effort: Effort,
    pub seed: u64,
    /// The bytes that replicas may add.
    pub budget: f64,
    /// An earlier order to improve on. It may lack items, and repeat some.
    pub start: Vec<u32>,
}

/// The solver's random number generator, seeded so that runs repeat.
pub(super) type Random = Xoshiro256PlusPlus;
