//! Threads that race on a few keys on the real clock. Each value must be released exactly once.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier, mpsc};
use std::time::Instant;
use std::{mem, thread};

use fastrand::Rng;
use shardwheel::Builder;
use shardwheel::map::TimerMap;

use crate::CollidingKey;
use crate::support::values::Counter;
use crate::support::{HOUR, TEST_TIMEOUT, micros, ms, wait_until};

const THREADS: usize = 4;

/// For each value, the number of times that it was created and released.
struct ValueTracker(Vec<[AtomicU8; 2]>);

impl ValueTracker {
    fn new(values: usize) -> Arc<Self> {
        Arc::new(Self((0..values).map(|_| Default::default()).collect()))
    }

    /// The value is boxed so that a sanitizer detects a use after free.
    fn create_value(&self, number: usize) -> Box<usize> {
        self.0[number][0].fetch_add(1, SeqCst);
        Box::new(number)
    }

    fn record_release(&self, number: usize) {
        self.0[number][1].fetch_add(1, SeqCst);
    }

    fn assert_balanced(&self) {
        for (number, [issued, released]) in self.0.iter().enumerate() {
            assert_eq!(
                released.load(SeqCst),
                issued.load(SeqCst),
                "release count of value {number}"
            );
        }
    }
}

/// Makes `steps` random calls. Each value's number is `first` plus its step.
fn make_random_calls(
    map: &TimerMap<CollidingKey, Box<usize>>,
    tracker: &ValueTracker,
    first: usize,
    steps: usize,
) {
    let mut rng = Rng::with_seed(first as u64);
    for number in first..first + steps {
        let (key, timeout) = (CollidingKey::from(rng.u64(..16)), micros(rng.u64(..40)));
        let released = match rng.u32(..16) {
            0..=2 => match map.insert(key, timeout, tracker.create_value(number)) {
                Ok(old) => old,
                Err(refusal) => Some(refusal.into_inner().1),
            },
            3 => map.remove(&key),
            9 => map.remove_if(&key, |value| value.is_multiple_of(2)),
            10 => match map.insert_if_absent(key, timeout, tracker.create_value(number)) {
                Ok(is_inserted) => (!is_inserted).then(|| Box::new(number)),
                Err(refusal) => Some(refusal.into_inner().1),
            },
            11 => map.update(&key, |value| mem::replace(value, tracker.create_value(number))),
            other => {
                match other {
                    4 => {
                        _ = map.touch_or_insert_with(key, timeout, || tracker.create_value(number))
                    }
                    5 => _ = map.touch(&key),
                    6 => _ = map.touch_many([&key, &CollidingKey::from(0)]),
                    7 => _ = map.set_timeout(&key, timeout),
                    8 => _ = map.expire(&key),
                    12 => _ = map.get_or_insert_with(key, timeout, || tracker.create_value(number)),
                    13 => _ = map.touch_and_get(&key),
                    14 => _ = map.touch_if(&key, |value| value.is_multiple_of(2)),
                    _ => assert!(map.get(&key).is_none_or(|value| *value < tracker.0.len())),
                }
                None
            }
        };
        released.into_iter().for_each(|value| tracker.record_release(*value));
    }
}

fn race(steps: usize, shut_down_early: bool) -> u64 {
    let tracker = ValueTracker::new(THREADS * steps);
    let (builder, handler_tracker) =
        (Builder::new().shards(2).tick(micros(10)), Arc::clone(&tracker));
    let on_expiry = move |_: &_, _, value: Box<usize>| handler_tracker.record_release(*value);
    let engine = TimerMap::spawn(builder.ring_capacity(4).max_timers(12), on_expiry).unwrap();
    let (map, start) = (engine.map().clone(), Barrier::new(THREADS + 1));
    let (map, tracker, start) = (&map, &*tracker, &start);
    thread::scope(|scope| {
        let racers = [0, 1, 2, 3].map(|thread| {
            scope.spawn(move || {
                start.wait();
                make_random_calls(map, tracker, thread * steps, steps);
            })
        });
        start.wait();
        if shut_down_early {
            thread::yield_now();
        } else {
            racers.into_iter().for_each(|racer| racer.join().unwrap());
            wait_until("every entry expires", || map.is_empty());
        }
        engine.drain().for_each(|(_, value)| tracker.record_release(*value));
    });
    tracker.assert_balanced();
    assert_eq!((map.len(), map.iter().count(), map.stats().panics()), (0, 0, 0));
    map.stats().fired()
}

