//! The ordering problem, its solutions, and what they cost.

use std::collections::{BTreeMap, HashMap};

use super::{Replica, choose};
use crate::SeekModel;

/// Items that are read together, and how often.
#[derive(Clone, Debug, PartialEq)]
pub struct Pattern {
    /// Ascending indexes into [`Problem::sizes`].
    pub items: Vec<u32>,
    pub weight: f64,
}

/// The solver's input: items to put in order, and the patterns that read them.
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    /// The bytes of each item.
    pub sizes: Vec<f64>,
    pub patterns: Vec<Pattern>,
}

/// The solver's output: an order of the items, and which replicas each pattern reads.
#[derive(Clone, Debug, PartialEq)]
pub struct Solution {
    /// Every item at least once; a repeat is a replica.
    pub order: Vec<u32>,
    /// For each pattern, the ascending positions in `order` that it reads.
    pub routes: Vec<Vec<u32>>,
}

impl Problem {
    /// Builds a problem, merging patterns that have the same items and dropping empty ones.
    pub fn new(sizes: Vec<f64>, patterns: impl IntoIterator<Item = (Vec<u32>, f64)>) -> Self {
        let mut weights = BTreeMap::<Vec<u32>, f64>::new();
        for (mut items, weight) in patterns.into_iter().filter(|(items, _)| !items.is_empty()) {
            items.sort_unstable();
            items.dedup();
            *weights.entry(items).or_default() += weight;
        }
        let patterns = weights.into_iter().map(|(items, weight)| Pattern { items, weight });
        Self { sizes, patterns: patterns.collect() }
    }

    /// For each item, the patterns that read it.
    pub fn readers(&self) -> Vec<Vec<u32>> {
        let mut readers = vec![Vec::new(); self.sizes.len()];
        for (index, pattern) in (0..).zip(&self.patterns) {
            pattern.items.iter().for_each(|&item| readers[item as usize].push(index));
        }
        readers
    }

    /// For each item, the weight of the patterns that read it.
    pub(crate) fn frequencies(&self) -> Vec<f64> {
        let weight = |&pattern: &u32| self.patterns[pattern as usize].weight;
        self.readers().iter().map(|readers| readers.iter().map(weight).sum()).collect()
    }

    /// The byte offset of each position in `order`, followed by the total size.
    pub fn offsets(&self, order: &[u32]) -> Vec<f64> {
        offsets(order.iter().map(|&item| self.sizes[item as usize]))
    }

    /// For each item, its positions in `order`.
    pub(crate) fn replicas(&self, order: &[u32]) -> Vec<Vec<u32>> {
        let mut replicas = vec![Vec::new(); self.sizes.len()];
        (0..).zip(order).for_each(|(position, &item)| replicas[item as usize].push(position));
        replicas
    }

    /// Routes each pattern through `order`, choosing replicas as a mount does.
    pub fn route(&self, order: Vec<u32>, model: &SeekModel) -> Solution {
        let (offsets, replicas) = (self.offsets(&order), self.replicas(&order));
        let route = |pattern: &Pattern| route(&pattern.items, &replicas, &offsets, model);
        Solution { routes: self.patterns.iter().map(route).collect(), order }
    }

    /// The seek cost of each pattern, unweighted.
    pub fn costs(&self, solution: &Solution, model: &SeekModel) -> Vec<f64> {
        let offsets = self.offsets(&solution.order);
        solution.routes.iter().map(|route| route_cost(route, &offsets, model)).collect()
    }

    /// The seek cost of the whole workload.
    pub fn cost(&self, solution: &Solution, model: &SeekModel) -> f64 {
        let costs = self.costs(solution, model);
        costs.iter().zip(&self.patterns).fold(0.0, |sum, (cost, p)| sum + cost * p.weight)
    }

    /// The bytes that replicas add to `order`.
    pub fn extra_bytes(&self, order: &[u32]) -> f64 {
        let extra = |(replicas, size): (&Vec<u32>, &f64)| (replicas.len().max(1) - 1) as f64 * size;
        self.replicas(order).iter().zip(&self.sizes).map(extra).sum()
    }

    /// Shrinks the problem by merging items that exactly the same patterns read into one class.
    /// Returns a problem with one item for each class, and the members of each class. Items that
    /// nothing reads are in no class.
    ///
    /// When seeks are concave in distance, some best order keeps every class together.
    pub(super) fn by_class(&self) -> (Self, Vec<Vec<u32>>) {
        let mut classes = HashMap::new();
        let mut members: Vec<Vec<u32>> = Vec::new();
        let mut patterns: Vec<_> =
            self.patterns.iter().map(|p| Pattern { items: Vec::new(), weight: p.weight }).collect();
        for (item, readers) in (0..).zip(self.readers()).filter(|(_, readers)| !readers.is_empty())
        {
            let class = *classes.entry(readers).or_insert_with_key(|readers| {
                readers.iter().for_each(|&p| patterns[p as usize].items.push(members.len() as u32));
                members.push(Vec::new());
                members.len() - 1
            });
            members[class].push(item);
        }
        let size = |class: &Vec<u32>| class.iter().map(|&item| self.sizes[item as usize]).sum();
        (Self { sizes: members.iter().map(size).collect(), patterns }, members)
    }
}

/// The offset of each of `sizes` when they are laid end to end, followed by their total.
pub(super) fn offsets(sizes: impl Iterator<Item = f64>) -> Vec<f64> {
    let ends = sizes.scan(0.0, |end, size| {
        *end += size;
        Some(*end)
    });
    [0.0].into_iter().chain(ends).collect()
}

/// Chooses a replica of each of `items` to keep seeks low, and returns their positions, ascending.
pub(super) fn route(
    items: &[u32],
    replicas: &[Vec<u32>],
    offsets: &[f64],
    model: &SeekModel,
) -> Vec<u32> {
    let spot = |&at: &u32| Replica { start: offsets[at as usize], end: offsets[at as usize + 1] };
    let options: Vec<Vec<Replica>> =
        items.iter().map(|&item| replicas[item as usize].iter().map(spot).collect()).collect();
    let picks = items.iter().zip(choose(&options, model));
    let mut route: Vec<u32> = picks.map(|(&item, pick)| replicas[item as usize][pick]).collect();
    route.sort_unstable();
    route
}

/// The time to cross the gaps between the positions of `route`. Transfer of the items is left out.
pub(super) fn route_cost(route: &[u32], offsets: &[f64], model: &SeekModel) -> f64 {
    let gap = |pair: &[u32]| offsets[pair[1] as usize] - offsets[pair[0] as usize + 1];
    route.windows(2).fold(0.0, |sum, pair| sum + model.gap_ms(gap(pair)))
}
