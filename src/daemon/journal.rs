//! What the optimizer is doing, and what it has done lately.

use std::collections::VecDeque;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

const MAX_SWAPS: usize = 1000;

/// The layout that is being built.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Building {
    pub table: String,
    pub path: String,
    /// Files that wait behind it.
    pub queued: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Swap {
    /// Seconds since 1970.
    pub time: f64,
    pub table: String,
    pub path: String,
    pub bytes: u64,
}

#[derive(Default)]
pub struct Journal {
    pub building: Mutex<Option<Building>>,
    swaps: Mutex<VecDeque<Swap>>,
}

impl Journal {
    pub fn add(&self, swap: Swap) {
        let mut swaps = self.swaps.lock();
        swaps.truncate(MAX_SWAPS - 1);
        swaps.push_front(swap);
    }

    /// The latest first.
    pub fn swaps(&self) -> Vec<Swap> {
        self.swaps.lock().iter().cloned().collect()
    }
}
