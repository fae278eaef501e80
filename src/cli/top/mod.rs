//! `colfs top`: shows a mount's activity live, as lines of text or on a full screen (`screen`).

mod screen;

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::Serialize;

use super::output::{Output, print_lines};
use super::{positive, positive_duration};
use crate::daemon::{Client, Request};
use crate::daemon::{Overview, Status};
use crate::device::LinkStatus;
use crate::serve::Counters;

/// The heading is repeated after this many lines.
const PAGE_LINES: usize = 24;

/// Watch the device, the hottest columns and the builds. Without a terminal, print a line at a time
#[derive(clap::Args)]
pub(super) struct Args {
    mnt: PathBuf,
    /// The time between updates
    #[arg(long, default_value = "1s", value_parser = positive_duration, value_name = "TIME")]
    interval: Duration,
    /// Print this many lines, and stop
    #[arg(long, value_parser = positive, value_name = "N")]
    count: Option<usize>,
    #[command(flatten)]
    output: Output,
}

/// What happened in one interval.
#[derive(Serialize)]
struct Rates {
    per_second: Counters<f64>,
    /// Whether the reads and hits were weighed up from a sample of opens.
    estimated: bool,
    /// The kernel's figures for the source's device.
    kernel_reads_per_second: Option<f64>,
    kernel_bytes_per_second: Option<f64>,
    kernel_busy: Option<f64>,
    seek_ms: Option<f64>,
    /// Present if any filesystem of the mount is on a network.
    network: Option<NetworkRates>,
    files_optimized: usize,
    files_to_build: usize,
    /// Whether any of the source is on a device, rather than on a network.
    #[serde(skip)]
    has_device: bool,
}

/// What all network filesystems were asked in one interval.
#[derive(Serialize)]
struct NetworkRates {
    requests_per_second: f64,
    bytes_per_second: f64,
    under_way: u64,
    /// The mean time of the latest requests to the slowest.
    request_ms: Option<f64>,
}

impl NetworkRates {
    fn between(before: &Status, now: &Status, seconds: f64) -> Option<Self> {
        let links = |status: &Status| {
            Vec::from_iter(status.devices.iter().filter_map(|d| d.network.clone()))
        };
        let (before, now) = (links(before), links(now));
        let sum = |links: &[LinkStatus], count: fn(&LinkStatus) -> u64| {
            links.iter().map(count).sum::<u64>()
        };
        let rate = |count| sum(&now, count).saturating_sub(sum(&before, count)) as f64 / seconds;
        (!now.is_empty()).then(|| Self {
            requests_per_second: rate(|link| link.requests),
            bytes_per_second: rate(|link| link.bytes_fetched),
            under_way: sum(&now, |link| link.under_way),
            request_ms: now.iter().filter_map(|link| link.request_ms).reduce(f64::max),
        })
    }
}

fn per_second(now: &Counters, before: &Counters, seconds: f64) -> Counters<f64> {
    now.zip(before, |now, before| now.saturating_sub(*before) as f64 / seconds)
}

/// The device time without colfs over that with it, at these `rates`.
fn gain(rates: &Counters<f64>) -> Option<f64> {
    let with = rates.micros_reading + rates.micros_building;
    (with > 0.0).then(|| rates.micros_without / with)
}

/// The seconds between two statuses. The clock starts again after a crash.
fn seconds_between(before: &Status, now: &Status) -> f64 {
    let seconds = now.uptime_seconds - before.uptime_seconds;
    if seconds < 0.0 { now.uptime_seconds } else { seconds }.max(1e-6)
}

fn percent(part: f64, whole: f64) -> String {
    if whole > 0.0 { format!("{:.0}", 100.0 * part / whole) } else { "-".into() }
}

