//! shardwheel in an [event loop](super::event_loop). The loop owns the engine's one shard.

use std::pin::Pin;
use std::sync::{Once, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use mio::Token;
use shardwheel::{
    Builder, HeartbeatShard, Heartbeats, IdleReaper, Key, Liveness, Policy, Shard, Timers, Watch,
    Wheel,
};

use super::event_loop::{Connections, Timeouts};
use crate::aging::{self, LONG_DELAY};
use crate::contenders::server_trait::ServerConfig;

/// How the loop calls the timer.
pub type CallMode = u8;
/// One call for each message.
pub const SINGLE: CallMode = 0;
/// One call for each message, preceded by a `prefetch` a few messages earlier.
pub const PREFETCH: CallMode = 1;
/// One call for each batch of events.
pub const BATCHED: CallMode = 2;
/// As [`SINGLE`], with a per-watch policy instead of the default policy.
pub const OWN_POLICY: CallMode = 3;
/// A cancel and a schedule in place of a reset.
pub const REPLACE: CallMode = 4;

pub struct HeartbeatTimeouts<const MODE: CallMode> {
    beats: Heartbeats,
    shard: HeartbeatShard,
    policy: Policy,
    batch: Vec<Watch>,
}

impl<const MODE: CallMode> Timeouts for HeartbeatTimeouts<MODE> {
    type Handle = Watch;

    fn new(config: ServerConfig) -> Self {
        let policy = Policy::dead_after(config.timeout);
        let default = if MODE == OWN_POLICY { Policy::dead_after(LONG_DELAY) } else { policy };
        let (mut beats, mut shards) = Heartbeats::build(Builder::new().shards(1), default)
            .expect("the builder settings are valid");
        if config.aged {
            let long_policy = Policy::dead_after(LONG_DELAY);
            aging::age_slots(
                &mut beats,
                config.connections as usize,
                |beats, id| {
                    beats
                        .watch_with(id, id, long_policy)
                        .expect("the timer capacity is not exhausted")
                },
                |beats, watch| assert!(beats.unwatch(watch)),
            );
        }
        Self { beats, shard: shards.remove(0), policy, batch: Vec::new() }
    }

    fn open(&mut self, id: u64, _now: Instant) -> Watch {
        let watch = match MODE {
            OWN_POLICY => self.beats.watch_with(id, id, self.policy),
            _ => self.beats.watch(id),
        };
        watch.expect("the timer capacity is not exhausted")
    }

    #[inline]
    fn prefetch(&self, watch: &Watch) {
        if MODE == PREFETCH {
            self.beats.prefetch(*watch);
        }
    }

    #[inline]
    fn touch(&mut self, _id: u64, watch: Pin<&mut Watch>, _now: Instant) -> bool {
        if MODE == BATCHED {
            self.batch.push(*watch);
            return true;
        }
        self.beats.beat(*watch)
    }

    fn poll(&mut self, now: Instant, connections: &mut Connections<Watch>) {
        if MODE == BATCHED {
            assert_eq!(self.beats.beat_many(&self.batch), self.batch.len());
            self.batch.clear();
        }
        while let Some(Liveness::Dead { id, .. }) = self.shard.pop_event(now) {
            connections.close(id);
        }
    }
}

pub struct TimersTimeouts<const MODE: CallMode> {
    timers: Timers<u64>,
    shard: Shard<u64>,
    timeout: Duration,
}

impl<const MODE: CallMode> Timeouts for TimersTimeouts<MODE> {
    type Handle = Key;

    fn new(config: ServerConfig) -> Self {
        let (timers, mut shards) =
            Builder::new().shards(1).build().expect("the builder settings are valid");
        if config.aged {
            aging::age_timers(&timers, config.connections as usize, |id| id);
        }
        Self { timers, shard: shards.remove(0), timeout: config.timeout }
    }

    #[inline]
    fn open(&mut self, id: u64, now: Instant) -> Key {
        self.timers
            .schedule_at(id, now + self.timeout, id)
            .expect("the timer capacity is not exhausted")
    }

    #[inline]
    fn prefetch(&self, key: &Key) {
        if MODE == PREFETCH {
            self.timers.prefetch(*key);
        }
    }

    #[inline]
    fn touch(&mut self, id: u64, mut key: Pin<&mut Key>, now: Instant) -> bool {
        if MODE == REPLACE {
            let was_pending = self.timers.cancel(*key) == Some(id);
            *key = self.open(id, now);
            return was_pending;
        }
        self.timers.reset_at(*key, now + self.timeout)
    }

    fn poll(&mut self, now: Instant, connections: &mut Connections<Key>) {
        while let Some(timer) = self.shard.pop_expired(now) {
            connections.close(timer.value);
        }
    }
}

/// [`TimersTimeouts`] in a process with many threads that have each used the engine and are now idle.
pub struct WithIdleThreads<const MODE: CallMode>(TimersTimeouts<MODE>);

const IDLE_THREADS: u32 = 2_000;
/// The assumed upper bound on the free slots in one thread's cache.
const SLOTS_PER_THREAD: u32 = 64;

impl<const MODE: CallMode> Timeouts for WithIdleThreads<MODE> {
    type Handle = Key;

    fn new(config: ServerConfig) -> Self {
        let connections = config.connections + IDLE_THREADS * SLOTS_PER_THREAD;
        Self(TimersTimeouts::new(ServerConfig { connections, ..config }))
    }

    /// Starts the idle threads on the first call, after aging, so that they also cache aged slots.
    fn open(&mut self, id: u64, now: Instant) -> Key {
        static STARTED: Once = Once::new();
        STARTED.call_once(|| start_idle_threads(&self.0.timers));
        self.0.open(id, now)
    }

    #[inline]
    fn touch(&mut self, id: u64, key: Pin<&mut Key>, now: Instant) -> bool {
        self.0.touch(id, key, now)
    }

    fn poll(&mut self, now: Instant, connections: &mut Connections<Key>) {
        self.0.poll(now, connections);
    }
}

fn start_idle_threads(timers: &Timers<u64>) {
    let (done, all_done) = mpsc::channel();
    for _ in 0..IDLE_THREADS {
        let (timers, done) = (timers.clone(), done.clone());
        thread::spawn(move || {
            let key =
                timers.schedule(0, LONG_DELAY, 0).expect("the timer capacity is not exhausted");
            _ = done.send(timers.reset(key, LONG_DELAY) && timers.cancel(key).is_some());
            loop {
                thread::park();
            }
        });
    }
    assert!(all_done.iter().take(IDLE_THREADS as usize).all(|was_pending| was_pending));
}

pub struct WheelTimeouts<const MODE: CallMode>(Wheel<u64>, Duration);

impl<const MODE: CallMode> Timeouts for WheelTimeouts<MODE> {
    type Handle = Key;

    fn new(config: ServerConfig) -> Self {
        let now = Instant::now();
        let mut wheel = Wheel::new(now);
        if config.aged {
            aging::age_wheel(&mut wheel, config.connections as usize, now, |id| id);
        }
        Self(wheel, config.timeout)
    }

    fn open(&mut self, id: u64, now: Instant) -> Key {
        self.0.schedule_at(now + self.1, id)
    }

    #[inline]
    fn prefetch(&self, key: &Key) {
        if MODE == PREFETCH {
            self.0.prefetch(*key);
        }
    }

    #[inline]
    fn touch(&mut self, _id: u64, key: Pin<&mut Key>, now: Instant) -> bool {
        self.0.reset_at(*key, now + self.1)
    }

    fn poll(&mut self, now: Instant, connections: &mut Connections<Key>) {
        while let Some(timer) = self.0.pop_expired(now) {
            connections.close(timer.value);
        }
    }
}

pub struct ReaperTimeouts(IdleReaper);

impl Timeouts for ReaperTimeouts {
    type Handle = ();

    fn new(config: ServerConfig) -> Self {
        let mut reaper = IdleReaper::new(config.timeout);
        if config.aged {
            let now = Instant::now();
            let watch = |reaper: &mut IdleReaper, id| {
                let token = Token(id as usize);
                reaper.watch(token, now);
                if id >= u64::from(config.connections) {
                    reaper.set_limit(token, LONG_DELAY, now);
                }
                token
            };
            let forget = |reaper: &mut IdleReaper, token| assert!(reaper.forget(token));
            aging::age_slots(&mut reaper, config.connections as usize, watch, forget);
        }
        Self(reaper)
    }

    fn open(&mut self, id: u64, now: Instant) {
        self.0.watch(Token(id as usize), now);
    }

    #[inline]
    fn touch(&mut self, id: u64, _handle: Pin<&mut ()>, now: Instant) -> bool {
        self.0.touch(Token(id as usize), now)
    }

    fn poll(&mut self, now: Instant, connections: &mut Connections<()>) {
        while let Some(Token(id)) = self.0.pop_idle(now) {
            connections.close(id as u64);
        }
    }
}
