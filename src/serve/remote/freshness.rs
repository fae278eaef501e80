//! Tells whether a remote file is still as it was opened, with no round trip for each read.
//!
//! A read goes by what the kernel last heard of the file, which any `stat` or open brings up to date.
//! In case nobody makes one, the source is asked once a second, but a source that hangs is not waited for.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, TryRecvError, bounded};
use parking_lot::Mutex;

use crate::source::FileVersion;

/// How often the source is asked, and how long a read waits for its answer.
const INTERVAL: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_millis(500);

/// The version at which a handle was opened, and when that was last confirmed.
pub(crate) struct Freshness {
    pub version: FileVersion,
    /// Set for good once the source has shown another version, or an error.
    is_lost: Arc<AtomicBool>,
    /// How many changes had been made through the mount when it was last confirmed.
    changes: AtomicU64,
    /// When the source was last asked, and a channel that closes once it has answered.
    asked: Mutex<(Instant, Receiver<()>)>,
}

impl Freshness {
    /// A file that has shown this `version`, after so many `changes` through the mount.
    pub(crate) fn new(version: FileVersion, changes: u64) -> Self {
        let asked = (Instant::now(), bounded(0).1).into();
        Self { version, is_lost: Arc::default(), changes: changes.into(), asked }
    }

    /// Whether [`Self::holds`] would have to wait for the source, however long that takes.
    pub(crate) fn must_ask(&self, changes: u64) -> bool {
        self.changes.load(Relaxed) != changes
    }

    /// Whether `file` still has its version, now that so many `changes` have been made through the mount.
    pub(crate) fn holds(&self, file: &Arc<File>, changes: u64) -> bool {
        // The kernel does not hear a file's new times from a write, so it has to ask.
        if self.must_ask(changes) {
            judge(FileVersion::of(file), self.version, &self.is_lost);
            self.changes.store(changes, Relaxed);
        } else {
            self.ask_if_due(file).inspect(|answered| _ = answered.recv_timeout(PATIENCE));
            judge(FileVersion::last_shown(file), self.version, &self.is_lost);
        }
        !self.is_lost.load(Relaxed)
    }

    fn ask_if_due(&self, file: &Arc<File>) -> Option<Receiver<()>> {
        let (when, answered) = &mut *self.asked.lock();
        if when.elapsed() < INTERVAL || answered.try_recv() == Err(TryRecvError::Empty) {
            return None;
        }
        let (asking, answer) = bounded(0);
        (*when, *answered) = (Instant::now(), answer.clone());
        let (file, version, is_lost) = (file.clone(), self.version, self.is_lost.clone());
        let ask = move || {
            judge(FileVersion::of(&file), version, &is_lost);
            drop(asking);
        };
        if std::thread::Builder::new().spawn(ask).is_err() {
            self.is_lost.store(true, Relaxed);
        }
        Some(answer)
    }
}

fn judge(shown: io::Result<FileVersion>, opened: FileVersion, is_lost: &AtomicBool) {
    is_lost.fetch_or(shown.ok() != Some(opened), Relaxed);
}
