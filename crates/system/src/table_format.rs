//! Detects table formats, such as Delta and Iceberg, whose metadata records the names, sizes or
//! offsets of their files.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{Dir, Mode, OFlags, fstat, openat};
use rustix::io::Errno;

use crate::{path_of, stat_entry};

/// Paths that mark a table's directory, each with the format's name as messages use it.
const SIGNS: [(&str, &str); 4] = [
    ("_delta_log", "a Delta"),
    (".hoodie", "a Hudi"),
    ("_spark_metadata", "a Spark streaming"),
    ("schema/schema-0", "a Paimon"),
];

/// A directory and all its ancestors, held open to look for the markers of a table format.
pub struct Ancestors(Vec<OwnedFd>);

impl Ancestors {
    /// `dirs` is the directory followed by the ancestors that the caller already has open, since a
    /// mount may now cover those. The rest are opened through `..`.
    pub fn new(mut dirs: Vec<OwnedFd>) -> io::Result<Self> {
        while let Some(above) = dirs.last().map(parent).transpose()?.flatten() {
            dirs.push(above);
        }
        Ok(Self(dirs))
    }

    /// The format of the table that the directory is in, going by its metadata directories. The
    /// name includes its article, as in "a Delta".
    pub fn table_format(&self) -> io::Result<Option<&'static str>> {
        for dir in &self.0 {
            for (sign, format) in SIGNS {
                if has(dir, sign)? {
                    return Ok(Some(format));
                }
            }
            if lists(dir, "metadata", |name| name.contains(".metadata.json"))? {
                return Ok(Some("an Iceberg"));
            }
        }
        Ok(None)
    }

    /// The table format that the names of `file` and the directories around it suggest, as in "a
    /// Paimon". Names are the only clue for these formats, which keep their metadata in a database
    /// or may keep it far from the data.
    pub fn likely_table_format(&self, file: &OsStr) -> io::Result<Option<&'static str>> {
        let path = std::fs::read_link(path_of(&self.0[0]))?;
        let dir_name = path.file_name().unwrap_or_default().to_string_lossy();
        Ok(if file.as_encoded_bytes().starts_with(b"ducklake-") {
            Some("a DuckLake")
        } else if dir_name.strip_prefix("bucket-").is_some_and(is_number) {
            Some("a Paimon")
        } else if is_transaction(&dir_name) || lists(&self.0[0], ".", is_transaction)? {
            Some("a Hive ACID")
        } else {
            None
        })
    }

    /// Whether a `_metadata` file may hold the offsets of the directory's files.
    pub fn has_summary_file(&self) -> io::Result<bool> {
        self.0.iter().try_fold(false, |found, dir| Ok(found || has(dir, "_metadata")?))
    }
}

fn is_number(text: &str) -> bool {
    text.parse::<u64>().is_ok()
}

/// Whether `name` is that of a Hive or Impala transaction directory: `base_N` or `delta_N_M`, with
/// any further parts.
fn is_transaction(name: &str) -> bool {
    match name.trim_start_matches("delete_").split('_').collect::<Vec<_>>()[..] {
        ["base", last, ..] => is_number(last),
        ["delta", first, last, ..] => is_number(first) && is_number(last),
        _ => false,
    }
}

/// Whether `path` exists in `dir`. A denied lookup counts as no: what this user may not look into
/// is not part of a table that this user can change.
fn has(dir: impl AsFd, path: &str) -> io::Result<bool> {
    match stat_entry(dir, path) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(false),
        stat => Ok(stat?.is_some()),
    }
}

/// Opens the parent of `dir`. `None` at the root, or where this user may go no higher.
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
