//! Fills the column cache with the hot columns of a file before anyone reads it.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use colfs_format::{Chunk, ColumnMap, Unmapped};
use colfs_workload::{Binding, Table};

use super::commands::Progress;
use super::context::Context;
use super::listing::FileListing;
use super::policy::Mode;
use crate::serve::{RemoteHandle, Traffic};
use crate::source::SourceFile;
use crate::store::TableId;

/// The bytes a second that are fetched unasked, unless `--build-rate` is given.
const DEFAULT_RATE: u64 = 20_000_000;
/// A file is expected to get this many queries soon, which sets the heat that its columns start with.
const EXPECTED_QUERIES: f64 = 8.0;
/// A column that a smaller share of the visits reads is not fetched unasked.
const MIN_SHARE: f64 = 0.05;
/// The most that is requested at once.
const BATCH_BYTES: u64 = 4 << 20;

/// Bytes of a file, with the reads that they are expected to be worth.
type Hot = (Range<u64>, f64);

impl Context {
    /// Carries out `colfs optimize` for `tables` on network filesystems, whose files are in `listing`.
    pub(super) fn warm_all(
        &self,
        (tables, listing): (&[Arc<Table>], &FileListing),
        progress: &mut dyn FnMut(Progress),
    ) {
        let files = Vec::from_iter(tables.iter().flat_map(|table| listing.wanted(table)));
        let bytes = files.iter().map(|(file, _)| file.version.size).sum();
        let share = self.server.store.cache.share(bytes);
        for (done, (file, _)) in files.iter().enumerate().take_while(|_| !self.commands.is_halted())
        {
            progress(Progress { task: "caching".into(), done, total: files.len() });
            if let Err(error) = self.warm(&file.path, share, Mode::Requested) {
                self.add_failure(file.path.display(), error);
            }
        }
    }

    /// Fetches the hottest columns of the file at `path`, up to this `share` of its size.
    pub(super) fn warm(&self, path: &Path, share: f64, mode: Mode) -> io::Result<()> {
        let source = &self.server.source;
        let place =
            source.place_of_file(path).filter(|_| source.admits(path) && !self.settings.observe);
        let Some(place) = place else { return Ok(()) };
        let table = TableId::of(&place.table);
        let Some((handle, found)) = self.open_cached(source.open_file(path)?, table) else {
            return Ok(());
        };
        let map = match handle.map(source, &mut Traffic::default()) {
            Ok(map) => map,
            Err(why @ Unmapped::Unreadable(_)) => return Err(io::Error::other(why)),
            Err(_) => return Ok(()),
        };
        let Some(binding) = self.server.bind(&found, &place, &map) else { return Ok(()) };
        let least = if mode == Mode::Background { MIN_SHARE } else { 0.0 };
        let room = (share * found.version.size as f64) as u64;
        let shares = self.shares(&binding, &map);
        let tail = map.probed_from(binding.table().learned().tail_probe)..found.version.size;
        let metadata = map.buffered_footers().chain([tail]).map(|bytes| (bytes, EXPECTED_QUERIES));
        let columns = hottest(&map, &shares, least, room, |size| handle.worth(size));
        self.fill(&handle, metadata.chain(columns), mode)?;

        let sidecar = binding.table().learned().reads_sidecars().then(|| source.open_sidecar(path));
        match sidecar.and_then(|opened| self.open_cached(opened.ok()?, table)) {
            Some((handle, found)) => {
                self.fill(&handle, [(0..found.version.size, EXPECTED_QUERIES)], mode)
            }
            None => Ok(()),
        }
    }

    /// A handle on a file that the cache has an entry for.
    fn open_cached(
        &self,
        (file, found): (std::fs::File, SourceFile),
        table: TableId,
    ) -> Option<(RemoteHandle, SourceFile)> {
        found.version.wait_until_telling().then_some(())?;
        let handle = self.server.open_remote((file, found.clone()), table)?;
        handle.cached().is_some().then_some((handle, found))
    }

    /// For each column of `map`, the share of its table's visits that read it.
    fn shares(&self, binding: &Binding, map: &ColumnMap) -> Vec<f64> {
        let patterns = binding.table().heats(self.server.workload.now());
        let total: f64 = patterns.iter().map(|(_, heat)| heat).sum();
        let mut shares = vec![0.0; map.columns().len()];
        for (columns, heat) in &patterns {
            let indexes = columns.iter().filter_map(|&id| binding.index(id));
            indexes.for_each(|index| shares[index as usize] += heat / total);
        }
        shares
    }

    /// Fetches `ranges` in batches and within the limit on rate, until the cache would turn one down.
    fn fill(
        &self,
        handle: &RemoteHandle,
        ranges: impl IntoIterator<Item = Hot>,
        mode: Mode,
    ) -> io::Result<()> {
        let rate = self.settings.build_rate.or((mode == Mode::Background).then_some(DEFAULT_RATE));
        let fetch = |batch: &[Range<u64>]| {
            let (started, mut traffic) = (Instant::now(), Traffic::default());
            if !handle.fill(batch, &mut traffic) {
                return Err(io::Error::other("the source failed a request"));
            }
            let owed = Duration::from_secs_f64(
                rate.map_or(0.0, |rate| traffic.bytes as f64 / rate as f64),
            );
            self.commands.rest(owed.saturating_sub(started.elapsed()), Duration::ZERO)
        };
        let most = BATCH_BYTES.min(rate.unwrap_or(u64::MAX));
        let parts = ranges.into_iter().flat_map(|(bytes, reads)| {
            bytes
                .clone()
                .step_by(most as usize)
                .map(move |start| (start..bytes.end.min(start + most), reads))
        });
        let (mut batch, mut bytes) = (Vec::new(), 0);
        for (part, reads) in parts {
            let pages = handle.pages(&part);
            bytes += pages.end - pages.start;
            if !self.server.store.cache.would_take(bytes, reads) {
                break;
            }
            handle.cached().inspect(|cached| cached.expect(&pages, |_| reads));
            batch.push(pages);
            if bytes >= most {
                fetch(&std::mem::take(&mut batch))?;
                bytes = 0;
            }
        }
        fetch(&batch)
    }
}

/// The chunks whose columns more than the `least` share of visits read, the hottest first, as far as
/// they fit in `room`. `worth` gives what a read of a chunk counts for, by its size.
fn hottest(
    map: &ColumnMap,
    shares: &[f64],
    least: f64,
    mut room: u64,
    worth: impl Fn(u64) -> f64,
) -> Vec<Hot> {
    let read = map.chunks().iter().filter(|chunk| shares[chunk.column as usize] > least);
    let reads =
        |chunk: &Chunk| EXPECTED_QUERIES * shares[chunk.column as usize] * worth(chunk.size());
    let mut chunks = Vec::from_iter(read.map(|chunk| (chunk.bytes.clone(), reads(chunk))));
    chunks.sort_by(|a, b| b.1.total_cmp(&a.1));
    chunks.retain(|(bytes, _)| {
        let left = room.checked_sub(bytes.end - bytes.start);
        room = left.unwrap_or(room);
        left.is_some()
    });
    chunks
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hottest_columns_fill_the_room_and_rare_ones_stay_out() {
        let map = ColumnMap::regular(&[10, 500, 30, 40], 1);
        let chosen = hottest(&map, &[0.25, 0.75, 1.0, 0.01], 0.05, 100, |_| 1.0);
        assert_eq!(chosen, [(514..544, 8.0), (4..14, 2.0)]);
    }
}
