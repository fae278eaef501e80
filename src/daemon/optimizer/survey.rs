//! Lists the files of tables.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use colfs_format::Unmapped;
use colfs_plan::Budget;
use colfs_system::is_gone;
use colfs_workload::{Binding, Table, is_hidden, table_dir};

use super::Optimizer;
use crate::daemon::ledger::table_id;
use crate::source::{FileId, FileMap, FileVersion, NO_ROOM_FOR_MAP, SourceFile, Unlisted};
use crate::store::in_place::Marker;
use crate::store::{Layout, Original};

/// A total budget is not handed out in full, or each new file would put every layout over its share.
pub const GROWTH_ROOM: f64 = 0.85;
const MAX_VISITED_FILES: usize = 500_000;

pub struct Survey {
    /// By table directory. One directory may hold several tables, and files of none.
    files: HashMap<String, Vec<SourceFile>>,
    /// The bytes of those files, by table directory.
    bytes: HashMap<String, f64>,
    /// Files that are there under several names.
    pub linked: HashSet<FileId>,
    /// Files that have been reordered in place.
    pub replaced: HashMap<FileId, Marker>,
    /// What could not be read, and may hide more files of these tables.
    pub unlisted: Vec<Unlisted>,
}

impl Survey {
    pub fn files(&self) -> impl Iterator<Item = &SourceFile> {
        self.files.values().flatten()
    }

    pub fn files_near(&self, table: &Table) -> &[SourceFile] {
        self.files_in(table.dir())
    }

    pub fn files_in(&self, dir: &str) -> &[SourceFile] {
        self.files.get(dir).map_or(&[], Vec::as_slice)
    }

    /// What could not be read, and may hide more files of `table`.
    pub fn unlisted_near(&self, table: &Table) -> impl Iterator<Item = &Unlisted> {
        let dirs = HashSet::from([table.dir().to_owned()]);
        self.unlisted
            .iter()
            .filter(move |unlisted| may_hide(&unlisted.path, &dirs, leads_to(&dirs)))
    }
}

/// Tells whether a directory is one of some table directories, or on the way to one.
pub fn leads_to(dirs: &HashSet<String>) -> impl Fn(&Path) -> bool + Clone {
    let ancestors = dirs.iter().flat_map(|dir| Path::new(dir).ancestors());
    let on_the_way: HashSet<_> = ancestors.filter_map(Path::to_str).chain(["."]).collect();
    move |dir| table_dir(&dir.join("file")).is_some_and(|dir| on_the_way.contains(&*dir))
}

/// Whether what is at `path`, be it a file or a directory, may belong to one of `dirs`.
fn may_hide(path: &Path, dirs: &HashSet<String>, leads_there: impl Fn(&Path) -> bool) -> bool {
    leads_there(path) || table_dir(path).is_some_and(|dir| dirs.contains(&dir))
}

/// Whether trying again later may get past an error, as it would not past a lack of rights.
pub fn may_pass(error: &io::Error) -> bool {
    error.kind() != io::ErrorKind::PermissionDenied
}

/// What is worth not finding out again.
#[derive(Default)]
pub struct Memory {
    /// The table of each version of a file that has been mapped, if it has one.
    tables: HashMap<FileId, (FileVersion, Option<u64>)>,
    /// For each version of a file that might have one.
    pub markers: HashMap<FileId, (FileVersion, Option<Marker>)>,
    /// Files with a layout that have moved out of their table's directories.
    pub strays: Vec<PathBuf>,
    /// Files with a layout that the last search could not rule out, and when to search again.
    pub unfound: Option<(HashSet<FileId>, Instant)>,
    /// What `status` lists as unreadable, until a walk has read it.
    unlisted: HashSet<PathBuf>,
    /// Files that could not be built for a plan, and when to try again, if ever.
    pub setbacks: HashMap<FileId, super::builds::Setback>,
}

/// An open file of a table.
pub struct Member {
    pub file: Arc<File>,
    pub found: SourceFile,
    pub map: Arc<FileMap>,
    pub binding: Arc<Binding>,
    /// The layout inside it, if it has been reordered in place.
    pub embedded: Option<Arc<Layout>>,
}

impl Member {
    pub fn original(&self) -> Original<'_> {
        Original::of(&self.file, self.found.version.size, self.embedded.as_deref())
    }
}

