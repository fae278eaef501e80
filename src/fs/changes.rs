//! Notices when a file that the kernel has cached pages of is changed behind the mount.
//!
//! Mappings, `sendfile` and `splice` take their bytes from the kernel's cache without a word to the
//! daemon, even on a handle with direct I/O. So the daemon has to tell the kernel.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::{Filesystem, HandleId, NodeId};
use crate::device::path_of;
use crate::serve::Reader;
use crate::source::Stamp;

/// The handles that have filled the kernel's cache.
pub struct Watches {
    /// It tells of most changes at once. Without it, and for changes that it misses (through a
    /// mapping, or from another machine), the next regular look finds them.
    inotify: Option<OwnedFd>,
    handles: Mutex<HashMap<HandleId, Watch>>,
}

struct Watch {
    node: NodeId,
    /// The oldest version that the kernel may have pages of.
    cached: Option<Stamp>,
    descriptor: Option<i32>,
}

impl Watches {
    pub fn new() -> Self {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        Self { inotify, handles: Mutex::default() }
    }

    /// To be called before a read into the kernel's cache.
    pub fn add(&self, handle: HandleId, node: NodeId, reader: &Reader) {
        if self.handles.lock().contains_key(&handle) {
            return;
        }
        let watch = |fd| inotify::add_watch(fd, path_of(reader.file()), WatchFlags::MODIFY).ok();
        let descriptor = self.inotify.as_ref().and_then(watch);
        let watch = Watch { node, cached: Stamp::of(reader.file()).ok(), descriptor };
        self.handles.lock().entry(handle).or_insert(watch);
    }

    pub fn remove(&self, handle: HandleId) {
        let mut handles = self.handles.lock();
        // The handles of one file share a descriptor.
        if let Some(descriptor) = handles.remove(&handle).and_then(|watch| watch.descriptor)
            && handles.values().all(|other| other.descriptor != Some(descriptor))
            && let Some(fd) = &self.inotify
        {
            // It has gone by itself if the file has.
            let _ = inotify::remove_watch(fd, descriptor);
        }
    }

    /// Returns when a watched file may have changed, or after `patience`.
    fn wait(&self, patience: Duration) {
        let Some(fd) = &self.inotify else { return std::thread::sleep(patience) };
        let timeout = Timespec::try_from(patience).unwrap_or_default();
        if poll(&mut [PollFd::new(fd, PollFlags::IN)], Some(&timeout)).is_err() {
            std::thread::sleep(patience);
        }
        // Which files they were about is found by looking.
        while rustix::io::read(fd, &mut [0; 4096]).is_ok_and(|length| length > 0) {}
    }
}

impl Filesystem {
    /// Waits up to `patience` for a change, and returns the nodes whose cached pages are stale.
    pub(super) fn stale_nodes(&self, patience: Duration) -> Vec<NodeId> {
        self.watches.wait(patience);
        let watched = Vec::from_iter(self.watches.handles.lock().keys().copied());
        let stale = watched.into_iter().filter_map(|handle| {
            let reader = self.files.get(&handle)?.reader();
            // The kernel knows of what is written through the mount.
            if self.server.source.is_written_through_mount(reader.id()) {
                return None;
            }
            let now = Stamp::of(reader.file()).ok();
            let mut handles = self.watches.handles.lock();
            let watch = handles.get_mut(&handle)?;
            (std::mem::replace(&mut watch.cached, now) != now).then_some(watch.node)
        });
        stale.collect()
    }
}
