//! Tells a service manager how far the mount has come, as `sd_notify` does.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

/// Sends a `state` such as `READY=1`, if a manager is listening.
pub(super) fn notify(state: &str) {
    let Some(name) = std::env::var_os("NOTIFY_SOCKET") else { return };
    let send = || -> io::Result<usize> {
        let address = match name.as_encoded_bytes() {
            [b'@', name @ ..] => SocketAddr::from_abstract_name(name),
            _ => SocketAddr::from_pathname(&name),
        };
        UnixDatagram::unbound()?.send_to_addr(format!("{state}\n").as_bytes(), &address?)
    };
    if let Err(error) = send() {
        tracing::warn!(%error, state, "cannot reach the service manager");
    }
}
