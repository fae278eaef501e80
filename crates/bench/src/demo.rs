//! `colfs demo`: generates a table on an emulated hard disk, trains a mount on it, and times the
//! same queries without colfs, before layouts are built and after.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use colfs_maintenance::{self as maintenance, GenerateOptions, Synthetic};
use colfs_plan::SeekModel;
use colfs_system::cause;
use colfs_workload::rainbow::Query;
use serde::Serialize;

use super::child::{ChildGuard, Mount, check_interrupted, probe};
use super::meter::{self, Meter};
use super::reader::{Batch, Engine, Reader};

/// How many queries the mount learns from.
const TRAINING_QUERIES: usize = 150;
/// How many further queries are timed in each pass.
const MEASURED_QUERIES: usize = 8;

/// The results of the demo. Its passes are measured on the emulated disk.
#[derive(Debug, Serialize)]
pub struct Demo {
    /// The queries run directly on the source directory.
    pub raw: Pass,
    /// The queries run through the mount, before it has layouts.
    pub before: Pass,
    /// The queries run through the mount, once it has layouts.
    pub after: Pass,
    pub files_optimized: usize,
    /// How many times less wall time the queries took after than raw.
    pub wall_gain: f64,
    /// The measured access time of this machine's own disk. `None` where it cannot be probed.
    pub seek_ms: Option<f64>,
    /// The speed-up that the cost model predicts for the layouts on a hard disk.
    pub modelled_hdd_gain: f64,
}

/// The totals for one run of the measured queries, each from a cold cache.
#[derive(Debug, Default, Serialize)]
pub struct Pass {
    /// The read requests that reached the disk.
    pub device_reads: f64,
    pub seconds: f64,
    #[serde(skip)]
    digests: Vec<String>,
}

/// Runs the demo in a temporary directory under `dir`, and writes its progress and results to
/// `out`.
pub fn demo(dir: &Path, out: &mut dyn Write) -> Result<Demo> {
    check_interrupted()?;
    let scratch =
        tempfile::Builder::new().prefix("colfs-demo-").tempdir_in(dir).map_err(|error| {
            anyhow!(
                "cannot write to {}: {}; give the demo another directory",
                dir.display(),
                cause(error.kind())
            )
        })?;
    let base = scratch.path().canonicalize()?;
    let [real, source, store, mountpoint] =
        ["files/table", "fs/table", "fs/store", "mount"].map(|name| base.join(name));
    let synthetic = Synthetic {
        columns: 600,
        chunk_bytes: 12e3,
        spread: 1.2,
        patterns: 30,
        columns_per_pattern: 6..=20,
        queries: TRAINING_QUERIES + MEASURED_QUERIES,
        seed: 1,
    };
    let schema = maintenance::schema(&synthetic);
    let names =
        |query: &Query| query.columns.iter().map(|&c| schema[c as usize].name.clone()).collect();
    let queries: Vec<Vec<String>> = maintenance::queries(&synthetic).iter().map(names).collect();
    let (training, measured) = queries.split_at(TRAINING_QUERIES);

    let generated = GenerateOptions { files: 3, row_groups: 4, crc: false, seed: 1 };
    writeln!(
        out,
        "Generating {} Parquet files of {} columns in {}",
        generated.files,
        schema.len(),
        base.display()
    )?;
    let written = maintenance::write_table(&real, &schema, &generated, |_| check_interrupted())?;
    let under = |dir: &Path| -> Vec<PathBuf> {
        written.iter().filter_map(|path| Some(dir.join(path.file_name()?))).collect()
    };
    let own_disk = probe(&real).ok();

    writeln!(out, "Putting them on an EMULATED hard disk: 7200 rpm, 180 MB/s, 5 ms a seek")?;
    let _disk = ChildGuard::colfs(|command| command.args(["disk", "--directory"]).arg(&base))?;
    let meter = Meter::Emulated(base.join("dev/stats"));

    writeln!(out, "Mounting, and running {TRAINING_QUERIES} queries for colfs to learn from")?;
    // Skip the probe, and build only when asked, so that a pass without layouts can be timed.
    let mount = Mount::new(
        &source,
        &mountpoint,
        &store,
        &["--seek-model=hdd".into(), "--settle=1h".into()],
    )?;
    let (files, reader) = (under(&mount.path), Reader::start(Engine::Builtin, Path::new(""))?);
    meter.without_delays(|| {
        training.chunks(1).try_for_each(|queries| {
            check_interrupted()?;
            reader.run(&Batch { files: &files[..1], queries }).map(drop)
        })
    })?;
    let pass = |files: &[PathBuf]| -> Result<Pass> {
        let mut pass = Pass::default();
        for queries in measured.chunks(1) {
            check_interrupted()?;
            meter::evict_files(&[&source, &store])?;
            let before = meter.read()?;
            let answered = reader.run(&Batch { files, queries })?;
            pass.device_reads += (meter.settled()? - before).reads;
            pass.seconds += answered.seconds;
            pass.digests.extend(answered.digests);
        }
        Ok(pass)
    };

    writeln!(
        out,
        "Running {MEASURED_QUERIES} more from a cold cache, optimising, and running them again"
    )?;
    let (raw, before) = (pass(&under(&source))?, pass(&files)?);
    let status = mount.optimize(true)?;
    let after = pass(&files)?;
    ensure!(raw.digests == before.digests && raw.digests == after.digests, "the answers differ");
    let modelled_hdd_gain =
        status.tables.first().and_then(|table| table.predicted_gain).context("no plan was made")?;

    let demo = Demo {
        wall_gain: raw.seconds / after.seconds,
        raw,
        before,
        after,
        files_optimized: status.files_optimized,
        seek_ms: own_disk.as_ref().map(SeekModel::access_ms),
        modelled_hdd_gain,
    };
    conclude(&demo, out)?;
    writeln!(out, "{}", verdict(own_disk.as_ref()))?;
    Ok(demo)
}

fn conclude(demo: &Demo, out: &mut dyn Write) -> std::io::Result<()> {
    writeln!(out, "\n{:<22} {:>12} {:>9}", "on the emulated disk", "disk reads", "time")?;
    let passes = [
        ("without colfs", &demo.raw),
        ("mounted, before", &demo.before),
        ("mounted, after", &demo.after),
    ];
    for (name, pass) in passes {
        writeln!(out, "{name:<22} {:>12} {:>6.0} ms", pass.device_reads, pass.seconds * 1e3)?;
    }
    writeln!(
        out,
        "\nThe queries ran {:.1} times as fast. Their answers are the same, and {} files have layouts.",
        demo.wall_gain, demo.files_optimized
    )
}

/// What colfs would do on a disk with this `model`, in one line.
fn verdict(model: Option<&SeekModel>) -> String {
    let Some(model) = model else {
        return "This directory's own disk cannot be probed, so colfs would build nothing there."
            .into();
    };
    let would = match model.seeks_slowly() {
        true => "so colfs would build layouts there too",
        false => "like an SSD, so colfs would build layouts only where they pay",
    };
    format!("This machine's own disk seeks in {:.2} ms, {would}.", model.access_ms())
}
