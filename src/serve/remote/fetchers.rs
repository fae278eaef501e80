//! The threads that make the requests to one network filesystem, side by side.

use std::sync::{Arc, Once};
use std::thread;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, select_biased, unbounded};
use tracing::warn;

/// The most threads. Readers that wait make requests too.
const MAX_FETCHERS: usize = 32;
/// How often a thread that has no work looks whether it is needed.
const NAP: Duration = Duration::from_secs(1);

/// Work that waits for the source.
type Job = Box<dyn FnOnce() + Send>;

/// What a job is for, the most urgent first.
#[derive(Clone, Copy)]
pub(super) enum Urgency {
    /// A piece that a reader waits for.
    Awaited,
    /// A piece that a reader is expected to ask for.
    Expected,
    /// Opening a file that a query is expected to read.
    NextFile,
}

/// A queue for each urgency, and the threads that work them off until this is dropped.
pub(super) struct Fetchers {
    queues: [(Sender<Job>, Receiver<Job>); 3],
    started: Once,
}

impl Fetchers {
    /// Empty queues, with no threads yet.
    pub(super) fn new() -> Self {
        Self { queues: std::array::from_fn(|_| unbounded()), started: Once::new() }
    }

    /// Starts the threads, unless that is done. Only so many take work as `width` says at the time. It
    /// gives `None` once they are to end.
    pub(super) fn start(&self, width: impl Fn() -> Option<usize> + Send + Sync + 'static) {
        self.started.call_once(|| {
            let width = Arc::new(width);
            for number in 0..MAX_FETCHERS {
                let (queues, width) = (self.queues.each_ref().map(|q| q.1.clone()), width.clone());
                let work = move || work(&queues, || Some(number < width()?));
                if let Err(error) = thread::Builder::new().name("fetcher".into()).spawn(work) {
                    warn!(%error, threads = number, "cannot start all the threads that fetch");
                    break;
                }
            }
        });
    }

    /// Queues a job, which goes before all that are less urgent.
    pub(super) fn add(&self, urgency: Urgency, job: impl FnOnce() + Send + 'static) {
        let _ = self.queues[urgency as usize].0.send(Box::new(job));
    }
}

fn work([awaited, expected, next_file]: &[Receiver<Job>; 3], is_needed: impl Fn() -> Option<bool>) {
    while let Some(is_needed) = is_needed() {
        if !is_needed {
            thread::sleep(NAP);
            continue;
        }
        let job = select_biased! {
            recv(awaited) -> job => job,
            recv(expected) -> job => job,
            recv(next_file) -> job => job,
        };
        job.into_iter().for_each(|job| job());
    }
}
