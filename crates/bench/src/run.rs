//! The benchmark: trains on some queries, then measures others against the raw filesystem.

use std::collections::{HashMap, HashSet};
use std::fs::{self};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use colfs_format::ColumnMap;
use colfs_maintenance::{GenerateOptions, write_checksums, write_table};
use colfs_plan::SeekModel;
use colfs_system::cause;
use colfs_workload::SMALL_FILE;
use colfs_workload::rainbow::Column;

use super::breakdown::Breakdown;
use super::child::{ChildGuard, Mount, check_interrupted, compact, probe};
use super::files::{copy_state, copy_table, files_under, table_files};
use super::meter::{self, Meter};
use super::queries::Queries;
use super::reader::{Batch, Reader};
use super::report::{Report, Row, median};
use super::variant::{COMPACT, IN_PLACE, RAW, REBUILDING, REWRITE, Variant};
use super::{Benchmark, Data, Device};

/// In a table of this many small files, colfs learns which of them are read together.
const MANY_FILES: usize = 32;

/// A callback that gets the current task's name, its steps done and its total steps.
pub(crate) type Progress<'a> = &'a mut dyn FnMut(&str, usize, usize);

/// Sets up the device and the table, trains a mount, and measures every variant. Fails if two
/// variants answer a query differently.
pub fn run(benchmark: &Benchmark, progress: Progress) -> Result<Report> {
    check_interrupted()?;
    let scratch = tempfile::Builder::new()
        .prefix("colfs-bench-")
        .tempdir_in(&benchmark.dir)
        .map_err(|error| {
            anyhow!(
                "cannot write to {}: {}; give a writable directory",
                benchmark.dir.display(),
                cause(error.kind())
            )
        })?;
    let base = scratch.path().canonicalize()?;
    let is_remote = benchmark.emulate == Some(Device::Remote);
    // The others are copies of the table in the scratch directory, which is then not on the device.
    let is_copy = |variant: &&Variant| {
        [REWRITE, COMPACT, IN_PLACE].iter().any(|name| variant.name.starts_with(name))
    };
    if let Some(variant) = benchmark.variants.iter().find(is_copy).filter(|_| is_remote) {
        bail!("{variant} cannot be measured on an object store; leave it out of --variants");
    }
    let emulate = |device: Device| {
        ChildGuard::colfs(|command| {
            command.arg("disk").arg(&base).args(["--device", device.names()[0]])
        })
    };
    let _disk = benchmark.emulate.map(emulate).transpose()?;
    let (dir, meter) = match &benchmark.counters {
        _ if benchmark.emulate.is_some() => {
            (base.join("fs"), Meter::Emulated(base.join("dev/stats")))
        }
        Some(counters) => (base.clone(), Meter::Emulated(counters.clone())),
        None => (base.clone(), Meter::under(&base)?),
    };
    let mountpoint = tempfile::Builder::new().prefix("colfs-mount-").tempdir()?;
    let table = match &benchmark.data {
        Data::Generate(_) => dir.join("table"),
        Data::Existing(table) => table.canonicalize()?,
    };
    let dir = if is_remote { base.join("local") } else { dir };
    fs::create_dir_all(&dir)?;
    let reader = Reader::start(benchmark.engine, &benchmark.python)?;
    let mut bench =
        Bench { benchmark, dir, table, mountpoint: mountpoint.path(), meter, reader, progress };
    bench.run()
}

/// A benchmark in progress, with its directories, meter and reader.
struct Bench<'a> {
    benchmark: &'a Benchmark,
    /// The scratch directory, on the device under test unless that is remote.
    dir: PathBuf,
    table: PathBuf,
    mountpoint: &'a Path,
    meter: Meter,
    reader: Reader,
    progress: Progress<'a>,
}

