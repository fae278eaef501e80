//! `colfs disk`: a hidden command that serves an emulated device.

use std::path::PathBuf;

use anyhow::Result;
use bytesize::ByteSize;
use colfs_bench::Device;

/// Keep an emulated device at DIR/fs until signalled
#[derive(clap::Args)]
pub(super) struct Args {
    dir: PathBuf,
    /// What to emulate. An object store is always a directory
    #[arg(long, value_enum, default_value = "disk")]
    device: Device,
    #[arg(long, default_value = "32GiB", value_parser = super::size)]
    size: ByteSize,
    /// Delay the reads of the files in DIR/files, instead of making a block device. Needs no root
    #[arg(long, conflicts_with = "size")]
    directory: bool,
}

impl Args {
    /// Prints `ready` once the disk is up, and serves it until signalled.
    pub(super) fn run(self) -> Result<()> {
        let ready = || println!("ready");
        match self.directory || self.device == Device::Remote {
            true => colfs_bench::serve_slow_directory(&self.dir, self.device, ready),
            false => colfs_bench::serve_disk(&self.dir, self.device, self.size.as_u64(), ready),
        }
    }
}
