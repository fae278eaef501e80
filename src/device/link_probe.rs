//! Fits a [`NetworkModel`] with about sixty reads of one file. It writes nothing.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::time::Instant;

use colfs_format::PAGE;
use colfs_plan::{NetworkModel, REQUEST_SIZES};

use super::link::{open_direct, read_aligned};

/// The requests that are made together.
const CROWD: usize = 16;
/// The requests that are made together on one handle.
const SHARING: usize = 6;
/// The reads of one page that are timed.
const SAMPLES: usize = 4;
/// A request is of a good size while it takes at most this many times as long as the smallest.
const SLACK: f64 = 1.5;
/// How often the end of a supposed block is timed.
const CROSSINGS: usize = 3;
/// A read that takes over this share of the time to the first byte has made a request of its own.
const WAITED: f64 = 0.4;
/// A source that answers within this many milliseconds is not worth the time of large reads.
const INSTANT_MS: f64 = 0.1;

/// The timings of one handle, in milliseconds.
struct Timings {
    page: f64,
    /// Reads that were made together on one handle.
    shared: f64,
    /// Requests of ascending sizes, up to the first that was too slow.
    sizes: Vec<(u64, f64)>,
    /// Reads of the last page in the largest good request, and of the page after it.
    crossings: Vec<[f64; 2]>,
}

/// Measures the filesystem that holds `file`.
pub(crate) fn probe_link(file: &File) -> io::Result<NetworkModel> {
    let size = file.metadata()?.len();
    if size < PAGE {
        return Err(io::Error::other("there is no file to read yet"));
    }
    let anywhere = |length: u64| rand::random_range(0..=(size - length) / PAGE) * PAGE;
    let time = |handles: &[&File], length: u64| {
        let read = |handle: &File| {
            let start = anywhere(length);
            read_aligned(handle, &(start..start + length))
        };
        let started = Instant::now();
        std::thread::scope(|scope| {
            let others = handles[1..].iter().map(|handle| scope.spawn(|| read(handle)));
            let others = Vec::from_iter(others);
            read(handles[0])?;
            others.into_iter().flat_map(|other| other.join()).try_for_each(|read| read.map(drop))
        })?;
        io::Result::Ok(started.elapsed().as_secs_f64() * 1e3)
    };
    // Each request has a handle of its own, since rclone serves those of one handle in turn.
    let handles = (0..=CROWD).map(|_| open_direct(file)).collect::<io::Result<Vec<_>>>()?;
    let handles = Vec::from_iter(&handles);
    let (lone, crowd) = handles.split_at(1);
    let first = time(lone, PAGE)?;
    let pages = (0..SAMPLES).map(|_| time(lone, PAGE)).collect::<io::Result<Vec<_>>>()?;
    let shared = time(&[lone[0]; SHARING], PAGE)?;
    let page = second_least(pages);
    let mut timings = Timings { page, shared, sizes: Vec::new(), crossings: Vec::new() };

    let lengths = std::iter::successors(Some(REQUEST_SIZES[0]), |length| Some(2 * length));
    for length in lengths.take_while(|&length| length <= size.min(2 * REQUEST_SIZES[1])) {
        let is_slow = |ms| ms > SLACK * page.max(INSTANT_MS);
        // A slow one is tried again, since a disturbance would otherwise set the size for good.
        let ms = match time(lone, length)? {
            ms if is_slow(ms) => ms.min(time(lone, length)?),
            ms => ms,
        };
        timings.sizes.push((length, ms));
        if is_slow(ms) {
            break;
        }
    }
    if let [.., (good, _), _] = timings.sizes[..] {
        let cross = |_| time_crossing(lone[0], anywhere(good + PAGE), good);
        timings.crossings = (0..CROSSINGS).map(cross).collect::<io::Result<_>>()?;
    }
    let mut model = timings.fit();
    // The crowd comes last, since what the source reads ahead for it would slow any later read. Its
    // reads are each handle's first, and the lone one may also have waited for a connection.
    let parallelism = CROWD as f64 * first.min(2.0 * page) / time(crowd, PAGE)?;
    model.parallelism = parallelism.clamp(1.0, CROWD as f64);
    if model.request_bytes <= size {
        let bytes = CROWD as f64 * model.request_bytes as f64;
        model.total_bytes_per_second = bytes * 1e3 / time(crowd, model.request_bytes)?;
    }
    Ok(model)
}

