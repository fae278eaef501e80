//! Parses a file's metadata in the background, when doing so during a read would take many seeks.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender, bounded};

use super::{Reader, Server};

/// The most handles that may wait to be mapped. Nothing is learned from a handle that finds the
/// queue full.
const MAX_WAITING: usize = 512;

/// An item in the mapper's queue.
enum Job {
    /// Map the file of this handle.
    Map(Arc<Reader>),
    /// Dropped when its turn comes, which tells `wait` that all earlier jobs are done.
    Mark(Sender<()>),
}

/// The queue of handles whose files are waiting to be mapped in the background.
pub struct Mapper(Sender<Job>, Receiver<Job>);

impl Default for Mapper {
    fn default() -> Self {
        let (sender, receiver) = bounded(MAX_WAITING);
        Self(sender, receiver)
    }
}

impl Mapper {
    /// Queues a handle to have its file mapped. Returns false if the queue is full.
    pub(super) fn enqueue(&self, reader: Arc<Reader>) -> bool {
        self.0.try_send(Job::Map(reader)).is_ok()
    }

    /// Returns when every handle that is waiting now has its map.
    pub(crate) fn wait(&self) {
        let (mark, reached) = bounded(0);
        let _ = self.0.send(Job::Mark(mark));
        let _ = reached.recv();
    }

    /// Runs the queued jobs forever, on the mapper's own thread.
    pub fn run(&self, server: &Server) {
        for job in &self.1 {
            match job {
                Job::Map(reader) => _ = catch_unwind(AssertUnwindSafe(|| reader.map_late(server))),
                Job::Mark(mark) => drop(mark),
            }
        }
    }
}
