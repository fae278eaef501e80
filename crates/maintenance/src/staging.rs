//! An output directory that appears whole or not at all.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::Listing;

/// A temporary directory beside the output path. `commit` renames it into place, and dropping it
/// uncommitted removes it.
pub(crate) struct Staging {
    dir: TempDir,
    out: PathBuf,
}

impl Staging {
    /// Creates the temporary directory. `out` must be new or empty, and outside the `input`.
    pub(crate) fn new(input: &Path, listed: &Listing, out: &Path) -> Result<Self> {
        let shown = out.display();
        let out = std::path::absolute(out)?;
        let (existing, rest) = (out.ancestors())
            .find_map(|dir| Some((dir.canonicalize().ok()?, out.strip_prefix(dir).ok()?)))
            .context("no part of OUT exists")?;
        ensure!(
            !rest.iter().any(|name| name == ".."),
            "cannot find the parent of {shown}; check the path"
        );
        let out: PathBuf = existing.iter().chain(rest).collect();
        // A partition may be a link to somewhere else.
        let inside =
            listed.partitions.keys().flat_map(|dir| dir.ancestors()).filter(|&dir| dir != "");
        let mut dirs = inside.map(|dir| listed.root.join(dir)).chain([input.into()]);
        ensure!(
            !dirs.any(|dir| dir.canonicalize().is_ok_and(|dir| out.starts_with(dir))),
            "OUT is inside IN, which is never changed; put it elsewhere"
        );
        let is_free = out.symlink_metadata().is_err()
            || fs::read_dir(&out).is_ok_and(|mut e| e.next().is_none());
        ensure!(is_free, "{shown} exists and is not an empty directory; give a new OUT");

        let parent = out.parent().context("OUT has no parent")?;
        let dir = fs::create_dir_all(parent)
            .and_then(|()| tempfile::Builder::new().prefix(".colfs-staging-").tempdir_in(parent))
            .with_context(|| format!("cannot write beside {shown}; give a writable OUT"))?;
        Ok(Self { dir, out })
    }

    /// The directory to write the output into.
    pub(crate) fn path(&self) -> &Path {
        self.dir.path()
    }

    /// Syncs the directory and renames it to `out`. Fails if `input` changed since it was `listed`.
    pub(crate) fn commit(self, input: &Path, listed: &Listing) -> Result<()> {
        ensure!(
            Listing::of_plain_table(input)? == *listed,
            "IN changed meanwhile; try again when it is quiet"
        );
        let mode = fs::metadata(&listed.root)?.permissions();
        sync_dirs(self.path())
            .and_then(|()| fs::rename(self.path(), &self.out))
            .with_context(|| format!("cannot create {}", self.out.display()))?;
        let _ = self.dir.keep();
        fs::set_permissions(&self.out, mode)?;
        Ok(File::open(self.out.join(".."))?.sync_all()?)
    }
}

fn sync_dirs(dir: &Path) -> io::Result<()> {
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            sync_dirs(&entry.path())?;
        }
    }
    File::open(dir)?.sync_all()
}
