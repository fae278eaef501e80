//! Picks which opens of a table are observed, once the kernel can serve its reads unseen.

use super::Seconds;

/// One open in this many is a sample.
pub const SAMPLE_PERIOD: u64 = 32;
/// 2⁶⁴ over the golden ratio. Sampling by its multiples cannot fall into step with a reader that
/// opens files in a cycle.
const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
/// A table that is seldom opened still gets this many samples in a lifetime, so that its patterns
/// do not expire between them.
const SAMPLES_PER_LIFETIME: f64 = 64.0;

/// Whether the open with this serial `number` is a sample.
pub fn is_sample(number: u64) -> bool {
    number.wrapping_mul(GOLDEN) < u64::MAX / SAMPLE_PERIOD
}

/// The opens of one table that the kernel could serve by itself.
#[derive(Debug, Default)]
pub(crate) struct Sampling {
    opens: u64,
    /// The value of `opens` at the latest sample.
    opens_at_sample: u64,
    last_sample: Option<Seconds>,
    /// When a handle that is not observed was last known to be open.
    last_unseen: Option<Seconds>,
}

impl Sampling {
    /// Counts an open. If it is a sample, returns how many opens it stands for. Unless a sample is
    /// overdue, it is taken only if it `is_affordable`.
    pub(crate) fn open(
        &mut self,
        now: Seconds,
        lifetime: Seconds,
        is_affordable: bool,
    ) -> Option<u64> {
        self.opens += 1;
        let is_overdue =
            now - *self.last_sample.get_or_insert(now) > lifetime / SAMPLES_PER_LIFETIME;
        if !(is_overdue || (is_affordable && is_sample(self.opens))) {
            self.note_unseen(now);
            return None;
        }
        self.last_sample = Some(now);
        Some(self.opens - std::mem::replace(&mut self.opens_at_sample, self.opens))
    }

    /// Notes that the table is open through a handle that is not observed.
    pub(crate) fn note_unseen(&mut self, now: Seconds) {
        self.last_unseen = Some(now);
    }

    /// Whether the table may have been read unseen after `time`.
    pub(crate) fn was_open_after(&self, time: Seconds) -> bool {
        self.last_unseen.is_some_and(|last| last > time)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_step_of_a_readers_cycle_gets_its_share_of_the_weight() {
        for cycle in 1..=64 {
            let (mut sampling, mut weights) = (Sampling::default(), vec![0; cycle]);
            for open in 0..3200 * cycle {
                weights[open % cycle] += sampling.open(0.0, 1.0, true).unwrap_or(0);
            }
            // Taking every 32nd open would leave some steps none.
            assert!(weights.iter().all(|weight| (1600..=4800).contains(weight)), "{weights:?}");
        }
    }

    #[test]
    fn an_overdue_sample_is_taken_whatever_it_costs_and_stands_for_those_put_off() {
        let mut sampling = Sampling::default();
        assert!((0..99).all(|_| sampling.open(5.0, 640.0, false).is_none()));
        assert_eq!(sampling.open(16.0, 640.0, false), Some(100));
        assert!(sampling.was_open_after(4.0) && !sampling.was_open_after(5.0));
    }
}
