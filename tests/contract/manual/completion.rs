//! Each timer completes exactly once: it fires, is cancelled, or is returned by `shutdown`.

use shardwheel::CancelOnDrop;

use crate::support::values::{Counter, OnDrop};
use crate::support::{HOUR, ShardedBackend, TimerBackend, WheelBackend, ms, test_each_backend};

test_each_backend!(
    cancel_succeeds_until_delivery,
    reset_succeeds_until_delivery,
    reset_and_cancel_fail_after_delivery,
    set_schedules_resets_and_cancels_by_deadline,
    cancel_delivery_and_drop_release_each_value_once,
);

/// Makes 100 timers due together and delivers one, so that the sweep has reached them all.
fn build_partly_delivered_tick<S: TimerBackend<u64>>() -> (S, Vec<shardwheel::Key>) {
    let mut backend = S::new();
    let mut keys = Vec::from_iter((0..100).map(|_| backend.schedule_at_offset(ms(5), 1)));
    let delivered = backend.pop_from(0, backend.at(ms(9))).unwrap();
    keys.retain(|&key| key != delivered.key);
    (backend, keys)
}

fn cancel_succeeds_until_delivery<S: TimerBackend<u64>>() {
    let (mut backend, keys) = build_partly_delivered_tick::<S>();
    assert!(keys.iter().all(|&key| backend.cancel(key) == Some(1)));
    assert!(backend.run_event_loop(ms(9), HOUR).fired.is_empty());
}

fn reset_succeeds_until_delivery<S: TimerBackend<u64>>() {
    let (mut backend, keys) = build_partly_delivered_tick::<S>();
    assert!(keys.iter().all(|&key| backend.reset_at(key, backend.at(HOUR))));
    assert_eq!(backend.run_event_loop(ms(9), 2 * HOUR).fired, [(HOUR, 1); 99]);
}

fn reset_and_cancel_fail_after_delivery<S: TimerBackend<u64>>() {
    let mut backend = S::new();
    let key = backend.schedule_at_offset(ms(5), 1);
    assert_eq!(backend.poll(ms(5)), [1]);
    assert!(!backend.reset_at(key, backend.at(ms(10))));
    assert_eq!((backend.cancel(key), backend.deadline(key)), (None, None));
    assert!(backend.run_event_loop(ms(5), HOUR).fired.is_empty());
}

fn set_schedules_resets_and_cancels_by_deadline<S: TimerBackend<u64>>() {
    let (mut backend, mut key) = (S::new(), None);
    backend.set(&mut key, None, || unreachable!());
    backend.set(&mut key, Some(backend.at(ms(50))), || 1);
    let first = key;
    backend.set(&mut key, Some(backend.at(ms(20))), || unreachable!());
    assert_eq!(key, first);
    assert_eq!(backend.run_event_loop(ms(0), ms(20)).fired, [(ms(20), 1)]);

    backend.set(&mut key, Some(backend.at(ms(30))), || 2);
    assert_eq!(backend.deadline(key.unwrap()), Some(backend.at(ms(30))));
    backend.set(&mut key, None, || unreachable!());
    assert_eq!((key, backend.len()), (None, 0));
}

fn cancel_delivery_and_drop_release_each_value_once<S: TimerBackend<OnDrop>>() {
    let (mut backend, drops) = (S::new(), Counter::default());
    let [_, cancelled, _] =
        [ms(1), ms(1), HOUR].map(|at| backend.schedule_at_offset(at, drops.count_on_drop()));
    let returned = (backend.cancel(cancelled), backend.poll(ms(1)));
    assert_eq!(drops.get(), 0);
    drop(backend);
    assert_eq!(drops.get(), 1);
    drop(returned);
    assert_eq!(drops.get(), 3);
}

#[test]
fn expire_makes_timer_due_immediately_and_rejects_reset() {
    let mut backend = <ShardedBackend<u64>>::new();
    let [fires, cancelled] = [1, 2].map(|value| backend.schedule_at_offset(HOUR, value));
    backend.run_event_loop(ms(7), ms(7));
    let timers = backend.timers.clone();
    assert!(timers.expire(fires) && timers.expire(fires) && timers.expire(cancelled));
    assert!(!timers.reset(fires, HOUR));
    assert_eq!(timers.reset_many(&[fires], HOUR), 0);
    assert_eq!(timers.deadline(fires), Some(backend.at(ms(7))));
    assert_eq!(timers.cancel(cancelled), Some(2));

    assert_eq!(backend.next_timeout(backend.at(ms(7))), Some(ms(0)));
    assert_eq!(backend.run_event_loop(ms(7), 2 * HOUR).fired, [(ms(7), 1)]);
    assert!(!timers.expire(fires));
}

#[test]
fn reset_many_moves_and_counts_only_pending_timers() {
    for count in [0, 1, 16, 17, 100] {
        let mut backend = <ShardedBackend<u64, 3>>::new();
        let keys = Vec::from_iter((0..count).map(|_| backend.schedule_at_offset(ms(5), 1)));
        let cancelled = keys.iter().step_by(3).filter_map(|&key| backend.cancel(key)).count();
        assert_eq!(backend.timers.reset_many(&keys, ms(40)), count - cancelled);
        assert_eq!(backend.run_event_loop(ms(0), HOUR).fired, vec![(ms(40), 1); count - cancelled]);
    }
}

#[test]
fn cancel_on_drop_cancels_unless_disarmed() {
    let mut backend = <ShardedBackend<u64>>::new();
    let [owned, borrowed, kept] = [1, 2, 3].map(|value| backend.schedule_at_offset(ms(5), value));
    assert_eq!(backend.timers.cancel_on_drop(owned).key(), owned);
    drop(CancelOnDrop::new(&backend.timers, borrowed));
    assert_eq!(backend.timers.cancel_on_drop(kept).disarm(), kept);
    assert_eq!(backend.poll(ms(5)), [3]);
}

#[test]
fn drain_dropped_or_leaked_midway_leaves_wheel_consistent() {
    let (mut backend, drops) = (WheelBackend::new(), Counter::default());
    let keys =
        Vec::from_iter((0..10).map(|_| backend.schedule_at_offset(ms(5), drops.count_on_drop())));
    let mut drain = backend.wheel.drain();
    drain.next();
    assert_eq!(drain.len(), 9);
    std::mem::forget(drain);
    assert_eq!((backend.len(), drops.get()), (9, 1));

    backend.wheel.drain().next();
    assert_eq!((backend.len(), drops.get()), (0, 10));
    assert!(keys.iter().all(|&key| backend.wheel.get(key).is_none()));
    assert!(backend.poll(ms(5)).is_empty());
}
