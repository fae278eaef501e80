//! Which handles are better left to the kernel, which reads the source with no word to the daemon.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::{Reader, Role};
use crate::serve::Server;
use crate::source::FileVersion;

/// Of the handles of a table that could be left to the kernel, one in this many is learned from.
const SAMPLE: u64 = 32;
/// 2⁶⁴ over the golden ratio. Its multiples keep step with no reader's cycle of opens.
const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

#[derive(Default)]
pub struct Bypass {
    candidates: AtomicU64,
    granted: AtomicU64,
}

impl Bypass {
    /// Whether the kernel is to serve a handle that was just opened for reading.
    pub fn grant(&self, server: &Server, reader: &Reader) -> bool {
        let Ok((version, None)) = reader.version(server) else { return false };
        let is_unmapped = || matches!(server.source.known_map(reader.id, version), Some(Err(_)));
        let grants = match reader.role {
            Role::Other => true,
            Role::Data if is_unmapped() => true,
            Role::Data => !reader.may_gain(server, &version) && !self.samples(),
            Role::Sidecar => !reader.may_gain(server, &version),
        };
        self.granted.fetch_add(grants.into(), Relaxed);
        grants
    }

    pub fn granted(&self) -> u64 {
        self.granted.load(Relaxed)
    }

    fn samples(&self) -> bool {
        self.candidates.fetch_add(1, Relaxed).wrapping_mul(GOLDEN) < u64::MAX / SAMPLE
    }
}

impl Reader {
    /// Whether a layout or a prefetch could save its reads more than the daemon costs them.
    fn may_gain(&self, server: &Server, version: &FileVersion) -> bool {
        let seeks_matter = self.volume.model().is_none_or(|model| model.seeks_slowly())
            || server.store.serving(self.id, version).is_some();
        seeks_matter && !self.cache.seems_to_hold_all(&self.file, version.size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_step_of_a_readers_cycle_is_sampled() {
        for cycle in 1..=64 {
            let (bypass, mut sampled) = (Bypass::default(), vec![0; cycle]);
            (0..3200 * cycle).for_each(|open| sampled[open % cycle] += u32::from(bypass.samples()));
            // A fair share is 100. Taking every 32nd open would leave some steps none.
            assert!(sampled.iter().all(|count| (50..=150).contains(count)), "{sampled:?}");
        }
    }
}
