//! Finds the regular files under the source.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use colfs_system::{is_gone, reopen, stat_entry};
use colfs_workload::is_hidden;
use rustix::fs::{Dir, FileType, OFlags};

use super::{FileId, FileVersion, Source};

/// The most files that are looked at when finding some for the probe to read.
const MAX_SAMPLED: usize = 1000;
/// The same on a network filesystem, where the search also ends at the first file of this size.
const MAX_COMPARED: usize = 32;
const LARGE_FILE: u64 = 8 << 20;

/// One version of a file, and a path to it from the source's root.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceFile {
    pub path: PathBuf,
    pub id: FileId,
    pub version: FileVersion,
}

/// A directory or an entry that a walk could not read. Any file may be hidden behind it.
#[derive(Debug, thiserror::Error)]
#[error("{}: cannot be listed: {error}", Path::new(".").join(path).display())]
pub(crate) struct Unlisted {
    pub path: PathBuf,
    pub error: io::Error,
}

/// One result of a walk: a file, or a path that could not be read.
type Listed = Result<SourceFile, Unlisted>;

impl Source {
    /// The files in the root and in every directory that `enter` accepts, one directory at a time.
    /// No symlink is followed.
    pub(crate) fn walk(&self, enter: impl FnMut(&Path) -> bool) -> impl Iterator<Item = Listed> {
        self.walk_from(PathBuf::new(), enter)
    }

    fn walk_from(
        &self,
        top: PathBuf,
        mut enter: impl FnMut(&Path) -> bool,
    ) -> impl Iterator<Item = Listed> {
        let mut pending = vec![top];
        let listings = std::iter::from_fn(move || {
            let path = pending.pop()?;
            Some(match self.list(&path) {
                Ok((files, dirs)) => {
                    pending.extend(dirs.into_iter().filter(|dir| enter(dir)));
                    files
                }
                Err(error) if is_gone(&error) || is_lost_and_found(&path, &error) => Vec::new(),
                Err(error) => vec![Err(Unlisted { path, error })],
            })
        });
        listings.flatten()
    }

    /// Some of the files that are under `dir` and on its filesystem, opened as they are asked for.
    pub(crate) fn files_to_probe(
        &self,
        dir: &Path,
    ) -> io::Result<impl Iterator<Item = std::fs::File>> {
        let device = self.id(&rustix::fs::fstat(self.resolve(dir)?)?).device;
        let found = self.walk_from(dir.into(), |_| true).flatten().take(MAX_SAMPLED);
        let local = found.filter(move |found| found.id.device == device);
        Ok(local.filter_map(|found| Some(self.open_file(&found.path).ok()?.0)))
    }

    /// A large file under `dir`, found with few listings, since those may be slow and billed.
    pub(crate) fn file_to_probe(&self, dir: &Path) -> io::Result<std::fs::File> {
        let device = self.id(&rustix::fs::fstat(self.resolve(dir)?)?).device;
        let is_visible = |path: &Path| !path.file_name().is_some_and(is_hidden);
        let mut largest = None::<SourceFile>;
        for found in self.walk_from(dir.into(), is_visible).flatten().take(MAX_COMPARED) {
            let size = found.version.size;
            if found.id.device == device && largest.as_ref().is_none_or(|it| it.version.size < size)
            {
                largest = Some(found);
                if size >= LARGE_FILE {
                    break;
                }
            }
        }
        let largest = largest.ok_or_else(|| io::Error::other("there is no file to read yet"))?;
        Ok(self.open_file(&largest.path)?.0)
    }

    /// The names in the directory at `path` that are UTF-8.
    pub(crate) fn names_in(&self, path: &Path) -> io::Result<Vec<String>> {
        let dir = reopen(self.resolve(path)?, OFlags::RDONLY | OFlags::DIRECTORY)?;
        let names =
            Dir::read_from(&dir)?.map(|entry| Ok(entry?.file_name().to_str().ok().map(Into::into)));
        names.filter_map(Result::transpose).collect()
    }

    /// The files of one directory, and the directories in it.
    fn list(&self, path: &Path) -> io::Result<(Vec<Listed>, Vec<PathBuf>)> {
        let dir = reopen(self.resolve(path)?, OFlags::RDONLY | OFlags::DIRECTORY)?;
        let (mut files, mut unlisted, mut dirs) = (Vec::new(), Vec::new(), Vec::new());
        for entry in Dir::read_from(&dir)? {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name == "." || name == ".." {
                continue;
            }
            let path = path.join(name);
            match stat_entry(&dir, name) {
                Ok(Some(stat)) => match FileType::from_raw_mode(stat.st_mode) {
                    FileType::Directory if !self.is_hidden(&stat) => dirs.push(path),
                    FileType::RegularFile => {
                        files.push(SourceFile {
                            path,
                            id: self.id(&stat),
                            version: FileVersion::from(&stat),
                        });
                    }
                    _ => {}
                },
                Ok(None) => {}
                Err(error) => unlisted.push(Err(Unlisted { path, error })),
            }
        }
        files.sort_by(|a, b| a.path.cmp(&b.path));
        Ok((files.into_iter().map(Ok).chain(unlisted).collect(), dirs))
    }
}

/// The top of an ext4 filesystem has this directory, which only root may read.
fn is_lost_and_found(path: &Path, error: &io::Error) -> bool {
    path.ends_with("lost+found") && error.kind() == io::ErrorKind::PermissionDenied
}
