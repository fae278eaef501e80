//! Forgets the tables that are gone, and the coldest when there are too many for the memory.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use colfs_system::is_gone;
use colfs_workload::{Table, table_dir};
use tracing::info;

use super::Optimizer;
use super::schedule::FIRST_VISITS;
use super::survey::leads_to;
use crate::daemon::ledger::table_id;

/// Tables are forgotten above the first share of their limit, down to the second, so that a new one
/// always finds room.
const CROWDED: (f64, f64) = (0.85, 0.75);
/// A table that has taught something outlasts its directory by this many settle times, and at least
/// this long, since jobs drop a table and make it again.
const GRACE: (u32, Duration) = (10, Duration::from_secs(5));

/// Where the tables' directories are, and since when some have been missing.
#[derive(Default)]
pub struct Whereabouts {
    /// For a table directory that is no path as it stands, such as one under a partition.
    paths: HashMap<String, PathBuf>,
    missing_since: HashMap<String, Instant>,
}

impl Optimizer<'_> {
    /// Forgets the tables whose directories have gone, unless their files live on elsewhere.
    pub(super) fn forget_gone(&mut self) {
        self.server.forget_unmounted_volumes();
        let (mut tables, started) = (self.server.workload.tables(), Instant::now());
        let missing = self.missing_dirs(tables.iter().map(|table| table.dir()).collect());
        self.next_forgetting = self.next_listing(started);
        let since = &mut self.whereabouts.missing_since;
        since.retain(|dir, _| missing.contains(dir));
        missing.into_iter().for_each(|dir| _ = since.entry(dir).or_insert_with(Instant::now));
        if since.is_empty() {
            return;
        }
        let layouts = self.server.store.summaries().into_iter();
        let owners = layouts.map(|layout| layout.map(|layout| layout.header.table));
        // A layout that cannot be read may be any table's.
        let Ok(with_layouts) = owners.collect::<Result<HashSet<u64>, _>>() else { return };
        let grace = self.daemon.settings.settle.saturating_mul(GRACE.0).max(GRACE.1);
        tables.retain(|table| {
            let has_taught = || {
                let visits = table.learned().cache.visits();
                visits >= FIRST_VISITS || self.daemon.ledger.course(table).is_committed()
            };
            since.get(table.dir()).is_some_and(|since| since.elapsed() > grace || !has_taught())
                && !with_layouts.contains(&table_id(table))
        });
        tables.iter().for_each(|table| self.daemon.ledger.forget(self.server, table));
        self.after_forgetting(tables.len(), "are gone");
    }

    /// Those of some table directories that are known not to exist.
    fn missing_dirs(&mut self, dirs: HashSet<&str>) -> HashSet<String> {
        let (source, paths) = (&self.server.source, &mut self.whereabouts.paths);
        paths.retain(|dir, _| dirs.contains(&**dir));
        let is_missing = |dir: &&str| {
            let path = paths.get(*dir).map_or(Path::new(dir), PathBuf::as_path);
            *dir != "." && source.resolve(path).is_err_and(|error| is_gone(&error))
        };
        let mut missing: HashSet<String> =
            dirs.into_iter().filter(is_missing).map(Into::into).collect();
        if missing.is_empty() {
            return missing;
        }
        let wanted = missing.clone();
        let is_on_the_way = leads_to(&wanted);
        let enter = |path: &Path| {
            if let Some(dir) = table_dir(&path.join("file")).filter(|dir| missing.remove(dir)) {
                paths.insert(dir, path.into());
            }
            is_on_the_way(path)
        };
        let unlisted: Vec<_> = source.walk(enter).filter_map(Result::err).collect();
        if unlisted.iter().any(|error| is_on_the_way(&error.path)) {
            HashSet::new()
        } else {
            missing
        }
    }

    /// Keeps `tables`, which are all that there are, within their number and their memory.
    pub(super) fn forget_coldest(&mut self, tables: &[Arc<Table>]) {
        let (workload, ledger) = (&self.server.workload, &self.daemon.ledger);
        let bytes = |table: &Arc<Table>| table.heap_bytes() + ledger.course(table).heap_bytes();
        workload.set_used(tables.iter().map(bytes).sum());
        if workload.fullness() <= CROWDED.0 {
            return;
        }
        // Those that have taught next to nothing go first.
        let rank = |table: &Arc<Table>| {
            let cache = &table.learned().cache;
            (cache.visits() >= FIRST_VISITS, cache.last_used().map(|time| (time * 1e3) as i64))
        };
        let mut spare: Vec<_> =
            tables.iter().filter(|t| !ledger.course(t).is_committed()).collect();
        spare.sort_by_cached_key(|table| rank(table));
        // Tables with many patterns give some up before any table has to go.
        let fair = tables.iter().map(bytes).sum::<usize>() / tables.len().max(1);
        if workload.is_short_of_memory(CROWDED.0) {
            for table in tables.iter().filter(|t| t.learned().cache.heap_bytes() > fair / 2) {
                table.cache_mut().drop_coldest(workload.now(), workload.adaptation());
            }
            workload.set_used(tables.iter().map(bytes).sum());
        }
        let crowding = spare.iter().take_while(|_| workload.fullness() > CROWDED.1);
        let forgotten = crowding.map(|table| ledger.forget(self.server, table)).count();
        self.after_forgetting(forgotten, "were the coldest, to stay within the limits");
    }

    fn after_forgetting(&mut self, count: usize, why: &str) {
        if count == 0 {
            return;
        }
        info!(count, "forgot tables that {why}");
        let tables = self.server.workload.tables();
        let names: HashSet<&str> = tables.iter().map(|table| table.name()).collect();
        self.schedules.retain(|name, _| names.contains(&**name));
        self.server.stats.retain_tables(|name| names.contains(name));
        self.server.workload.drop_bindings();
        self.forget_tables_of_files();
        colfs_system::trim_above(0);
    }
}
