//! `colfs plan`: runs the column-order planner on a schema file and a workload file.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use colfs_maintenance::{Dialect, load_statements};
use colfs_plan::{
    Algorithm, Budget, Effort, Options, Problem, SeekModel, recommend_row_group_bytes, solve,
};
use colfs_workload::rainbow::Column;
use serde::Serialize;

use super::output::{Output, bytes};
use super::{duration, positive, size};

/// Pattern lines show this many columns, and then a count.
const SHOWN_COLUMNS: usize = 4;

/// Order and duplicate the columns of a schema for a workload, with no mount
#[derive(clap::Args)]
pub(super) struct Args {
    /// Lines of name, type and mean chunk bytes
    #[arg(long, value_name = "FILE")]
    schema: PathBuf,
    /// Lines of id, weight and comma-separated columns
    #[arg(long, value_name = "FILE")]
    workload: PathBuf,
    /// power, linear, hdd, or a file from `probe --out`
    #[arg(long, default_value = "power", value_parser = super::input::seek_model, value_name = "MODEL")]
    seek_model: SeekModel,
    /// How to order
    #[arg(long, value_enum, default_value = "scoa", ignore_case = true)]
    algorithm: Algorithm,
    /// Anneal for at most this long
    #[arg(long, default_value = "10s", value_parser = duration)]
    time: Duration,
    /// Anneal for this many steps instead, which with --seed repeats exactly
    #[arg(long, conflicts_with = "time", value_name = "N")]
    iterations: Option<u64>,
    /// Seeds the search
    #[arg(long, default_value = "1", value_name = "N")]
    seed: u64,
    /// Extra space for duplicates: a share of a row group, or a size
    #[arg(long, default_value = "0", allow_hyphen_values = true)]
    budget: Budget,
    /// A worker's memory, to recommend a row-group size
    #[arg(long, value_parser = size, requires = "task_slots", value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// The tasks that a worker runs at once
    #[arg(long, value_parser = positive, requires = "memory", value_name = "N")]
    task_slots: Option<usize>,
    /// Print Hive and Spark statements that load a table in the planned order
    #[arg(long, value_parser = ["sql"], conflicts_with = "json", value_name = "sql")]
    emit: Option<String>,
    /// Whose SQL they are in
    #[arg(long, value_enum, default_value = "spark", requires = "emit")]
    dialect: Dialect,
    /// The table that the statements read, as NAME or DATABASE.NAME
    #[arg(long, default_value = "source_table", requires = "emit", value_name = "NAME")]
    table: String,
    /// The table that they create [default: --table with _ordered added]
    #[arg(long, requires = "emit", value_name = "NAME")]
    into: Option<String>,
    #[command(flatten)]
    output: Output,
}

/// The planned column order, and the workload's modelled seek cost before and after.
#[derive(Serialize)]
struct Report<'a> {
    algorithm: Algorithm,
    initial_cost: f64,
    cost: f64,
    /// The bytes of replicas, as a share of a row group's.
    extra_space: f64,
    recommended_row_group_bytes: Option<u64>,
    order: Vec<&'a str>,
    patterns: Vec<PatternReport<'a>>,
}

/// One pattern's part of the report. Its costs include its weight, so they add up to the totals.
#[derive(Serialize)]
struct PatternReport<'a> {
    columns: Vec<&'a str>,
    /// For each of `columns`, its index in `order`.
    positions: Vec<u32>,
    weight: f64,
    initial_cost: f64,
    cost: f64,
}

