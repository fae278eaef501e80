//! Cuts a stream of rows into row groups and files, and encodes its columns on every core.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use arrow_array::cast::AsArray;
use arrow_array::types::{Float32Type, Float64Type};
use arrow_array::{Array, RecordBatch};
use arrow_schema::DataType;
use parquet::arrow::arrow_writer::{ArrowColumnWriter, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::column::writer::ColumnCloseResult;
use parquet::file::metadata::SortingColumn;
use parquet::file::properties::WriterPropertiesPtr;
use parquet::file::writer::SerializedFileWriter;
use rayon::prelude::*;

use super::{Codec, TableSchema, tune};
use crate::{DataFile, Totals};

/// The memory limit and the output options of a rewrite or compaction.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The bytes of memory that all jobs together may use.
    pub memory: u64,
    /// The target size of an output file.
    pub file_bytes: u64,
    /// The target size of a row group, after compression.
    pub row_group_bytes: u64,
    pub codec: Codec,
}

/// Writes one job's rows as Parquet files, with row groups and files of the target sizes.
pub(crate) struct Output<'a> {
    schema: &'a TableSchema,
    settings: &'a Settings,
    sorting: Option<Vec<SortingColumn>>,
    permissions: Permissions,
    /// Chosen when the first rows come.
    properties: Option<WriterPropertiesPtr>,
    file: Option<OpenFile>,
    /// The last row group's real size divided by its estimate, which cannot foresee compression.
    shrinkage: f64,
    short_of_memory: bool,
    totals: Totals,
}

/// The output file being written, and its unfinished row group.
struct OpenFile {
    dir: PathBuf,
    writer: SerializedFileWriter<BufWriter<File>>,
    /// A writer for each leaf column of the unfinished row group.
    columns: Vec<ArrowColumnWriter>,
    /// Whether each of `columns` has been given a NaN.
    has_nan: Vec<bool>,
    rows: usize,
    tile: u32,
}

impl OpenFile {
    fn estimate(&self) -> f64 {
        self.columns.iter().map(ArrowColumnWriter::get_estimated_total_bytes).sum::<usize>() as f64
    }
}

impl<'a> Output<'a> {
    /// A writer whose files get the permissions of the file `like`, and record `sorting` as their
    /// order.
    pub(crate) fn new(
        schema: &'a TableSchema,
        settings: &'a Settings,
        sorting: Option<Vec<SortingColumn>>,
        like: &DataFile,
    ) -> Result<Self> {
        let permissions =
            Permissions::from_mode(fs::metadata(&like.path)?.permissions().mode() & 0o666);
        let (properties, file, totals) = Default::default();
        Ok(Self {
            schema,
            settings,
            sorting,
            permissions,
            properties,
            file,
            shrinkage: 1.0,
            short_of_memory: false,
            totals,
        })
    }

    /// Appends rows to a file in `dir`. A change of `dir` starts a new file, and a change of `tile`
    /// a new row group.
    pub(crate) fn write(&mut self, dir: &Path, tile: u32, batch: &RecordBatch) -> Result<()> {
        match &self.file {
            Some(file) if file.dir != dir => self.end_file()?,
            Some(file) if file.tile != tile => self.end_row_group()?,
            _ => {}
        }
        let plain = batch
            .columns()
            .iter()
            .map(|c| c.to_data().get_slice_memory_size())
            .sum::<Result<usize, _>>()?;
        let mut done = 0;
        while done < batch.num_rows() {
            let mut file = self.file.take().map_or_else(|| self.start_file(dir, batch), Ok)?;
            let target = self.settings.row_group_bytes as f64 / self.shrinkage;
            let row_bytes = match file.rows {
                0 => plain as f64 / batch.num_rows() as f64,
                rows => file.estimate() / rows as f64,
            };
            let room = ((target - file.estimate()) / row_bytes.max(0.01)).ceil() as usize;
            let rows = room.clamp(1, batch.num_rows() - done);
            self.encode(&mut file, &batch.slice(done, rows))?;
            (file.tile, done) = (tile, done + rows);

            let held = file.columns.iter().map(ArrowColumnWriter::memory_size).sum::<usize>();
            let (is_full, is_heavy) =
                (file.estimate() >= 0.98 * target, held as u64 > self.settings.memory / 4);
            self.short_of_memory |= is_heavy && !is_full;
            self.file = Some(file);
            if is_full || is_heavy {
                self.end_row_group()?;
            }
        }
        Ok(())
    }

    fn start_file(&mut self, dir: &Path, sample: &RecordBatch) -> Result<OpenFile> {
        if self.properties.is_none() {
            let Totals { rows, bytes, .. } = self.schema.totals;
            // Sorting may halve the bytes of a row.
            let rows = (2.0 * rows as f64 * self.settings.row_group_bytes as f64 / bytes as f64)
                .min(rows as f64);
            // Each bloom filter starts with up to 2.5 bytes for every row that it may get.
            let affordable =
                self.settings.memory / 25 / (self.schema.bloom_filters.len() as u64).max(1);
            let builder = tune::properties(
                self.schema,
                self.settings.codec,
                affordable.min(rows as u64),
                sample,
            )?;
            self.properties =
                Some(builder.set_sorting_columns(self.sorting.clone()).build().into());
        }
        fs::create_dir_all(dir)?;
        let mut created =
            (0..).map(|number| File::create_new(dir.join(format!("part-{number:05}.parquet"))));
        let file = created.find(
            |file| !matches!(file, Err(error) if error.kind() == io::ErrorKind::AlreadyExists),
        );
        let file = file.expect("the numbers do not end").context("cannot write to OUT")?;
        file.set_permissions(self.permissions.clone())?;
        let (root, properties) =
            (self.schema.parquet.root_schema_ptr(), self.properties.clone().unwrap_or_default());
        let writer =
            SerializedFileWriter::new(BufWriter::with_capacity(1 << 20, file), root, properties)?;
        Ok(OpenFile {
            dir: dir.into(),
            writer,
            columns: Vec::new(),
            has_nan: Vec::new(),
            rows: 0,
            tile: 0,
        })
    }

