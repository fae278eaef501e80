//! Acts for the user who made a request.
//!
//! A root daemon takes the caller's filesystem ids for the one call, so a file has the right owner
//! from its first instant. It keeps its capabilities: the kernel has checked access already, with
//! supplementary groups that a request does not carry.

use std::cell::Cell;
use std::io;

use rustix::fs::Mode;
use rustix::process::{getegid, geteuid, umask};
use rustix::thread::{CapabilitySet, UnshareFlags, capabilities, set_capabilities, unshare_unsafe};

/// The owner and the umask for a file that is being created.
#[derive(Clone, Copy, Debug)]
pub(super) struct Creator {
    pub uid: u32,
    pub gid: u32,
    pub umask: u32,
}

impl Creator {
    /// Runs `create` with the mode to ask for. The source applies the umask, or a default ACL in
    /// its place.
    pub(crate) fn create<T>(
        self,
        mode: u32,
        create: impl FnOnce(Mode) -> rustix::io::Result<T>,
    ) -> io::Result<T> {
        let mut mode = mode & 0o7777;
        if has_own_umask() {
            umask(Mode::from_raw_mode(self.umask));
        } else {
            mode &= !self.umask;
        }
        let own = (geteuid().as_raw(), getegid().as_raw());
        if own.0 != 0 || (self.uid, self.gid) == own {
            return Ok(create(Mode::from_raw_mode(mode))?);
        }
        let mut kept = capabilities(None)?;
        let all = kept;
        // Drop `CAP_FSETID`. Before Linux 6.0, only the source filesystem stops a caller from
        // creating a set-group-id file for a group that they are not in.
        kept.effective.remove(CapabilitySet::FSETID);
        set_filesystem_ids((self.uid, self.gid));
        let created = set_capabilities(None, kept).and_then(|()| create(Mode::from_raw_mode(mode)));
        set_filesystem_ids(own);
        set_capabilities(None, all)?;
        Ok(created?)
    }
}

/// Gives this thread a umask of its own, and returns whether it has one. Threads share a umask by
/// default, and a sandbox may forbid unsharing it.
fn has_own_umask() -> bool {
    thread_local!(static UNSHARED: Cell<Option<bool>> = const { Cell::new(None) });
    // SAFETY: only unsharing the descriptor table can break what other threads assume.
    let unshared =
        UNSHARED.get().unwrap_or_else(|| unsafe { unshare_unsafe(UnshareFlags::FS) }.is_ok());
    UNSHARED.set(Some(unshared));
    unshared
}

fn set_filesystem_ids((uid, gid): (u32, u32)) {
    // SAFETY: the calls take only integers, and affect only this thread.
    unsafe {
        libc::setfsgid(gid);
        libc::setfsuid(uid);
    }
}

/// Who made a request.
#[derive(Clone, Copy, Debug)]
pub(super) struct Caller {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    /// The id of the calling thread, or 0 if it is in another PID namespace.
    pub pid: u32,
}

impl Caller {
    /// Whether the caller is known to be root.
    pub(super) fn is_root(self) -> bool {
        self.uid == Some(0)
    }

    /// Whether the caller is known to be in `group`, as its primary or a supplementary group.
    pub(super) fn is_in(self, group: u32) -> bool {
        let is_supplementary = || {
            let status =
                std::fs::read_to_string(format!("/proc/{}/status", self.pid)).unwrap_or_default();
            let groups = status.lines().find_map(|line| line.strip_prefix("Groups:"));
            groups.unwrap_or_default().split_whitespace().any(|id| id.parse() == Ok(group))
        };
        self.gid == Some(group) || is_supplementary()
    }
}
