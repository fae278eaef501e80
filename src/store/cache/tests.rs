//! Tests of the column cache.

use std::os::unix::fs::{FileExt, MetadataExt};

use colfs_format::PAGE;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tempfile::TempDir;

use super::entry::space;
use super::*;
use crate::source::{FileId, Time};
use crate::store::Store;

const THEN: Time = Time { seconds: 9, nanos: 0 };
const VERSION: FileVersion =
    FileVersion { inode: 1, size: 100 * PAGE - 7, mtime: THEN, ctime: THEN };

/// A store in `dir` whose cache has room for the tables of one file and for so many `pages`.
fn store(dir: &TempDir, pages: u64) -> Store {
    let store = Store::open(rustix::fs::CWD, &dir.path().join("store")).unwrap();
    let (budget, lifetime) = (Budget::Total((1 + pages) * PAGE), Duration::from_secs(3600));
    let settings = CacheSettings { budget, lifetime, is_frozen: false, memory: 1 << 20 };
    store.cache.start(settings, || Ok(0)).unwrap();
    store.set_min_free(Some(Budget::Total(0)));
    store
}

fn open(store: &Store, version: FileVersion, client: Client, is_alike: bool) -> CachedPages {
    let file =
        SourceFile { path: "t/a".into(), id: FileId { device: 0, inode: version.inode }, version };
    store.cache.open(&file, TableId(1), client, |_| Ok(is_alike)).unwrap()
}

fn pages(numbers: Range<u64>) -> Range<u64> {
    numbers.start * PAGE..VERSION.size.min(numbers.end * PAGE)
}

fn data(pages: &Range<u64>) -> Vec<u8> {
    pages.clone().map(|at| (at % 251) as u8).collect()
}

/// Reads as a handle does, and returns whether the cache had the pages.
fn read(cached: &CachedPages, numbers: Range<u64>) -> bool {
    let pages = pages(numbers);
    let (expected, mut buffer) = (data(&pages), vec![0; (pages.end - pages.start) as usize]);
    cached.note_read(&pages, |_| 1.0);
    let is_hit = cached.read(&pages, &mut buffer);
    assert!(!is_hit || buffer == expected);
    cached.offer(&pages, &expected);
    is_hit
}

fn entry_file(dir: &TempDir) -> std::path::PathBuf {
    let mut paths = dir.path().join("store").read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.find(|path| path.extension().is_some_and(|it| it == "cache")).unwrap()
}

#[test]
fn a_scan_leaves_hot_pages_alone_and_pages_that_come_again_displace_the_coldest() {
    let dir = tempfile::tempdir().unwrap();
    let cached = open(&store(&dir, 20), VERSION, Client::Kernel, true);
    assert_eq!([(); 4].map(|()| read(&cached, 0..10)), [false, true, true, true]);
    (1..10).for_each(|part| assert!(!read(&cached, 10 * part..10 * part + 10)));
    assert_eq!(cached.held(&pages(0..100)), [pages(0..20)]);
    assert_eq!([(); 2].map(|()| read(&cached, 90..100)), [false, true]);
    assert_eq!(cached.held(&pages(0..100)), [pages(0..10), pages(90..100)]);
}

#[test]
fn random_reads_get_the_right_bytes_within_the_budget_across_mounts() {
    let (dir, mut rng, mut hits) = (tempfile::tempdir().unwrap(), SmallRng::seed_from_u64(1), 0);
    for room in [30, 30, 12] {
        let store = store(&dir, room);
        store.cache.tend();
        let cached = open(&store, VERSION, Client::Kernel, true);
        for _ in 0..300 {
            let start = rng.random_range(0..10u64).pow(2);
            hits += u32::from(read(&cached, start..start + rng.random_range(1..6)));
            let held: u64 = cached.held(&pages(0..100)).iter().map(space).sum();
            assert!(held <= room * PAGE && store.cache.usage()[&TableId(1)].bytes >= held + PAGE);
        }
        // The filesystem may need a block to list the extents.
        assert!(entry_file(&dir).metadata().unwrap().blocks() * 512 <= (room + 2) * PAGE);
        store.close();
    }
    assert!(hits > 200, "{hits}");
}

#[test]
fn only_a_renumbered_file_with_the_same_bytes_keeps_its_pages() {
    let later = Time { seconds: 10, nanos: 0 };
    let renumbered = FileVersion { inode: 2, ..VERSION };
    let is_kept = |version, client, is_alike| {
        let dir = tempfile::tempdir().unwrap();
        let store = store(&dir, 20);
        read(&open(&store, VERSION, client, true), 0..1);
        read(&open(&store, version, client, is_alike), 0..1)
    };
    assert!(is_kept(VERSION, Client::Fuse, false) && is_kept(renumbered, Client::Fuse, true));
    assert!(
        !is_kept(renumbered, Client::Fuse, false) && !is_kept(renumbered, Client::Kernel, true)
    );
    assert!(!is_kept(FileVersion { ctime: later, ..renumbered }, Client::Fuse, true));
    assert!(!is_kept(FileVersion { mtime: later, ..renumbered }, Client::Fuse, true));
    assert!(!is_kept(FileVersion { size: 9 * PAGE, ..renumbered }, Client::Fuse, true));
}

#[test]
fn damage_anywhere_in_an_entry_costs_only_a_miss() {
    for at in [0, 30, 64, 1024, 3 * PAGE - 1] {
        let dir = tempfile::tempdir().unwrap();
        let first = store(&dir, 20);
        read(&open(&first, VERSION, Client::Kernel, true), 0..2);
        first.close();
        let file = std::fs::File::options().write(true).open(entry_file(&dir)).unwrap();
        file.write_all_at(&[0xfe], at).unwrap();
        let cached = open(&store(&dir, 20), VERSION, Client::Kernel, true);
        assert_eq!([(); 2].map(|()| read(&cached, 0..2)), [false, true], "at {at}");
    }
}
