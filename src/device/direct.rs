//! Timed reads that bypass the page cache.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::time::Instant;

use colfs_format::{PAGE, whole_pages};

use super::open_direct;

const BUFFER_BYTES: usize = super::ONE_REQUEST as usize;

/// Reads one file with `O_DIRECT`, for the sake of timing it.
pub(crate) struct DirectReader(File);

impl DirectReader {
    /// Reopens `file` with `O_DIRECT`. Fails with `InvalidInput` where the filesystem has no direct
    /// I/O.
    pub(crate) fn open(file: impl AsFd) -> io::Result<Self> {
        open_direct(file).map(Self)
    }

    /// Reads the pages that hold `bytes`, and returns the milliseconds that it took.
    pub(crate) fn time(&self, bytes: &Range<u64>) -> io::Result<f64> {
        let bytes = whole_pages(bytes);
        // Filled, so that no page of it is first touched while the clock runs.
        let mut buffer =
            vec![1u8; BUFFER_BYTES.min((bytes.end - bytes.start) as usize) + PAGE as usize];
        let aligned = buffer.as_ptr().align_offset(PAGE as usize);
        let started = Instant::now();
        for start in bytes.clone().step_by(BUFFER_BYTES) {
            let length = BUFFER_BYTES.min((bytes.end - start) as usize);
            self.0.read_at(&mut buffer[aligned..][..length], start)?;
        }
        Ok(started.elapsed().as_secs_f64() * 1e3)
    }
}
