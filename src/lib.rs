//! colfs is a FUSE filesystem that makes wide Parquet and ORC tables faster to read.
//!
//! The supported interface is the `colfs` command. What is public here is so only for that, for the
//! benchmarks and for the fuzz targets, and may change in any release. `docs/design.md` explains
//! how the parts work together. Each module uses only those declared before it.

mod cache;

#[doc(hidden)]
pub mod memory;

mod device;

#[doc(hidden)]
pub mod source;

#[doc(hidden)]
pub mod store;

#[doc(hidden)]
pub mod serve;

mod fs;

mod optimizer;

mod daemon;

#[doc(hidden)]
pub mod cli;