impl Optimizer<'_> {
    /// Lists the tables that are `due` a review or have a plan.
    pub(super) fn survey(&mut self, due: &[Arc<Table>]) -> Survey {
        let mut tables = [&self.planned(), due].concat();
        tables.extend(
            self.server
                .workload
                .tables()
                .into_iter()
                .filter(|t| self.daemon.ledger.course(t).to_restore),
        );
        let mut files = HashMap::<String, Vec<SourceFile>>::new();
        let (found, mut unlisted) =
            self.list(&tables.iter().map(|table| table.dir().into()).collect());
        for (dir, found) in found {
            files.entry(dir).or_default().push(found);
        }

        let mut listed = HashSet::new();
        let linked = files
            .values()
            .flatten()
            .map(|found| found.id)
            .filter(|&id| !listed.insert(id))
            .collect();
        self.memory.tables.retain(|id, _| listed.contains(id));
        self.memory.setbacks.retain(|id, _| listed.contains(id));
        if self.server.visits.len() > MAX_VISITED_FILES {
            self.server.visits.retain(|_, visits| {
                *visits /= 2;
                *visits > 0
            });
        }
        let size = |files: &[SourceFile]| files.iter().map(|found| found.version.size as f64).sum();
        let bytes = files.iter().map(|(dir, files)| (dir.clone(), size(files))).collect();
        let replaced = self.markers(files.values().flatten(), &mut unlisted);
        Survey { files, bytes, linked, replaced, unlisted }
    }

    pub(super) fn planned(&self) -> Vec<Arc<Table>> {
        let mut tables = self.server.workload.tables();
        tables.retain(|table| self.daemon.ledger.plan(table).is_some());
        tables
    }

    /// The share of each file that layouts are made for, if `rivals` get plans too.
    pub(super) fn share(&self, survey: &Survey, rivals: &[Arc<Table>]) -> f64 {
        match self.daemon.settings.budget {
            Budget::Share(share) => share,
            total @ Budget::Total(_) => {
                let tables = [&self.planned(), rivals].concat();
                let dirs: HashSet<&str> = tables.iter().map(|table| table.dir()).collect();
                GROWTH_ROOM
                    * total.share_of(dirs.iter().filter_map(|&dir| survey.bytes.get(dir)).sum())
            }
        }
    }

    /// Gives `each` the files under the directories that `enter` accepts. Reports and returns what
    /// could not be read, of that which `matters`.
    pub(super) fn walk(
        &mut self,
        enter: impl Fn(&Path) -> bool,
        matters: impl Fn(&Path) -> bool,
        mut each: impl FnMut(SourceFile),
    ) -> Vec<Unlisted> {
        let (source, mut unlisted) = (&self.server.source, Vec::new());
        for found in source.walk(&enter) {
            match found {
                Ok(found) if source.filter.admits(&found.path) => each(found),
                Err(error) if matters(&error.path) => unlisted.push(error),
                _ => {}
            }
        }
        self.memory.unlisted.retain(|path| {
            let is_read = matters(path) && unlisted.iter().all(|error| error.path != *path);
            if is_read {
                source.note_left_alone(path, None);
            }
            !is_read
        });
        for Unlisted { path, error } in &unlisted {
            self.memory.unlisted.insert(path.clone());
            self.report_unreadable(path, error);
        }
        unlisted
    }

    /// A lack of rights is no failure of the work, so only `status` hears of it.
    pub(super) fn report_unreadable(&mut self, path: &Path, error: &io::Error) {
        if !may_pass(error) {
            self.server.source.note_left_alone(path, Some(error.to_string()));
        } else if !is_gone(error) {
            self.report(path, error);
        }
    }

    /// The files of these table directories, each with the one that it is in.
    fn list(&mut self, dirs: &HashSet<String>) -> (Vec<(String, SourceFile)>, Vec<Unlisted>) {
        let (enter, mut files) = (leads_to(dirs), Vec::new());
        if dirs.is_empty() {
            return (files, Vec::new());
        }
        let add = |found: SourceFile| {
            files.extend(table_dir(&found.path).filter(|dir| dirs.contains(dir)).zip(Some(found)));
        };
        let unlisted = self.walk(&enter, |path| may_hide(path, dirs, &enter), add);
        (files, unlisted)
    }

    /// Maps every file in `dirs`, or with none, in the whole source, so that their tables exist.
    pub(super) fn discover(&mut self, dirs: Option<HashSet<String>>) {
        let mut files = Vec::new();
        let is_visible = |path: &Path| !path.iter().any(is_hidden);
        match dirs {
            Some(dirs) => files.extend(self.list(&dirs).0.into_iter().map(|(_, found)| found)),
            None => _ = self.walk(is_visible, is_visible, |found| files.push(found)),
        }
        for found in files.iter().filter(|found| is_visible(&found.path)) {
            if !self.daemon.orders.is_halted() && self.known_table(found).is_none() {
                self.open(found);
            }
        }
    }

    /// After tables have been forgotten, their files have to be sorted into tables again.
    pub(super) fn forget_tables_of_files(&mut self) {
        self.memory.tables.clear();
    }

    fn known_table(&self, found: &SourceFile) -> Option<Option<u64>> {
        self.memory
            .tables
            .get(&found.id)
            .filter(|(version, _)| *version == found.version)
            .map(|&(_, table)| table)
    }

    /// Whether the file is in `table`, as far as is known without reading it.
    pub(super) fn may_belong(&self, found: &SourceFile, table: &Table) -> bool {
        self.known_table(found).is_none_or(|known| known == Some(table_id(table)))
    }

    /// Opens and maps the file if it is in `table`.
    pub(super) fn member(&mut self, found: &SourceFile, table: &Table) -> Option<Member> {
        let member = self.may_belong(found, table).then(|| self.open(found))??;
        (member.binding.table().name() == table.name()).then_some(member)
    }

    fn open(&mut self, listed: &SourceFile) -> Option<Member> {
        self.try_open(listed)
            .inspect_err(|error| self.report_unreadable(&listed.path, error))
            .ok()?
    }

    fn try_open(&mut self, listed: &SourceFile) -> io::Result<Option<Member>> {
        let source = &self.server.source;
        let (file, found) = source.open_file(&listed.path)?;
        let file = Arc::new(file);
        let embedded = Marker::of_open(&file, &found.version)?
            .map(|marker| self.server.store.embedded(&file, (found.id, found.version), &marker))
            .transpose()?;
        let original = Original::of(&file, found.version.size, embedded.as_deref());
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
            self.memory.tables.insert(found.id, (found.version, None));
            return Ok(None);
        };
        let Some(binding) = self.server.bind(&found.path, &map) else { return Ok(None) };
        self.memory.tables.insert(found.id, (found.version, Some(table_id(binding.table()))));
        Ok(Some(Member { file, found, map, binding, embedded }))
    }
}
