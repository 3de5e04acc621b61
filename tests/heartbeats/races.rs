//! Calls that overlap on one watch, from real threads.

use std::collections::HashSet;
use std::mem::DropGuard;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::Instant;

use shardwheel::Liveness::Dead;
use shardwheel::{Builder, Policy};

use crate::support::{ms, secs};
use crate::{Fixture, TEST_TIMEOUT, enable_record_reads, spawn};

/// Runs `main` while another thread calls `step` in a loop.
fn run_with_background_loop<T>(mut step: impl FnMut() + Send, main: impl FnOnce() -> T) -> T {
    let (is_done, started) = (AtomicBool::new(false), Barrier::new(2));
    thread::scope(|scope| {
        scope.spawn(|| {
            started.wait();
            while !is_done.load(Relaxed) {
                step();
            }
        });
        let _finish = DropGuard::new(&is_done, |is_done| is_done.store(true, Relaxed));
        started.wait();
        main()
    })
}

#[test]
fn set_policy_never_affects_next_watch_in_reused_slot() {
    let mut fixture = Fixture::with_builder(Builder::new().shards(1), Policy::dead_after(secs(60)));
    let beats = fixture.beats.clone();
    enable_record_reads(&beats);
    let target = Mutex::new(beats.watch(0).unwrap());
    let change = || {
        let watch = *target.lock().unwrap();
        (0..8).for_each(|_| _ = beats.set_policy(watch, Policy::dead_after(secs(1))).unwrap());
    };
    let own = Policy::dead_after(secs(5));
    let successors: Vec<_> = run_with_background_loop(change, || {
        let replace = |id| {
            let old = *target.lock().unwrap();
            assert!(beats.unwatch(old));
            let successor = beats.watch_with(id, id, own).unwrap();
            *target.lock().unwrap() = beats.watch(0).unwrap();
            (id, successor)
        };
        (1..200_000).map(replace).collect()
    });
    assert!(beats.unwatch(*target.lock().unwrap()));
    assert_eq!(beats.len(), successors.len());

    fixture.advance(secs(1));
    assert!(successors.iter().all(|&(_, successor)| beats.beat(successor)));
    assert_eq!(fixture.advance(secs(5) - ms(1)), []);
    let deaths: HashSet<_> = successors.into_iter().map(|(id, watch)| Dead { id, watch }).collect();
    assert!(HashSet::from_iter(fixture.advance(ms(1))) == deaths);
}

#[test]
fn shutdown_returns_watch_during_set_policy() {
    let policy = Policy::dead_after(secs(60));
    for _ in 0..30 {
        let mut fixture = Fixture::with_builder(Builder::new().shards(1), policy);
        let (engine, _events) = spawn(Builder::new().shards(1), policy);
        let both = [fixture.beats.clone(), engine.heartbeats().clone()];
        both.iter().for_each(enable_record_reads);
        let watches = both.each_ref().map(|beats| beats.watch(7).unwrap());
        let change =
            |n: usize| _ = both[n].set_policy(watches[n], Policy::dead_after(secs(61))).unwrap();
        assert_eq!(
            run_with_background_loop(|| change(0), || fixture.shards.remove(0).shutdown()),
            [(7, watches[0])]
        );
        assert_eq!(run_with_background_loop(|| change(1), || engine.shutdown()), [(7, watches[1])]);
    }
}

#[test]
fn beat_many_does_not_undo_later_beat() {
    let mut fixture = Fixture::new(Policy::dead_after(secs(60)));
    let beats = fixture.beats.clone();
    for _ in 0..20 {
        let watch = beats.watch(7).unwrap();
        let batch = vec![watch; 100_000];
        let is_beating = Mutex::new(true);
        let beat_in_batches = || {
            if *is_beating.lock().unwrap() {
                beats.beat_many(&batch);
            }
        };
        run_with_background_loop(beat_in_batches, || {
            thread::sleep(ms(1));
            *is_beating.lock().unwrap() = false;
            fixture.clock.advance(secs(10));
            assert!(beats.beat(watch));
        });
        fixture.assert_event_after(secs(60), Dead { id: 7, watch });
    }
}

#[test]
fn watch_ends_once_and_never_early() {
    const TIMEOUT: std::time::Duration = ms(2);
    let policy = Policy::dead_after(TIMEOUT).ping_after(ms(1));
    let builder = Builder::new().shards(2).tick(ms(1) / 10).forgive_stalls(false);
    let (engine, events) = spawn(builder, policy);
    let beats = engine.heartbeats();
    let mut random = fastrand::Rng::with_seed(1);
    // Each watch with the time of its last beat, or `None` after `unwatch`.
    let mut watches = Vec::new();
    for id in 0..100_000 {
        let now = Instant::now();
        watches.push((beats.watch(id as u64).unwrap(), Some(now)));
        let back = random.usize(..1 << 14) >> random.u32(..8);
        let (watch, last_beat) = &mut watches[usize::saturating_sub(id, back)];
        match random.u8(..3) {
            0 if beats.unwatch(*watch) => *last_beat = None,
            1 if beats.beat(*watch) => *last_beat = Some(now),
            2 if beats.set_policy(*watch, policy).unwrap() => *last_beat = Some(now),
            _ => {}
        }
    }
    let mut deaths = watches.iter().filter(|(_, last_beat)| last_beat.is_some()).count();
    assert!(0 < deaths && deaths < watches.len());
    while deaths > 0 {
        if let (Dead { id, watch }, expired_at) = events.recv_timeout(TEST_TIMEOUT).unwrap() {
            let (watched, last_beat) = &mut watches[id as usize];
            assert_eq!(watch, *watched);
            assert!(expired_at >= last_beat.take().expect("the watch had already ended") + TIMEOUT);
            deaths -= 1;
        }
    }
    assert_eq!(engine.shutdown(), []);
    assert!(!events.iter().any(|(event, _)| matches!(event, Dead { .. })));
}
