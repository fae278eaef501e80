//! Hadoop's `.NAME.crc`: a header, and a CRC-32 for each block of the file.

use std::io::{self, BufRead, Read};

pub fn sidecar_of(mut data: impl BufRead, block_bytes: u32) -> io::Result<Vec<u8>> {
    let (mut sidecar, mut block) = ([*b"crc\0", block_bytes.to_be_bytes()].concat(), Vec::new());
    while data.by_ref().take(block_bytes.into()).read_to_end(&mut block)? > 0 {
        sidecar.extend(crc32fast::hash(&block).to_be_bytes());
        block.clear();
    }
    Ok(sidecar)
}
