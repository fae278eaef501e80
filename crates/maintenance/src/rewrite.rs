//! Streams the rows of Parquet files into new ones, in another order if asked.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, anyhow, ensure};
use arrow_array::RecordBatch;
use colfs_system::trim_above;
use parking_lot::Mutex;
use serde::Serialize;

use super::order::{Keys, RowOrder, Runs, Sorter};
use super::partition::Partitioner;
use super::rows::{Output, Settings, TableSchema, pipe, read};
use super::staging::Staging;
use super::{DataFile, Listing, Totals};

/// The least memory that each job must get for several to run at once.
const JOB_BYTES: u64 = 128 << 20;

/// A callback that gets the rows done and the total. It stops the work by returning an error.
pub type Progress<'a> = &'a (dyn Fn(u64, u64) -> Result<()> + Sync);

impl Settings {
    /// The target size of a batch. A few are in flight at once, and must fit beside the sorter's
    /// half of the memory and the writer's quarter.
    pub(super) fn batch_bytes(&self) -> usize {
        (self.memory / 64).min(4 << 20) as usize
    }
}

/// How a rewrite partitions and orders the rows.
#[derive(Clone, Debug, Default)]
pub struct Arrangement {
    /// The columns whose values name the `key=value` directories, outermost first.
    pub partition_by: Vec<String>,
    /// The order within each partition. `None` keeps the input's order.
    pub order: Option<RowOrder>,
}

/// What a rewrite or compaction did, for its report.
#[derive(Debug, Default, Serialize)]
pub struct Outcome {
    pub before: Totals,
    pub after: Totals,
    /// The files that were linked or copied to the output unchanged.
    pub files_linked: u64,
    /// Messages for the user about side effects, such as metadata that was left out.
    pub notices: BTreeSet<String>,
}

impl Outcome {
    /// Merges in the outcome of another job.
    pub(super) fn add(&mut self, other: Self) {
        self.before.add(&other.before);
        self.after.add(&other.after);
        self.files_linked += other.files_linked;
        self.notices.extend(other.notices);
    }
}

/// Files whose rows go to one directory.
pub(super) struct Job<'a> {
    pub dir: PathBuf,
    pub files: Vec<&'a DataFile>,
}

/// Writes the table at `input` to `out`, with its rows arranged as `layout` says. `out` appears
/// complete or not at all.
pub fn rewrite(
    input: &Path,
    out: &Path,
    layout: &Arrangement,
    settings: &Settings,
    progress: Progress,
) -> Result<Outcome> {
    let listing = Listing::of_plain_table(input)?;
    let schema = TableSchema::merge(listing.files())?;
    let staging = Staging::new(input, &listing, out)?;
    let job = |(dir, files): (&PathBuf, _)| Job {
        dir: staging.path().join(dir),
        files: Vec::from_iter(files),
    };
    let outcome = run_jobs(
        &schema,
        listing.partitions.iter().map(job).collect(),
        layout,
        settings,
        progress,
    )?;
    staging.commit(input, &listing).map(|()| outcome)
}

/// Runs the jobs, as many at once as there are cores and memory for. Each job also spreads its
/// columns over the cores.
pub(super) fn run_jobs(
    schema: &TableSchema,
    jobs: Vec<Job>,
    layout: &Arrangement,
    settings: &Settings,
    progress: Progress,
) -> Result<Outcome> {
    let room = JOB_BYTES.max(4 * settings.row_group_bytes);
    let workers =
        jobs.len().min(rayon::current_num_threads()).min((settings.memory / room) as usize).max(1);
    let memory = settings.memory;
    let settings = &Settings { memory: memory / workers as u64, ..*settings };
    let (queue, done) = (Mutex::new(jobs.into_iter()), AtomicU64::new(0));
    let advance = |rows| {
        trim_above(memory);
        progress(done.fetch_add(rows, Relaxed) + rows, 2 * schema.totals.rows)
    };
    let work = || {
        let mut outcome = Outcome::default();
        while let Some(job) = { queue.lock().next() } {
            let run = AssertUnwindSafe(|| run_job(schema, &job, layout, settings, &advance));
            // The `parquet` crate's decoders panic on some damaged pages.
            let damaged =
                |_| Err(anyhow!("a file beside {} is damaged", job.files[0].path.display()));
            let result = catch_unwind(run).unwrap_or_else(damaged);
            outcome.add(result.inspect_err(|_| *queue.lock() = Vec::new().into_iter())?);
        }
        anyhow::Ok(outcome)
    };

    let mut outcome =
        Outcome { before: schema.totals, notices: schema.notices.clone(), ..Outcome::default() };
    let results = std::thread::scope(|scope| {
        let workers: Vec<_> = (0..workers).map(|_| scope.spawn(work)).collect();
        workers
            .into_iter()
            .map(|worker| worker.join().expect("panics are caught"))
            .collect::<Vec<_>>()
    });
    results.into_iter().try_for_each(|result| result.map(|more| outcome.add(more)))?;
    let (before, after) = (outcome.before.rows, outcome.after.rows);
    ensure!(before == after, "the footers of IN give {before} rows, but its pages hold {after}");
    Ok(outcome)
}

fn run_job(
    schema: &TableSchema,
    job: &Job,
    layout: &Arrangement,
    settings: &Settings,
    advance: &(dyn Fn(u64) -> Result<()> + Sync),
) -> Result<Outcome> {
    std::fs::create_dir_all(&job.dir)?;
    let survey = |columns: Option<&[usize]>,
                  each: &mut (dyn FnMut(RecordBatch) -> Result<()> + Send)| {
        pipe(read(schema, &job.files, columns, settings.batch_bytes()), |batch| {
            advance(0).and_then(|()| each(batch))
        })
    };
    let partitioner = Partitioner::new(schema, &layout.partition_by, &job.dir)?;
    let keys = Keys::new(
        schema,
        partitioner.columns(),
        layout.order.as_ref(),
        settings.row_group_bytes,
        &survey,
    )?;
    let written = schema.without(partitioner.columns())?;
    let sorting = keys.as_ref().and_then(|keys| keys.sorting_columns(schema, &written));
    let mut output = Output::new(&written, settings, sorting, job.files[0])?;

    let (mut before, mut after, mut notices) =
        (Runs::default(), Runs::default(), written.notices.clone());
    let input = read(schema, &job.files, None, settings.batch_bytes());
    let mut input = input.map(|batch| {
        let batch = batch?;
        before.add(&batch);
        advance(batch.num_rows() as u64).map(|()| batch)
    });
    let mut write = |batch: RecordBatch| {
        let tiles = keys.as_ref().and_then(|keys| keys.tiles(&batch));
        let batch = RecordBatch::try_new(
            schema.arrow.clone(),
            batch.columns()[..schema.fields().len()].into(),
        )?;
        after.add(&batch);
        for part in partitioner.split(&batch, tiles, &mut notices)? {
            output.write(&part.dir, part.tile, &part.rows)?;
        }
        advance(batch.num_rows() as u64)
    };
    match &keys {
        None => pipe(&mut input, &mut write)?,
        Some(keys) => {
            let mut sorter =
                Sorter::new(&job.dir, settings.memory as usize / 2, settings.batch_bytes());
            pipe(&mut input, |batch| sorter.add(keys.attach(&batch)?))?;
            pipe(sorter.finish()?, &mut write)?;
        }
    }
    let totals = output.finish(layout.partition_by.is_empty().then_some(&job.dir), &mut notices)?;
    Ok(Outcome {
        before: Totals { runs: before.count, ..Totals::default() },
        after: Totals { runs: after.count, ..totals },
        files_linked: 0,
        notices,
    })
}
