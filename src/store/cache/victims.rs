//! Finds the coldest pages of the cache, and evicts them.
//!
//! Heats are kept on disk, so that a cache of any size needs little memory. A large one is therefore
//! sampled: the coldest pages of a few random parts stand for the coldest of all.

use std::ops::Range;
use std::time::{Duration, Instant};

use rand::seq::IteratorRandom;

use super::entry::{overhead, space};
use super::heat::Heat;
use super::index::{Index, Key};

/// A sample takes this many parts, each of up to this much of a source file.
const SAMPLED_PARTS: usize = 64;
const PART_BYTES: u64 = 128 << 20;
/// The coldest one in this many of the sampled bytes may be evicted.
const COLD_PARTS: u64 = 3;
/// The most that is evicted in one step, so that a small need does not take a whole column.
const MAX_STEP: u64 = 1 << 20;
/// A sample is used for this many times as long as it took to draw, and at least for `MIN_LIFE`.
const LIFE_FACTOR: u32 = 20;
const MIN_LIFE: Duration = Duration::from_millis(100);

/// Consecutive pages of one entry that had the same heat when they were sampled.
struct Victim {
    key: Key,
    pages: Range<u64>,
    heat: Heat,
}

/// The pages that are next to go.
#[derive(Default)]
pub(super) struct Victims {
    /// The coldest last.
    queue: Vec<Victim>,
    /// When to draw a new sample. `None` for at once.
    expires: Option<Instant>,
}

impl Victims {
    /// The heat of the next to go.
    pub(super) fn coldest(&mut self, index: &mut Index) -> Option<Heat> {
        if self.expires.is_none_or(|expires| expires < Instant::now()) {
            let started = Instant::now();
            self.queue = sample(index);
            self.expires = Some(Instant::now() + MIN_LIFE.max(started.elapsed() * LIFE_FACTOR));
        }
        self.queue.last().map(|victim| victim.heat)
    }

    /// Evicts some of the coldest pages, except those that have been read since they were sampled.
    pub(super) fn evict_next(&mut self, index: &mut Index) {
        let Some(Victim { key, mut pages, heat }) = self.queue.pop() else { return };
        if space(&pages) > MAX_STEP {
            self.queue.push(Victim { key, pages: pages.start + MAX_STEP..pages.end, heat });
            pages.end = pages.start + MAX_STEP;
        }
        self.expires.take_if(|_| self.queue.is_empty());
        // The key may have come to name the entry of a shorter file.
        let Some(entry) = index.open(key).filter(|entry| pages.end <= entry.size) else { return };
        let evicted = entry.runs(&pages, true).and_then(|runs| {
            let mut still_cold = runs.iter().filter(|(_, now)| *now <= heat);
            still_cold.try_for_each(|(run, _)| index.evict(key, &entry, run))
        });
        if let Err(error) = evicted {
            index.give_up(key, &error);
        }
    }
}

fn sample(index: &mut Index) -> Vec<Victim> {
    let parts = index.records.iter().flat_map(|(&key, record)| {
        let size = record.header.source.size;
        let starts = (0..size).step_by(PART_BYTES as usize);
        let starts = starts.take_while(move |_| record.bytes > overhead(size));
        starts.map(move |start| (key, start..size.min(start + PART_BYTES)))
    });
    let mut victims = Vec::new();
    for (key, part) in parts.sample(&mut rand::rng(), SAMPLED_PARTS) {
        match index.open(key).map(|entry| entry.runs(&part, true)) {
            Some(Ok(runs)) => {
                victims.extend(runs.into_iter().map(|(pages, heat)| Victim { key, pages, heat }));
            }
            Some(Err(error)) => index.give_up(key, &error),
            None => {}
        }
    }
    victims.sort_by_key(|victim| victim.heat);
    let mut left = victims.iter().map(|victim| space(&victim.pages)).sum::<u64>() / COLD_PARTS;
    victims.retain(|victim| {
        let is_cold = left > 0;
        left = left.saturating_sub(space(&victim.pages));
        is_cold
    });
    victims.reverse();
    victims
}
