//! Invents a wide schema and a workload for it.
//!
//! As in a warehouse, some columns are in most queries and most are in few, and some queries come
//! far more often than others. Popularity has nothing to do with a column's size or place.

use std::collections::BTreeSet;

use colfs_workload::ColumnSet;
use colfs_workload::rainbow::{Column, Query};
use rand::distr::Distribution;
use rand::distr::weighted::WeightedIndex;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

/// The parameters of a synthetic schema and its workload.
#[derive(Clone, Debug)]
pub struct Synthetic {
    pub columns: usize,
    /// The median size of a chunk.
    pub chunk_bytes: f64,
    /// The standard deviation of a chunk size's logarithm.
    pub spread: f64,
    /// How many column sets the queries are drawn from.
    pub patterns: usize,
    pub columns_per_pattern: std::ops::RangeInclusive<usize>,
    pub queries: usize,
    /// Seeds the random choices, so that equal seeds give the same schema and workload.
    pub seed: u64,
}

/// Generates columns whose chunk sizes are log-normally distributed.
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

/// Generates the column sets that queries read. Column popularity follows Zipf's law.
pub fn patterns(synthetic: &Synthetic) -> Vec<ColumnSet> {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(!synthetic.seed);
    let mut ranked: Vec<u32> = (0..synthetic.columns as u32).collect();
    ranked.shuffle(&mut random);
    let rank = zipf(ranked.len());
    let mut pattern = || {
        let size = random.random_range(synthetic.columns_per_pattern.clone());
        let mut columns = BTreeSet::new();
        while columns.len() < size.min(ranked.len().div_ceil(2)) {
            columns.insert(ranked[rank.sample(&mut random)]);
        }
        columns.into_iter().collect()
    };
    (0..synthetic.patterns.max(1)).map(|_| pattern()).collect()
}

/// Queries of weight 1, whose patterns are drawn by Zipf's law.
pub fn queries(synthetic: &Synthetic) -> Vec<Query> {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(synthetic.seed.rotate_left(32));
    let patterns = patterns(synthetic);
    let rank = zipf(patterns.len());
    let query = |_| Query { weight: 1.0, columns: patterns[rank.sample(&mut random)].clone() };
    (0..synthetic.queries).map(query).collect()
}

fn zipf(count: usize) -> WeightedIndex<f64> {
    let weights = (1..=count.max(1)).map(|rank| 1.0 / rank as f64);
    WeightedIndex::new(weights).expect("the weights are positive")
}
