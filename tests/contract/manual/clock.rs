//! What `ManualClock::advance` promises.

use std::sync::mpsc;
use std::time::Duration;

use shardwheel::{ShardId, Timers};

use super::manual_clock_builder;
use crate::spawn_forwarding_engine;
use crate::support::values::Counter;
use crate::support::{HOUR, YEAR, ms};

#[test]
fn advance_returns_after_all_due_timers_are_handled() {
    let (builder, clock) = manual_clock_builder(3);
    let (engine, fired) = spawn_forwarding_engine(builder);
    for _ in 0..200 {
        (0..10).for_each(|id| _ = engine.timers().schedule(id, ms(2), ()).unwrap());
        clock.advance(ms(1));
        assert_eq!(fired.try_iter().count(), 0);
        clock.advance(ms(1));
        assert_eq!(fired.try_iter().count(), 10);
    }
}

#[test]
fn advance_waits_for_timers_that_handlers_expire_on_other_shards() {
    let (builder, clock) = manual_clock_builder(3);
    let expire_next = |timers: &Timers<_>, next: Option<_>| next.map(|key| timers.expire(key));
    let engine = builder.spawn(move |timers, timer| _ = expire_next(timers, timer.value)).unwrap();
    let timers = engine.timers();
    let first = (0..100).fold(None, |next, id| Some(timers.schedule(id, HOUR, next).unwrap()));
    timers.expire(first.unwrap());
    clock.advance(Duration::ZERO);
    assert_eq!((timers.len(), timers.stats().fired()), (0, 100));
}

#[test]
fn advance_works_from_handler() {
    let (builder, clock) = manual_clock_builder(2);
    let (start, inner) = (clock.now(), clock.clone());
    let engine = builder.spawn(move |_, _| inner.advance(ms(1))).unwrap();
    (1..=20).for_each(|n| _ = engine.timers().schedule(n, ms(n), ()).unwrap());
    clock.advance(ms(1));
    assert_eq!((engine.timers().len(), clock.now() - start), (0, ms(21)));
}

#[test]
fn advance_drives_engines_spawned_at_different_times() {
    let (builder, clock) = manual_clock_builder(1);
    let (first, first_fired) = spawn_forwarding_engine(builder.clone());
    drop(spawn_forwarding_engine::<()>(builder.clone()));
    clock.advance(HOUR);
    let (second, second_fired) = spawn_forwarding_engine(builder);
    assert_eq!([first.timers().now(), second.timers().now()], [clock.now(); 2]);
    first.timers().schedule(7, ms(5), ()).unwrap();
    second.timers().schedule(7, ms(5), ()).unwrap();
    clock.advance(ms(5));
    let deadlines = [first_fired, second_fired].map(|fired| fired.try_recv().unwrap().deadline);
    assert_eq!(deadlines, [clock.now(); 2]);
}

#[test]
fn advance_by_max_duration_fires_only_timers_in_range() {
    let (builder, clock) = manual_clock_builder(1);
    let (engine, fired) = spawn_forwarding_engine(builder);
    engine.timers().schedule(7, 499 * YEAR, "in range").unwrap();
    engine.timers().schedule(7, 501 * YEAR, "beyond").unwrap();
    clock.advance(Duration::MAX);
    clock.advance(Duration::MAX);
    assert_eq!(Vec::from_iter(fired.try_iter().map(|timer| timer.value)), ["in range"]);
    assert_eq!(engine.shutdown()[0].value, "beyond");
}

#[test]
fn spawn_with_creates_one_handler_per_shard() {
    let (builder, clock) = manual_clock_builder(3);
    let ((sender, seen), handler_count) = (mpsc::channel(), Counter::default());
    let engine = builder.spawn_with(|shard: ShardId| {
        assert_eq!(handler_count.add(), shard.index());
        let sender = sender.clone();
        move |_: &Timers<()>, timer| sender.send(timer.key.shard() == shard).unwrap()
    });
    let engine = engine.unwrap();
    (0..30).for_each(|id| _ = engine.timers().schedule(id, ms(1), ()).unwrap());
    clock.advance(ms(1));
    assert_eq!(Vec::from_iter(seen.try_iter()), [true; 30]);
}
