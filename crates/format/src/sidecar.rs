//! Names and computes Hadoop's checksum sidecar, `.NAME.crc`: a header, then a CRC-32 for each
//! block of the file.

use std::ffi::{OsStr, OsString};
use std::io::{self, BufRead, Read};
use std::os::unix::ffi::OsStrExt;

/// The name of a file's sidecar.
pub fn sidecar_name(file: &OsStr) -> OsString {
    [".".as_ref(), file, ".crc".as_ref()].into_iter().collect()
}

/// The file that `name` is the sidecar of, if it is one.
pub fn sidecar_owner(name: &OsStr) -> Option<&OsStr> {
    let owner = name.as_bytes().strip_prefix(b".")?.strip_suffix(b".crc")?;
    (!owner.is_empty()).then(|| OsStr::from_bytes(owner))
}

/// The bytes of the sidecar for `data`, with a checksum for each `block_bytes` of it.
pub fn sidecar_of(mut data: impl BufRead, block_bytes: u32) -> io::Result<Vec<u8>> {
    let (mut sidecar, mut block) = ([*b"crc\0", block_bytes.to_be_bytes()].concat(), Vec::new());
    while data.by_ref().take(block_bytes.into()).read_to_end(&mut block)? > 0 {
        sidecar.extend(crc32fast::hash(&block).to_be_bytes());
        block.clear();
    }
    Ok(sidecar)
}
