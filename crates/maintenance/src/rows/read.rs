//! Reads files in order, with the columns of each shared out among the cores.

use std::fs::File;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use arrow_array::{ArrayRef, RecordBatch, new_null_array};
use arrow_schema::{Field, Schema, SchemaRef};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader,
    ParquetRecordBatchReaderBuilder,
};
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader, ParquetStatisticsPolicy};
use parquet::schema::types::SchemaDescriptor;
use rayon::prelude::*;

use super::TableSchema;
use super::types::bare;
use crate::DataFile;

/// The most rows in a batch, however narrow they are.
const MAX_BATCH_ROWS: usize = 65_536;
/// The rows that are decoded to measure a row's size, since encoded sizes say little about it.
const PROBE_ROWS: usize = 64;
/// Only files with more rows than this have their row size measured by decoding.
const PROBED_FROM_ROWS: usize = 1024;

/// Reads `files` in order, as batches of about `batch_bytes`, with only the given `columns` or else
/// all.
pub(crate) fn read<'a>(
    schema: &'a TableSchema,
    files: &'a [&'a DataFile],
    columns: Option<&[usize]>,
    batch_bytes: usize,
) -> impl Iterator<Item = Result<RecordBatch>> + Send + 'a {
    let wanted =
        columns.map_or(Ok(schema.arrow.clone()), |c| schema.arrow.project(c).map(Arc::new));
    let wanted = wanted.expect("the columns are the schema's");
    files.iter().flat_map(move |file| {
        let mut reader = Some(FileReader::open(file, &schema.arrow, wanted.clone(), batch_bytes));
        let batches = std::iter::from_fn(move || match reader.as_mut()? {
            Ok(reader) => reader.next().transpose(),
            Err(_) => reader.take()?.err().map(Err),
        });
        batches.map(|batch| batch.with_context(|| format!("cannot read {}", file.path.display())))
    })
}

/// Reads one file as batches in the table's schema. Columns that the file lacks are null.
struct FileReader {
    wanted: SchemaRef,
    /// Readers that run in parallel, each on its own share of the columns.
    readers: Vec<ParquetRecordBatchReader>,
    batch_rows: usize,
    rows_left: usize,
}

impl FileReader {
    fn open(
        data: &DataFile,
        table: &Schema,
        wanted: SchemaRef,
        batch_bytes: usize,
    ) -> Result<Self> {
        let metadata = load(&File::open(&data.path)?, table)?;
        let (footer, fields) = (metadata.metadata(), metadata.schema().fields());
        let rows = footer.row_groups().iter().map(|group| group.num_rows() as usize).sum::<usize>();
        // Each reader opens the file anew, since the `parquet` crate seeks on its descriptor.
        let reader = |roots: &[usize], batch_rows| {
            let mask = ProjectionMask::roots(metadata.parquet_schema(), roots.iter().copied());
            let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(
                File::open(&data.path)?,
                metadata.clone(),
            );
            anyhow::Ok(builder.with_projection(mask).with_batch_size(batch_rows).build()?)
        };
        let sizes = root_sizes(footer);
        let names: std::collections::HashSet<_> =
            wanted.fields().iter().map(|field| field.name()).collect();
        let mut roots: Vec<usize> =
            (0..fields.len()).filter(|&root| names.contains(fields[root].name())).collect();

        let mut row_bytes =
            roots.iter().map(|&root| sizes[root] / rows.max(1) + 8).sum::<usize>().max(8);
        if rows > PROBED_FROM_ROWS && !roots.is_empty() {
            let probe = reader(&roots, PROBE_ROWS)?.next().transpose()?;
            let columns = probe.iter().flat_map(RecordBatch::columns);
            let bytes =
                columns.map(|c| c.to_data().get_slice_memory_size()).sum::<Result<usize, _>>()?;
            row_bytes = row_bytes.max(bytes / PROBE_ROWS);
        }
        let batch_rows = (batch_bytes / row_bytes).clamp(1, MAX_BATCH_ROWS);

        let mut shares = vec![(0, Vec::new()); roots.len().min(rayon::current_num_threads())];
        roots.sort_by_key(|&root| std::cmp::Reverse(sizes[root]));
        for root in roots {
            let (bytes, share) = shares.iter_mut().min().expect("there is a share for a column");
            *bytes += sizes[root] + rows + 1;
            share.push(root);
        }
        let readers =
            shares.iter().map(|(_, share)| reader(share, batch_rows)).collect::<Result<_>>()?;
        Ok(Self { wanted, readers, batch_rows, rows_left: rows })
    }

