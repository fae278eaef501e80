//! `colfs restore`: undoes `--in-place` on a source that is not mounted.

use std::io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use colfs_system::cause;
use rustix::fs::CWD;

use super::output::{Output, progress_bar};
use crate::daemon::mounts::{self, Mounted};
use crate::optimizer::Progress;
use crate::source::Source;
use crate::store::in_place::Swapper;
use crate::store::{self, OpenError, Store};

/// Bring back the exact originals of files that --in-place reordered
///
/// It needs nothing but the files, and works on copies of them too. Unmount first.
#[derive(clap::Args)]
pub(super) struct Args {
    /// A directory, or one file
    src: PathBuf,
    /// The store that the mount was given, to make sure that it has ended [default: SRC/.colfs]
    #[arg(long, value_name = "DIR")]
    store: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

impl Args {
    /// Restores the files under SRC. It refuses while they are mounted.
    pub(super) fn run(self) -> Result<()> {
        let shown = self.src.display();
        let unopened = |error| anyhow!("cannot open SRC {shown}: {}; check the path", cause(error));
        let path = self.src.canonicalize().map_err(unopened)?;
        // A mount whose daemon has gone does no harm, unless it covers some of these files.
        let is_in_the_way = |mount: &Mounted| !mount.is_dead() || mount.path.starts_with(&path);
        if let Some(mount) = mounts::overlapping(&path)?.into_iter().find(is_in_the_way) {
            bail!(
                "files of {shown} are mounted at {}; run `colfs umount` first",
                mount.path.display()
            );
        }
        let (dir, only) = match path.parent().zip(path.file_name()) {
            Some((dir, name)) if !path.is_dir() => (dir, Some(Path::new(name))),
            _ => (&*path, None),
        };
        let source = Source::open(dir).map_err(unopened)?;
        let store = self.store.clone().unwrap_or_else(|| dir.join(store::DEFAULT_NAME));
        // Holding the store's lock keeps a mount from starting meanwhile.
        let store = match store.try_exists()?.then(|| Store::open(CWD, &store)) {
            Some(Err(OpenError::Locked)) => bail!("{shown} is mounted; run `colfs umount` first"),
            Some(Err(OpenError::Io(error)))
                if !matches!(error.kind(), PermissionDenied | ReadOnlyFilesystem) =>
            {
                bail!(
                    "cannot tell whether a mount has the store {}: {}",
                    store.display(),
                    cause(error)
                )
            }
            // Restoring needs no store, and this user could not have mounted with that one.
            store => store.and_then(Result::ok),
        };
        // The store may lie under SRC, and its files are not the user's.
        store.iter().try_for_each(|store| source.hide(store.dir()))?;

        let mut bar = progress_bar();
        let swapper = Swapper { source: &source, store: store.as_ref(), mount: None };
        let restored = swapper.restore_all(only, move |done, total| {
            bar(Progress { task: "restoring".into(), done, total });
        });
        self.output.print(&restored, |restored| {
            let kept = source
                .left_alone(|_| false)
                .into_iter()
                .map(|(path, why)| format!("{}: {why}", path.display()));
            let summary = format!("{} files restored", restored.files_restored);
            restored.failures.iter().cloned().chain(kept).chain([summary]).collect()
        })?;
        match &restored.failures[..] {
            [] => Ok(()),
            all @ [first, ..] => {
                bail!("{} files are left as they were, the first being {first}", all.len())
            }
        }
    }
}
