//! Operations on a node's attributes, plain and extended.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;

use colfs_system::xattr;
use colfs_system::{path_of, reopen};
use rustix::fs::{
    self, AtFlags, CWD, Gid, Mode, OFlags, Stat, StatVfs, Timestamps, Uid, XattrFlags,
};
use rustix::io::Errno;

use super::creator::Caller;
use super::kernel_cache::Refresh;
use super::open_file::OpenFile;
use super::swaps::visible_stat;
use super::{Filesystem, HandleId, NodeId};
use crate::store::in_place::XATTR;

/// The attributes that a `setattr` request changes. `None` leaves one as it is.
pub(super) struct SetAttributes {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub times: Option<Timestamps>,
    /// Given by `ftruncate`, which needs no permission beyond the handle.
    pub handle: Option<HandleId>,
}

impl Filesystem {
    /// A node's attributes as the mount shows them.
    pub(super) fn stat(&self, id: NodeId) -> io::Result<Stat> {
        visible_stat(self.nodes.fd(id)?)
    }

    /// Drops the kernel's stale pages of an open file, and returns the attributes to reply with. No
    /// caller sees those that are `for_read`, since every `stat` asks again.
    pub(super) fn refresh(&self, open: &OpenFile, for_read: bool) -> io::Result<Stat> {
        self.watches.catch_up(open.node);
        let mut stat = self.lock_node(open.node).stat(open.node)?;
        let refresh =
            self.kernel_cache.refresh(open.node, open.reader().source(), stat.st_size as u64)?;
        if for_read && refresh == Refresh::LeftToReply {
            stat.st_mtime = rand::random::<u32>().into();
        }
        Ok(stat)
    }

    /// Applies `changes` to a node, and returns its new attributes. Truncating retires its layout.
    pub(super) fn set_attributes(&self, id: NodeId, changes: SetAttributes) -> io::Result<Stat> {
        let fd = self.nodes.fd(id)?;
        // A change of owner clears mode bits, so it comes first.
        if changes.uid.is_some() || changes.gid.is_some() {
            let (uid, gid) = (changes.uid.map(Uid::from_raw), changes.gid.map(Gid::from_raw));
            fs::chownat(&fd, "", uid, gid, AtFlags::EMPTY_PATH)?;
        }
        if let Some(mode) = changes.mode {
            fs::chmod(path_of(&fd), Mode::from_raw_mode(mode))?;
        }
        match (changes.size, changes.handle) {
            (Some(size), Some(handle)) => self.modify_file(handle, |file| file.set_len(size))?,
            (Some(size), None) => {
                let file = reopen(&fd, OFlags::WRONLY)?;
                let file_id = self.server.source.id(&fs::fstat(&file)?);
                self.server.store.retire(file_id);
                file.set_len(size)?;
                self.server.discard_cached(file_id, || self.nodes.path(id));
            }
            (None, _) => {}
        }
        if let Some(times) = changes.times {
            fs::utimensat(CWD, path_of(&fd), &times, AtFlags::empty())?;
        }
        // The kernel never discards this reply, so only note a size that has fallen.
        visible_stat(&fd).inspect(|stat| _ = self.kernel_cache.admits(id, stat.st_size as u64))
    }

    /// Checks access to a node, as access(2) does.
    pub(super) fn access(&self, id: NodeId, access: fs::Access) -> io::Result<()> {
        let fd = self.nodes.fd(id)?;
        Ok(fs::access(path_of(&fd), access)?)
    }

    /// The statistics of the filesystem that holds a node.
    pub(super) fn statfs(&self, id: NodeId) -> io::Result<StatVfs> {
        let fd = self.nodes.fd(id)?;
        let mut stat = fs::fstatvfs(&fd)?;
        // A DataNode stops writing before its disk is full, so layouts would never be asked to go.
        if self.modes.datanode {
            let volume =
                self.server.volume_of(self.server.source.id(&fs::fstat(&fd)?), "".as_ref());
            let spare = self.server.spare_bytes(&volume) / stat.f_frsize.max(1);
            (stat.f_bfree, stat.f_bavail) = (stat.f_bfree + spare, stat.f_bavail + spare);
        }
        Ok(stat)
    }

    /// The value of an extended attribute. A replacement's marker is reported as absent.
    pub(super) fn xattr(&self, id: NodeId, name: &OsStr) -> io::Result<Vec<u8>> {
        refuse_marker(name, Errno::NODATA)?;
        match xattr::value(self.nodes.fd(id)?, name) {
            // The kernel asks for the ACL to check a user's access, and would pass this error on.
            Err(Errno::NOTSUP) if name.as_bytes().starts_with(b"system.posix_acl_") => {
                Err(Errno::NODATA.into())
            }
            value => Ok(value?),
        }
    }

    /// The names of a node's extended attributes, each followed by a zero byte. Only root sees
    /// those under `trusted.`.
    pub(super) fn xattr_names(&self, id: NodeId, caller: Caller) -> io::Result<Vec<u8>> {
        let mut names = xattr::names(self.nodes.fd(id)?)?;
        names.retain(|name| {
            name != XATTR && (caller.is_root() || !name.as_bytes().starts_with(b"trusted."))
        });
        Ok(names.iter().flat_map(|name| [name.as_bytes(), b"\0"].concat()).collect())
    }

    /// Sets an extended attribute. The name of the marker is refused.
    pub(super) fn set_xattr(
        &self,
        id: NodeId,
        name: &OsStr,
        value: &[u8],
        flags: XattrFlags,
        caller: Caller,
    ) -> io::Result<()> {
        refuse_marker(name, Errno::PERM)?;
        let fd = self.nodes.fd(id)?;
        // An ACL sets the mode, and like chmod must clear set-group-id for a caller outside the
        // group. The source would not, for a root daemon.
        let stat = fs::fstat(&fd)?;
        let mode = Mode::from_raw_mode(stat.st_mode);
        if name == "system.posix_acl_access"
            && mode.contains(Mode::SGID)
            && !caller.is_root()
            && !caller.is_in(stat.st_gid)
        {
            fs::chmod(path_of(&fd), mode - Mode::SGID)?;
        }
        Ok(fs::setxattr(path_of(&fd), name, value, flags)?)
    }

    /// Removes an extended attribute. A replacement's marker is reported as absent.
    pub(super) fn remove_xattr(&self, id: NodeId, name: &OsStr) -> io::Result<()> {
        refuse_marker(name, Errno::NODATA)?;
        let fd = self.nodes.fd(id)?;
        Ok(fs::removexattr(path_of(&fd), name)?)
    }
}

/// The attribute that marks a replacement cannot be seen or set through the mount.
fn refuse_marker(name: &OsStr, refusal: Errno) -> io::Result<()> {
    if name == XATTR { Err(refusal.into()) } else { Ok(()) }
}
