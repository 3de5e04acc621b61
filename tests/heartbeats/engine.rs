//! `HeartbeatEngine` threads, and user-driven event loops on the real clock.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Instant;

use shardwheel::Liveness::{Dead, Ping};
use shardwheel::{Builder, HeartbeatEngine, Heartbeats, ManualClock, Policy, Reason};

use crate::support::{ms, secs};
use crate::{PING_30_DEAD_60, TEST_TIMEOUT, spawn};

fn manual_clock_builder() -> (ManualClock, Builder) {
    let clock = ManualClock::new();
    (clock.clone(), Builder::new().shards(2).clock(clock))
}

#[test]
fn handler_may_beat_expire_and_watch() {
    let (clock, builder) = manual_clock_builder();
    let (sender, deaths) = mpsc::channel();
    let handler = move |beats: &Heartbeats, event| match event {
        Ping { id: 0, watch } => assert!(beats.beat(watch)),
        Ping { watch, .. } => assert!(beats.expire(watch)),
        Dead { id, watch } => {
            assert!(!beats.beat(watch));
            beats.watch(id + 1).unwrap();
            sender.send(id).unwrap();
        }
    };
    let engine = Heartbeats::spawn(builder, PING_30_DEAD_60, handler).unwrap();
    (0..2).for_each(|id| _ = engine.heartbeats().watch(id).unwrap());
    (0..3).for_each(|_| clock.advance(secs(30)));
    assert_eq!(Vec::from_iter(deaths.try_iter()), [1, 2, 3]);
    assert_eq!(engine.heartbeats().stats().panics(), 0);
}

#[test]
fn handler_panic_loses_no_other_event() {
    let (clock, builder) = manual_clock_builder();
    let (sender, events) = mpsc::channel();
    let handler = move |_: &Heartbeats, event| {
        sender.send(event).unwrap();
        assert!(!matches!(event, Ping { id: 1, .. } | Dead { id: 1, .. }), "on purpose");
    };
    let engine = Heartbeats::spawn(builder.shards(1), PING_30_DEAD_60, handler).unwrap();
    let watches = [0, 1, 2].map(|id| (id, engine.heartbeats().watch(id).unwrap()));
    for expected in [|(id, watch)| Ping { id, watch }, |(id, watch)| Dead { id, watch }] {
        clock.advance(secs(30));
        assert_eq!(HashSet::from_iter(events.try_iter()), HashSet::from(watches.map(expected)));
    }
    let stats = engine.heartbeats().stats();
    assert_eq!((stats.panics(), stats.fired(), stats.pending()), (2, 6, 0));
}

#[test]
fn shutdown_returns_pinged_and_unpinged_watches() {
    let (clock, builder) = manual_clock_builder();
    let (engine, events) = spawn(builder, PING_30_DEAD_60);
    let beats = engine.heartbeats().clone();
    let [pinged, unwatched] = [1, 2].map(|id| beats.watch(id).unwrap());
    assert!(beats.unwatch(unwatched));
    clock.advance(secs(30));
    let fresh = beats.watch(3).unwrap();

    assert_eq!(HashSet::from_iter(engine.shutdown()), HashSet::from([(1, pinged), (3, fresh)]));
    assert_eq!(events.iter().count(), 1);
    assert!(beats.is_stopped() && beats.is_empty());
    assert!(!beats.beat(fresh) && !beats.unwatch(pinged));
    assert_eq!(beats.watch(4).unwrap_err().reason(), Reason::Stopped);
}

#[test]
fn drop_engine_stops_it() {
    let (engine, events) = spawn(Builder::new(), PING_30_DEAD_60);
    let beats = engine.heartbeats().clone();
    let watch = beats.watch(7).unwrap();
    drop(engine);
    assert!(beats.is_stopped() && !beats.beat(watch));
    assert_eq!(events.try_recv(), Err(mpsc::TryRecvError::Disconnected));
}

#[test]
fn shutdown_works_from_handler() {
    let (clock, builder) = manual_clock_builder();
    let (sender, returned) = mpsc::channel();
    let owner = Arc::new(Mutex::new(None::<HeartbeatEngine>));
    let owner_clone = Arc::clone(&owner);
    let engine = Heartbeats::spawn(builder, PING_30_DEAD_60, move |_, _| {
        sender.send(owner_clone.lock().unwrap().take().unwrap().shutdown()).unwrap();
    });
    let watch = owner.lock().unwrap().insert(engine.unwrap()).heartbeats().watch(7).unwrap();
    clock.advance(secs(30));
    assert_eq!(returned.recv_timeout(TEST_TIMEOUT), Ok(vec![(7, watch)]));
}

#[test]
fn advance_of_manual_clock_is_not_stall() {
    let (clock, builder) = manual_clock_builder();
    let (engine, events) = spawn(builder, Policy::dead_after(ms(100)));
    for jump in [ms(100), secs(1), secs(86_400)] {
        let watch = engine.heartbeats().watch(7).unwrap();
        thread::sleep(ms(50));
        clock.advance(jump);
        assert_eq!(events.try_recv(), Ok((Dead { id: 7, watch }, clock.now())));
    }
}

