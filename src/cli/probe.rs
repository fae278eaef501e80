//! `colfs probe`: measures a device's seek model.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use colfs_plan::{Curve, NetworkModel, SeekModel};
use colfs_system::cause;

use super::duration;
use super::output::{Output, bar, bytes, save};
use crate::device::{self, Client, IoGate, Probe};
use crate::source::Source;

/// Measure the seeks and the bandwidth of the device under DIR
///
/// It reads large files under DIR with O_DIRECT, or if there are too few, a 64 MiB scratch file that
/// it writes and removes. On a network filesystem it times about sixty reads, and writes nothing.
#[derive(clap::Args)]
pub(super) struct Args {
    dir: PathBuf,
    /// Save the model, for --seek-model
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// The most device time to take
    #[arg(long, default_value = "3s", value_parser = duration)]
    time: Duration,
    #[command(flatten)]
    output: Output,
}

impl Args {
    /// Probes the device, prints the model and saves it if asked.
    pub(super) fn run(self) -> Result<()> {
        let shown = self.dir.display();
        let source = Source::open(&self.dir).map_err(|error| {
            anyhow!("cannot open {shown}: {}; give a directory on the device", cause(error))
        })?;
        let probe = measure(&source, self.time)
            .map_err(|error| anyhow!("cannot probe {shown}: {error}"))?;
        if let Some(path) = &self.out {
            save(path, serde_json::to_string_pretty(&probe)? + "\n")?;
        }
        self.output.print(&probe, describe)
    }
}

fn measure(source: &Source, time: Duration) -> Result<Probe> {
    if let Some(client) = Client::of(source.root()) {
        match source.file_to_probe("".as_ref()).and_then(|file| device::probe_link(&file)) {
            Ok(model) if client.is_remote(&model) => {
                let model = SeekModel::of_network(model);
                return Ok(Probe {
                    model,
                    samples: 1,
                    physical_distances: false,
                    scratch_file: false,
                });
            }
            Err(error) if client == Client::Kernel => bail!("{}", cause(error)),
            _ => {}
        }
    }
    Ok(device::probe(source.root(), source.files_to_probe("".as_ref())?, time, &IoGate::default())?)
}

fn describe_network(model: &NetworkModel) -> Vec<String> {
    let blocks = if model.has_blocks { ", which the source fetches whole" } else { "" };
    vec![
        format!("{:<22} {:>8.1} ms", "first byte", model.first_byte_ms),
        format!("{:<22} {:>8.0} MB/s", "bandwidth of one", model.bytes_per_second / 1e6),
        format!("{:<22} {:>8.0} MB/s", "bandwidth of all", model.total_bytes_per_second / 1e6),
        format!("{:<22} {:>8.1}", "requests at once", model.parallelism),
        format!(
            "A network filesystem. Requests will be of up to {}{blocks}.",
            bytes(model.request_bytes)
        ),
    ]
}

fn describe(probe: &Probe) -> Vec<String> {
    if let Some(network) = &probe.model.network {
        return describe_network(network);
    }
    let model = &probe.model;
    let points = if let Curve::Points(points) = &model.forward { &points[..] } else { &[] };
    let longest =
        points.iter().map(|point| point.1).fold(model.backward_ms.max(model.request_ms), f64::max);
    let line = |name: String, ms: f64| format!("{name:<22} {ms:>8.3} ms  {}", bar(ms, longest, 40));
    let mut lines = vec![
        format!("{:<22} {:>8.0} MB/s", "bandwidth", model.bytes_per_second / 1e6),
        format!("{:<22} {:>8.1}", "reads at once", model.parallelism),
        line("each request".into(), model.request_ms),
        line("seek backward".into(), model.backward_ms),
    ];
    lines.extend(
        points.iter().map(|&(gap, ms)| line(format!("seek forward {}", bytes(gap as u64)), ms)),
    );
    let files = if probe.scratch_file { "a scratch file" } else { "existing files" };
    let distances = if probe.physical_distances {
        "on the device"
    } else {
        "in the file, as FIEMAP is not offered"
    };
    lines.push(format!(
        "Medians of {} direct reads of {files}, at distances {distances}.",
        probe.samples
    ));
    lines
}
