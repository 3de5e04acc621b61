//! Keys, values and handlers that panic, block or call the map.

use std::cell::Cell;
use std::hash::{Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::thread;

use shardwheel::map::TimerMap;
use shardwheel::{Builder, ManualClock};

use crate::support::values::Counter;
use crate::support::{HOUR, ms};
use crate::{Fixture, run_with_timeout};

thread_local! {
    /// How many calls of user code succeed before one panics.
    static PANIC_COUNTDOWN: Cell<Option<u32>> = const { Cell::new(None) };
    static LIVE_COUNT: Cell<isize> = const { Cell::new(0) };
}

fn count_down_to_panic() {
    let countdown = PANIC_COUNTDOWN.get();
    PANIC_COUNTDOWN.set(countdown.and_then(|left| left.checked_sub(1)));
    assert!(countdown != Some(0), "user code panics on purpose");
}

/// A key or a value whose every method may panic. All hash alike.
#[derive(Debug)]
struct PanicProbe(u32);

fn new_probe(number: u32) -> PanicProbe {
    LIVE_COUNT.set(LIVE_COUNT.get() + 1);
    PanicProbe(number)
}

impl Hash for PanicProbe {
    fn hash<H: Hasher>(&self, _: &mut H) {
        count_down_to_panic();
    }
}

impl PartialEq for PanicProbe {
    fn eq(&self, other: &Self) -> bool {
        count_down_to_panic();
        self.0 == other.0
    }
}

impl Eq for PanicProbe {}

impl Clone for PanicProbe {
    fn clone(&self) -> Self {
        count_down_to_panic();
        new_probe(self.0)
    }
}

impl Drop for PanicProbe {
    fn drop(&mut self) {
        LIVE_COUNT.set(LIVE_COUNT.get() - 1);
        count_down_to_panic();
    }
}

#[test]
fn panic_at_any_point_in_call_leaves_map_consistent() {
    type Call = fn(&TimerMap<PanicProbe, PanicProbe>, PanicProbe);
    let calls: [Call; 17] = [
        |map, key| _ = map.insert_if_absent(key, ms(1), new_probe(9)),
        |map, key| {
            _ = map.get_or_insert_with(key, ms(1), || (count_down_to_panic(), new_probe(9)).1)
        },
        |map, key| _ = map.touch(&key),
        |map, key| _ = map.touch_and_get(&key),
        |map, key| _ = map.touch_if(&key, |value| *value == new_probe(1)),
        |map, key| _ = map.remove_if(&key, |value| *value == new_probe(1)),
        |map, key| _ = map.update(&key, |value| *value = value.clone()),
        |map, key| _ = map.contains_key(&key),
        |map, key| _ = map.deadline(&key),
        |map, key| _ = map.insert(key, ms(1), new_probe(9)),
        |map, key| {
            _ = map.touch_or_insert_with(key, ms(1), || (count_down_to_panic(), new_probe(9)).1)
        },
        |map, key| _ = map.touch_many([&key]),
        |map, key| _ = map.set_timeout(&key, ms(1)),
        |map, key| _ = map.get(&key),
        |map, key| _ = map.remove(&key),
        |map, key| _ = map.expire(&key),
        |map, _| map.iter().for_each(drop),
    ];
    for (index, call) in calls.into_iter().enumerate() {
        // Key 1 is live, key 2 is absent, and key 3 is past its deadline.
        for key in [1, 2, 3] {
            for countdown in 0.. {
                let mut fixture = Fixture::new();
                fixture.map.insert(new_probe(3), ms(1), new_probe(3)).unwrap();
                fixture.clock.advance(ms(1));
                (0..2)
                    .for_each(|key| _ = fixture.map.insert(new_probe(key), ms(1), new_probe(key)));
                PANIC_COUNTDOWN.set(Some(countdown));
                let panicked = catch_unwind(|| call(&fixture.map, new_probe(key))).is_err();
                PANIC_COUNTDOWN.set(None);

                let case = format!("call {index}, key {key}, fuse {countdown}");
                assert_eq!(fixture.map.get(&new_probe(0)), Some(new_probe(0)), "{case}");
                let len = fixture.map.len();
                assert_eq!(fixture.advance_and_pop(ms(1)).len(), len, "{case}");
                assert_eq!((fixture.map.len(), LIVE_COUNT.get()), (0, 0), "{case}");
                if !panicked {
                    break;
                }
            }
        }
    }
}

#[test]
fn expiry_and_resizing_run_no_user_code() {
    let mut fixture = Fixture::new();
    for key in 0..20_000 {
        fixture.map.insert((key, new_probe(key)), ms(1), new_probe(key)).unwrap();
    }
    PANIC_COUNTDOWN.set(Some(0));
    let expired = fixture.advance_and_pop(ms(1));
    assert_eq!((PANIC_COUNTDOWN.take(), expired.len()), (Some(0), 20_000));
}

/// A loader that waits at `gate` twice: to signal that it has started, and for permission to
/// return.
fn wait_twice(gate: &Barrier) -> u32 {
    gate.wait();
    gate.wait();
    1
}

#[test]
fn load_in_progress_delays_no_other_entry_or_touch() {
    let mut fixture = Fixture::new();
    let (map, gate) = (fixture.map.clone(), Barrier::new(2));
    map.insert("other", ms(5), 0).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| map.touch_or_insert_with("slow", ms(1), || wait_twice(&gate)));
        gate.wait();
        let seen = (map.touch("slow"), map.iter().count(), fixture.advance_and_pop(ms(10)));
        gate.wait();
        assert_eq!(seen, (true, 1, vec![("other", 0)]));
    });
    assert_eq!(fixture.advance_and_pop(ms(1)), [("slow", 1)]);
}