impl Args {
    /// Plans, and prints the report or the SQL statements.
    pub(super) fn run(self) -> Result<()> {
        let schema = super::input::read_schema(&self.schema)?;
        let queries = super::input::read_workload(&self.workload, &schema)?;
        let sizes: Vec<f64> = schema.iter().map(|column| column.bytes).collect();
        let total: f64 = sizes.iter().sum();
        let budget = self.budget.share_of(total) * total;
        ensure!(
            self.emit.is_none() || budget == 0.0,
            "SQL readers cannot choose among duplicates; leave out --budget"
        );
        let row_group_bytes = self.row_group_bytes()?;

        let problem =
            Problem::new(sizes, queries.iter().map(|query| (query.columns.to_vec(), query.weight)));
        let effort = self.iterations.map_or(Effort::Time(self.time), Effort::Iterations);
        let options = Options {
            algorithm: self.algorithm,
            effort,
            seed: self.seed,
            budget,
            start: Vec::new(),
        };
        let solution = solve(&problem, &self.seek_model, &options);
        let initial =
            solve(&problem, &self.seek_model, &Options { algorithm: Algorithm::Schema, ..options });

        let column = |position: u32| &schema[solution.order[position as usize] as usize];
        let costs = problem
            .costs(&initial, &self.seek_model)
            .into_iter()
            .zip(problem.costs(&solution, &self.seek_model));
        let patterns = problem.patterns.iter().zip(&solution.routes).zip(costs);
        let patterns = patterns.map(|((pattern, route), (before, after))| PatternReport {
            columns: route.iter().map(|&position| &*column(position).name).collect(),
            positions: route.clone(),
            weight: pattern.weight,
            initial_cost: pattern.weight * before,
            cost: pattern.weight * after,
        });
        let ordered: Vec<&Column> = (0..solution.order.len() as u32).map(column).collect();
        let mut report = Report {
            algorithm: self.algorithm,
            initial_cost: problem.cost(&initial, &self.seek_model),
            cost: problem.cost(&solution, &self.seek_model),
            extra_space: problem.extra_bytes(&solution.order) / total.max(1.0),
            recommended_row_group_bytes: row_group_bytes,
            order: ordered.iter().map(|column| &*column.name).collect(),
            patterns: patterns.collect(),
        };
        report.patterns.sort_by(|a, b| b.initial_cost.total_cmp(&a.initial_cost));

        if self.emit.is_none() {
            return self.output.print(&report, describe);
        }
        let into = self.into.clone().unwrap_or_else(|| format!("{}_ordered", self.table));
        let statements =
            load_statements(&ordered, &self.table, &into, row_group_bytes, self.dialect)?;
        self.output
            .print(&report, |report| [vec![format!("-- {}", summary(report))], statements].concat())
    }

    fn row_group_bytes(&self) -> Result<Option<u64>> {
        let recommend = |(memory, slots): (ByteSize, usize)| {
            recommend_row_group_bytes(memory.as_u64(), slots as u64)
                .context("each task needs 96 MiB for the smallest row group; raise --memory or lower --task-slots")
        };
        self.memory.zip(self.task_slots).map(recommend).transpose()
    }
}

fn summary(Report { initial_cost, cost, extra_space, .. }: &Report) -> String {
    format!(
        "Modelled seek cost: {initial_cost:.2} ms before, {cost:.2} ms after, in {:.2}% extra space",
        extra_space * 100.0
    )
}

fn describe(report: &Report) -> Vec<String> {
    let line = |pattern: &PatternReport| {
        let shown = pattern.columns[..pattern.columns.len().min(SHOWN_COLUMNS)].join(", ");
        let more = pattern.columns.len().saturating_sub(SHOWN_COLUMNS);
        let more = if more > 0 { format!(" and {more} more") } else { String::new() };
        format!(
            "{:>10} {:>12.2} {:>12.2}  {shown}{more}",
            pattern.weight, pattern.initial_cost, pattern.cost
        )
    };
    let mut lines = vec![format!("{:>10} {:>12} {:>12}  pattern", "weight", "before", "after")];
    lines.extend(report.patterns.iter().map(line));
    lines.extend([
        String::new(),
        format!("Order: {}", report.order.join(", ")),
        String::new(),
        summary(report),
    ]);
    lines.extend(
        report
            .recommended_row_group_bytes
            .map(|size| format!("Write row groups of {}", bytes(size))),
    );
    lines
}
