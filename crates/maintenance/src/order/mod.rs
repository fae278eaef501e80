//! Puts rows in order. Every order is expressed as a byte key for each row, so one sorter serves
//! them all.

mod curve;
mod levels;
mod nested;
mod sort;
mod values;

use std::sync::Arc;

use anyhow::Result;
use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::SortOptions;
pub(crate) use levels::Runs;
pub use nested::NestedOrder;
use parquet::file::metadata::SortingColumn;
use parquet::schema::types::TypePtr;
pub(crate) use sort::Sorter;

use self::curve::Curve;
use self::nested::Nested;
use self::values::{comparable, encode};
use super::partition::as_partitioned;
use super::rows::TableSchema;

/// The order in which a rewrite writes rows.
#[derive(Clone, Debug)]
pub enum RowOrder {
    /// A sort by these columns, each with whether it is descending.
    Sort(Vec<(String, bool)>),
    /// Z-order over these columns.
    Z(Vec<String>),
    /// Z-order over these columns, with a new row group for each quad-tree tile.
    Quadtree(Vec<String>),
    /// An order by which optional fields are present, which lengthens runs of definition levels.
    Nested(NestedOrder),
}

/// Makes an extra pass over the input, for orders that must see the data first. It passes each
/// batch to a callback, with only the given columns or else all.
pub(crate) type InputScan<'a> =
    &'a dyn Fn(Option<&[usize]>, &mut (dyn FnMut(RecordBatch) -> Result<()> + Send)) -> Result<()>;

/// Computes each row's sort key: its partition values, then its position in the `RowOrder`.
pub(crate) struct Keys {
    fields: Vec<TypePtr>,
    /// The partition columns, followed by the sort columns.
    columns: Vec<(usize, SortOptions)>,
    partitions: usize,
    curve: Option<Curve>,
    nested: Option<Nested>,
}

impl Keys {
    /// Prepares the keys, which may take a pass over the input. `None` if no sort is needed.
    pub(crate) fn new(
        schema: &TableSchema,
        partition_by: &[usize],
        order: Option<&RowOrder>,
        tile_bytes: u64,
        survey: InputScan,
    ) -> Result<Option<Self>> {
        let options = |descending| SortOptions { descending, nulls_first: false };
        let columns = partition_by.iter().map(|&column| (column, options(false))).collect();
        let mut keys = Self {
            fields: schema.fields().into(),
            columns,
            partitions: partition_by.len(),
            curve: None,
            nested: None,
        };
        match order {
            None if partition_by.is_empty() => return Ok(None),
            None => {}
            Some(RowOrder::Sort(by)) => {
                let found = schema.find_all(by.iter().map(|(name, _)| name.as_str()))?;
                keys.columns.extend(found.into_iter().zip(by.iter().map(|by| options(by.1))));
            }
            Some(RowOrder::Z(names) | RowOrder::Quadtree(names)) => {
                let columns = schema.find_all(names.iter().map(String::as_str))?;
                let tile_bytes = matches!(order, Some(RowOrder::Quadtree(_))).then_some(tile_bytes);
                keys.curve = Some(Curve::new(schema, columns, tile_bytes, survey)?);
            }
            Some(RowOrder::Nested(order)) => {
                keys.nested = Some(Nested::new(&schema.parquet, *order, survey)?)
            }
        }
        Ok(Some(keys))
    }

    /// Appends columns to the batch: each row's tile if there are tiles, then its sort key.
    pub(crate) fn attach(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let by_value = |&(column, options): &(usize, _)| {
            Ok((comparable(batch.column(column), &self.fields[column])?, options))
        };
        let mut parts: Vec<_> = self.columns.iter().map(by_value).collect::<Result<_>>()?;
        parts[..self.partitions].iter_mut().for_each(|(array, _)| *array = as_partitioned(array));
        let mut columns = batch.columns().to_vec();
        if let Some(curve) = &self.curve {
            let places = curve.places(batch, &self.fields)?;
            columns.extend(curve.tiles(&places));
            parts.push((Arc::new(places), SortOptions::default()));
        }
        parts.extend(
            self.nested.as_ref().map(|nested| (nested.keys(batch), SortOptions::default())),
        );
        columns.push(Arc::new(encode(&parts)?));
        // Every batch of a run must have the same schema, whether or not it has nulls.
        let named = columns
            .into_iter()
            .enumerate()
            .map(|(index, column)| (index.to_string(), column, true));
        Ok(RecordBatch::try_from_iter_with_nullable(named)?)
    }

    /// The column of tile numbers that `attach` added to a batch, if it added one.
    pub(crate) fn tiles(&self, batch: &RecordBatch) -> Option<ArrayRef> {
        (batch.num_columns() == self.fields.len() + 2)
            .then(|| batch.column(self.fields.len()).clone())
    }

    /// The sort order to record in the footers of files with the schema `written`, if any.
    pub(crate) fn sorting_columns(
        &self,
        schema: &TableSchema,
        written: &TableSchema,
    ) -> Option<Vec<SortingColumn>> {
        let describe = |&(column, SortOptions { descending, nulls_first }): &(usize, _)| {
            let is_it = |leaf: &parquet::schema::types::ColumnDescPtr| {
                leaf.path().parts() == [schema.fields()[column].name()]
            };
            let column_idx = written.parquet.columns().iter().position(is_it)? as i32;
            Some(SortingColumn { column_idx, descending, nulls_first })
        };
        Some(self.columns[self.partitions..].iter().filter_map(describe).collect::<Vec<_>>())
            .filter(|c| !c.is_empty())
    }
}