#[cfg(unix)]
#[test]
fn fork_child_waits_for_no_parent_thread() {
    use crate::support::process::{run_in_child_process, run_in_fork};

    run_in_child_process(|| {
        let mut engine = TimerMap::spawn(Builder::new(), |_, _, _| ()).ok();
        let (map, gate) = (engine.as_ref().unwrap().map().clone(), Barrier::new(2));
        map.insert("made", HOUR, 0).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| map.touch_or_insert_with("slow", HOUR, || wait_twice(&gate)));
            gate.wait();
            run_in_fork(|| {
                assert!(map.insert("new", HOUR, 2).is_err());
                assert_eq!(engine.take().unwrap().shutdown(), [("made", 0)]);
            });
            gate.wait();
        });
    });
}

#[test]
fn handler_panic_loses_no_other_entry() {
    let (clock, drops) = (ManualClock::new(), Counter::default());
    let builder = Builder::new().shards(2).clock(clock.clone());
    let engine = TimerMap::spawn(builder, |_, key: u32, _| assert!(key.is_multiple_of(2))).unwrap();
    (0..10).for_each(|key| _ = engine.map().insert(key, ms(1), drops.count_on_drop()));
    clock.advance(ms(1));
    assert_eq!((drops.get(), engine.map().stats().panics()), (10, 5));
}

#[test]
fn drop_runs_all_destructors_when_some_panic() {
    let (engine, drops) =
        (TimerMap::spawn(Builder::new(), |_, _, _| ()).unwrap(), Counter::default());
    (0..10).for_each(|key| _ = engine.map().insert(key, HOUR, drops.panic_on_drop()));
    assert!(catch_unwind(AssertUnwindSafe(|| drop(engine))).is_err());
    assert_eq!(drops.get(), 10);
}

#[test]
fn reentrant_call_under_a_lock_panics_and_leaves_the_map_usable() {
    type Map = TimerMap<u32, u32>;
    type OuterCall = fn(&Map, &dyn Fn() -> bool);
    let outer_calls: [OuterCall; 3] = [
        |map, inner| _ = map.touch_if(&1, |_| inner()),
        |map, inner| _ = map.remove_if(&1, |_| inner()),
        |map, inner| _ = map.update(&1, |_| inner()),
    ];
    let inner_calls: [fn(&Map, u32) -> bool; 4] = [
        |map, key| map.get(&key).is_some(),
        |map, key| map.touch(&key),
        |map, key| map.touch_many([&key]) == 1,
        |map, key| map.insert(key, HOUR, 0).is_ok(),
    ];
    run_with_timeout(move || {
        let Fixture { map, shards: _shards, .. } = Fixture::new();
        map.insert(1, HOUR, 10).unwrap();
        for outer in outer_calls {
            for (index, inner) in inner_calls.into_iter().enumerate() {
                for key in [1, 2] {
                    let result = catch_unwind(|| outer(&map, &|| inner(&map, key)));
                    let payload = result.expect_err(&format!("inner call {index}, key {key}"));
                    assert!(payload.downcast_ref::<&str>().unwrap().contains("under its lock"));
                    assert_eq!((map.get(&1), map.len()), (Some(10), 1));
                }
            }
        }
    });
}

