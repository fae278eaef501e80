//! Fits a [`NetworkModel`] with about sixty reads of one file. It writes nothing.

use std::fs::File;
use std::io;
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
/// A source has blocks if a request of twice that size takes nearly a whole wait more.
const NEARLY: f64 = 0.8;
/// A source that answers within this many milliseconds is not worth the time of large reads.
const INSTANT_MS: f64 = 0.1;

/// The timings of one handle, in milliseconds.
struct Timings {
    page: f64,
    /// Reads that were made together on one handle.
    shared: f64,
    /// Requests of ascending sizes, up to the first that was too slow.
    sizes: Vec<(u64, f64)>,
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
    let mut timings = Timings { page: second_least(pages), shared, sizes: Vec::new() };

    let lengths = std::iter::successors(Some(REQUEST_SIZES[0]), |length| Some(2 * length));
    for length in lengths.take_while(|&length| length <= size.min(2 * REQUEST_SIZES[1])) {
        let is_slow = |ms| ms > SLACK * timings.page.max(INSTANT_MS);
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
    let mut model = timings.fit();
    model.has_blocks = model.has_blocks && has_blocks(lone[0], &model, anywhere)?;
    // The crowd comes last, since what the source reads ahead for it would slow any later read. Its
    // reads are each handle's first, and the lone one may also have waited for a connection.
    let parallelism = CROWD as f64 * first.min(2.0 * timings.page) / time(crowd, PAGE)?;
    model.parallelism = parallelism.clamp(1.0, CROWD as f64);
    if model.request_bytes <= size {
        let bytes = CROWD as f64 * model.request_bytes as f64;
        model.total_bytes_per_second = bytes * 1e3 / time(crowd, model.request_bytes)?;
    }
    Ok(model)
}

/// Whether the step in the times is really the end of a block. The kernel splits a large read, which
/// makes such a step on other sources too. Only blocks are quick within, and slow at their end.
fn has_blocks(
    file: &File,
    model: &NetworkModel,
    anywhere: impl Fn(u64) -> u64,
) -> io::Result<bool> {
    let waits_in_order = |length: u64, step: u64| {
        let (start, started) = (anywhere(length), Instant::now());
        for part in (start..start + length).step_by(step as usize) {
            read_aligned(file, &(part..part + step))?;
        }
        io::Result::Ok(started.elapsed().as_secs_f64() * 1e3 / model.first_byte_ms)
    };
    Ok(waits_in_order(SAMPLES as u64 * PAGE, PAGE)? < SAMPLES as f64 / 2.0
        && waits_in_order(2 * model.request_bytes, REQUEST_SIZES[0])? >= 1.0 + NEARLY)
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
                model.has_blocks = last.1 - good.1 >= NEARLY * self.page;
                model.bytes_per_second = rate(if model.has_blocks { good } else { last });
            }
        }
        model
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KIB: u64 = 1 << 10;

    fn fit(sizes: &[(u64, f64)]) -> (u64, bool, f64) {
        let model = Timings { page: 30.0, shared: 180.0, sizes: sizes.into() }.fit();
        assert_eq!((model.first_byte_ms, model.reads_in_turn), (30.0, true));
        (model.request_bytes / KIB, model.has_blocks, model.bytes_per_second)
    }

    #[test]
    fn a_step_in_the_times_shows_blocks_and_a_slope_shows_bandwidth() {
        assert_eq!(fit(&[(1024 * KIB, 40.0), (2048 * KIB, 50.0)]), (1024, false, 104_857_600.0));
        assert_eq!(fit(&[(256 * KIB, 34.0), (512 * KIB, 68.0)]), (256, true, 65_536_000.0));
        assert_eq!(fit(&[(128 * KIB, 130.0)]), (128, false, 1_310_720.0));
    }
}
