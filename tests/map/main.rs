//! `TimerMap` through its public API.

#![cfg(feature = "map")]

mod calls;
mod deadlines;
mod leases;
mod loaders;
mod memory;
mod model;
mod races;
mod stalls;
#[path = "../support/mod.rs"]
mod support;
mod user_code;

use std::hash::{Hash, Hasher};
use std::sync::mpsc;
use std::time::Duration;
use std::{iter, thread};

use shardwheel::map::{MapShard, TimerMap};
use shardwheel::{Builder, ManualClock};

/// A map on a manual clock, with its shards.
struct Fixture<K: Eq, V> {
    map: TimerMap<K, V>,
    shards: Vec<MapShard<K, V>>,
    clock: ManualClock,
}

impl<K: Eq + Send + Sync + 'static, V: Send + 'static> Fixture<K, V> {
    fn new() -> Self {
        Self::with_builder(Builder::new().shards(1))
    }

    fn with_builder(builder: Builder) -> Self {
        let clock = ManualClock::new();
        let (map, shards) = TimerMap::build(builder.clock(clock.clone())).unwrap();
        Self { map, shards, clock }
    }

    /// Advances the clock, and returns what expires.
    fn advance_and_pop(&mut self, time: Duration) -> Vec<(K, V)> {
        self.clock.advance(time);
        let now = self.map.now();
        let shards = self.shards.iter_mut();
        shards.flat_map(|shard| iter::from_fn(move || shard.pop_expired(now))).collect()
    }
}

/// Runs `test` on another thread, and panics if it deadlocks or panics.
fn run_with_timeout<R: Send + 'static>(test: impl FnOnce() -> R + Send + 'static) -> R {
    let (sender, result) = mpsc::channel();
    thread::spawn(move || _ = sender.send(test()));
    result.recv_timeout(support::TEST_TIMEOUT).expect("the test thread deadlocked or panicked")
}

/// A key that owns memory, and has the same hash as three others.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct CollidingKey(Box<u64>);

impl From<u64> for CollidingKey {
    fn from(number: u64) -> Self {
        Self(Box::new(number))
    }
}

impl Hash for CollidingKey {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write_u64(*self.0 / 4);
    }
}
