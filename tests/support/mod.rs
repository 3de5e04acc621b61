//! Shared helpers. `TimerBackend` wraps `Wheel` and `Timers`, so that a contract test runs on both.

#![allow(dead_code, unused_imports, unused_macros, reason = "each test file uses its own part")]

pub mod process;
pub mod values;

use std::time::{Duration, Instant};

use shardwheel::{Builder, Key, ManualClock, Shard, Timer, Timers, Wheel};

pub const fn ms(n: u64) -> Duration {
    Duration::from_millis(n)
}

pub const fn secs(n: u64) -> Duration {
    Duration::from_secs(n)
}

pub const fn micros(n: u64) -> Duration {
    Duration::from_micros(n)
}

pub const HOUR: Duration = secs(3600);
pub const YEAR: Duration = secs(31_557_600);

/// The number of timer slots in one slab page.
pub const SLOTS_PER_PAGE: usize = 8192;

/// Generates a `#[test]` for each generic function and backend: `wheel::name`, `timers::name` and
/// `tiny_ring::name`.
macro_rules! test_each_backend {
    ($($test:ident),* $(,)?) => {
        test_each_backend!(@ wheel: $crate::support::WheelBackend<_>; $($test)*);
        test_each_backend!(@ timers: $crate::support::ShardedBackend<_>; $($test)*);
        test_each_backend!(@ tiny_ring: $crate::support::ShardedBackend<_, 1, 2>; $($test)*);
    };
    (@ $module:ident: $backend:ty; $($test:ident)*) => {
        mod $module {$(
            #[test]
            fn $test() {
                super::$test::<$backend>();
            }
        )*}
    };
}
pub(crate) use test_each_backend;

pub trait TimerBackend<T>: Sized {
    fn with_tick(tick: Duration) -> Self;
    fn start(&self) -> Instant;
    fn schedule_at(&mut self, deadline: Instant, value: T) -> Key;
    fn reset_at(&mut self, key: Key, deadline: Instant) -> bool;
    fn cancel(&mut self, key: Key) -> Option<T>;
    fn set(&mut self, key: &mut Option<Key>, deadline: Option<Instant>, value: impl FnOnce() -> T);
    fn deadline(&self, key: Key) -> Option<Instant>;
    fn next_timeout(&mut self, now: Instant) -> Option<Duration>;
    fn len(&self) -> usize;
    fn shard_count(&self) -> usize;
    fn pop_from(&mut self, shard: usize, now: Instant) -> Option<Timer<T>>;

    fn new() -> Self {
        Self::with_tick(ms(1))
    }

    /// Pops every timer that is due at `now`, in shard order.
    fn pop_all(&mut self, now: Instant) -> Vec<Timer<T>> {
        let mut fired = Vec::new();
        for shard in 0..self.shard_count() {
            fired.extend(std::iter::from_fn(|| self.pop_from(shard, now)));
        }
        fired
    }

    fn at(&self, time: Duration) -> Instant {
        shardwheel::after(self.start(), time)
    }

    /// Schedules `value` for the deadline `start() + time`.
    fn schedule_at_offset(&mut self, time: Duration, value: T) -> Key {
        self.schedule_at(self.at(time), value)
    }

    /// Pops the values that are due at `start() + time`.
    fn poll(&mut self, time: Duration) -> Vec<T> {
        self.pop_all(self.at(time)).into_iter().map(|timer| timer.value).collect()
    }

    /// Simulates an event loop: polls at `from`, then after each `next_timeout`, up to `until`.
    fn run_event_loop(&mut self, from: Duration, until: Duration) -> EventLoopTrace<T> {
        let mut trace = EventLoopTrace { fired: Vec::new(), polls: Vec::new() };
        let mut next = Some(from);
        while let Some(now) = next.filter(|&now| now <= until) {
            trace.polls.push(now);
            assert!(trace.polls.len() < 100_000, "the loop spins at {now:?}");
            trace.fired.extend(self.poll(now).into_iter().map(|value| (now, value)));
            next = self.next_timeout(self.at(now)).map(|wait| now + wait);
        }
        trace
    }
}

