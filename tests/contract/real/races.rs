//! Threads that race with each other and with the shards.

use std::sync::{Barrier, mpsc};
use std::thread;
use std::time::Instant;

use shardwheel::{Key, Reason, Timer, Timers};

use super::unpinned_builder;
use crate::spawn_forwarding_engine;
use crate::support::values::Counter;
use crate::support::{HOUR, TEST_TIMEOUT, micros, ms, wait_until};

const TIMER_COUNT: u64 = 100_000;

/// Runs `work` on `count` threads concurrently, and concatenates their results.
fn run_concurrently<R: Send>(count: u64, work: impl Fn(u64) -> Vec<R> + Sync) -> Vec<R> {
    let (start, work) = (&Barrier::new(count as usize), &work);
    thread::scope(|scope| {
        let run = |n| move || (start.wait(), work(n)).1;
        let threads = Vec::from_iter((0..count).map(|n| scope.spawn(run(n))));
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    })
}

/// Schedules 1 ms timers in batches. Two threads call `act` on each batch, 0 to 2 ms later.
fn race_with_firing(timers: &Timers<u64>, act: impl Fn(Key) -> Option<u64> + Sync) -> Vec<u64> {
    let batches = (0..TIMER_COUNT).step_by(1000).zip(0..).flat_map(|(first, batch)| {
        let schedule_timer = |id| timers.schedule(id, ms(1), id).unwrap();
        let keys = Vec::from_iter((first..first + 1000).map(schedule_timer));
        thread::sleep(micros(batch % 20 * 100));
        run_concurrently(2, |_| keys.iter().filter_map(|&key| act(key)).collect())
    });
    batches.collect()
}

#[track_caller]
fn assert_each_once(mut values: Vec<u64>, count: u64) {
    values.sort();
    assert!(values.iter().copied().eq(0..count), "{} completions for {count} timers", values.len());
}

#[test]
fn cancel_racing_with_cancel_and_expiry_has_one_winner() {
    let (engine, fired) = spawn_forwarding_engine(unpinned_builder(2));
    let mut ended = race_with_firing(engine.timers(), |key| engine.timers().cancel(key));
    assert!(engine.shutdown().is_empty());
    ended.extend(fired.iter().map(|timer| timer.value));
    assert_each_once(ended, TIMER_COUNT);
}

#[test]
fn reset_racing_with_expiry_succeeds_or_timer_fires_once() {
    let (engine, fired) = spawn_forwarding_engine(unpinned_builder(2));
    let timers = engine.timers();
    let moved = race_with_firing(timers, |key| timers.reset(key, HOUR).then_some(0)).len();
    let mut ended = Vec::from_iter(engine.shutdown().iter().map(|timer| timer.value));
    assert_eq!(moved, 2 * ended.len(), "both resets of a timer succeed, or neither");
    ended.extend(fired.iter().map(|timer| timer.value));
    assert_each_once(ended, TIMER_COUNT);
}

#[test]
fn schedule_from_racing_threads_accepts_exactly_max_timers() {
    let (timers, _shards) = unpinned_builder(3).max_timers(30_000).build().unwrap();
    let fill = |_| (0..).map_while(|id| timers.schedule(id, HOUR, ()).ok()).collect();
    assert_eq!((run_concurrently(4, fill).len(), timers.len()), (30_000, 30_000));
}

#[test]
fn cancel_and_engine_drop_run_destructors_immediately() {
    let ((engine, _), drops) = (spawn_forwarding_engine(unpinned_builder(2)), Counter::default());
    let timers = engine.timers().clone();
    let kept = run_concurrently(4, |_| {
        let keys = (0..20_000).map(|id| timers.schedule(id, HOUR, drops.count_on_drop()).unwrap());
        let mut keys = Vec::from_iter(keys);
        keys.drain(100..).for_each(|key| drop(timers.cancel(key)));
        keys
    });
    assert_eq!(drops.get(), 80_000 - kept.len());
    drop(engine);
    assert_eq!(drops.get(), 80_000);
}

#[test]
fn schedule_flood_has_bounded_memory_exact_counts_and_no_starvation() {
    let (first_fired, cancelled, accepted) = <(Counter, Counter, Counter)>::default();
    let counters = (first_fired.clone(), cancelled.clone(), accepted.clone());
    let handler = move |timers: &Timers<bool>, timer: Timer<bool>| {
        let (first_fired, cancelled, accepted) = &counters;
        if timer.value {
            first_fired.add();
        } else if let Ok(key) = timers.schedule(7, HOUR, false) {
            accepted.add();
            assert!(timers.reset(key, ms(10)) && timers.cancel(key).is_some());
            cancelled.add();
        }
    };
    let engine = unpinned_builder(1).ring_capacity(1024).max_timers(10_000).spawn(handler).unwrap();
    let (timers, started_at) = (engine.timers().clone(), Instant::now());
    timers.schedule(7, ms(100), true).unwrap();
    let sizes = run_concurrently(2, |_| {
        while first_fired.get() == 0 {
            assert!(started_at.elapsed() < TEST_TIMEOUT, "the first timer is starved");
            match timers.schedule(7, ms(10), false) {
                Ok(_) => _ = accepted.add(),
                Err(refusal) => assert_eq!(refusal.reason(), Reason::Full),
            }
        }
        vec![timers.stats().bytes()]
    });
    assert!(sizes.iter().all(|&bytes| bytes < 2 << 20), "{sizes:?}");
    wait_until("the flood has drained", || timers.is_empty());
    assert!(engine.shutdown().is_empty());
    let stats = timers.stats();
    assert_eq!(accepted.get() + 1, stats.fired() as usize + cancelled.get());
    assert_eq!(stats.panics(), 0);
}

#[test]
fn schedule_during_shutdown_is_rejected_or_completes_once() {
    for round in 0..100 {
        let (engine, fired) =
            spawn_forwarding_engine(unpinned_builder(2).ring_capacity(8).tick(micros(10)));
        let (timers, (started, has_started)) = (engine.timers().clone(), mpsc::channel());
        let producer = thread::spawn(move || {
            let refused = (0..).find_map(|id| {
                if id == round {
                    started.send(()).unwrap();
                }
                timers.schedule(id, [ms(0), HOUR][id as usize % 2], id).err()
            });
            refused.map(|refusal| (refusal.reason(), refusal.into_inner())).unwrap()
        });
        has_started.recv().unwrap();
        let ended = engine.shutdown().into_iter().chain(fired).map(|timer| timer.value).collect();
        let (reason, accepted) = producer.join().unwrap();
        assert_eq!(reason, Reason::Stopped);
        assert_each_once(ended, accepted);
    }
}

#[test]
fn schedule_works_in_thread_local_destructor() {
    thread_local!(static EXIT_GUARD: std::cell::OnceCell<crate::support::values::OnDrop> = const {
        std::cell::OnceCell::new()
    });
    let (engine, fired) = spawn_forwarding_engine(unpinned_builder(1));
    let [timers, late] = [(); 2].map(|()| engine.timers().clone());
    let exiting_thread = thread::spawn(move || {
        let schedule_timer = move || _ = late.schedule(7, ms(0), "late").unwrap();
        EXIT_GUARD.with(|cell| _ = cell.set(Counter::default().count_on_drop_then(schedule_timer)));
        // The engine's thread-locals are initialized second, so they are destroyed first.
        timers.schedule(7, HOUR, "early").unwrap();
        thread::sleep(ms(10));
    });
    exiting_thread.join().unwrap();
    assert_eq!(fired.recv_timeout(TEST_TIMEOUT).unwrap().value, "late");
}
