//! A one-shard engine whose times are milliseconds from its start, and whose values are letters.

use std::time::{Duration, Instant};

use crate::{Builder, HeartbeatShard, Key, Liveness, ManualClock, Shard, Timers};

/// How long [`ModelOwner::run_to_end`] runs. It is shorter than the period of the page scan.
const RUN_MILLIS: u64 = 100;

pub(super) fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub(super) fn builder(clock: &ManualClock) -> Builder {
    Builder::new().shards(1).ring_capacity(2).clock(clock.clone())
}

pub(super) fn build_engine() -> (Caller, ModelOwner<Shard<char>>) {
    build_engine_with(|builder| builder)
}

pub(super) fn build_engine_with(
    configure: impl FnOnce(Builder) -> Builder,
) -> (Caller, ModelOwner<Shard<char>>) {
    let clock = ManualClock::new();
    let (timers, mut shards) = configure(builder(&clock)).build().unwrap();
    (Caller(timers), ModelOwner::new(shards.remove(0), clock.now()))
}

/// A caller's handle. The engine's clock stays at zero, so a delay equals its deadline.
pub(super) struct Caller(pub(super) Timers<char>);

impl Caller {
    pub(super) fn schedule(&self, deadline: u64, value: char) -> Key {
        self.0.schedule(0, ms(deadline), value).unwrap()
    }

    pub(super) fn reset(&self, key: Key, deadline: u64) -> bool {
        self.0.reset(key, ms(deadline))
    }

    pub(super) fn cancel(&self, key: Key) -> Option<char> {
        self.0.cancel(key)
    }

    pub(super) fn slab_capacity(&self) -> usize {
        self.0.shared.slab(self.0.shard_of(0)).capacity()
    }
}

pub(super) trait EventSource {
    fn pop(&mut self, now: Instant) -> Option<char>;
    fn poll_timeout(&mut self, now: Instant) -> Option<Duration>;
}

impl EventSource for Shard<char> {
    fn pop(&mut self, now: Instant) -> Option<char> {
        self.pop_expired(now).map(|timer| timer.value)
    }

    fn poll_timeout(&mut self, now: Instant) -> Option<Duration> {
        self.next_timeout(now)
    }
}

/// IDs are letters. `Ping` yields the letter in lower case, and `Dead` in upper case.
impl EventSource for HeartbeatShard {
    fn pop(&mut self, now: Instant) -> Option<char> {
        self.pop_event(now).map(|event| match event {
            Liveness::Ping { id, .. } => char::from(id as u8),
            Liveness::Dead { id, .. } => char::from(id as u8).to_ascii_uppercase(),
        })
    }

    fn poll_timeout(&mut self, now: Instant) -> Option<Duration> {
        self.next_timeout(now)
    }
}

/// A shard's owner, with a log of delivered values and their times, such as `a@10 b@20`.
pub(super) struct ModelOwner<S> {
    pub(super) shard: S,
    start: Instant,
    now: u64,
    log: Vec<(u64, char)>,
}

impl<S: EventSource> ModelOwner<S> {
    pub(super) fn new(shard: S, start: Instant) -> Self {
        Self { shard, start, now: 0, log: Vec::new() }
    }

    pub(super) fn poll(&mut self, now: u64) {
        self.now = now;
        while let Some(value) = self.shard.pop(self.start + ms(now)) {
            self.log.push((now, value));
        }
    }

    /// Announces a park, and returns the time at which it would time out.
    pub(super) fn prepare_to_park(&mut self) -> Option<u64> {
        let timeout = self.shard.poll_timeout(self.start + ms(self.now))?;
        Some(self.now + timeout.as_millis() as u64)
    }

    /// Polls only when a park would time out, and returns the log. A timer that was registered too
    /// late is therefore late or missing in the log.
    pub(super) fn run_to_end(&mut self) -> Log {
        let end = self.now + RUN_MILLIS;
        while let Some(wake) = self.prepare_to_park().filter(|&wake| wake <= end) {
            self.poll(wake);
        }
        self.log.sort_unstable();
        let entries: Vec<_> =
            self.log.iter().map(|(time, value)| format!("{value}@{time}")).collect();
        entries.join(" ")
    }
}

pub(super) type Log = String;

pub(super) fn log(entries: &str) -> Log {
    entries.into()
}