    fn next(&mut self) -> Result<Option<RecordBatch>> {
        let rows = self.batch_rows.min(self.rows_left);
        if rows == 0 {
            return Ok(None);
        }
        self.rows_left -= rows;
        let parts = self.readers.par_iter_mut().map(|reader| reader.next().transpose());
        let parts = parts.collect::<Result<Vec<_>, _>>()?;
        let mut found = std::collections::HashMap::<&str, &ArrayRef>::new();
        for part in &parts {
            let part = part.as_ref().filter(|part| part.num_rows() == rows);
            let part = part.context("its pages do not hold the rows that its footer gives")?;
            found
                .extend(part.schema_ref().fields().iter().map(|f| &**f.name()).zip(part.columns()));
        }
        let column = |field: &Arc<Field>| match found.get(&**field.name()) {
            Some(&array) => array.clone(),
            None => new_null_array(field.data_type(), rows),
        };
        Ok(Some(RecordBatch::try_new(
            self.wanted.clone(),
            self.wanted.fields().iter().map(column).collect(),
        )?))
    }
}

/// A file's footer, set up to give each column the type that it has in the `table`.
fn load(file: &File, table: &Schema) -> Result<ArrowReaderMetadata> {
    let real = ParquetMetaDataReader::new().parse_and_finish(file)?;
    let options = ArrowReaderOptions::new()
        .with_skip_arrow_metadata(true)
        .with_column_stats_policy(ParquetStatisticsPolicy::SkipAll)
        .with_parquet_schema(SchemaDescriptor::new(bare(real.file_metadata().schema())?).into());
    let loaded = ArrowReaderMetadata::load(file, options)?;
    let types: std::collections::HashMap<_, _> =
        table.fields().iter().map(|f| (f.name(), f.data_type())).collect();
    let fields = loaded.schema().fields();
    ensure!(fields.iter().all(|field| types.contains_key(field.name())), "it has changed");
    let fields =
        fields.iter().map(|field| Field::clone(field).with_data_type(types[field.name()].clone()));
    let options =
        ArrowReaderOptions::new().with_schema(Schema::new(fields.collect::<Vec<_>>()).into());
    Ok(ArrowReaderMetadata::try_new(loaded.metadata().clone(), options)?)
}

/// The uncompressed bytes of each top-level column.
fn root_sizes(footer: &ParquetMetaData) -> Vec<usize> {
    let schema = footer.file_metadata().schema_descr();
    let mut sizes = vec![0usize; schema.root_schema().get_fields().len()];
    for (leaf, chunk) in
        footer.row_groups().iter().flat_map(|group| group.columns().iter().enumerate())
    {
        let bytes =
            chunk.uncompressed_size().max(chunk.unencoded_byte_array_data_bytes().unwrap_or(0));
        sizes[schema.get_column_root_idx(leaf)] += bytes.clamp(0, 1 << 40) as usize;
    }
    sizes
}

/// Passes every batch to `each`, producing the next batch in parallel.
pub(crate) fn pipe(
    mut batches: impl Iterator<Item = Result<RecordBatch>> + Send,
    mut each: impl FnMut(RecordBatch) -> Result<()> + Send,
) -> Result<()> {
    let mut next = batches.next();
    while let Some(batch) = next.transpose()? {
        let used;
        (next, used) = rayon::join(|| batches.next(), || each(batch));
        used?;
    }
    Ok(())
}
