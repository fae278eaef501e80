//! Tells the tables whose metadata holds the names and sizes of their files.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{AtFlags, Dir, Mode, OFlags, fstat, openat, statat};

use super::Source;

impl Source {
    /// The kind of table, with its article, that `dir` is in.
    pub fn table_format(&self, dir: &Path) -> io::Result<Option<&'static str>> {
        let formats = [
            ("_delta_log", "a Delta"),
            (".hoodie", "a Hudi"),
            ("_spark_metadata", "a Spark streaming"),
        ];
        Ok(self.ancestors(dir)?.iter().find_map(|dir| {
            let named = formats.iter().find(|(name, _)| has(dir, name)).map(|&(_, format)| format);
            named.or_else(|| has_iceberg_metadata(dir).then_some("an Iceberg"))
        }))
    }

    /// Whether a `_metadata` file may hold the offsets of the files in `dir`.
    pub fn is_summarised(&self, dir: &Path) -> io::Result<bool> {
        Ok(self.ancestors(dir)?.iter().any(|dir| has(dir, "_metadata")))
    }

    /// `dir` and all above it, those above the root too.
    fn ancestors(&self, dir: &Path) -> io::Result<Vec<OwnedFd>> {
        let above = std::iter::successors(parent(self.root()), |dir| parent(dir));
        dir.ancestors().map(|dir| self.resolve(dir)).chain(above.map(Ok)).collect()
    }
}

fn has(dir: impl AsFd, name: &str) -> bool {
    statat(dir, name, AtFlags::SYMLINK_NOFOLLOW).is_ok()
}

fn parent(dir: impl AsFd) -> Option<OwnedFd> {
    let parent = openat(&dir, "..", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let (above, below) = (fstat(&parent).ok()?, fstat(&dir).ok()?);
    ((above.st_dev, above.st_ino) != (below.st_dev, below.st_ino)).then_some(parent)
}

fn has_iceberg_metadata(dir: impl AsFd) -> bool {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let entries = openat(dir, "metadata", flags, Mode::empty()).and_then(Dir::new);
    let mut entries = entries.into_iter().flatten().map_while(Result::ok);
    entries.any(|entry| entry.file_name().to_string_lossy().contains(".metadata.json"))
}
