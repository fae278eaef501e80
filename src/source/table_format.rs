//! Tells the tables whose metadata holds the names, sizes or offsets of their files.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Dir, Mode, OFlags, fstat, openat};
use rustix::io::Errno;

use super::{Source, stat_entry};
use crate::device::path_of;

/// A path that only the directory of one kind of table has, and that kind with its article.
const SIGNS: [(&str, &str); 4] = [
    ("_delta_log", "a Delta"),
    (".hoodie", "a Hudi"),
    ("_spark_metadata", "a Spark streaming"),
    ("schema/schema-0", "a Paimon"),
];

impl Source {
    /// The kind of table, with its article, that `dir` is known to be in.
    pub fn table_format(&self, dir: &Path) -> io::Result<Option<&'static str>> {
        for dir in self.ancestors(dir)? {
            for (sign, format) in SIGNS {
                if has(&dir, sign)? {
                    return Ok(Some(format));
                }
            }
            if lists(&dir, "metadata", |name| name.contains(".metadata.json"))? {
                return Ok(Some("an Iceberg"));
            }
        }
        Ok(None)
    }

    /// The kind of table, with its article, that the names around a file suggest. These keep their
    /// metadata in a database, or may have it far from their data.
    pub fn likely_table_format(&self, file: &Path) -> io::Result<Option<&'static str>> {
        let text = |name: Option<&OsStr>| name.unwrap_or_default().to_string_lossy().into_owned();
        let dir = self.resolve(file.parent().unwrap_or(file))?;
        // The directory may be the root, whose name is no part of `file`.
        let dir_name = text(std::fs::read_link(path_of(&dir))?.file_name());
        Ok(if text(file.file_name()).starts_with("ducklake-") {
            Some("a DuckLake")
        } else if dir_name.strip_prefix("bucket-").is_some_and(is_number) {
            Some("a Paimon")
        } else if is_transaction(&dir_name) || lists(&dir, ".", is_transaction)? {
            Some("a Hive ACID")
        } else {
            None
        })
    }

    /// Whether a `_metadata` file may hold the offsets of the files in `dir`.
    pub fn is_summarised(&self, dir: &Path) -> io::Result<bool> {
        self.ancestors(dir)?
            .iter()
            .try_fold(false, |found, dir| Ok(found || has(dir, "_metadata")?))
    }

    /// `dir` and all above it, those above the root too.
    fn ancestors(&self, dir: &Path) -> io::Result<Vec<OwnedFd>> {
        let mut dirs: Vec<_> =
            dir.ancestors().map(|dir| self.resolve(dir)).collect::<Result<_, _>>()?;
        while let Some(above) = dirs.last().map(parent).transpose()?.flatten() {
            dirs.push(above);
        }
        Ok(dirs)
    }
}

fn is_number(text: &str) -> bool {
    text.parse::<u64>().is_ok()
}

/// Whether Hive or Impala names the directory of a transaction so: `base_N` or `delta_N_M`, with
/// any further parts.
fn is_transaction(name: &str) -> bool {
    match name.trim_start_matches("delete_").split('_').collect::<Vec<_>>()[..] {
        ["base", last, ..] => is_number(last),
        ["delta", first, last, ..] => is_number(first) && is_number(last),
        _ => false,
    }
}

/// What this user may not look into is no part of a table that this user can change.
fn has(dir: impl AsFd, path: &str) -> io::Result<bool> {
    match stat_entry(dir, path) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(false),
        stat => Ok(stat?.is_some()),
    }
}

/// `None` at the top of what this user can reach.
fn parent(dir: impl AsFd) -> io::Result<Option<OwnedFd>> {
    let parent = match openat(&dir, "..", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
        Err(Errno::ACCESS) => return Ok(None),
        parent => parent?,
    };
    let (above, below) = (fstat(&parent)?, fstat(&dir)?);
    Ok(((above.st_dev, above.st_ino) != (below.st_dev, below.st_ino)).then_some(parent))
}

/// Whether there is a directory `name` in `dir`, and it has an entry that is `wanted`.
fn lists(dir: impl AsFd, name: &str, wanted: impl Fn(&str) -> bool) -> io::Result<bool> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let listed = match openat(dir, name, flags, Mode::empty()) {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::ACCESS) => return Ok(false),
        listed => listed?,
    };
    for entry in Dir::new(listed)? {
        if wanted(&entry?.file_name().to_string_lossy()) {
            return Ok(true);
        }
    }
    Ok(false)
}
