//! The cost of reading over a network, where distance is nothing and many requests run at once.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// The least and the most that one request asks for. Both are whole pages.
pub const REQUEST_SIZES: [u64; 2] = [128 << 10, 4 << 20];
/// A source that takes this long to answer, and serves so many requests at once, is a network.
const MIN_FIRST_BYTE_MS: f64 = 1.0;
const MIN_PARALLELISM: f64 = 2.5;
/// No disk takes this long, so then it is a network however few it serves at once.
pub const FAR_MS: f64 = 20.0;
/// Gaps add at most one part in this many to the wanted bytes of a request, since bytes are billed.
const GAP_PARTS: u64 = 3;

/// What a network filesystem or an object store charges for reads.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct NetworkModel {
    /// The time of a request for one page.
    pub first_byte_ms: f64,
    /// The transfer rate of one request.
    pub bytes_per_second: f64,
    /// The transfer rate of many together.
    pub total_bytes_per_second: f64,
    /// How many requests it serves in the time of one.
    pub parallelism: f64,
    /// The largest request that takes little longer than the smallest. Longer ranges are split.
    pub request_bytes: u64,
    /// Whether it transfers `request_bytes` however few are asked for, as rclone does with its chunks.
    pub has_blocks: bool,
    /// Whether it serves the reads of one open file in turn, as rclone does.
    pub reads_in_turn: bool,
}

impl NetworkModel {
    /// An object store such as S3, which is assumed until a source has been probed.
    pub const OBJECT_STORE: Self = Self {
        first_byte_ms: 30.0,
        bytes_per_second: 85e6,
        total_bytes_per_second: 250e6,
        parallelism: 16.0,
        request_bytes: 256 << 10,
        has_blocks: false,
        reads_in_turn: false,
    };

    /// Checks the figures of a model that a user has given.
    pub(crate) fn check(&self) -> Result<(), &'static str> {
        let [least, most] = REQUEST_SIZES;
        if !(least..=most).contains(&self.request_bytes) || !self.request_bytes.is_power_of_two() {
            return Err("request_bytes must be a power of two from 131072 to 4194304");
        }
        let rates = [self.bytes_per_second, self.total_bytes_per_second, self.parallelism];
        match self.first_byte_ms >= 0.0 && rates.iter().all(|&figure| figure >= 1.0) {
            true => Ok(()),
            false => {
                Err("a network's time cannot be negative, and its other figures must be at least 1")
            }
        }
    }

    /// Whether it is slow to answer, and either answers many at once or is too slow for a disk.
    pub fn is_remote(&self) -> bool {
        let least = if self.parallelism >= MIN_PARALLELISM { MIN_FIRST_BYTE_MS } else { FAR_MS };
        self.first_byte_ms >= least
    }

    /// The bytes that cost as much as one more request does, among many under way.
    pub fn request_price(&self) -> u64 {
        (self.first_byte_ms / 1e3 / self.parallelism * self.total_bytes_per_second) as u64
    }

    /// The requests that fetch `missing`, which are ascending and disjoint ranges of a file of `size`
    /// bytes. Short ranges are merged where the gap costs less than a request, and long ones are split.
    pub fn requests(
        &self,
        missing: impl IntoIterator<Item = Range<u64>>,
        size: u64,
    ) -> Vec<Range<u64>> {
        let (mut requests, mut wanted) = (Vec::<Range<u64>>::new(), 0);
        for Range { mut start, end } in missing {
            if let Some(last) = requests.last_mut() {
                let reach = end.min(last.start + self.request_bytes);
                let is_cheap = |gap| {
                    let with_it = wanted + (reach - start);
                    gap <= self.request_price()
                        && (reach - last.start - with_it) * GAP_PARTS <= with_it
                };
                if start < reach && (self.has_blocks || is_cheap(start - last.end)) {
                    wanted += reach - start;
                    (last.end, start) = (reach, reach);
                }
            }
            for start in (start..end).step_by(self.request_bytes as usize) {
                wanted = self.request_bytes.min(end - start);
                requests.push(start..start + wanted);
            }
        }
        // The rest of a block is paid for anyway, so it is taken.
        for request in requests.iter_mut().filter(|_| self.has_blocks) {
            request.end = size.min(request.start + self.request_bytes);
        }
        requests
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A request costs as much as 20 bytes, and takes up to 100.
    const SMALL: NetworkModel = NetworkModel {
        first_byte_ms: 1e3,
        bytes_per_second: 80.0,
        total_bytes_per_second: 80.0,
        parallelism: 4.0,
        request_bytes: 100,
        has_blocks: false,
        reads_in_turn: false,
    };

    #[test]
    fn a_gap_is_read_through_only_if_it_is_cheap_and_small_beside_what_is_wanted() {
        let requests = |missing: [Range<u64>; 2]| SMALL.requests(missing, 1000).len();
        assert_eq!(requests([0..30, 50..80]), 1);
        assert_eq!(requests([0..35, 56..91]), 2, "it costs more than a request");
        assert_eq!(requests([0..10, 20..30]), 2, "it would add half");
    }

    #[test]
    fn a_disk_and_a_fast_device_are_not_remote() {
        let is_remote = |(first_byte_ms, parallelism)| {
            NetworkModel { first_byte_ms, parallelism, ..SMALL }.is_remote()
        };
        assert_eq!(
            [(8.0, 1.5), (0.2, 9.0), (2.0, 9.0), (30.0, 1.5)].map(is_remote),
            [false, false, true, true]
        );
    }

    #[test]
    fn long_ranges_are_split_and_blocks_are_taken_whole() {
        let missing = [0..10, 15..230, 290..300, 960..970];
        let exact = [0..100, 100..200, 200..230, 290..300, 960..970];
        assert_eq!(SMALL.requests(missing.clone(), 1000), exact);
        let blocks = NetworkModel { has_blocks: true, ..SMALL };
        assert_eq!(blocks.requests(missing, 1000), [0..100, 100..200, 200..300, 960..1000]);
    }
}
