//! Finds and copies the files of a benchmark.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, ensure};

use crate::format::{ColumnMap, map_columns};
use crate::source::{Source, read_range};
use crate::workload::table_dir;

/// The files under `dir` that have a column map, by their paths from it.
pub fn table_files(dir: &Path) -> Result<Vec<(PathBuf, ColumnMap)>> {
    let source = Source::open(dir).with_context(|| format!("cannot open {}", dir.display()))?;
    let mapped = source
        .walk(|_| true)
        .flatten()
        .filter(|found| table_dir(&found.path).is_some())
        .filter_map(|found| {
            let (file, _) = source.open_file(&found.path).ok()?;
            Some((
                found.path,
                map_columns(found.stamp.size, |bytes| read_range(&file, bytes)).ok()?,
            ))
        });
    let files: Vec<_> = mapped.collect();
    ensure!(!files.is_empty(), "{} holds no Parquet or ORC files; check the path", dir.display());
    Ok(files)
}

pub fn copy_table(from: &Path, to: &Path) -> io::Result<()> {
    for found in Source::open(from)?.walk(|_| true) {
        let found = found.map_err(io::Error::other)?;
        fs::create_dir_all(to.join(&found.path).with_file_name(""))?;
        fs::copy(from.join(&found.path), to.join(&found.path))?;
    }
    Ok(())
}

/// Copies all of a store but its layouts.
pub fn copy_state(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    fs::set_permissions(to, fs::metadata(from)?.permissions())?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        if entry.path().extension().is_some_and(|extension| extension != "layout") {
            fs::copy(entry.path(), to.join(entry.file_name()))?;
        }
    }
    Ok(())
}
