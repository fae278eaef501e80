//! Turns an access log into the schema and workload files of Rainbow, the column-ordering tool, or
//! into an I/O log that fio replays.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use colfs_workload::ColumnSet;
use colfs_workload::rainbow::{Column, Query};

use super::{OLDER, Record};

/// fio reads a name as one word of at most this many bytes.
const MAX_FIO_NAME: usize = 256;

/// Why an access log could not be read or exported.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ExportError {
    #[error("cannot read {}: {error}; check the path", path.display())]
    Unreadable { path: PathBuf, error: io::Error },
    #[error("{}, line {line}: not a record; give the file of --access-log", path.display())]
    Invalid { path: PathBuf, line: usize },
    #[error("the log has no reads of {0}")]
    Nothing(String),
    #[error("the log has several tables; choose one with --table: {}", .0.join(", "))]
    Ambiguous(Vec<String>),
    #[error("column {0:?} cannot be named in a workload file; use `colfs patterns --json`")]
    Unnameable(String),
}

/// What the log says about one table.
#[derive(Default)]
struct Table {
    schema: Vec<Column>,
    /// Each column's position in `schema`, by name.
    ids: HashMap<String, u32>,
    /// How many visits read each set of columns.
    visits: BTreeMap<ColumnSet, f64>,
}

/// The contents of an access log, loaded for export.
#[derive(Default)]
pub(crate) struct Export {
    tables: BTreeMap<String, Table>,
    /// Path, offset and length.
    reads: Vec<(String, u64, u64)>,
    /// How many lines were skipped because a kill or a full disk cut them short.
    pub torn: usize,
}

impl Export {
    /// Loads the log at `path`, starting with its rotated older file if there is one.
    pub(crate) fn read(path: &Path) -> Result<Self, ExportError> {
        let mut older = path.as_os_str().to_owned();
        older.push(OLDER);
        let mut export = Self::default();
        for path in [Path::new(&older)].into_iter().filter(|older| older.exists()).chain([path]) {
            let unreadable = |error| ExportError::Unreadable { path: path.into(), error };
            let mut file = BufReader::new(File::open(path).map_err(unreadable)?);
            for number in 1.. {
                let mut line = Vec::new();
                let mut rest = file.by_ref().take(colfs_system::MAX_INPUT_BYTES);
                if rest.read_until(b'\n', &mut line).map_err(unreadable)? == 0 {
                    break;
                }
                let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
                match serde_json::from_slice(line) {
                    Ok(record) => export.add(record),
                    Err(_) if line.is_empty() => {}
                    Err(error) if line.starts_with(b"{") && !error.is_data() => export.torn += 1,
                    Err(_) => return Err(ExportError::Invalid { path: path.into(), line: number }),
                }
            }
        }
        Ok(export)
    }

    fn add(&mut self, record: Record) {
        match record {
            Record::Read { path, offset, length, .. } => self.reads.push((path, offset, length)),
            Record::Schema { table, columns } => {
                let Table { schema, ids, .. } = self.tables.entry(table).or_default();
                for (name, bytes) in columns {
                    ids.entry(name).or_insert_with_key(|name| {
                        let (name, kind) = (name.clone(), "binary".into());
                        schema.push(Column { name, kind, bytes: bytes as f64 });
                        schema.len() as u32 - 1
                    });
                }
            }
            Record::Visit { table, columns, .. } => {
                let Table { ids, visits, .. } = self.tables.entry(table).or_default();
                let known: Option<_> = columns.iter().map(|name| ids.get(name).copied()).collect();
                known.into_iter().for_each(|columns| *visits.entry(columns).or_default() += 1.0);
            }
        }
    }

    /// The schema and the workload of `table`, or of the only one.
    pub(crate) fn rainbow(
        &self,
        table: Option<&str>,
    ) -> Result<(&[Column], Vec<Query>), ExportError> {
        let mut tables = self.tables.iter().filter(|(name, found)| {
            !found.visits.is_empty() && table.is_none_or(|table| table == *name)
        });
        let (_, Table { schema, visits, .. }) = match (tables.next(), tables.next()) {
            (Some(only), None) => only,
            (None, _) => return Err(ExportError::Nothing(table.unwrap_or("a table").into())),
            _ => return Err(ExportError::Ambiguous(self.tables.keys().cloned().collect())),
        };
        if let Some(column) = schema.iter().find(|column| !column.is_nameable()) {
            return Err(ExportError::Unnameable(column.name.clone()));
        }
        let query =
            |(columns, &weight): (&ColumnSet, _)| Query { weight, columns: columns.clone() };
        Ok((schema, visits.iter().map(query).collect()))
    }

    /// A version 2 fio iolog for the files under `root`, and the number of reads left out because
    /// fio cannot parse their file's name.
    pub(crate) fn fio(&self, root: &Path) -> Result<(String, usize), ExportError> {
        let named = self.reads.iter().map(|(path, offset, length)| {
            (root.join(path).to_string_lossy().into_owned(), offset, length)
        });
        let is_word = |name: &str| {
            let is_odd = |c: char| c.is_whitespace() || c == char::REPLACEMENT_CHARACTER;
            name.len() <= MAX_FIO_NAME && !name.contains(is_odd)
        };
        let reads: Vec<_> = named.filter(|(name, ..)| is_word(name)).collect();
        if reads.is_empty() {
            return Err(ExportError::Nothing("a file that fio can name".into()));
        }
        let files: BTreeSet<&String> = reads.iter().map(|(name, ..)| name).collect();
        let each = |verb: &str| files.iter().map(|name| format!("{name} {verb}\n")).collect();
        let lines =
            reads.iter().map(|(name, offset, length)| format!("{name} read {offset} {length}\n"));
        let parts: [String; 5] = [
            "fio version 2 iolog\n".into(),
            each("add"),
            each("open"),
            lines.collect(),
            each("close"),
        ];
        Ok((parts.concat(), self.reads.len() - reads.len()))
    }
}
