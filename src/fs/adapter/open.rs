//! Replies to `open` and `create`, telling the kernel how to read the new handle.

use std::io;

use fuser::{FopenFlags, Generation, ReplyCreate, ReplyOpen};

use super::reply::{Pending, UNCACHED, attributes};
use crate::fs::names::Entry;
use crate::fs::open_file::{OpenFile, Serving};
use crate::fs::{Filesystem, HandleId};

/// Answers an open.
pub(super) fn opened(fs: &Filesystem, pending: Pending<ReplyOpen>, opened: io::Result<HandleId>) {
    let (handle, open) = match opened.and_then(|handle| Ok((handle, fs.file(handle)?))) {
        Ok(opened) => opened,
        Err(error) => return pending.send(fs, Err(error)),
    };
    let reply = pending.reply;
    let backing = fs.passthrough.open(&open, |file| reply.open_backing(file));
    match backing.inspect(|_| fs.passthrough.consider(&fs.server, &open)) {
        Some(backing) => reply.opened_passthrough(handle, flags(fs, &open), &backing),
        None => reply.opened(handle, flags(fs, &open)),
    }
}

/// Answers the creation of a file, which opens it too.
pub(super) fn created(
    fs: &Filesystem,
    pending: Pending<ReplyCreate>,
    made: io::Result<(Entry, HandleId)>,
) {
    let made = made.and_then(|(entry, handle)| Ok((entry, handle, fs.file(handle)?)));
    let (entry, handle, open) = match made.map_err(|error| pending.errno(fs, &error)) {
        Ok(made) => made,
        Err(errno) => return pending.reply.error(errno),
    };
    let (reply, stat, generation) =
        (pending.reply, attributes(entry.id, &entry.stat), Generation(0));
    let backing = fs.passthrough.open(&open, |file| reply.open_backing(file));
    match (backing, flags(fs, &open)) {
        (Some(backing), flags) => {
            reply.created_passthrough(&UNCACHED, &stat, generation, handle, flags, &backing)
        }
        (None, flags) => reply.created(&UNCACHED, &stat, generation, handle, flags),
    }
}

/// The FUSE flags for a new handle. Direct I/O overrides a backing file, except for mappings.
fn flags(fs: &Filesystem, open: &OpenFile) -> FopenFlags {
    match *open.serving() {
        Serving::PassedThrough => FopenFlags::FOPEN_NOFLUSH,
        Serving::Cached => FopenFlags::FOPEN_KEEP_CACHE | FopenFlags::FOPEN_NOFLUSH,
        Serving::Sampled => FopenFlags::FOPEN_KEEP_CACHE | FopenFlags::FOPEN_DIRECT_IO,
        Serving::Paged => FopenFlags::empty(),
        Serving::Writing(_) if fs.modes.page_cache => FopenFlags::empty(),
        Serving::Direct | Serving::Writing(_) => FopenFlags::FOPEN_DIRECT_IO,
    }
}
