//! Which calls invoke a shard's `wake_with` closure, and which do not.

use std::sync::{Barrier, mpsc};
use std::{sync::Arc, thread};

use crate::support::values::Counter;
use crate::support::{HOUR, SLOTS_PER_PAGE, ShardedBackend, TEST_TIMEOUT, TimerBackend, ms, secs};

/// Returns a shard that sleeps until its timer at 10 s, and a counter of its later wakeups.
fn build_sleeping_shard<const RING: usize>() -> (ShardedBackend<u64, 1, RING>, Counter) {
    let (mut backend, wakes) = (ShardedBackend::new(), Counter::default());
    backend.schedule_at_offset(secs(10), 0);
    let counter = wakes.clone();
    backend.shards[0].wake_with(move || _ = counter.add());
    assert_eq!(backend.next_timeout(backend.start()), Some(secs(10)));
    (backend, wakes)
}

#[test]
fn wake_with_is_not_called_for_deadlines_at_or_after_next_wake() {
    let (mut backend, wakes) = build_sleeping_shard::<1024>();
    let key = backend.schedule_at_offset(HOUR, 1);
    assert!(backend.reset_at(key, backend.at(secs(10))));
    assert_eq!(backend.cancel(key), Some(1));
    assert_eq!(wakes.get(), 0);
}

#[test]
fn wake_with_is_called_once_per_sleep_for_earlier_deadlines() {
    let (mut backend, wakes) = build_sleeping_shard::<1024>();
    for sleep in 1..=5 {
        (1..=100).for_each(|n| _ = backend.schedule_at_offset(secs(10 - sleep) + ms(1000 - n), n));
        assert_eq!(wakes.get() as u64, sleep);
        assert_eq!(backend.next_timeout(backend.start()), Some(secs(10 - sleep) + ms(900)));
    }
}

#[test]
fn wake_with_is_called_by_earlier_reset_expire_stop_and_advance() {
    let calls: [fn(&ShardedBackend<u64>, shardwheel::Key); 4] = [
        |backend, key| assert!(backend.timers.reset(key, ms(9999))),
        |backend, key| assert!(backend.timers.expire(key)),
        |backend, _| backend.timers.stop(),
        |backend, _| backend.clock.advance(secs(10)),
    ];
    for call in calls {
        let (mut backend, wakes) = build_sleeping_shard();
        let key = backend.schedule_at_offset(HOUR, 1);
        call(&backend, key);
        assert_eq!(wakes.get(), 1);
    }
}

#[test]
fn wake_with_is_called_before_ring_overflows() {
    let (mut backend, wakes) = build_sleeping_shard::<1024>();
    (0..400).for_each(|n| _ = backend.schedule_at_offset(HOUR, n));
    assert_eq!(wakes.get(), 0);
    (0..400).for_each(|n| _ = backend.schedule_at_offset(HOUR, n));
    assert_eq!((wakes.get(), backend.timers.stats().shards[0].ring_overflows), (1, 0));
}

#[test]
fn wake_with_is_called_when_slab_grows() {
    let (mut backend, wakes) = build_sleeping_shard::<{ 8 * SLOTS_PER_PAGE }>();
    (0..SLOTS_PER_PAGE).for_each(|_| _ = backend.schedule_at_offset(HOUR, 1));
    assert_eq!(wakes.get(), 1);
}

#[test]
fn ring_overflow_loses_no_timer() {
    let (mut backend, wakes) = build_sleeping_shard::<4>();
    let keys = Vec::from_iter((0..1000).map(|_| backend.schedule_at_offset(HOUR, 1)));
    assert_eq!((wakes.get(), backend.timers.stats().shards[0].ring_overflows), (1, 996));
    assert_eq!(backend.timers.reset_many(&keys, ms(5)), 1000);
    assert!(keys[..100].iter().all(|&key| backend.cancel(key).is_some()));
    assert_eq!(backend.run_event_loop(ms(0), secs(9)).fired, [(ms(5), 1); 900]);
}

#[test]
fn wake_with_replaces_and_drops_previous_waker() {
    let (mut backend, wakes) = build_sleeping_shard::<1024>();
    let drops = Counter::default();
    let captured = std::sync::Mutex::new(drops.count_on_drop());
    backend.shards[0].wake_with(move || drop(captured.lock()));
    backend.schedule_at_offset(ms(9), 1);

    let counter = wakes.clone();
    backend.shards[0].wake_with(move || _ = counter.add());
    assert_eq!((wakes.get(), drops.get()), (0, 1));
    backend.schedule_at_offset(ms(8), 1);
    assert_eq!(wakes.get(), 1);
}

#[test]
fn wake_with_allows_long_cycle_of_wakers() {
    const SHARDS: usize = 20;
    let (mut backend, wakes) = (ShardedBackend::<u64, SHARDS>::new(), Counter::default());
    let ids = Vec::from_iter(backend.timers.shards());
    for (index, shard) in backend.shards.iter_mut().enumerate() {
        let (timers, counter, next) =
            (backend.timers.clone(), wakes.clone(), ids[(index + 1) % SHARDS]);
        shard.wake_with(move || {
            counter.add();
            timers.schedule(next, ms(5), 1).unwrap();
        });
    }
    backend.timers.schedule(ids[0], ms(5), 1).unwrap();
    assert_eq!((wakes.get(), backend.len()), (SHARDS, SHARDS + 1));
}

#[test]
fn wake_with_is_called_again_while_first_caller_is_blocked() {
    let (mut backend, calls) = build_sleeping_shard::<1024>();
    let (entered, has_entered) = mpsc::channel();
    let resume = Arc::new(Barrier::new(2));
    let (counter, gate) = (calls.clone(), resume.clone());
    backend.shards[0].wake_with(move || {
        if counter.add() == 0 {
            entered.send(()).unwrap();
            gate.wait();
        }
    });
    let timers = backend.timers.clone();
    let paused = thread::spawn(move || timers.schedule(7, ms(20), 1).unwrap());
    has_entered.recv_timeout(TEST_TIMEOUT).unwrap();

    backend.schedule_at_offset(ms(10), 2);
    assert_eq!(calls.get(), 2);
    assert_eq!(backend.run_event_loop(ms(0), secs(1)).fired, [(ms(10), 2), (ms(20), 1)]);
    resume.wait();
    paused.join().unwrap();
}
