//! A cache in which each entry has its own time to live (TTL), which restarts on every access.
//!
//! A `Wheel` stores the entries, and a `HashMap` maps each id to its `Key`. The example fills the
//! cache, reads it in simulated time until it is empty, and checks each result against a reference
//! list of deadlines.

use std::collections::HashMap;
use std::hash::Hash;
use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use clap::Parser;
use shardwheel::{Key, Wheel, after};

struct Cache<K, V> {
    keys: HashMap<K, Key>,
    entries: Wheel<CacheEntry<K, V>>,
}

struct CacheEntry<K, V> {
    id: K,
    value: V,
    ttl: Duration,
}

impl<K: Hash + Eq + Clone, V> Cache<K, V> {
    fn new(now: Instant, capacity: usize) -> Self {
        Self { keys: HashMap::with_capacity(capacity), entries: Wheel::new(now) }
    }

    fn insert(&mut self, now: Instant, id: K, value: V, ttl: Duration) {
        let entry = CacheEntry { id: id.clone(), value, ttl };
        let key = self.entries.schedule_at(after(now, ttl), entry);
        if let Some(replaced) = self.keys.insert(id, key) {
            self.entries.cancel(replaced);
        }
    }

    fn get(&mut self, now: Instant, id: &K) -> Option<&V> {
        let key = *self.keys.get(id)?;
        // `evict` is bounded, so an expired entry may still be present. A read must not reset it.
        if self.entries.deadline(key)? <= now {
            return None;
        }
        let ttl = self.entries.get(key)?.ttl;
        self.entries.reset_at(key, after(now, ttl));
        self.entries.get(key).map(|entry| &entry.value)
    }

    /// Removes at most `limit` expired entries in deadline order, and returns the number removed.
    fn evict(&mut self, now: Instant, limit: usize, mut on_evict: impl FnMut(K, V)) -> usize {
        let expired = std::iter::from_fn(|| self.entries.pop_expired(now)).take(limit);
        expired.fold(0, |count, timer| {
            self.keys.remove(&timer.value.id);
            on_evict(timer.value.id, timer.value.value);
            count + 1
        })
    }

    fn len(&self) -> usize {
        self.entries.len()
    }
}

/// Fills a cache, reads it for ten simulated minutes, and lets everything expire.
#[derive(Parser)]
struct Options {
    /// How many entries to insert. Ten million take about 1 GB.
    #[arg(long, default_value = "10000000")]
    entries: NonZeroU32,
    /// The maximum number of entries that one call evicts.
    #[arg(long, default_value = "64")]
    limit: NonZeroU32,
}

const READ_DURATION_MILLIS: u64 = 600_000;

/// Returns a TTL from 1 s to 10 min that depends only on `id`.
fn compute_ttl_millis(id: u32) -> u64 {
    fastrand::Rng::with_seed(id.into()).u64(1_000..=600_000)
}

fn main() {
    let options = Options::parse();
    let (entries, limit) = (options.entries.get(), options.limit.get() as usize);
    let start = Instant::now();
    let mut cache = Cache::new(start, entries as usize);
    let mut deadlines: Vec<u64> = (0..entries).map(compute_ttl_millis).collect();
    for (id, &ttl) in (0..).zip(&deadlines) {
        cache.insert(start, id, !id, Duration::from_millis(ttl));
    }
    println!("inserted {entries} entries in {:.1?}", start.elapsed());

    let (start_time, mut rng) = (Instant::now(), fastrand::Rng::with_seed(1));
    let (mut read_count, mut hit_count, mut eviction_count, mut max_batch_size, mut max_lag) =
        (0, 0, 0, 0, 0);
    let mut millis = 0;
    while cache.len() > 0 {
        millis += 1;
        let now = start + Duration::from_millis(millis);
        // Performs `entries` reads in total, evenly spaced over `READ_DURATION_MILLIS`.
        while read_count
            < u64::from(entries) * millis.min(READ_DURATION_MILLIS) / READ_DURATION_MILLIS
        {
            let id = rng.u32(..entries);
            let is_live = millis < deadlines[id as usize];
            assert_eq!(cache.get(now, &id), is_live.then_some(&!id), "entry {id} at {millis} ms");
            if is_live {
                deadlines[id as usize] = millis + compute_ttl_millis(id);
                hit_count += 1;
            }
            read_count += 1;
        }
        let count = cache.evict(now, limit, |id, _| {
            let lag = millis.checked_sub(deadlines[id as usize]).expect("an entry expired early");
            max_lag = max_lag.max(lag);
        });
        eviction_count += count;
        max_batch_size = max_batch_size.max(count);
        if millis % 120_000 == 0 {
            println!("after {:>2} min: {} entries", millis / 60_000, cache.len());
        }
    }

    assert_eq!(
        (eviction_count, cache.keys.len()),
        (entries as usize, 0),
        "expected one eviction per entry"
    );
    println!(
        "{read_count} reads, {hit_count} hits and {eviction_count} evictions in {:.1?}",
        start_time.elapsed()
    );
    println!("at most {max_batch_size} evictions in a call, none more than {max_lag} ms late");
}
