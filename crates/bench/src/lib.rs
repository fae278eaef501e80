//! The demo, the benchmark and the emulated devices.
//!
//! Mounts and disks run as child processes. A process that served its own reads could not be
//! killed while one was in flight.

mod benchmark;
mod breakdown;
mod child;
mod demo;
mod disk;
mod files;
mod meter;
mod plot;
mod queries;
mod reader;
mod report;
mod run;
mod variant;

pub use benchmark::{Benchmark, Data};
pub use child::check_interrupted;
pub use demo::demo;
pub use disk::{Device, serve_disk, serve_slow_directory};
pub use plot::plot;
pub use reader::Engine;
pub use report::{Report, Row};
pub use run::run;
pub use variant::Variant;
