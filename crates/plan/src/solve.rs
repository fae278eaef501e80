//! Runs one of the ordering algorithms.

use super::anneal::anneal;
use super::baseline::{autopart, by_density, by_frequency};
use super::{Algorithm, Options, Problem, Solution};
use crate::SeekModel;

/// Orders the items of `problem` with the chosen algorithm, and routes each pattern through them.
pub fn solve(problem: &Problem, model: &SeekModel, options: &Options) -> Solution {
    let order = match options.algorithm {
        Algorithm::Scoa => return scoa(problem, model, options),
        Algorithm::Schema => (0..problem.sizes.len() as u32).collect(),
        Algorithm::Frequency => by_frequency(problem),
        Algorithm::Autopart => autopart(problem, model),
    };
    problem.route(order, model)
}

/// Anneals classes of items from the cheapest of three starting orders, then expands the classes
/// back into items.
fn scoa(problem: &Problem, model: &SeekModel, options: &Options) -> Solution {
    let (classes, members) = problem.by_class();
    let mut class_of = vec![None; problem.sizes.len()];
    for (class, items) in (0..).zip(&members) {
        items.iter().for_each(|&item| class_of[item as usize] = Some(class));
    }

    let earlier = options.start.iter().filter_map(|&item| class_of[item as usize]);
    let schema = (0..members.len() as u32).collect();
    let starts = [resume(&classes, earlier, options.budget), by_frequency(&classes), schema];
    let starts = starts.map(|order| classes.route(order, model));
    let cost = |solution: &Solution| classes.cost(solution, model);
    let start = starts.into_iter().min_by(|a, b| cost(a).total_cmp(&cost(b)));
    let solved = anneal(&classes, model, start.expect("there are three starts"), options);

    let mut order = Vec::new();
    let positions: Vec<_> = (solved.order.iter())
        .map(|&class| {
            let first = order.len() as u32;
            order.extend(&members[class as usize]);
            first..order.len() as u32
        })
        .collect();
    order.extend((0..).zip(&class_of).filter(|(_, class)| class.is_none()).map(|(item, _)| item));
    let widen =
        |route: &Vec<u32>| route.iter().flat_map(|&at| positions[at as usize].clone()).collect();
    Solution { order, routes: solved.routes.iter().map(widen).collect() }
}

/// An `earlier` order with as many of its replicas as `budget` allows, then the items it lacks.
fn resume(problem: &Problem, earlier: impl Iterator<Item = u32>, mut budget: f64) -> Vec<u32> {
    let mut placed = vec![false; problem.sizes.len()];
    let mut order: Vec<u32> = earlier.collect();
    order.dedup();
    order.retain(|&item| {
        let size = problem.sizes[item as usize];
        let is_replica = std::mem::replace(&mut placed[item as usize], true);
        let fits = is_replica && size < budget;
        budget -= if fits { size } else { 0.0 };
        fits || !is_replica
    });
    order.extend(by_density(problem).into_iter().filter(|&item| !placed[item as usize]));
    order
}
