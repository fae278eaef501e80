//! `colfs demo`: generates a table, trains a mount on it, and times the same queries without colfs,
//! before layouts are built and after.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use colfs_maintenance::{self as maintenance, GenerateOptions, Synthetic};
use colfs_system::cause;
use colfs_workload::rainbow::Query;
use serde::Serialize;

use super::child::{Mount, check_interrupted, probe};
use super::meter::{self, Meter};
use super::reader::{Batch, Engine, Reader};

/// How many queries the mount learns from.
const TRAINING_QUERIES: usize = 150;
/// How many further queries are timed in each pass.
const MEASURED_QUERIES: usize = 8;
/// A device that seeks faster than this is flash.
const FLASH_MS: f64 = 1.5;

/// The results of the demo.
#[derive(Debug, Serialize)]
pub struct Demo {
    /// The queries run directly on the source directory.
    pub raw: Pass,
    /// The queries run through the mount, before it has layouts.
    pub before: Pass,
    /// The queries run through the mount, once it has layouts.
    pub after: Pass,
    pub files_optimized: usize,
    /// The device's measured access time. `None` where it cannot be probed.
    pub seek_ms: Option<f64>,
    /// The speed-up that the cost model predicts for the layouts on a hard disk.
    pub modelled_hdd_gain: f64,
}

/// The totals for one run of the measured queries, each from a cold cache.
#[derive(Debug, Default, Serialize)]
pub struct Pass {
    /// The read requests that reached the device. `None` if the filesystem has no single device.
    pub device_reads: Option<f64>,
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
    let [source, store, mountpoint] =
        ["table", "store", "mount"].map(|name| scratch.path().join(name));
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
        source.display()
    )?;
    let raw_files =
        maintenance::write_table(&source, &schema, &generated, |_| check_interrupted())?;
    let seek_ms = probe(&source).ok().map(|model| model.access_ms());

    writeln!(out, "Mounting, and running {TRAINING_QUERIES} queries for colfs to learn from")?;
    // Plan for a hard disk, and build only when asked, so that a pass without layouts can be timed.
    let mount = Mount::new(
        &source,
        &mountpoint,
        &store,
        &["--seek-model=hdd".into(), "--settle=1h".into()],
    )?;
    let files: Vec<PathBuf> =
        raw_files.iter().filter_map(|path| Some(mount.path.join(path.file_name()?))).collect();
    let (reader, meter) = (Reader::start(Engine::Builtin, Path::new(""))?, Meter::under(&source)?);
    for queries in training.chunks(1) {
        check_interrupted().and_then(|()| reader.run(&Batch { files: &files[..1], queries }))?;
    }
    let pass = |files: &[PathBuf]| -> Result<Pass> {
        let mut pass = Pass {
            device_reads: (!matches!(meter, Meter::Absent)).then_some(0.0),
            ..Pass::default()
        };
        for queries in measured.chunks(1) {
            check_interrupted()?;
            meter::evict_files(&[&source, &store])?;
            let before = meter.read()?;
            let answered = reader.run(&Batch { files, queries })?;
            let reads = (meter.read()? - before).reads;
            pass.device_reads = pass.device_reads.map(|sum| sum + reads);
            pass.seconds += answered.seconds;
            pass.digests.extend(answered.digests);
        }
        Ok(pass)
    };

    writeln!(
        out,
        "Running {MEASURED_QUERIES} more from a cold cache, optimising, and running them again"
    )?;
    let (raw, before) = (pass(&raw_files)?, pass(&files)?);
    let status = mount.optimize(true)?;
    let after = pass(&files)?;
    ensure!(raw.digests == before.digests && raw.digests == after.digests, "the answers differ");
    let modelled_hdd_gain =
        status.tables.first().and_then(|table| table.predicted_gain).context("no plan was made")?;

    let demo = Demo {
        raw,
        before,
        after,
        files_optimized: status.files_optimized,
        seek_ms,
        modelled_hdd_gain,
    };
    conclude(&demo, out)?;
    Ok(demo)
}

fn conclude(demo: &Demo, out: &mut dyn Write) -> std::io::Result<()> {
    writeln!(out, "\n{:<22} {:>12} {:>9}", "", "device reads", "time")?;
    let passes = [
        ("without colfs", &demo.raw),
        ("mounted, before", &demo.before),
        ("mounted, after", &demo.after),
    ];
    for (name, pass) in passes {
        let reads = pass.device_reads.map_or("unknown".into(), |reads| reads.to_string());
        writeln!(out, "{name:<22} {reads:>12} {:>6.0} ms", pass.seconds * 1e3)?;
    }
    writeln!(
        out,
        "\nThe answers are the same in all three, and {} files have layouts.",
        demo.files_optimized
    )?;
    match demo.seek_ms {
        Some(ms) if ms >= FLASH_MS => {
            return writeln!(out, "A seek on this device takes {ms:.1} ms.");
        }
        Some(ms) => writeln!(
            out,
            "A seek here takes {ms:.2} ms: this is an SSD, and little is gained on it.\n\
             Left to itself, a mount builds layouts only where they save real time."
        ),
        None => writeln!(
            out,
            "This directory is in memory or cannot be probed, so little is gained here."
        ),
    }?;
    writeln!(
        out,
        "On a hard disk, this layout would take {:.1}x less disk time (modelled, not measured).",
        demo.modelled_hdd_gain
    )
}
