//! Acts for the user who made a request.
//!
//! A root daemon takes the caller's filesystem ids for the one call, so a file has the right owner
//! from its first instant. It keeps its capabilities: the kernel has checked access already, with
//! supplementary groups that a request does not carry.
//!
//! The server of a network filesystem goes by ids alone, so there the daemon takes them for every call.

use std::cell::Cell;
use std::io;

use rustix::fs::Mode;
use rustix::process::{Gid, getegid, geteuid, getgroups, umask};
use rustix::thread::{
    CapabilitySet, CapabilitySets, UnshareFlags, capabilities, set_capabilities, set_thread_groups,
    unshare_unsafe,
};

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
        let before = set_filesystem_ids((self.uid, self.gid));
        let created = set_capabilities(None, kept).and_then(|()| create(Mode::from_raw_mode(mode)));
        set_filesystem_ids(before);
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

/// Sets this thread's user and group for file access, and returns what they were.
fn set_filesystem_ids((uid, gid): (u32, u32)) -> (u32, u32) {
    // SAFETY: the calls take only integers, and affect only this thread.
    unsafe { (libc::setfsuid(uid) as u32, libc::setfsgid(gid) as u32) }
}

thread_local! {
    /// The caller that this thread acts as.
    static ACTING_AS: Cell<Option<Caller>> = const { Cell::new(None) };
}

/// Has a `job` run under the ids that this thread has now, whichever thread comes to run it.
pub(super) fn under_present_ids<C>(job: impl FnOnce(&C)) -> impl FnOnce(&C) {
    let caller = ACTING_AS.get();
    move |context| {
        let take_ids = || caller.unwrap_or_else(Caller::daemon).take_ids();
        let _acting = (ACTING_AS.get() != caller).then(take_ids);
        job(context);
    }
}

/// While this is held, the thread has a caller's ids and groups, beside its own capabilities.
pub(super) struct Acting {
    before: Option<Caller>,
    ids: (u32, u32),
    groups: Vec<Gid>,
    capabilities: CapabilitySets,
}

impl Drop for Acting {
    fn drop(&mut self) {
        ACTING_AS.set(self.before);
        set_filesystem_ids(self.ids);
        let _ = set_capabilities(None, self.capabilities).and(set_thread_groups(&self.groups));
    }
}

/// Who made a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Caller {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    /// The id of the calling thread, or 0 if it is in another PID namespace.
    pub pid: u32,
}

impl Caller {
    fn daemon() -> Self {
        Self {
            uid: Some(geteuid().as_raw()),
            gid: Some(getegid().as_raw()),
            pid: std::process::id(),
        }
    }

    /// Whether the caller is known to be root.
    pub(super) fn is_root(self) -> bool {
        self.uid == Some(0)
    }

    /// Whether the caller is known to be in `group`, as its primary or a supplementary group.
    pub(super) fn is_in(self, group: u32) -> bool {
        self.gid == Some(group) || self.groups().contains(&Gid::from_raw(group))
    }

    /// Its supplementary groups, as far as they can be found.
    fn groups(self) -> Vec<Gid> {
        let status = std::fs::read(format!("/proc/{}/status", self.pid)).unwrap_or_default();
        let status = String::from_utf8_lossy(&status);
        let groups = status.lines().find_map(|line| line.strip_prefix("Groups:"));
        groups
            .unwrap_or_default()
            .split_whitespace()
            .flat_map(str::parse)
            .map(Gid::from_raw)
            .collect()
    }

    /// Makes this thread act as the caller. `None` if that is root, or the daemon is not.
    pub(super) fn act(self) -> Option<Acting> {
        (!self.is_root() && geteuid().is_root()).then(|| self.take_ids())?
    }

    fn take_ids(self) -> Option<Acting> {
        let ids = self.uid.zip(self.gid)?;
        let (groups, capabilities) = (getgroups().ok()?, capabilities(None).ok()?);
        let before = ACTING_AS.replace(Some(self));
        let acting = Acting { before, ids: set_filesystem_ids(ids), groups, capabilities };
        set_capabilities(None, capabilities).and(set_thread_groups(&self.groups())).ok()?;
        Some(acting)
    }
}