/// Reads on from `start`, and times the page on each side of the end of `length` bytes.
fn time_crossing(file: &File, start: u64, length: u64) -> io::Result<[f64; 2]> {
    let time = |bytes: Range<u64>| {
        let started = Instant::now();
        read_aligned(file, &bytes).map(|_| started.elapsed().as_secs_f64() * 1e3)
    };
    let end = start + length;
    time(start..end - PAGE)?;
    Ok([time(end - PAGE..end)?, time(end..end + PAGE)?])
}

/// A disturbance can only add time, while a cache beneath may have answered the quickest read.
fn second_least(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[1]
}

impl Timings {
    /// The model, but for what a crowd shows. What the file was too small to show stays as assumed.
    fn fit(&self) -> NetworkModel {
        let mut model = NetworkModel {
            first_byte_ms: self.page,
            reads_in_turn: self.shared > self.page * SHARING as f64 / 2.0,
            ..NetworkModel::OBJECT_STORE
        };
        let rate =
            |&(length, ms): &(u64, f64)| length as f64 * 1e3 / (ms - self.page).max(ms / 20.0);
        match &self.sizes[..] {
            // The file was too small for any request to be slow.
            [] => {}
            [only] if only.1 <= SLACK * self.page => {}
            [only] => (model.request_bytes, model.bytes_per_second) = (only.0, rate(only)),
            [.., good, last] => {
                model.request_bytes = good.0;
                model.has_blocks = self.has_blocks();
                model.bytes_per_second = rate(if model.has_blocks { good } else { last });
            }
        }
        model
    }

    /// Only a source of blocks is quick up to a block's end and slow just past it. One quick read shows
    /// that a page needs no request, while a slow one may have met a busy machine.
    fn has_blocks(&self) -> bool {
        let waits = |side: usize| self.crossings.iter().all(|ms| ms[side] > WAITED * self.page);
        !waits(0) && waits(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KIB: u64 = 1 << 10;

    const BLOCKS: &[[f64; 2]] = &[[0.1, 30.0]];
    const STREAM: &[[f64; 2]] = &[[0.1, 0.1]];

    fn fit(sizes: &[(u64, f64)], crossings: &[[f64; 2]]) -> (u64, bool, f64) {
        let (sizes, crossings) = (sizes.into(), crossings.into());
        let model = Timings { page: 30.0, shared: 180.0, sizes, crossings }.fit();
        assert_eq!((model.first_byte_ms, model.reads_in_turn), (30.0, true));
        (model.request_bytes / KIB, model.has_blocks, model.bytes_per_second)
    }

    #[test]
    fn the_bandwidth_leaves_out_the_wait_for_a_second_block() {
        let (slope, step) =
            ([(1024 * KIB, 40.0), (2048 * KIB, 50.0)], [(256 * KIB, 34.0), (512 * KIB, 68.0)]);
        assert_eq!(fit(&slope, STREAM), (1024, false, 104_857_600.0));
        assert_eq!(fit(&step, BLOCKS), (256, true, 65_536_000.0));
        assert_eq!(fit(&[(128 * KIB, 130.0)], &[]), (128, false, 1_310_720.0));
    }

    #[test]
    fn reads_that_a_busy_machine_delayed_neither_hide_blocks_nor_feign_them() {
        let has_blocks = |crossings| fit(&[(256 * KIB, 44.0), (512 * KIB, 66.0)], crossings).1;
        assert!(has_blocks(&[[25.0, 31.0], [4.0, 55.0], [40.0, 30.0]]));
        assert!(!has_blocks(&[[0.1, 35.0], [0.1, 28.0], [9.0, 3.0]]), "a stream");
        assert!(!has_blocks(&[[30.0, 70.0], [45.0, 60.0], [31.0, 52.0]]), "each read is a request");
    }
}
