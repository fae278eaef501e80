//! The results of a benchmark.

use std::fmt;

use serde::Serialize;

use super::Device;
use super::Engine;
use super::breakdown::Breakdown;

/// A benchmark's setup and each variant's measurements. It displays as a table.
#[derive(Debug, Serialize)]
pub struct Report {
    pub reader: Engine,
    /// Whether the device was emulated, and as what.
    pub emulated: bool,
    pub device: Option<Device>,
    /// How caches were emptied before each query, if they were.
    pub caches: &'static str,
    pub files: usize,
    pub table_bytes: u64,
    pub training_queries: usize,
    /// How many queries were measured.
    pub queries: usize,
    /// How many of the measured queries read a set of columns that no training query did.
    pub unseen_queries: usize,
    /// How many samples of the workload were trained on and measured.
    pub runs: usize,
    /// The modelled ideal device time: one seek for each file, and only the wanted bytes.
    pub limit_device_s: f64,
    /// One row for each variant. The first is the raw filesystem.
    pub rows: Vec<Row>,
}

/// One variant's totals over all measured queries, each the median of the samples.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Row {
    pub variant: String,
    /// The seconds that the device was busy.
    pub device_s: f64,
    /// The seconds that the reader took.
    pub wall_s: f64,
    /// The read requests that reached the device.
    pub requests: f64,
    /// The bytes read from the device.
    pub bytes: f64,
    /// The part of `device_s` spent on queries not seen in training.
    pub unseen_device_s: f64,
    /// The device time of only listing the table and opening each file, once.
    pub opening_device_s: f64,
    /// The size of the variant's store, or 0 if it is not mounted.
    pub store_bytes: u64,
    /// The raw filesystem's `device_s` divided by this variant's.
    pub device_gain: Option<f64>,
    /// The same ratio for `wall_s`.
    pub wall_gain: Option<f64>,
    /// The same ratio for `unseen_device_s`.
    pub unseen_device_gain: Option<f64>,
    /// The least and the greatest `device_gain` of the samples.
    pub device_gain_range: Option<[f64; 2]>,
    /// The same for `wall_gain`.
    pub wall_gain_range: Option<[f64; 2]>,
    /// The modelled ideal device time divided by `device_s`.
    pub share_of_limit: Option<f64>,
    /// Its `bytes` divided by the raw filesystem's.
    pub bytes_over_raw: Option<f64>,
    /// Where a mount's device time went, in the sample with the median `device_gain`.
    pub breakdown: Option<Breakdown>,
}

impl Row {
    /// Fills in the ratios to `raw` and to the limit, which are of the same sample.
    pub(crate) fn compare(&mut self, raw: &Self, limit_device_s: f64) {
        self.device_gain = gain(raw.device_s, self.device_s);
        self.wall_gain = gain(raw.wall_s, self.wall_s);
        self.unseen_device_gain = gain(raw.unseen_device_s, self.unseen_device_s);
        self.share_of_limit = gain(limit_device_s, self.device_s);
        self.bytes_over_raw = gain(self.bytes, raw.bytes);
    }

    /// The medians and ranges of one variant's `samples`, of which there is at least one.
    pub(crate) fn summary(mut samples: Vec<Self>) -> Self {
        samples
            .sort_by(|a, b| a.device_gain.unwrap_or(0.0).total_cmp(&b.device_gain.unwrap_or(0.0)));
        let total = |field: fn(&Self) -> f64| median(samples.iter().map(field)).unwrap_or(0.0);
        let ratio = |field: fn(&Self) -> Option<f64>| median(samples.iter().filter_map(field));
        let range = |field: fn(&Self) -> Option<f64>| {
            let values = || samples.iter().filter_map(field);
            Some([values().reduce(f64::min)?, values().reduce(f64::max)?])
        };
        Self {
            device_s: total(|row| row.device_s),
            wall_s: total(|row| row.wall_s),
            requests: total(|row| row.requests),
            bytes: total(|row| row.bytes),
            unseen_device_s: total(|row| row.unseen_device_s),
            opening_device_s: total(|row| row.opening_device_s),
            device_gain: ratio(|row| row.device_gain),
            wall_gain: ratio(|row| row.wall_gain),
            unseen_device_gain: ratio(|row| row.unseen_device_gain),
            device_gain_range: range(|row| row.device_gain),
            wall_gain_range: range(|row| row.wall_gain),
            share_of_limit: ratio(|row| row.share_of_limit),
            bytes_over_raw: ratio(|row| row.bytes_over_raw),
            ..samples[samples.len() / 2].clone()
        }
    }
}

