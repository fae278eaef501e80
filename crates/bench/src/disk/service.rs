//! The timing of storage that takes many requests at once, and charges nothing for distance.

use std::time::{Duration, Instant};

/// What a cloud volume counts as one request.
const LARGEST_REQUEST: u64 = 256 << 10;

/// The limits of a service, and how far they are used up.
pub(super) struct Service {
    latency: Duration,
    /// The transfer rate of one request, and of all.
    bytes_per_second: [f64; 2],
    requests_per_second: f64,
    /// When it will have sent all that it has been asked for so far.
    free_from: Instant,
}

impl Service {
    /// An object store such as S3, through a link of 8 Gbit/s.
    pub(super) fn object_store() -> Self {
        Self::new(30, [85e6, 1e9], f64::INFINITY)
    }

    /// A general-purpose cloud volume.
    pub(super) fn cloud_volume() -> Self {
        Self::new(1, [f64::INFINITY, 125e6], 3000.0)
    }

    fn new(ms: u64, bytes_per_second: [f64; 2], requests_per_second: f64) -> Self {
        let (latency, free_from) = (Duration::from_millis(ms), Instant::now());
        Self { latency, bytes_per_second, requests_per_second, free_from }
    }

    /// When a request for `bytes` that has `arrived` is answered.
    pub(super) fn answer(&mut self, arrived: Instant, bytes: u64) -> Instant {
        let [alone, shared] = self.bytes_per_second.map(|rate| bytes as f64 / rate);
        let counted = bytes.div_ceil(LARGEST_REQUEST) as f64 / self.requests_per_second;
        let start = self.free_from.max(arrived);
        self.free_from = start + Duration::from_secs_f64(shared.max(counted));
        (start + Duration::from_secs_f64(shared)).max(arrived + Duration::from_secs_f64(alone))
            + self.latency
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The milliseconds until the last of `count` requests at once is answered.
    fn last_ms(mut service: Service, count: usize, bytes: u64) -> f64 {
        let now = Instant::now();
        let last = (0..count).map(|_| service.answer(now, bytes)).max().unwrap();
        ((last - now).as_secs_f64() * 1e3).round()
    }

    #[test]
    fn requests_overlap_up_to_the_limits_on_their_rate_and_their_bytes() {
        assert_eq!([1, 8].map(|count| last_ms(Service::object_store(), count, 850_000)), [40.0; 2]);
        assert_eq!(
            [1, 301].map(|count| last_ms(Service::cloud_volume(), count, 4096)),
            [1.0, 101.0]
        );
        assert_eq!(last_ms(Service::cloud_volume(), 100, 250_000), 201.0);
    }
}
