//! Which source files have entries in the cache, and how much space each takes.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use rustix::fs::OFlags;
use tracing::warn;
use twox_hash::XxHash3_128;

use super::entry::{Entry, Header, overhead, space};
use crate::store::disk::StoreDir;

const SUFFIX: &str = ".cache";

/// Names an entry by the path of its source file, which unlike its inode number outlasts a remount.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Key(u128);

impl Key {
    /// The key for a path from the source's root.
    pub(super) fn of(path: &Path) -> Self {
        Self(XxHash3_128::oneshot(path.as_os_str().as_encoded_bytes()))
    }

    /// The key of a file in the store, or `None` if that is no entry.
    pub(super) fn named(name: &str) -> Option<Self> {
        u128::from_str_radix(name.strip_suffix(SUFFIX)?, 16).ok().map(Self)
    }

    fn name(self) -> String {
        format!("{:032x}{SUFFIX}", self.0)
    }
}

/// What is kept in memory of an entry, whether or not it is open.
pub(super) struct Record {
    pub header: Header,
    /// The space that it takes, with its tables.
    pub bytes: u64,
    pub last_used: SystemTime,
    /// When its source file was last looked for, though nobody read it.
    pub last_found: SystemTime,
    open: Weak<Entry>,
}

/// Every entry of the cache. All changes to their files go through it, so that it keeps their sum.
pub(super) struct Index {
    pub disk: Arc<StoreDir>,
    pub records: HashMap<Key, Record>,
    /// The space that all entries take.
    pub bytes: u64,
    /// The size of all their source files.
    pub source_bytes: u64,
    /// When this process last made an entry.
    pub last_created: SystemTime,
}

impl Index {
    /// An index of no entries.
    pub(super) fn new(disk: Arc<StoreDir>) -> Self {
        Self {
            disk,
            records: HashMap::new(),
            bytes: 0,
            source_bytes: 0,
            last_created: SystemTime::UNIX_EPOCH,
        }
    }

    /// Adds an entry that an earlier process made. One that cannot be read is deleted.
    pub(super) fn load(&mut self, key: Key) {
        let read = |file: std::fs::File| {
            let (header, stat) = (Header::read(&file)?, file.metadata()?);
            let (bytes, last_used) = (stat.blocks() * 512, stat.modified()?);
            Ok(Record { header, bytes, last_used, last_found: last_used, open: Weak::new() })
        };
        match self.disk.open(&key.name(), OFlags::RDONLY).and_then(read) {
            Ok(record) => self.insert(key, record),
            Err(error) => self.give_up(key, &error),
        }
    }

    fn insert(&mut self, key: Key, record: Record) {
        self.bytes += record.bytes;
        self.source_bytes += record.header.source.size;
        self.records.insert(key, record);
    }

    /// Makes a new, empty entry for a `key` that has none.
    pub(super) fn create(&mut self, key: Key, header: Header) -> Option<Arc<Entry>> {
        let created = Entry::create(&self.disk, &key.name(), &header);
        let entry = Arc::new(created.inspect_err(|error| self.give_up(key, error)).ok()?);
        let (bytes, open) = (overhead(header.source.size), Arc::downgrade(&entry));
        self.last_created = SystemTime::now();
        let (last_used, last_found) = (self.last_created, self.last_created);
        self.insert(key, Record { header, bytes, last_used, last_found, open });
        Some(entry)
    }

    /// The entry for `key`, opened if nobody has it open.
    pub(super) fn open(&mut self, key: Key) -> Option<Arc<Entry>> {
        let record = self.records.get_mut(&key)?;
        if let Some(entry) = record.open.upgrade() {
            return Some(entry);
        }
        match Entry::open(&self.disk, &key.name(), record.header.source.size).map(Arc::new) {
            Ok(entry) => {
                record.open = Arc::downgrade(&entry);
                Some(entry)
            }
            Err(error) => {
                if colfs_system::is_gone(&error) {
                    self.remove(key);
                }
                None
            }
        }
    }

    /// Whether `entry` is still the one for `key`.
    pub(super) fn has(&self, key: Key, entry: &Arc<Entry>) -> bool {
        self.records.get(&key).is_some_and(|record| record.open.as_ptr() == Arc::as_ptr(entry))
    }

    /// Notes that an entry has grown or shrunk by so many bytes.
    pub(super) fn resize(&mut self, key: Key, change: i64) {
        if let Some(record) = self.records.get_mut(&key) {
            self.bytes -= record.bytes;
            record.bytes = record.bytes.saturating_add_signed(change);
            self.bytes += record.bytes;
        }
    }

    /// Gives up `pages`, all of which the `entry` for `key` holds.
    pub(super) fn evict(&mut self, key: Key, entry: &Entry, pages: &Range<u64>) -> io::Result<()> {
        self.resize(key, -(space(pages) as i64));
        entry.evict(&self.disk, pages)
    }

    /// Deletes an entry. Those who have it open can still read it.
    pub(super) fn remove(&mut self, key: Key) {
        if let Some(record) = self.records.remove(&key) {
            self.bytes -= record.bytes;
            self.source_bytes -= record.header.source.size;
        }
        if let Err(error) = self.disk.remove(&key.name()) {
            warn!(file = key.name(), %error, "cannot delete a file of the cache");
        }
    }

    /// Deletes an entry that could not be read or written.
    pub(super) fn give_up(&mut self, key: Key, error: &io::Error) {
        warn!(file = key.name(), %error, "gave up a file of the cache; the source serves its bytes");
        self.remove(key);
    }
}
