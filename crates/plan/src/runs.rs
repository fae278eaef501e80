//! Decides which byte ranges are worth reading in one prefetch.

use std::ops::Range;

use crate::SeekModel;

/// A byte range that a reader needs now or is predicted to need.
#[derive(Clone, Debug, PartialEq)]
pub struct Want {
    pub bytes: Range<u64>,
    /// The milliseconds that skipping the range is expected to cost later. Infinite if it is needed
    /// now.
    pub regret: f64,
}

/// Picks the ranges to read, ascending, so that reading time plus the regret of skipped ranges is
/// least. Gaps are read through where that is about as fast as skipping them.
pub fn plan_runs(mut wants: Vec<Want>, model: &SeekModel) -> Vec<Range<u64>> {
    wants.sort_by_key(|want| want.bytes.start);
    wants.dedup_by(|next, kept| {
        let overlaps = next.bytes.start < kept.bytes.end;
        if overlaps {
            kept.bytes.end = kept.bytes.end.max(next.bytes.end);
            kept.regret += next.regret;
        }
        overlaps
    });

    // Dynamic programming over the wants. `costs` holds the least cost so far with the latest want
    // skipped (0) or read (1). `previous` records which state each of those came from, for
    // backtracking. Starting a new run costs a full seek.
    let mut costs = [0.0, f64::INFINITY];
    let mut previous = Vec::with_capacity(wants.len());
    let mut head = 0;
    for want in &wants {
        let onward = costs[1] + model.gap_ms((want.bytes.start - head) as f64);
        let anew = costs[0] + model.access_ms();
        let transfer = model.transfer_ms((want.bytes.end - want.bytes.start) as f64);
        previous.push([usize::from(costs[1] < costs[0]), usize::from(onward <= anew)]);
        costs = [costs[0].min(costs[1]) + want.regret, onward.min(anew) + transfer];
        head = want.bytes.end;
    }

    let mut state = usize::from(costs[1] < costs[0]);
    let mut runs: Vec<Range<u64>> = Vec::new();
    for (want, previous) in wants.into_iter().zip(previous).rev() {
        if state == 1 {
            match runs.last_mut() {
                Some(run) if reads_through(run.start - want.bytes.end, model) => {
                    run.start = want.bytes.start;
                }
                _ => runs.push(want.bytes),
            }
        }
        state = previous[state];
    }
    runs.reverse();
    runs
}

/// Whether to read a gap rather than skip it. On a disk a short gap takes as long either way, and
/// reading it may spare a later seek. Flash serves separate requests at once, so there a gap is waste.
fn reads_through(gap: u64, model: &SeekModel) -> bool {
    if !model.seeks_slowly() {
        return gap == 0;
    }
    let transfer = model.transfer_ms(gap as f64);
    transfer <= 1.1 * model.jump_ms(gap as f64) && transfer <= 0.8 * model.access_ms()
}

#[cfg(test)]
mod tests {
    use super::*;

    const KB: u64 = 1000;

    fn swept(wants: &[(u64, u64, f64)]) -> Vec<(u64, u64)> {
        let want = |&(start, end, regret)| Want { bytes: start * KB..end * KB, regret };
        let runs = plan_runs(wants.iter().map(want).collect(), &SeekModel::hdd());
        runs.into_iter().map(|run| (run.start / KB, run.end / KB)).collect()
    }

    #[test]
    fn needed_ranges_are_sorted_and_short_gaps_read_through() {
        let needed = f64::INFINITY;
        let wants = [(9000, 9010, needed), (100, 120, needed), (0, 10, needed), (5, 20, needed)];
        assert_eq!(swept(&wants), [(0, 120), (9000, 9010)]);
    }

    #[test]
    fn a_guess_is_read_only_where_it_costs_less_than_its_regret() {
        let needed = (5000, 5010, f64::INFINITY);
        assert_eq!(swept(&[needed, (5020, 5040, 0.5)]), [(5000, 5040)], "small and near");
        assert_eq!(swept(&[needed, (5020, 6000, 0.5)]), [(5000, 5010)], "large");
        assert_eq!(swept(&[needed, (10, 20, 3.0)]), [(5000, 5010)], "far");
        let pair = [needed, (10, 20, 3.0), (20, 30, 3.0)];
        assert_eq!(swept(&pair), [(10, 30), (5000, 5010)], "far, but they share a seek");
    }
}
