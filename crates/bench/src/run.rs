//! The benchmark: trains on some queries, then measures others against the raw filesystem.

use std::collections::{HashMap, HashSet};
use std::fs::{self};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use colfs_format::ColumnMap;
use colfs_maintenance::{GenerateOptions, write_checksums, write_table};
use colfs_plan::SeekModel;
use colfs_system::cause;
use colfs_workload::rainbow::Column;

use super::child::{ChildGuard, Mount, check_interrupted, probe};
use super::files::{copy_state, copy_table, table_files};
use super::meter::{self, Meter};
use super::queries::Queries;
use super::reader::{Batch, Reader};
use super::report::{Report, Row, gain};
use super::variant::{IN_PLACE, RAW, REBUILDING, REWRITE, Variant};
use super::{Benchmark, Data};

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
    let emulate = || ChildGuard::colfs(|command| command.arg("disk").arg(&base));
    let _disk = benchmark.emulate.then(emulate).transpose()?;
    let (dir, meter) = match &benchmark.counters {
        _ if benchmark.emulate => (base.join("fs"), Meter::Emulated(base.join("dev/stats"))),
        Some(counters) => (base.clone(), Meter::Emulated(counters.clone())),
        None => (base.clone(), Meter::under(&base)?),
    };
    let mountpoint = tempfile::Builder::new().prefix("colfs-mount-").tempdir()?;
    let table = match &benchmark.data {
        Data::Generate(_) => dir.join("table"),
        Data::Existing(table) => table.canonicalize()?,
    };
    let reader = Reader::start(benchmark.engine, &benchmark.python)?;
    let mut bench =
        Bench { benchmark, dir, table, mountpoint: mountpoint.path(), meter, reader, progress };
    bench.run()
}

