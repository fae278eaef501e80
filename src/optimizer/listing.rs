//! Lists the files of tables.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use colfs_format::Unmapped;
use colfs_plan::Budget;
use colfs_system::is_gone;
use colfs_workload::{Binding, Table, folded, is_hidden};

use super::context::Context;
use super::demand::{Demand, forecast};
use super::policy::{GROWTH_ROOM, Mode};
use crate::source::{
    FileId, FileMap, FileVersion, LiveFiles, NO_ROOM_FOR_MAP, Source, SourceFile, Unlisted,
};
use crate::store::in_place::Marker;
use crate::store::{FileContent, Layout, TableId};

/// A total budget of less than this share of the files that are read is kept for the partitions that
/// are read most.
const TIGHT_SHARE: f64 = 0.2;

/// The files of some tables, as one walk of their directories found them.
pub(super) struct FileListing {
    /// By table directory. One directory may hold several tables, and files of none.
    files: HashMap<String, Vec<SourceFile>>,
    /// The files that are to have layouts if those pay, by table. Files are missing here if their
    /// table no longer lists them, or nobody reads their partition.
    demands: HashMap<TableId, HashMap<FileId, Demand>>,
    /// Files that were listed under several names (hard links).
    pub linked: HashSet<FileId>,
    /// Files that have been reordered in place.
    pub replaced: HashMap<FileId, Marker>,
    /// What could not be read, and may hide more files of these tables.
    pub unlisted: Vec<Unlisted>,
    /// The table directories in which the filter left out some file.
    filtered: HashSet<String>,
}

impl FileListing {
    /// The fraction of each file's size that the layouts of `table` may take, if `rivals` get plans
    /// too.
    pub(super) fn share(&self, cx: &Context, table: &Arc<Table>, rivals: &[Arc<Table>]) -> f64 {
        match cx.budget_of(table) {
            (budget, true) => self.share_among(budget, std::slice::from_ref(table)),
            (_, false) => self.common_share(cx, rivals),
        }
    }

    /// The same for each table that has a plan.
    pub(super) fn shares(&self, cx: &Context) -> HashMap<TableId, f64> {
        let common = self.common_share(cx, &[]);
        let share = |table: &Arc<Table>| {
            if cx.budget_of(table).1 { self.share(cx, table, &[]) } else { common }
        };
        cx.tables.planned().iter().map(|table| (TableId::of(table.name()), share(table))).collect()
    }

    fn common_share(&self, cx: &Context, rivals: &[Arc<Table>]) -> f64 {
        let mut tables = [&cx.tables.planned(), rivals].concat();
        tables.retain(|table| !cx.budget_of(table).1);
        self.share_among(cx.settings.budget, &tables)
    }

    fn share_among(&self, budget: Budget, tables: &[Arc<Table>]) -> f64 {
        if let Budget::Share(share) = budget {
            return share;
        }
        let wanted = tables.iter().flat_map(|table| self.wanted(table));
        let sizes: HashMap<_, _> =
            wanted.map(|(file, _)| (&file.path, file.version.size)).collect();
        GROWTH_ROOM * budget.share_of(sizes.values().sum::<u64>() as f64)
    }

    /// Whether `table` has files, and the filter admits none of them.
    pub(super) fn is_excluded(&self, table: &Table) -> bool {
        self.files_near(table).is_empty() && self.filtered.contains(table.dir())
    }

    /// Whether `table` was among those that were listed.
    pub(super) fn covers(&self, table: &Table) -> bool {
        self.demands.contains_key(&TableId::of(table.name()))
    }

