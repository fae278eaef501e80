//! How other threads command the optimizer, and how it keeps out of readers' way.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use anyhow::{Result, bail};
use crossbeam_channel::{Sender, unbounded};
use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use crate::daemon::control::Progress;
use crate::workload::NamedPattern;

/// What `colfs optimize` did.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    pub files_built: usize,
    /// Builds that ended in an error, each with its path.
    pub failures: Vec<String>,
}

enum Update {
    Progress(Progress),
    Finished(Result<Outcome>),
}

pub(super) struct Order {
    pub force: bool,
    pub patterns: Vec<NamedPattern>,
    updates: Sender<Update>,
}

impl Order {
    pub fn report(&self, progress: Progress) {
        let _ = self.updates.send(Update::Progress(progress));
    }

    pub fn finish(self, outcome: Result<Outcome>) {
        let _ = self.updates.send(Update::Finished(outcome));
    }
}

#[derive(Default)]
struct Queue {
    orders: VecDeque<Order>,
    stopping: bool,
}

#[derive(Default)]
pub struct Orders {
    queue: Mutex<Queue>,
    changed: Condvar,
}

impl Orders {
    /// Has the optimizer plan and build now, and waits for it.
    pub fn optimize(
        &self,
        force: bool,
        patterns: Vec<NamedPattern>,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Outcome> {
        let (updates, inbox) = unbounded();
        self.queue.lock().orders.push_back(Order { force, patterns, updates });
        self.changed.notify_all();
        for update in inbox {
            match update {
                Update::Progress(step) => progress(step),
                Update::Finished(_) if self.is_stopping() => bail!("it was unmounted meanwhile"),
                Update::Finished(outcome) => return outcome,
            }
        }
        bail!("the optimizer failed; see the daemon's log")
    }

    pub fn stop(&self) {
        self.queue.lock().stopping = true;
        self.changed.notify_all();
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.queue.lock().stopping
    }

    /// Whether background work should make way.
    pub(super) fn is_wanted(&self) -> bool {
        let queue = self.queue.lock();
        queue.stopping || !queue.orders.is_empty()
    }

    /// Sleeps, but not while an order waits. Fails once the mount is stopping.
    pub(super) fn rest(&self, time: Duration) -> io::Result<()> {
        let mut queue = self.queue.lock();
        self.changed.wait_while_for(&mut queue, |q| !q.stopping && q.orders.is_empty(), time);
        if queue.stopping { Err(io::ErrorKind::Interrupted.into()) } else { Ok(()) }
    }

    /// The next order, if one comes within `patience`.
    pub(super) fn next(&self, patience: Duration) -> io::Result<Option<Order>> {
        self.rest(patience).map(|()| self.queue.lock().orders.pop_front())
    }
}