impl Bench<'_> {
    fn run(&mut self) -> Result<Report> {
        let benchmark = self.benchmark;
        let mut variants = vec![Variant { name: RAW.into(), flags: None }];
        variants.extend(benchmark.variants.iter().filter(|variant| variant.name != RAW).cloned());
        self.generate(&self.table.clone(), &benchmark.schema)?;
        let files = table_files(&self.table)?;
        let table = Table { names: files.iter().map(|(name, _)| &**name).collect(), files: &files };
        let model = self.model()?;

        let (mut rows, mut limits, mut unseen) =
            (vec![Vec::new(); variants.len()], Vec::new(), Vec::new());
        for sample in 0..benchmark.runs {
            let queries = Queries::split(benchmark, sample);
            let limit = table.limit_s(&queries.measured, &model);
            let measured = self.sample(sample, &variants, &queries, (&table, &model))?;
            for (rows, mut row) in rows.iter_mut().zip(measured.clone()) {
                row.compare(&measured[0], limit);
                rows.push(row);
            }
            limits.push(limit);
            unseen.push(
                queries.measured.iter().filter(|query| queries.is_unseen(query)).count() as f64
            );
        }
        let queries = Queries::split(benchmark, 0);
        Ok(Report {
            reader: benchmark.engine,
            emulated: self.emulated().is_some(),
            device: self.emulated(),
            caches: self.drop_caches()?,
            files: files.len(),
            table_bytes: files.iter().map(|(_, map)| map.footer().end).sum(),
            training_queries: queries.training.len(),
            queries: queries.measured.len(),
            unseen_queries: median(unseen.into_iter()).unwrap_or(0.0) as usize,
            runs: benchmark.runs,
            limit_device_s: median(limits.into_iter()).unwrap_or(0.0),
            rows: rows.into_iter().map(Row::summary).collect(),
        })
    }

    /// Trains on one sample of the workload, and builds and measures each variant.
    fn sample(
        &mut self,
        number: usize,
        variants: &[Variant],
        queries: &Queries,
        (table, model): (&Table, &SeekModel),
    ) -> Result<Vec<Row>> {
        let work = self.dir.join("sample");
        fs::create_dir(&work)?;
        let trained = self.train(&work, queries, table)?;
        let (mut answers, mut rows) = (HashMap::new(), Vec::new());
        for (index, variant) in variants.iter().enumerate() {
            self.step(
                "measuring",
                number * variants.len() + index,
                self.benchmark.runs * variants.len(),
            )?;
            let dir = work.join(format!("variant-{index}"));
            self.prepare(variant, &dir, &trained, queries)?;
            rows.push(self.measure(variant, &dir, queries, (table, model), &mut answers)?);
        }
        self.meter.without_delays(|| Ok(fs::remove_dir_all(&work)?))?;
        Ok(rows)
    }

    fn step(&mut self, task: &str, done: usize, total: usize) -> Result<()> {
        (self.progress)(task, done, total);
        check_interrupted()
    }

    fn generate(&mut self, dir: &Path, schema: &[Column]) -> Result<()> {
        let Data::Generate(generated) = &self.benchmark.data else { return Ok(()) };
        let progress = &mut self.progress;
        let step = |done| {
            progress("generating", done, generated.files);
            check_interrupted()
        };
        self.meter.without_delays(|| {
            if !self.benchmark.engine.reads_orc() {
                return write_table(dir, schema, generated, step).map(drop);
            }
            let files =
                write_table(dir, schema, &GenerateOptions { crc: false, ..*generated }, step)?;
            let files = self.reader.convert_to_orc(&files)?;
            Ok(files.iter().filter(|_| generated.crc).try_for_each(|file| write_checksums(file))?)
        })
    }

    fn emulated(&self) -> Option<Device> {
        self.benchmark.emulate.or(self.benchmark.counters.as_ref().map(|_| Device::Disk))
    }

    fn model(&self) -> Result<SeekModel> {
        if let Some(device) = self.emulated() {
            return Ok(device.model());
        }
        probe(tempfile::tempdir_in(&self.dir)?.path())
    }

    fn query(
        &self,
        root: &Path,
        files: &[&Path],
        queries: &[Vec<String>],
    ) -> Result<super::reader::BatchResult> {
        check_interrupted()?;
        let files: Vec<_> = files.iter().map(|name| root.join(name)).collect();
        self.reader.run(&Batch { files: &files, queries })
    }

    /// Has a mount probe the device and watch the training queries, each on one file in turn, or on all of
    /// many small ones. Returns its store.
    fn train(&mut self, work: &Path, queries: &Queries, table: &Table) -> Result<PathBuf> {
        let small = table.files.iter().filter(|(_, map)| map.footer().end <= SMALL_FILE).count();
        let mut turns = table.names.chunks(if small < MANY_FILES { 1 } else { usize::MAX }).cycle();
        let store = work.join("trained");
        let flags = ["--observe", "--every-read"].map(String::from);
        let mount = Mount::new(&self.table, self.mountpoint, &store, &flags)?;
        // This returns once the probe has had the device to itself.
        mount.optimize(false)?;
        for (done, query) in queries.training.iter().enumerate() {
            self.step("training", done, queries.training.len())?;
            self.query(&mount.path, turns.next().unwrap_or_default(), std::slice::from_ref(query))?;
        }
        Ok(store)
    }

    /// Builds a variant's layouts or its rewritten copy of the table in `dir`.
    fn prepare(
        &mut self,
        variant: &Variant,
        dir: &Path,
        trained: &Path,
        queries: &Queries,
    ) -> Result<()> {
        fs::create_dir(dir)?;
        if variant.name == REWRITE {
            ensure!(
                matches!(self.benchmark.data, Data::Generate(_)),
                "only a generated table can be rewritten"
            );
            let mut schema = self.benchmark.schema.clone();
            let frequency = |column: &Column| {
                queries.training.iter().filter(|q| q.contains(&column.name)).count()
            };
            schema.sort_by_cached_key(|column| std::cmp::Reverse(frequency(column)));
            self.generate(dir, &schema)?;
        } else if variant.name == COMPACT {
            self.meter.without_delays(|| {
                compact(&self.table, &dir.join(COMPACT))?;
                let has_sidecars = matches!(&self.benchmark.data, Data::Generate(g) if g.crc);
                let mut files = table_files(dir)?.into_iter().filter(|_| has_sidecars);
                Ok(files.try_for_each(|(path, _)| write_checksums(&dir.join(path)))?)
            })?;
        } else if let Some(flags) = &variant.flags {
            copy_state(trained, dir)?;
            self.meter.without_delays(|| {
                let source = self.source_of(variant, dir);
                if source != self.table {
                    copy_table(&self.table, &source)?;
                }
                Mount::new(&source, self.mountpoint, dir, flags)?.optimize(true)
            })?;
        }
        Ok(())
    }

    /// The directory that a variant mounts: the table, or a copy if it reorders files in place.
    fn source_of(&self, variant: &Variant, dir: &Path) -> PathBuf {
        if variant.name.starts_with(IN_PLACE) {
            dir.with_extension("table")
        } else {
            self.table.clone()
        }
    }

    fn measure(
        &self,
        variant: &Variant,
        dir: &Path,
        queries: &Queries,
        (table, model): (&Table, &SeekModel),
        answers: &mut HashMap<Vec<String>, String>,
    ) -> Result<Row> {
        let compacted = (variant.name == COMPACT).then(|| table_files(dir)).transpose()?;
        let compacted = compacted.as_ref().map(|files| files.iter().map(|f| &*f.0).collect());
        let files = compacted.as_ref().unwrap_or(&table.names);
        let mount = variant.flags.as_ref().map(|flags| {
            // Nothing new is built while it is measured.
            let rebuilds = variant.name.starts_with(REBUILDING);
            let mode = if rebuilds {
                ["--rebuild-forever", "--settle=0s"]
            } else {
                ["--observe", "--threshold=1e9"]
            };
            Mount::new(
                &self.source_of(variant, dir),
                self.mountpoint,
                dir,
                &[&flags[..], &mode.map(String::from)].concat(),
            )
        });
        let mount = mount.transpose()?;
        let unmounted =
            if [REWRITE, COMPACT].contains(&&*variant.name) { dir } else { &self.table };
        let root = mount.as_ref().map_or(unmounted, |mount| &mount.path);
        let warm_up = if self.benchmark.warm { &queries.measured } else { &queries.training[..1] };
        self.drop_caches()?;
        warm_up.chunks(1).try_for_each(|query| self.query(root, files, query).map(drop))?;

        let before = mount.as_ref().map(Mount::status).transpose()?;
        let mut row = Row { variant: variant.name.clone(), ..Row::default() };
        self.drop_caches()?;
        let idle = self.meter.read()?;
        files_under(root)?;
        files.iter().try_for_each(|path| fs::File::open(root.join(path)).map(drop))?;
        row.opening_device_s = (self.meter.settled()? - idle).busy_s;
        for batch in queries.measured.chunks(self.benchmark.concurrency) {
            self.drop_caches()?;
            let before = self.meter.read()?;
            let answered = self.query(root, files, batch)?;
            let used = self.meter.settled()? - before;
            row.wall_s += answered.seconds;
            row.device_s += used.busy_s;
            row.requests += used.reads;
            row.bytes += used.read_bytes;
            row.unseen_device_s +=
                if batch.iter().all(|q| queries.is_unseen(q)) { used.busy_s } else { 0.0 };
            for (query, digest) in batch.iter().zip(answered.digests) {
                let expected = answers.entry(query.clone()).or_insert_with(|| digest.clone());
                ensure!(
                    *expected == digest,
                    "{variant} gave a different answer for {}",
                    query.join(",")
                );
            }
        }
        if let Some((before, after)) = before.zip(mount.as_ref().map(Mount::status).transpose()?) {
            row.store_bytes = after.store_bytes;
            let moved = (row.device_s, row.bytes, table.wanted_bytes(&queries.measured));
            row.breakdown = Some(Breakdown::of(moved, (before.counters, after.counters), model));
        }
        Ok(row)
    }

    /// Empties the caches, and says how.
    fn drop_caches(&self) -> Result<&'static str> {
        if self.benchmark.warm {
            return Ok("warm");
        }
        if meter::drop_all_caches().is_ok() {
            return Ok("all dropped");
        }
        // The mount goes first, since opening its files may read from the others.
        meter::evict_files(&[self.mountpoint, &self.table, &self.dir])?;
        Ok("file data dropped")
    }
}

