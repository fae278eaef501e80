//! Has the kernel drop what it should no longer hold: stale pages, and too many inodes.

use std::time::Duration;

use fuser::Notifier;

use crate::fs::Filesystem;

/// How long a change that raises no event may go unnoticed.
const INTERVAL: Duration = Duration::from_millis(250);
/// The rest after each round, which bounds what a busy writer behind the mount can cost.
const REST: Duration = Duration::from_millis(2);

/// One round, for a thread of its own: the kernel may need requests answered before it complies.
/// The nodes are kept within `node_bytes`.
pub(crate) fn invalidate(fs: &Filesystem, kernel: &Notifier, node_bytes: usize) {
    // These fail only if the kernel has let go of the inode already, or of the whole mount.
    for node in fs.watches.stale(INTERVAL) {
        let _ = kernel.inval_inode(node, 0, 0);
    }
    let excess = fs.nodes.excess(node_bytes);
    let forgotten = excess.iter().filter(|(dir, name)| kernel.inval_entry(*dir, name).is_ok());
    if let count @ 1.. = forgotten.count() {
        tracing::debug!(count, "asked the kernel to forget inodes");
    }
    std::thread::sleep(REST);
}
