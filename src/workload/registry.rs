//! Sorts files into tables.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use super::{Adaptation, Binding, Learned, Seconds, Table};
use crate::cache::{BoundedCache, bounded};
use crate::format::ColumnMap;

/// The most tables that a mount learns about.
const MAX_TABLES: usize = 10_000;
/// The most tables in one directory.
const MAX_SCHEMAS: usize = 256;
const CACHED_BINDING_BYTES: usize = 16 << 20;

/// A pattern as `colfs patterns --json` prints it and `colfs optimize --workload` takes it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NamedPattern {
    pub table: String,
    pub columns: Vec<String>,
    pub weight: f64,
}

/// Every table under a mount.
pub struct Workload {
    adaptation: Adaptation,
    epoch: Instant,
    /// By directory.
    tables: RwLock<BTreeMap<String, Vec<Arc<Table>>>>,
    /// By directory and schema.
    bindings: BoundedCache<(String, u64), Arc<Binding>>,
}

impl Workload {
    pub fn new(adaptation: Adaptation) -> Self {
        let bindings = bounded(CACHED_BINDING_BYTES, |binding: &Arc<Binding>| binding.heap_bytes());
        Self { adaptation, epoch: Instant::now(), tables: RwLock::default(), bindings }
    }

    pub fn now(&self) -> Seconds {
        self.epoch.elapsed().as_secs_f64()
    }

    pub fn adaptation(&self) -> &Adaptation {
        &self.adaptation
    }

    pub fn tables(&self) -> Vec<Arc<Table>> {
        self.tables.read().values().flatten().cloned().collect()
    }

    /// Brings back a saved table.
    pub fn restore(&self, name: String, dir: String, learned: Learned) {
        let table = Table::new(name, dir.clone(), learned, self.adaptation);
        self.tables.write().entry(dir).or_default().push(Arc::new(table));
    }

    /// The table of the file at `path`. Files in staging directories have none.
    pub fn bind(&self, path: &Path, map: &ColumnMap) -> Option<Arc<Binding>> {
        let key = (table_dir(path)?, map.schema_hash());
        self.bindings.get(&key).or_else(|| {
            let binding =
                Arc::new(Binding::new(self.table_for(&key.0, map.columns())?, map.columns()));
            self.bindings.insert(key, binding.clone());
            Some(binding)
        })
    }

    /// Adds patterns that were learned elsewhere: all of them, or none if any has no table here.
    pub fn import(&self, patterns: &[NamedPattern]) -> Result<(), String> {
        let tables = self.tables();
        let resolve = |pattern: &NamedPattern| {
            if !(pattern.weight > 0.0 && pattern.weight < 1e15) || pattern.columns.is_empty() {
                return Err(format!(
                    "a pattern of {} has no columns or a bad weight",
                    pattern.table
                ));
            }
            // Mounts may number the schemas of one directory differently, so columns decide.
            let fits = |table: &&Arc<Table>| {
                pattern.table.strip_prefix(table.dir()).is_some_and(|suffix| {
                    (suffix.is_empty() || suffix.starts_with('#')) && table.admits(&pattern.columns)
                })
            };
            let best = tables.iter().filter(fits).min_by_key(|table| table.name() != pattern.table);
            best.ok_or_else(|| {
                format!("no table {} with a column {} is here", pattern.table, pattern.columns[0])
            })
        };
        let resolved = patterns.iter().map(resolve).collect::<Result<Vec<_>, _>>()?;
        for (table, pattern) in resolved.into_iter().zip(patterns) {
            let columns = table.intern(&pattern.columns).into_iter().collect();
            table.cache_mut().add(columns, pattern.weight, self.now(), &self.adaptation);
        }
        Ok(())
    }

    /// Every pattern, by table and then by falling weight.
    pub fn export(&self) -> Vec<NamedPattern> {
        let mut named = Vec::new();
        for table in self.tables() {
            let learned = table.learned();
            named.extend(learned.cache.reported().map(|pattern| NamedPattern {
                table: table.name().to_owned(),
                columns:
                    pattern.columns.iter().map(|&c| learned.columns[c as usize].clone()).collect(),
                weight: pattern.weight,
            }));
        }
        named.sort_by(|a, b| a.table.cmp(&b.table).then(b.weight.total_cmp(&a.weight)));
        named
    }