impl Rates {
    fn between(before: &Status, now: &Status) -> Self {
        let seconds = seconds_between(before, now);
        let kernel = now.devices[0].kernel.as_ref().zip(before.devices[0].kernel.as_ref());
        let rate = |now: u64, before| now.saturating_sub(before) as f64 / seconds;
        Self {
            per_second: per_second(&now.counters, &before.counters, seconds),
            estimated: now.estimated,
            kernel_reads_per_second: kernel.map(|(now, then)| rate(now.reads, then.reads)),
            kernel_bytes_per_second: kernel
                .map(|(now, then)| rate(now.read_bytes, then.read_bytes)),
            kernel_busy: kernel.map(|(now, then)| {
                ((now.busy_seconds - then.busy_seconds) / seconds).clamp(0.0, 1.0)
            }),
            seek_ms: now.devices[0].live.backward.map(|seek| seek.ms),
            network: NetworkRates::between(before, now, seconds),
            has_device: now.devices.iter().any(|it| it.role != "store" && it.network.is_none()),
            files_optimized: now.files_optimized,
            files_to_build: now.building.as_ref().map_or(0, |building| building.queued + 1),
        }
    }

    /// Each figure under its heading.
    fn cells(&self) -> Vec<(&'static str, String)> {
        let rates = &self.per_second;
        let number =
            |value: Option<f64>, places| value.map_or("-".into(), |v| format!("{v:.places$}"));
        let saved_micros = rates.micros_without - rates.micros_reading - rates.micros_building;
        let megabytes = |bytes: Option<f64>| number(bytes.map(|bytes| bytes / 1e6), 1);
        let reads = [
            ("reads/s", number(Some(rates.reads), 0)),
            ("hit%", percent(rates.cache_hits, rates.reads)),
        ];
        let network = self.network.iter().flat_map(|network| {
            [
                ("requests/s", number(Some(network.requests_per_second), 0)),
                ("fetched_MB/s", megabytes(Some(network.bytes_per_second))),
                ("under_way", network.under_way.to_string()),
                ("request_ms", number(network.request_ms, 1)),
            ]
        });
        let device = [
            ("seeks/s", number(Some(rates.seeks), 0)),
            ("dev_MB/s", megabytes(Some(rates.device_bytes))),
            ("seek_ms", number(self.seek_ms, 2)),
            ("used_MB/s", megabytes(Some(rates.bytes_prefetch_used))),
            ("waste_MB/s", megabytes(Some(rates.bytes_prefetch_wasted))),
            ("blk_r/s", number(self.kernel_reads_per_second, 0)),
            ("blk_MB/s", megabytes(self.kernel_bytes_per_second)),
            ("busy%", number(self.kernel_busy.map(|busy| 100.0 * busy), 0)),
            ("layouts", self.files_optimized.to_string()),
            ("to_build", self.files_to_build.to_string()),
            ("saved_ms/s", number(Some(saved_micros / 1e3), 0)),
            ("gain", number(gain(rates), 1)),
        ];
        reads
            .into_iter()
            .chain(network)
            .chain(device.into_iter().filter(|_| self.has_device))
            .collect()
    }

    /// A line of headings, and one of figures.
    fn lines(&self) -> [String; 2] {
        let padded = self.cells().into_iter().map(|(heading, figure)| {
            let width = heading.len();
            (heading, format!("{figure:>width$}"))
        });
        let (headings, figures): (Vec<_>, Vec<_>) = padded.unzip();
        [headings.join(" "), figures.join(" ")]
    }
}

impl Args {
    /// Shows the full screen on a terminal, and otherwise prints one line for each interval.
    pub(super) fn run(self) -> Result<()> {
        if io::stdout().is_terminal() && self.count.is_none() && !self.output.json {
            let request = Request::Overview { layouts: false };
            return screen::watch(self.interval, || {
                Client::call::<Overview>(&self.mnt, &request, |_| ())
            });
        }
        let status = || Client::call::<Status>(&self.mnt, &Request::Status, |_| ());
        let (mut before, mut started) = (status()?, Instant::now());
        for line in 0..self.count.unwrap_or(usize::MAX) {
            std::thread::sleep(self.interval.saturating_sub(started.elapsed()));
            started = Instant::now();
            let now = status()?;
            let rates = Rates::between(&before, &now);
            match self.output.json {
                true => print_lines(&[serde_json::to_string(&rates)?])?,
                false => print_lines(&rates.lines()[usize::from(line % PAGE_LINES > 0)..])?,
            }
            before = now;
        }
        Ok(())
    }
}
