//! Fits a [`SeekModel`] by timing direct reads at known distances.
//!
//! Each round takes one sample of everything, and the model takes the medians, so a disturbance
//! spoils a few samples of each distance rather than all samples of one.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use colfs_format::PAGE;
use colfs_plan::{Curve, SeekModel};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, RngExt, SeedableRng};
use rustix::fs::{AtFlags, Mode, OFlags, fstatfs, openat, unlinkat};
use serde::Serialize;

use super::extents::{Extent, written_extents};
use super::{DirectReader, IoGate, ONE_REQUEST};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
/// The forward seek distances that are timed. Each becomes a point on the model's curve.
const GAPS: [u64; 10] = [
    16 * KIB,
    64 * KIB,
    256 * KIB,
    512 * KIB,
    MIB,
    2 * MIB,
    4 * MIB,
    16 * MIB,
    128 * MIB,
    MIB << 10,
];
/// The distance of the backward seek that is timed.
const BACKWARD: u64 = 8 * MIB;
/// The reads that are issued together to see how many the device serves at once.
const PARALLEL_READS: usize = 8;
/// The length of the read that measures bandwidth.
const TRANSFER: u64 = 4 * MIB;
/// Existing files are used if they hold this much; a scratch file is this large.
const ENOUGH: u64 = 64 * MIB;
/// The most existing files that a probe reads.
const MAX_FILES: usize = 16;
/// The fewest and the most rounds. Between these, the time budget decides.
const ROUNDS: std::ops::RangeInclusive<usize> = 3..=41;
/// The `statfs` magic numbers of tmpfs and ramfs, which have no device to measure.
const MEMORY_FILESYSTEMS: [u32; 2] = [0x0102_1994, 0x8584_58f6];

/// The result of a probe: a fitted model, and how it was measured.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Probe {
    #[serde(flatten)]
    pub model: SeekModel,
    /// Samples behind each figure.
    pub samples: usize,
    /// Whether distances are those on the device, rather than offsets in a file.
    pub physical_distances: bool,
    /// Whether a scratch file was read, because the existing files were too small.
    pub scratch_file: bool,
}

/// Why a device could not be measured.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ProbeError {
    #[error(
        "the page cache cannot be bypassed here, so seeks cannot be measured; \
         probe a directory on a disk, or give a model with --seek-model"
    )]
    /// The filesystem is in memory or has no direct I/O.
    Cached,
    #[error(
        "there are no large files to read, and a 64 MiB scratch file cannot be written ({0}); \
         probe a writable directory on the same device"
    )]
    /// A scratch file was needed and could not be written.
    NoScratch(io::Error),
    /// Reading failed, or the files gave too few samples to fit a model.
    #[error("reading failed ({0}); check the device")]
    Io(#[from] io::Error),
}

/// Measures the device under `dir` for about `budget` of device time, by reading `files`, or a
/// scratch file in `dir` if they are too small.
pub(crate) fn probe(
    dir: BorrowedFd,
    files: impl IntoIterator<Item = File>,
    budget: Duration,
    io_gate: &IoGate,
) -> Result<Probe, ProbeError> {
    if MEMORY_FILESYSTEMS.contains(&(fstatfs(dir).map_err(io::Error::from)?.f_type as u32)) {
        return Err(ProbeError::Cached);
    }
    let mut rng = SmallRng::seed_from_u64(rand::random());
    let mut surface = Surface::of(files)?;
    let scratch_file = surface.extents.iter().map(|(_, e)| e.length).sum::<u64>() < ENOUGH;
    if scratch_file {
        surface = Surface::of([scratch(dir, &mut rng).map_err(ProbeError::NoScratch)?])?;
    }

    let mut samples = Samples::default();
    let (mut rounds, mut spent) = (0, Duration::ZERO);
    while rounds < *ROUNDS.start() || (rounds < *ROUNDS.end() && spent < budget) {
        let took = io_gate.alone(|| {
            let started = Instant::now();
            samples.take_round(&surface, &mut rng).map(|()| started.elapsed())
        })?;
        if io_gate.is_busy() {
            std::thread::sleep(took);
        }
        (rounds, spent) = (rounds + 1, spent + took);
    }
    let model = samples.fit().ok_or_else(|| io::Error::other("the files are too fragmented"))?;
    Ok(Probe { model, samples: rounds, physical_distances: surface.physical, scratch_file })
}

