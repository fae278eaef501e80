//! The names that colfs uses beside a file that it replaces.
//!
//! Hadoop's checksums do not fit a replacement, and Spark fails on a pair that does not match. So
//! the sidecar is stashed under another name, which the mount shows as the old one.

use std::borrow::Cow;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;

use colfs_format::{sidecar_name, sidecar_owner};
use colfs_system::stat_entry;
use twox_hash::XxHash3_64;

use crate::source::LockKey;

/// The suffix of a stashed sidecar.
pub(super) const STASH: &str = ".crc.colfs";
/// The suffix of the second file in a swap: the new one before the exchange, the old one after.
pub(super) const SWAP: &str = ".colfs-swap";
/// The suffix of a new file while it is written, on filesystems without `O_TMPFILE`.
pub(super) const PARTIAL: &str = ".colfs-part";
/// The suffixes of the names that the mount hides and refuses.
pub(super) const RESERVED: [&str; 3] = [STASH, SWAP, PARTIAL];
const NAME_MAX: usize = 255;

/// The hidden name `.NAME` followed by `suffix`.
pub(super) fn beside(name: &OsStr, suffix: &str) -> OsString {
    [".".as_ref(), name, suffix.as_ref()].into_iter().collect()
}

/// The `NAME` in a name of the form `.NAME` followed by `suffix`.
pub(super) fn owner<'a>(name: &'a OsStr, suffix: &str) -> Option<&'a OsStr> {
    let owner = name.as_bytes().strip_prefix(b".")?.strip_suffix(suffix.as_bytes())?;
    (!owner.is_empty()).then(|| OsStr::from_bytes(owner))
}

/// The name that the sidecar `name` has while it is stashed. `None` if it is not a sidecar's name,
/// or if the result would be too long.
pub(crate) fn stash_of(name: &OsStr) -> Option<OsString> {
    Some(beside(sidecar_owner(name)?, STASH)).filter(|stash| stash.len() <= NAME_MAX)
}

/// The sidecar name that the mount shows for a stash, or `None` if `name` is not a stash.
pub(crate) fn shown_name(name: &OsStr) -> Option<OsString> {
    owner(name, STASH).map(sidecar_name)
}

/// Whether `name` is one of colfs's own, which the mount hides and refuses.
pub(crate) fn is_reserved(name: &OsStr) -> bool {
    RESERVED.iter().any(|suffix| owner(name, suffix).is_some())
}

/// If `name` is a swap's second file or an unfinished new file, the name of the file that it
/// belongs to. Such names exist during a swap or after a crash.
pub(crate) fn left_beside(name: &OsStr) -> Option<&OsStr> {
    owner(name, SWAP).or_else(|| owner(name, PARTIAL))
}

/// Whether a swap's second file is beside `name`, because a swap is under way or was interrupted.
pub(crate) fn has_leftover(dir: impl AsFd, name: &OsStr) -> io::Result<bool> {
    Ok(stat_entry(dir, beside(name, SWAP))?.is_some())
}

/// What an operation on `name` locks, to keep out a swap of that file or of its sidecar.
pub(crate) fn name_key(name: &OsStr) -> LockKey {
    LockKey::Name(XxHash3_64::oneshot(sidecar_owner(name).unwrap_or(name).as_bytes()))
}

/// The lock that keeps two swaps of `name`, or a swap and its cleanup, from overlapping.
pub(super) fn swap_key(name: &OsStr) -> LockKey {
    LockKey::Swap(XxHash3_64::oneshot(name.as_bytes()))
}

/// The name in the source of an entry that the mount shows as `name`. The two differ only for a
/// stashed sidecar.
pub(crate) fn name_on_disk<'a>(dir: impl AsFd, name: &'a OsStr) -> io::Result<Cow<'a, OsStr>> {
    let has = |name: &OsStr| stat_entry(&dir, name).map(|stat| stat.is_some());
    Ok(match stash_of(name) {
        Some(stash) if !has(name)? && has(&stash)? => stash.into(),
        _ => name.into(),
    })
}
