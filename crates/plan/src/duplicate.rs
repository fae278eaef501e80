//! Adds and removes replicas within a budget.
//!
//! Space has a price, in cost per byte, that rises while the budget is full and falls while it is
//! not. A replica is made when it gains more than its price and dropped when it no longer does, so
//! the budget drifts to the replicas with the best gain per byte.
//!
//! Replicas are proposed as runs of items. Copying one item seldom saves a seek, because the seek
//! goes only when everything that the pattern reads beyond it has a nearer copy.

use rand::RngExt;

use super::options::Random;
use super::problem::{route, route_cost};
use super::{Problem, Solution};
use crate::SeekModel;

/// How many new runs of replicas a round proposes.
const COPIES_PER_ROUND: usize = 32;
/// How many replicas a round considers dropping.
const DROPS_PER_ROUND: usize = 32;
/// How many patterns choose their replicas afresh in a round.
const REROUTES_PER_ROUND: usize = 8;
/// The most items that one proposal copies.
const MAX_RUN: usize = 64;
/// Sets the lowest price of space: a replica that adds 1% to the bytes must save at least this
/// share of 1% of the cost.
const FLOOR: f64 = 0.05;
/// The share of the total cost that a replica must save however small it is, since every replica
/// slows the search.
const MIN_GAIN: f64 = 1e-5;

/// Runs rounds of duplication, and carries the price of space from one to the next.
pub(crate) struct Duplicator<'a> {
    problem: &'a Problem,
    model: &'a SeekModel,
    budget: f64,
    price: Option<f64>,
}

impl<'a> Duplicator<'a> {
    /// A duplicator whose replicas may add up to `budget` bytes.
    pub(crate) fn new(problem: &'a Problem, model: &'a SeekModel, budget: f64) -> Self {
        Self { problem, model, budget, price: None }
    }

    /// Adjusts the price of space, then tries random drops, copies and reroutes on `solution`.
    pub(crate) fn round(&mut self, solution: Solution, random: &mut Random) -> Solution {
        let mut draft = IndexedSolution::new(self.problem, self.model, solution);
        let cost = draft.weighted_costs().sum::<f64>();
        let full = draft.extra > 0.95 * self.budget;
        let price = self.price.map_or(cost / self.budget, |p| p * if full { 1.03 } else { 0.97 });
        let price = price
            .clamp(0.0, 1e30)
            .max(FLOOR * cost / draft.offsets[draft.offsets.len() - 1].max(1.0));
        self.price = Some(price);
        let rent = MIN_GAIN * cost;

        for _ in 0..DROPS_PER_ROUND {
            let position = random.random_range(0..draft.solution.order.len());
            let worth = price * draft.size_at(position as u32) + rent;
            draft.drop_if(position as u32, |loss| loss < worth);
        }
        for _ in 0..COPIES_PER_ROUND {
            let Some(copy) = draft.propose(random) else { continue };
            let outcome = draft.try_copy(&copy);
            if draft.extra + outcome.bytes <= self.budget
                && outcome.change + price * outcome.bytes + rent * outcome.slots < 0.0
            {
                draft.apply(&copy, outcome);
            }
        }
        for _ in 0..REROUTES_PER_ROUND {
            draft.reroute(random.random_range(0..self.problem.patterns.len()));
        }
        draft.compact();
        draft.solution
    }

    /// Removes the replicas that no pattern reads.
    pub(crate) fn prune(&self, solution: Solution) -> Solution {
        let mut draft = IndexedSolution::new(self.problem, self.model, solution);
        draft.compact();
        draft.solution
    }
}

/// A proposal to insert new replicas of `items`, side by side at `boundary`.
pub(super) struct Copy {
    pub items: Vec<u32>,
    pub boundary: u32,
}

/// What carrying out a `Copy` would change.
pub(super) struct Outcome {
    /// The change in cost, before replicas that are left unread are removed.
    pub change: f64,
    /// The change in space, after those replicas are removed.
    bytes: f64,
    /// The change in the number of replicas, after those are removed.
    slots: f64,
    /// The patterns that gain by the copies, with their routes through the longer order.
    switched: Vec<(u32, Vec<u32>)>,
}

