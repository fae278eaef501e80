//! The man pages and shell completions, both made from the command line's own definition.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use super::Cli;
use super::output::print_lines;

/// Print the completion script for a shell
#[derive(clap::Args)]
pub(super) struct Completions {
    shell: Shell,
}

/// Write the man pages into DIR
#[derive(clap::Args)]
pub(super) struct Man {
    dir: PathBuf,
}

impl Completions {
    /// Prints the completion script.
    pub(super) fn run(self) -> Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "colfs", &mut script);
        print_lines(&[String::from_utf8(script)?])
    }
}

impl Man {
    /// Writes the man pages, creating DIR if necessary.
    pub(super) fn run(self) -> Result<()> {
        std::fs::create_dir_all(&self.dir)
            .and_then(|()| clap_mangen::generate_to(Cli::command(), &self.dir))
            .with_context(|| format!("cannot write to {}", self.dir.display()))
    }
}
