//! `colfs gen`: writes a synthetic table and workload. `bench` shares its options.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use colfs_maintenance::{self as maintenance, GenerateOptions, Synthetic};
use colfs_workload::rainbow::{self, Column, Query};
use serde::Serialize;

use super::output::{Output, bytes, progress_bar};
use super::{non_negative, positive, size};
use crate::optimizer::Progress;

/// Write a synthetic wide table to DIR/table, with DIR/schema.txt and DIR/workload.txt
#[derive(clap::Args)]
pub(super) struct Args {
    dir: PathBuf,
    #[command(flatten)]
    shape: Shape,
    #[command(flatten)]
    output: Output,
}

/// What to generate.
#[derive(clap::Args)]
pub(super) struct Shape {
    /// Take column names and sizes from this file, in Rainbow's format
    #[arg(long, value_name = "FILE", conflicts_with_all = ["columns", "chunk_size", "spread"])]
    pub schema: Option<PathBuf>,
    /// Take the queries from this file, in Rainbow's format
    #[arg(long, value_name = "FILE", requires = "schema", conflicts_with = "patterns")]
    pub workload: Option<PathBuf>,
    /// Columns in the table
    #[arg(long, default_value = "1000", value_parser = positive)]
    columns: usize,
    /// The median size of a column chunk
    #[arg(long, default_value = "16KiB", value_parser = size, value_name = "SIZE")]
    chunk_size: ByteSize,
    /// The standard deviation of a chunk size's logarithm; 0 makes all equal
    #[arg(long, default_value = "1.2", value_parser = non_negative)]
    spread: f64,
    /// Distinct queries in the workload
    #[arg(long, default_value = "200", value_parser = positive)]
    patterns: usize,
    /// Files in the table
    #[arg(long, default_value = "6", value_parser = positive)]
    files: usize,
    /// Row groups in each file
    #[arg(long, default_value = "4", value_parser = positive)]
    row_groups: usize,
    /// Also write Hadoop's .crc files, as Spark does
    #[arg(long)]
    crc: bool,
    /// The same seed gives the same table and queries
    #[arg(long, default_value = "1")]
    pub seed: u64,
}

/// The largest chunk to generate. A chunk is made in memory, and a Parquet page cannot exceed 2
/// GiB.
const MAX_CHUNK_BYTES: f64 = 1e9;

impl Shape {
    /// The schema and the queries, each read from its file if one was given, and otherwise
    /// generated.
    pub(crate) fn load(&self) -> Result<(Vec<Column>, Vec<Query>)> {
        let given = self.schema.as_deref().map(super::input::read_schema).transpose()?;
        let synthetic = Synthetic {
            columns: given.as_ref().map_or(self.columns, Vec::len),
            chunk_bytes: self.chunk_size.as_u64() as f64,
            spread: self.spread,
            patterns: self.patterns,
            columns_per_pattern: 5..=25,
            queries: self.patterns.saturating_mul(20),
            seed: self.seed,
        };
        let limit = colfs_format::MAX_COLUMNS;
        ensure!(
            synthetic.columns.max(self.patterns) <= limit,
            "too many columns or patterns; give at most {limit}"
        );
        let schema = given.unwrap_or_else(|| maintenance::schema(&synthetic));
        ensure!(
            schema.iter().all(|c| c.bytes <= MAX_CHUNK_BYTES),
            "a chunk would be over 1 GB; give smaller sizes"
        );
        let workload = self
            .workload
            .as_deref()
            .map(|path| super::input::read_workload(path, &schema))
            .transpose()?;
        Ok((schema, workload.unwrap_or_else(|| maintenance::queries(&synthetic))))
    }

    /// The options for writing the table's files.
    pub(super) fn generated(&self) -> GenerateOptions {
        GenerateOptions {
            files: self.files,
            row_groups: self.row_groups,
            crc: self.crc,
            seed: self.seed,
        }
    }
}

/// What `gen` wrote, and where.
#[derive(Serialize)]
struct Report {
    table: PathBuf,
    schema: PathBuf,
    workload: PathBuf,
    files: usize,
    columns: usize,
    bytes: u64,
}

impl Args {
    /// Writes the table, its schema and its workload. It refuses to overwrite any of them.
    pub(super) fn run(self) -> Result<()> {
        let (columns, queries) = self.shape.load()?;
        let [table, schema, workload] =
            ["table", "schema.txt", "workload.txt"].map(|name| self.dir.join(name));
        for path in [&table, &schema, &workload] {
            ensure!(!path.exists(), "{} exists; remove it, or give another DIR", path.display());
        }
        let (generated, mut bar) = (self.shape.generated(), progress_bar());
        let step = move |done| {
            bar(Progress { task: "writing".into(), done, total: generated.files });
            Ok(())
        };
        let files =
            maintenance::write_table(&table, &columns, &generated, step).with_context(|| {
                format!("cannot write to {}; give a writable DIR with room", self.dir.display())
            })?;
        fs::write(&schema, rainbow::format_schema(&columns))?;
        fs::write(&workload, rainbow::format_workload(&queries, &columns))?;

        let size = files.iter().map(|path| Ok(fs::metadata(path)?.len())).sum::<Result<u64>>()?;
        let report = Report {
            table,
            schema,
            workload,
            files: files.len(),
            columns: columns.len(),
            bytes: size,
        };
        self.output.print(&report, |report| {
            vec![
                format!(
                    "{}: {} files of {} columns, {}",
                    report.table.display(),
                    report.files,
                    report.columns,
                    bytes(size)
                ),
                format!("{}: {} queries", report.workload.display(), queries.len()),
            ]
        })
    }
}
