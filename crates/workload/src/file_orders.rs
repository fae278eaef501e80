//! Remembers the order in which queries took their files, to guess a running query's next ones.
//!
//! Engines order files by name, by size or by a manifest, but do so alike for each query. So an earlier
//! query is a better guide than a listing, and costs no call to the source.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use indexmap::IndexSet;

use super::file_scans::PATIENCE;
use super::{Process, Seconds};

/// The most files that are guessed and not yet read.
const MAX_AHEAD: usize = 32;
/// The most scans that are followed at once.
const MAX_RUNNING: usize = 8;
/// A scan of more files than this counts as several.
const MAX_LENGTH: usize = 2048;
/// The most orders that are remembered, and the most files in all of them.
const MAX_ORDERS: usize = 64;
const MAX_FILES: usize = 16_384;

/// Files, in the order that a query finished them.
type Order = IndexSet<Arc<Path>>;

/// A file of which a handle has read some columns in every row group.
pub struct FinishedFile<'a> {
    pub process: Process,
    pub path: &'a Path,
    /// The hash of its columns' names. Only files that agree in it make a scan.
    pub schema: u64,
    pub columns: BTreeSet<u32>,
    /// The memory that the handle's own requests took. It is zero if the cache had everything.
    pub memory: u64,
}

/// A file that a query is expected to read soon.
pub struct NextFile {
    pub path: Arc<Path>,
    pub columns: BTreeSet<u32>,
    /// Where to report the memory that prefetching it takes. This is dropped once the query has read
    /// the file, or is known to have ended.
    pub report: Weak<AtomicU64>,
}

/// One query's way through its files.
#[derive(Default)]
struct Scan {
    taken: Order,
    /// The columns that it read from its latest file, and when it finished that.
    columns: BTreeSet<u32>,
    last_file: Seconds,
    /// The guesses that have not come true yet, and how many have.
    guessed: HashMap<Arc<Path>, Arc<AtomicU64>>,
    hits: usize,
}

/// The running scans, by process and schema, and the orders of those that have ended.
#[derive(Default)]
pub struct FileOrders {
    running: HashMap<(Process, u64), Scan>,
    /// The latest first.
    past: VecDeque<Order>,
}

impl FileOrders {
    /// Notes a `file`, and returns the ones to prefetch now, as far as its scan's share of `room` goes.
    ///
    /// A scan has one open guess, and another for every two that came true. A wrong guess stays open, so
    /// a query that takes other files than the last wastes little.
    pub fn note_file(&mut self, file: FinishedFile, room: u64, now: Seconds) -> Vec<NextFile> {
        let Self { running, past } = self;
        let key = (file.process, file.schema);
        let has_ended = |other: &(Process, u64), scan: &mut Scan| {
            let starts_again = scan.taken.contains(file.path) || scan.taken.len() == MAX_LENGTH;
            now - scan.last_file > PATIENCE || (*other == key && starts_again)
        };
        running.extract_if(has_ended).for_each(|(_, scan)| remember(past, scan.taken));
        let scans = running.len() + usize::from(!running.contains_key(&key));
        if scans > MAX_RUNNING {
            return Vec::new();
        }

        let (scan, share) = (running.entry(key).or_default(), room / scans as u64);
        let guess = scan.guessed.remove(file.path);
        scan.hits += usize::from(guess.is_some());
        scan.taken.insert(file.path.into());
        // What only one of two files gave was probably a gap that the reader merged.
        let columns = &scan.columns & &file.columns;
        (scan.columns, scan.last_file) = (file.columns, now);

        // Where the cache had everything, opening the next files would only cost calls.
        let memory = file.memory + guess.map_or(0, |bytes| bytes.load(Relaxed));
        let fitting = share.checked_div(memory).filter(|_| !columns.is_empty()).unwrap_or(0);
        let allowed = MAX_AHEAD.min(1 + scan.hits / 2).min(fitting as usize);
        let following =
            past.iter().find_map(|order| Some(&order[order.get_index_of(file.path)?..]));
        let is_new =
            |path: &&Arc<Path>| !scan.taken.contains(*path) && !scan.guessed.contains_key(*path);
        let new = following.into_iter().flatten().filter(is_new);
        let paths = Vec::from_iter(new.take(allowed.saturating_sub(scan.guessed.len())).cloned());
        let guess = |path: Arc<Path>| {
            let report = Arc::downgrade(scan.guessed.entry(path.clone()).or_default());
            NextFile { path, columns: columns.clone(), report }
        };
        paths.into_iter().map(guess).collect()
    }
}

