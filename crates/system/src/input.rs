//! Reads the files that users name on the command line.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// The largest input file accepted. It is far more than any schema, workload or model needs, yet
/// naming a data file or a device by mistake gets an error instead of exhausting memory.
pub const MAX_INPUT_BYTES: u64 = 256 << 20;

/// The whole of a file that has at most [`MAX_INPUT_BYTES`].
pub fn read_input(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match File::open(path)?.take(MAX_INPUT_BYTES + 1).read_to_end(&mut bytes)? as u64 {
        ..=MAX_INPUT_BYTES => Ok(bytes),
        _ => Err(io::Error::new(io::ErrorKind::FileTooLarge, "it is over 256 MiB")),
    }
}
