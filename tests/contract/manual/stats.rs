//! The statistics show what an operator must be able to alert on.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use super::manual_clock_builder;
use crate::support::{
    HOUR, ShardedBackend, TEST_TIMEOUT, TimerBackend, micros, ms, secs, wait_until,
};

#[test]
fn stats_lateness_has_count_sum_buckets_and_difference() {
    let mut backend = ShardedBackend::<()>::new();
    backend.schedule_at_offset(ms(10), ());
    backend.poll(ms(10) + secs(3));
    let first = backend.timers.stats();
    (0..4).for_each(|_| _ = backend.schedule_at_offset(secs(5), ()));
    backend.poll(secs(5) + micros(100));
    let second = backend.timers.stats();

    let all = second.lateness();
    assert_eq!((all.count(), all.sum(), all.max()), (5, secs(3) + micros(400), secs(3)));
    let filled = Vec::from_iter(all.buckets().filter(|&(_, count)| count > 0));
    assert_eq!(filled, [(Duration::from_nanos(1 << 17), 4), (Duration::from_nanos(1 << 32), 1)]);
    assert_eq!((all.buckets().len(), all.buckets().last()), (30, Some((Duration::MAX, 0))));

    let since = &second - &first;
    let lateness = since.lateness();
    assert_eq!((since.fired(), lateness.count(), lateness.sum()), (4, 4, micros(400)));
    assert!((micros(100)..micros(113)).contains(&lateness.max()), "{lateness:?}");
    assert_eq!((&first - &second).fired(), 0);
}

#[test]
fn stats_overdue_reports_timers_behind_blocked_handler() {
    let (builder, clock) = manual_clock_builder(1);
    let ((entered, is_blocked), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    let mut released = Some(released);
    let engine = builder.spawn_with(|_| {
        let (entered, released) = (entered.clone(), released.take().unwrap());
        move |_: &_, _| {
            _ = entered.send(());
            _ = released.recv();
        }
    });
    let engine = engine.unwrap();
    let timers = engine.timers();
    timers.schedule(0, ms(10), ()).unwrap();
    let cancelled = timers.schedule(0, ms(15), ()).unwrap();
    thread::scope(|scope| {
        // `advance` blocks until the handler returns.
        scope.spawn(|| clock.advance(ms(10)));
        is_blocked.recv_timeout(TEST_TIMEOUT).unwrap();
        timers.cancel(cancelled);
        (0..500).for_each(|id| _ = timers.schedule(id, ms(10), ()).unwrap());
        let initial_overdue = timers.stats().overdue();

        let later = timers.now() + ms(690);
        scope.spawn(|| clock.advance(ms(690)));
        wait_until("the clock has moved", || timers.now() == later);
        let blocked_overdue = timers.stats().overdue();
        drop(release);
        assert_eq!((initial_overdue, blocked_overdue), (Duration::ZERO, ms(680)));
    });
    assert_eq!((timers.stats().overdue(), timers.stats().fired()), (Duration::ZERO, 501));
}

#[test]
fn stats_overdue_is_zero_until_loop_oversleeps() {
    let mut backend = ShardedBackend::<()>::new();
    backend.schedule_at_offset(HOUR, ());
    backend.next_timeout(backend.start());
    backend.clock.advance(HOUR - ms(1));
    assert_eq!(backend.timers.stats().overdue(), Duration::ZERO);
    backend.clock.advance(ms(51));
    assert_eq!(backend.timers.stats().overdue(), ms(50));
}

#[test]
fn stats_count_refusals_on_requested_shard() {
    let (timers, shards) = manual_clock_builder(2).0.max_timers(1).build().unwrap();
    let refused = |shard: usize| timers.schedule(shards[shard].id(), HOUR, ()).is_err();
    assert_eq!([0, 1, 1].map(refused), [false, true, true]);
    timers.stop();
    assert!(refused(0));
    assert_eq!(Vec::from_iter(timers.stats().shards.iter().map(|shard| shard.refusals)), [1, 2]);
}