/// A benchmark in progress, with its directories, meter and reader.
struct Bench<'a> {
    benchmark: &'a Benchmark,
    /// The scratch directory, on the device under test.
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
        let queries = Queries::split(benchmark)?;
        let mut variants = vec![Variant { name: RAW.into(), flags: None }];
        variants.extend(benchmark.variants.iter().filter(|variant| variant.name != RAW).cloned());
        self.generate(&self.table.clone(), &benchmark.schema)?;
        let files = table_files(&self.table)?;
        let names: Vec<&Path> = files.iter().map(|(name, _)| name.as_path()).collect();

        let trained = self.train(&queries, &names)?;
        let mut stores = Vec::new();
        for (done, variant) in variants.iter().enumerate() {
            self.step("building", done, variants.len())?;
            stores.push(self.prepare(variant, done, &trained, &queries)?);
        }
        let mut answers = HashMap::new();
        let mut runs = vec![Vec::new(); variants.len()];
        for done in 0..benchmark.runs * variants.len() {
            self.step("measuring", done, benchmark.runs * variants.len())?;
            let index = done % variants.len();
            runs[index].push(self.measure(
                &variants[index],
                &stores[index],
                &queries,
                &names,
                &mut answers,
            )?);
        }

        let mut rows: Vec<Row> = runs.iter().map(|runs| median(runs)).collect();
        let raw = rows[0].clone();
        for row in &mut rows {
            row.device_gain = gain(raw.device_s, row.device_s);
            row.wall_gain = gain(raw.wall_s, row.wall_s);
            row.unseen_device_gain = gain(raw.unseen_device_s, row.unseen_device_s);
        }
        Ok(Report {
            reader: benchmark.engine,
            emulated: matches!(self.meter, Meter::Emulated(_)),
            caches: self.drop_caches()?,
            files: files.len(),
            table_bytes: files.iter().map(|(_, map)| map.footer().end).sum(),
            training_queries: queries.training.len(),
            queries: queries.measured.len(),
            unseen_queries: queries
                .measured
                .iter()
                .filter(|query| queries.is_unseen(query))
                .count(),
            runs: benchmark.runs,
            limit_device_s: limit(&files, &queries.measured, &self.model()?),
            rows,
        })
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

    fn model(&self) -> Result<SeekModel> {
        if matches!(self.meter, Meter::Emulated(_)) {
            return Ok(SeekModel::hdd());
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

    /// Has a mount probe the device and watch the training queries, each on one file in turn.
    /// Returns its store.
    fn train(&mut self, queries: &Queries, files: &[&Path]) -> Result<PathBuf> {
        let store = self.dir.join("trained");
        let flags = ["--observe", "--every-read"].map(String::from);
        let mount = Mount::new(&self.table, self.mountpoint, &store, &flags)?;
        // This returns once the probe has had the device to itself.
        mount.optimize(false)?;
        for (done, query) in queries.training.iter().enumerate() {
            self.step("training", done, queries.training.len())?;
            self.query(&mount.path, &[files[done % files.len()]], std::slice::from_ref(query))?;
        }
        Ok(store)
    }

    /// Builds a variant's layouts or its rewritten copy of the table, and returns their directory.
    fn prepare(
        &mut self,
        variant: &Variant,
        number: usize,
        trained: &Path,
        queries: &Queries,
    ) -> Result<PathBuf> {
        let dir = self.dir.join(format!("variant-{number}"));
        fs::create_dir(&dir)?;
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
            self.generate(&dir, &schema)?;
        } else if let Some(flags) = &variant.flags {
            copy_state(trained, &dir)?;
            self.meter.without_delays(|| {
                let source = self.source_of(variant, &dir);
                if source != self.table {
                    copy_table(&self.table, &source)?;
                }
                Mount::new(&source, self.mountpoint, &dir, flags)?.optimize(true)
            })?;
            copy_state(&dir, &dir.with_extension("saved"))?;
        }
        Ok(dir)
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
        files: &[&Path],
        answers: &mut HashMap<Vec<String>, String>,
    ) -> Result<Row> {
        let mount = variant.flags.as_ref().map(|flags| {
            // A run must not know the queries of the run before, nor build anything new.
            copy_state(&dir.with_extension("saved"), dir)?;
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
        let unmounted = if variant.name == REWRITE { dir } else { &self.table };
        let root = mount.as_ref().map_or(unmounted, |mount| &mount.path);
        let warm_up = if self.benchmark.warm { &queries.measured } else { &queries.training[..1] };
        self.drop_caches()?;
        warm_up.chunks(1).try_for_each(|query| self.query(root, files, query).map(drop))?;

        let mut row = Row { variant: variant.name.clone(), ..Row::default() };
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
        if let Some(mount) = &mount {
            row.store_bytes = mount.status()?.store_bytes;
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

fn limit(files: &[(PathBuf, ColumnMap)], queries: &[Vec<String>], model: &SeekModel) -> f64 {
    let ms = queries.iter().flat_map(|query| {
        let wanted: HashSet<&String> = query.iter().collect();
        files.iter().map(move |(_, map)| {
            let chunks = map
                .chunks()
                .iter()
                .filter(|chunk| wanted.contains(&map.columns()[chunk.column as usize]));
            let bytes = chunks.map(|chunk| chunk.size()).sum::<u64>() + map.footer().end
                - map.footer().start;
            model.access_ms() + model.transfer_ms(bytes as f64)
        })
    });
    ms.sum::<f64>() / 1e3
}

fn median(runs: &[Row]) -> Row {
    let of = |field: fn(&Row) -> f64| {
        let mut values: Vec<f64> = runs.iter().map(field).collect();
        values.sort_by(f64::total_cmp);
        (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
    };
    Row {
        device_s: of(|row| row.device_s),
        wall_s: of(|row| row.wall_s),
        requests: of(|row| row.requests),
        bytes: of(|row| row.bytes),
        unseen_device_s: of(|row| row.unseen_device_s),
        ..runs[0].clone()
    }
}