/// Creates an unlinked file to probe. It is written in full with incompressible bytes, because a
/// read of a hole or a preallocation never reaches the device.
fn scratch(dir: BorrowedFd, rng: &mut SmallRng) -> io::Result<File> {
    let name = format!(".colfs-probe-{:016x}.tmp", rng.next_u64());
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut file = File::from(openat(dir, &name, flags, Mode::RUSR | Mode::WUSR)?);
    unlinkat(dir, &name, AtFlags::empty())?;
    let mut block = vec![0; MIB as usize];
    for _ in 0..ENOUGH / MIB {
        rng.fill_bytes(&mut block);
        file.write_all(&block)?;
    }
    file.sync_data()?;
    colfs_system::evict(&file);
    Ok(file)
}

/// The parts of the device that can be read through files.
struct Surface {
    readers: Vec<DirectReader>,
    /// With the index of its reader, by ascending physical offset.
    extents: Vec<(usize, Extent)>,
    physical: bool,
}

impl Surface {
    fn of(files: impl IntoIterator<Item = File>) -> Result<Self, ProbeError> {
        let mut surface = Self { readers: Vec::new(), extents: Vec::new(), physical: true };
        let large = files.into_iter().filter_map(|file| {
            let size = file.metadata().ok().filter(|meta| meta.is_file())?.len();
            (size >= BACKWARD).then_some((file, size))
        });
        for (file, size) in large.take(MAX_FILES) {
            let extents = written_extents(&file).unwrap_or_else(|| {
                surface.physical = false;
                // Files are set too far apart for any sample to span two.
                vec![Extent::new(0, (surface.readers.len() as u64) << 50, size)]
            });
            for mut extent in extents {
                extent.length = extent.length.min(size.saturating_sub(extent.logical));
                surface.extents.push((surface.readers.len(), extent));
            }
            surface.readers.push(DirectReader::open(&file).map_err(|e| match e.kind() {
                io::ErrorKind::InvalidInput => ProbeError::Cached,
                _ => ProbeError::Io(e),
            })?);
        }
        surface.extents.retain(|(_, extent)| extent.length >= PAGE);
        surface.extents.sort_by_key(|(_, extent)| extent.physical);
        Ok(surface)
    }

    /// The reader and file offset that reach `length` bytes at a place on the device.
    fn locate(&self, at: u64, length: u64) -> Option<(usize, u64)> {
        let index = self.extents.partition_point(|(_, e)| e.physical <= at).checked_sub(1)?;
        let (reader, extent) = self.extents[index];
        let inside = at - extent.physical;
        (inside + length <= extent.length).then_some((reader, extent.logical + inside))
    }

    fn anywhere(&self, rng: &mut SmallRng) -> Option<u64> {
        let (_, extent) = self.extents.choose_weighted(rng, |(_, extent)| extent.length).ok()?;
        Some(extent.physical + rng.random_range(0..extent.length / PAGE) * PAGE)
    }

    /// Times [`PARALLEL_READS`] reads of random pages, issued together.
    fn sample_crowd(&self, rng: &mut SmallRng) -> io::Result<f64> {
        let places: Vec<_> =
            (0..PARALLEL_READS).filter_map(|_| self.locate(self.anywhere(rng)?, PAGE)).collect();
        let started = Instant::now();
        std::thread::scope(|scope| {
            let read = |&(reader, at): &(usize, u64)| {
                scope.spawn(move || self.readers[reader].time(&(at..at + PAGE)))
            };
            let threads: Vec<_> = places.iter().map(read).collect();
            threads
                .into_iter()
                .filter_map(|thread| thread.join().ok())
                .try_for_each(|read| read.map(drop))
        })?;
        Ok(started.elapsed().as_secs_f64() * 1e3)
    }

