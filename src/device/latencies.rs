//! The latest timings of real reads, by the distance that the head moved.

use std::collections::{BTreeMap, VecDeque};

use colfs_plan::{Curve, SeekModel};
use serde::{Deserialize, Serialize};

/// A figure is the median of this many of the latest samples.
const WINDOW: usize = 63;
/// How many samples it takes to overrule a figure of the model.
const ENOUGH: u64 = 31;
/// The factor by which their median must differ from that figure.
const DRIFT: f64 = 1.25;

/// The median timings of recent real reads. Seek times leave out the request and the transfer, as a
/// model's do.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct LiveLatencies {
    /// The transfer rate, once a transfer has been timed.
    pub bytes_per_second: Option<f64>,
    /// How many transfers have been timed since mounting.
    pub transfers: u64,
    /// Backward seeks of any distance.
    pub backward: Option<Seek>,
    /// Forward seeks, with one entry for each power of two of distance seen, ascending.
    pub forward: Vec<Seek>,
}

/// The measured time of seeks of about one distance.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Seek {
    /// The median distance, in bytes on the device.
    pub distance: u64,
    /// The median time.
    pub ms: f64,
    /// How many such seeks have been timed since mounting.
    pub samples: u64,
}

/// The latest `WINDOW` samples of one figure, and a count of all samples so far.
#[derive(Default)]
struct Window {
    /// Bytes, and what was measured for them.
    latest: VecDeque<(u64, f64)>,
    count: u64,
}

impl Window {
    fn add(&mut self, bytes: u64, value: f64) {
        self.latest.truncate(WINDOW - 1);
        self.latest.push_front((bytes, value));
        self.count += 1;
    }

    fn median(&self) -> Option<(u64, f64)> {
        let (mut bytes, mut values): (Vec<u64>, Vec<f64>) = self.latest.iter().copied().unzip();
        bytes.sort_unstable();
        values.sort_by(f64::total_cmp);
        Some((*bytes.get(bytes.len() / 2)?, values[values.len() / 2]))
    }

    fn seek(&self) -> Option<Seek> {
        self.median().map(|(distance, ms)| Seek { distance, ms, samples: self.count })
    }
}

/// Collects one device's samples of transfer rates and seek times.
#[derive(Default)]
pub(super) struct Latencies {
    transfers: Window,
    backward: Window,
    forward: BTreeMap<u32, Window>,
}

impl Latencies {
    /// Records that a seek between two offsets on the device took `ms`.
    pub(super) fn add_seek(&mut self, from: u64, to: u64, ms: f64) {
        match to.checked_sub(from) {
            None => self.backward.add(from - to, ms),
            Some(0) => {}
            Some(gap) => self.forward.entry(gap.ilog2()).or_default().add(gap, ms),
        }
    }

    /// Records that transferring `bytes` took `ms`.
    pub(super) fn add_transfer(&mut self, bytes: u64, ms: f64) {
        self.transfers.add(bytes, bytes as f64 * 1e3 / ms);
    }

    /// The medians of the latest samples.
    pub(crate) fn live(&self) -> LiveLatencies {
        LiveLatencies {
            bytes_per_second: self.transfers.median().map(|(_, rate)| rate),
            transfers: self.transfers.count,
            backward: self.backward.seek(),
            forward: self.forward.values().filter_map(Window::seek).collect(),
        }
    }
}

impl LiveLatencies {
    /// A copy of `model` with each figure replaced by the measured one, where enough samples show
    /// that it is far off.
    pub(crate) fn correct(&self, model: &SeekModel) -> SeekModel {
        // Added to both sides, so that seeks much cheaper than a request never count as drift.
        let floor = model.request_ms.max(0.05);
        let differs = |a: f64, b: f64| (a.max(b) + floor) > (a.min(b) + floor) * DRIFT;
        let mut corrected = model.clone();
        if let Some(rate) = self.bytes_per_second.filter(|_| self.transfers >= ENOUGH)
            && differs(rate, model.bytes_per_second)
        {
            corrected.bytes_per_second = rate;
        }
        if let Some(seek) = self.backward.filter(|seek| seek.samples >= ENOUGH)
            && differs(seek.ms, model.backward_ms)
        {
            corrected.backward_ms = seek.ms;
        }
        let Curve::Points(points) = &mut corrected.forward else { return corrected };
        for seek in self.forward.iter().filter(|seek| seek.samples >= ENOUGH) {
            let distance = seek.distance as f64;
            if differs(seek.ms, model.jump_ms(distance) - model.request_ms) {
                points.retain(|&(other, _)| {
                    (other as u64).checked_ilog2() != Some(seek.distance.ilog2())
                });
                points.insert(
                    points.partition_point(|point| point.0 < distance),
                    (distance, seek.ms),
                );
            }
        }
        corrected
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_samples_far_from_the_model_correct_it_and_nothing_else_does() {
        let (model, mut latencies) = (SeekModel::hdd(), Latencies::default());
        let mut sample = |times, backward_ms, forward_ms| {
            for _ in 0..times {
                latencies.add_seek(9 << 20, 0, backward_ms);
                latencies.add_seek(0, 600_000, forward_ms);
                latencies.add_transfer(900_000, 5.5);
            }
            latencies.live().correct(&model)
        };
        assert_eq!(sample(ENOUGH - 1, 20.0, 9.0), model);
        assert_eq!(sample(100, 5.6, 3.0), model);

        let corrected = sample(40, 20.0, 9.0);
        assert_eq!((corrected.backward_ms, corrected.jump_ms(600e3)), (20.0, 9.05));
        assert_eq!(corrected.bytes_per_second, model.bytes_per_second);
        assert_eq!(latencies.live().correct(&corrected), corrected);
    }
}
