//! Merges the schemas of many files into one, and collects what else the rewritten files must keep.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use arrow_schema::{DataType, Field, SchemaRef};
use parquet::arrow::parquet_to_arrow_schema;
use parquet::basic::{Compression, Repetition, TimeUnit, Type as Physical};
use parquet::file::metadata::KeyValue;
use parquet::schema::types::{ColumnPath, SchemaDescPtr, SchemaDescriptor, Type, TypePtr};

use super::footer::{Footer, TimestampUnits};
use super::types::{agree, bare, written};
use crate::{DataFile, Totals};

/// Footer keys that hold a copy of the schema. Readers trust these over the real one, so they must
/// be dropped when the columns change.
const SCHEMA_KEYS: [&str; 4] = [
    "ARROW:schema",
    "org.apache.spark.sql.parquet.row.metadata",
    "parquet.avro.schema",
    "avro.schema",
];

/// The merged schema of the input files, with the properties that the output inherits from them.
#[derive(Clone)]
pub(crate) struct TableSchema {
    /// The schema that the output files are written with.
    pub parquet: SchemaDescPtr,
    /// The schema of the batches in memory.
    pub arrow: SchemaRef,
    /// The footers' key-value metadata. Where files differ, the first value is kept.
    pub metadata: Vec<KeyValue>,
    /// Each column's codec in the first chunk that has the column.
    pub codecs: HashMap<ColumnPath, Compression>,
    /// The columns that have a bloom filter in any file.
    pub bloom_filters: HashSet<ColumnPath>,
    /// The counts for all input files together.
    pub totals: Totals,
    /// Messages for the user about what merging changed or left out.
    pub notices: BTreeSet<String>,
}

impl TableSchema {
    /// Merges the files' schemas, matching top-level columns by name. A column that a file lacks is
    /// null in that file's rows.
    pub(crate) fn merge<'a>(files: impl Iterator<Item = &'a DataFile>) -> Result<Self> {
        let (mut roots, mut fits) =
            (Vec::<(TypePtr, &DataFile)>::new(), TimestampUnits { micros: true, nanos: true });
        let (mut codecs, mut bloom_filters, mut totals, mut notices): (
            HashMap<_, _>,
            HashSet<_>,
            Totals,
            BTreeSet<_>,
        ) = Default::default();
        let (mut metadata, mut calendar) = (Vec::<KeyValue>::new(), None);
        let (mut keys, mut durations) = (HashMap::new(), HashMap::new());
        for file in files {
            let (footer, shown) = (Footer::read(file)?, file.path.display());
            footer.check_int96(&mut fits).with_context(|| format!("cannot rewrite {shown}"))?;
            totals.add(&footer.totals());
            let described = footer.metadata.file_metadata();
            let root = described.schema_descr().root_schema_ptr();
            if roots.iter().all(|(known, _)| *known != root) {
                roots.push((root, file));
            }
            for chunk in footer.metadata.row_groups().iter().flat_map(|group| group.columns()) {
                if !codecs.contains_key(chunk.column_path()) {
                    codecs.insert(chunk.column_path().clone(), chunk.compression());
                }
                bloom_filters
                    .extend(chunk.bloom_filter_offset().map(|_| chunk.column_path().clone()));
            }
            let pairs = described.key_value_metadata().map_or(&[][..], Vec::as_slice);
            let is_alike =
                footer.is_julian().is_none_or(|ours| *calendar.get_or_insert(ours) == ours);
            ensure!(is_alike, "cannot merge {shown}: Spark reads its dates by another calendar");
            // Only Arrow's own copy of the schema has the unit of a duration.
            let hinted =
                parquet_to_arrow_schema(described.schema_descr(), described.key_value_metadata());
            for field in hinted.iter().flat_map(|schema| schema.fields()) {
                let unit = if let DataType::Duration(unit) = field.data_type() {
                    Some(*unit)
                } else {
                    None
                };
                let is_alike = *durations.entry(field.name().clone()).or_insert(unit) == unit;
                ensure!(
                    is_alike,
                    "cannot merge schemas: {:?} has another unit in {shown}",
                    field.name()
                );
            }
            for pair in pairs {
                let known = *keys.entry(pair.key.clone()).or_insert_with(|| {
                    metadata.push(pair.clone());
                    metadata.len() - 1
                });
                if metadata[known] != *pair {
                    notices.insert(format!(
                        "the files differ in the metadata {}; the first value is kept",
                        pair.key
                    ));
                }
            }
        }

        let (unit, units) =
            if fits.micros { (TimeUnit::MICROS, "micro") } else { (TimeUnit::NANOS, "nano") };
        for (root, _) in &roots {
            let leaves = SchemaDescriptor::new(root.clone());
            let old =
                leaves.columns().iter().filter(|leaf| leaf.physical_type() == Physical::INT96);
            notices.extend(old.map(|leaf| {
                format!("{} was INT96, and is an INT64 timestamp of {units}seconds", leaf.path())
            }));
        }
        let fields = merge_fields(&roots, unit)?;
        let is_same = |(root, _): &(TypePtr, _)| {
            let shape = |field: &TypePtr| (field.name().to_owned(), field.is_optional());
            root.get_fields().iter().map(shape).eq(fields.iter().map(shape))
        };
        let is_changed = !roots.iter().all(is_same);
        let (parquet, arrow) = describe(roots[0].0.name(), fields)?;
        let mut schema = Self { parquet, arrow, metadata, codecs, bloom_filters, totals, notices };
        if is_changed {
            schema.drop_schema_keys();
        }
        Ok(schema)
    }

    /// The top-level columns.
    pub(crate) fn fields(&self) -> &[TypePtr] {
        self.parquet.root_schema().get_fields()
    }

    /// The indexes of the top-level columns with these names, ignoring case if that is unambiguous.
    /// Fails on a name that is unknown, nested or given twice.
    pub(crate) fn find_all<'a>(&self, names: impl Iterator<Item = &'a str>) -> Result<Vec<usize>> {
        let mut found = Vec::new();
        for name in names {
            let all = |matches: &dyn Fn(&str) -> bool| -> Vec<usize> {
                (0..self.fields().len())
                    .filter(|&index| matches(self.fields()[index].name()))
                    .collect()
            };
            let (exact, folded) = (all(&|n| n == name), all(&|n| n.eq_ignore_ascii_case(name)));
            let ((&[index], _) | (_, &[index])) = (&exact[..], &folded[..]) else {
                bail!(
                    "the files have no column {name:?}; give a top-level column that is not a partition's"
                );
            };
            ensure!(
                !self.arrow.field(index).data_type().is_nested(),
                "{name:?} is nested; give a plain column"
            );
            ensure!(!found.contains(&index), "{name:?} is given twice");
            found.push(index);
        }
        Ok(found)
    }

    /// A copy of the schema without the top-level columns at these indexes.
    pub(crate) fn without(&self, columns: &[usize]) -> Result<Self> {
        let mut rest = self.clone();
        if !columns.is_empty() {
            let kept =
                self.fields().iter().enumerate().filter(|(index, _)| !columns.contains(index));
            (rest.parquet, rest.arrow) =
                describe(self.parquet.name(), kept.map(|(_, f)| f.clone()).collect())?;
            rest.drop_schema_keys();
        }
        Ok(rest)
    }

    fn drop_schema_keys(&mut self) {
        for KeyValue { key, .. } in
            self.metadata.extract_if(.., |pair| SCHEMA_KEYS.contains(&&*pair.key))
        {
            self.notices.retain(|notice| !notice.contains(&key));
            self.notices
                .insert(format!("the metadata {key} was left out, as it lists other columns"));
        }
    }
}

