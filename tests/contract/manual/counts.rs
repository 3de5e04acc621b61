//! `len`, `max_timers` and the statistics.

use std::thread;

use shardwheel::Reason;

use super::manual_clock_builder;
use crate::support::{HOUR, ShardedBackend, TimerBackend, micros, ms};

#[test]
fn schedule_accepts_exactly_max_timers_for_any_ids() {
    for stride in [0, 1] {
        let (builder, clock) = manual_clock_builder(4);
        let (timers, mut shards) = builder.max_timers(100).build().unwrap();
        let fill = || {
            let accepted = (0..200).map_while(|n| timers.schedule(n * stride, ms(5), n).ok());
            Vec::from_iter(accepted)
        };
        let keys = fill();
        assert_eq!((keys.len(), timers.len()), (100, 100));
        let refusal = timers.schedule(7, ms(5), 777).unwrap_err();
        assert_eq!((refusal.reason(), refusal.into_inner()), (Reason::Full, 777));

        assert!(timers.reset(keys[0], ms(1)));
        assert!(timers.cancel(keys[1]).is_some() && timers.cancel(keys[1]).is_none());
        assert!(shards[keys[0].shard().index()].pop_expired(clock.now() + ms(1)).is_some());
        assert_eq!(fill().len(), 2);
    }
}

#[test]
fn set_clears_key_when_rejected() {
    let (timers, _shards) = manual_clock_builder(1).0.max_timers(1).build().unwrap();
    let mut key = Some(timers.schedule(7, HOUR, 1).unwrap());
    timers.cancel(key.unwrap());
    timers.schedule(7, HOUR, 2).unwrap();
    let refusal = timers.set(7, &mut key, Some(timers.now()), || 3).unwrap_err();
    assert_eq!((refusal.into_inner(), key), (3, None));
}

#[test]
fn len_is_exact_when_threads_cancel_each_others_timers() {
    let backend = <ShardedBackend<u64, 2>>::new();
    let timers = &backend.timers;
    assert!(timers.is_empty());
    let mut keys = Vec::new();
    for round in 1..=100 {
        let replace_timers = || {
            assert!(keys.drain(..).take(40).all(|key| timers.cancel(key).is_some()));
            keys.extend((0..50).map(|id| timers.schedule(id, HOUR, id).unwrap()));
        };
        thread::scope(|scope| _ = scope.spawn(replace_timers));
        assert_eq!((timers.len(), timers.stats().pending()), (40 + 10 * round, 40 + 10 * round));
    }
    assert!(!timers.is_empty());
}

#[test]
fn stats_count_pending_fired_and_wakeups_per_shard() {
    let mut backend = <ShardedBackend<u64, 2>>::new();
    for (shard, count) in backend.timers.shards().zip([3, 5]) {
        (1..=count).for_each(|n| _ = backend.timers.schedule(shard, ms(n), n).unwrap());
    }
    backend.run_event_loop(ms(0), ms(2));
    let stats = backend.timers.stats();
    let shard_counts =
        stats.shards.iter().map(|s| (s.shard.index(), s.pending, s.fired, s.wakeups));
    assert_eq!(Vec::from_iter(shard_counts), [(0, 1, 2, 2), (1, 3, 2, 2)]);
    assert_eq!((stats.pending(), stats.fired(), stats.wakeups(), stats.panics()), (4, 4, 4, 0));
    assert!(stats.shards.iter().all(|shard| shard.pinned_core.is_none()));
}

#[test]
fn stats_lateness_is_measured_from_tick_start() {
    let mut backend = <ShardedBackend<u64, 2>>::new();
    assert_eq!(backend.timers.stats().lateness().percentile(99.0), ms(0));
    (1..=100).for_each(|n| _ = backend.schedule_at_offset(ms(n) - micros(500), n));
    backend.poll(ms(101));
    let lateness = backend.timers.stats().lateness();
    assert_eq!(lateness.max(), ms(100));
    for percent in [1, 10, 50, 90, 100] {
        let (reported, exact) = (lateness.percentile(percent as f64), ms(percent));
        assert!((exact..=exact * 9 / 8).contains(&reported), "{percent}%: {reported:?}");
    }
    let out_of_range = [-1.0, f64::NAN, 1e9].map(|percent| lateness.percentile(percent));
    assert_eq!(out_of_range, [lateness.percentile(0.0), lateness.percentile(0.0), ms(100)]);
}
