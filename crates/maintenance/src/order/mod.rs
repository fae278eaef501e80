//! Puts rows in order. Every order comes down to a key of bytes for each row, and one sorter.

mod curve;
mod levels;
mod nested;
mod sort;
mod values;

use std::sync::Arc;

use anyhow::Result;
use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::SortOptions;
pub use levels::Runs;
pub use nested::NestedOrder;
use parquet::file::metadata::SortingColumn;
use parquet::schema::types::TypePtr;
pub use sort::Sorter;

use self::curve::Curve;
use self::nested::Nested;
use self::values::{comparable, encode};
use super::partition::as_partitioned;
use super::rows::TableSchema;

#[derive(Clone, Debug)]
pub enum RowOrder {
    /// Each column, and whether it descends.
    Sort(Vec<(String, bool)>),
    Z(Vec<String>),
    Quadtree(Vec<String>),
    Nested(NestedOrder),
}

/// Passes every batch of the input, with these columns or else all, to a function.
pub type Survey<'a> =
    &'a dyn Fn(Option<&[usize]>, &mut (dyn FnMut(RecordBatch) -> Result<()> + Send)) -> Result<()>;

pub struct Keys {
    fields: Vec<TypePtr>,
    /// Those that partition, and then those that sort.
    columns: Vec<(usize, SortOptions)>,
    partitions: usize,
    curve: Option<Curve>,
    nested: Option<Nested>,
}

impl Keys {
    /// `None` if the rows stay in their order.
    pub fn new(
        schema: &TableSchema,
        partition_by: &[usize],
        order: Option<&RowOrder>,
        tile_bytes: u64,
        survey: Survey,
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

    /// The batch with more columns: each row's tile if there are tiles, and last, its key.
    pub fn attach(&self, batch: &RecordBatch) -> Result<RecordBatch> {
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

    /// Those that [`Self::attach`] added to a batch.
    pub fn tiles(&self, batch: &RecordBatch) -> Option<ArrayRef> {
        (batch.num_columns() == self.fields.len() + 2)
            .then(|| batch.column(self.fields.len()).clone())
    }

    /// What the footer says of the order, for files with the columns `written`.
    pub fn sorting_columns(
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