/// The median of `values`, if there are any.
pub(crate) fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    Some((values[values.len().checked_sub(1)? / 2] + values[values.len() / 2]) / 2.0)
}

/// How many times faster `other` is than `raw`. `None` unless both times are positive.
pub(crate) fn gain(raw: f64, other: f64) -> Option<f64> {
    (raw > 0.0 && other > 0.0).then(|| raw / other)
}

impl Report {
    /// A one-line description of the setup, which heads the table and the chart.
    pub(crate) fn caption(&self) -> String {
        let reader = self.reader.name();
        let disk = self.device.map_or("the real device", |device| device.names()[1]);
        format!("{reader} on {disk}: {} queries, median of {} samples", self.queries, self.runs)
    }

    /// The speed-up over the raw filesystem that the modelled ideal would give.
    pub(crate) fn limit_gain(&self) -> Option<f64> {
        gain(self.rows.first()?.device_s, self.limit_device_s)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let times = |gain: Option<f64>| gain.map_or("-".into(), |gain| format!("{gain:.2}x"));
        writeln!(f, "{}", self.caption())?;
        writeln!(
            f,
            "{} files, {:.0} MB; trained on {} queries; {} unseen; caches: {}\n",
            self.files,
            self.table_bytes as f64 / 1e6,
            self.training_queries,
            self.unseen_queries,
            self.caches,
        )?;
        writeln!(
            f,
            "variant           device s    gain  unseen    wall s    gain  requests   MB read   space"
        )?;
        for row in &self.rows {
            writeln!(
                f,
                "{:<16} {:>9.2} {:>7} {:>7} {:>9.2} {:>7} {:>9.0} {:>9.1} {:>6.1}%",
                row.variant,
                row.device_s,
                times(row.device_gain),
                times(row.unseen_device_gain),
                row.wall_s,
                times(row.wall_gain),
                row.requests,
                row.bytes / 1e6,
                100.0 * row.store_bytes as f64 / self.table_bytes as f64,
            )?;
        }
        write!(
            f,
            "{:<16} {:>9.2} {:>7}",
            "limit (modelled)",
            self.limit_device_s,
            times(self.limit_gain())
        )?;
        let range =
            |range: Option<[f64; 2]>| range.map_or("-".into(), |[a, b]| format!("{a:.2}x-{b:.2}x"));
        write!(
            f,
            "\n\nvariant           device gains    wall gains  of the limit  bytes over raw  opening, ms"
        )?;
        for row in &self.rows[1..] {
            let share =
                row.share_of_limit.map_or("-".into(), |share| format!("{:.0}%", 100.0 * share));
            let [device, wall] = [row.device_gain_range, row.wall_gain_range].map(range);
            write!(
                f,
                "\n{:<16} {device:>13} {wall:>13} {share:>13} {:>15} {:>12.0}",
                row.variant,
                times(row.bytes_over_raw),
                1e3 * row.opening_device_s
            )?;
        }
        let mounts =
            self.rows.iter().filter_map(|row| Some((&row.variant, row.breakdown?.parts())));
        for (index, (variant, parts)) in mounts.enumerate() {
            if index == 0 {
                write!(f, "\n\ndevice s, modelled  {}", Breakdown::HEADINGS.join("  "))?;
            }
            write!(f, "\n{variant:<18}")?;
            for (heading, seconds) in Breakdown::HEADINGS.iter().zip(parts) {
                write!(f, "  {seconds:>width$.2}", width = heading.len())?;
            }
        }
        Ok(())
    }
}
