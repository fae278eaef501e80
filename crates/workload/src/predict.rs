//! Predicts the rest of a visit from its first few columns.

use std::collections::BTreeMap;

use super::{ColumnId, ColumnSet};

/// What a pattern's likelihood is multiplied by for each column that was seen and that it lacks.
const MISMATCH: f64 = 1e-3;
/// Caps the seeks charged for missing a pattern: however many columns a wrong prediction leaves
/// out, a few more prefetches fetch them all.
const SWEEPS_TO_RECOVER: f64 = 3.0;
/// Patterns less likely than this share of the likeliest are not worth adding up.
const NEGLIGIBLE: f64 = 1e-3;
/// The prior weight of a query unlike any earlier one, as a share of the weight of all patterns.
const NOVELTY: f64 = 0.2;
/// The most seen columns that a prediction considers. More would only take longer.
const MAX_EVIDENCE: usize = 32;

/// A column that may be read next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prediction {
    /// Its id in the table, until [`crate::Binding::predict`] makes that its index in the file.
    pub column: ColumnId,
    /// The chance that the reader will want it.
    pub probability: f64,
    /// The seeks that not prefetching it is expected to cost. The columns of a pattern split that
    /// cost among them.
    pub seeks: f64,
}

impl Prediction {
    /// A column that is sure to be read.
    pub fn certain(column: u32) -> Self {
        Self { column, probability: 1.0, seeks: 1.0 }
    }
}

/// Predicts columns by weighing `patterns` by how likely each is to have produced exactly the
/// columns `seen`.
///
/// A few columns are a subset of many huge patterns, so the weight of a pattern is divided by the
/// number of ways to draw that many columns from it. Given the table's `width`, a new query that
/// could want any columns competes too, so that a lone huge superset does not win by default.
pub(crate) fn predict<'a>(
    patterns: impl Iterator<Item = (&'a ColumnSet, f64)>,
    seen: &ColumnSet,
    width: Option<usize>,
) -> Vec<Prediction> {
    let seen = &seen[..seen.len().min(MAX_EVIDENCE)];
    let mut weights = 0.0;
    let weigh = |(columns, weight): (&'a ColumnSet, f64)| {
        weights += weight;
        let shared = seen.iter().filter(|&&column| columns.has(column)).count();
        let likelihood =
            weight / draws(columns.len(), shared) * MISMATCH.powi((seen.len() - shared) as i32);
        (shared * 4 >= seen.len() * 3).then_some((columns, shared, likelihood))
    };
    let candidates: Vec<_> = patterns.filter_map(weigh).collect();
    let novel = width.map_or(0.0, |width| NOVELTY * weights / draws(width, seen.len()));
    let total = novel + candidates.iter().map(|&(.., likelihood)| likelihood).sum::<f64>();
    let floor = NEGLIGIBLE * candidates.iter().map(|&(.., l)| l).fold(0.0, f64::max);

    let mut guesses = BTreeMap::new();
    for (columns, shared, likelihood) in candidates.into_iter().filter(|&(.., l)| l > floor) {
        // A pattern that lacks a seen column is at best similar to this query, so it counts half.
        let probability = likelihood / total * if shared == seen.len() { 1.0 } else { 0.5 };
        let seeks = probability * (SWEEPS_TO_RECOVER / (columns.len() - shared) as f64).min(1.0);
        for &column in columns.iter() {
            let blank = Prediction { column, probability: 0.0, seeks: 0.0 };
            let predict = guesses.entry(column).or_insert(blank);
            predict.probability += probability;
            predict.seeks += seeks;
        }
    }
    guesses.into_values().collect()
}

/// The ways to draw `count` of `size` things.
fn draws(size: usize, count: usize) -> f64 {
    (0..count.min(size)).map(|i| (size - i) as f64 / (i + 1) as f64).product()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn probability(patterns: &[(ColumnSet, f64)], seen: &[u32], column: u32) -> f64 {
        let guesses = predict(
            patterns.iter().map(|(c, w)| (c, *w)),
            &seen.iter().copied().collect(),
            Some(1000),
        );
        guesses
            .iter()
            .find(|predict| predict.column == column)
            .map_or(0.0, |predict| predict.probability)
    }

    #[test]
    fn a_small_pattern_outweighs_a_popular_huge_superset() {
        let patterns = [((0..4).collect(), 1.0), ((0..200).collect(), 50.0)];
        assert!(probability(&patterns, &[0, 1, 2], 3) > 0.99);
        assert!(probability(&patterns, &[0, 1, 2], 100) < 0.01);
        assert!(probability(&patterns, &[0, 50], 100) > 0.99);
    }

    #[test]
    fn one_full_scan_does_not_explain_every_new_query() {
        let patterns = [((0..4).collect(), 500.0), ((0..1000).collect(), 1.0)];
        assert!(probability(&patterns, &[50, 60, 70], 80) < 0.02);
    }

    #[test]
    fn nothing_is_guessed_for_a_query_unlike_any_other() {
        assert_eq!(probability(&[((0..4).collect(), 9.0)], &[0, 8, 9], 1), 0.0);
    }
}
