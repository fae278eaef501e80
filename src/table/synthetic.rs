//! Invents a wide schema and a workload for it.
//!
//! As in a warehouse, some columns are in most queries and most are in few, and some queries come
//! far more often than others. Popularity has nothing to do with a column's size or place.

use rand::distr::Distribution;
use rand::distr::weighted::WeightedIndex;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use crate::workload::rainbow::{Column, Query};

#[derive(Clone, Debug)]
pub struct Synthetic {
    pub columns: usize,
    /// The median size of a chunk.
    pub chunk_bytes: f64,
    /// The standard deviation of a chunk size's logarithm.
    pub spread: f64,
    pub patterns: usize,
    pub columns_per_pattern: std::ops::RangeInclusive<usize>,
    pub queries: usize,
    pub seed: u64,
}

/// Columns of log-normal size.
pub fn schema(synthetic: &Synthetic) -> Vec<Column> {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(synthetic.seed);
    let column = |index| {
        let (radius, angle): (f64, f64) = (1.0 - random.random::<f64>(), random.random());
        let normal = (-2.0 * radius.ln()).sqrt() * (std::f64::consts::TAU * angle).cos();
        let bytes = (synthetic.chunk_bytes * (synthetic.spread * normal).exp()).round().max(64.0);
        Column { name: format!("c{index:04}"), kind: "binary".into(), bytes }
    };
    (0..synthetic.columns).map(column).collect()
}

/// Queries of weight 1. Both the patterns' columns and the queries' patterns follow Zipf's law.
pub fn queries(synthetic: &Synthetic) -> Vec<Query> {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(!synthetic.seed);
    let zipf = |count: usize| WeightedIndex::new((1..=count.max(1)).map(|rank| 1.0 / rank as f64));
    let (Ok(column_rank), Ok(pattern_rank)) = (zipf(synthetic.columns), zipf(synthetic.patterns))
    else {
        unreachable!("the weights are positive");
    };
    let mut ranked: Vec<u32> = (0..synthetic.columns as u32).collect();
    ranked.shuffle(&mut random);

    let mut pattern = || {
        let size = random
            .random_range(synthetic.columns_per_pattern.clone())
            .min(ranked.len().div_ceil(2));
        let mut columns = std::collections::BTreeSet::new();
        while columns.len() < size {
            columns.insert(ranked[column_rank.sample(&mut random)]);
        }
        Query { weight: 1.0, columns: columns.into_iter().collect() }
    };
    let patterns: Vec<Query> = (0..synthetic.patterns.max(1)).map(|_| pattern()).collect();
    (0..synthetic.queries).map(|_| patterns[pattern_rank.sample(&mut random)].clone()).collect()
}