fn remember(past: &mut VecDeque<Order>, order: Order) {
    if order.len() > 1 {
        past.retain(|other| *other != order);
        past.push_front(order);
    }
    while past.len() > MAX_ORDERS || past.iter().map(Order::len).sum::<usize>() > MAX_FILES {
        past.pop_back();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Orders that have seen one query read `files`.
    fn after(files: impl IntoIterator<Item = u32>) -> (FileOrders, Seconds) {
        let mut state = Default::default();
        assert!(query(&mut state, files, 1).is_empty());
        state
    }

    /// Reads `files`, each of which needs `memory` bytes of a room of 100. Returns the guessed ones.
    fn query(
        (orders, now): &mut (FileOrders, Seconds),
        files: impl IntoIterator<Item = u32>,
        memory: u64,
    ) -> Vec<u32> {
        *now += 2.0 * PATIENCE;
        let read = |number: u32| {
            let (name, columns) = (number.to_string(), [0, 1 + number].into());
            let file = FinishedFile { process: 1, path: name.as_ref(), schema: 0, columns, memory };
            orders.note_file(file, 100, *now)
        };
        let number = |next: NextFile| {
            assert_eq!(next.columns, [0].into(), "the columns that its files have in common");
            next.path.to_str().unwrap().parse().unwrap()
        };
        files.into_iter().flat_map(read).map(number).collect()
    }

    #[test]
    fn a_query_is_expected_to_go_the_way_of_the_latest_one_that_had_its_file() {
        let state = &mut after([7, 3, 9, 1, 5]);
        assert_eq!(query(state, [7, 3, 9, 1, 5], 1), [9, 1, 5]);
        assert_eq!(query(state, [7, 3, 9], 1), [9, 1]);
        assert_eq!(query(state, [7, 3, 9], 1), [9], "the last one stopped there");
        assert_eq!(query(state, [7, 3, 9, 1, 5], 1), [9, 5]);
    }

    #[test]
    fn wrong_guesses_are_at_most_half_of_the_files_that_were_read() {
        let wasted = |files: Vec<u32>| {
            let guessed = query(&mut after(0..200), files.clone(), 1);
            guessed.iter().filter(|file| !files.contains(file)).count()
        };
        for length in 0..200 {
            assert!(wasted((0..length).collect()) <= MAX_AHEAD.min(length as usize / 2));
        }
        assert_eq!(wasted((0..100).collect()), MAX_AHEAD);
        assert_eq!(wasted((0..200).step_by(2).collect()), 1, "as on one of two workers");
    }

    #[test]
    fn guesses_keep_to_the_room_and_a_cached_table_gets_none() {
        assert_eq!(query(&mut after(0..200), 0..50, 25).last(), Some(&53));
        assert!(query(&mut after(0..200), 0..50, 101).is_empty());
        assert!(query(&mut after(0..200), 0..50, 0).is_empty());
    }

    #[test]
    fn scans_that_run_at_once_share_the_room() {
        let (mut orders, now) = after(0..200);
        let read = |(process, number): (Process, u32)| {
            let (name, columns) = (number.to_string(), [0].into());
            let file =
                FinishedFile { process, path: name.as_ref(), schema: 0, columns, memory: 10 };
            orders.note_file(file, 100, now + 2.0 * PATIENCE).len()
        };
        let guessed: usize = (0..50).flat_map(|n| [(2, n), (3, n)]).map(read).sum();
        assert_eq!(guessed, 2 * (48 + 5), "each has had 48 hits, and is five files ahead");
    }

    #[test]
    fn only_so_many_files_are_remembered() {
        let (orders, _) = after(0..2 * MAX_FILES as u32);
        assert_eq!(orders.past.iter().map(Order::len).sum::<usize>(), MAX_FILES);
    }
}
