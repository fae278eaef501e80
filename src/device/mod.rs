//! The storage device: what a seek costs there, how that is measured, and its page cache.
//!
//! Terms:
//!
//! - A **run** is consecutive pages of a file that are read as one. A **prefetch** reads a list of
//!   runs into the page cache.
//! - The **probe** fits a cost model to a device by timing direct reads.
//! - The **latency sampler** times some of a mount's real reads, to correct that model.
//! - The **I/O gate** holds readers back during a measurement, and tells background work when they
//!   are busy.
//! - A **link** takes the place of a device for a network filesystem.

mod arm;
mod cache;
mod direct;
mod drive;
mod extents;
mod io_gate;
mod latencies;
mod link;
mod link_probe;
mod probe;
mod sampler;

use std::fs::File;
use std::ops::Range;

pub(crate) use cache::{PageCache, fetch, is_local_disk};
pub(crate) use direct::DirectReader;
pub(crate) use drive::Drive;
pub(crate) use io_gate::IoGate;
pub(crate) use latencies::{LiveLatencies, Seek};
pub(crate) use link::{Client, Link, LinkStatus, make_direct, open_direct};
pub(crate) use link_probe::probe_link;
pub(crate) use probe::{Probe, ProbeError, probe};

/// Whole pages of a file that are read as one.
pub(crate) type Run<'a> = (&'a File, Range<u64>);

/// The largest read that is taken to reach a device as one request. A larger one may be split, and
/// the pieces reordered.
const ONE_REQUEST: u64 = 512 << 10;
