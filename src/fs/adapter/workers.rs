//! Keeps few threads waiting for requests, and calls in the others when those are all busy.
//!
//! A request blocks its thread while the device works, so there are many more threads than cores.
//! The kernel wakes them in rotation, which would give every request a thread that the processor's
//! caches have forgotten.

use std::cell::OnceCell;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Sender, bounded};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// After this many requests in a row, a caller is taken to be alone.
const LONE_STREAK: u32 = 16;
/// A lone caller's next request is watched for this long. Waking a core that has gone to sleep
/// takes longer than answering from the cache.
const WATCH: Duration = Duration::from_micros(100);

pub(crate) struct WorkerPool {
    cores: usize,
    device: OnceLock<OwnedFd>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Members that have gone back to the kernel. A thread is a member from its first shift.
    listening: usize,
    /// Each wakes when its sender is dropped. The latest is last.
    resting: Vec<Sender<()>>,
    stopped: bool,
    /// The thread behind the latest requests, and how many they were.
    streak: (u32, u32),
}

/// One request. It must outlive the reply and every lock, since dropping it may put the thread to
/// rest.
#[must_use]
pub(super) struct ActiveRequest<'a> {
    workers: &'a WorkerPool,
    is_lone: bool,
}

/// A member ends with the session, which then waits for all the others.
struct Worker(Arc<WorkerPool>);

thread_local! {
    static WORKER: OnceCell<Worker> = const { OnceCell::new() };
}

impl WorkerPool {
    pub(crate) fn new(cores: usize) -> Arc<Self> {
        Arc::new(Self { cores, device: OnceLock::new(), state: Mutex::default() })
    }

    /// Names the descriptor that requests arrive on.
    pub(crate) fn attach(&self, device: OwnedFd) {
        let _ = self.device.set(device);
    }

    /// To be called by every handler that may block. `caller` is a thread id, or 0 if unknown.
    pub(super) fn begin(self: &Arc<Self>, caller: u32) -> ActiveRequest<'_> {
        let mut state = self.state.lock();
        WORKER.with(|worker| {
            worker.get_or_init(|| {
                state.listening += 1;
                Worker(self.clone())
            });
        });
        state.listening -= 1;
        if state.listening == 0 && state.resting.pop().is_some() {
            state.listening = 1;
        }
        state.streak = match state.streak {
            streak if caller == 0 => streak,
            (last, count) if last == caller => (caller, count.saturating_add(1)),
            _ => (caller, 1),
        };
        ActiveRequest { workers: self, is_lone: caller != 0 && state.streak.1 >= LONE_STREAK }
    }

    /// Returns when a request is waiting, or soon anyway.
    fn watch(&self) {
        let Some(device) = self.device.get().filter(|_| self.cores > 1) else { return };
        let (started, mut device) = (Instant::now(), [PollFd::new(device, PollFlags::IN)]);
        while started.elapsed() < WATCH && poll(&mut device, Some(&Timespec::default())) == Ok(0) {
            thread::yield_now();
        }
    }
}

impl Drop for ActiveRequest<'_> {
    fn drop(&mut self) {
        let mut state = self.workers.state.lock();
        if state.listening > self.workers.cores && !state.stopped && !thread::panicking() {
            let (alarm, rest) = bounded(0);
            state.resting.push(alarm);
            drop(state);
            let _ = rest.recv();
            return;
        }
        state.listening += 1;
        drop(state);
        if self.is_lone {
            self.workers.watch();
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let state = &mut *self.0.state.lock();
        state.listening += state.resting.drain(..).count();
        state.stopped = true;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::sync::Barrier;

    use crossbeam_channel::unbounded;

    use super::*;

    const THREADS: usize = 12;

    #[test]
    fn few_threads_share_quick_requests_and_all_come_for_slow_ones() {
        let workers = WorkerPool::new(2);
        let (requests, queue) = unbounded::<Arc<Barrier>>();
        let (reply, replies) = unbounded();
        let member = || {
            for barrier in &queue {
                let _active = workers.begin(0);
                barrier.wait();
                reply.send(thread::current().id()).unwrap();
            }
        };
        // The scope ends only if closing the queue also wakes those that rest.
        thread::scope(|scope| {
            (0..THREADS).for_each(|_| drop(scope.spawn(member)));
            let requests = requests;
            let ask = |at_once| {
                let barrier = Arc::new(Barrier::new(at_once));
                (0..at_once).for_each(|_| requests.send(barrier.clone()).unwrap());
                let served: Vec<_> = replies.iter().take(at_once).collect();
                let idle = |state: &State| state.listening + state.resting.len();
                while idle(&workers.state.lock()) < THREADS {
                    thread::yield_now();
                }
                served
            };
            for _ in 0..3 {
                assert_eq!(ask(THREADS).len(), THREADS);
                let quick: HashSet<_> = (0..100).flat_map(|_| ask(1)).collect();
                assert!(quick.len() <= 3, "{} threads took turns", quick.len());
            }
        });
    }
}
