//! How other threads command the optimizer, and how it keeps out of readers' way.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use colfs_workload::NamedPattern;
use crossbeam_channel::{Sender, unbounded};
use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

/// How far a long task has come.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub task: String,
    pub done: usize,
    pub total: usize,
}

/// What `colfs optimize` did.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Outcome {
    pub files_built: usize,
    /// What could not be read, planned or built, each with its path.
    pub failures: Vec<String>,
    /// Columns of `--workload` that were left out, each after its table.
    #[serde(default)]
    pub unknown_columns: Vec<String>,
}

enum Update {
    Progress(Progress),
    Finished(Result<Outcome>),
}

pub(crate) enum Task {
    Optimize {
        force: bool,
        patterns: Vec<NamedPattern>,
    },
    /// The layouts of the table with this name.
    Drop(String),
    /// Nothing. Its answer shows that the work before it is over.
    Report,
}

pub(crate) struct Command {
    pub task: Task,
    updates: Sender<Update>,
}

impl Command {
    pub(crate) fn report(&self, progress: Progress) {
        let _ = self.updates.send(Update::Progress(progress));
    }

    pub(crate) fn finish(self, outcome: Result<Outcome>) {
        let _ = self.updates.send(Update::Finished(outcome));
    }
}

#[derive(Default)]
struct Queue {
    commands: VecDeque<Command>,
    stopping: bool,
    paused: bool,
}

impl Queue {
    fn is_halted(&self) -> bool {
        self.stopping || self.paused
    }
}

#[derive(Default)]
pub(crate) struct CommandQueue {
    queue: Mutex<Queue>,
    changed: Condvar,
}

impl CommandQueue {
    /// Has the optimizer do a task now, and waits for it.
    pub(crate) fn submit(&self, task: Task, progress: &mut dyn FnMut(Progress)) -> Result<Outcome> {
        let (updates, inbox) = unbounded();
        let mut queue = self.queue.lock();
        ensure!(!queue.stopping, "MNT has been unmounted, and its daemon only serves what is left");
        queue.commands.push_back(Command { task, updates });
        drop(queue);
        self.changed.notify_all();
        for update in inbox {
            match update {
                Update::Progress(step) => progress(step),
                Update::Finished(_) if self.queue.lock().stopping => {
                    bail!("it was unmounted meanwhile")
                }
                Update::Finished(outcome) => return outcome,
            }
        }
        bail!("the optimizer failed; see the daemon's log")
    }

    pub(crate) fn stop(&self) {
        let mut queue = self.queue.lock();
        queue.stopping = true;
        queue.commands.drain(..).for_each(|command| command.finish(Ok(Outcome::default())));
        self.changed.notify_all();
    }

    /// Returns once a build under way has been abandoned.
    pub(crate) fn set_paused(&self, paused: bool) -> Result<()> {
        self.queue.lock().paused = paused;
        self.submit(Task::Report, &mut |_| ()).map(drop)
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.queue.lock().paused
    }

    /// Whether all work should be abandoned.
    pub(super) fn is_halted(&self) -> bool {
        self.queue.lock().is_halted()
    }

    /// Whether background work should make way.
    pub(super) fn has_waiting(&self) -> bool {
        let queue = self.queue.lock();
        queue.is_halted() || !queue.commands.is_empty()
    }

    /// Sleeps for `least`, and on to `most` unless an order waits. Fails once work is halted.
    pub(crate) fn rest(&self, least: Duration, most: Duration) -> io::Result<()> {
        let mut queue = self.queue.lock();
        self.changed.wait_while_for(&mut queue, |q| !q.is_halted(), least);
        let more = most.saturating_sub(least);
        self.changed.wait_while_for(&mut queue, |q| !q.is_halted() && q.commands.is_empty(), more);
        if queue.is_halted() { Err(io::ErrorKind::Interrupted.into()) } else { Ok(()) }
    }

    /// The next order, if one comes within `patience`. Fails once the mount is stopping.
    pub(crate) fn next(&self, patience: Duration) -> io::Result<Option<Command>> {
        let mut queue = self.queue.lock();
        self.changed.wait_while_for(&mut queue, |q| !q.stopping && q.commands.is_empty(), patience);
        if queue.stopping {
            Err(io::ErrorKind::Interrupted.into())
        } else {
            Ok(queue.commands.pop_front())
        }
    }
}
