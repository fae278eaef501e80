//! Read leases, which reveal a file's writers when its timestamps cannot.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

/// Not in `libc` for every target; the same on all but PA-RISC.
const F_SETSIG: libc::c_int = 10;

/// The outcome of asking for a read lease on a file.
pub(crate) enum Lease<'a> {
    /// Until this is dropped, anyone who opens the file for writing waits.
    Held(&'a File),
    /// The file is open for writing, or mapped writable.
    Refused,
    /// This process cannot take a lease: the file is another user's, or its filesystem grants none.
    Unavailable,
}

impl<'a> Lease<'a> {
    /// Asks for a read lease on `file`, without waiting.
    pub(crate) fn take(file: &'a File) -> io::Result<Self> {
        // Have a broken lease raise SIGURG, which is ignored by default, instead of the fatal
        // SIGIO.
        control(file, F_SETSIG, libc::SIGURG)?;
        let Err(error) = control(file, libc::F_SETLEASE, libc::F_RDLCK) else {
            return Ok(Self::Held(file));
        };
        match error.raw_os_error() {
            Some(libc::EAGAIN) if !is_remote(file)? => Ok(Self::Refused),
            Some(libc::EAGAIN | libc::EACCES | libc::EPERM | libc::EINVAL) => Ok(Self::Unavailable),
            _ => Err(error),
        }
    }

    /// Whether the file had a writer when the lease was asked for, or one has come since.
    pub(crate) fn saw_writer(&self) -> io::Result<bool> {
        match self {
            Self::Held(file) => Ok(control(file, libc::F_GETLEASE, 0)? != libc::F_RDLCK),
            Self::Refused => Ok(true),
            Self::Unavailable => Ok(false),
        }
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        if let Self::Held(file) = self
            && let Err(error) = control(file, libc::F_SETLEASE, libc::F_UNLCK)
            && error.kind() != io::ErrorKind::WouldBlock
        {
            tracing::warn!(%error, "cannot give up a lease; it ends when its file is closed");
        }
    }
}

fn control(file: &File, command: libc::c_int, argument: libc::c_int) -> io::Result<libc::c_int> {
    // SAFETY: the commands used here take only integers.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, argument) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}

/// Whether the file is on NFS or SMB. They refuse every lease for which they hold no delegation, so
/// a refusal there does not mean a writer.
fn is_remote(file: &File) -> io::Result<bool> {
    const REMOTE: [u32; 3] = [0x6969, 0xFF53_4D42, 0xFE53_4D42];
    Ok(REMOTE.contains(&(rustix::fs::fstatfs(file)?.f_type as u32)))
}
