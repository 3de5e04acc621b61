//! Handlers, wakers and destructors may do anything.

use std::panic::{AssertUnwindSafe, catch_unwind, panic_any};
use std::sync::{Mutex, mpsc};

use shardwheel::{Timer, Timers};

use super::manual_clock_builder;
use crate::spawn_forwarding_engine;
use crate::support::values::{Counter, OnDrop};
use crate::support::{
    HOUR, SLOTS_PER_PAGE, ShardedBackend, TimerBackend, WheelBackend, ms, secs, test_each_backend,
    wait_until,
};

test_each_backend!(drop_runs_all_destructors_when_some_panic);

fn panics(work: impl FnOnce()) -> bool {
    catch_unwind(AssertUnwindSafe(work)).is_err()
}

/// Runs `panicking_job` as the second of three timers that are due together. Asserts that the other
/// two run and that one panic is counted.
#[track_caller]
fn assert_panic_is_contained(panicking_job: impl FnOnce() + Send + 'static) {
    type Job = Box<dyn FnOnce() + Send>;
    let (builder, clock) = manual_clock_builder(1);
    let engine = builder.spawn(|_, timer: Timer<Job>| (timer.value)()).unwrap();
    let runs = Counter::default();
    let count = || -> Job {
        let runs = runs.clone();
        Box::new(move || _ = runs.add())
    };
    for job in [count(), Box::new(panicking_job), count()] {
        engine.timers().schedule(7, ms(1), job).unwrap();
    }
    clock.advance(ms(1));
    let stats = engine.timers().stats();
    assert_eq!((runs.get(), stats.fired(), stats.pending(), stats.panics()), (2, 3, 0, 1));
}

#[test]
fn handler_panic_loses_no_other_timer() {
    assert_panic_is_contained(|| panic!("a handler panics on purpose"));
}

#[test]
fn destructor_panic_loses_no_other_timer() {
    let value = Counter::default().panic_on_drop();
    assert_panic_is_contained(move || drop(value));
}

#[test]
fn handler_panic_with_panicking_payload_loses_no_other_timer() {
    assert_panic_is_contained(|| panic_any(Counter::default().panic_on_drop()));
}

#[test]
fn waker_panic_is_counted_and_loses_no_timer() {
    let mut backend = <ShardedBackend<u64>>::new();
    backend.shards[0].wake_with(|| panic!("a waker panics on purpose"));
    backend.schedule_at_offset(ms(1), 1);
    backend.schedule_at_offset(ms(1), 1);
    assert_eq!(backend.timers.stats().panics(), 2, "a waker that panicked must be called again");
    assert_eq!(backend.poll(ms(1)), [1, 1]);
}

#[test]
fn waker_may_schedule_and_stop() {
    let mut backend = <ShardedBackend<u64>>::new();
    let timers = backend.timers.clone();
    backend.shards[0].wake_with(move || {
        timers.schedule(7, ms(1), 2).unwrap();
        timers.stop();
    });
    let refusal = backend.timers.schedule(7, ms(5), 1).err();
    assert_eq!((refusal, backend.timers.stats().panics()), (None, 0));
    assert_eq!(backend.shards.remove(0).shutdown().len(), 2);
}

#[test]
fn handler_destructor_panic_loses_no_timer() {
    let drops = Counter::default();
    let engine = manual_clock_builder(2).0.spawn_with(|_| {
        let captured = drops.panic_on_drop();
        move |_: &Timers<()>, _| _ = &captured
    });
    let engine = engine.unwrap();
    let timers = engine.timers().clone();
    (0..10).for_each(|id| _ = timers.schedule(id, HOUR, ()).unwrap());
    assert_eq!(engine.shutdown().len(), 10);
    assert_eq!((drops.get(), timers.stats().panics()), (2, 2));
}

fn values_with_panicking_drops(drops: &Counter) -> impl Iterator<Item = OnDrop> {
    (0..30).map(|n| if n % 3 == 1 { drops.panic_on_drop() } else { drops.count_on_drop() })
}

