//! colfs is a FUSE filesystem that makes wide Parquet and ORC tables faster to read.
//!
//! The supported interface is the `colfs` command. The modules are public only for its tests and
//! benchmarks, and may change in any release. Each uses only those declared before it.

#![doc(hidden)]

mod cache;

mod input;

pub mod memory;

pub mod format;

pub mod device;

pub mod workload;

pub mod plan;

pub mod source;

pub mod store;

pub mod serve;

pub mod fs;

pub mod table;

pub mod daemon;

pub mod bench;

pub mod cli;

/// Property tests that run the same `cases` every time.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(0xC01F5);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
