//! Simple orderings that need no annealing: baselines to compare it with, and its starting points.

use super::Problem;
use super::sift::EditableOrder;
use crate::SeekModel;

/// AutoPart weighs every boundary for each fragment, or this many spread evenly if there are more.
const MAX_BOUNDARIES: usize = 2048;

/// Orders items by how often they are read, most often first.
pub(crate) fn by_frequency(problem: &Problem) -> Vec<u32> {
    falling(&problem.frequencies())
}

/// Orders items by reads per byte, which keeps large items from standing between small ones.
pub(crate) fn by_density(problem: &Problem) -> Vec<u32> {
    let densities = problem.frequencies().into_iter().zip(&problem.sizes);
    falling(&densities.map(|(weight, size)| weight / size.max(1.0)).collect::<Vec<_>>())
}

/// The AutoPart ordering. Takes patterns from the heaviest down, and inserts the unplaced items of
/// each as one fragment at the cheapest boundary between fragments.
pub(crate) fn autopart(problem: &Problem, model: &SeekModel) -> Vec<u32> {
    let weights: Vec<f64> = problem.patterns.iter().map(|pattern| pattern.weight).collect();
    let mut unplaced: Vec<_> = problem.readers().into_iter().map(Some).collect();
    let mut line = EditableOrder::empty(problem, model);
    let mut boundaries = vec![0];
    for pattern in falling(&weights) {
        let items = problem.patterns[pattern as usize].items.iter();
        let slot = |&item: &u32| Some(line.slot(item, unplaced[item as usize].take()?));
        let fragment: Vec<_> = items.filter_map(slot).collect();
        if fragment.is_empty() {
            continue;
        }
        let stride = boundaries.len().div_ceil(MAX_BOUNDARIES);
        let tried: Vec<usize> = boundaries.iter().rev().step_by(stride).rev().copied().collect();
        let costs = line.insertion_costs(&fragment, &tried);
        let cheapest = tried.iter().zip(costs).min_by(|a, b| a.1[0].total_cmp(&b.1[0]));
        let at = cheapest.map_or(0, |(&boundary, _)| boundary);

        let index = boundaries.partition_point(|&boundary| boundary < at);
        boundaries[index..].iter_mut().for_each(|boundary| *boundary += fragment.len());
        boundaries.insert(index, at);
        line.insert(at, fragment);
    }
    let unread = (0..).zip(&unplaced).filter(|(_, readers)| readers.is_some());
    line.solution().order.into_iter().chain(unread.map(|(item, _)| item)).collect()
}

/// The indexes of `keys`, largest key first. Ties keep their order.
fn falling(keys: &[f64]) -> Vec<u32> {
    let mut order: Vec<u32> = (0..keys.len() as u32).collect();
    order.sort_by(|&a, &b| keys[b as usize].total_cmp(&keys[a as usize]));
    order
}