#[test]
fn ping_handler_delay_does_not_shorten_response_timeout() {
    let (sender, events) = mpsc::channel();
    let builder = Builder::new().shards(1).forgive_stalls(false);
    let policy = Policy::dead_after(ms(110)).ping_after(ms(10));
    let engine = Heartbeats::spawn(builder, policy, move |_, event| {
        if let Ping { .. } = event {
            thread::sleep(ms(150));
        }
        sender.send(Instant::now()).unwrap();
    });
    engine.as_ref().unwrap().heartbeats().watch(7).unwrap();
    let [pinged, expired_at] = [(); 2].map(|()| events.recv_timeout(TEST_TIMEOUT).unwrap());
    assert!(
        expired_at - pinged >= ms(100),
        "the response timeout was only {:?}",
        expired_at - pinged
    );
}

#[test]
fn stall_detection_wakes_few_times_per_timeout_and_never_when_idle() {
    let (engine, events) = spawn(Builder::new().shards(1), Policy::dead_after(ms(800)));
    let (beats, start) = (engine.heartbeats(), Instant::now());
    beats.watch(7).unwrap();
    let (_, expired_at) = events.recv_timeout(TEST_TIMEOUT).unwrap();
    assert!(expired_at >= start + ms(800));
    let wakeups = beats.stats().wakeups();
    // If the machine stalls, the timeout is deferred. It is then retried up to 4 times a millisecond
    // at first, and every 5 ms after 40 retries.
    let deferral_millis = (expired_at - start - ms(800)).as_millis() as u64;
    let retry_count = (4 * deferral_millis).min(40) + deferral_millis / 5;
    assert!(wakeups < 45 + retry_count, "{wakeups} wake-ups, deferred for {deferral_millis} ms");
    thread::sleep(ms(300));
    assert_eq!(beats.stats().wakeups(), wakeups);
}

#[test]
fn watch_wakes_sleeping_loop() {
    let policy = Policy::dead_after(ms(30));
    let (beats, mut shards) = Heartbeats::build(Builder::new().shards(1), policy).unwrap();
    let (shard, (waker, woken)) = (&mut shards[0], mpsc::channel());
    shard.wake_with(move || _ = waker.send(()));
    assert_eq!(shard.next_timeout(beats.now()), None);

    let start = Instant::now();
    let watch = beats.watch(7).unwrap();
    assert_eq!(woken.try_recv(), Ok(()));
    let event = loop {
        match shard.pop_event(beats.now()) {
            Some(event) => break event,
            None => thread::sleep(shard.next_timeout(beats.now()).unwrap()),
        }
    };
    assert_eq!(event, Dead { id: 7, watch });
    assert!(start.elapsed() >= ms(30));
}

#[test]
fn stall_in_every_iteration_expires_only_silent_peer() {
    for (forgive, expected_iterations) in [(true, 2..=6), (false, 1..=1)] {
        let builder = Builder::new().shards(1).forgive_stalls(forgive);
        let (beats, mut shards) = Heartbeats::build(builder, Policy::dead_after(ms(100))).unwrap();
        let shard = &mut shards[0];
        let [live, silent] = [0, 1].map(|id| beats.watch(id).unwrap());
        let reaped_in = (1..=20).find(|_| {
            shard.next_timeout(beats.now());
            thread::sleep(ms(130));
            let now = beats.now();
            assert!(beats.beat(live));
            let event = shard.pop_event(now);
            event.inspect(|&event| assert_eq!(event, Dead { id: 1, watch: silent })).is_some()
        });
        assert!(
            reaped_in.is_some_and(|iteration| expected_iterations.contains(&iteration)),
            "expired in iteration {reaped_in:?}"
        );
    }
}

#[test]
fn spawn_with_creates_one_handler_per_shard_and_drain_returns_remainder() {
    let (clock, builder) = manual_clock_builder();
    let (sender, events) = mpsc::channel();
    let engine = Heartbeats::spawn_with(builder, Policy::dead_after(secs(1)), |shard| {
        let sender = sender.clone();
        move |_: &Heartbeats, event| sender.send((shard, event)).unwrap()
    });
    let engine = engine.unwrap();
    let watch = |id| (id, engine.heartbeats().watch(id).unwrap());
    let dead: Vec<_> = (0..20).map(watch).collect();
    clock.advance(secs(1));
    let expected = dead.into_iter().map(|(id, watch)| (watch.shard(), Dead { id, watch }));
    assert_eq!(events.try_iter().collect::<HashSet<_>>(), expected.collect());

    let watched: HashSet<_> = (20..40).map(watch).collect();
    assert_eq!(HashSet::from_iter(engine.drain()), watched);
}
