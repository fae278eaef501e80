//! What a benchmark is asked to measure.

use std::path::PathBuf;

use colfs_maintenance::GenerateOptions;
use colfs_workload::rainbow::{Column, Query};

use super::Device;
use super::reader::Engine;
use super::variant::Variant;

/// Where the benchmark's table comes from.
pub enum Data {
    /// Files generated from the schema, in the scratch directory.
    Generate(GenerateOptions),
    /// A directory of Parquet or ORC files, which is only read.
    Existing(PathBuf),
}

/// The settings of a benchmark.
pub struct Benchmark {
    /// The directory under which the benchmark creates its scratch directory.
    pub dir: PathBuf,
    /// What to emulate and run on, instead of the device under `dir`.
    pub emulate: Option<Device>,
    /// The `stats` file of an emulated disk that `dir` is already on.
    pub counters: Option<PathBuf>,
    pub data: Data,
    /// The table's columns, which the queries refer to by index.
    pub schema: Vec<Column>,
    /// The queries that the training and measured ones are drawn from.
    pub workload: Vec<Query>,
    pub engine: Engine,
    /// The interpreter for engines that are driven from Python.
    pub python: PathBuf,
    /// The variants to compare. The raw filesystem is always measured too.
    pub variants: Vec<Variant>,
    /// The most queries to train on.
    pub train: usize,
    /// How many queries to hold back from training and measure.
    pub queries: usize,
    /// Queries to measure in place of those held back from the workload.
    pub measured: Option<Vec<Query>>,
    /// How many measured queries run at the same time.
    pub concurrency: usize,
    /// How many samples of the workload are drawn. Each is trained on and measured anew.
    pub runs: usize,
    /// Whether to measure with warm caches instead of emptying them before each query.
    pub warm: bool,
    /// Seeds the first sample.
    pub seed: u64,
}