fn merge_fields(roots: &[(TypePtr, &DataFile)], unit: TimeUnit) -> Result<Vec<TypePtr>> {
    // Each field, the file that first had it, and how many of the schemas require it.
    let (mut fields, mut places) = (Vec::<(TypePtr, &DataFile, usize)>::new(), HashMap::new());
    for (root, file) in roots {
        let (mut names, shown) = (HashSet::new(), file.path.display());
        for field in root.get_fields() {
            let name = field.name();
            ensure!(names.insert(name), "{shown} has two columns named {name:?}");
            let ours =
                written(field, None, unit).with_context(|| format!("cannot rewrite {shown}"))?;
            let place = *places.entry(name).or_insert_with(|| {
                fields.push((ours.clone(), file, 0));
                fields.len() - 1
            });
            let (known, first, required) = &mut fields[place];
            let first = first.path.display();
            ensure!(
                agree(known, &ours),
                "cannot merge schemas: {name:?} has one type in {first} and another in {shown}"
            );
            *required += usize::from(!field.is_optional());
        }
    }
    let relax =
        |(field, _, required): (TypePtr, _, usize)| match field.get_basic_info().repetition() {
            _ if required == roots.len() => Ok(field),
            Repetition::REPEATED => {
                Err(anyhow!("cannot merge schemas: only some files have {:?}", field.name()))
            }
            _ => written(&field, Some(Repetition::OPTIONAL), unit),
        };
    fields.into_iter().map(relax).collect()
}

fn describe(name: &str, fields: Vec<TypePtr>) -> Result<(SchemaDescPtr, SchemaRef)> {
    let root = Arc::new(Type::group_type_builder(name).with_fields(fields).build()?);
    let arrow = parquet_to_arrow_schema(&SchemaDescriptor::new(bare(&root)?), None)?;
    let parquet = SchemaDescriptor::new(root);
    ensure!(parquet.num_columns() > 0, "the files have no columns");

    // The writer takes its levels from the batches, so those must nest exactly as the schema does.
    let mut levels = Vec::new();
    arrow.fields().iter().for_each(|field| add_levels(field, (0, 0), &mut levels));
    let is_faithful = arrow.fields().len() == parquet.root_schema().get_fields().len()
        && parquet
            .columns()
            .iter()
            .map(|leaf| (leaf.max_def_level(), leaf.max_rep_level()))
            .eq(levels);
    ensure!(
        is_faithful,
        "the files have a list, map or group of a form that cannot be written again"
    );
    Ok((parquet.into(), arrow.into()))
}

fn add_levels(field: &Field, (definition, repetition): (i16, i16), levels: &mut Vec<(i16, i16)>) {
    let definition = definition + i16::from(field.is_nullable());
    match field.data_type() {
        DataType::Struct(fields) => {
            fields.iter().for_each(|f| add_levels(f, (definition, repetition), levels))
        }
        DataType::List(item) | DataType::Map(item, _) => {
            add_levels(item, (definition + 1, repetition + 1), levels)
        }
        _ => levels.push((definition, repetition)),
    }
}
