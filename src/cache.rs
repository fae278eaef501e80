//! A concurrent cache that is bounded in bytes.

use std::hash::Hash;

use quick_cache::sync::{Cache, DefaultLifecycle};
use quick_cache::{OptionsBuilder, Weighter};

/// A concurrent cache that evicts entries to keep its values within a number of bytes.
pub(crate) type BoundedCache<K, V> = Cache<K, V, ByteWeigher<V>>;

/// Says how many bytes a value is charged.
#[derive(Clone)]
pub(crate) struct ByteWeigher<V>(fn(&V) -> usize);

impl<K, V> Weighter<K, V> for ByteWeigher<V> {
    fn weight(&self, _: &K, value: &V) -> u64 {
        self.0(value) as u64
    }
}

/// Makes a cache that holds up to `bytes`, where `weigh` gives the size of each value.
pub(crate) fn bounded<K: Eq + Hash, V: Clone>(
    bytes: usize,
    weigh: fn(&V) -> usize,
) -> BoundedCache<K, V> {
    // One shard, so that a single large value may use the whole allowance.
    let mut options = OptionsBuilder::new();
    options.shards(1).estimated_items_capacity(1024).weight_capacity(bytes as u64);
    let options = options.build().expect("both capacities are set");
    Cache::with_options(
        options,
        ByteWeigher(weigh),
        Default::default(),
        DefaultLifecycle::default(),
    )
}
