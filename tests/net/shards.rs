//! `Shard::poll` with other threads, and on a manual clock.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use mio::{Events, Poll, Token, Waker};
use shardwheel::{Builder, Heartbeats, Key, Liveness, ManualClock, Policy, Shard, Timers};

use crate::{HOUR, MAX_LATENESS, ms};

struct Worker {
    shard: Shard<u32>,
    poll: Poll,
    events: Events,
    wake_count: Arc<AtomicUsize>,
}

impl Worker {
    fn new(builder: Builder) -> (Timers<u32>, Self) {
        let (timers, mut shards) = builder.shards(1).build().unwrap();
        let (mut shard, poll) = (shards.remove(0), Poll::new().unwrap());
        let waker = Waker::new(poll.registry(), Token(0)).unwrap();
        let wake_count = Arc::new(AtomicUsize::new(0));
        let count = Arc::clone(&wake_count);
        shard.wake_with(move || {
            count.fetch_add(1, Relaxed);
            waker.wake().unwrap();
        });
        (timers, Self { shard, poll, events: Events::with_capacity(8), wake_count })
    }

    fn poll(&mut self, bound: Duration) {
        self.shard.poll(&mut self.poll, &mut self.events, Some(bound)).unwrap();
    }

    /// Polls until a timer fires, and returns its value. Panics after `MAX_LATENESS`.
    fn next_fired(&mut self, timers: &Timers<u32>) -> u32 {
        let started_at = Instant::now();
        loop {
            self.poll(MAX_LATENESS);
            assert!(started_at.elapsed() < MAX_LATENESS, "no timer fired within MAX_LATENESS");
            if let Some(timer) = self.shard.pop_expired(timers.now()) {
                return timer.value;
            }
        }
    }

    /// Calls `next_timeout` to announce a sleep, and returns how often `act` then calls the waker.
    fn count_wakes(&mut self, timers: &Timers<u32>, act: impl FnOnce()) -> usize {
        self.shard.next_timeout(timers.now());
        self.wake_count.store(0, Relaxed);
        act();
        self.wake_count.load(Relaxed)
    }
}

fn schedule(timers: &Timers<u32>, delay: Duration, value: u32) -> Key {
    timers.schedule(0, delay, value).unwrap()
}

#[test]
fn reset_and_expire_from_another_thread_wake_polling_worker() {
    let (timers, mut worker) = Worker::new(Builder::new());
    let changes: [fn(&Timers<u32>, Key) -> bool; 2] =
        [|timers, key| timers.reset(key, ms(5)), Timers::expire];
    for change in changes {
        let key = schedule(&timers, HOUR, 7);
        thread::scope(|scope| {
            scope.spawn(|| {
                sleep(ms(30));
                assert!(change(&timers, key));
            });
            assert_eq!(worker.next_fired(&timers), 7);
        });
    }
}

#[test]
fn wake_with_is_called_once_and_only_for_urgent_changes() {
    let on_manual_clock = || Builder::new().clock(ManualClock::new());
    let (timers, mut worker) = Worker::new(on_manual_clock().ring_capacity(1 << 20));
    let keys = [0, 1, 2].map(|n| schedule(&timers, HOUR, n));
    let later = || assert!(timers.reset(keys[0], 2 * HOUR));
    assert_eq!(worker.count_wakes(&timers, later), 0);
    assert_eq!(worker.count_wakes(&timers, || assert!(timers.cancel(keys[1]).is_some())), 0);
    let earlier = || (1..50).rev().for_each(|secs| assert!(timers.reset(keys[2], secs * ms(1000))));
    assert_eq!(worker.count_wakes(&timers, earlier), 1);

    let add = |timers, count| (0..count).for_each(|n| _ = schedule(timers, 2 * HOUR, n));
    assert_eq!(worker.count_wakes(&timers, || add(&timers, 100)), 0);
    assert_eq!(
        worker.count_wakes(&timers, || add(&timers, 50_000)),
        1,
        "slab growth must wake once"
    );

    let (small_ring, mut worker) = Worker::new(on_manual_clock().ring_capacity(8));
    schedule(&small_ring, HOUR, 0);
    assert_eq!(
        worker.count_wakes(&small_ring, || add(&small_ring, 100)),
        1,
        "a full ring must wake once"
    );
}

