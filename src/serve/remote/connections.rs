//! Keeps handles on the source's files open between requests.
//!
//! rclone serves the reads of one handle in turn, so each request under way needs its own. It also
//! spends a request on each handle's first read, so they are worth keeping.

use std::collections::VecDeque;
use std::fs::File;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::source::{FileId, FileVersion};

/// The most handles that are kept, and for how long.
const MAX_IDLE: usize = 512;
const IDLE: Duration = Duration::from_secs(60);

/// A handle that no request is using.
struct Idle {
    of: (FileId, FileVersion),
    handle: File,
    since: Instant,
}

/// The idle handles, the longest idle first. Closing one may wait for the source, so that is never
/// done under the lock.
#[derive(Default)]
pub(super) struct Connections(Mutex<VecDeque<Idle>>);

impl Connections {
    /// Takes the handle on this version of a file that was used last, if any is idle.
    pub(super) fn take(&self, of: (FileId, FileVersion)) -> Option<File> {
        let mut idle = self.0.lock();
        let place = idle.iter().rposition(|idle| idle.of == of)?;
        idle.remove(place).map(|idle| idle.handle)
    }

    /// Keeps a handle for later.
    pub(super) fn put(&self, of: (FileId, FileVersion), handle: File) {
        let mut idle = self.0.lock();
        idle.push_back(Idle { of, handle, since: Instant::now() });
        let closing = (idle.len() > MAX_IDLE).then(|| idle.pop_front());
        drop((idle, closing));
    }

    /// Closes the handles on a file.
    pub(super) fn close(&self, id: FileId) {
        self.close_if(|idle| idle.of.0 == id);
    }

    /// Closes the handles that have been idle for long.
    pub(super) fn expire(&self) {
        self.close_if(|idle| idle.since.elapsed() > IDLE);
    }

    fn close_if(&self, goes: impl Fn(&Idle) -> bool) {
        let mut idle = self.0.lock();
        let closing: VecDeque<_>;
        (closing, *idle) = idle.drain(..).partition(goes);
        drop((idle, closing));
    }
}
