//! Finds the regular files under the source.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{AtFlags, Dir, FileType, OFlags, statat};

use super::{FileId, Source, Stamp};
use crate::device::reopen;

const MAX_SAMPLED: usize = 1000;
const MAX_UNLISTED: usize = 100;

/// One version of a file, and a path to it from the source's root.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Found {
    pub path: PathBuf,
    pub id: FileId,
    pub stamp: Stamp,
}

impl Source {
    /// The files in the root and in every directory that `enter` accepts, one directory at a time.
    /// What cannot be read is passed over, and no symlink is followed.
    pub fn walk(&self, enter: impl Fn(&Path) -> bool) -> impl Iterator<Item = Found> {
        let mut pending = vec![PathBuf::new()];
        let listings = std::iter::from_fn(move || {
            let dir = pending.pop()?;
            let failed = |error: &io::Error| {
                self.passed_over(error);
                let mut unlisted = self.unlisted.lock();
                if error.kind() != io::ErrorKind::NotFound && unlisted.len() < MAX_UNLISTED {
                    unlisted.insert(dir.clone());
                }
            };
            let (files, dirs) = self.list(&dir).inspect_err(failed).unwrap_or_default();
            pending.extend(dirs.into_iter().filter(|dir| enter(dir)));
            Some(files)
        });
        listings.flatten()
    }

    /// Some of the files on the root's own filesystem, opened as they are asked for.
    pub fn local_files(&self) -> impl Iterator<Item = std::fs::File> {
        let local = self.walk(|_| true).take(MAX_SAMPLED).filter(|found| found.id.device == 0);
        local.filter_map(|found| Some(self.open_file(&found.path).ok()?.0))
    }

    /// How often a walk has passed over something that may well be there. While this rises, a file
    /// that was not found need not be gone.
    pub fn listing_errors(&self) -> u64 {
        self.listing_errors.load(Relaxed)
    }

    /// Some of the directories that a walk could not read.
    pub fn unlisted(&self) -> Vec<PathBuf> {
        self.unlisted.lock().iter().filter(|dir| !dir.ends_with("lost+found")).cloned().collect()
    }

    fn passed_over(&self, error: &io::Error) {
        use io::ErrorKind::{NotADirectory, NotFound, PermissionDenied};
        if !matches!(error.kind(), NotFound | NotADirectory | PermissionDenied) {
            self.listing_errors.fetch_add(1, Relaxed);
        }
    }

    fn list(&self, path: &Path) -> io::Result<(Vec<Found>, Vec<PathBuf>)> {
        let dir = reopen(self.resolve(path)?, OFlags::RDONLY | OFlags::DIRECTORY)?;
        let (mut files, mut dirs) = (Vec::new(), Vec::new());
        for entry in Dir::read_from(&dir)? {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name == "." || name == ".." {
                continue;
            }
            let stat = statat(&dir, name, AtFlags::SYMLINK_NOFOLLOW);
            let Ok(stat) = stat.inspect_err(|&errno| self.passed_over(&errno.into())) else {
                continue;
            };
            match FileType::from_raw_mode(stat.st_mode) {
                FileType::Directory if !self.is_hidden(&stat) => dirs.push(path.join(name)),
                FileType::RegularFile => {
                    let (id, stamp) = (self.id(&stat), Stamp::from(&stat));
                    files.push(Found { path: path.join(name), id, stamp });
                }
                _ => {}
            }
        }
        files.sort_by(|a, b| a.path.cmp(&b.path));
        Ok((files, dirs))
    }
}