    /// The files of `table` that are to have layouts if those pay.
    pub(super) fn wanted(
        &self,
        table: &Table,
    ) -> impl Iterator<Item = (&SourceFile, Demand)> + use<'_> {
        let demands = self.demands.get(&TableId::of(table.name()));
        self.files_near(table).iter().filter_map(move |file| Some((file, *demands?.get(&file.id)?)))
    }

    /// The files in the directory of `table` that are to have no layout for it.
    pub(super) fn unwanted(&self, table: &Table) -> impl Iterator<Item = FileId> + use<'_> {
        let demands = self.demands.get(&TableId::of(table.name()));
        let ids = self.files_near(table).iter().map(|file| file.id);
        ids.filter(move |id| demands.is_some_and(|demands| !demands.contains_key(id)))
    }

    /// Every listed file.
    pub(super) fn files(&self) -> impl Iterator<Item = &SourceFile> {
        self.files.values().flatten()
    }

    /// The files in a table's directory, which may include those of other tables.
    pub(super) fn files_near(&self, table: &Table) -> &[SourceFile] {
        self.files.get(table.dir()).map_or(&[], Vec::as_slice)
    }

    /// What could not be read, and may hide more files of `table`.
    pub(super) fn unlisted_near(&self, source: &Source, table: &Table) -> Vec<&Unlisted> {
        let dirs = HashSet::from([table.dir().to_owned()]);
        let leads_there = leads_to(source, &dirs);
        self.unlisted.iter().filter(|u| may_hide(source, &u.path, &dirs, &leads_there)).collect()
    }
}

/// Returns a test for whether a directory is in one of the table directories `dirs`, or is an
/// ancestor of one.
pub(super) fn leads_to(source: &Source, dirs: &HashSet<String>) -> impl Fn(&Path) -> bool + Clone {
    let ancestors = dirs.iter().flat_map(|dir| Path::new(dir).ancestors()).filter_map(Path::to_str);
    let on_the_way: HashSet<_> =
        ancestors.chain(["."]).flat_map(|dir| [dir.to_owned(), folded(dir)]).collect();
    move |dir| source.leads_to(dir, &on_the_way)
}

/// Whether what is at `path`, be it a file or a directory, may belong to one of `dirs`.
fn may_hide(
    source: &Source,
    path: &Path,
    dirs: &HashSet<String>,
    leads_there: impl Fn(&Path) -> bool,
) -> bool {
    leads_there(path) || source.place_of_file(path).is_some_and(|place| dirs.contains(&place.table))
}

/// Lists and opens the files of tables, caching each file's table and marker.
pub(super) struct Lister {
    cx: Arc<Context>,
    /// The table of each version of a file that has been mapped, if it has one.
    tables: HashMap<FileId, (FileVersion, Option<TableId>)>,
    /// The marker, if any, of each file version that could be a replacement.
    markers: HashMap<FileId, (FileVersion, Option<Marker>)>,
    /// What `status` lists as unreadable, until a walk has read it.
    unlisted: HashSet<PathBuf>,
    live: LiveFiles,
}

/// An open file of a table.
pub(super) struct TableFile {
    pub file: Arc<File>,
    pub found: SourceFile,
    pub map: Arc<FileMap>,
    pub binding: Arc<Binding>,
    /// The layout inside it, if it has been reordered in place.
    pub embedded: Option<Arc<Layout>>,
}

impl TableFile {
    /// The file's original bytes, even if it has been reordered in place.
    pub(crate) fn content(&self) -> FileContent<'_> {
        FileContent::of(&self.file, self.found.version.size, self.embedded.as_deref())
    }
}

impl Lister {
    /// A lister with empty caches.
    pub(super) fn new(cx: Arc<Context>) -> Self {
        let (tables, markers, unlisted, live) = Default::default();
        Self { cx, tables, markers, unlisted, live }
    }

    /// Lists the tables that are `due` a review, have a plan or are being restored.
    pub(crate) fn list(&mut self, due: &[Arc<Table>], mode: Mode) -> FileListing {
        let mut active =
            self.cx.tables.matching(|state| state.plan().is_some() || state.is_restoring());
        let is_remote = self.cx.remote_tables();
        active.retain(|table| !is_remote(table));
        let dirs = active.iter().chain(due).map(|table| table.dir().into()).collect();
        let mut files = HashMap::<String, Vec<SourceFile>>::new();
        let (found, mut unlisted) = self.files_in(&dirs);
        let mut filtered = HashSet::new();
        for (dir, found) in found {
            match self.cx.server.source.admits(&found.path) {
                true => files.entry(dir).or_default().push(found),
                false => _ = filtered.insert(dir),
            }
        }

        let mut listed = HashSet::new();
        let linked = files
            .values()
            .flatten()
            .map(|found| found.id)
            .filter(|&id| !listed.insert(id))
            .collect();
        self.tables.retain(|id, _| listed.contains(id));
        let replaced = self.markers(files.values().flatten(), &mut unlisted);
        let mut listing =
            FileListing { files, demands: HashMap::new(), linked, replaced, unlisted, filtered };
        self.live.expire();
        let forced = due.iter().map(|table| (table, mode == Mode::Forced));
        for (table, is_forced) in forced.chain(active.iter().map(|table| (table, false))) {
            if !listing.covers(table) {
                let demands = self.demands(table, &listing, is_forced);
                listing.demands.insert(TableId::of(table.name()), demands);
            }
        }
        listing
    }