fn drop_runs_all_destructors_when_some_panic<S: TimerBackend<OnDrop>>() {
    let (mut backend, drops) = (S::new(), Counter::default());
    values_with_panicking_drops(&drops)
        .for_each(|value| _ = backend.schedule_at_offset(HOUR, value));
    assert!(panics(|| drop(backend)));
    assert_eq!(drops.get(), 30);
}

#[test]
fn drop_engine_and_clear_wheel_run_all_destructors_when_some_panic() {
    let drops = Counter::default();
    let (engine, _) = spawn_forwarding_engine(manual_clock_builder(3).0);
    for (value, id) in values_with_panicking_drops(&drops).zip(0..) {
        engine.timers().schedule(id, HOUR, value).unwrap();
    }
    assert!(panics(|| drop(engine)));
    assert_eq!(drops.get(), 30);

    let mut backend = WheelBackend::new();
    values_with_panicking_drops(&drops)
        .for_each(|value| _ = backend.schedule_at_offset(HOUR, value));
    assert!(panics(|| backend.wheel.clear()));
    assert_eq!((drops.get(), backend.len()), (60, 0));
}

#[test]
fn drop_shard_releases_memory_when_destructor_panics() {
    let (mut backend, drops) = (<ShardedBackend<_>>::new(), Counter::default());
    backend.schedule_at_offset(HOUR, drops.panic_on_drop());
    (0..10 * SLOTS_PER_PAGE)
        .for_each(|_| _ = backend.schedule_at_offset(HOUR, drops.count_on_drop()));
    let peak = backend.timers.stats().bytes();
    assert!(panics(|| backend.shards.clear()));
    assert!(backend.timers.stats().bytes() < peak / 5);
}

#[test]
fn destructor_may_call_engine_during_drop() {
    let (mut backend, drops) = (<ShardedBackend<_>>::new(), Counter::default());
    for _ in 0..10 {
        let (timers, inner) = (backend.timers.clone(), drops.clone());
        let other = backend.schedule_at_offset(HOUR, drops.count_on_drop());
        let call_engine = move || {
            timers.cancel(other);
            assert!(timers.schedule(7, ms(1), inner.count_on_drop()).is_err());
            timers.stop();
        };
        backend.schedule_at_offset(HOUR, drops.count_on_drop_then(call_engine));
    }
    backend.shards.clear();
    assert_eq!((drops.get(), backend.len()), (30, 0));
}

#[test]
fn handler_may_schedule_reset_and_cancel_while_ring_is_full() {
    let (builder, clock) = manual_clock_builder(1);
    let engine = builder.ring_capacity(2).spawn(|timers, timer| {
        if timer.value {
            let keys = Vec::from_iter((0..100).map(|_| timers.schedule(7, HOUR, false).unwrap()));
            assert_eq!(timers.reset_many(&keys, ms(5)), 100);
            assert!(keys[..40].iter().all(|&key| timers.cancel(key).is_some()));
        }
    });
    let engine = engine.unwrap();
    engine.timers().schedule(7, ms(1), true).unwrap();
    let fired = [1, 4, 1].map(|step| {
        clock.advance(ms(step));
        engine.timers().stats().fired()
    });
    assert_eq!((fired, engine.timers().stats().panics()), ([1, 1, 61], 0));
}

/// All engines share one collector, so a pin held across user code would stall them all.
#[test]
fn page_release_proceeds_while_user_code_blocks() {
    let ((entered, has_entered), (resume, gate)) = (mpsc::channel(), mpsc::channel::<()>());
    let gate = Mutex::new(gate);
    let mut blocked = <ShardedBackend<u64>>::new();
    blocked.shards[0].wake_with(move || {
        entered.send(()).unwrap();
        _ = gate.lock().unwrap().recv();
    });
    let timers = blocked.timers.clone();
    let caller = std::thread::spawn(move || timers.schedule(7, ms(1), 1).unwrap());
    has_entered.recv().unwrap();

    let mut backend = <ShardedBackend<u64>>::new();
    (0..2 * SLOTS_PER_PAGE).for_each(|_| _ = backend.schedule_at_offset(ms(1), 1));
    let mut now = ms(1);
    wait_until("the released page's grace period is over", || {
        now += secs(5);
        backend.poll(now);
        backend.next_timeout(backend.at(now)).is_none()
    });
    drop(resume);
    caller.join().unwrap();
}
