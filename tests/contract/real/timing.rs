//! Engine threads on the real clock.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use shardwheel::{Timer, Timers};

use super::unpinned_builder;
use crate::spawn_forwarding_engine;
use crate::support::values::Counter;
use crate::support::{HOUR, TEST_TIMEOUT, micros, ms, secs, wait_until};

/// The smallest tick adds the least rounding, and rapid calls share one cached clock reading.
#[test]
fn schedule_and_reset_count_delay_from_no_earlier_than_call() {
    let (timers, _shards) = unpinned_builder(1).tick(micros(10)).build().unwrap();
    for n in 0..30_000 {
        let (before, delay) = (Instant::now(), Duration::from_nanos(n));
        let key = timers.schedule(7, delay, ()).unwrap();
        let (armed, between) = (timers.deadline(key).unwrap(), Instant::now());
        assert!(timers.reset(key, delay));
        let (moved, after) = (timers.deadline(key).unwrap(), Instant::now());
        assert!(before + delay <= armed && between + delay <= moved);
        assert!(
            moved <= after + delay + micros(20),
            "lateness exceeds one tick plus 10 µs for the cached clock"
        );
        timers.cancel(key);
    }
}

#[test]
fn expiry_is_never_early() {
    let (early, mut rng) = (Counter::default(), Rng::with_seed(1));
    let counter = early.clone();
    let engine = unpinned_builder(2).tick(micros(10)).spawn(move |_, timer: Timer<Instant>| {
        if Instant::now() < timer.deadline || timer.deadline < timer.value {
            counter.add();
        }
    });
    let engine = engine.unwrap();
    for id in 0..50_000 {
        let delay = Duration::from_nanos(rng.u64(..3_000_000));
        engine.timers().schedule(id, delay, Instant::now() + delay).unwrap();
    }
    wait_until("all have fired", || engine.timers().is_empty());
    drop(engine);
    assert_eq!(early.get(), 0);
}

#[test]
fn schedule_never_loses_wakeup() {
    let mut rng = Rng::with_seed(1);
    for distant_timers in [0, 1] {
        let (engine, fired) = spawn_forwarding_engine(unpinned_builder(1).tick(micros(10)));
        (0..distant_timers).for_each(|_| _ = engine.timers().schedule(7, HOUR, ()).unwrap());
        for round in 0..500 {
            let delay = micros(if round % 10 == 0 { rng.u64(..2000) } else { 0 });
            let key = engine.timers().schedule(7, delay, ()).unwrap();
            assert_eq!(fired.recv_timeout(TEST_TIMEOUT).unwrap().key, key);
        }
    }
}

#[test]
fn schedule_wakes_shard_whose_handler_parks() {
    let (sender, fired) = mpsc::channel();
    let engine = unpinned_builder(1).spawn(move |_, _| {
        sender.send(()).unwrap();
        thread::park_timeout(ms(2));
    });
    let engine = engine.unwrap();
    for _ in 0..50 {
        engine.timers().schedule(7, ms(0), ()).unwrap();
        fired.recv_timeout(TEST_TIMEOUT).unwrap();
    }
}

#[test]
fn reset_to_earlier_wakes_sleeping_shard() {
    let (engine, fired) = spawn_forwarding_engine(unpinned_builder(1));
    for first in [HOUR, Duration::MAX] {
        let key = engine.timers().schedule(7, first, ()).unwrap();
        thread::sleep(ms(20));
        let before = Instant::now();
        assert!(engine.timers().reset(key, ms(15)));
        assert_eq!(fired.recv_timeout(TEST_TIMEOUT).unwrap().key, key);
        assert!(before.elapsed() >= ms(15));
    }
    assert!(engine.shutdown().is_empty() && fired.iter().count() == 0);
}

#[test]
fn handler_that_blocks_delays_only_its_own_shard() {
    let (sender, fired) = mpsc::channel();
    let engine =
        unpinned_builder(2).spawn(move |_, timer: Timer<(u64, Option<mpsc::Receiver<()>>)>| {
            let (number, gate) = timer.value;
            sender.send(number).unwrap();
            gate.map(|gate| gate.recv_timeout(2 * TEST_TIMEOUT));
        });
    let engine = engine.unwrap();
    let (timers, next) = (engine.timers(), || fired.recv_timeout(TEST_TIMEOUT).unwrap());
    let [slow, other] = [0, 1].map(|index| timers.shards().nth(index).unwrap());
    let (resume, gate) = mpsc::channel();
    timers.schedule(slow, ms(0), (0, Some(gate))).unwrap();
    assert_eq!(next(), 0);

    let now = Instant::now();
    for number in [3, 1, 2] {
        let key = timers.schedule(slow, HOUR, (number, None)).unwrap();
        assert!(timers.reset_at(key, now + ms(5 * number)));
    }
    timers.schedule(other, ms(30), (99, None)).unwrap();
    assert_eq!(next(), 99);
    drop(resume);
    assert_eq!([next(), next(), next()], [1, 2, 3]);
}

#[test]
fn schedule_loop_with_zero_delay_starves_neither_timers_nor_shutdown() {
    let (sender, fired) = mpsc::channel();
    let handler = move |timers: &Timers<bool>, timer: Timer<bool>| match timer.value {
        true => drop(timers.schedule(7, ms(0), true)),
        false => sender.send(()).unwrap(),
    };
    let engine = unpinned_builder(1).tick(micros(10)).spawn(handler).unwrap();
    (0..100).for_each(|_| _ = engine.timers().schedule(7, ms(0), true).unwrap());
    engine.timers().schedule(7, ms(30), false).unwrap();
    fired.recv_timeout(TEST_TIMEOUT).unwrap();
    assert!(engine.shutdown().len() >= 99, "one may have been in the handler");
}

#[test]
fn wakeups_of_engine_scale_with_expiries_not_ticks() {
    let (engine, fired) = spawn_forwarding_engine(unpinned_builder(1).tick(micros(10)));
    let wakeups = || engine.timers().stats().wakeups();
    thread::sleep(ms(200));
    assert!(wakeups() <= 1, "{} wake-ups with no timer", wakeups());

    for (delay, rounds) in [(secs(1) / 2, 1), (micros(900), 100)] {
        let before = wakeups();
        for _ in 0..rounds {
            engine.timers().schedule(7, delay, ()).unwrap();
            fired.recv_timeout(TEST_TIMEOUT).unwrap();
        }
        assert!(wakeups() - before <= 3 * rounds + 1, "{} for {rounds}", wakeups() - before);
    }
}