    /// The demand for each file of `table` that is to have a layout if that pays.
    fn demands(
        &mut self,
        table: &Table,
        listing: &FileListing,
        is_forced: bool,
    ) -> HashMap<FileId, Demand> {
        let (mut files, server) = (self.files_of(table, listing), &self.cx.server);
        files.retain(|file| {
            let place = server.source.place_of_file(&file.path);
            place.is_some_and(|place| !self.live.is_dead(&server.source, &place, file))
        });
        let mut demands = forecast(server, table, &files);
        let bytes =
            files.iter().filter(|file| demands.contains_key(&file.id)).map(|f| f.version.size);
        let (budget, _) = self.cx.budget_of(table);
        if matches!(budget, Budget::Total(_))
            && budget.share_of(bytes.sum::<u64>() as f64) < TIGHT_SHARE
        {
            demands.retain(|_, demand| !demand.is_minor);
        }
        let is_forced = is_forced
            || self.cx.is_pinned(table)
            || self.cx.tables.plan(table).is_some_and(|plan| plan.forced);
        for file in files {
            let unread = Demand { cold_visits: 0.0, is_cold: true, is_minor: true };
            if is_forced {
                demands.entry(file.id).or_insert(unread).is_minor = false;
            } else if listing.replaced.contains_key(&file.id) {
                // It stays reordered, and so keeps its part of the budget.
                demands.entry(file.id).or_insert(unread);
            }
        }
        demands
    }

