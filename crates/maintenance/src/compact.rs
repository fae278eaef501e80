//! Merges the small files of each partition.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result};
use colfs_format::sidecar_name;

use super::advise::is_small;
use super::rewrite::{Arrangement, Job, Outcome, Progress, run_jobs};
use super::rows::{Footer, TableSchema};
use super::staging::Staging;
use super::{DataFile, Listing, Settings};

/// Tiered compaction merges files only if the largest is at most this many times the smallest. Each
/// merge then grows a file by at least a third, so a byte is rewritten a logarithmic number of
/// times.
const TIER_RATIO: u64 = 3;

/// Writes the table at `input` to `out` with its small files merged, and the other files linked or
/// copied. With `tiered`, only files of similar size are merged.
pub fn compact(
    input: &Path,
    out: &Path,
    settings: &Settings,
    tiered: bool,
    progress: Progress,
) -> Result<Outcome> {
    let listing = Listing::of_plain_table(input)?;
    let staging = Staging::new(input, &listing, out)?;
    let mut bins = Vec::new();
    for (dir, files) in &listing.partitions {
        fs::create_dir_all(staging.path().join(dir))?;
        bins.extend(pack(files, settings.file_bytes, tiered).into_iter().map(|files| (dir, files)));
    }
    let (merged, kept): (Vec<_>, Vec<_>) = bins.into_iter().partition(|(_, files)| files.len() > 1);

    let mut outcome = Outcome::default();
    for (dir, files) in &kept {
        keep(files[0], &staging.path().join(dir), &mut outcome)?;
    }
    if !merged.is_empty() {
        let schema =
            TableSchema::merge(merged.iter().flat_map(|(_, files)| files.iter().copied()))?;
        let jobs =
            merged.into_iter().map(|(dir, files)| Job { dir: staging.path().join(dir), files });
        // Each bin was packed to the target size, so the writer must not split it again.
        let settings = Settings { file_bytes: u64::MAX, ..*settings };
        outcome.add(run_jobs(
            &schema,
            jobs.collect(),
            &Arrangement::default(),
            &settings,
            progress,
        )?);
    }
    staging.commit(input, &listing).map(|()| outcome)
}

/// Packs files into bins of up to `target` bytes, each to be merged into one file. A file alone in
/// its bin stays as it is.
fn pack(files: &[DataFile], target: u64, tiered: bool) -> Vec<Vec<&DataFile>> {
    let (mut small, large): (Vec<_>, Vec<_>) =
        files.iter().partition(|file| is_small(file, target));
    if tiered {
        small.sort_by_key(|file| file.bytes);
    }
    // Each bin's total size, and its files.
    let mut bins: Vec<(u64, Vec<&DataFile>)> = Vec::new();
    for file in small {
        let fits = |(bytes, files): &&mut (u64, Vec<&DataFile>)| {
            bytes + file.bytes <= target && !(tiered && file.bytes > TIER_RATIO * files[0].bytes)
        };
        match bins.iter_mut().rev().take(16).find(fits) {
            Some((bytes, files)) => {
                *bytes += file.bytes;
                files.push(file);
            }
            None => bins.push((file.bytes, vec![file])),
        }
    }
    bins.into_iter()
        .map(|(_, files)| files)
        .chain(large.into_iter().map(|file| vec![file]))
        .collect()
}

/// Links a file and its sidecar into `dir`, or copies them where that cannot be done.
fn keep(file: &DataFile, dir: &Path, outcome: &mut Outcome) -> Result<()> {
    let totals = Footer::read(file)?.totals();
    outcome.before.add(&totals);
    outcome.after.add(&totals);
    outcome.files_linked += 1;

    let name = file.path.file_name().unwrap_or_default();
    let sidecar = sidecar_name(name);
    for name in [name, &sidecar] {
        let (Ok(from), to) = (file.path.with_file_name(name).canonicalize(), dir.join(name)) else {
            continue;
        };
        if fs::hard_link(&from, &to).is_err() {
            let copied = fs::copy(&from, &to).and_then(|_| File::open(&to)?.sync_all());
            copied.with_context(|| format!("cannot copy {}", from.display()))?;
            outcome
                .notices
                .insert("files that could not be hard-linked into OUT were copied".into());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn packed(sizes: &[u64], target: u64, tiered: bool) -> Vec<Vec<u64>> {
        let file = |&bytes| DataFile { path: "f".into(), bytes, modified: std::time::UNIX_EPOCH };
        let files: Vec<_> = sizes.iter().map(file).collect();
        pack(&files, target, tiered)
            .iter()
            .map(|bin| bin.iter().map(|f| f.bytes).collect())
            .collect()
    }

    #[test]
    fn small_files_fill_bins_and_tiers_keep_sizes_apart() {
        let sizes = [60, 2, 80, 50, 3, 30, 2];
        assert_eq!(packed(&sizes, 100, false), [vec![60, 2], vec![50, 3, 30, 2], vec![80]]);
        assert_eq!(packed(&sizes, 100, true), [vec![2, 2, 3], vec![30, 50], vec![60], vec![80]]);
    }

    #[test]
    fn tiers_rewrite_each_byte_a_logarithmic_number_of_times() {
        let (mut sizes, mut rewritten) = (Vec::new(), 0);
        for _ in 0..1024 {
            sizes.push(1);
            let bins = packed(&sizes, u64::MAX, true);
            rewritten += bins.iter().filter(|bin| bin.len() > 1).flatten().sum::<u64>();
            sizes = bins.iter().map(|bin| bin.iter().sum()).collect();
        }
        assert!(rewritten <= 1024 * 15 && sizes.len() <= 10, "{rewritten} {sizes:?}");
    }
}
