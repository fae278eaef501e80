//! The way to a network filesystem: what requests cost there, and how many have been made.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use bytes::Bytes;
use colfs_format::PAGE;
use colfs_plan::NetworkModel;
use colfs_system::reopen;
use parking_lot::Mutex;
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl, fstatfs};
use serde::{Deserialize, Serialize};

use super::cache::FUSE;

/// The `statfs` magic numbers of NFS, CIFS, SMB2, Ceph, Lustre, GPFS, BeeGFS and AFS.
const NETWORK_FILESYSTEMS: [u32; 8] = [
    0x6969,
    0xff53_4d42,
    0xfe53_4d42,
    0x00c3_6400,
    0x0bd0_0bd0,
    0x4750_4653,
    0x1983_0326,
    0x6b41_4653,
];
/// About how many requests the live timings are averaged over.
const RECENT_REQUESTS: f64 = 32.0;

/// What reaches the files of a filesystem that may be on a network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Client {
    /// A client in the kernel. It is on a network, and shows the server's inode numbers and times.
    Kernel,
    /// A FUSE program. Only a probe can tell where its files are, and it may number them afresh.
    Fuse,
}

impl Client {
    /// The client of the filesystem that holds `dir`. `None` for one that is surely local.
    pub(crate) fn of(dir: BorrowedFd) -> Option<Self> {
        match fstatfs(dir).ok()?.f_type as u32 {
            FUSE => Some(Self::Fuse),
            kind => NETWORK_FILESYSTEMS.contains(&kind).then_some(Self::Kernel),
        }
    }

    /// Whether its files count as remote, given what a probe has measured.
    pub(crate) fn is_remote(self, model: &NetworkModel) -> bool {
        self == Self::Kernel || model.is_remote()
    }
}

/// Counts and times the requests to one network filesystem.
#[derive(Default)]
pub(crate) struct Link {
    timings: Mutex<Timings>,
    requests: AtomicU64,
    bytes: AtomicU64,
    failures: AtomicU64,
    under_way: AtomicU64,
}

/// The model of a link, and the mean time of its latest requests.
#[derive(Default)]
struct Timings {
    model: Option<NetworkModel>,
    request_ms: Option<f64>,
}

/// A snapshot of a [`Link`]. The counts are since the daemon started.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LinkStatus {
    /// `None` until it has been probed.
    pub model: Option<NetworkModel>,
    pub requests: u64,
    pub bytes_fetched: u64,
    pub failures: u64,
    pub under_way: u64,
    /// The mean time of the latest requests.
    pub request_ms: Option<f64>,
}

impl Link {
    /// The model to plan by.
    pub(crate) fn model(&self) -> NetworkModel {
        self.timings.lock().model.unwrap_or(NetworkModel::OBJECT_STORE)
    }

    /// Puts a model that was measured, saved or given to use.
    pub(crate) fn set_model(&self, model: NetworkModel) {
        self.timings.lock().model = Some(model);
    }

    /// Counts a `read` of the source, which returns how many bytes it got.
    pub(crate) fn count(&self, read: impl FnOnce() -> io::Result<usize>) -> io::Result<usize> {
        self.requests.fetch_add(1, Relaxed);
        self.under_way.fetch_add(1, Relaxed);
        let result = read();
        self.under_way.fetch_sub(1, Relaxed);
        match result {
            Ok(length) => self.bytes.fetch_add(length as u64, Relaxed),
            Err(_) => self.failures.fetch_add(1, Relaxed),
        };
        result
    }

    /// Reads exactly `bytes`, which start on a page. The time corrects the model if the request was
    /// alone and the handle `is_used`, since a first read may pay for the open too.
    pub(crate) fn fetch(
        &self,
        file: &File,
        bytes: &Range<u64>,
        is_used: bool,
    ) -> io::Result<Bytes> {
        let (started, was_idle) = (Instant::now(), self.under_way.load(Relaxed) == 0);
        let mut fetched = Bytes::new();
        self.count(|| {
            fetched = read_aligned(file, bytes)?;
            Ok(fetched.len())
        })?;
        let ms = started.elapsed().as_secs_f64() * 1e3;
        let blend = |mean: f64, sample: f64| mean + (sample - mean) / RECENT_REQUESTS;
        let Timings { model, request_ms } = &mut *self.timings.lock();
        *request_ms = Some(request_ms.map_or(ms, |mean| blend(mean, ms)));
        if let Some(model) = model.as_mut().filter(|_| is_used && was_idle) {
            let waited_ms = ms - fetched.len() as f64 * 1e3 / model.bytes_per_second;
            // One request that hung says little about the next.
            let sample = waited_ms.clamp(model.first_byte_ms / 4.0, model.first_byte_ms * 4.0);
            model.first_byte_ms = blend(model.first_byte_ms, sample);
        }
        Ok(fetched)
    }

    /// Takes a snapshot.
    pub(crate) fn status(&self) -> LinkStatus {
        let Timings { model, request_ms } = *self.timings.lock();
        LinkStatus {
            model,
            request_ms,
            requests: self.requests.load(Relaxed),
            bytes_fetched: self.bytes.load(Relaxed),
            failures: self.failures.load(Relaxed),
            under_way: self.under_way.load(Relaxed),
        }
    }
}

/// Opens a file again, for reads that the kernel neither caches nor reads ahead of.
pub(crate) fn open_direct(file: impl AsFd) -> io::Result<File> {
    reopen(file, OFlags::RDONLY | OFlags::DIRECT)
}

/// Has the reads of a file that is open already do the same, where its filesystem allows that.
pub(crate) fn make_direct(file: &File) {
    let _ = fcntl_getfl(file).and_then(|flags| fcntl_setfl(file, flags | OFlags::DIRECT));
}

/// Reads exactly `bytes` in one call, into a buffer that suits `O_DIRECT`.
pub(super) fn read_aligned(file: &File, bytes: &Range<u64>) -> io::Result<Bytes> {
    let (length, page) = ((bytes.end - bytes.start) as usize, PAGE as usize);
    let mut buffer = vec![0; length.next_multiple_of(page) + page];
    let start = buffer.as_ptr().align_offset(page);
    match file.read_at(&mut buffer[start..][..length.next_multiple_of(page)], bytes.start)? {
        got if got == length => Ok(Bytes::from(buffer).slice(start..start + length)),
        _ => Err(io::Error::other("the file's size is not as it was shown")),
    }
}
