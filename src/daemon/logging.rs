//! Where a daemon's log goes.

use std::fs::File;
use std::io::IsTerminal;
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Result, anyhow};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Layer, fmt};

use super::{Settings, cause};
use crate::store::Store;

/// To `--log` if given. Otherwise to standard error, or when detached, to the journal or else a
/// file in the store. `COLFS_LOG` sets the level.
pub fn start(settings: &Settings, store: &Store) -> Result<()> {
    let to_file = |file: File| fmt::layer().with_ansi(false).with_writer(file).boxed();
    let output = match &settings.log {
        Some(path) => {
            let file = File::options().append(true).create(true).mode(0o600).open(path);
            to_file(file.map_err(|error| {
                anyhow!(
                    "cannot open the log {}: {}; choose another --log",
                    path.display(),
                    cause(error)
                )
            })?)
        }
        None if settings.detached => match tracing_journald::layer() {
            Ok(journal) => journal.boxed(),
            Err(_) => to_file(store.open_log()?),
        },
        None => {
            let colour = std::io::stderr().is_terminal();
            fmt::layer().with_ansi(colour).with_writer(std::io::stderr).boxed()
        }
    };
    let filter =
        EnvFilter::try_from_env("COLFS_LOG").unwrap_or_else(|_| "colfs=info,fuser=error".into());
    tracing_subscriber::registry().with(output.with_filter(filter)).try_init()?;
    std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
    Ok(())
}
