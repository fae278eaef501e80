//! Read leases, which tell of a file's writers when its timestamps cannot.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

/// Not in `libc` for every target; the same on all but PA-RISC.
const F_SETSIG: libc::c_int = 10;

/// While it is held, anyone who opens the file for writing waits.
pub struct Lease<'a>(&'a File);

impl<'a> Lease<'a> {
    /// `None` if the file is open for writing or mapped writable. An error means that this process
    /// can have no lease on it.
    pub fn take(file: &'a File) -> io::Result<Option<Self>> {
        // A broken lease raises this signal, which is ignored by default, not the fatal SIGIO.
        control(file, F_SETSIG, libc::SIGURG)?;
        match control(file, libc::F_SETLEASE, libc::F_RDLCK) {
            Ok(_) => Ok(Some(Self(file))),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && !is_remote(file) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Whether a writer has come.
    pub fn is_broken(&self) -> bool {
        !matches!(control(self.0, libc::F_GETLEASE, 0), Ok(libc::F_RDLCK))
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let _ = control(self.0, libc::F_SETLEASE, libc::F_UNLCK);
    }
}

fn control(file: &File, command: libc::c_int, argument: libc::c_int) -> io::Result<libc::c_int> {
    // SAFETY: the commands used here take only integers.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, argument) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}

/// NFS and SMB refuse every lease for which they hold no delegation, writers or not.
fn is_remote(file: &File) -> bool {
    const REMOTE: [u32; 3] = [0x6969, 0xFF53_4D42, 0xFE53_4D42];
    rustix::fs::fstatfs(file).is_ok_and(|stat| REMOTE.contains(&(stat.f_type as u32)))
}
