//! Stress-tests a `TimerMap`.
//!
//! Each thread inserts and touches its own keys, so it knows which value a touch applied to. All
//! threads race for `SHARED_KEY_COUNT` shared keys, and remove each other's entries.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{io, thread};

use fastrand::Rng;
use shardwheel::Builder;
use shardwheel::map::TimerMap;

use crate::common::print_row;
use crate::tracker::require;
use crate::worker::LOST_TIMER_TIMEOUT;

const THREAD_COUNT: usize = 3;
const KEYS_PER_THREAD: usize = 1000;
const SHARED_KEY_COUNT: usize = 8;

type Map = TimerMap<usize, Arc<ValueHistory>>;

struct MapCounters {
    start: Instant,
    created: AtomicU64,
    verified: AtomicU64,
    expired: AtomicU64,
}

impl MapCounters {
    fn nanos_after(&self, delay: Duration) -> u64 {
        (self.start.elapsed() + delay).as_nanos() as u64
    }
}

/// A value's history. `drop` verifies it, once the map and the inserting thread have released it.
struct ValueHistory {
    counters: Arc<MapCounters>,
    min_deadline: AtomicU64,
    expired_at: AtomicU64,
    outcome_count: AtomicU64,
}

impl ValueHistory {
    fn new(counters: &Arc<MapCounters>, min_deadline: u64) -> Arc<Self> {
        counters.created.fetch_add(1, Relaxed);
        let (counters, min_deadline) = (Arc::clone(counters), min_deadline.into());
        let (expired_at, outcome_count) = (u64::MAX.into(), 0.into());
        Arc::new(Self { counters, min_deadline, expired_at, outcome_count })
    }

    fn record_outcome(self: Arc<Self>) {
        self.outcome_count.fetch_add(1, Relaxed);
    }

    fn record_expiry(self: Arc<Self>) {
        self.expired_at.store(self.counters.nanos_after(Duration::ZERO), Relaxed);
        self.counters.expired.fetch_add(1, Relaxed);
        self.record_outcome();
    }
}

impl Drop for ValueHistory {
    fn drop(&mut self) {
        require(*self.outcome_count.get_mut() == 1, "an entry did not have exactly one outcome");
        require(self.expired_at.get_mut() >= self.min_deadline.get_mut(), "an entry expired early");
        self.counters.verified.fetch_add(1, Relaxed);
    }
}

pub fn run_soak(
    builder: Builder,
    seed: u64,
    is_finished: impl Fn() -> bool + Sync,
) -> io::Result<()> {
    let (created, verified, expired) = Default::default();
    let counters = Arc::new(MapCounters { start: Instant::now(), created, verified, expired });
    let engine = Map::spawn(builder, |_, _, record| record.record_expiry())?;
    let map = engine.map();
    thread::scope(|scope| {
        for worker_index in 0..THREAD_COUNT {
            let (counters, is_finished) = (&counters, &is_finished);
            let rng = Rng::with_seed(seed.rotate_left(32) ^ worker_index as u64);
            scope.spawn(move || {
                run_random_operations(
                    map,
                    counters,
                    worker_index * KEYS_PER_THREAD,
                    rng,
                    is_finished,
                )
            });
        }
    });
    let start_time = Instant::now();
    while !map.is_empty() {
        require(start_time.elapsed() < LOST_TIMER_TIMEOUT, "an entry was lost");
        thread::sleep(Duration::from_millis(1));
    }
    // Leave some timers pending, so that shutdown has values to return.
    for key in 0..KEYS_PER_THREAD {
        insert(map, &counters, key, Duration::from_micros(10 * key as u64));
    }
    engine.drain().for_each(|(_, record)| record.record_outcome());
    require(counters.verified.load(Relaxed) == counters.created.load(Relaxed), "a value leaked");
    print_row("map entries", counters.created.load(Relaxed));
    print_row("map entries expired", counters.expired.load(Relaxed));
    Ok(())
}