#[test]
fn schedule_between_polls_does_not_wake_worker() {
    let (timers, mut worker) = Worker::new(Builder::new());
    worker.poll(Duration::ZERO);
    schedule(&timers, ms(5), 7);
    assert_eq!(worker.next_fired(&timers), 7);
    assert_eq!(worker.wake_count.load(Relaxed), 0);
}

#[test]
fn poll_timeout_counts_as_wakeup() {
    let (timers, mut worker) = Worker::new(Builder::new());
    worker.poll(Duration::ZERO);
    schedule(&timers, ms(300), 7);
    assert_eq!(worker.next_fired(&timers), 7);
    assert!(timers.stats().wakeups() > 0);
}

#[test]
fn stop_between_polls_interrupts_next_poll() {
    let (timers, mut worker) = Worker::new(Builder::new());
    worker.poll(Duration::ZERO);
    timers.stop();
    let started_at = Instant::now();
    worker.poll(MAX_LATENESS);
    assert!(started_at.elapsed() < MAX_LATENESS);
}

#[test]
fn poll_uses_manual_clock_for_deadlines_and_real_clock_for_bound() {
    let clock = ManualClock::new();
    let (timers, mut worker) = Worker::new(Builder::new().clock(clock.clone()));
    worker.poll(Duration::ZERO);
    schedule(&timers, ms(2), 1);
    schedule(&timers, HOUR, 2);
    worker.poll(ms(20));
    assert!(worker.shard.pop_expired(timers.now()).is_none());

    clock.advance(ms(2));
    assert!(
        worker.shard.pop_expired(timers.now()).is_none(),
        "the timer must be deferred until the next poll"
    );
    assert_eq!(worker.next_fired(&timers), 1);
    thread::scope(|scope| {
        scope.spawn(|| {
            sleep(ms(30));
            clock.advance(HOUR);
        });
        assert_eq!(worker.next_fired(&timers), 2);
    });
}

#[test]
fn expire_is_not_deferred_and_next_timeout_ends_deferral() {
    let clock = ManualClock::new();
    let (timers, mut worker) = Worker::new(Builder::new().clock(clock.clone()));
    let keys = [0, 1].map(|n| schedule(&timers, ms(10), n));
    worker.poll(Duration::ZERO);
    clock.advance(HOUR);
    timers.expire(keys[1]);
    let pop = |worker: &mut Worker| worker.shard.pop_expired(clock.now()).map(|timer| timer.value);
    assert_eq!([pop(&mut worker), pop(&mut worker)], [Some(1), None]);
    assert_eq!(worker.shard.next_timeout(clock.now()), Some(Duration::ZERO));
    assert_eq!(pop(&mut worker), Some(0));
}

#[test]
fn poll_defers_heartbeat_expiry_until_next_poll() {
    let clock = ManualClock::new();
    let builder = Builder::new().shards(1).clock(clock.clone());
    let (beats, mut shards) = Heartbeats::build(builder, Policy::dead_after(ms(10))).unwrap();
    let (mut poll, mut events) = (Poll::new().unwrap(), Events::with_capacity(8));
    let watch = beats.watch(7).unwrap();
    shards[0].poll(&mut poll, &mut events, Some(Duration::ZERO)).unwrap();
    clock.advance(ms(10));
    assert_eq!(shards[0].pop_event(clock.now()), None);
    shards[0].poll(&mut poll, &mut events, Some(MAX_LATENESS)).unwrap();
    assert_eq!(shards[0].pop_event(clock.now()), Some(Liveness::Dead { id: 7, watch }));
}
