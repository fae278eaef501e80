//! Reads the files that commands are given: Rainbow's schemas and workloads, and seek models.

use std::path::Path;

use anyhow::{Result, anyhow};
use colfs_plan::SeekModel;
use colfs_system::{cause, read_input};
use colfs_workload::rainbow::{self, Column, ParseError, Query};

/// The bytes of a file, or an error that names it.
pub(super) fn read(path: &Path) -> Result<Vec<u8>> {
    read_input(path)
        .map_err(|e| anyhow!("cannot read {}: {}; check the path", path.display(), cause(e)))
}

/// The columns in a schema file.
pub(super) fn read_schema(path: &Path) -> Result<Vec<Column>> {
    parse(path, rainbow::parse_schema)
}

/// The queries in a workload file.
pub(super) fn read_workload(path: &Path, schema: &[Column]) -> Result<Vec<Query>> {
    parse(path, |text| rainbow::parse_workload(text, schema))
}

fn parse<T>(path: &Path, parse: impl FnOnce(&str) -> Result<T, ParseError>) -> Result<T> {
    let parsed = rainbow::decode(&read(path)?).and_then(|text| parse(&text));
    parsed.map_err(|ParseError { line, message }| {
        anyhow!("{}, line {line}: {message}", path.display())
    })
}

/// A built-in model by its name, or else the model in the file at that path.
pub(super) fn seek_model(name: &str) -> Result<SeekModel, String> {
    SeekModel::named(name).map(Ok).unwrap_or_else(|| {
        let bytes = read_input(name.as_ref()).map_err(|error| {
            format!("cannot read it ({error}); use power, linear, hdd or a file from `colfs probe --out`")
        })?;
        SeekModel::from_json(&encoding_rs::UTF_8.decode(&bytes).0)
            .map_err(|why| format!("not a seek model ({why}); make one with `colfs probe --out`"))
    })
}
