//! Runs queries with a real reader: the `parquet` crate, or an engine driven from Python.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{ChildStdin, ChildStdout, Command, Stdio};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use bytes::{Buf, Bytes};
use colfs_system::{cause, read_range};
use parking_lot::Mutex;
use parquet::column::reader::{ColumnReader, ColumnReaderImpl, get_column_reader};
use parquet::data_type::{AsBytes, DataType};
use parquet::errors::ParquetError;
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaDataReader};
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::serialized_reader::SerializedPageReader;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use super::child::ChildGuard;

/// The Python script that drives the engines. It takes and answers requests as lines of JSON.
const ENGINES: &str = include_str!("../../../scripts/engines.py");
const BATCH_ROWS: usize = 8192;

/// The program that reads the table in a benchmark.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Engine {
    /// The Rust `parquet` crate, one chunk at a time
    Builtin,
    Duckdb,
    Pyarrow,
    Polars,
    Datafusion,
    Spark,
    /// Spark with vectored I/O off
    SparkSerial,
    /// Spark on ORC files
    SparkOrc,
    /// pyarrow on ORC files
    PyarrowOrc,
}

impl Engine {
    /// Whether the engine is run on ORC files rather than Parquet.
    pub(crate) fn reads_orc(self) -> bool {
        matches!(self, Self::SparkOrc | Self::PyarrowOrc)
    }

    /// The engine's name on the command line.
    pub fn name(self) -> String {
        clap::ValueEnum::to_possible_value(&self)
            .map(|value| value.get_name().into())
            .unwrap_or_default()
    }
}

/// Queries that run at the same time, each a list of columns.
#[derive(Serialize)]
pub(crate) struct Batch<'a> {
    /// The files that every query scans.
    pub files: &'a [PathBuf],
    pub queries: &'a [Vec<String>],
}

/// The result of running a `Batch`.
#[derive(Debug, Deserialize)]
pub(crate) struct BatchResult {
    /// For each query, a digest of every value that it read.
    pub digests: Vec<String>,
    /// The wall time of the whole batch.
    pub seconds: f64,
}

/// Runs queries with one engine. It holds the Python child and its pipes, or `None` for the
/// built-in reader.
pub(crate) struct Reader(Option<Mutex<(ChildStdin, BufReader<ChildStdout>, ChildGuard)>>);

impl Reader {
    /// Starts `engine` under the interpreter `python`, which the built-in reader does not need.
    pub(crate) fn start(engine: Engine, python: &Path) -> Result<Self> {
        if engine == Engine::Builtin {
            return Ok(Self(None));
        }
        let mut command = Command::new(python);
        command
            .args(["-c", ENGINES])
            .arg(engine.name())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = ChildGuard::spawn(&mut command).map_err(|error| {
            anyhow!("cannot run {}: {}; give --python", python.display(), cause(error))
        })?;
        let (input, output) =
            child.0.stdin.take().zip(child.0.stdout.take()).context("no pipes")?;
        Ok(Self(Some(Mutex::new((input, BufReader::new(output), child)))))
    }

    /// Runs the batch's queries at the same time, and waits for all of them.
    pub(crate) fn run(&self, batch: &Batch) -> Result<BatchResult> {
        if self.0.is_some() { self.ask(batch) } else { run_builtin(batch) }
    }

    /// Replaces Parquet files with ORC files of the same rows, and returns their paths.
    pub(crate) fn convert_to_orc(&self, files: &[PathBuf]) -> Result<Vec<PathBuf>> {
        self.ask(&serde_json::json!({ "to_orc": files }))
    }

    fn ask<T: DeserializeOwned>(&self, request: &impl Serialize) -> Result<T> {
        let (input, output, _) = &mut *self.0.as_ref().context("this needs Python")?.lock();
        let mut line = String::new();
        let _ = writeln!(input, "{}", serde_json::to_string(request)?)
            .and_then(|()| output.read_line(&mut line));
        serde_json::from_str(&line)
            .map_err(|_| anyhow!("the reader failed; check that --python has it installed"))
    }
}

fn run_builtin(batch: &Batch) -> Result<BatchResult> {
    let started = Instant::now();
    let digests = std::thread::scope(|scope| {
        let scan = |columns| scope.spawn(move || scan(batch.files, columns));
        let threads: Vec<_> = batch.queries.iter().map(Vec::as_slice).map(scan).collect();
        threads
            .into_iter()
            .map(|t| t.join().map_err(|_| anyhow!("the reader panicked"))?)
            .collect::<Result<_>>()
    })?;
    Ok(BatchResult { digests, seconds: started.elapsed().as_secs_f64() })
}

fn scan(files: &[PathBuf], columns: &[String]) -> Result<String> {
    let wanted: std::collections::HashSet<&str> = columns.iter().map(String::as_str).collect();
    let mut digest = 0u64;
    for path in files {
        let file = File::open(path)?;
        let metadata = ParquetMetaDataReader::new().parse_and_finish(&file)?;
        for group in metadata.row_groups() {
            for chunk in
                group.columns().iter().filter(|c| wanted.contains(&*c.column_path().parts()[0]))
            {
                digest = digest.wrapping_add(read_chunk(&file, chunk, group.num_rows() as usize)?);
            }
        }
    }
    Ok(format!("{digest:016x}"))
}

fn read_chunk(file: &File, chunk: &ColumnChunkMetaData, rows: usize) -> Result<u64> {
    let (start, length) = chunk.byte_range();
    let fetched = Fetched { start, bytes: read_range(file, start..start + length)?.into() };
    let pages = SerializedPageReader::new(Arc::new(fetched), chunk, rows, None)?;
    Ok(match get_column_reader(chunk.column_descr_ptr(), Box::new(pages)) {
        ColumnReader::BoolColumnReader(reader) => digest(reader),
        ColumnReader::Int32ColumnReader(reader) => digest(reader),
        ColumnReader::Int64ColumnReader(reader) => digest(reader),
        ColumnReader::Int96ColumnReader(reader) => digest(reader),
        ColumnReader::FloatColumnReader(reader) => digest(reader),
        ColumnReader::DoubleColumnReader(reader) => digest(reader),
        ColumnReader::ByteArrayColumnReader(reader) => digest(reader),
        ColumnReader::FixedLenByteArrayColumnReader(reader) => digest(reader),
    }?)
}

fn digest<T: DataType>(mut reader: ColumnReaderImpl<T>) -> Result<u64, ParquetError> {
    let mut digest = 0;
    loop {
        let (mut definitions, mut repetitions, mut values) = Default::default();
        let levels = (Some(&mut definitions), Some(&mut repetitions));
        if reader.read_records(BATCH_ROWS, levels.0, levels.1, &mut values)?.0 == 0 {
            return Ok(digest);
        }
        digest = values
            .iter()
            .fold(digest, |seed, value| XxHash3_64::oneshot_with_seed(seed, value.as_bytes()));
    }
}

/// One chunk in memory, addressed by its offsets in the file.
struct Fetched {
    start: u64,
    bytes: Bytes,
}

impl Length for Fetched {
    fn len(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }
}

impl ChunkReader for Fetched {
    type T = bytes::buf::Reader<Bytes>;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        self.get_bytes(start, self.len().saturating_sub(start) as usize).map(Buf::reader)
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        self.bytes.get_bytes(start.wrapping_sub(self.start), length)
    }
}
