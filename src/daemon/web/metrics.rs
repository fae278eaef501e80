//! A status in Prometheus's text format. Every metric is named here, and in `docs/metrics.md`.

use std::fmt::Write;

use colfs_system::BlockCounters;

use crate::daemon::{CallerStatus, DeviceStatus, Status, TableStatus, printable};
use crate::device::{LinkStatus, Seek};
use crate::serve::{Balance, Balances, Counters, Latencies, ReadLatencies};

/// A metric's name after `colfs_`, its help text, and how to get its value. Counters end in
/// `_total`.
type Metric<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);

const SAVINGS: &[Metric<Balance>] = &[
    ("saved_seconds", "Device time saved in the period, less building.", |b| Some(b.saved)),
    ("gain_ratio", "Device time without colfs over that with it, building included.", |b| b.gain),
];

const TABLE_SAVINGS: &[Metric<Balance>] = &[
    ("table_saved_seconds", "Device time saved in the period, less building.", |b| Some(b.saved)),
    ("table_gain_ratio", "Device time without colfs over that with it.", |b| b.gain),
];

const CALLERS: &[Metric<CallerStatus>] = &[
    ("caller_seeks_total", "Seeks that a user's program caused.", |c| {
        Some(c.caller.usage.seeks as f64)
    }),
    ("caller_device_seconds_total", "Device time that a user's program caused.", |c| {
        Some(c.caller.usage.device_seconds)
    }),
];

const MOUNT: &[Metric<Status>] = &[
    ("paused", "Whether optimising is paused.", |s| Some(s.paused.into())),
    ("files_to_build", "Files being built or queued.", |s| {
        Some(s.building.as_ref().map_or(0.0, |building| building.queued as f64 + 1.0))
    }),
    ("files_left_alone", "Files listed as served unchanged.", |s| Some(s.left_alone.len() as f64)),
    ("access_log_dropped_total", "Records that the access log lost.", |s| {
        Some(s.access_log_dropped? as f64)
    }),
    ("opens_passed_through_total", "Opens that the kernel served by itself.", |s| {
        Some(s.opens_passed_through? as f64)
    }),
    ("opens_cached_total", "Opens that were left to the kernel's cache.", |s| {
        Some(s.opens_cached as f64)
    }),
    ("memory_bytes", "Memory that the daemon holds.", |s| Some(s.memory_bytes? as f64)),
    ("memory_limit_bytes", "The limit on it.", |s| Some(s.memory_limit_bytes as f64)),
];

const READS: &[Metric<Counters>] = &[
    (
        "device_without_seconds_total",
        "Device time that reads would have taken without colfs.",
        |c| Some(c.micros_without as f64 / 1e6),
    ),
    ("device_reading_seconds_total", "Device time that reads took.", |c| {
        Some(c.micros_reading as f64 / 1e6)
    }),
    ("device_building_seconds_total", "Device time that builds took.", |c| {
        Some(c.micros_building as f64 / 1e6)
    }),
    ("reads_total", "Read requests.", |c| Some(c.reads as f64)),
    ("cache_hits_total", "Reads that asked nothing of the device.", |c| Some(c.cache_hits as f64)),
    ("device_bytes_total", "Bytes that reads asked of the device.", |c| {
        Some(c.device_bytes as f64)
    }),
    ("seeks_total", "Separate runs of bytes that the device was sent to.", |c| {
        Some(c.seeks as f64)
    }),
    ("source_bytes_total", "Bytes served from source files.", |c| Some(c.bytes_from_source as f64)),
    ("layout_bytes_total", "Bytes served from layouts.", |c| Some(c.bytes_from_layouts as f64)),
    ("sweeps_total", "Reads that planned a prefetch.", |c| Some(c.sweeps as f64)),
    ("prefetched_bytes_total", "Bytes prefetched.", |c| Some(c.bytes_prefetched as f64)),
    ("prefetch_used_bytes_total", "Prefetched bytes that were read.", |c| {
        Some(c.bytes_prefetch_used as f64)
    }),
    ("prefetch_wasted_bytes_total", "Prefetched bytes that were not read.", |c| {
        Some(c.bytes_prefetch_wasted as f64)
    }),
];

