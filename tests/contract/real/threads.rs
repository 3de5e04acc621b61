//! The threads that an engine spawns, and the threads that call it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread;

use shardwheel::{Builder, Heartbeats, ManualClock, Policy, Scheduler, ShardId, Timer, time};

use crate::support::{HOUR, ms, secs};

/// Spawns two shards. Returns the shard indices and thread names that `on_thread_start` has
/// recorded when `spawn` returns.
fn record_thread_starts<E>(
    builder: Builder,
    spawn: impl FnOnce(Builder) -> E,
) -> Vec<(usize, String)> {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = Arc::clone(&seen);
    let record_start = move |shard: ShardId| {
        log.lock().unwrap().push((shard.index(), thread::current().name().unwrap().to_owned()));
    };
    let _engine = spawn(builder.shards(2).on_thread_start(record_start));
    let mut seen = seen.lock().unwrap().clone();
    seen.sort();
    seen
}

#[test]
fn spawn_names_threads_by_layer_or_thread_name() {
    let plain = |builder: Builder| builder.spawn(|_, _: Timer<()>| ()).unwrap();
    let beats = |builder| Heartbeats::spawn(builder, Policy::dead_after(HOUR), |_, _| ()).unwrap();
    let names = |prefix| Vec::from_iter((0..2).map(|shard| (shard, format!("{prefix}-{shard}"))));
    assert_eq!(record_thread_starts(Builder::new(), plain), names("shardwheel"));
    assert_eq!(record_thread_starts(Builder::new(), beats), names("sw-heartbeat"));
    assert_eq!(record_thread_starts(Builder::new(), Scheduler::spawn), names("sw-scheduler"));
    assert_eq!(record_thread_starts(Builder::new(), time::Engine::spawn), names("sw-time"));
    assert_eq!(record_thread_starts(Builder::new().thread_name("leases"), plain), names("leases"));
}

#[test]
fn on_thread_start_panic_is_counted_and_loses_no_timer() {
    let clock = ManualClock::new();
    let builder = Builder::new().shards(1).clock(clock.clone()).on_thread_start(|_| panic!("hook"));
    let engine = builder.spawn(|_, _| ()).unwrap();
    engine.timers().schedule(0, ms(1), ()).unwrap();
    clock.advance(ms(1));
    assert_eq!((engine.timers().stats().panics(), engine.timers().stats().fired()), (1, 1));
}

/// Maintenance moves free slots while it scans for empty pages. That must not change `len`.
#[test]
fn len_is_exact_during_maintenance_after_many_threads() {
    let clock = ManualClock::new();
    let (timers, mut shards) = Builder::new().shards(4).clock(clock.clone()).build().unwrap();
    let (mut now, mut live) = (clock.now(), 0);
    for shard in &shards {
        // With a second page, every maintenance pass scans the pages.
        (0..8193).for_each(|_| _ = timers.schedule(shard.id(), HOUR * 100, ()).unwrap());
        live += 8193;
    }
    for _ in 0..20 {
        thread::scope(|scope| {
            for _ in 0..50 {
                scope.spawn(|| {
                    let keys = std::array::from_fn::<_, 40, _>(|id| {
                        timers.schedule(id as u64, HOUR * 100, ())
                    });
                    keys.into_iter().for_each(|key| _ = timers.cancel(key.unwrap()));
                });
            }
        });
        now += secs(3);
        let done = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                shards.iter_mut().for_each(|shard| assert!(shard.pop_expired(now).is_none()));
                done.store(true, Relaxed);
            });
            while !done.load(Relaxed) {
                assert_eq!(timers.len(), live);
            }
        });
    }
}
