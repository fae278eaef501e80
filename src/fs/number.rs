//! Inode numbers.
//!
//! A source's own numbers will not do: ext4 gives a freed number to the next file, and SRC may
//! span filesystems. A hash of the kernel's file handle, which includes a generation, is new for
//! each file and stays the same however often the kernel forgets it, with no table to keep.
//! Only a file that was swapped in place needs an entry, to go on with its predecessor's number.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use dashmap::DashMap;
use rustix::fs::{AtFlags, statat};
use twox_hash::XxHash3_64;

use super::NodeId;
use crate::source::handle_hash;

pub const ROOT: NodeId = 1;

#[derive(Default)]
pub struct Numbers {
    inherited: DashMap<NodeId, NodeId>,
}

impl Numbers {
    /// The number of the entry `name` of `dir`, or with an empty name, of `dir` itself.
    pub fn at(&self, dir: impl AsFd, name: &CStr) -> io::Result<NodeId> {
        let own = own_number(dir, name)?;
        Ok(self.inherited.get(&own).map_or(own, |number| *number))
    }

    /// Gives each file the other's number, and returns the one that `old` had.
    pub fn exchange(&self, old: &File, new: &File) -> io::Result<NodeId> {
        let (olds, news) = (self.at(old, c"")?, self.at(new, c"")?);
        self.inherited.insert(own_number(new, c"")?, olds);
        self.inherited.insert(own_number(old, c"")?, news);
        Ok(olds)
    }
}

fn own_number(dir: impl AsFd, name: &CStr) -> io::Result<NodeId> {
    let hash = match handle_hash(&dir, name) {
        Some(hash) => hash,
        None => {
            let stat = statat(dir, name, AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW)?;
            XxHash3_64::oneshot_with_seed(stat.st_dev, &stat.st_ino.to_le_bytes())
        }
    };
    // Some programs take an inode number to be signed.
    Ok((hash >> 1).max(ROOT + 1))
}
