//! Maps files in the background, when doing so would take many seeks.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender, bounded};

use super::{Reader, Server};

/// The most handles that wait. Nothing is learned from further ones.
const MAX_WAITING: usize = 512;

enum Job {
    Map(Arc<Reader>),
    /// Dropped when its turn comes.
    Mark(Sender<()>),
}

pub struct Mapper(Sender<Job>, Receiver<Job>);

impl Default for Mapper {
    fn default() -> Self {
        let (sender, receiver) = bounded(MAX_WAITING);
        Self(sender, receiver)
    }
}

impl Mapper {
    /// Returns whether there was room.
    pub(super) fn enqueue(&self, reader: Arc<Reader>) -> bool {
        self.0.try_send(Job::Map(reader)).is_ok()
    }

    /// Returns when every handle that is waiting now has its map.
    pub(crate) fn wait(&self) {
        let (mark, reached) = bounded(0);
        let _ = self.0.send(Job::Mark(mark));
        let _ = reached.recv();
    }

    /// The body of its thread.
    pub fn run(&self, server: &Server) {
        for job in &self.1 {
            match job {
                Job::Map(reader) => _ = catch_unwind(AssertUnwindSafe(|| reader.map_late(server))),
                Job::Mark(mark) => drop(mark),
            }
        }
    }
}
