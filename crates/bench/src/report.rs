//! The results of a benchmark.

use std::fmt;

use serde::Serialize;

use super::Engine;

/// A benchmark's setup and each variant's measurements. It displays as a table.
#[derive(Debug, Serialize)]
pub struct Report {
    pub reader: Engine,
    /// Whether the device was an emulated hard disk.
    pub emulated: bool,
    /// How caches were emptied before each query, if they were.
    pub caches: &'static str,
    pub files: usize,
    pub table_bytes: u64,
    pub training_queries: usize,
    /// How many queries were measured.
    pub queries: usize,
    /// How many of the measured queries read a set of columns that no training query did.
    pub unseen_queries: usize,
    /// How many times each variant was measured.
    pub runs: usize,
    /// The modelled ideal device time: one seek for each file, and only the wanted bytes.
    pub limit_device_s: f64,
    /// One row for each variant. The first is the raw filesystem.
    pub rows: Vec<Row>,
}

/// One variant's totals over all measured queries, each the median of the runs.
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
    /// The size of the variant's store, or 0 if it is not mounted.
    pub store_bytes: u64,
    /// The raw filesystem's `device_s` divided by this variant's.
    pub device_gain: Option<f64>,
    /// The same ratio for `wall_s`.
    pub wall_gain: Option<f64>,
    /// The same ratio for `unseen_device_s`.
    pub unseen_device_gain: Option<f64>,
}

/// How many times faster `other` is than `raw`. `None` unless both times are positive.
pub(crate) fn gain(raw: f64, other: f64) -> Option<f64> {
    (raw > 0.0 && other > 0.0).then(|| raw / other)
}

impl Report {
    /// A one-line description of the setup, which heads the table and the chart.
    pub(crate) fn caption(&self) -> String {
        let reader = self.reader.name();
        let disk = if self.emulated { "an emulated hard disk" } else { "the real device" };
        format!("{reader} on {disk}: {} queries, median of {} runs", self.queries, self.runs)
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
            "{} files, {:.0} MB; trained on {} other queries; {} unseen; caches: {}\n",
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
        )
    }
}
