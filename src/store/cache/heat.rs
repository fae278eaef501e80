//! How much a page has been read lately, in a form that never has to be aged.
//!
//! A page's *heat* is a count of its reads in which each new read weighs more than the one before.
//! That ranks pages just as halving all earlier counts would, without touching any of them.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

/// The steps of a heat in one doubling.
const STEPS: f64 = 256.0;
/// Reads count double after a day, and also once readers have taken this many times the cache's size.
const TURNOVERS: f64 = 16.0;
const DAY_SECONDS: f64 = 86_400.0;
/// A smaller cache ages as if it had this size.
const MIN_SIZE: u64 = 64 << 20;
/// The units of [`Clock::turnover`] in one doubling.
const TICKS: f64 = (1u64 << 40) as f64;
/// A page displaces another only if it is this many times as hot. Otherwise a scan that is too large
/// for the cache would keep evicting what it needs next.
const MARGIN: f64 = 1.5;

/// The logarithm of a weighted count of reads. Zero is that of a page that nobody has read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Heat(pub(super) u32);

impl Heat {
    /// Hotter than any page.
    pub(super) const MAX: Self = Self(u32::MAX);

    /// The heat of both together.
    pub(super) fn plus(self, other: Self) -> Self {
        let lesser = (-f64::from(self.0.abs_diff(other.0)) / STEPS).exp2();
        Self(self.0.max(other.0).saturating_add((STEPS * (1.0 + lesser).log2()).round() as u32))
    }

    /// Whether a page of this heat is worth giving up one of the `other` for.
    pub(super) fn displaces(self, other: Self) -> bool {
        self == Self::MAX || f64::from(self.0) > f64::from(other.0) + STEPS * MARGIN.log2()
    }
}

/// Tells what a read weighs at present.
#[derive(Default)]
pub(super) struct Clock {
    /// The doublings that are due to bytes read. It is saved, since heats last across mounts.
    pub turnover: AtomicU64,
}

impl Clock {
    /// Notes that readers took `bytes` through a cache of this `size`.
    pub(super) fn advance(&self, bytes: u64, size: u64) {
        let doublings = bytes as f64 / size.max(MIN_SIZE) as f64 / TURNOVERS;
        self.turnover.fetch_add((doublings * TICKS) as u64, Relaxed);
    }

    /// The heat of so many `reads`, made now.
    pub(super) fn heat(&self, reads: f64) -> Heat {
        let days = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64() / DAY_SECONDS;
        Heat((STEPS * (days + self.turnover.load(Relaxed) as f64 / TICKS + reads.log2())) as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_add_up_and_later_ones_weigh_more() {
        let clock = Clock::default();
        let [one, four] = [1.0, 4.0].map(|reads| clock.heat(reads));
        let two = Heat(0).plus(one).plus(one);
        assert!(two.plus(two).0.abs_diff(four.0) <= 2);
        assert!(two.displaces(one) && !two.plus(two).displaces(two.plus(one)));
        clock.advance(48 << 30, 1 << 30);
        assert!(clock.heat(1.0).displaces(four), "a read now counts as eight");
    }
}