/// The deliveries and poll times of `run_event_loop`, as offsets from `start()`.
pub struct EventLoopTrace<T> {
    pub fired: Vec<(Duration, T)>,
    pub polls: Vec<Duration>,
}

pub struct WheelBackend<T> {
    pub wheel: Wheel<T>,
    start: Instant,
}

impl<T> TimerBackend<T> for WheelBackend<T> {
    fn with_tick(tick: Duration) -> Self {
        let start = Instant::now();
        Self { wheel: Wheel::with_tick(start, tick).unwrap(), start }
    }
    fn start(&self) -> Instant {
        self.start
    }
    fn schedule_at(&mut self, deadline: Instant, value: T) -> Key {
        self.wheel.schedule_at(deadline, value)
    }
    fn reset_at(&mut self, key: Key, deadline: Instant) -> bool {
        self.wheel.reset_at(key, deadline)
    }
    fn cancel(&mut self, key: Key) -> Option<T> {
        self.wheel.cancel(key)
    }
    fn set(&mut self, key: &mut Option<Key>, deadline: Option<Instant>, value: impl FnOnce() -> T) {
        self.wheel.set(key, deadline, value);
    }
    fn deadline(&self, key: Key) -> Option<Instant> {
        self.wheel.deadline(key)
    }
    fn next_timeout(&mut self, now: Instant) -> Option<Duration> {
        self.wheel.next_timeout(now)
    }
    fn len(&self) -> usize {
        self.wheel.len()
    }
    fn shard_count(&self) -> usize {
        1
    }
    fn pop_from(&mut self, _: usize, now: Instant) -> Option<Timer<T>> {
        self.wheel.pop_expired(now)
    }
}

pub struct ShardedBackend<T, const SHARDS: usize = 1, const RING: usize = 1024> {
    pub timers: Timers<T>,
    pub shards: Vec<Shard<T>>,
    pub clock: ManualClock,
    start: Instant,
    next_id: u64,
}

impl<T: Send + 'static, const SHARDS: usize, const RING: usize> TimerBackend<T>
    for ShardedBackend<T, SHARDS, RING>
{
    fn with_tick(tick: Duration) -> Self {
        let clock = ManualClock::new();
        let builder = Builder::new().shards(SHARDS).ring_capacity(RING).tick(tick);
        let (timers, shards) = builder.clock(clock.clone()).build().unwrap();
        Self { timers, shards, start: clock.now(), clock, next_id: 0 }
    }
    fn start(&self) -> Instant {
        self.start
    }
    fn schedule_at(&mut self, deadline: Instant, value: T) -> Key {
        self.next_id += 1;
        self.timers.schedule_at(self.next_id, deadline, value).unwrap()
    }
    fn reset_at(&mut self, key: Key, deadline: Instant) -> bool {
        self.timers.reset_at(key, deadline)
    }
    fn cancel(&mut self, key: Key) -> Option<T> {
        self.timers.cancel(key)
    }
    fn set(&mut self, key: &mut Option<Key>, deadline: Option<Instant>, value: impl FnOnce() -> T) {
        self.next_id += 1;
        self.timers.set(self.next_id, key, deadline, value).unwrap();
    }
    fn deadline(&self, key: Key) -> Option<Instant> {
        self.timers.deadline(key)
    }
    fn next_timeout(&mut self, now: Instant) -> Option<Duration> {
        self.shards.iter_mut().filter_map(|shard| shard.next_timeout(now)).min()
    }
    fn len(&self) -> usize {
        self.timers.len()
    }
    fn shard_count(&self) -> usize {
        SHARDS
    }
    fn pop_from(&mut self, shard: usize, now: Instant) -> Option<Timer<T>> {
        self.shards[shard].pop_expired(now)
    }
}

/// The upper bound on any wait in a test. It is generous, so that a loaded machine does not hit it.
pub const TEST_TIMEOUT: Duration = secs(20);

/// Polls `condition` every millisecond until it is true. Panics after `TEST_TIMEOUT`.
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let started_at = Instant::now();
    while !condition() {
        assert!(
            started_at.elapsed() < TEST_TIMEOUT,
            "timed out after {TEST_TIMEOUT:?} waiting until {description}"
        );
        std::thread::sleep(ms(1));
    }
}
