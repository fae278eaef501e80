//! The command line. One file for each command: parse, call, print.

mod bench;
mod demo;
mod disk;
mod generate;
mod mount;
mod optimize;
mod output;
mod patterns;
mod plan;
mod probe;
mod status;
mod umount;
mod verify;

use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{Parser, Subcommand};

/// A filesystem that makes wide Parquet and ORC tables faster to read.
///
/// Mounted over a data directory, it learns which columns are read together and lays them side by
/// side on the disk. Through the mount, a file's bytes never change.
#[derive(Parser)]
#[command(name = "colfs", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Mount(mount::Args),
    #[command(alias = "unmount")]
    Umount(umount::Args),
    Status(status::Args),
    Patterns(patterns::Args),
    #[command(alias = "optimise")]
    Optimize(optimize::Args),
    Verify(verify::Args),
    Probe(probe::Args),
    Plan(plan::Args),
    Gen(generate::Args),
    Demo(demo::Args),
    Bench(bench::Args),
    #[command(hide = true)]
    Disk(disk::Args),
}

pub fn main() -> ExitCode {
    let command = match Cli::try_parse() {
        Ok(cli) => cli.command,
        Err(error) => return usage(&error),
    };
    let result = match command {
        Command::Mount(args) => args.run(),
        Command::Umount(args) => args.run(),
        Command::Status(args) => args.run(),
        Command::Patterns(args) => args.run(),
        Command::Optimize(args) => args.run(),
        Command::Verify(args) => args.run(),
        Command::Probe(args) => args.run(),
        Command::Plan(args) => args.run(),
        Command::Gen(args) => args.run(),
        Command::Demo(args) => args.run(),
        Command::Bench(args) => args.run(),
        Command::Disk(args) => args.run(),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<output::Closed>() => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("colfs: {}", output::printable(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

/// Like any other error, a mistake in the arguments gets one line.
fn usage(error: &clap::Error) -> ExitCode {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        error.exit();
    }
    let text = error.to_string();
    let is_said = |line: &&str| !line.starts_with("Usage:") && !line.starts_with("For more");
    let lines: Vec<&str> =
        text.lines().take_while(is_said).map(str::trim).filter(|l| !l.is_empty()).collect();
    eprintln!(
        "colfs: {}; see --help",
        output::printable(lines.join(" ").trim_start_matches("error: "))
    );
    ExitCode::from(2)
}

/// Parses a number that must be above zero.
fn positive(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|&number| number > 0).ok_or("give a whole number above 0")
}

/// Parses a number that must not be negative.
fn non_negative(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|number| (0.0..=1e15).contains(number))
        .ok_or("give a number, 0 or more")
}

fn duration(text: &str) -> Result<std::time::Duration, &'static str> {
    humantime::parse_duration(text)
        .map_err(|_| "give a time with its unit, such as 500ms, 60s or 7d")
}

fn size(text: &str) -> Result<bytesize::ByteSize, &'static str> {
    text.parse().map_err(|_| "give a size such as 64KiB or 8GiB")
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_arguments_are_consistent() {
        <super::Cli as clap::CommandFactory>::command().debug_assert();
    }
}
