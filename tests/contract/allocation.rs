//! Scheduling, resetting and cancelling do not allocate.
//!
//! All engines share one epoch collector. A thread that pins the epoch helps to collect what other
//! tests' engines have retired, which occasionally allocates.

use std::thread;

use crate::support::{HOUR, SLOTS_PER_PAGE, ShardedBackend, TimerBackend, WheelBackend, ms};

/// Returns the number of allocations that this thread makes during `work`.
fn count_allocations<R>(work: impl FnOnce() -> R) -> u64 {
    allocation_counter::measure(|| drop(std::hint::black_box(work()))).count_total
}

#[test]
fn schedule_reset_and_cancel_do_not_allocate_while_slab_has_capacity() {
    let mut backend = <ShardedBackend<u64, 1, 64>>::new();
    let owner = thread::current();
    backend.shards[0].wake_with(move || owner.unpark());
    let timers = backend.timers.clone();
    timers.schedule(7, HOUR, 0).unwrap();
    let mut keys = Vec::with_capacity(SLOTS_PER_PAGE);

    // The ring fills, the owner is woken, and slots run through their generations.
    for round in 0..3 {
        backend.run_event_loop(ms(round), ms(round));
        let calls = || {
            keys.extend((0..SLOTS_PER_PAGE / 2).map(|_| timers.schedule(7, HOUR, 1).unwrap()));
            assert_eq!(timers.reset_many(&keys, 2 * HOUR), keys.len());
            for key in keys.drain(..) {
                assert!(timers.reset(key, ms(50)) && timers.expire(key));
                assert_eq!(timers.cancel(key), Some(1));
            }
            for _ in 0..40_000 {
                assert_eq!(timers.cancel(timers.schedule(7, HOUR, 1).unwrap()), Some(1));
            }
        };
        assert_eq!(count_allocations(calls), 0);
    }
    assert!(timers.stats().shards[0].ring_overflows > 0);
}

#[test]
fn new_wheel_and_steady_state_calls_do_not_allocate() {
    assert_eq!(count_allocations(WheelBackend::<u64>::new), 0);

    let mut backend = WheelBackend::new();
    let mut run_iteration = |now: u64| {
        let [moved, cancelled] =
            [0, 1].map(|value| backend.schedule_at_offset(ms(now + 900), value));
        backend.reset_at(moved, backend.at(ms(now + 300)));
        backend.cancel(cancelled);
        while backend.wheel.pop_expired(backend.at(ms(now))).is_some() {}
    };
    (0..5000).for_each(&mut run_iteration);
    assert_eq!(count_allocations(|| (5000..10_000).for_each(run_iteration)), 0);
}
