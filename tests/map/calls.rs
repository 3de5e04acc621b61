//! Each `TimerMap` method, without concurrency.

use std::cell::OnceCell;
use std::hash::{Hash, Hasher};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use shardwheel::map::TimerMap;
use shardwheel::{Builder, ManualClock, Reason};

use crate::support::values::Counter;
use crate::support::{HOUR, TEST_TIMEOUT, YEAR, ms, secs};
use crate::{Fixture, run_with_timeout};

#[test]
fn touch_succeeds_until_delivery() {
    let mut fixture = Fixture::new();
    fixture.map.insert(String::from("peer"), secs(10), 1).unwrap();
    fixture.clock.advance(secs(60));
    assert!(fixture.map.touch("peer"));

    assert_eq!(fixture.advance_and_pop(ms(9_999)), []);
    assert_eq!(fixture.advance_and_pop(ms(1)), [(String::from("peer"), 1)]);
    assert!(!fixture.map.touch("peer") && fixture.map.is_empty());
}

#[test]
fn pop_expired_orders_by_touched_deadline() {
    let mut fixture = Fixture::new();
    for key in 0..5 {
        fixture.map.insert(key, secs(10), ()).unwrap();
        fixture.clock.advance(ms(100));
    }
    for key in (0..5).rev() {
        fixture.map.touch(&key);
        fixture.clock.advance(ms(100));
    }
    assert_eq!(fixture.advance_and_pop(HOUR), [4, 3, 2, 1, 0].map(|key| (key, ())));
}

#[test]
fn stats_lateness_counts_from_touched_deadline() {
    let mut fixture = Fixture::new();
    fixture.map.insert(1, secs(10), ()).unwrap();
    fixture.clock.advance(secs(5));
    fixture.map.touch(&1);
    assert_eq!(fixture.advance_and_pop(secs(10)).len(), 1);
    let stats = fixture.map.stats();
    assert_eq!((stats.fired(), stats.lateness().max()), (1, Duration::ZERO));
}

#[test]
fn expire_frees_key_immediately_and_delivers_entry_first() {
    let mut fixture = Fixture::new();
    fixture.map.insert("due", ms(1), 1).unwrap();
    fixture.map.insert("evicted", HOUR, 2).unwrap();
    assert!(fixture.map.expire("evicted"));

    assert!(!fixture.map.touch("evicted") && !fixture.map.expire("evicted"));
    assert_eq!(fixture.map.remove("evicted"), None);
    assert_eq!(fixture.map.insert("evicted", HOUR, 3), Ok(None));
    assert_eq!(fixture.advance_and_pop(ms(1)), [("evicted", 2), ("due", 1)]);
    assert_eq!(fixture.map.get("evicted"), Some(3));
}

#[test]
fn insert_with_huge_timeout_never_expires_and_can_be_shortened() {
    let mut fixture = Fixture::new();
    fixture.map.insert(1, Duration::MAX, ()).unwrap();
    fixture.map.insert(2, ms(1), ()).unwrap();
    assert!(fixture.map.set_timeout(&2, Duration::MAX));
    assert_eq!(fixture.advance_and_pop(400 * YEAR), []);
    assert!(
        fixture.map.touch(&1) && fixture.map.deadline(&1).unwrap() > fixture.map.now() + 100 * YEAR
    );

    assert!(fixture.map.set_timeout(&1, ms(5)) && fixture.map.set_timeout(&2, ms(6)));
    assert_eq!(fixture.advance_and_pop(ms(6)), [(1, ()), (2, ())]);
}

#[test]
fn insert_into_full_map_rejects_and_returns_only_new_keys() {
    let Fixture { map, shards: _shards, .. } =
        Fixture::with_builder(Builder::new().shards(3).max_timers(2));
    map.insert(1, HOUR, "a").unwrap();
    map.insert(2, HOUR, "b").unwrap();

    let refusal = map.insert(3, HOUR, "c").unwrap_err();
    assert_eq!((refusal.reason(), refusal.into_inner()), (Reason::Full, (3, "c")));
    let refusal = map
        .touch_or_insert_with(3, HOUR, || panic!("the loader must not run when the map is full"))
        .unwrap_err();
    assert_eq!((refusal.reason(), refusal.into_inner()), (Reason::Full, 3));
    assert_eq!(map.insert(1, HOUR, "new"), Ok(Some("a")));
    assert_eq!(map.touch_or_insert_with(2, HOUR, || "unused"), Ok(false));

    map.remove(&1);
    assert_eq!(map.insert(3, HOUR, "c"), Ok(None));
}

#[test]
fn stop_keeps_entries_and_rejects_inserts() {
    let mut fixture = Fixture::new();
    fixture.map.insert(1, ms(1), "a").unwrap();
    fixture.map.insert(2, ms(1), "b").unwrap();
    fixture.map.stop();

    for key in [1, 3] {
        let refusal = fixture.map.insert(key, HOUR, "late").unwrap_err();
        assert_eq!((refusal.reason(), refusal.into_inner()), (Reason::Stopped, (key, "late")));
    }
    assert_eq!(fixture.map.remove(&1), Some("a"));
    assert_eq!(fixture.advance_and_pop(HOUR), []);
    assert_eq!((fixture.map.get(&2), fixture.map.remove(&2)), (None, None), "past its deadline");
    assert_eq!(fixture.shards.remove(0).shutdown(), [(2, "b")]);
    assert!(fixture.map.is_stopped() && fixture.map.is_empty() && fixture.map.get(&2).is_none());
}