/// A solution with the indexes that duplication needs.
pub(super) struct IndexedSolution<'a> {
    problem: &'a Problem,
    model: &'a SeekModel,
    pub solution: Solution,
    offsets: Vec<f64>,
    /// For each item, its positions.
    replicas: Vec<Vec<u32>>,
    /// For each position, the patterns that read it.
    readers: Vec<Vec<u32>>,
    /// For each pattern, the seek cost of its route, unweighted.
    costs: Vec<f64>,
    /// The bytes that replicas add.
    extra: f64,
}

impl<'a> IndexedSolution<'a> {
    /// Builds the indexes for `solution`.
    pub(crate) fn new(problem: &'a Problem, model: &'a SeekModel, solution: Solution) -> Self {
        let mut readers = vec![Vec::new(); solution.order.len()];
        for (pattern, route) in (0..).zip(&solution.routes) {
            route.iter().for_each(|&position| readers[position as usize].push(pattern));
        }
        Self {
            problem,
            model,
            offsets: problem.offsets(&solution.order),
            replicas: problem.replicas(&solution.order),
            readers,
            costs: problem.costs(&solution, model),
            extra: problem.extra_bytes(&solution.order),
            solution,
        }
    }

    fn weight(&self, pattern: u32) -> f64 {
        self.problem.patterns[pattern as usize].weight
    }

    fn weighted_costs(&self) -> impl Iterator<Item = f64> {
        (0..).zip(&self.costs).map(|(pattern, cost)| cost * self.weight(pattern))
    }

    fn size_at(&self, position: u32) -> f64 {
        self.problem.sizes[self.solution.order[position as usize] as usize]
    }

    /// Picks a costly gap, and a run on one side of it to copy to the other.
    pub(crate) fn propose(&self, random: &mut Random) -> Option<Copy> {
        let route =
            &self.solution.routes[pick(&self.weighted_costs().collect::<Vec<_>>(), random)?];
        let gaps = route.windows(2).map(|pair| route_cost(pair, &self.offsets, self.model));
        let (left, right) = route.split_at(pick(&gaps.collect::<Vec<_>>(), random)? + 1);
        let length = (MAX_RUN as f64).powf(random.random()) as usize;
        let (run, host) = match random.random() {
            true => (&left[left.len().saturating_sub(length)..], right),
            false => (&right[..length.min(right.len())], left),
        };
        let boundary = match random.random_range(0..3) {
            0 => host[0],
            1 => host[host.len() - 1] + 1,
            _ => host[random.random_range(0..host.len())] + random.random_range(0..2),
        };
        let items = run.iter().map(|&position| self.solution.order[position as usize]).collect();
        Some(Copy { items, boundary })
    }

    /// Prices `copy`, with each pattern taking all the new replicas that it reads or none.
    pub(crate) fn try_copy(&self, copy: &Copy) -> Outcome {
        let (boundary, count) = (copy.boundary, copy.items.len() as u32);
        let offsets = self.problem.offsets(&self.order_with(copy));
        let shifted = |position: u32| position + if position < boundary { 0 } else { count };

        let mut takes = vec![Vec::new(); self.costs.len()];
        let mut copied = vec![false; self.readers.len()];
        for (new, &item) in (boundary..).zip(&copy.items) {
            for &old in &self.replicas[item as usize] {
                copied[old as usize] = true;
                self.readers[old as usize].iter().for_each(|&p| takes[p as usize].push(new));
            }
        }

        let mut outcome = Outcome { change: 0.0, bytes: 0.0, slots: 0.0, switched: Vec::new() };
        let mut leavers = vec![0; self.readers.len()];
        let mut moved = Vec::new();
        for (pattern, route) in (0..).zip(&self.solution.routes) {
            let split = route.partition_point(|&position| position < boundary);
            let mut change = match (route[..split].last(), route.get(split)) {
                (Some(&before), Some(&after)) => {
                    route_cost(&[before, after + count], &offsets, self.model)
                        - route_cost(&[before, after], &self.offsets, self.model)
                }
                _ => 0.0,
            };
            if !takes[pattern as usize].is_empty() {
                let kept = |&&position: &&u32| !copied[position as usize];
                moved.clear();
                moved.extend(route[..split].iter().filter(kept));
                moved.extend(&takes[pattern as usize]);
                moved.extend(route[split..].iter().filter(kept).map(|&p| shifted(p)));
                let switch =
                    route_cost(&moved, &offsets, self.model) - self.costs[pattern as usize];
                if switch < change {
                    change = switch;
                    route.iter().filter(|p| !kept(p)).for_each(|&p| leavers[p as usize] += 1);
                    outcome.switched.push((pattern, moved.clone()));
                }
            }
            outcome.change += self.weight(pattern) * change;
        }
        for &item in &copy.items {
            let is_left = |&&old: &&u32| leavers[old as usize] == self.readers[old as usize].len();
            let replicas = &self.replicas[item as usize];
            let added = 1.0 - replicas.iter().filter(is_left).count().min(replicas.len()) as f64;
            outcome.slots += added;
            outcome.bytes += added * self.problem.sizes[item as usize];
        }
        outcome
    }