    fn table_for(&self, dir: &str, columns: &[String]) -> Option<Arc<Table>> {
        let mut tables = self.tables.write();
        if let Some(table) = tables.get(dir).into_iter().flatten().find(|t| t.admits(columns)) {
            return Some(table.clone());
        }
        let is_full = |tables: &BTreeMap<_, Vec<_>>| {
            tables.values().map(Vec::len).sum::<usize>() >= MAX_TABLES
        };
        if is_full(&tables) {
            let in_use = |table: &Arc<Table>| !table.learned().cache.patterns().is_empty();
            tables.values_mut().for_each(|siblings| siblings.retain(in_use));
            tables.retain(|_, siblings| !siblings.is_empty());
            self.bindings.clear();
        }
        if is_full(&tables) {
            return None;
        }
        let is_free =
            |name: &String| tables.get(dir).into_iter().flatten().all(|t| t.name() != name);
        let numbered = (2..=MAX_SCHEMAS).map(|number| format!("{dir}#{number}"));
        let name = [dir.to_owned()].into_iter().chain(numbered).find(is_free)?;
        let learned = Learned::default();
        let table = Arc::new(Table::new(name, dir.to_owned(), learned, self.adaptation));
        table.intern(columns);
        tables.entry(dir.to_owned()).or_default().push(table.clone());
        Some(table)
    }
}

/// Whether a directory is a `key=value` level of a partitioned table.
pub fn is_partition(name: &OsStr) -> bool {
    name.as_encoded_bytes().iter().skip(1).any(|&byte| byte == b'=')
}

/// Whether a directory is one that Hive makes inside a table for a transaction or a union.
fn is_hive_level(name: &OsStr) -> bool {
    let name = name.as_encoded_bytes();
    let numbered = |prefix: &str, digits: usize| {
        name.strip_prefix(prefix.as_bytes()).is_some_and(|rest| {
            rest.get(..digits).is_some_and(|first| first.iter().all(u8::is_ascii_digit))
                && rest.iter().all(|byte| byte.is_ascii_digit() || b"_v".contains(byte))
        })
    };
    numbered("base_", 7) || numbered("delta_", 7) || numbered("HIVE_UNION_SUBDIR_", 1)
}

/// Whether Hadoop's readers skip this name, as they do `_temporary` and `.hive-staging`.
pub fn is_hidden(name: &OsStr) -> bool {
    match name.as_encoded_bytes() {
        [b'.', ..] => true,
        [b'_', ..] => !is_partition(name),
        _ => false,
    }
}

/// The directory of the table that the file at `path` belongs to: its own, without partition
/// levels, or `.` at the top. `None` for a hidden file or one in a staging directory.
pub fn table_dir(path: &Path) -> Option<String> {
    if path.iter().any(is_hidden) {
        return None;
    }
    let levels = path.parent()?.iter().filter(|name| !is_partition(name) && !is_hive_level(name));
    let levels: Vec<_> = levels.map(OsStr::to_string_lossy).collect();
    Some(if levels.is_empty() { ".".into() } else { levels.join("/") })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn workload() -> Workload {
        Workload::new(Adaptation { lifetime: Duration::from_secs(60), threshold: 0.1 })
    }

    fn bind(workload: &Workload, path: &str, columns: &str) -> Arc<Binding> {
        let map = ColumnMap::new(columns.split(' ').map(Into::into).collect(), Vec::new(), 0..0);
        workload.bind(Path::new(path), &map).unwrap()
    }

    #[test]
    fn partitions_are_ignored_and_staging_has_no_table() {
        let dir = |path| table_dir(Path::new(path));
        assert_eq!(dir("db/t/day=1/_h=2/000000_0").unwrap(), "db/t");
        assert_eq!(dir("t/k=1/delta_0000002_0000002_0000/bucket_00000").unwrap(), "t");
        assert_eq!(dir("t/base_0000005_v0000012/bucket_00000").unwrap(), "t");
        assert_eq!(dir("db/base_2024/a").unwrap(), "db/base_2024");
        assert_eq!(dir("a.parquet").unwrap(), ".");
        assert_eq!(dir("t/_temporary/0/a.parquet"), None);
        assert_eq!(dir("t/.hive-staging_1/a"), None);
    }

    #[test]
    fn an_evolved_schema_shares_its_table_and_a_foreign_one_does_not() {
        let workload = workload();
        let old = bind(&workload, "t/k=1/a", "x y z");
        let new = bind(&workload, "t/k=2/b", "w z x y");
        assert_eq!((new.table().name(), new.id(2), new.id(0)), ("t", old.id(0), 3));
        assert_eq!(old.index(3), None);
        assert_eq!(bind(&workload, "t/c", "x p q r").table().name(), "t#2");
    }

    #[test]
    fn an_import_is_all_or_nothing() {
        let workload = workload();
        bind(&workload, "t/a", "x y z");
        let pattern = |table: &str, column: &str, weight| NamedPattern {
            table: table.into(),
            columns: vec![column.into()],
            weight,
        };
        for bad in [pattern("u", "x", 1.0), pattern("t", "q", 1.0), pattern("t", "x", -1.0)] {
            assert!(workload.import(&[pattern("t", "y", 2.0), bad]).is_err());
        }
        workload.import(&[pattern("t#2", "y", 2.0)]).unwrap();
        assert_eq!(workload.export(), [pattern("t", "y", 2.0)]);
    }
}
