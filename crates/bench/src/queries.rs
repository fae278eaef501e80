//! Splits a workload into the queries to train on and those to measure.

use anyhow::{Result, ensure};
use colfs_workload::rainbow::Query;
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::SliceRandom;

use super::Benchmark;

/// A benchmark's training and measured queries, each as the names of the columns that it reads.
pub(crate) struct Queries {
    pub training: Vec<Vec<String>>,
    pub measured: Vec<Vec<String>>,
}

impl Queries {
    /// Repeats each query by its weight, shuffles them, and holds some back from training to be
    /// measured.
    pub(crate) fn split(benchmark: &Benchmark) -> Result<Self> {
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

    /// Whether no training query read exactly these columns.
    pub(crate) fn is_unseen(&self, query: &Vec<String>) -> bool {
        !self.training.contains(query)
    }
}
