//! Follows each process from file to file of a table, to tell a query of many small files from
//! queries of one each, and to predict how many more files it will take.
//!
//! The engines open a query's next file while the last is open, or right after. So a process that has
//! had none of the table's files open for a moment, a *pause*, may have begun another query.

use std::collections::{HashMap, VecDeque};

use super::{FileKey, Process, Seconds};

/// A process with no file open for longer than this has paused.
const PAUSE: Seconds = 0.025;
/// A process that takes no new file for this long has finished.
pub(crate) const PATIENCE: Seconds = 2.0;
/// A reader that pauses after each file is taken for a scan once it has done so this often.
const SLOW_SCAN_PAUSES: usize = 16;
/// Some readers open a file several times. One of this many latest files starts no new scan.
const REOPENED: usize = 8;
/// A scan that is longer than all the recent ones is expected to go on for this many times its length.
const GROWTH: usize = 16;
/// How many recent lengths are kept.
const LENGTHS: usize = 4;
/// The most processes that are followed, and the most files that are remembered of each.
const MAX_PROCESSES: usize = 64;
const MAX_FILES: usize = 4096;

/// How far a query goes with a file. It may read every footer, and the columns of only one file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Footer,
    Columns,
}

impl Stage {
    /// How many files without a pause make a scan. A query of one file may first read another's
    /// footer, for the schema.
    fn min_streak(self) -> usize {
        match self {
            Self::Footer => 3,
            Self::Columns => 2,
        }
    }
}

/// The files that one query has taken to one stage.
#[derive(Debug, Default)]
struct Progress {
    length: usize,
    /// The latest files, each with the length that it brought the scan to.
    files: HashMap<FileKey, usize>,
    /// The files since the last pause.
    streak: usize,
    pauses: usize,
}

/// What one process is doing in the table.
#[derive(Debug, Default)]
struct Running {
    open_handles: usize,
    last_close: Seconds,
    last_file: Seconds,
    stages: [Progress; 2],
}

/// The processes that are going through one table's small files.
#[derive(Debug, Default)]
pub struct FileScans {
    running: HashMap<Process, Running>,
    /// For each stage, how many files the latest scans took.
    lengths: [VecDeque<usize>; 2],
}

impl FileScans {
    /// Notes a handle's first read. It has to be followed by `close`.
    pub fn open(&mut self, process: Process, now: Seconds) {
        self.expire(now);
        if self.running.len() < MAX_PROCESSES || self.running.contains_key(&process) {
            let running = self.running.entry(process).or_default();
            if running.open_handles == 0 && now - running.last_close > PAUSE {
                running.stages.iter_mut().for_each(|progress| progress.streak = 0);
            }
            (running.open_handles, running.last_file) = (running.open_handles + 1, now);
        }
    }

    /// Notes that a handle has taken its `file` to a `stage`.
    pub fn advance(&mut self, process: Process, file: FileKey, stage: Stage, now: Seconds) {
        if !self.running.contains_key(&process) {
            self.open(process, now);
        }
        let Some(running) = self.running.get_mut(&process) else { return };
        let (progress, recent) =
            (&mut running.stages[stage as usize], REOPENED + running.open_handles);
        running.last_file = now;
        match progress.files.get(&file) {
            Some(at) if progress.streak > 0 && progress.length - at < recent => return,
            Some(_) => remember(&mut self.lengths, stage, std::mem::take(progress).length),
            None if progress.files.len() == MAX_FILES => progress.files.clear(),
            None => {}
        }
        progress.pauses += usize::from(progress.streak == 0);
        (progress.length, progress.streak) = (progress.length + 1, progress.streak + 1);
        progress.files.insert(file, progress.length);
    }

    /// Notes that a handle has been closed.
    pub fn close(&mut self, process: Process, now: Seconds) {
        if let Some(running) = self.running.get_mut(&process) {
            (running.open_handles, running.last_close) =
                (running.open_handles.saturating_sub(1), now);
        }
    }

