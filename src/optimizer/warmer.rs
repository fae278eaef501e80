//! The thread that looks after network filesystems: it probes them, and warms the new files of their
//! tables. It may wait for a source for any time, so nothing waits for it.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use colfs_system::{catch_panic, is_gone};
use rustix::fs::{FileType, fstat};
use tracing::{debug, info};

use super::arrivals::{Arrivals, Tree};
use super::context::Context;
use super::policy::Mode;
use crate::serve::Server;
use crate::source::{FileVersion, Source};

const TICK: Duration = Duration::from_secs(1);
/// The most cached files that are looked for in that time, in case they have been deleted.
const LOOKUPS_A_TICK: usize = 50;
/// Only so many tables are watched, the hottest first.
const MAX_TABLES: usize = 32;
/// A table is looked at once in each `--settle` time, and up to this many times more seldom while
/// nothing comes.
const MAX_BACKOFF: u32 = 8;

/// One table directory that is watched for new files.
struct Watch {
    arrivals: Arrivals,
    /// The new files that have yet to settle.
    waiting: Vec<PathBuf>,
    next_look: Instant,
    backoff: u32,
}

/// The part of the source that is one table directory.
struct TableTree<'a>(&'a Source, &'a str);

impl Tree for TableTree<'_> {
    fn names(&self, dir: &Path) -> Option<Vec<String>> {
        self.0.names_in(dir).ok()
    }

    fn is_partition(&self, path: &Path) -> bool {
        let stat = self.0.resolve(path).ok().and_then(|entry| fstat(entry).ok());
        stat.is_some_and(|stat| FileType::from_raw_mode(stat.st_mode).is_dir())
            && self.0.place_of(path).is_some_and(|place| place.table == self.1)
    }
}

/// Finds whether the source is on a network, and what requests cost there.
pub(crate) fn probe_source(cx: &Context) {
    cx.calibrator.calibrate_link(&cx.server, &cx.server.volumes.source, Mode::Background);
}

/// The body of the thread. It returns once the store has been let go.
pub(crate) fn run(cx: &Context) {
    let mut watches = HashMap::new();
    while cx.server.store.is_open() {
        std::thread::sleep(TICK);
        catch_panic(|| {
            for volume in cx.server.volumes.all() {
                volume.tend();
                if volume.remote().is_some_and(|remote| remote.link.status().requests > 0) {
                    cx.calibrator.calibrate_link(&cx.server, &volume, Mode::Background);
                }
            }
            let Server { store, source, .. } = &*cx.server;
            for path in store.cache.doubted(cx.settings.settle.max(TICK), LOOKUPS_A_TICK) {
                if source.resolve(&path).is_err_and(|error| is_gone(&error)) {
                    store.cache.discard(&path);
                }
            }
            if !cx.settings.observe && !cx.is_held(Mode::Background) {
                watch_tables(cx, &mut watches);
            }
        });
    }
}

fn watch_tables(cx: &Context, watches: &mut HashMap<String, Watch>) {
    let (mut tables, now) = (cx.server.workload.tables(), cx.server.workload.now());
    let is_remote = cx.remote_tables();
    tables.retain(|table| {
        is_remote(table)
            && !table.learned().cache.patterns().is_empty()
            && !cx.server.source.filter().excludes(table.dir().as_ref())
    });
    tables.sort_by_cached_key(|table| std::cmp::Reverse(table.heat(now).all as u64));
    let dirs = HashSet::<&str>::from_iter(tables.iter().take(MAX_TABLES).map(|table| table.dir()));
    watches.retain(|dir, _| dirs.contains(&**dir));
    for dir in dirs {
        match watches.get_mut(dir) {
            Some(watch) if watch.next_look <= Instant::now() => watch.look(cx, dir),
            Some(_) => {}
            None => {
                let (arrivals, waiting) = Default::default();
                let mut watch = Watch { arrivals, waiting, next_look: Instant::now(), backoff: 1 };
                watch.look(cx, dir);
                watches.insert(dir.into(), watch);
                info!(dir, "watching for new files");
            }
        }
    }
}

impl Watch {
    /// Finds the new files of the table directory `dir`, and warms those that have settled.
    fn look(&mut self, cx: &Context, dir: &str) {
        let (source, settle) = (&cx.server.source, cx.settings.settle);
        let top = Path::new(if dir == "." { "" } else { dir });
        self.waiting.extend(self.arrivals.look(&TableTree(source, dir), top));
        self.backoff = if self.waiting.is_empty() { MAX_BACKOFF.min(2 * self.backoff) } else { 1 };
        self.waiting.retain(|path| {
            let Ok(version) = source.resolve(path).and_then(FileVersion::of) else { return false };
            if !version.has_settled(settle) || cx.is_held(Mode::Background) {
                return true;
            }
            match cx.warm(path, cx.server.store.cache.share(0), Mode::Background) {
                Ok(()) => info!(?path, "warmed a new file"),
                Err(error) if error.kind() == std::io::ErrorKind::Interrupted => return true,
                Err(error) => debug!(?path, %error, "cannot warm a new file; its readers will"),
            }
            false
        });
        self.next_look =
            Instant::now() + settle.clamp(TICK, Duration::from_secs(3600)) * self.backoff;
    }
}
