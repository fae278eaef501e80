//! The cost of reading: a charge per request, a seek by distance, and transfer.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use crate::{NetworkModel, Placement};

/// The longest time that a loaded model may state. No device comes near it, and it keeps every sum
/// of costs finite, so that costs can be saved.
const MAX_MS: f64 = 1e9;
/// The same limit for a model's distances, bandwidth and parallelism.
const MAX_FIGURE: f64 = 1e18;

/// What a device charges for reads. Times are in milliseconds and distances in bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SeekModel {
    /// The cost of a request that needs no seek.
    pub request_ms: f64,
    /// The sequential transfer rate.
    pub bytes_per_second: f64,
    /// A seek to an earlier or unrelated place.
    pub backward_ms: f64,
    /// A seek forward, by the bytes skipped.
    pub forward: Curve,
    /// How many scattered reads it serves in the time of one: about the disks in an array.
    #[serde(default = "one")]
    pub parallelism: f64,
    /// What was measured, if it is a network filesystem rather than a device.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network: Option<Box<NetworkModel>>,
}

fn one() -> f64 {
    1.0
}

/// The time of a forward seek as a function of its distance.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Curve {
    /// Rainbow's linear function.
    Linear,
    /// Rainbow's power function.
    Power,
    /// `(distance, ms)` by ascending distance: interpolated, and constant past the last.
    Points(Vec<(f64, f64)>),
}

/// The cost models of the two places that a read can be served from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CostModels {
    /// The device that holds the original files.
    pub source: SeekModel,
    /// The device that holds the layouts.
    pub store: SeekModel,
}

impl CostModels {
    /// A store on the same device as its source.
    pub fn same(model: SeekModel) -> Self {
        Self { source: model.clone(), store: model }
    }

    /// The models that apply to layouts with this placement. An in-place layout is on the source's
    /// device.
    pub fn for_placement(&self, placement: Placement) -> Cow<'_, Self> {
        match placement {
            Placement::Store => Cow::Borrowed(self),
            Placement::InPlace => Cow::Owned(Self::same(self.source.clone())),
        }
    }
}

impl SeekModel {
    /// A 7200 rpm disk. A short gap passes under the head; a longer one moves the arm and waits
    /// half a turn.
    pub fn hdd() -> Self {
        let points = vec![(900e3, 5.0), (1e9, 5.2), (1e11, 7.3), (4e12, 20.0)];
        let forward = Curve::Points(points);
        Self {
            request_ms: 0.05,
            bytes_per_second: 180e6,
            backward_ms: 5.1,
            forward,
            parallelism: 1.0,
            network: None,
        }
    }

    /// A filesystem in memory, which cannot be probed.
    pub fn memory() -> Self {
        let forward = Curve::Points(Vec::new());
        Self {
            request_ms: 0.001,
            bytes_per_second: 5e9,
            backward_ms: 0.0,
            forward,
            parallelism: 1.0,
            network: None,
        }
    }

    /// A model with one of the seek functions of Rainbow, the system of Bian et al. They have no
    /// cost per request.
    pub fn rainbow(forward: Curve) -> Self {
        Self {
            request_ms: 0.0,
            bytes_per_second: 100e6,
            backward_ms: 10.0,
            forward,
            parallelism: 1.0,
            network: None,
        }
    }

    /// A network filesystem, as a device that never seeks.
    pub fn of_network(network: NetworkModel) -> Self {
        Self {
            request_ms: network.first_byte_ms,
            bytes_per_second: network.bytes_per_second,
            backward_ms: 0.0,
            forward: Curve::Points(Vec::new()),
            parallelism: network.parallelism,
            network: Some(network.into()),
        }
    }

    /// The built-in model of this name.
    pub fn named(name: &str) -> Option<Self> {
        match name.to_ascii_lowercase().as_str() {
            "power" => Some(Self::rainbow(Curve::Power)),
            "linear" => Some(Self::rainbow(Curve::Linear)),
            "hdd" => Some(Self::hdd()),
            _ => None,
        }
    }

    /// Parses and validates a model that `colfs probe --out` wrote.
    pub fn from_json(text: &str) -> Result<Self, String> {
        let model: Self = serde_json::from_str(text).map_err(|error| error.to_string())?;
        model.check()?;
        Ok(model)
    }

