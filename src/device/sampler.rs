//! Times some of the reads that a mount makes anyway.
//!
//! A seek can be timed only when nothing else is in the device's queue. So a sampled prefetch is
//! read one run at a time, each as its first page and then the rest, and a timing counts only if
//! the kernel's counters show no other I/O. That is slower, so sampling has a time budget.

use std::fs::File;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use colfs_format::PAGE;
use colfs_plan::SeekModel;
use colfs_system::{BlockDevice, bytes_requested};
use parking_lot::Mutex;

use super::arm::wait_for;
use super::extents::place_of;
use super::latencies::{Latencies, LiveLatencies};
use super::{Run, fetch};

/// The share of elapsed time that sampling may cost.
const SHARE: f64 = 0.02;
/// The most sampling time that can be saved up. A seek from one prefetch to the next is timed only
/// if both are sampled, so once the budget runs out, sampling pauses until a quarter of a burst has
/// built up again.
const BURST_MS: f64 = 1000.0;
/// Limits a burst to the time of this many seeks, where that is less than `BURST_MS`.
const BURST_SEEKS: f64 = 200.0;
/// The least charge for sampling a prefetch of a single run. It is otherwise charged one seek, so
/// that few of a busy reader's reads are slowed.
const LONE_RUN_MS: f64 = 0.3;
/// How long single runs go untimed once another read has come during one. Such a read spoils the
/// timing, and may take the head away between the run's two parts.
const CROWDED: Duration = Duration::from_secs(5);
/// A prefetch with more runs than this is not sampled.
const MAX_RUNS: usize = 64;
/// Only longer runs are used to measure bandwidth. The time of a shorter one says more about the
/// cost of a request.
const MIN_TRANSFER: u64 = 128 << 10;

/// Times some of one device's prefetches, so that its cost model can be corrected.
pub struct LatencySampler {
    /// The block device, if one was found. Its counters reveal other I/O during a timing.
    pub block: Option<BlockDevice>,
    /// Reads that went to the device untimed.
    passed: AtomicU64,
    turn: Mutex<SamplerState>,
    latencies: Mutex<Latencies>,
}

/// The state of sampling, locked by the one thread that is timing reads.
struct SamplerState {
    /// The device offset at which the last timed run ended, and the value of `noise` then.
    head: Option<(u64, u64)>,
    timed_bytes: u64,
    /// The time that sampling may still cost.
    credit_ms: f64,
    credited: Instant,
    /// Whether sampling is paused until enough credit has built up.
    resting: bool,
    /// When another read last came while a single run was timed.
    crowded: Option<Instant>,
}

impl SamplerState {
    fn has_credit(&mut self, model: &SeekModel) -> bool {
        let burst_ms = BURST_MS.min(BURST_SEEKS * model.access_ms());
        let since = std::mem::replace(&mut self.credited, Instant::now()).elapsed();
        self.credit_ms = burst_ms.min(self.credit_ms + SHARE * since.as_secs_f64() * 1e3);
        self.resting = self.credit_ms < if self.resting { burst_ms / 4.0 } else { 0.0 };
        !self.resting
    }
}

impl LatencySampler {
    /// A sampler with no timings yet and a full budget.
    pub fn new(block: Option<BlockDevice>) -> Self {
        let credited = Instant::now();
        let turn = SamplerState {
            head: None,
            timed_bytes: 0,
            credit_ms: BURST_MS,
            credited,
            resting: false,
            crowded: None,
        };
        Self { block, passed: AtomicU64::new(0), turn: turn.into(), latencies: Mutex::default() }
    }

    /// The medians of the latest timings.
    pub(crate) fn live(&self) -> LiveLatencies {
        self.latencies.lock().live()
    }

    /// Reads `runs` into the page cache and times them, or else does nothing and returns false.
    pub(crate) fn sample(&self, runs: &[Run], model: &SeekModel) -> bool {
        let suits = |turn: &SamplerState| match runs.len() {
            1 => turn.crowded.is_none_or(|when| when.elapsed() > CROWDED),
            count => count <= MAX_RUNS,
        };
        let turn = self.turn.try_lock().filter(|turn| suits(turn));
        let Some(mut turn) = turn.and_then(|mut turn| turn.has_credit(model).then_some(turn))
        else {
            self.note_untimed();
            return false;
        };
        let (started, passed) = (Instant::now(), self.passed.load(Relaxed));
        runs.iter().for_each(|(file, run)| self.time(&mut turn, file, run, model));
        turn.credit_ms -=
            if runs.len() == 1 { LONE_RUN_MS.max(model.access_ms()) } else { ms_since(started) };
        if runs.len() == 1 && self.passed.load(Relaxed) != passed {
            turn.crowded = Some(Instant::now());
        }
        true
    }

    /// Notes a read that goes to the device untimed.
    pub(crate) fn note_untimed(&self) {
        self.passed.fetch_add(1, Relaxed);
    }

    /// A counter that rises whenever the device is used for anything but a timed run.
    fn noise(&self, turn: &SamplerState) -> u64 {
        let counters = self.block.as_ref().and_then(BlockDevice::counters);
        let others =
            counters.map_or(0, |c| (c.read_bytes + c.written_bytes).wrapping_sub(turn.timed_bytes));
        others.wrapping_add(self.passed.load(Relaxed))
    }

    fn time(&self, turn: &mut SamplerState, file: &File, run: &Range<u64>, model: &SeekModel) {
        let place = place_of(file, run);
        let (before, requested) = (self.noise(turn), bytes_requested());
        let (first, rest) = (run.start..run.start + PAGE, run.start + PAGE..run.end);
        let [first_ms, rest_ms] = [&first, &rest].map(|bytes| {
            let started = Instant::now();
            if !bytes.is_empty() {
                fetch(file, bytes);
                wait_for(file, bytes);
            }
            ms_since(started) - model.request_ms
        });
        let bytes = bytes_requested() - requested;
        turn.timed_bytes += bytes;

        let head = turn.head.take();
        let is_clean = bytes == run.end - run.start && self.noise(turn) == before;
        let Some(place) = place.filter(|_| is_clean) else { return };
        turn.head = Some((place + bytes, before));
        let mut latencies = self.latencies.lock();
        if let Some((from, _)) = head.filter(|&(_, noise)| noise == before) {
            latencies.add_seek(from, place, (first_ms - model.transfer_ms(PAGE as f64)).max(0.0));
        }
        if bytes > MIN_TRANSFER && rest_ms > 0.0 {
            latencies.add_transfer(bytes - PAGE, rest_ms);
        }
    }
}

fn ms_since(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1e3
}
