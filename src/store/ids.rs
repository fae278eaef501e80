//! The ids and offsets used in layouts. Each has its own type so that they cannot be mixed up.

use std::ops::{Add, Range, Sub};

use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

/// The hash of a table's name, which identifies the table in layouts and state files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TableId(pub u64);

impl TableId {
    /// The id of the table with this name.
    pub fn of(name: &str) -> Self {
        Self(XxHash3_64::oneshot(name.as_bytes()))
    }
}

/// A random number that tells which plan a layout was built to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlanId(pub u64);

/// A physical offset: a place in the file that holds a layout. A plain `u64` offset is always a
/// logical one, in the file as readers see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LayoutOffset(pub u64);

impl LayoutOffset {
    /// The `length` bytes that start here.
    pub fn extent(self, length: u64) -> Range<Self> {
        self..self + length
    }

    /// The range as plain file offsets, for a system call.
    pub(crate) fn raw(range: &Range<Self>) -> Range<u64> {
        range.start.0..range.end.0
    }
}

impl Add<u64> for LayoutOffset {
    type Output = Self;

    fn add(self, bytes: u64) -> Self {
        Self(self.0 + bytes)
    }
}

impl Sub for LayoutOffset {
    type Output = u64;

    fn sub(self, earlier: Self) -> u64 {
        self.0 - earlier.0
    }
}
