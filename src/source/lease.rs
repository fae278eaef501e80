//! Read leases, which reveal a file's writers when its timestamps cannot.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use rustix::thread::{Pid, gettid};

/// Not in `libc` for every target; the same on all but PA-RISC.
const F_SETSIG: libc::c_int = 10;
const F_SETOWN_EX: libc::c_int = 15;
const F_OWNER_TID: libc::c_int = 0;
/// What a broken lease raises. It is ignored by default, unlike the fatal SIGIO.
const BREAK_SIGNAL: libc::c_int = libc::SIGURG;

/// The outcome of asking for a read lease on a file.
pub(crate) enum Lease<F: AsFd> {
    /// Until this is dropped, anyone who opens the file for writing waits.
    Held(F),
    /// The file is open for writing, or mapped writable.
    Refused,
    /// This process cannot take a lease: the file is another user's, or its filesystem grants none.
    Unavailable,
}

impl<F: AsFd> Lease<F> {
    /// Asks for a read lease on `file`, without waiting.
    pub(crate) fn take(file: F) -> io::Result<Self> {
        control(&file, F_SETSIG, BREAK_SIGNAL)?;
        let Err(error) = control(&file, libc::F_SETLEASE, libc::F_RDLCK) else {
            return Ok(Self::Held(file));
        };
        match error.raw_os_error() {
            Some(libc::EAGAIN) if !is_remote(&file)? => Ok(Self::Refused),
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

impl<F: AsFd> Drop for Lease<F> {
    fn drop(&mut self) {
        if let Self::Held(file) = self
            && let Err(error) = control(file, libc::F_SETLEASE, libc::F_UNLCK)
            && error.kind() != io::ErrorKind::WouldBlock
        {
            tracing::warn!(%error, "cannot give up a lease; it ends when its file is closed");
        }
    }
}

/// A thread that is woken when a writer starts to wait for one of its leases.
#[derive(Clone, Copy)]
pub(crate) struct BreakListener(Pid);

impl BreakListener {
    /// Makes the calling thread a listener.
    pub(crate) fn this_thread() -> Self {
        // SAFETY: the set is initialised, and only this thread's mask changes.
        unsafe { libc::pthread_sigmask(libc::SIG_BLOCK, &break_signal(), std::ptr::null_mut()) };
        Self(gettid())
    }

    /// Like [`Lease::take`], for a lease whose break wakes this listener.
    pub(crate) fn take<F: AsFd>(self, file: F) -> io::Result<Lease<F>> {
        let owner = [F_OWNER_TID, self.0.as_raw_nonzero().get()];
        // SAFETY: the array has the layout of `struct f_owner_ex`, and outlives the call.
        match unsafe { libc::fcntl(file.as_fd().as_raw_fd(), F_SETOWN_EX, owner.as_ptr()) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Lease::take(file),
        }
    }

    /// Returns when a lease may have been broken, or after `patience`. Only the listener's own
    /// thread can wait.
    pub(crate) fn wait(self, patience: Duration) {
        let (tv_sec, tv_nsec) = (patience.as_secs() as _, patience.subsec_nanos() as _);
        let timeout = libc::timespec { tv_sec, tv_nsec };
        // SAFETY: the set and the timeout are initialised, and outlive the call.
        unsafe { libc::sigtimedwait(&break_signal(), std::ptr::null_mut(), &timeout) };
    }
}

fn break_signal() -> libc::sigset_t {
    let mut set = std::mem::MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises the set before anything reads it.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigaddset(set.as_mut_ptr(), BREAK_SIGNAL);
        set.assume_init()
    }
}

fn control(
    file: impl AsFd,
    command: libc::c_int,
    argument: libc::c_int,
) -> io::Result<libc::c_int> {
    // SAFETY: the commands used here take only integers.
    match unsafe { libc::fcntl(file.as_fd().as_raw_fd(), command, argument) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}

/// Whether the file is on NFS or SMB. They refuse every lease for which they hold no delegation, so
/// a refusal there does not mean a writer.
fn is_remote(file: impl AsFd) -> io::Result<bool> {
    const REMOTE: [u32; 3] = [0x6969, 0xFF53_4D42, 0xFE53_4D42];
    Ok(REMOTE.contains(&(rustix::fs::fstatfs(file)?.f_type as u32)))
}