/// The files of the table that is measured.
struct Table<'a> {
    /// Their paths within the table.
    names: Vec<&'a Path>,
    files: &'a [(PathBuf, ColumnMap)],
}

impl Table<'_> {
    /// The bytes of the columns that `queries` read.
    fn wanted_bytes(&self, queries: &[Vec<String>]) -> f64 {
        let bytes = queries.iter().flat_map(|query| {
            let wanted: HashSet<&String> = query.iter().collect();
            self.files.iter().map(move |(_, map)| {
                let chunks = map
                    .chunks()
                    .iter()
                    .filter(|c| wanted.contains(&map.columns()[c.column as usize]));
                chunks.map(|chunk| chunk.size()).sum::<u64>()
            })
        });
        bytes.sum::<u64>() as f64
    }

    /// The device time of `queries`, with one seek for each file and only its footer and wanted bytes.
    fn limit_s(&self, queries: &[Vec<String>], model: &SeekModel) -> f64 {
        let footers =
            self.files.iter().map(|(_, map)| (map.footer().end - map.footer().start) as f64);
        let opening_ms: f64 =
            footers.map(|bytes| model.access_ms() + model.transfer_ms(bytes)).sum();
        (queries.len() as f64 * opening_ms + model.transfer_ms(self.wanted_bytes(queries))) / 1e3
    }
}
