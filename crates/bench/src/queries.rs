//! Splits a workload into the queries to train on and those to measure.

use anyhow::{Result, ensure};
use colfs_workload::rainbow::Query;
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::SliceRandom;

use super::Benchmark;

/// The queries, as column names.
pub struct Queries {
    pub training: Vec<Vec<String>>,
    pub measured: Vec<Vec<String>>,
}

impl Queries {
    pub fn split(benchmark: &Benchmark) -> Result<Self> {
        let repeated = benchmark
            .workload
            .iter()
            .flat_map(|q| std::iter::repeat_n(q, q.weight.clamp(1.0, 1e3) as usize));
        let mut queries: Vec<&Query> = repeated.collect();
        queries.shuffle(&mut Xoshiro256PlusPlus::seed_from_u64(benchmark.seed));
        ensure!(
            queries.len() > benchmark.queries,
            "the workload has too few queries; lower --queries"
        );
        let (held_back, rest) = queries.split_at(benchmark.queries);
        let names = |query: &Query| {
            query.columns.iter().map(|&c| benchmark.schema[c as usize].name.clone()).collect()
        };
        let measured = match &benchmark.measured {
            Some(measured) => measured.iter().map(names).collect(),
            None => held_back.iter().copied().map(names).collect(),
        };
        Ok(Self {
            training: rest.iter().copied().take(benchmark.train).map(names).collect(),
            measured,
        })
    }

    pub fn is_unseen(&self, query: &Vec<String>) -> bool {
        !self.training.contains(query)
    }
}
