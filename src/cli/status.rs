//! `colfs status`: prints the state of a mount and its tables.

use std::path::PathBuf;

use anyhow::Result;

use super::output::{Output, bytes, describe_balance, seconds};
use crate::daemon::{CallerStatus, DeviceStatus, Status, TableStatus};
use crate::daemon::{Client, Request};
use crate::device::LinkStatus;
use crate::serve::Counters;
use crate::store::CacheUsage;

/// Files left alone beyond this many are only counted.
const MAX_LISTED: usize = 20;
/// Only so many of the users and programs that cause the most seeks are shown.
const MAX_CALLERS: usize = 5;

/// Show what each table has, or is waiting for
#[derive(clap::Args)]
pub(super) struct Args {
    mnt: PathBuf,
    #[command(flatten)]
    output: Output,
}

impl Args {
    /// Fetches the status and prints it.
    pub(super) fn run(self) -> Result<()> {
        self.output.print(&Client::call(&self.mnt, &Request::Status, |_| ())?, describe)
    }
}

/// Formats a status as lines of text.
pub(super) fn describe(status: &Status) -> Vec<String> {
    let mut lines = vec![
        match status.version.is_empty() {
            true => "saved   unknown: the daemon is too old to count it, so mount again".into(),
            false => format!("saved   {}", describe_balance(&status.device_time)),
        },
        format!("source  {}", status.source),
        format!(
            "store   {}: {}, budget {}",
            status.store,
            describe_store(status, ","),
            status.budget
        ),
    ];
    lines.extend(status.store_seems_remote.then(|| {
        "        if this is on a network, mount with a local --store to get a column cache".into()
    }));
    lines.extend(status.devices.iter().map(describe_device));
    lines.extend(status.namenode.iter().map(|namenode| {
        let error = namenode.error.as_ref().map(|error| format!("; {error}"));
        format!("hdfs    {} blocks are known{}", namenode.blocks, error.unwrap_or_default())
    }));
    lines.push(format!("reads   {}", describe_reads(&status.counters, status.estimated)));
    let unseen = status.opens_cached + status.opens_passed_through.unwrap_or(0);
    lines.extend(status.estimated.then(|| {
        format!("        the kernel served {unseen} opens unseen, so figures with \"about\" are estimates")
    }));
    lines.extend(status.callers.iter().take(MAX_CALLERS).map(|CallerStatus { user, caller }| {
        let (seeks, time) = (caller.usage.seeks, seconds(caller.usage.device_seconds));
        format!("seeks   {seeks} by {user} with {}, in {time} of device time", caller.program)
    }));
    let limit = bytes(status.memory_limit_bytes);
    lines.extend(status.memory_bytes.map(|held| format!("memory  {} of {limit}", bytes(held))));
    lines.extend(status.metrics.map(|address| format!("page    http://{address}/")));
    lines.extend(status.paused.then(|| "paused  until `colfs resume`".into()));
    lines.extend(
        status.building.as_ref().map(|b| format!("build   {}, {} more queued", b.path, b.queued)),
    );
    if status.tables.is_empty() {
        lines.extend([String::new(), "No table has been read yet.".into()]);
    }
    lines.extend(status.tables.iter().flat_map(describe_table));
    if !status.left_alone.is_empty() {
        lines.extend([String::new(), "Left alone:".into()]);
        let listed = status.left_alone.iter().take(MAX_LISTED);
        lines.extend(listed.map(|file| format!("  {}: {}", file.path, file.reason)));
        let more = status.left_alone.len().saturating_sub(MAX_LISTED);
        lines.extend((more > 0).then(|| format!("  and {more} more, which --json lists")));
    }
    lines.extend(status.verdict.iter().flat_map(|it| [String::new(), format!("verdict {it}")]));
    lines
}

/// What the store holds. `joint` comes between the count of layouts and their size.
pub(super) fn describe_store(status: &Status, joint: &str) -> String {
    let CacheUsage { files, bytes: cached } = status.cache;
    let layouts =
        format!("{} layouts{joint} {}", status.files_optimized, bytes(status.store_bytes - cached));
    let cache = format!("{} cached of {files} files", bytes(cached));
    match (status.files_optimized, files) {
        (_, 0) => layouts,
        (0, _) => cache,
        _ => format!("{layouts}, {cache}"),
    }
}

