//! Saved state: JSON behind a version and a checksum, replaced atomically.

use std::io::{self, Read};
use std::time::Duration;

use bytes::{Buf, BufMut};
use rustix::fs::OFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tracing::warn;

use super::disk::SET_ASIDE;
use super::{Store, damaged, is_damage};

/// Added to a key to make the name of its state file.
pub(super) const SUFFIX: &str = ".state";
const MAGIC: &[u8; 8] = b"COLFSSTA";
const VERSION: u32 = 1;
/// The most that is read of a state file, which bounds the memory that loading takes.
const MAX_BYTES: u64 = 256 << 20;
/// How often reading a state file is tried, and the pause between tries.
const TRIES: usize = 3;
const PAUSE: Duration = Duration::from_millis(200);

impl Store {
    /// Saves `value` under `key`, atomically and durably, replacing any earlier value.
    pub(crate) fn save(&self, key: &str, value: &impl Serialize) -> io::Result<()> {
        let body = serde_json::to_vec(value)?;
        let mut bytes = MAGIC.to_vec();
        bytes.put_u32_le(VERSION);
        bytes.put_u32_le(crc32fast::hash(&body));
        bytes.extend(body);

        let name = format!("{key}{SUFFIX}");
        let mut temp = self.disk.begin(&name, bytes.len() as u64)?;
        self.disk.write(&temp.file, &bytes, 0)?;
        self.disk.sync(&temp.file)?;
        temp.commit()?;
        self.disk.remove(&format!("{name}{SET_ASIDE}"))?;
        self.disk.sync(self.disk.dir())
    }

    /// Every saved value whose key starts with `prefix`. Damaged ones are set aside. One that
    /// cannot be read is an error, since carrying on without it would soon overwrite it.
    pub(crate) fn load_all<T: DeserializeOwned>(&self, prefix: &str) -> io::Result<Vec<T>> {
        let mut names = with_retries(|| self.disk.names())?;
        names.retain(|name| name.starts_with(prefix) && name.ends_with(SUFFIX));
        let mut values = Vec::new();
        for name in names {
            let body = with_retries(|| self.read_state(&name));
            match body.and_then(|body| {
                serde_json::from_slice(&body).map_err(|_| damaged("its JSON is not as expected"))
            }) {
                Ok(value) => values.push(value),
                Err(error) if is_damage(&error) => {
                    warn!(file = name, %error, "set a damaged state file aside; it will be learned again");
                    if let Err(error) = self.disk.rename(&name, &format!("{name}{SET_ASIDE}")) {
                        warn!(file = name, %error, "cannot rename a damaged state file");
                    }
                }
                Err(error) => return Err(io::Error::new(error.kind(), format!("{name}: {error}"))),
            }
        }
        Ok(values)
    }

    /// Deletes the value saved under `key`, if there is one.
    pub(crate) fn forget(&self, key: &str) -> io::Result<()> {
        self.disk.remove(&format!("{key}{SUFFIX}"))
    }

    /// The JSON in the state file `name`, after checking its version and checksum.
    pub(super) fn read_state(&self, name: &str) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.disk.open(name, OFlags::RDONLY)?.take(MAX_BYTES).read_to_end(&mut bytes)?;
        decode_state(&bytes).map(Vec::from)
    }
}

/// Calls `read` up to `TRIES` times. Damage is not retried, since it will not go away.
fn with_retries<T>(mut read: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let mut result = read();
    for _ in 1..TRIES {
        let Some(error) = result.as_ref().err().filter(|error| !is_damage(error)) else { break };
        std::thread::sleep(PAUSE);
        result = read().inspect(|_| warn!(%error, "read the store after a failure"));
    }
    result
}

/// The JSON inside a state file.
pub fn decode_state(bytes: &[u8]) -> io::Result<&[u8]> {
    let rest = bytes.strip_prefix(MAGIC).filter(|rest| rest.len() >= 8);
    let mut rest = rest.ok_or_else(|| damaged("it is not a state file"))?;
    if rest.get_u32_le() != VERSION {
        return Err(damaged("its format version is unknown"));
    }
    let checksum = rest.get_u32_le();
    if checksum == crc32fast::hash(rest) { Ok(rest) } else { Err(damaged("it fails its checksum")) }
}
