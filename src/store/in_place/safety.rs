//! Which files are safe to replace.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{AtFlags, Dir, Mode, OFlags, fstat, openat, statat};

use super::format::Prologue;
use super::names::SWAP;
use crate::format::{ColumnMap, Relocation};
use crate::source::{Found, Lease, Source, handle_hash};
use crate::store::arrange::MAX_LAYOUT_BYTES;
use crate::store::{BuildError, Original};

const MAX_NAME_BYTES: usize = 255;

/// How the file's footer can be patched, unless something speaks against replacing it.
pub fn examine(
    source: &Source,
    (file, found): (&File, &Found),
    original: Original,
    map: &ColumnMap,
) -> Result<Relocation, BuildError> {
    let refuse = |reason: &str| Err(BuildError::Unsafe(reason.into()));
    let relocation = Relocation::read(map, |bytes| original.read(bytes))?;
    if let Some(format) = table_format(source, &found.path)? {
        return refuse(&format!("it is in {format} table, whose metadata holds its size"));
    }
    if file.metadata()?.nlink() > 1 {
        return refuse("it has hard links");
    }
    if Lease::take(file).is_err() {
        return refuse("no lease on it can be had, which takes its owner and a local filesystem");
    }
    if handle_hash(file, c"").is_none() {
        return refuse("its filesystem has no file handles, so it could be taken for a later file");
    }
    if matches!(original, Original::Plain(..)) && !matches!(Prologue::read(file), Ok(None)) {
        return refuse("it is a copy of a reordered file; `colfs restore` undoes that");
    }
    if found.path.file_name().is_none_or(|name| name.len() + 1 + SWAP.len() > MAX_NAME_BYTES) {
        return refuse("its name is too long");
    }
    if original.size() > MAX_LAYOUT_BYTES / 2 {
        return refuse("it is over 16 GiB");
    }
    Ok(relocation)
}

/// Looks in every directory above the file, those above the source too.
fn table_format(source: &Source, path: &Path) -> io::Result<Option<&'static str>> {
    let inside = path.ancestors().skip(1).map(|dir| source.resolve(dir));
    let above = std::iter::successors(parent(source.root()), |dir| parent(dir));
    for dir in inside.chain(above.map(Ok)) {
        let dir = dir?;
        let has = |name| statat(&dir, name, AtFlags::SYMLINK_NOFOLLOW).is_ok();
        match () {
            () if has("_delta_log") => return Ok(Some("a Delta")),
            () if has(".hoodie") => return Ok(Some("a Hudi")),
            () if has_iceberg_metadata(&dir) => return Ok(Some("an Iceberg")),
            () => {}
        }
    }
    Ok(None)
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