    fn encode(&self, file: &mut OpenFile, batch: &RecordBatch) -> Result<()> {
        if file.columns.is_empty() {
            let factory = ArrowRowGroupWriterFactory::new(&file.writer, self.schema.arrow.clone());
            file.columns = factory.create_column_writers(file.writer.flushed_row_groups().len())?;
            file.has_nan = vec![false; file.columns.len()];
        }
        let mut has_nan = file.has_nan.iter_mut();
        batch.columns().iter().for_each(|column| find_nan(column, &mut has_nan));
        let fields = self.schema.arrow.fields().par_iter().zip(batch.columns());
        let leaves = fields
            .map(|(field, array)| compute_leaves(field, array))
            .collect::<Result<Vec<_>, _>>()?;
        let leaves: Vec<_> = leaves.into_iter().flatten().collect();
        file.columns
            .par_iter_mut()
            .zip(leaves)
            .with_max_len(1)
            .try_for_each(|(column, leaf)| column.write(&leaf))?;
        file.rows += batch.num_rows();
        Ok(())
    }

    fn end_row_group(&mut self) -> Result<()> {
        let Some(file) = self.file.as_mut().filter(|file| file.rows > 0) else { return Ok(()) };
        let estimate = file.estimate();
        let chunks =
            std::mem::take(&mut file.columns).into_par_iter().map(ArrowColumnWriter::close);
        let mut chunks = chunks.collect::<Result<Vec<_>, _>>()?;
        for (chunk, &has_nan) in chunks.iter_mut().zip(&file.has_nan) {
            withhold_false_bounds(chunk.close_mut(), has_nan)?;
        }
        let mut group = file.writer.next_row_group()?;
        chunks
            .into_iter()
            .try_for_each(|chunk| chunk.append_to_row_group(&mut group))
            .context("cannot write to OUT")?;
        let bytes = group.close()?.compressed_size();
        start_writeback(file.writer.inner().get_ref());
        if estimate > self.settings.row_group_bytes as f64 / 2.0 {
            self.shrinkage = (bytes as f64 / estimate).clamp(0.05, 2.0);
        }
        self.totals.rows += std::mem::take(&mut file.rows) as u64;
        self.totals.row_groups += 1;
        if file.writer.bytes_written() as u64 + bytes as u64 / 2 >= self.settings.file_bytes {
            self.end_file()?;
        }
        Ok(())
    }

    fn end_file(&mut self) -> Result<()> {
        self.end_row_group()?;
        let Some(open) = self.file.take() else { return Ok(()) };
        let file = open.writer.into_inner()?.into_inner().map_err(io::IntoInnerError::into_error);
        let file =
            file.and_then(|file| file.sync_all().map(|()| file)).context("cannot write to OUT")?;
        self.totals.files += 1;
        self.totals.bytes += file.metadata()?.len();
        Ok(())
    }

    /// Closes the last file and returns the totals. If there were no rows, writes a file with only
    /// the schema to `dir_if_empty`.
    pub(crate) fn finish(
        mut self,
        dir_if_empty: Option<&PathBuf>,
        notices: &mut BTreeSet<String>,
    ) -> Result<Totals> {
        if let Some(dir) = dir_if_empty.filter(|_| self.properties.is_none()) {
            self.file =
                Some(self.start_file(dir, &RecordBatch::new_empty(self.schema.arrow.clone()))?);
        }
        self.end_file()?;
        if self.short_of_memory {
            notices.insert("row groups were cut short to fit a quarter of --memory".into());
        }
        Ok(self.totals)
    }
}

/// Sets the next flag for each leaf of `array` that holds a NaN, and passes over the others.
fn find_nan<'f>(array: &dyn Array, flags: &mut impl Iterator<Item = &'f mut bool>) {
    let found = match array.data_type() {
        DataType::Struct(_) => {
            return array.as_struct().columns().iter().for_each(|child| find_nan(child, flags));
        }
        DataType::List(_) => return find_nan(array.as_list::<i32>().values(), flags),
        DataType::Map(..) => return find_nan(array.as_map().entries(), flags),
        DataType::Float32 => array.as_primitive::<Float32Type>().iter().flatten().any(f32::is_nan),
        DataType::Float64 => array.as_primitive::<Float64Type>().iter().flatten().any(f64::is_nan),
        _ => false,
    };
    flags.next().into_iter().for_each(|flag| *flag |= found);
}

/// Removes statistics that would make a filter skip matching rows. The `parquet` crate's bounds
/// leave out NaN, which Spark and DuckDB rank above every number. It also marks a page of lists as
/// all null when it has as many nulls as rows.
fn withhold_false_bounds(chunk: &mut ColumnCloseResult, has_nan: bool) -> Result<()> {
    if has_nan {
        chunk.metadata = chunk.metadata.clone().into_builder().clear_statistics().build()?;
    }
    if has_nan || chunk.metadata.column_descr().max_rep_level() > 0 {
        chunk.column_index = None;
    }
    Ok(())
}

/// Starts writing dirty pages to disk, so that the file's final sync has little to wait for.
fn start_writeback(file: &File) {
    // SAFETY: the call takes only integers. The sync reports any error.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}
