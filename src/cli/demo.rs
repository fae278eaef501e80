//! `colfs demo`: shows colfs at work on a generated table.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;

use super::output::Output;

/// Query a table on an emulated hard disk, optimise it and query again, in under a minute
#[derive(clap::Args)]
pub(super) struct Args {
    /// Where to work. It needs 250 MB, and is left as it was
    #[arg(default_value = "/var/tmp")]
    dir: PathBuf,
    #[command(flatten)]
    output: Output,
}

impl Args {
    /// Runs the demo, describing each step unless JSON was asked for.
    pub(super) fn run(self) -> Result<()> {
        let mut story: Box<dyn Write> =
            if self.output.json { Box::new(io::sink()) } else { Box::new(io::stdout()) };
        self.output.print(&colfs_bench::demo(&self.dir, &mut story)?, |_| Vec::new())
    }
}