#[test]
fn reentrant_call_from_clone_panics() {
    struct ReentrantClone(TimerMap<u32, ReentrantClone>);

    impl Clone for ReentrantClone {
        fn clone(&self) -> Self {
            self.0.touch(&1);
            Self(self.0.clone())
        }
    }

    run_with_timeout(|| {
        let Fixture { map, shards: _shards, .. } = Fixture::new();
        assert!(map.insert(1, HOUR, ReentrantClone(map.clone())).is_ok());
        assert!(catch_unwind(|| map.get(&1)).is_err());
        assert!(catch_unwind(|| map.touch_and_get(&1)).is_err());
        assert!(catch_unwind(|| map.get_or_insert_with(1, HOUR, || unreachable!())).is_err());
        assert!(catch_unwind(|| map.iter().count()).is_err());
        assert!(map.remove(&1).is_some());
    });
}

#[test]
fn predicate_may_call_another_map() {
    let (first, second) = (Fixture::new(), Fixture::new());
    first.map.insert(1, HOUR, 10).unwrap();
    second.map.insert(10, HOUR, ()).unwrap();
    assert_eq!(first.map.remove_if(&1, |value| second.map.touch(value)), Some(10));
}

#[test]
fn shard_waker_may_call_the_map() {
    let calls: [fn(&TimerMap<u32, u32>); 6] = [
        |map| _ = map.insert(2, ms(1), 0),
        |map| _ = map.insert_if_absent(2, ms(1), 0),
        |map| _ = map.get_or_insert_with(2, ms(1), || 0),
        |map| _ = map.insert(1, ms(1), 0),
        |map| _ = map.set_timeout(&1, ms(1)),
        |map| _ = map.expire(&1),
    ];
    run_with_timeout(move || {
        for (index, call) in calls.into_iter().enumerate() {
            let (mut fixture, wake_count) = (Fixture::new(), Counter::default());
            fixture.map.insert(1, HOUR, 0).unwrap();
            let (map, counter) = (fixture.map.clone(), wake_count.clone());
            fixture.shards[0].wake_with(move || {
                // `iter` locks every stripe, and `get` waits for the key's loader.
                _ = (map.iter().count(), map.get(&2));
                counter.add();
            });
            fixture.advance_and_pop(ms(1));
            assert!(fixture.shards[0].next_timeout(fixture.map.now()).unwrap() > ms(1));
            call(&fixture.map);
            assert!(wake_count.get() > 0, "call {index}");
            assert_eq!(fixture.advance_and_pop(ms(1)).len(), 1, "call {index}");
        }
    });
}

#[test]
fn value_destructor_may_call_the_map() {
    run_with_timeout(|| {
        let (mut fixture, drops) = (Fixture::new(), Counter::default());
        let map = fixture.map.clone();
        let new_value = || {
            let map = map.clone();
            drops.count_on_drop_then(move || _ = map.contains_key(&1))
        };
        assert!(map.insert(1, HOUR, new_value()).is_ok());
        assert!(map.insert(1, HOUR, new_value()).is_ok());
        assert!(!map.insert_if_absent(1, HOUR, new_value()).unwrap());
        let unused_value = new_value();
        assert!(!map.touch_or_insert_with(1, HOUR, || unused_value).unwrap());
        assert!(map.remove(&1).is_some());
        assert_eq!(drops.get(), 4);

        let load = || {
            assert!(map.insert(1, ms(1), new_value()).is_ok());
            new_value()
        };
        assert!(!map.touch_or_insert_with(1, HOUR, load).unwrap());
        assert_eq!(fixture.advance_and_pop(ms(1)).len(), 1);
        assert!(map.insert(1, HOUR, new_value()).is_ok());
        fixture.shards.clear();
        assert_eq!(drops.get(), 7);
    });
}