#[test]
fn shutdown_returns_keys_routed_to_each_shard() {
    let Fixture { map, shards, .. } = Fixture::with_builder(Builder::new().shards(4));
    for key in 0..4000 {
        map.insert(key, HOUR, ()).unwrap();
    }
    for shard in shards {
        let (id, entries) = (shard.id(), shard.shutdown());
        assert!((800..1200).contains(&entries.len()), "{}", entries.len());
        assert!(entries.iter().all(|(key, ())| map.shard_of(key) == id));
    }
    assert!(map.is_empty());
}

#[test]
fn replace_remove_expiry_and_drop_run_destructors_immediately() {
    let (mut fixture, drops) = (Fixture::new(), Counter::default());
    let key = std::sync::Arc::new(1);
    let insert = |map: &TimerMap<_, _>| drop(map.insert(key.clone(), ms(1), drops.count_on_drop()));
    let state = || (drops.get(), std::sync::Arc::strong_count(&key));

    insert(&fixture.map);
    insert(&fixture.map);
    assert_eq!(state(), (1, 2), "replaced");
    fixture.map.remove(&key);
    assert_eq!(state(), (2, 1), "removed");
    insert(&fixture.map);
    fixture.advance_and_pop(ms(1));
    assert_eq!(state(), (3, 1), "expired");
    insert(&fixture.map);
    fixture.shards.clear();
    assert_eq!(state(), (4, 1), "dropped with its shard");
}

#[test]
fn drain_drops_remainder_while_map_handle_exists() {
    let (engine, drops) =
        (TimerMap::spawn(Builder::new(), |_, _, _| ()).unwrap(), Counter::default());
    let map = engine.map().clone();
    for key in 0..100 {
        map.insert(key, HOUR, drops.count_on_drop()).unwrap();
    }
    let taken: Vec<_> = engine.drain().take(10).collect();
    assert_eq!((taken.len(), drops.get(), map.len()), (10, 90, 0));
    assert!((0..100).all(|key| !map.contains_key(&key)));
}

#[test]
fn insert_works_from_handler_for_expired_key() {
    let (clock, (sender, seen)) = (ManualClock::new(), mpsc::channel());
    let engine = TimerMap::spawn(Builder::new().clock(clock.clone()), move |map, key, round| {
        assert_eq!(map.insert(key, secs(1), round + 1), Ok(None));
        sender.send(round).unwrap();
    });
    let engine = engine.unwrap();
    engine.map().insert("job", secs(1), 0).unwrap();
    for round in 0..3 {
        clock.advance(secs(1));
        assert_eq!(seen.recv_timeout(TEST_TIMEOUT), Ok(round));
    }
    assert_eq!(engine.shutdown(), [("job", 3)]);
}

#[test]
fn insert_and_expire_repeat_on_one_key_before_any_delivery() {
    for round_count in [32, 100_000] {
        run_with_timeout(move || {
            let mut fixture = Fixture::new();
            for round in 0..round_count {
                assert_eq!(fixture.map.insert(7, HOUR, round), Ok(None));
                assert!(fixture.map.expire(&7));
            }
            let mut expired = fixture.advance_and_pop(ms(1));
            expired.sort_unstable();
            assert!(expired.into_iter().eq((0..round_count).map(|round| (7, round))));
            assert!(fixture.map.is_empty());
        });
    }
}

#[test]
fn insert_and_expire_accept_keys_that_all_collide() {
    #[derive(Debug, PartialEq, Eq)]
    struct ConstantHash(u32);

    impl Hash for ConstantHash {
        fn hash<H: Hasher>(&self, _: &mut H) {}
    }

    run_with_timeout(|| {
        let (mut fixture, key_count, round_count) = (Fixture::new(), 200, 32);
        for value in 0..key_count * round_count {
            let key = || ConstantHash(value % key_count);
            assert_eq!(fixture.map.expire(&key()), value >= key_count);
            assert_eq!(fixture.map.insert(key(), HOUR, value), Ok(None));
        }
        let mut expired =
            Vec::from_iter(fixture.advance_and_pop(ms(1)).into_iter().map(|(_, value)| value));
        expired.sort_unstable();
        let first_live_value = key_count * (round_count - 1);
        assert!(expired.into_iter().eq(0..first_live_value));
        for key in 0..key_count {
            assert_eq!(fixture.map.remove(&ConstantHash(key)), Some(first_live_value + key));
        }
    });
}

#[test]
fn remove_works_in_a_thread_local_destructor() {
    struct RemoveOnDrop(TimerMap<u32, u32>, u32, mpsc::Sender<Option<u32>>);

    impl Drop for RemoveOnDrop {
        fn drop(&mut self) {
            _ = self.2.send(self.0.remove(&self.1));
        }
    }

    thread_local! {
        static BEFORE_FIRST_CALL: OnceCell<RemoveOnDrop> = const { OnceCell::new() };
        static AFTER_FIRST_CALL: OnceCell<RemoveOnDrop> = const { OnceCell::new() };
    }

    let (fixture, (sender, removed)) = (Fixture::new(), mpsc::channel());
    let map = fixture.map.clone();
    // In either destruction order, one guard outlives the library's own thread-locals.
    let thread = thread::spawn(move || {
        let new_guard = |key| RemoveOnDrop(map.clone(), key, sender.clone());
        BEFORE_FIRST_CALL.with(|cell| _ = cell.set(new_guard(1)));
        (1..=2).for_each(|key| assert_eq!(map.insert(key, HOUR, 9), Ok(None)));
        AFTER_FIRST_CALL.with(|cell| _ = cell.set(new_guard(2)));
    });
    thread.join().unwrap();
    assert_eq!(Vec::from_iter(removed.try_iter()), [Some(9); 2]);
    assert!(fixture.map.is_empty());
}
