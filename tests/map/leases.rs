//! Leases: `insert_if_absent` acquires, `touch_if` renews and `remove_if` releases.

use std::sync::Barrier;
use std::thread;

use fastrand::Rng;
use shardwheel::{Builder, ManualClock, map::TimerMap};

use crate::Fixture;
use crate::support::{ms, secs};

#[test]
fn insert_if_absent_grants_a_crashed_holders_lease_at_its_deadline() {
    let mut fixture = Fixture::new();
    assert_eq!(fixture.map.insert_if_absent("leader", secs(10), "crashed"), Ok(true));
    for second in 1..=10 {
        fixture.clock.advance(secs(1));
        assert_eq!(fixture.map.insert_if_absent("leader", secs(10), "contender"), Ok(second == 10));
    }
    assert_eq!(fixture.advance_and_pop(ms(1)), [("leader", "crashed")]);
}

#[test]
fn touch_if_and_remove_if_refuse_a_stale_holder() {
    let Fixture { map, clock, shards: _shards } = Fixture::new();
    let is_stale_holder = |holder: &u32| *holder == 1;
    assert_eq!(map.insert_if_absent("leader", secs(10), 1), Ok(true));
    clock.advance(secs(10));
    assert!(!map.touch_if("leader", is_stale_holder));

    assert_eq!(map.insert_if_absent("leader", secs(10), 2), Ok(true));
    let deadline = map.deadline("leader");
    clock.advance(secs(1));
    assert!(!map.touch_if("leader", is_stale_holder));
    assert_eq!(map.remove_if("leader", is_stale_holder), None);
    assert_eq!((map.get("leader"), map.deadline("leader")), (Some(2), deadline));
}

/// Each thread records the intervals in which it certainly held the lease. The clock is read after an
/// acquisition and before a renewal or a release, so preemption can only shorten an interval.
#[test]
fn lease_never_has_two_holders() {
    const THREAD_COUNT: u64 = 4;
    let (clock, term, start) = (ManualClock::new(), ms(5), Barrier::new(THREAD_COUNT as usize));
    let builder = Builder::new().shards(1).clock(clock.clone());
    let (map, mut shards) = TimerMap::build(builder).unwrap();
    let contend = |holder: u64| {
        let (mut rng, mut intervals) = (Rng::with_seed(holder), Vec::new());
        start.wait();
        while intervals.len() < 2_000 {
            let mut end = clock.now() + term;
            if !map.insert_if_absent("leader", term, holder).unwrap() {
                clock.advance(ms(1));
                continue;
            }
            let begin = clock.now();
            for _ in 0..rng.u8(..4) {
                clock.advance(ms(rng.u64(..7)));
                thread::yield_now();
                let now = clock.now();
                if map.touch_if("leader", |&id| id == holder) {
                    end = now + term;
                }
            }
            // Otherwise the holder crashes, and the lease has to expire.
            if rng.bool() {
                end = end.min(clock.now());
                assert!(map.remove_if("leader", |&id| id == holder).is_none_or(|id| id == holder));
            }
            intervals.push((begin, end));
        }
        intervals
    };
    let mut intervals: Vec<_> = thread::scope(|scope| {
        let threads = Vec::from_iter((0..THREAD_COUNT).map(|id| scope.spawn(move || contend(id))));
        while !threads.iter().all(|thread| thread.is_finished()) {
            while shards[0].pop_expired(map.now()).is_some() {}
            thread::sleep(ms(1));
        }
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    intervals.retain(|(begin, end)| begin < end);
    intervals.sort_unstable();
    assert!(intervals.len() > 1_000, "only {} intervals", intervals.len());
    for [earlier, later] in intervals.array_windows() {
        assert!(earlier.1 <= later.0, "{earlier:?} overlaps {later:?}");
    }
}