fn insert(
    map: &Map,
    counters: &Arc<MapCounters>,
    key: usize,
    timeout: Duration,
) -> Arc<ValueHistory> {
    let record = ValueHistory::new(counters, counters.nanos_after(timeout));
    match map.insert(key, timeout, Arc::clone(&record)) {
        Ok(Some(replaced)) => replaced.record_outcome(),
        Ok(None) => {}
        Err(_) => require(false, "an entry was refused"),
    }
    record
}

fn run_random_operations(
    map: &Map,
    counters: &Arc<MapCounters>,
    first_index: usize,
    mut rng: Rng,
    is_finished: impl Fn() -> bool,
) {
    let short_timeout = Duration::from_micros(200);
    let keys = first_index..first_index + KEYS_PER_THREAD;
    let mut latest =
        Vec::from_iter(keys.map(|key| (insert(map, counters, key, short_timeout), short_timeout)));
    while !is_finished() {
        // Half of the operations use only 16 keys, so that touches race with expiries.
        let candidate_count = [16, KEYS_PER_THREAD][rng.usize(..2)];
        let index = rng.usize(..candidate_count);
        let (key, (record, timeout)) = (first_index + index, &mut latest[index]);
        let new_timeout = Duration::from_nanos(rng.u64(..2_000_000) >> rng.u32(..8));
        match rng.u8(..16) {
            0..4 => (*record, *timeout) = (insert(map, counters, key, new_timeout), new_timeout),
            kind @ 4..9 => {
                let deadline = counters.nanos_after(*timeout);
                let is_touched = match kind {
                    4 => map.touch_many([&key]) == 1,
                    5 => map.touch_and_get(&key).is_some(),
                    6 => map.touch_if(&key, |value| Arc::ptr_eq(value, record)),
                    _ => map.touch(&key),
                };
                if is_touched {
                    record.min_deadline.store(deadline, Relaxed);
                }
            }
            9 => {
                let deadline = counters.nanos_after(new_timeout);
                if map.set_timeout(&key, new_timeout) {
                    record.min_deadline.store(deadline, Relaxed);
                    *timeout = new_timeout;
                }
            }
            10 => {
                if map.expire(&key) {
                    record.min_deadline.store(0, Relaxed);
                }
            }
            11 => {
                let is_latest = map.update(&key, |value| Arc::ptr_eq(value, record));
                require(is_latest != Some(false), "update found a replaced value");
                let is_present = map.contains_key(&key) || map.deadline(&key).is_some();
                require(is_latest.is_some() || !is_present, "an expired entry reappeared");
                if rng.u16(..1000) == 0 {
                    let is_own_key =
                        |key: &usize| (first_index..first_index + KEYS_PER_THREAD).contains(key);
                    for (key, value) in map.iter().filter(|(key, _)| is_own_key(key)) {
                        let is_latest = Arc::ptr_eq(&value, &latest[key - first_index].0);
                        require(is_latest, "iter found a replaced value");
                    }
                }
            }
            12 => {
                let key = rng.usize(..THREAD_COUNT * KEYS_PER_THREAD + SHARED_KEY_COUNT);
                let removed =
                    if rng.bool() { map.remove(&key) } else { map.remove_if(&key, |_| rng.bool()) };
                if let Some(removed) = removed {
                    removed.record_outcome();
                }
            }
            _ => insert_shared_key(map, counters, new_timeout, &mut rng),
        }
    }
}

fn insert_shared_key(map: &Map, counters: &Arc<MapCounters>, timeout: Duration, rng: &mut Rng) {
    let key = THREAD_COUNT * KEYS_PER_THREAD + rng.usize(..SHARED_KEY_COUNT);
    let load = || ValueHistory::new(counters, counters.nanos_after(timeout));
    let is_accepted = match rng.u8(..3) {
        0 => map.touch_or_insert_with(key, timeout, load).is_ok(),
        1 => map.get_or_insert_with(key, timeout, load).is_ok(),
        _ => {
            let record = load();
            let result = map.insert_if_absent(key, timeout, Arc::clone(&record));
            if matches!(result, Ok(false)) {
                record.record_outcome();
            }
            result.is_ok()
        }
    };
    require(is_accepted, "an entry was refused");
    drop(map.get(&key));
}