#[test]
fn calls_from_racing_threads_release_each_value_once() {
    assert!(race(50_000, false) > 0);
}

#[test]
fn insert_during_shutdown_is_rejected_or_released_once() {
    for _ in 0..50 {
        race(1_000, true);
    }
}

#[test]
fn touch_or_insert_with_from_racing_threads_creates_one_entry() {
    const KEYS: usize = 30_000;
    let (map, _shards) = TimerMap::build(Builder::new().shards(2)).unwrap();
    let (load_count, inserted, start) =
        (Counter::default(), Counter::default(), Barrier::new(THREADS));
    thread::scope(|scope| {
        for _ in 0..THREADS {
            scope.spawn(|| {
                start.wait();
                for key in 0..KEYS {
                    if map.touch_or_insert_with(key, HOUR, || load_count.add()).unwrap() {
                        inserted.add();
                    }
                    assert!(map.get(&key).is_some());
                }
            });
        }
    });
    assert_eq!([load_count.get(), inserted.get(), map.len(), map.iter().count()], [KEYS; 4]);
}

#[test]
fn touch_success_prevents_delivery_at_old_deadline() {
    let (timeout, (sender, expired)) = (micros(200), mpsc::channel());
    let builder = Builder::new().shards(1).tick(micros(10));
    let engine = TimerMap::spawn(builder, move |_, _, ()| _ = sender.send(Instant::now())).unwrap();
    let mut rng = Rng::with_seed(1);
    for key in 0..300 {
        let mut earliest = Instant::now() + timeout;
        engine.map().insert(key, timeout, ()).unwrap();
        loop {
            // Wakes close to the deadline, within the shard's wakeup latency.
            thread::sleep(micros(rng.u64(100..220)));
            let before = Instant::now();
            if rng.u8(..8) == 0 || !engine.map().touch(&key) {
                break;
            }
            earliest = before + timeout;
        }
        assert!(expired.recv_timeout(TEST_TIMEOUT).unwrap() >= earliest);
    }
}

#[test]
fn resize_never_hides_existing_keys() {
    let (map, _shards) = TimerMap::build(Builder::new().shards(1)).unwrap();
    let steady: Vec<u64> = (0..500).collect();
    steady.iter().for_each(|&key| _ = map.insert(key, HOUR, key));
    thread::scope(|scope| {
        let spikes = scope.spawn(|| {
            for _ in 0..2 {
                (1000..40_000).for_each(|key| assert_eq!(map.insert(key, HOUR, key), Ok(None)));
                (1000..40_000).for_each(|key| assert_eq!(map.remove(&key), Some(key)));
            }
        });
        while !spikes.is_finished() {
            assert_eq!(map.touch_many(&steady), steady.len());
            steady.iter().for_each(|&key| assert_eq!(map.insert(key, HOUR, key), Ok(Some(key))));
            thread::sleep(ms(1));
        }
    });
    assert_eq!(map.iter().count(), steady.len());
}

#[test]
fn insert_and_expire_race_on_few_keys_before_any_delivery() {
    let (mut fixture, expire_count) = (crate::Fixture::new(), Counter::default());
    let (map, counter) = (fixture.map.clone(), expire_count.clone());
    crate::run_with_timeout(move || {
        let race = || {
            for key in (0..16).cycle().take(5_000) {
                map.insert(key, HOUR, ()).unwrap();
                if map.expire(&key) {
                    counter.add();
                }
            }
        };
        thread::scope(|scope| (0..8).for_each(|_| _ = scope.spawn(race)));
    });
    assert_eq!(fixture.advance_and_pop(ms(1)).len(), expire_count.get());
    assert!(fixture.map.is_empty());
}

#[test]
fn update_loses_no_concurrent_increment() {
    let (map, _shards) = TimerMap::build(Builder::new()).unwrap();
    let increment = || {
        for _ in 0..10_000 {
            map.insert_if_absent("count", HOUR, 0).unwrap();
            map.update("count", |count| *count += 1).unwrap();
        }
    };
    thread::scope(|scope| (0..THREADS).for_each(|_| _ = scope.spawn(increment)));
    assert_eq!(map.get("count"), Some(THREADS * 10_000));
}