    /// Makes the copies, leaving replicas that are no longer read in place.
    pub(crate) fn insert(&self, copy: &Copy, outcome: Outcome) -> Solution {
        let mut routes = self.solution.routes.clone();
        let later = routes.iter_mut().flatten().filter(|position| **position >= copy.boundary);
        later.for_each(|position| *position += copy.items.len() as u32);
        outcome.switched.into_iter().for_each(|(pattern, route)| routes[pattern as usize] = route);
        Solution { order: self.order_with(copy), routes }
    }

    fn apply(&mut self, copy: &Copy, outcome: Outcome) {
        *self = Self::new(self.problem, self.model, without_unread(self.insert(copy, outcome)));
    }

    fn order_with(&self, copy: &Copy) -> Vec<u32> {
        let (before, after) = self.solution.order.split_at(copy.boundary as usize);
        [before, &copy.items, after].concat()
    }

    /// Reroutes the patterns that read the replica at `position` to other replicas of its item, if
    /// `accept` agrees to the added cost.
    fn drop_if(&mut self, position: u32, accept: impl Fn(f64) -> bool) {
        let item = self.solution.order[position as usize];
        let mut others = self.replicas[item as usize].clone();
        others.retain(|&other| other != position && !self.readers[other as usize].is_empty());
        let mut loss = 0.0;
        let mut rerouted = Vec::new();
        for &pattern in &self.readers[position as usize] {
            let via = |&other: &u32| {
                let mut route = self.solution.routes[pattern as usize].clone();
                route.retain(|&stop| stop != position);
                route.insert(route.partition_point(|&stop| stop < other), other);
                (route_cost(&route, &self.offsets, self.model), route)
            };
            let best = others.iter().map(via).min_by(|a, b| a.0.total_cmp(&b.0));
            let Some((cost, route)) = best else { return };
            loss += self.weight(pattern) * (cost - self.costs[pattern as usize]);
            if !accept(loss) {
                return;
            }
            rerouted.push((pattern, route));
        }
        rerouted.into_iter().for_each(|(pattern, route)| self.set_route(pattern, route));
    }

    fn reroute(&mut self, pattern: usize) {
        let items = &self.problem.patterns[pattern].items;
        let route = route(items, &self.replicas, &self.offsets, self.model);
        if route_cost(&route, &self.offsets, self.model) < self.costs[pattern] {
            self.set_route(pattern as u32, route);
        }
    }

    fn set_route(&mut self, pattern: u32, route: Vec<u32>) {
        for &position in &self.solution.routes[pattern as usize] {
            self.readers[position as usize].retain(|&reader| reader != pattern);
        }
        route.iter().for_each(|&position| self.readers[position as usize].push(pattern));
        self.costs[pattern as usize] = route_cost(&route, &self.offsets, self.model);
        self.solution.routes[pattern as usize] = route;
    }

    fn compact(&mut self) {
        if self.readers.iter().any(Vec::is_empty) {
            *self = Self::new(self.problem, self.model, without_unread(self.solution.clone()));
        }
    }
}

/// Removes the replicas that no route reads. Every item must have a reader, or it would vanish.
fn without_unread(Solution { order, mut routes }: Solution) -> Solution {
    let mut read = vec![false; order.len()];
    routes.iter().flatten().for_each(|&position| read[position as usize] = true);
    let mut kept = Vec::new();
    let mut renumbered = Vec::new();
    for (item, read) in order.into_iter().zip(read) {
        renumbered.push(kept.len() as u32);
        kept.extend(read.then_some(item));
    }
    routes.iter_mut().flatten().for_each(|position| *position = renumbered[*position as usize]);
    Solution { order: kept, routes }
}

/// An index with a probability in proportion to its weight, unless all are zero.
fn pick(weights: &[f64], random: &mut Random) -> Option<usize> {
    let mut left = random.random::<f64>() * weights.iter().sum::<f64>();
    weights.iter().position(|weight| {
        left -= weight;
        left < 0.0
    })
}
