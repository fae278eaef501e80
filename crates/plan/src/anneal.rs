//! SCOA: simulated annealing of the order, and of the replicas when there is room for some.
//!
//! A step lifts a block out, prices it at many boundaries at once, and draws its new place from
//! the Boltzmann distribution over them. That is a heat bath rather than Metropolis's one proposal
//! at a time: no step is wasted on a rejection, and the pricing is shared.

use std::time::Instant;

use rand::{RngExt, SeedableRng};

use super::duplicate::Duplicator;
use super::options::Random;
use super::sift::EditableOrder;
use super::{Effort, Options, Problem, Solution};
use crate::SeekModel;

/// Steps between changes of temperature, and between rounds of duplication.
const ROUND: u64 = 64;
/// The highest starting temperature, as a multiple of the cost per item.
const HOT: f64 = 0.5;
/// The final temperature, in the same unit.
const COLD: f64 = 0.002;
/// The steps per item that a run needs to start at `HOT`. A shorter run starts cooler in
/// proportion.
const STEPS_TO_MELT: f64 = 200.0;
/// The share of the run that orders the items before any is duplicated.
const ORDER_FIRST: f64 = 0.2;

/// Improves `start` until the effort in `options` is spent, and returns the best solution seen.
pub(crate) fn anneal(
    problem: &Problem,
    model: &SeekModel,
    start: Solution,
    options: &Options,
) -> Solution {
    let started = Instant::now();
    let mut random = Random::seed_from_u64(options.seed);
    let mut cost = problem.cost(&start, model);
    let mut line = EditableOrder::new(problem, model, &start);
    let mut best = (cost, line.clone());
    let mut duplicator = Duplicator::new(problem, model, options.budget);
    let entries = problem.patterns.iter().map(|pattern| pattern.items.len()).sum();

    // Caps the steps of a timed run, since a small problem is solved long before its time is up.
    let ample = 2000.0 + 50.0 * (problem.sizes.len() as f64).powi(2);

    let mut steps = 0;
    while best.0 > 0.0 && line.slots.len() > 2 {
        let progress = match options.effort {
            Effort::Iterations(limit) => steps as f64 / limit as f64,
            Effort::Time(limit) => {
                started.elapsed().div_duration_f64(limit).max(steps as f64 / ample)
            }
        };
        if progress >= 1.0 || progress.is_nan() {
            break;
        }
        let steps_per_item = steps as f64 / progress.max(1e-9) / problem.sizes.len() as f64;
        let hot = (HOT * (steps_per_item / STEPS_TO_MELT).min(1.0)).max(COLD);
        let temperature = best.0 / line.slots.len() as f64 * hot * (COLD / hot).powf(progress);

        for _ in 0..ROUND {
            cost += step(&mut line, entries, temperature, &mut random);
            if cost < best.0 {
                best = (cost, line.clone());
            }
        }
        steps += ROUND;
        if options.budget > 0.0 && progress > ORDER_FIRST {
            let solution = duplicator.round(line.solution(), &mut random);
            cost = problem.cost(&solution, model);
            line = EditableOrder::new(problem, model, &solution);
        }
    }
    duplicator.prune(best.1.solution())
}

/// Moves one random block, and returns the change in cost. `entries` is the number of items summed
/// over all patterns.
pub(super) fn step(
    line: &mut EditableOrder,
    entries: usize,
    temperature: f64,
    random: &mut Random,
) -> f64 {
    let count = line.slots.len();
    let length = match random.random_range(0..10) {
        0..4 => 1,
        4..8 => random.random_range(2..=8),
        _ => (count as f64).powf(random.random()) as usize,
    };
    let length = length.clamp(1, count - 1);
    let from = random.random_range(0..=count - length);
    let mut block: Vec<_> = line.slots.drain(from..from + length).collect();

    // Each pattern that reads the block costs one evaluation at each boundary. So the boundaries
    // are limited, to keep those evaluations about as costly as the pass over the order.
    let readers = block.iter().map(|slot| slot.readers.len()).max().unwrap_or(0) * length.isqrt();
    let boundaries = boundaries(line.slots.len(), from, entries / readers.max(1), random);
    let costs = line.insertion_costs(&block, &boundaries);
    let before = costs[boundaries.partition_point(|&boundary| boundary < from)][0];
    let pick = draw(costs.as_flattened(), temperature, random);
    if pick % 2 == 1 {
        block.reverse();
    }
    line.insert(boundaries[pick / 2], block);
    costs.as_flattened()[pick] - before
}

/// Samples about `wanted` of the boundaries `0..=last`, ascending: `current`, those near it, and
/// some at random.
fn boundaries(last: usize, current: usize, wanted: usize, random: &mut Random) -> Vec<usize> {
    if wanted > last {
        return (0..=last).collect();
    }
    let reach = wanted / 4 + 1;
    let near = current.saturating_sub(reach)..=last.min(current + reach);
    let mut boundaries: Vec<_> =
        near.chain((0..=wanted / 2).map(|_| random.random_range(0..=last))).collect();
    boundaries.sort_unstable();
    boundaries.dedup();
    boundaries
}

/// An index, with a probability that falls exponentially with its cost.
fn draw(costs: &[f64], temperature: f64, random: &mut Random) -> usize {
    let least = costs.iter().copied().fold(f64::INFINITY, f64::min);
    let mut total = 0.0;
    let mut pick = 0;
    for (index, cost) in costs.iter().enumerate() {
        let excess = (cost - least) / temperature.max(f64::MIN_POSITIVE);
        if excess < 20.0 {
            let odds = (-excess).exp();
            total += odds;
            if random.random::<f64>() * total <= odds {
                pick = index;
            }
        }
    }
    pick
}