    fn check(&self) -> Result<(), &'static str> {
        if self.bytes_per_second < 1.0 {
            return Err("bytes_per_second must be at least 1");
        }
        let points = match &self.forward {
            Curve::Points(points) => &points[..],
            Curve::Linear | Curve::Power => &[],
        };
        if !points.is_sorted_by(|a, b| a.0 < b.0) {
            return Err("distances must ascend");
        }
        let times = points.iter().map(|&(_, ms)| ms).chain([self.request_ms, self.backward_ms]);
        let distances = points.iter().map(|&(distance, _)| distance);
        let figures = distances.chain([self.bytes_per_second, self.parallelism]);
        if times.clone().chain(figures.clone()).any(|number| number < 0.0) {
            return Err("times and distances cannot be negative");
        }
        if times.into_iter().any(|ms| ms > MAX_MS) || figures.into_iter().any(|n| n > MAX_FIGURE) {
            return Err("times can be at most 1e9, and other figures 1e18");
        }
        self.network.as_deref().map_or(Ok(()), NetworkModel::check)
    }

    /// The time to transfer `bytes`, without any seek.
    pub fn transfer_ms(&self, bytes: f64) -> f64 {
        bytes * 1e3 / self.bytes_per_second
    }

    /// The bytes that transfer in `ms`.
    pub fn bytes_in(&self, ms: f64) -> f64 {
        ms * self.bytes_per_second / 1e3
    }

    /// The time to start a read at an unrelated place: a request and a full seek.
    pub fn access_ms(&self) -> f64 {
        self.request_ms + self.backward_ms
    }

    /// Whether it is a disk or a network, rather than flash or memory.
    pub fn seeks_slowly(&self) -> bool {
        self.access_ms() >= 1.5
    }

    /// Whether the device is a single disk. The threshold is above 2 because one disk can serve up
    /// to two reads in the time of one by reordering its queue.
    pub fn has_one_arm(&self) -> bool {
        self.seeks_slowly() && self.parallelism < 2.5
    }

    /// The time to start a new request `gap` bytes past the end of the last.
    #[inline]
    pub fn jump_ms(&self, gap: f64) -> f64 {
        self.request_ms
            + match &self.forward {
                Curve::Linear => 0.005 * gap,
                Curve::Power if gap <= 36e6 => 0.005 * gap.sqrt(),
                Curve::Power => 3e-9 * gap + 29.696_969_697,
                Curve::Points(points) => interpolate(points, gap),
            }
    }

    /// The time to get past `gap` unwanted bytes. On a real device that is the cheaper of seeking
    /// and reading through them; Rainbow's functions are taken as published.
    #[inline]
    pub fn gap_ms(&self, gap: f64) -> f64 {
        let gap = gap.max(0.0);
        match self.forward {
            Curve::Points(_) => self.jump_ms(gap).min(self.transfer_ms(gap)),
            Curve::Linear | Curve::Power => self.jump_ms(gap),
        }
    }

    /// The time to read ascending `(start, end)` ranges, including a full seek to the first.
    /// Overlapping bytes are paid for once.
    pub fn sweep_ms(&self, ranges: impl IntoIterator<Item = (f64, f64)>) -> f64 {
        let mut head = None;
        let cost = ranges.into_iter().map(|(start, end): (f64, f64)| {
            let approach = head.map_or(self.access_ms(), |head| self.gap_ms(start - head));
            let start = head.map_or(start, |head| start.max(head));
            head = Some(end.max(start));
            approach + self.transfer_ms((end - start).max(0.0))
        });
        cost.sum()
    }
}

fn interpolate(points: &[(f64, f64)], x: f64) -> f64 {
    let next = points.partition_point(|&(distance, _)| distance <= x);
    let (x0, y0) = next.checked_sub(1).map_or((0.0, 0.0), |previous| points[previous]);
    points.get(next).map_or(y0, |&(x1, y1)| y0 + (y1 - y0) * (x - x0) / (x1 - x0))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn measured(points: &[(f64, f64)]) -> SeekModel {
        let forward = Curve::Points(points.to_vec());
        SeekModel {
            request_ms: 1.0,
            bytes_per_second: 1e3,
            backward_ms: 9.0,
            forward,
            parallelism: 1.0,
            network: None,
        }
    }

    #[test]
    fn rainbow_functions_have_their_published_values() {
        let power = SeekModel::named("power").unwrap();
        assert_eq!([0.0, 1e4, 36e6].map(|gap| power.gap_ms(gap)), [0.0, 0.5, 30.0]);
        assert!((power.gap_ms(1e9) - 32.696_969_697).abs() < 1e-9);
        assert_eq!(SeekModel::named("Linear").unwrap().gap_ms(1e3), 5.0);
    }

    #[test]
    fn points_are_interpolated_and_need_not_rise() {
        let model = measured(&[(100.0, 8.0), (200.0, 4.0)]);
        assert_eq!([50.0, 150.0, 900.0].map(|gap| model.jump_ms(gap)), [5.0, 7.0, 5.0]);
        assert_eq!([0.0, 1.0].map(|gap| model.gap_ms(gap)), [0.0, 1.0], "read through");
    }

    #[test]
    fn a_sweep_pays_once_for_shared_bytes() {
        let ranges = [(0.0, 10.0), (5.0, 20.0), (6.0, 7.0), (520.0, 530.0)];
        assert_eq!(measured(&[(100.0, 4.0)]).sweep_ms(ranges), 10.0 + 20.0 + 5.0 + 10.0);
    }

    #[test]
    fn a_saved_model_is_checked() {
        let load =
            |model: &SeekModel| SeekModel::from_json(&serde_json::to_string(model).unwrap()).ok();
        assert_eq!(load(&SeekModel::hdd()), Some(SeekModel::hdd()));
        assert_eq!(load(&measured(&[(2.0, 1.0), (1.0, 1.0)])), None);
        assert_eq!(load(&measured(&[(2.0, -1.0)])), None);
        assert_eq!(load(&SeekModel { bytes_per_second: 0.0, ..SeekModel::hdd() }), None);
        assert_eq!(load(&SeekModel { bytes_per_second: 1e308, ..SeekModel::hdd() }), None);
        assert_eq!(load(&SeekModel { backward_ms: 1e308, ..SeekModel::hdd() }), None);
        assert_eq!(load(&measured(&[(2.0, 1e308)])), None);
    }

    #[test]
    fn a_saved_model_keeps_its_network_and_is_checked() {
        let load = |network: NetworkModel| {
            let text = serde_json::to_string(&SeekModel::of_network(network)).unwrap();
            SeekModel::from_json(&text).ok()?.network.map(|network| *network)
        };
        let good = NetworkModel::OBJECT_STORE;
        assert_eq!(load(good), Some(good));
        assert_eq!(load(NetworkModel { request_bytes: 200_000, ..good }), None);
        assert_eq!(load(NetworkModel { parallelism: 0.0, ..good }), None);
    }
}
