//! The storage device: what a seek costs there, how that is measured, and its page cache.

mod arm;
mod block;
mod cache;
mod direct;
mod drive;
mod extents;
mod gauge;
mod latencies;
mod model;
mod probe;
mod traffic;

pub use block::{Block, BlockCounters, bytes_requested};
pub use cache::{PageCache, evict, fetch};
pub use direct::{DirectReader, path_of, reopen};
pub use drive::{Drive, Run};
pub use latencies::{Live, Seek};
pub use model::{Curve, Devices, ModelError, SeekModel};
pub use probe::{Probe, ProbeError, probe};
pub use traffic::Traffic;

/// The unit in which the page cache reads a device, and in which layouts copy a file.
pub const PAGE: u64 = 4096;

/// This much reaches a device as one request. More may be split, and the pieces reordered.
const ONE_REQUEST: u64 = 512 << 10;

/// `bytes`, widened to whole pages.
pub fn whole_pages(bytes: &std::ops::Range<u64>) -> std::ops::Range<u64> {
    bytes.start / PAGE * PAGE..bytes.end.next_multiple_of(PAGE)
}
