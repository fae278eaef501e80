//! Wires a mount together: the FUSE session, the background threads, the control socket and
//! the web server.

pub(crate) mod control;
mod logging;
mod mount;
pub(crate) mod mounts;
mod overview;
mod preflight;
mod process;
mod settings;
mod status;
mod systemd;
mod web;

pub(crate) use mount::run;
pub(crate) use overview::Overview;
pub(crate) use settings::Settings;
pub(crate) use status::{DeviceStatus, Status, TableStatus};
pub(crate) use web::page;

/// Names come from files, and must not be able to steer a terminal or turn the text around.
pub(crate) fn printable(text: &str) -> String {
    let steers =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars()
        .map(|c| if steers(c) { c.escape_default().to_string() } else { c.into() })
        .collect()
}