    /// The markers of those `files` that are reordered in place. Files whose marker cannot be read
    /// are added to `unlisted`.
    fn markers<'f>(
        &mut self,
        files: impl Iterator<Item = &'f SourceFile>,
        unlisted: &mut Vec<Unlisted>,
    ) -> HashMap<FileId, Marker> {
        let known = std::mem::take(&mut self.markers);
        for found in files.filter(|found| Marker::is_possible(&found.version)) {
            let read = || Marker::of(self.cx.server.source.resolve(&found.path)?, &found.version);
            let marker = match known.get(&found.id) {
                Some(&(version, marker)) if version == found.version => Ok(marker),
                _ => read(),
            };
            match marker {
                Ok(marker) => _ = self.markers.insert(found.id, (found.version, marker)),
                Err(error) if is_gone(&error) => {}
                Err(error) => {
                    self.cx.report_unreadable(&found.path, &error);
                    unlisted.push(Unlisted { path: found.path.clone(), error });
                }
            }
        }
        self.markers.iter().filter_map(|(&id, &(_, marker))| Some((id, marker?))).collect()
    }

    /// Calls `each` on the files under the directories that `enter` accepts. Reports and returns
    /// the unreadable paths that `matters` accepts.
    pub(crate) fn walk(
        &mut self,
        enter: impl Fn(&Path) -> bool,
        matters: impl Fn(&Path) -> bool,
        mut each: impl FnMut(SourceFile),
    ) -> Vec<Unlisted> {
        let (source, mut unlisted) = (&self.cx.server.source, Vec::new());
        for found in source.walk(&enter) {
            match found {
                Ok(found) => each(found),
                Err(error) if matters(&error.path) => unlisted.push(error),
                Err(_) => {}
            }
        }
        self.unlisted.retain(|path| {
            let is_read = matters(path) && unlisted.iter().all(|error| error.path != *path);
            if is_read {
                source.note_left_alone(path, None);
            }
            !is_read
        });
        for Unlisted { path, error } in &unlisted {
            self.unlisted.insert(path.clone());
            self.cx.report_unreadable(path, error);
        }
        unlisted
    }

    /// The files of these table directories, each with the one that it is in.
    fn files_in(&mut self, dirs: &HashSet<String>) -> (Vec<(String, SourceFile)>, Vec<Unlisted>) {
        let server = self.cx.server.clone();
        let (enter, mut files) = (leads_to(&server.source, dirs), Vec::new());
        if dirs.is_empty() {
            return (files, Vec::new());
        }
        let add = |found: SourceFile| {
            let place =
                server.source.place_of_file(&found.path).filter(|p| dirs.contains(&p.table));
            files.extend(place.map(|place| (place.table.clone(), found)));
        };
        let unlisted = self.walk(&enter, |path| may_hide(&server.source, path, dirs, &enter), add);
        (files, unlisted)
    }

    /// Maps every file in `dirs`, or with none, in the whole source, so that their tables exist.
    pub(super) fn discover(&mut self, dirs: Option<HashSet<String>>) {
        let mut files = Vec::new();
        let is_visible = |path: &Path| !path.iter().any(is_hidden);
        match dirs {
            Some(dirs) => files.extend(self.files_in(&dirs).0.into_iter().map(|(_, found)| found)),
            None => _ = self.walk(is_visible, is_visible, |found| files.push(found)),
        }
        let server = self.cx.server.clone();
        for found in files.iter().filter(|f| is_visible(&f.path) && server.source.admits(&f.path)) {
            if !self.cx.commands.is_halted() && self.known_table(found).is_none() {
                self.open(found);
            }
        }
    }

    /// Clears the cache of which table each file is in. Call it after tables have been forgotten.
    pub(super) fn forget_tables_of_files(&mut self) {
        self.tables.clear();
    }

    fn known_table(&self, found: &SourceFile) -> Option<Option<TableId>> {
        self.tables
            .get(&found.id)
            .filter(|(version, _)| *version == found.version)
            .map(|&(_, table)| table)
    }

    /// Whether the file is in `table`, as far as is known without reading it.
    pub(super) fn may_belong(&self, found: &SourceFile, table: &Table) -> bool {
        self.known_table(found).is_none_or(|known| known == Some(TableId::of(table.name())))
    }

    /// The listed files that may be in `table`.
    pub(super) fn files_of<'l>(
        &self,
        table: &Table,
        listing: &'l FileListing,
    ) -> Vec<&'l SourceFile> {
        listing.files_near(table).iter().filter(|file| self.may_belong(file, table)).collect()
    }

    /// Opens and maps the file if it is in `table`.
    pub(super) fn open_in(&mut self, found: &SourceFile, table: &Table) -> Option<TableFile> {
        let opened = self.may_belong(found, table).then(|| self.open(found))??;
        (opened.binding.table().name() == table.name()).then_some(opened)
    }

    fn open(&mut self, listed: &SourceFile) -> Option<TableFile> {
        self.try_open(listed)
            .inspect_err(|error| self.cx.report_unreadable(&listed.path, error))
            .ok()?
    }

    fn try_open(&mut self, listed: &SourceFile) -> io::Result<Option<TableFile>> {
        let source = &self.cx.server.source;
        let (file, found) = source.open_file(&listed.path)?;
        let file = Arc::new(file);
        let embedded = Marker::of_open(&file, &found.version)?
            .map(|marker| {
                self.cx.server.store.embedded((found.id, found.version), || marker.open(&file))
            })
            .transpose()?;
        let original = FileContent::of(&file, found.version.size, embedded.as_deref());
        let shown = SourceFile {
            version: FileVersion { size: original.size(), ..found.version },
            ..found.clone()
        };
        let map = match source.map(&shown, |bytes| original.read(bytes)) {
            Err(Unmapped::Unreadable(io::ErrorKind::OutOfMemory)) => {
                return Err(io::Error::other(NO_ROOM_FOR_MAP));
            }
            Err(why @ Unmapped::Unreadable(_)) => return Err(io::Error::other(why)),
            map => map.ok(),
        };
        let Some(map) = map else {
            self.tables.insert(found.id, (found.version, None));
            return Ok(None);
        };
        let place = source.place_of_file(&found.path);
        let binding = place.and_then(|place| self.cx.server.bind(&found, &place, &map));
        let Some(binding) = binding else { return Ok(None) };
        self.tables.insert(found.id, (found.version, Some(TableId::of(binding.table().name()))));
        Ok(Some(TableFile { file, found, map, binding, embedded }))
    }
}