    /// Ends the scans of the processes that have finished.
    pub(crate) fn expire(&mut self, now: Seconds) {
        for (_, ended) in self.running.extract_if(|_, running| now - running.last_file > PATIENCE) {
            for stage in [Stage::Footer, Stage::Columns] {
                remember(&mut self.lengths, stage, ended.stages[stage as usize].length);
            }
        }
    }

    /// How many files the scan of `process` has taken to this `stage`.
    pub(crate) fn length(&self, process: Process, stage: Stage) -> usize {
        self.running.get(&process).map_or(0, |running| running.stages[stage as usize].length)
    }

    /// Whether the scan of `process` has lately taken `file` to this `stage`.
    pub fn has_taken(&self, process: Process, file: FileKey, stage: Stage) -> bool {
        self.running
            .get(&process)
            .is_some_and(|r| r.stages[stage as usize].files.contains_key(&file))
    }

    /// If `process` is scanning, how many other files it may be reading now, and how many more it is
    /// expected to take: as many as the shortest recent scan that came this far.
    pub fn outlook(&self, process: Process, stage: Stage) -> Option<(usize, usize)> {
        let running = self.running.get(&process)?;
        let Progress { length, streak, pauses, .. } = running.stages[stage as usize];
        if streak < stage.min_streak() && pauses <= SLOW_SCAN_PAUSES {
            return None;
        }
        let rests = self.lengths[stage as usize].iter().filter_map(|past| past.checked_sub(length));
        let others = running.open_handles.min(length).saturating_sub(1);
        Some((others, rests.min().unwrap_or(GROWTH * length))).filter(|(now, more)| now + more > 1)
    }

    /// Whether `process` has lately paused. Only the order of its files then tells a slow scan from
    /// queries of one file each.
    pub fn is_slow(&self, process: Process, stage: Stage) -> bool {
        self.running
            .get(&process)
            .is_none_or(|r| r.stages[stage as usize].streak < stage.min_streak())
    }

    /// About how much heap memory it holds.
    pub(crate) fn heap_bytes(&self) -> usize {
        let stages = self.running.values().flat_map(|running| &running.stages);
        self.running.capacity() * size_of::<Running>()
            + stages.map(|p| p.files.capacity() * size_of::<(FileKey, usize)>()).sum::<usize>()
    }
}

fn remember(lengths: &mut [VecDeque<usize>; 2], stage: Stage, length: usize) {
    if length >= stage.min_streak() {
        lengths[stage as usize].truncate(LENGTHS - 1);
        lengths[stage as usize].push_front(length);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads `files` one at a time, `gap` seconds apart. Returns how many more were expected at each.
    fn scan(
        (scans, now): &mut (FileScans, Seconds),
        files: impl IntoIterator<Item = u64>,
        gap: Seconds,
    ) -> Vec<usize> {
        let read = |file| {
            *now += gap;
            scans.open(1, *now);
            scans.advance(1, FileKey(file), Stage::Columns, *now);
            let expected = scans.outlook(1, Stage::Columns).map_or(0, |(_, more)| more);
            scans.close(1, *now);
            expected
        };
        files.into_iter().map(read).collect()
    }

    #[test]
    fn a_scan_shows_at_its_second_file_and_is_expected_to_last_as_earlier_ones_did() {
        let state = &mut Default::default();
        assert_eq!(scan(state, 0..100, 0.001)[..3], [0, 32, 48]);
        assert_eq!(scan(state, 0..3, 0.001), [0, 98, 97]);
        state.1 += 0.1;
        assert_eq!(scan(state, 0..5, 0.001), [0, 0, 0, 96, 95], "the last one stopped at three");
    }

    #[test]
    fn queries_of_one_file_each_are_no_scan_even_right_after_one() {
        let state = &mut Default::default();
        scan(state, 0..50, 0.001);
        assert_eq!(scan(state, [70, 49, 3, 4, 5, 90], 0.1), [0; 6]);
        assert_eq!(scan(state, [90; 20], 0.001), [0; 20]);
    }

    #[test]
    fn a_reader_that_pauses_after_each_file_is_recognised_in_the_end() {
        let expected = scan(&mut Default::default(), 0..20, 0.5);
        assert_eq!(expected.iter().position(|&more| more > 0), Some(SLOW_SCAN_PAUSES));
    }
}
