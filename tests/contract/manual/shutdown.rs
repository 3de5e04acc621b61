//! `stop`, `shutdown` and drop, called from outside the engine and from its handlers.

use std::collections::HashSet;
use std::sync::{Arc, Barrier, Mutex, mpsc};
use std::time::Duration;

use shardwheel::{Engine, Reason, Timer, Timers};

use super::manual_clock_builder;
use crate::spawn_forwarding_engine;
use crate::support::values::{Counter, OnDrop};
use crate::support::{HOUR, ShardedBackend, TEST_TIMEOUT, TimerBackend, ms, wait_until};

#[test]
fn shutdown_returns_timers_in_wheel_in_ring_and_out_of_range() {
    let mut backend = <ShardedBackend<u64, 1, 2>>::new();
    let mut expected = HashSet::new();
    for (value, deadline) in (0..).zip([ms(9), HOUR, Duration::MAX].repeat(3)) {
        let key = backend.schedule_at_offset(deadline, value);
        expected.insert((key, backend.deadline(key).unwrap(), value));
        if value == 2 {
            backend.poll(ms(1));
        }
    }
    let returned = backend.shards.remove(0).shutdown();
    assert_eq!(returned.len(), 9);
    assert_eq!(HashSet::from_iter(returned.iter().map(|t| (t.key, t.deadline, t.value))), expected);
    assert_eq!(backend.len(), 0);
}

#[test]
fn stop_ends_firing_and_scheduling_but_keeps_the_timers() {
    let (builder, clock) = manual_clock_builder(2);
    let (engine, fired) = spawn_forwarding_engine(builder);
    let timers = engine.timers().clone();
    let keys = Vec::from_iter((0..10).map(|id| timers.schedule(id, ms(1), id).unwrap()));
    assert!(!timers.is_stopped());
    timers.stop();
    clock.advance(HOUR);
    assert!(timers.is_stopped());
    assert_eq!(timers.schedule(7, ms(1), 7).unwrap_err().reason(), Reason::Stopped);
    assert_eq!(timers.cancel(keys[3]), Some(3));
    assert_eq!((engine.shutdown().len(), fired.iter().count()), (9, 0));
}

#[test]
fn stop_ends_delivery_and_interrupts_one_sleep() {
    let mut backend = <ShardedBackend<u64>>::new();
    backend.schedule_at_offset(ms(1), 1);
    assert!(!backend.shards[0].is_stopped());
    backend.timers.stop();
    assert!(backend.shards[0].is_stopped());
    assert!(backend.poll(HOUR).is_empty());
    assert_eq!([(); 2].map(|()| backend.next_timeout(backend.at(HOUR))), [Some(ms(0)), None]);
}

#[track_caller]
fn assert_dropping_stops(owner: impl Sized, timers: &Timers<OnDrop>) {
    let drops = Counter::default();
    let keys =
        Vec::from_iter((0..9).map(|id| timers.schedule(id, HOUR, drops.count_on_drop()).unwrap()));
    drop(owner);
    assert_eq!((drops.get(), timers.len()), (9, 0));
    assert_eq!(
        timers.schedule(7, HOUR, drops.count_on_drop()).unwrap_err().reason(),
        Reason::Stopped
    );
    for key in keys {
        assert!(!timers.reset(key, HOUR) && !timers.expire(key));
        assert!(timers.cancel(key).is_none() && timers.deadline(key).is_none());
    }
}

#[test]
fn drop_engine_drops_values_while_handles_exist() {
    let (engine, _) = spawn_forwarding_engine(manual_clock_builder(2).0);
    let timers = engine.timers().clone();
    assert_dropping_stops(engine, &timers);
}

#[test]
fn drop_shards_drops_values_while_handles_exist() {
    let (timers, shards) = manual_clock_builder(2).0.build().unwrap();
    assert_dropping_stops(shards, &timers);
}

#[test]
fn drop_one_shard_releases_its_permits_and_keeps_others_running() {
    let (timers, mut shards) = manual_clock_builder(2).0.max_timers(1).build().unwrap();
    let (dropped_shard, live_shard) = (shards[1].id(), shards[0].id());
    timers.schedule(dropped_shard, ms(1), 1).unwrap();
    shards.pop();
    assert!(!timers.is_stopped());
    assert_eq!(timers.schedule(dropped_shard, ms(1), 2).unwrap_err().reason(), Reason::Stopped);
    timers.schedule(live_shard, ms(1), 3).unwrap();
    assert_eq!(shards[0].pop_expired(timers.now() + ms(1)).unwrap().value, 3);
}

/// Both shards' handlers wait at a barrier and then race to pass the engine to `end`. Returns the
/// number of timers that `end` returned, and how many of ten pending values had been dropped.
fn stop_from_handler(end: fn(Engine<OnDrop>) -> Vec<Timer<OnDrop>>) -> (usize, usize) {
    let (builder, clock) = manual_clock_builder(2);
    let (owner, barrier) = (Arc::new(Mutex::new(None)), Arc::new(Barrier::new(2)));
    let ((report, outcome), drops, exits) =
        (mpsc::channel(), Counter::default(), Counter::default());
    let engine = builder.spawn_with(|_| {
        let (owner, barrier, report) = (owner.clone(), barrier.clone(), report.clone());
        let (drops, exit) = (drops.clone(), exits.count_on_drop());
        move |timers: &Timers<_>, _| {
            let _dropped_as_the_thread_exits = &exit;
            barrier.wait();
            timers.stop();
            let engine = owner.lock().unwrap().take();
            if let Some(returned) = engine.map(end) {
                report.send((returned.len(), drops.get())).unwrap();
            }
        }
    });
    let timers = owner.lock().unwrap().insert(engine.unwrap()).timers().clone();
    (0..10).for_each(|id| _ = timers.schedule(id, HOUR, drops.count_on_drop()).unwrap());
    for shard in timers.shards() {
        timers.schedule(shard, ms(1), Counter::default().count_on_drop()).unwrap();
    }
    clock.advance(ms(1));
    wait_until("both threads have exited", || exits.get() == 2);
    outcome.recv_timeout(TEST_TIMEOUT).unwrap()
}

#[test]
fn shutdown_works_from_handler() {
    assert_eq!(stop_from_handler(Engine::shutdown), (10, 0));
}

#[test]
fn drop_engine_works_from_handler() {
    let drop_engine = |_| Vec::new();
    assert_eq!(stop_from_handler(drop_engine), (0, 10));
}

#[test]
fn shutdown_of_two_engines_from_each_others_handlers_completes() {
    let (builder, clock) = manual_clock_builder(1);
    let (barrier, done) = (Arc::new(Barrier::new(2)), Counter::default());
    struct Other(Engine<Other>);
    let counter = done.clone();
    let handler = move |_: &Timers<Other>, timer: Timer<Other>| {
        barrier.wait();
        timer.value.0.shutdown();
        counter.add();
    };
    let [first, second] = [(); 2].map(|()| builder.clone().spawn(handler.clone()).unwrap());
    let (on_first, on_second) = (first.timers().clone(), second.timers().clone());
    on_first.schedule(7, ms(1), Other(second)).unwrap();
    on_second.schedule(7, ms(1), Other(first)).unwrap();
    clock.advance(ms(1));
    assert_eq!(done.get(), 2);
}
