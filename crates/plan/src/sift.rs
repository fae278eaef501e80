//! The order that annealing edits, and the incremental cost of inserting a block of items into it.
//!
//! One pass over the order prices a block at many boundaries and in both directions at once. A
//! pattern that does not read the block only sees one gap widen, by the same amount wherever in
//! that gap the block lands, so it costs one evaluation for each gap that holds a boundary.

use std::rc::Rc;

use super::{Problem, Solution};
use crate::SeekModel;

/// One replica of an item, and the patterns that read it there.
#[derive(Clone, Debug)]
pub(crate) struct Slot {
    pub item: u32,
    size: f64,
    pub readers: Rc<[u32]>,
}

/// The state kept for one pattern during a pass over the order.
#[derive(Clone, Copy, Default)]
struct PatternCursor {
    /// The offset at which the latest slot that it reads ends, if the pass has met one.
    end: Option<f64>,
    /// The first boundary after that slot.
    next_boundary: u32,
    /// If it reads the block: the bytes of the block before its first slot and after its last.
    margins: Option<(f64, f64)>,
}

/// An editable order. Each slot carries the patterns that read it, so moving slots needs no update
/// of routes.
#[derive(Clone)]
pub(crate) struct EditableOrder<'a> {
    problem: &'a Problem,
    model: &'a SeekModel,
    pub slots: Vec<Slot>,
}

impl<'a> EditableOrder<'a> {
    /// An order with no slots yet.
    pub(crate) fn empty(problem: &'a Problem, model: &'a SeekModel) -> Self {
        Self { problem, model, slots: Vec::new() }
    }

    /// The editable form of `solution`.
    pub(crate) fn new(problem: &'a Problem, model: &'a SeekModel, solution: &Solution) -> Self {
        let mut readers = vec![Vec::new(); solution.order.len()];
        for (pattern, route) in (0..).zip(&solution.routes) {
            route.iter().for_each(|&position| readers[position as usize].push(pattern));
        }
        let mut line = Self::empty(problem, model);
        line.slots = solution.order.iter().zip(readers).map(|(&i, r)| line.slot(i, r)).collect();
        line
    }

    /// Makes a slot for `item` that the patterns in `readers` read, without inserting it.
    pub(crate) fn slot(&self, item: u32, readers: Vec<u32>) -> Slot {
        Slot { item, size: self.problem.sizes[item as usize], readers: readers.into() }
    }

    /// Converts back to an order with a route for each pattern.
    pub(crate) fn solution(&self) -> Solution {
        let mut routes = vec![Vec::new(); self.problem.patterns.len()];
        for (position, slot) in (0..).zip(&self.slots) {
            slot.readers.iter().for_each(|&pattern| routes[pattern as usize].push(position));
        }
        Solution { order: self.slots.iter().map(|slot| slot.item).collect(), routes }
    }

    /// Inserts `block` before the slot at position `boundary`.
    pub(crate) fn insert(&mut self, boundary: usize, block: Vec<Slot>) {
        self.slots.splice(boundary..boundary, block);
    }

    /// What inserting `block` adds to the cost at each of the ascending `boundaries`, as it is and
    /// reversed. Gaps inside the block are left out: they are the same everywhere.
    pub(crate) fn insertion_costs(&self, block: &[Slot], boundaries: &[usize]) -> Vec<[f64; 2]> {
        let (mut trails, readers, size) = self.enter(block);
        let places = self.offsets_at(boundaries);
        let mut costs = vec![[0.0; 2]; boundaries.len()];
        // A difference array, summed at the end, for costs that are the same across a whole gap.
        let mut steps = vec![0.0; boundaries.len() + 1];
        let gap = |bytes| self.model.gap_ms(bytes);

        let (mut start, mut passed) = (0.0, 0);
        for (position, slot) in self.slots.iter().enumerate() {
            passed += usize::from(boundaries.get(passed) == Some(&position));
            for &pattern in slot.readers.iter() {
                let trail = &mut trails[pattern as usize];
                let first = trail.next_boundary as usize;
                if first < passed {
                    let weight = self.problem.patterns[pattern as usize].weight;
                    let old = trail.end.map_or(0.0, |end| gap(start - end));
                    let widened = match (trail.margins, trail.end) {
                        (None, None) => 0.0,
                        (None, Some(end)) => gap(start - end + size),
                        (Some(margins), end) => {
                            let (costs, places) =
                                (&mut costs[first..passed], &places[first..passed]);
                            if let Some(end) = end {
                                self.add_approach(costs, places, end, margins, weight);
                            }
                            self.add_approach(costs, places, start, (margins.1, margins.0), weight);
                            0.0
                        }
                    };
                    steps[first] += weight * (widened - old);
                    steps[passed] -= weight * (widened - old);
                    trail.next_boundary = passed as u32;
                }
                trail.end = Some(start + slot.size);
            }
            start += slot.size;
        }
        for pattern in readers {
            if let PatternCursor { end: Some(end), next_boundary, margins: Some(margins) } =
                trails[pattern]
            {
                let (rest, weight) =
                    (next_boundary as usize.., self.problem.patterns[pattern].weight);
                self.add_approach(&mut costs[rest.clone()], &places[rest], end, margins, weight);
            }
        }

        let mut level = 0.0;
        for (cost, step) in costs.iter_mut().zip(steps) {
            level += step;
            *cost = cost.map(|cost| cost + level);
        }
        costs
    }

    /// Sets up a pass. Returns a trail for each pattern with its margins in `block`, the patterns
    /// that read the block, and the block's size.
    fn enter(&self, block: &[Slot]) -> (Vec<PatternCursor>, Vec<usize>, f64) {
        let mut trails = vec![PatternCursor::default(); self.problem.patterns.len()];
        let mut readers = Vec::new();
        let size: f64 = block.iter().map(|slot| slot.size).sum();
        let mut start = 0.0;
        for slot in block {
            for &pattern in slot.readers.iter() {
                let margins = &mut trails[pattern as usize].margins;
                if margins.is_none() {
                    readers.push(pattern as usize);
                }
                *margins = Some((margins.map_or(start, |m| m.0), size - (start + slot.size)));
            }
            start += slot.size;
        }
        (trails, readers, size)
    }

    /// The byte offset of each of the ascending `boundaries`.
    fn offsets_at(&self, boundaries: &[usize]) -> Vec<f64> {
        let (mut offset, mut position) = (0.0, 0);
        let advance = |&boundary: &usize| {
            offset =
                self.slots[position..boundary].iter().fold(offset, |sum, slot| sum + slot.size);
            position = boundary;
            offset
        };
        boundaries.iter().map(advance).collect()
    }

    /// Adds to `costs` the seek between offset `edge` and a block inserted at each of `places`.
    /// `margins` are the unread bytes on the block's near side: as it is, and when reversed.
    #[inline]
    fn add_approach(
        &self,
        costs: &mut [[f64; 2]],
        places: &[f64],
        edge: f64,
        margins: (f64, f64),
        weight: f64,
    ) {
        for (cost, place) in costs.iter_mut().zip(places) {
            let distance = (place - edge).abs();
            let forward = self.model.gap_ms(distance + margins.0);
            let same = margins.0 == margins.1;
            let reversed = if same { forward } else { self.model.gap_ms(distance + margins.1) };
            cost[0] += weight * forward;
            cost[1] += weight * reversed;
        }
    }
}