    /// Reads a page at a random place, then times a read of `length` bytes `gap` past its end.
    fn sample(&self, gap: i64, length: u64, rng: &mut SmallRng) -> io::Result<Option<f64>> {
        let pair = (0..200).find_map(|_| {
            let from = self.anywhere(rng)?;
            self.locate(from, PAGE).zip(self.locate((from + PAGE).checked_add_signed(gap)?, length))
        });
        let Some(((first, from), (second, to))) = pair else { return Ok(None) };
        self.readers[first].time(&(from..from + PAGE))?;
        self.readers[second].time(&(to..to + length)).map(Some)
    }
}

/// The timings in milliseconds of each kind of read, gathered over all rounds.
#[derive(Default)]
struct Samples {
    adjacent: Vec<f64>,
    transfer: Vec<f64>,
    backward: Vec<f64>,
    crowd: Vec<f64>,
    forward: [Vec<f64>; GAPS.len()],
}

impl Samples {
    fn take_round(&mut self, surface: &Surface, rng: &mut SmallRng) -> io::Result<()> {
        self.backward.extend(surface.sample(-(BACKWARD as i64), PAGE, rng)?);
        self.crowd.push(surface.sample_crowd(rng)?);
        self.adjacent.extend(surface.sample(0, PAGE, rng)?);
        self.transfer.extend(surface.sample(0, TRANSFER, rng)?);
        for (samples, gap) in self.forward.iter_mut().zip(GAPS) {
            samples.extend(surface.sample(gap as i64, PAGE, rng)?);
        }
        Ok(())
    }

    fn fit(mut self) -> Option<SeekModel> {
        // The time of a read with no seek is subtracted from every other figure. A busy processor
        // can only inflate it, so take its lower quartile rather than its median.
        let adjacent = quantile(&mut self.adjacent, 4)?;
        let transfer = median(&mut self.transfer)?;
        let requests = TRANSFER / ONE_REQUEST;
        let moving = (transfer - requests as f64 * adjacent).max(transfer / 4.0);
        let bytes_per_ms = (TRANSFER - requests * PAGE) as f64 / moving;
        let seek = |samples: &mut Vec<f64>| median(samples).map(|ms| (ms - adjacent).max(0.0));
        let points = GAPS.iter().zip(&mut self.forward);
        let points = points.filter_map(|(&gap, samples)| Some((gap as f64, seek(samples)?)));
        let backward_ms = seek(&mut self.backward)?;
        Some(SeekModel {
            request_ms: (adjacent - PAGE as f64 / bytes_per_ms).max(0.0),
            bytes_per_second: bytes_per_ms * 1e3,
            backward_ms,
            parallelism: (PARALLEL_READS as f64 * (adjacent + backward_ms)
                / median(&mut self.crowd)?)
            .max(1.0),
            forward: Curve::Points(points.collect()),
            network: None,
        })
    }
}

fn median(samples: &mut [f64]) -> Option<f64> {
    quantile(samples, 2)
}

/// The `1 / parts` quantile of `samples`: the median for 2, the lower quartile for 4.
fn quantile(samples: &mut [f64], parts: usize) -> Option<f64> {
    samples.sort_by(f64::total_cmp);
    samples.get(samples.len() / parts).copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fit_separates_request_seek_and_transfer_and_ignores_outliers() {
        let ms = |seek: f64, bytes: u64| 0.25 + seek + bytes as f64 / 131_072.0;
        let noisy = |ms: f64| vec![ms, 500.0, ms];
        let mut samples = Samples {
            adjacent: noisy(ms(0.0, PAGE)),
            transfer: noisy(8.0 * ms(0.0, ONE_REQUEST)),
            backward: noisy(ms(6.0, PAGE)),
            crowd: noisy(2.0 * ms(6.0, PAGE)),
            ..Samples::default()
        };
        samples.forward[4] = noisy(ms(5.0, PAGE));
        let expected = SeekModel {
            request_ms: 0.25,
            bytes_per_second: 131_072e3,
            backward_ms: 6.0,
            parallelism: 4.0,
            network: None,
            forward: Curve::Points(vec![(MIB as f64, 5.0)]),
        };
        assert_eq!(samples.fit(), Some(expected));
    }
}