fn describe_network(link: &LinkStatus) -> String {
    let costs = link.model.map_or("not probed yet".into(), |model| {
        let (ms, rate) = (model.first_byte_ms, model.total_bytes_per_second / 1e6);
        format!("{ms:.1} ms to the first byte, {rate:.0} MB/s in all")
    });
    let LinkStatus { requests, failures, .. } = link;
    format!("{costs}; {requests} requests for {}, {failures} failed", bytes(link.bytes_fetched))
}

fn describe_device(device: &DeviceStatus) -> String {
    let costs = match (&device.model, &device.probe_error, &device.path) {
        (Some(model), ..) => {
            format!("{:.2} ms a seek, {:.0} MB/s", model.access_ms(), model.bytes_per_second / 1e6)
        }
        (_, Some(error), _) => error.clone(),
        (.., Some(_)) => "to be probed once a table there is read".into(),
        _ => "being probed".into(),
    };
    let costs = device.network.as_ref().map_or(costs, describe_network);
    let place = match &device.path {
        Some(path) => format!(", at {path}"),
        None if device.role == "store" => ", with the store".into(),
        None => String::new(),
    };
    let name = if device.network.is_some() { "network" } else { device.name() };
    format!("device  {name}{place}: {costs}")
}

fn describe_reads(counters: &Counters, is_estimated: bool) -> String {
    let about = about(is_estimated);
    let Counters { reads, cache_hits, seeks, .. } = counters;
    format!(
        "{about}{reads}, of which {about}{cache_hits} cache hits; {seeks} seeks for {}",
        bytes(counters.device_bytes)
    )
}

fn about(is_estimated: bool) -> &'static str {
    if is_estimated { "about " } else { "" }
}

fn describe_table(table: &TableStatus) -> Vec<String> {
    let mut lines = vec![
        String::new(),
        format!("{}: {}", table.table, table.detail),
        format!("  saved {}", describe_balance(&table.device_time)),
        format!(
            "  {} columns, {} patterns in {}{:.0} visits",
            table.columns,
            table.patterns,
            about(table.estimated),
            table.visits
        ),
        format!("  reads: {}", describe_reads(&table.counters, table.estimated)),
    ];
    lines.extend(table.prefetch.iter().filter(|payoff| payoff.backed_off).map(|payoff| {
        format!("  prefetching is cut back for {}, where it did not pay", payoff.reader.describe())
    }));
    if table.files_optimized > 0 {
        let of = table.files.map(|files| format!(" of {files}")).unwrap_or_default();
        lines.push(format!(
            "  {}{of} files have layouts, in {}",
            table.files_optimized,
            bytes(table.store_bytes)
        ));
    }
    if table.cache.files > 0 {
        lines.push(format!(
            "  {} of {} files are cached",
            bytes(table.cache.bytes),
            table.cache.files
        ));
    }
    if table.groups > 0 {
        let groups = if table.groups == 1 { "group" } else { "groups" };
        lines.push(format!(
            "  {} small files are in {} {groups}",
            table.files_in_groups, table.groups
        ));
    }
    if table.files_in_place > 0 {
        lines.push(format!("  {} files are reordered in place", table.files_in_place));
    }
    lines.extend(
        table.not_in_place.as_ref().map(|why| format!("  not reordered in place, because {why}")),
    );
    if let Some((count, size)) = table.unread_columns.zip(table.unread_bytes) {
        lines.push(format!("  nobody reads {count} columns, of about {}", bytes(size)));
    }
    if let Some((gain, space)) = table.predicted_gain.zip(table.predicted_bytes) {
        let replay = table.measured_gain.map(|gain| format!("; {gain:.2}x in one replay"));
        let (space, replay) = (bytes(space), replay.unwrap_or_default());
        lines.push(format!("  plan: {gain:.2}x predicted on a cold cache, for {space}{replay}"));
    }
    lines
}
