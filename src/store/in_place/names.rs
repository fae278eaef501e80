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

pub(super) const STASH: &str = ".crc.colfs";
/// The other file, during a swap.
pub(super) const SWAP: &str = ".colfs-swap";
/// A file being written, where the filesystem has no nameless ones.
pub(super) const DRAFT: &str = ".colfs-part";
pub(super) const RESERVED: [&str; 3] = [STASH, SWAP, DRAFT];
const NAME_MAX: usize = 255;

/// `.NAME` and then `suffix`.
pub(super) fn beside(name: &OsStr, suffix: &str) -> OsString {
    [".".as_ref(), name, suffix.as_ref()].into_iter().collect()
}

/// The inverse of [`beside`].
pub(super) fn owner<'a>(name: &'a OsStr, suffix: &str) -> Option<&'a OsStr> {
    let owner = name.as_bytes().strip_prefix(b".")?.strip_suffix(suffix.as_bytes())?;
    (!owner.is_empty()).then(|| OsStr::from_bytes(owner))
}

/// Where a sidecar of this name is while it is stashed, unless that would be too long a name.
pub(crate) fn stash_of(name: &OsStr) -> Option<OsString> {
    Some(beside(sidecar_owner(name)?, STASH)).filter(|stash| stash.len() <= NAME_MAX)
}

/// The inverse of [`stash_of`].
pub(crate) fn shown_name(name: &OsStr) -> Option<OsString> {
    owner(name, STASH).map(sidecar_name)
}

/// Whether the mount keeps a name to itself.
pub(crate) fn is_reserved(name: &OsStr) -> bool {
    RESERVED.iter().any(|suffix| owner(name, suffix).is_some())
}

/// The file that `name` is the other version or the draft of, during a swap or after a crash.
pub(crate) fn left_beside(name: &OsStr) -> Option<&OsStr> {
    owner(name, SWAP).or_else(|| owner(name, DRAFT))
}

/// Whether a swap has left its other file beside `name`, or is under way.
pub(crate) fn has_leftover(dir: impl AsFd, name: &OsStr) -> io::Result<bool> {
    Ok(stat_entry(dir, beside(name, SWAP))?.is_some())
}

/// What an operation on `name` locks, to keep out a swap of that file or of its sidecar.
pub(crate) fn name_key(name: &OsStr) -> LockKey {
    LockKey::Name(XxHash3_64::oneshot(sidecar_owner(name).unwrap_or(name).as_bytes()))
}

pub(super) fn swap_key(name: &OsStr) -> LockKey {
    LockKey::Swap(XxHash3_64::oneshot(name.as_bytes()))
}

/// The name that an entry has in the source, where a sidecar may be stashed.
pub(crate) fn name_on_disk<'a>(dir: impl AsFd, name: &'a OsStr) -> io::Result<Cow<'a, OsStr>> {
    let has = |name: &OsStr| stat_entry(&dir, name).map(|stat| stat.is_some());
    Ok(match stash_of(name) {
        Some(stash) if !has(name)? && has(&stash)? => stash.into(),
        _ => name.into(),
    })
}
