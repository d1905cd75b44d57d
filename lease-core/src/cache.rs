//! Caches that keep their latest entries.

use std::hash::Hash;

use quick_cache::{OptionsBuilder, Weighter, sync::Cache};

/// A cache with room for the `latest` weight of entries, and for the weight `steady` of older ones
/// that are still in use. `usual` is the weight of a typical entry.
///
/// By default only a few percent of a full cache is for new entries, and a claim's entry would be
/// gone before its release needs it.
pub fn cache_of_latest<K: Eq + Hash, V: Clone, W: Weighter<K, V> + Clone>(
    latest: u64,
    steady: u64,
    usual: u64,
    weighter: W,
) -> Cache<K, V, W> {
    let total = (latest + steady).max(1);
    let options = OptionsBuilder::new()
        .shards(1)
        .hot_allocation(steady as f64 / total as f64)
        .weight_capacity(total)
        .estimated_items_capacity((total / usual.max(1)) as usize)
        .build()
        .expect("both capacities are set");
    Cache::with_options(options, weighter, Default::default(), Default::default())
}

#[cfg(test)]
mod tests {
    use quick_cache::UnitWeighter;

    use super::*;

    #[test]
    fn a_full_cache_keeps_its_latest_entries() {
        let cache = cache_of_latest(100, 100, 1, UnitWeighter);
        (0..1000).for_each(|n| cache.insert(n, n));
        assert!((900..1000).all(|n| cache.get(&n) == Some(n)));
        assert!(cache.len() <= 200);
    }

    #[test]
    fn entries_that_were_read_do_not_crowd_out_the_latest() {
        let cache = cache_of_latest(1000, 0, 1, UnitWeighter);
        for n in 0..10_000 {
            cache.insert(n, n);
            assert_eq!(cache.get(&n), Some(n));
        }
        assert!((9010..10_000).all(|n| cache.peek(&n).is_some()));
    }
}