const TABLES: &[Metric<TableStatus>] = &[
    ("table_files", "Files in the table, once it has a plan.", |t| Some(t.files? as f64)),
    ("table_files_optimized", "Files that have a layout.", |t| Some(t.files_optimized as f64)),
    ("table_files_in_groups", "Small files that share a layout.", |t| {
        Some(t.files_in_groups as f64)
    }),
    ("table_groups", "Layouts that small files share.", |t| Some(t.groups as f64)),
    ("table_built_bytes_total", "Space that builds have written.", |t| Some(t.bytes_built as f64)),
    ("table_store_bytes", "Extra space that layouts and cached columns take.", |t| {
        Some(t.store_bytes as f64)
    }),
    ("table_unread_columns", "Columns that no pattern has.", |t| Some(t.unread_columns? as f64)),
    ("table_unread_bytes", "About the space that those take.", |t| Some(t.unread_bytes? as f64)),
    ("table_patterns", "Sets of columns that are remembered.", |t| Some(t.patterns as f64)),
    ("table_visits_total", "Visits to row groups.", |t| Some(t.visits)),
    ("table_estimated", "Whether visits and reads are estimated from a sample of opens.", |t| {
        Some(t.estimated.into())
    }),
    ("table_swaps_total", "Layouts swapped in.", |t| Some(t.builds as f64)),
    (
        "table_predicted_gain_ratio",
        "Modelled device time without layouts over that with them.",
        |t| t.predicted_gain,
    ),
    ("table_measured_gain_ratio", "The same ratio, in one replay on the device.", |t| {
        t.measured_gain
    }),
];

const DEVICES: &[Metric<DeviceStatus>] = &[
    ("bandwidth_bytes_per_second", "Median bandwidth of the latest timed reads.", |d| {
        d.live.bytes_per_second
    }),
    ("model_bandwidth_bytes_per_second", "Bandwidth in the seek model.", |d| {
        Some(d.model.as_ref()?.bytes_per_second)
    }),
    ("model_seek_seconds", "A backward seek in the seek model.", |d| {
        Some(d.model.as_ref()?.backward_ms / 1e3)
    }),
];

const NETWORKS: &[Metric<LinkStatus>] = &[
    ("network_requests_total", "Reads sent to a network filesystem.", |n| Some(n.requests as f64)),
    ("network_fetched_bytes_total", "Bytes that those returned.", |n| Some(n.bytes_fetched as f64)),
    ("network_failures_total", "Those that failed.", |n| Some(n.failures as f64)),
    ("network_requests_under_way", "Those that have not ended.", |n| Some(n.under_way as f64)),
    ("network_request_seconds", "Mean time of the latest.", |n| Some(n.request_ms? / 1e3)),
];

const SEEKS: &[Metric<Seek>] = &[
    ("seek_seconds", "Median time of the latest timed seeks.", |s| Some(s.ms / 1e3)),
    ("seeks_timed_total", "Seeks that were timed.", |s| Some(s.samples as f64)),
];

const KERNEL: &[Metric<BlockCounters>] = &[
    ("kernel_reads_total", "The kernel's count of reads.", |k| Some(k.reads as f64)),
    ("kernel_read_bytes_total", "The kernel's count of bytes read.", |k| Some(k.read_bytes as f64)),
    ("kernel_writes_total", "The kernel's count of writes.", |k| Some(k.writes as f64)),
    ("kernel_written_bytes_total", "The kernel's count of bytes written.", |k| {
        Some(k.written_bytes as f64)
    }),
    ("kernel_busy_seconds_total", "The kernel's count of time with I/O in flight.", |k| {
        Some(k.busy_seconds)
    }),
];

const STATE: &[Metric<()>] =
    &[("table_state", "1, labelled with the table's state.", |()| Some(1.0))];

