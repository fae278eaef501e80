//! Follows the tables that were renamed. Forgets those that are gone, and the coldest when there are
//! too many for the memory.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use colfs_system::is_gone;
use colfs_workload::{Table, is_hidden};

use super::context::{Context, next_check};
use super::listing::leads_to;
use super::schedule::FIRST_VISITS;
use crate::source::Source;
use crate::store::TableId;

/// Tables are forgotten once they fill this share of their limit, so a new one always finds room.
const CROWDED: f64 = 0.85;
/// Forgetting goes on down to this share, so that it is not needed again at once.
const ROOMY: f64 = 0.75;
/// A table that has been read is kept for this many `--settle` times after its directory
/// disappears, and at least for `MIN_GRACE`, since jobs drop a table and create it again.
const GRACE_SETTLES: u32 = 10;
const MIN_GRACE: Duration = Duration::from_secs(5);
/// The least time between looks at the tables' directories.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Watches for tables whose directories have gone.
#[derive(Default)]
pub(super) struct MissingTables {
    /// When to look again.
    next_check: Option<Instant>,
    /// A real path for each table directory whose name is not itself a path, such as one under a
    /// partition.
    paths: HashMap<String, PathBuf>,
    missing_since: HashMap<String, Instant>,
}

impl MissingTables {
    /// Moves the tables whose files have turned up elsewhere, and forgets those whose directories
    /// have gone. Returns how many tables are no more.
    pub(crate) fn check(&mut self, cx: &Context) -> usize {
        if self.next_check.is_some_and(|next| Instant::now() < next) {
            return 0;
        }
        cx.server.forget_unmounted_volumes();
        let (mut tables, started) = (cx.server.workload.tables(), Instant::now());
        let is_remote = cx.remote_tables();
        tables.retain(|table| !is_remote(table));
        let missing =
            self.missing_dirs(&cx.server.source, tables.iter().map(|table| table.dir()).collect());
        let since = &mut self.missing_since;
        let is_news =
            |table: &&Arc<Table>| missing.contains(table.dir()) && !since.contains_key(table.dir());
        let moved = cx.tables.relocate(find_moved(cx, tables.iter().filter(is_news)));
        tables.retain(|table| !table.is_forgotten());
        self.next_check = Some(next_check(started, CHECK_INTERVAL));
        since.retain(|dir, _| missing.contains(dir));
        missing.into_iter().for_each(|dir| _ = since.entry(dir).or_insert_with(Instant::now));
        if since.is_empty() {
            return moved;
        }
        let layouts = cx.server.store.summaries().into_iter();
        let owners = layouts.map(|layout| layout.map(|layout| layout.header.table));
        // A layout that cannot be read may be any table's.
        let Ok(with_layouts) = owners.collect::<Result<HashSet<TableId>, _>>() else {
            return moved;
        };
        let grace = cx.settings.settle.saturating_mul(GRACE_SETTLES).max(MIN_GRACE);
        tables.retain(|table| {
            let has_taught = || {
                let visits = table.learned().cache.visits();
                visits >= FIRST_VISITS || cx.tables.record(table).is_committed()
            };
            since.get(table.dir()).is_some_and(|since| since.elapsed() > grace || !has_taught())
                && !with_layouts.contains(&TableId::of(table.name()))
        });
        tables.iter().for_each(|table| cx.tables.forget(table));
        moved + tables.len()
    }

    /// Those of the table directories `dirs` that are known not to exist.
    fn missing_dirs(&mut self, source: &Source, dirs: HashSet<&str>) -> HashSet<String> {
        let paths = &mut self.paths;
        paths.retain(|dir, _| dirs.contains(&**dir));
        let is_missing = |dir: &&str| {
            let path = paths.get(*dir).map_or(Path::new(dir), PathBuf::as_path);
            // The tables of a DataNode have their directories in HDFS.
            *dir != "."
                && source.blocks().is_none()
                && source.resolve(path).is_err_and(|error| is_gone(&error))
        };
        let mut missing: HashSet<String> =
            dirs.into_iter().filter(is_missing).map(Into::into).collect();
        if missing.is_empty() {
            return missing;
        }
        let wanted = missing.clone();
        let is_on_the_way = leads_to(source, &wanted);
        let enter = |path: &Path| {
            if let Some(place) = source.place_of(path).filter(|place| missing.remove(&place.table))
            {
                paths.insert(place.table.clone(), path.into());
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
}

/// Searches the source for files that were in `tables`. Returns each table that has been found, with
/// the table directory that it is now in.
fn find_moved<'t>(
    cx: &Context,
    tables: impl Iterator<Item = &'t Arc<Table>>,
) -> Vec<(Arc<Table>, String)> {
    let (mut sought, mut moves) = (HashMap::new(), Vec::new());
    for table in tables.filter(|table| !table.learned().cache.patterns().is_empty()) {
        sought.extend(table.learned().witnesses.iter().map(|&file| (file, table)));
    }
    let source = &cx.server.source;
    let is_remote = cx.server.volumes.remote_paths();
    let enter = |dir: &Path| {
        !dir.file_name().is_some_and(is_hidden) && !is_remote(dir) && !cx.commands.is_stopping()
    };
    let mut files = source.walk(enter).flatten();
    while let Some(file) = (!sought.is_empty()).then(|| files.next()).flatten() {
        if let Some(&table) = sought.get(&file.version.fingerprint())
            && let Some(place) = source.place_of_file(&file.path).filter(|p| p.table != table.dir())
        {
            sought.retain(|_, other| !Arc::ptr_eq(other, table));
            moves.push((table.clone(), place.table.clone()));
        }
    }
    moves
}

/// Keeps the tables within their number and their memory. Returns how many it forgot.
pub(super) fn forget_coldest(cx: &Context) -> usize {
    let (workload, tables) = (&cx.server.workload, cx.server.workload.tables());
    let bytes = |table: &Arc<Table>| {
        let history = cx.server.stats.savings.heap_bytes(table.name());
        history + table.heap_bytes() + cx.tables.record(table).heap_bytes()
    };
    workload.set_used(tables.iter().map(bytes).sum());
    if workload.fullness() <= CROWDED {
        return 0;
    }
    // Tables with too few visits to plan for go first, and then the least recently read.
    let rank = |table: &Arc<Table>| {
        let cache = &table.learned().cache;
        (cache.visits() >= FIRST_VISITS, cache.last_used().map(|time| (time * 1e3) as i64))
    };
    let mut spare: Vec<_> = tables.iter().filter(|t| !cx.tables.record(t).is_committed()).collect();
    spare.sort_by_cached_key(|table| rank(table));
    // Tables with many patterns give some up before any table has to go.
    let fair = tables.iter().map(bytes).sum::<usize>() / tables.len().max(1);
    if workload.is_short_of_memory(CROWDED) {
        for table in tables.iter().filter(|t| t.learned().cache.heap_bytes() > fair / 2) {
            table.cache_mut().drop_coldest(workload.now(), workload.adaptation());
        }
        workload.set_used(tables.iter().map(bytes).sum());
    }
    let crowding = spare.iter().take_while(|_| workload.fullness() > ROOMY);
    crowding.map(|table| cx.tables.forget(table)).count()
}
