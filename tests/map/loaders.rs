//! The closures of `get_or_insert_with` and `touch_or_insert_with`.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use crate::support::values::Counter;
use crate::support::{HOUR, ms, secs};
use crate::{Fixture, run_with_timeout};

/// Gives another thread time to block on a load. The assertions hold even if it has not.
const BLOCKING_DELAY: Duration = ms(50);

#[test]
fn load_starts_the_timeout_when_it_returns() {
    let mut fixture = Fixture::new();
    let map = fixture.map.clone();
    let mut load = || assert_eq!(fixture.advance_and_pop(ms(400)), []);
    assert_eq!(map.touch_or_insert_with(1, ms(300), &mut load), Ok(true));
    assert_eq!(map.deadline(&1), Some(map.now() + ms(300)));
    map.remove(&1);
    assert_eq!(map.get_or_insert_with(2, ms(300), load), Ok(()));
    assert_eq!(fixture.advance_and_pop(ms(299)), []);
    assert_eq!(fixture.advance_and_pop(ms(1)), [(2, ())]);
}

#[test]
fn get_or_insert_with_reloads_a_hot_entry_once_per_timeout() {
    let (mut fixture, load_count) = (Fixture::new(), Counter::default());
    for minute in 0..60 {
        let version = fixture.map.get_or_insert_with("page", secs(300), || load_count.add());
        assert_eq!(version, Ok(minute / 5));
        fixture.advance_and_pop(secs(60));
    }
    assert_eq!(load_count.get(), 12);
}

#[test]
fn load_may_read_and_insert_its_own_key() {
    run_with_timeout(|| {
        let Fixture { map, shards: _shards, .. } = Fixture::new();
        assert_eq!(map.get_or_insert_with(1, HOUR, || map.get(&1).unwrap_or(10)), Ok(10));
        assert_eq!(map.touch_or_insert_with(2, HOUR, || map.remove(&2).unwrap_or(20)), Ok(true));
        let load = || map.get_or_insert_with(3, HOUR, || 30).unwrap();
        assert_eq!(map.get_or_insert_with(3, HOUR, load), Ok(30));
        assert_eq!([1, 2, 3].map(|key| map.get(&key)), [10, 20, 30].map(Some));
        assert_eq!(map.len(), 3);
    });
}

#[test]
fn get_or_insert_with_loads_once_for_concurrent_misses() {
    run_with_timeout(|| {
        let (fixture, load_count, start) = (Fixture::new(), Counter::default(), Barrier::new(4));
        let map = &fixture.map;
        let read_keys = || {
            start.wait();
            for key in 0..2_000 {
                let load = || {
                    thread::sleep(if key == 0 { BLOCKING_DELAY } else { Duration::ZERO });
                    load_count.add()
                };
                assert_eq!(map.get_or_insert_with(key, HOUR, load), Ok(key));
            }
        };
        thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(read_keys)));
        assert_eq!((load_count.get(), map.len()), (2_000, 2_000));
    });
}

#[test]
fn load_that_panics_lets_a_waiter_load() {
    run_with_timeout(|| {
        let (Fixture { map, shards: _shards, .. }, is_loading) = (Fixture::new(), Barrier::new(2));
        let load = || {
            is_loading.wait();
            thread::sleep(BLOCKING_DELAY);
            panic!("the loader panics on purpose")
        };
        thread::scope(|scope| {
            let loader = scope.spawn(|| map.get_or_insert_with(1, HOUR, load));
            is_loading.wait();
            assert_eq!(map.get_or_insert_with(1, HOUR, || "waiter"), Ok("waiter"));
            assert!(loader.join().is_err());
        });
        assert_eq!((map.get(&1), map.len()), (Some("waiter"), 1));
    });
}

#[test]
fn load_cycle_between_two_threads_does_not_deadlock() {
    for map_count in [1, 2] {
        run_with_timeout(move || {
            let (fixtures, are_loading) = ([Fixture::new(), Fixture::new()], Barrier::new(2));
            let maps = [0, 1].map(|key| &fixtures[key % map_count].map);
            let load_key = |key: usize| {
                let load = || {
                    are_loading.wait();
                    maps[1 - key].get(&(1 - key)).unwrap_or(0) + 1
                };
                maps[key].get_or_insert_with(key, HOUR, load).unwrap()
            };
            let values = thread::scope(|scope| {
                let other_thread = scope.spawn(|| load_key(1));
                [load_key(0), other_thread.join().unwrap()]
            });
            // The thread that would close the cycle finds no entry, and the other waits for it.
            assert!(matches!(values, [1, 2] | [2, 1]), "{values:?}");
        });
    }
}

#[test]
fn shutdown_waits_for_a_running_loader_and_returns_its_value() {
    run_with_timeout(|| {
        let (Fixture { map, mut shards, .. }, is_loading) = (Fixture::new(), Barrier::new(2));
        let load = || {
            is_loading.wait();
            thread::sleep(BLOCKING_DELAY);
            "loaded"
        };
        thread::scope(|scope| {
            scope.spawn(|| assert_eq!(map.get_or_insert_with(1, HOUR, load), Ok("loaded")));
            is_loading.wait();
            assert_eq!(shards.remove(0).shutdown(), [(1, "loaded")]);
        });
    });
}
