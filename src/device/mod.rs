//! The storage device: what a seek costs there, how that is measured, and its page cache.

mod arm;
mod cache;
mod direct;
mod drive;
mod extents;
mod io_gate;
mod latencies;
mod probe;
mod sampler;

pub use cache::{PageCache, fetch};
pub use direct::DirectReader;
pub use drive::{Drive, Run};
pub use io_gate::IoGate;
pub use latencies::{Live, Seek};
pub use probe::{Probe, ProbeError, probe};

/// This much reaches a device as one request. More may be split, and the pieces reordered.
const ONE_REQUEST: u64 = 512 << 10;
