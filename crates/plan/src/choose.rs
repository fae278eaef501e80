//! Picks one replica of each item so that reading them all seeks least.
//!
//! The exact problem is a set cover in disguise. This runs on the read path, so it tries a few
//! starting points and improves each by moving one item at a time.

use crate::SeekModel;

/// The most replicas that are tried as a starting point, to gather the other picks around.
const MAX_ANCHORS: usize = 8;
/// The most rounds of improvement from each starting point, which bounds the time added to a read.
const MAX_PASSES: usize = 4;

/// The byte range of one replica in a layout.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Replica {
    pub start: f64,
    pub end: f64,
}

impl Replica {
    fn distance(self, other: Self) -> f64 {
        (self.start - other.end).max(other.start - self.end).max(0.0)
    }
}

/// Picks a replica of each item, and returns its index among that item's `options`. Every item must
/// have at least one.
pub fn choose(options: &[Vec<Replica>], model: &SeekModel) -> Vec<usize> {
    let mut open: Vec<usize> = (0..options.len()).filter(|&i| options[i].len() > 1).collect();
    let mut best = (f64::INFINITY, vec![0; options.len()]);
    open.sort_by_key(|&item| options[item].len());
    let mut fixed: Vec<Replica> = options.iter().filter(|o| o.len() == 1).map(|o| o[0]).collect();
    fixed.sort_by(|a, b| a.start.total_cmp(&b.start));

    let anchors = open.iter().flat_map(|&item| &options[item]).take(MAX_ANCHORS).map(Some);
    for anchor in anchors.chain(open.first().map(|_| None)) {
        let (mut route, mut picks) = (fixed.clone(), vec![0; options.len()]);
        for &item in &open {
            picks[item] = match anchor {
                Some(&anchor) => cheapest(&options[item], |spot| spot.distance(anchor)),
                None => nearest(&options[item], &route, model),
            };
            insert(&mut route, options[item][picks[item]]);
        }
        for _ in 0..MAX_PASSES {
            let before = picks.clone();
            for &item in &open {
                remove(&mut route, options[item][picks[item]]);
                picks[item] = nearest(&options[item], &route, model);
                insert(&mut route, options[item][picks[item]]);
            }
            if picks == before {
                break;
            }
        }
        let cost = route.windows(2).map(|pair| model.gap_ms(pair[1].start - pair[0].end)).sum();
        if cost < best.0 {
            best = (cost, picks);
        }
    }
    best.1
}

/// The index of the spot that adds least to the seeks of an ascending `route`.
pub fn nearest(spots: &[Replica], route: &[Replica], model: &SeekModel) -> usize {
    cheapest(spots, |spot| {
        let place = route.partition_point(|other| other.start < spot.start);
        let gap = |from: &Replica, to: &Replica| model.gap_ms(to.start - from.end);
        match (route[..place].last(), route.get(place)) {
            (Some(before), Some(after)) => {
                gap(before, &spot) + gap(&spot, after) - gap(before, after)
            }
            (Some(before), None) => gap(before, &spot),
            (None, Some(after)) => gap(&spot, after),
            (None, None) => 0.0,
        }
    })
}

fn cheapest(spots: &[Replica], cost: impl Fn(Replica) -> f64) -> usize {
    let costs = spots.iter().map(|&spot| cost(spot)).enumerate();
    costs.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(index, _)| index)
}

fn insert(route: &mut Vec<Replica>, spot: Replica) {
    route.insert(route.partition_point(|other| other.start < spot.start), spot);
}

fn remove(route: &mut Vec<Replica>, spot: Replica) {
    let first = route.partition_point(|other| other.start < spot.start);
    if let Some(offset) = route[first..].iter().position(|&other| other == spot) {
        route.remove(first + offset);
    }
}