/// The response body for `/metrics`.
pub(super) fn render(status: &Status) -> String {
    let mut text = String::new();
    let tables = || status.tables.iter().map(|table| (label("table", &table.table), table));
    let devices = || {
        let labels = |d: &DeviceStatus| {
            let path = d.path.iter().map(|path| label("path", path));
            Vec::from_iter(
                [label("role", &d.role), label("device", d.name())].into_iter().chain(path),
            )
            .join(",")
        };
        status.devices.iter().map(move |device| (labels(device), device))
    };
    let in_tables = status.tables.iter().map(|table| table.counters);
    let other = in_tables
        .fold(status.counters, |rest, table| rest.zip(&table, |a, b| a.saturating_sub(*b)));
    let counters = tables().map(|(labels, table)| (labels, &table.counters));
    let states =
        tables().map(|(labels, t)| (format!("{labels},{}", label("state", &t.state.name())), &()));
    let seeks = devices().flat_map(|(labels, DeviceStatus { live, .. })| {
        let forward =
            live.forward.iter().map(|seek| ("forward", 1u64 << seek.distance.ilog2(), seek));
        let all = live.backward.iter().map(|seek| ("backward", 0, seek)).chain(forward);
        all.map(move |(way, from, seek)| {
            (format!(r#"{labels},direction="{way}",min_bytes="{from}""#), seek)
        })
    });

    let callers = status.callers.iter().map(|status| {
        let (user, program) =
            (label("user", &status.user), label("program", &status.caller.program));
        (format!("{user},{program}"), status)
    });
    let savings = tables().flat_map(|(labels, table)| {
        periods(&table.device_time).map(|(period, balance)| (format!("{labels},{period}"), balance))
    });

    add(&mut text, SAVINGS, periods(&status.device_time));
    add(&mut text, TABLE_SAVINGS, savings);
    add(&mut text, MOUNT, [(String::new(), status)]);
    add(&mut text, READS, counters.chain([(label("table", ""), &other)]));
    add(&mut text, TABLES, tables());
    add(&mut text, STATE, states);
    add(&mut text, DEVICES, devices());
    add(
        &mut text,
        NETWORKS,
        devices().filter_map(|(labels, d)| Some((labels, d.network.as_ref()?))),
    );
    add(&mut text, SEEKS, seeks);
    add(&mut text, KERNEL, devices().filter_map(|(labels, d)| Some((labels, d.kernel.as_ref()?))));
    add(&mut text, CALLERS, callers);
    add_latencies(&mut text, &status.read_latencies);
    text
}

fn periods(Balances { minute, day, total }: &Balances) -> [(String, &Balance); 3] {
    [("minute", minute), ("day", day), ("total", total)]
        .map(|(name, it)| (label("period", name), it))
}

fn add_latencies(text: &mut String, ReadLatencies { cached, cold }: &ReadLatencies) {
    const NAME: &str = "colfs_read_seconds";
    let _ = writeln!(text, "# HELP {NAME} How long reads took.\n# TYPE {NAME} histogram");
    for (kind, Latencies { buckets, count, seconds }) in [("cached", cached), ("cold", cold)] {
        let bounds = buckets.iter().map(|(bound, count)| (bound.to_string(), count));
        for (bound, count) in bounds.chain([("+Inf".into(), count)]) {
            let _ = writeln!(text, r#"{NAME}_bucket{{kind="{kind}",le="{bound}"}} {count}"#);
        }
        let _ = writeln!(text, r#"{NAME}_sum{{kind="{kind}"}} {seconds}"#);
        let _ = writeln!(text, r#"{NAME}_count{{kind="{kind}"}} {count}"#);
    }
}

fn add<'a, T: 'a>(
    text: &mut String,
    metrics: &[Metric<T>],
    items: impl IntoIterator<Item = (String, &'a T)>,
) {
    let items = Vec::from_iter(items);
    for (name, help, value) in metrics {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(text, "# HELP colfs_{name} {help}\n# TYPE colfs_{name} {kind}");
        for (labels, value) in
            items.iter().filter_map(|(labels, item)| Some((labels, value(item)?)))
        {
            let labels = if labels.is_empty() { String::new() } else { format!("{{{labels}}}") };
            let _ = writeln!(text, "colfs_{name}{labels} {value}");
        }
    }
}

fn label(name: &str, value: &str) -> String {
    format!("{name}=\"{}\"", distinct(value).replace('\\', "\\\\").replace('"', "\\\""))
}

/// Escapes the control characters in `name`. A literal backslash that would look like such an
/// escape is escaped too, so that no two names give the same label.
fn distinct(name: &str) -> String {
    let escape =
        |name: String, rest| name.replace(&format!("\\{rest}"), &format!("\\u{{5c}}{rest}"));
    printable(&["u{", "n", "r", "t"].into_iter().fold(name.to_owned(), escape))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_control_character_and_its_spelling_get_different_labels() {
        let labels = ["a\nb", r"a\nb", "a\\\nb", r"a\b"].map(super::distinct);
        assert_eq!(labels, [r"a\nb", r"a\u{5c}nb", r"a\\nb", r"a\b"]);
    }
}
