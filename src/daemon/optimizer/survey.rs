//! Lists the files of tables, and removes the layouts that should no longer exist.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Optimizer;
use crate::daemon::Budget;
use crate::daemon::ledger::table_id;
use crate::format::ColumnMap;
use crate::source::{FileId, Found, Stamp, read_range};
use crate::store::Summary;
use crate::workload::{Binding, Table, is_hidden, table_dir};

pub struct Survey {
    /// By table directory. One directory may hold several tables, and files of none.
    files: HashMap<String, Vec<Found>>,
    /// The budget, as a share of each file.
    pub share: f64,
}

impl Survey {
    pub fn files_near(&self, table: &Table) -> &[Found] {
        self.files.get(table.dir()).map_or(&[], Vec::as_slice)
    }
}

/// What is worth not finding out again.
#[derive(Default)]
pub struct Memory {
    /// The table of each version of a file that has been mapped, if it has one.
    tables: HashMap<FileId, (Stamp, Option<u64>)>,
    /// Files with a layout that have moved out of their table's directories.
    strays: Vec<PathBuf>,
    /// Files that could not be built for a plan, and when to try again, if ever.
    pub setbacks: HashMap<FileId, super::builds::Setback>,
}

/// An open file of a table.
pub struct Member {
    pub file: File,
    pub found: Found,
    pub map: Arc<ColumnMap>,
    pub binding: Arc<Binding>,
}

impl Optimizer<'_> {
    /// Lists the tables that are `due` a review or have a plan.
    pub(super) fn survey(&mut self, due: &[Arc<Table>]) -> Survey {
        let mut tables = self.server.workload.tables();
        tables.retain(|table| self.daemon.ledger.plan(table).is_some());
        tables.extend_from_slice(due);
        let mut files = HashMap::<String, Vec<Found>>::new();
        for (dir, found) in self.list(tables.iter().map(|table| table.dir().into()).collect()) {
            files.entry(dir).or_default().push(found);
        }

        let listed: HashSet<FileId> = files.values().flatten().map(|found| found.id).collect();
        self.memory.tables.retain(|id, _| listed.contains(id));
        self.memory.setbacks.retain(|id, _| listed.contains(id));
        self.server.visits.retain(|id, _| listed.contains(id) || self.server.store.has(*id));
        let bytes = files.values().flatten().map(|found| found.stamp.size as f64).sum();
        Survey { files, share: self.daemon.settings.budget.share_of(bytes) }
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
        self.server.source.walk(enter).filter_map(with_dir).collect()
    }

    /// Maps every file in `dirs`, or with none, in the whole source, so that their tables exist.
    pub(super) fn discover(&mut self, dirs: Option<HashSet<String>>) {
        let files: Vec<Found> = match dirs {
            Some(dirs) => self.list(dirs).into_iter().map(|(_, found)| found).collect(),
            None => self.server.source.walk(|dir| !dir.iter().any(is_hidden)).collect(),
        };
        for found in files.iter().filter(|found| table_dir(&found.path).is_some()) {
            if !self.daemon.orders.is_stopping() && self.known_table(found).is_none() {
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
        let map = source.map(&found, |bytes| read_range(&file, bytes)).ok();
        let bound = map.and_then(|map| Some((self.server.workload.bind(&found.path, &map)?, map)));
        let table = bound.as_ref().map(|(binding, _)| table_id(binding.table()));
        self.memory.tables.insert(found.id, (found.stamp, table));
        bound.map(|(binding, map)| Member { file, found, map, binding })
    }

    /// Deletes the layouts whose file is gone or changed, whose table has no plan, or which are
    /// over the budget.
    pub(super) fn tidy(&mut self, survey: &Survey) {
        let (store, source) = (&self.server.store, &self.server.source);
        let mut tables = self.server.workload.tables();
        tables.retain(|table| self.daemon.ledger.plan(table).is_some());
        let planned: HashSet<u64> = tables.iter().map(|table| table_id(table)).collect();
        let mut layouts = store.summaries();
        layouts
            .extract_if(.., |l| !planned.contains(&l.header.table))
            .for_each(|l| store.retire(l.id));

        let strays =
            self.memory.strays.iter().filter_map(|path| Some(source.open_file(path).ok()?.1));
        let mut strays: Vec<Found> = strays.collect();
        let stamp = |found: &Found| (found.id, found.stamp);
        let mut stamps: HashMap<_, _> =
            survey.files.values().flatten().chain(&strays).map(stamp).collect();
        let missing: HashSet<FileId> =
            layouts.iter().map(|l| l.id).filter(|id| !stamps.contains_key(id)).collect();
        if !missing.is_empty() {
            strays.extend(source.walk(|_| true).filter(|found| missing.contains(&found.id)));
            stamps.extend(strays.iter().map(stamp));
        }
        self.memory.strays =
            strays.into_iter().filter(|f| store.has(f.id)).map(|f| f.path).collect();

        // The most visited are the last to go when a total is exceeded.
        let visits =
            |layout: &Summary| self.server.visits.get(&layout.id).map_or(0, |visits| *visits);
        layouts.sort_by_cached_key(|layout| std::cmp::Reverse(visits(layout)));
        let mut total = 0;
        for Summary { id, header } in layouts {
            let fits = match self.daemon.settings.budget {
                _ if self.daemon.settings.observe => true,
                Budget::Share(share) => {
                    header.file_bytes() as f64 <= share * header.source.size as f64
                }
                Budget::Total(budget) => total + header.file_bytes() <= budget,
            };
            if fits && stamps.get(&id).is_some_and(|stamp| stamp.resembles(&header.source)) {
                total += header.file_bytes();
            } else {
                store.retire(id);
            }
        }
    }
}
