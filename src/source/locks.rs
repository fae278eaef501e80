//! Keeps the mount's operations apart from in-place swaps, one name or inode at a time.
//!
//! A lock for the whole mount would let one slow call and one waiting swap stop every other
//! request. A caller takes all its keys in one step, so their order cannot cause a deadlock.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use parking_lot::{Condvar, Mutex};

use super::FileId;

/// What is locked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum LockKey {
    /// A file's name and its sidecar's, in any directory, by their hash.
    Name(u64),
    /// The listing of a directory.
    Listing(FileId),
    /// An inode of the mount.
    Node(u64),
    /// The right to swap the file of this name, and to touch the other file in that swap. Take it
    /// before any other key. It is the only key that may be held while waiting for others.
    Swap(u64),
}

/// Read-write locks that exist only while they are held.
#[derive(Default)]
pub struct Locks {
    held: Mutex<HashMap<LockKey, Holders>>,
    released: Condvar,
}

/// Who holds the lock on one key.
#[derive(Default)]
struct Holders {
    shared: usize,
    /// Someone holds it exclusively, or is waiting for the shared holders to leave.
    exclusive: bool,
}

/// Holds some keys until it is dropped.
#[must_use]
pub(crate) struct Locked<'a> {
    locks: &'a Locks,
    keys: Vec<LockKey>,
    exclusive: bool,
}

impl Locks {
    /// Takes shared locks, for an operation that needs the files behind `keys` to stay in place.
    pub(crate) fn shared(&self, keys: &[LockKey]) -> Locked<'_> {
        self.lock(keys, false)
    }

    /// Takes exclusive locks, for changing which files are behind `keys`.
    pub(crate) fn exclusive(&self, keys: &[LockKey]) -> Locked<'_> {
        self.lock(keys, true)
    }

    fn lock(&self, keys: &[LockKey], exclusive: bool) -> Locked<'_> {
        let mut held = self.held.lock();
        self.released.wait_while(&mut held, |held| {
            keys.iter().any(|key| held.get(key).is_some_and(|holders| holders.exclusive))
        });
        for &key in keys {
            let holders = held.entry(key).or_default();
            holders.shared += usize::from(!exclusive);
            holders.exclusive = exclusive;
        }
        self.released
            .wait_while(&mut held, |held| exclusive && keys.iter().any(|key| held[key].shared > 0));
        Locked { locks: self, keys: keys.into(), exclusive }
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        let mut held = self.locks.held.lock();
        for &key in &self.keys {
            let Entry::Occupied(mut entry) = held.entry(key) else { continue };
            let holders = entry.get_mut();
            holders.shared -= usize::from(!self.exclusive);
            holders.exclusive &= !self.exclusive;
            if holders.shared == 0 && !holders.exclusive {
                entry.remove();
            }
        }
        self.locks.released.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::LockKey::Node;
    use super::*;

    #[test]
    fn a_swap_that_waits_for_a_slow_call_holds_up_only_its_own_keys() {
        let locks = Locks::default();
        let slow = locks.shared(&[Node(1), Node(1)]);
        thread::scope(|scope| {
            let swap = scope.spawn(|| drop(locks.exclusive(&[Node(1), Node(2)])));
            while !locks.held.lock()[&Node(1)].exclusive {
                thread::yield_now();
            }
            drop(locks.shared(&[Node(3)]));
            assert!(!swap.is_finished());
            drop(slow);
        });
        assert!(locks.held.lock().is_empty());
    }
}
