//! Lists the files of tables.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Optimizer;
use crate::daemon::Budget;
use crate::daemon::ledger::table_id;
use crate::format::{ColumnMap, Unmapped};
use crate::source::{FileId, Found, Stamp};
use crate::store::in_place::Marker;
use crate::store::{Layout, Original};
use crate::workload::{Binding, Table, is_hidden, table_dir};

/// A total budget is not handed out in full, or each new file would put every layout over its share.
pub const GROWTH_ROOM: f64 = 0.85;
const MAX_VISITED_FILES: usize = 500_000;

pub struct Survey {
    /// By table directory. One directory may hold several tables, and files of none.
    files: HashMap<String, Vec<Found>>,
    /// The bytes of those files, by table directory.
    bytes: HashMap<String, f64>,
    /// Files that are there under several names.
    pub linked: HashSet<FileId>,
    /// Files that have been reordered in place.
    pub replaced: HashMap<FileId, Marker>,
    /// [`crate::source::Source::listing_errors`] beforehand.
    pub errors: u64,
}

impl Survey {
    pub fn files(&self) -> impl Iterator<Item = &Found> {
        self.files.values().flatten()
    }

    pub fn files_near(&self, table: &Table) -> &[Found] {
        self.files.get(table.dir()).map_or(&[], Vec::as_slice)
    }
}

/// What is worth not finding out again.
#[derive(Default)]
pub struct Memory {
    /// The table of each version of a file that has been mapped, if it has one.
    tables: HashMap<FileId, (Stamp, Option<u64>)>,
    /// For each version of a file that might have one.
    pub markers: HashMap<FileId, (Stamp, Option<Marker>)>,
    /// Files with a layout that have moved out of their table's directories.
    pub strays: Vec<PathBuf>,
    /// Files that could not be built for a plan, and when to try again, if ever.
    pub setbacks: HashMap<FileId, super::builds::Setback>,
}

/// An open file of a table.
pub struct Member {
    pub file: File,
    pub found: Found,
    pub map: Arc<ColumnMap>,
    pub binding: Arc<Binding>,
    /// The layout inside it, if it has been reordered in place.
    pub embedded: Option<Arc<Layout>>,
}

impl Member {
    pub fn original(&self) -> Original<'_> {
        Original::of(&self.file, self.found.stamp.size, self.embedded.as_deref())
    }
}

impl Optimizer<'_> {
    /// Lists the tables that are `due` a review or have a plan.
    pub(super) fn survey(&mut self, due: &[Arc<Table>]) -> Survey {
        let errors = self.server.source.listing_errors();
        let mut tables = [&self.planned(), due].concat();
        tables.extend(
            self.server
                .workload
                .tables()
                .into_iter()
                .filter(|t| self.daemon.ledger.course(t).to_restore),
        );
        let mut files = HashMap::<String, Vec<Found>>::new();
        for (dir, found) in self.list(tables.iter().map(|table| table.dir().into()).collect()) {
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
        let size = |files: &[Found]| files.iter().map(|found| found.stamp.size as f64).sum();
        let bytes = files.iter().map(|(dir, files)| (dir.clone(), size(files))).collect();
        let replaced = self.markers(files.values().flatten());
        Survey { files, bytes, linked, replaced, errors }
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

    /// The files of these table directories, each with the one that it is in.
    fn list(&self, dirs: HashSet<String>) -> Vec<(String, Found)> {
        if dirs.is_empty() {
            return Vec::new();
        }
        let ancestors = dirs.iter().flat_map(|dir| Path::new(dir).ancestors());
        let on_the_way: HashSet<_> = ancestors.filter_map(Path::to_str).chain(["."]).collect();
        let enter =
            |dir: &Path| table_dir(&dir.join("file")).is_some_and(|dir| on_the_way.contains(&*dir));
        let with_dir =
            |found: Found| Some((table_dir(&found.path).filter(|dir| dirs.contains(dir))?, found));
        let source = &self.server.source;
        source
            .walk(enter)
            .filter(|found| source.filter.admits(&found.path))
            .filter_map(with_dir)
            .collect()
    }

    /// Maps every file in `dirs`, or with none, in the whole source, so that their tables exist.
    pub(super) fn discover(&mut self, dirs: Option<HashSet<String>>) {
        let files: Vec<Found> = match dirs {
            Some(dirs) => self.list(dirs).into_iter().map(|(_, found)| found).collect(),
            None => self.server.source.walk(|dir| !dir.iter().any(is_hidden)).collect(),
        };
        for found in files
            .iter()
            .filter(|f| table_dir(&f.path).is_some() && self.server.source.filter.admits(&f.path))
        {
            if !self.daemon.orders.is_halted() && self.known_table(found).is_none() {
                self.open(found);
            }
        }
    }

    fn known_table(&self, found: &Found) -> Option<Option<u64>> {
        self.memory
            .tables
            .get(&found.id)
            .filter(|(stamp, _)| *stamp == found.stamp)
            .map(|&(_, table)| table)
    }

    /// Whether the file is in `table`, as far as is known without reading it.
    pub(super) fn may_belong(&self, found: &Found, table: &Table) -> bool {
        self.known_table(found).is_none_or(|known| known == Some(table_id(table)))
    }

    /// Opens and maps the file if it is in `table`.
    pub(super) fn member(&mut self, found: &Found, table: &Table) -> Option<Member> {
        let member = self.may_belong(found, table).then(|| self.open(found))??;
        (member.binding.table().name() == table.name()).then_some(member)
    }

    fn open(&mut self, listed: &Found) -> Option<Member> {
        let source = &self.server.source;
        let opened = source.open_file(&listed.path);
        let refused =
            |error: &std::io::Error| source.note_left_alone(&listed.path, Some(error.to_string()));
        let (file, found) = opened.inspect_err(refused).ok()?;
        let marker = Marker::of(&file, &found.stamp).inspect_err(refused).ok()?;
        let embedded =
            marker.map(|m| self.server.store.embedded(&file, (found.id, found.stamp), &m));
        let embedded = embedded.transpose().inspect_err(refused).ok()?;
        let original = Original::of(&file, found.stamp.size, embedded.as_deref());
        let shown =
            Found { stamp: Stamp { size: original.size(), ..found.stamp }, ..found.clone() };
        let map = match source.map(&shown, |bytes| original.read(bytes)) {
            Err(Unmapped::Unreadable(_)) => return None,
            map => map.ok(),
        };
        let bound = map.and_then(|map| Some((self.server.bind(&found.path, &map)?, map)));
        let table = bound.as_ref().map(|(binding, _)| table_id(binding.table()));
        self.memory.tables.insert(found.id, (found.stamp, table));
        bound.map(|(binding, map)| Member { file, found, map, binding, embedded })
    }
}
