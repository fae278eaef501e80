//! Bounds how many threads one kind of slow request can occupy.
//!
//! Without a bound, enough slow requests take every thread, and a `stat` waits behind them all.
//! A request that finds its lane full is queued, and its thread goes back to the kernel. The
//! threads that are in the lane work off the queue before they leave.

use std::collections::VecDeque;

use parking_lot::Mutex;

use crate::fs::creator::under_present_ids;

/// A queued request.
type Job<C> = Box<dyn FnOnce(&C) + Send>;

/// A concurrency limit and a queue for one kind of request. Each request is passed a context `C`.
pub(super) struct Lane<C> {
    /// The most requests that run at once.
    width: usize,
    state: Mutex<State<C>>,
}

/// How many of a lane's requests are running, and those that are queued.
struct State<C> {
    running: usize,
    waiting: VecDeque<Job<C>>,
}

/// A thread's slot in a lane. Dropping it runs the queued requests on that thread.
pub(super) struct Turn<'a, C>(&'a Lane<C>, &'a C);

impl<C: 'static> Lane<C> {
    /// A lane that runs up to `width` requests at once, and at least one.
    pub(super) fn new(width: usize) -> Self {
        Self { width: width.max(1), state: State { running: 0, waiting: VecDeque::new() }.into() }
    }

    /// Runs `job` now, or if the lane is full, queues it for a thread that is already in the lane.
    pub(super) fn run(&self, context: &C, job: impl FnOnce(&C) + Send + 'static) {
        let mut state = self.state.lock();
        if state.running >= self.width {
            return state.waiting.push_back(Box::new(under_present_ids(job)));
        }
        state.running += 1;
        drop(state);
        let _turn = Turn(self, context);
        job(context);
    }

    /// Whether a request would have to wait.
    pub(crate) fn is_full(&self) -> bool {
        self.state.lock().running >= self.width
    }

    /// Takes a slot even if the lane is full, for a request that cannot be queued.
    pub(crate) fn enter<'a>(&'a self, context: &'a C) -> Turn<'a, C> {
        self.state.lock().running += 1;
        Turn(self, context)
    }
}

impl<C> Drop for Turn<'_, C> {
    fn drop(&mut self) {
        let Self(lane, context) = *self;
        loop {
            let mut state = lane.state.lock();
            let Some(job) = state.waiting.pop_front() else { return state.running -= 1 };
            drop(state);
            job(context);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use rustix::fs::{MemfdFlags, memfd_create};
    use rustix::process::geteuid;

    use super::*;
    use crate::fs::creator::Caller;

    #[test]
    fn a_full_lane_queues_without_waiting_and_its_thread_works_the_queue_off() {
        let (lane, done) = (Lane::<Mutex<Vec<u32>>>::new(1), Mutex::default());
        let slow = lane.enter(&done);
        assert!(lane.is_full());
        (1..3).for_each(|number| lane.run(&done, move |done| done.lock().push(number)));
        assert_eq!(*done.lock(), [0; 0]);
        drop(slow);
        lane.run(&done, |done| done.lock().push(3));
        assert_eq!(*done.lock(), [1, 2, 3]);
    }

    #[test]
    fn a_queued_job_runs_as_its_own_caller() {
        let (lane, owners) = (Lane::<Mutex<Vec<u32>>>::new(1), Mutex::default());
        let act = |uid| Caller { uid: Some(uid), gid: Some(uid), pid: 0 }.act();
        let create = |owners: &Mutex<Vec<u32>>| {
            let file = std::fs::File::from(memfd_create("owned", MemfdFlags::empty()).unwrap());
            owners.lock().push(file.metadata().unwrap().uid());
        };
        let slow = lane.enter(&owners);
        for uid in [0, 4101] {
            let _acting = act(uid);
            lane.run(&owners, create);
        }
        let _acting = act(4102);
        drop(slow);
        create(&owners);
        // A daemon that is not root acts as nobody else.
        let acted = |uid| if geteuid().is_root() { uid } else { geteuid().as_raw() };
        assert_eq!(*owners.lock(), [0, 4101, 4102].map(acted));
    }
}
