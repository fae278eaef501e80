//! Where a daemon's log goes.

use std::fs::File;
use std::io::IsTerminal;
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Result, anyhow};
use colfs_system::cause;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Layer, fmt};

use super::Settings;
use crate::store::Store;

/// Starts logging to `--log` if given. Otherwise it logs to standard error, or when detached, to
/// the journal or else a file in the store. `COLFS_LOG` sets the level.
///
/// When detached, returns a file for standard error, where the runtime writes why it aborts.
pub(super) fn start(settings: &Settings, store: &Store) -> Result<Option<File>> {
    let file = match &settings.log {
        Some(path) => {
            let file = File::options().append(true).create(true).mode(0o600).open(path);
            let shown = path.display();
            let advice =
                |e| anyhow!("cannot open the log {shown}: {}; choose another --log", cause(e));
            Some(file.map_err(advice)?)
        }
        None => settings.detached.then(|| store.open_log()).transpose()?,
    };
    let wants_journal = settings.detached && settings.log.is_none();
    let output = match (wants_journal.then(tracing_journald::layer), &file) {
        (Some(Ok(journal)), _) => journal.boxed(),
        (_, Some(file)) => fmt::layer().with_ansi(false).with_writer(file.try_clone()?).boxed(),
        (_, None) => {
            let colour = std::io::stderr().is_terminal();
            fmt::layer().with_ansi(colour).with_writer(std::io::stderr).boxed()
        }
    };
    let filter =
        EnvFilter::try_from_env("COLFS_LOG").unwrap_or_else(|_| "colfs=info,fuser=error".into());
    tracing_subscriber::registry().with(output.with_filter(filter)).try_init()?;
    std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
    Ok(file.filter(|_| settings.detached))
}
