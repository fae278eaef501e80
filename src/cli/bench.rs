//! `colfs bench`: compares queries through a mount with queries on the raw filesystem.

use std::path::PathBuf;

use anyhow::{Context, Result};
use colfs_bench::{self as bench, Benchmark, Data, Device, Engine, Variant};

use super::generate::Shape;
use super::output::{Output, progress_bar};
use super::positive;
use crate::optimizer::Progress;

/// Measure queries through colfs against the raw filesystem, on the device under DIR
///
/// It trains on some queries and measures others. As root it empties the machine's caches before
/// each query.
#[derive(clap::Args)]
pub(super) struct Args {
    /// Where to work. It is left as it was
    #[arg(default_value = "/var/tmp")]
    dir: PathBuf,
    /// Set up an emulated device in DIR, and measure that. All but `remote` need root
    #[arg(long, value_enum, value_name = "DEVICE", conflicts_with_all = ["table", "counters"])]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "disk")]
    emulate: Option<Device>,
    /// The stats file of an emulated disk that DIR is already on
    #[arg(long, value_name = "FILE")]
    counters: Option<PathBuf>,
    /// Read this directory of Parquet or ORC files rather than generating a table
    #[arg(long, value_name = "DIR", requires = "workload")]
    table: Option<PathBuf>,
    /// What runs the queries
    #[arg(long, value_enum, default_value = "builtin")]
    reader: Engine,
    /// A Python that has the reader and Polars installed
    #[arg(long, default_value = "python3")]
    python: PathBuf,
    /// What to show beside raw: prefetch, order, span, colfs, schema, frequency, in-place,
    /// passthrough, rebuilding, rewrite, compact. Add a budget as in colfs@5%
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "prefetch,order,span,colfs,colfs@5%,colfs@100%,rewrite",
        default_value_if("emulate", "remote", "prefetch,colfs,colfs@5%")
    )]
    variants: Vec<Variant>,
    /// Queries to train on
    #[arg(long, default_value = "600", value_parser = positive, value_name = "N")]
    train: usize,
    /// Other queries to measure. A workload of up to twice as many is repeated, and measured whole
    #[arg(long, default_value = "20", value_parser = positive, value_name = "N")]
    queries: usize,
    /// Measure the queries in this workload file instead
    #[arg(long, value_name = "FILE", conflicts_with = "queries")]
    measure: Option<PathBuf>,
    /// Queries to run at once, in one process
    #[arg(long, default_value = "1", value_parser = positive, value_name = "N")]
    concurrency: usize,
    /// Samples of the workload to train on and measure
    #[arg(long, default_value = "5", value_parser = positive, value_name = "N")]
    runs: usize,
    /// Measure with everything cached
    #[arg(long)]
    warm: bool,
    /// Draw the result in this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
    #[command(flatten, next_help_heading = "The table and its workload")]
    shape: Shape,
}

impl Args {
    /// Runs the benchmark, prints its report and writes any plot.
    pub(super) fn run(self) -> Result<()> {
        let (schema, workload) = self.shape.load()?;
        let benchmark = Benchmark {
            dir: self.dir,
            emulate: self.emulate,
            counters: self.counters,
            data: self.table.map_or(Data::Generate(self.shape.generated()), Data::Existing),
            measured: self
                .measure
                .map(|path| super::input::read_workload(&path, &schema))
                .transpose()?,
            schema,
            workload,
            engine: self.reader,
            python: self.python,
            variants: self.variants,
            train: self.train,
            queries: self.queries,
            concurrency: self.concurrency,
            runs: self.runs,
            warm: self.warm,
            seed: self.shape.seed,
        };
        let mut bar = progress_bar();
        let mut progress =
            move |task: &str, done, total| bar(Progress { task: task.into(), done, total });
        let report = bench::run(&benchmark, &mut progress)?;
        drop(progress);
        self.output
            .print(&report, |report| report.to_string().lines().map(Into::into).collect())?;
        let draw = |path: PathBuf| {
            std::fs::write(path, bench::plot(&report)).context("cannot write the --plot")
        };
        self.plot.map_or(Ok(()), draw)
    }
}
