//! The storage device: what a seek costs there, how that is measured, and its page cache.

mod cache;
mod direct;
mod extents;
mod model;
mod probe;
mod traffic;

pub use cache::{PageCache, evict, fetch};
pub use direct::{DirectReader, reopen};
pub use model::{Curve, Devices, ModelError, SeekModel};
pub use probe::{Probe, ProbeError, probe};
pub use traffic::Traffic;

/// The unit in which the page cache reads a device, and in which layouts copy a file.
pub const PAGE: u64 = 4096;

/// `bytes`, widened to whole pages.
pub fn whole_pages(bytes: &std::ops::Range<u64>) -> std::ops::Range<u64> {
    bytes.start / PAGE * PAGE..bytes.end.next_multiple_of(PAGE)
}
