//! Thread-safe timeouts that an [event loop](super::event_loop) finds by a key. Keys are scattered
//! `u64`s, a value is the connection's id, and every map hashes with std's seeded hasher.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, mpsc};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use dashmap::DashMap;
use shardwheel::Builder;
use shardwheel::map::{MapShard, TimerMap};
use tokio::time::Sleep;
use tokio_util::time::{DelayQueue, delay_queue};

use super::event_loop::{Connections, Timeouts};
use super::loop_peers::Reactor;
use super::loop_shardwheel::{BATCHED, CallMode};
use crate::aging::{self, LONG_DELAY};
use crate::contenders::server_trait::{ServerConfig, to_timestamp};
use crate::random::hash_id as key_of;

pub struct TimerMapTimeouts<const MODE: CallMode> {
    map: TimerMap<u64, u64>,
    shard: MapShard<u64, u64>,
    timeout: Duration,
    batch: Vec<u64>,
}

impl<const MODE: CallMode> Timeouts for TimerMapTimeouts<MODE> {
    type Handle = ();

    fn new(config: ServerConfig) -> Self {
        let (mut map, mut shards) =
            TimerMap::build(Builder::new().shards(1)).expect("the builder settings are valid");
        if config.aged {
            let insert = |map: &mut TimerMap<u64, u64>, id| {
                map.insert(key_of(id), LONG_DELAY, id)
                    .expect("the timer capacity is not exhausted");
                key_of(id)
            };
            let remove = |map: &mut TimerMap<u64, u64>, key| assert!(map.remove(&key).is_some());
            aging::age_slots(&mut map, config.connections as usize, insert, remove);
        }
        Self { map, shard: shards.remove(0), timeout: config.timeout, batch: Vec::new() }
    }

    fn open(&mut self, id: u64, _now: Instant) {
        self.map.insert(key_of(id), self.timeout, id).expect("the timer capacity is not exhausted");
    }

    #[inline]
    fn touch(&mut self, id: u64, _handle: Pin<&mut ()>, _now: Instant) -> bool {
        if MODE == BATCHED {
            self.batch.push(key_of(id));
            return true;
        }
        self.map.touch(&key_of(id))
    }

    fn poll(&mut self, now: Instant, connections: &mut Connections<()>) {
        if MODE == BATCHED {
            assert_eq!(self.map.touch_many(&self.batch), self.batch.len());
            self.batch.clear();
        }
        while let Some((_, id)) = self.shard.pop_expired(now) {
            connections.close(id);
        }
    }
}

/// A message writes its time into the entry, and the whole map is swept once in each timeout.
pub struct TimestampMap {
    map: DashMap<u64, (AtomicU64, u64)>,
    timeout: Duration,
    next_sweep: Instant,
    /// The `now` of this batch and its [`to_timestamp`], so that the conversion is made once.
    batch: (Instant, u64),
}

impl Timeouts for TimestampMap {
    type Handle = ();

    fn new(ServerConfig { connections, timeout, .. }: ServerConfig) -> Self {
        let map = DashMap::with_capacity(connections as usize);
        let now = Instant::now();
        Self { map, timeout, next_sweep: now + timeout, batch: (now, to_timestamp(now)) }
    }

    fn open(&mut self, id: u64, now: Instant) {
        self.map.insert(key_of(id), (to_timestamp(now).into(), id));
    }

    #[inline]
    fn touch(&mut self, id: u64, _handle: Pin<&mut ()>, now: Instant) -> bool {
        if self.batch.0 != now {
            self.batch = (now, to_timestamp(now));
        }
        let Some(entry) = self.map.get(&key_of(id)) else { return false };
        entry.0.store(self.batch.1, Relaxed);
        true
    }

    fn poll(&mut self, now: Instant, connections: &mut Connections<()>) {
        if now < self.next_sweep {
            return;
        }
        self.next_sweep = now + self.timeout;
        let oldest = to_timestamp(now).saturating_sub(self.timeout.as_nanos() as u64);
        self.map.retain(|_, (last_message, id)| {
            let is_alive = *last_message.get_mut() > oldest;
            if !is_alive {
                connections.close(*id);
            }
            is_alive
        });
    }
}

/// A `HashMap` and a `DelayQueue` behind one mutex.
pub struct LockedMapQueue {
    locked: Mutex<MapAndQueue>,
    reactor: Reactor,
    timeout: Duration,
}

struct MapAndQueue {
    map: HashMap<u64, (delay_queue::Key, u64)>,
    queue: DelayQueue<u64>,
}

impl Timeouts for LockedMapQueue {
    type Handle = ();

    fn new(ServerConfig { connections, timeout, .. }: ServerConfig) -> Self {
        let reactor = Reactor::new();
        let map = HashMap::with_capacity(connections as usize);
        let queue = reactor.with_context(|| DelayQueue::with_capacity(connections as usize));
        Self { locked: Mutex::new(MapAndQueue { map, queue }), reactor, timeout }
    }

    fn open(&mut self, id: u64, now: Instant) {
        let MapAndQueue { map, queue } =
            &mut *self.locked.lock().expect("no other thread or task panicked");
        let timer =
            self.reactor.with_context(|| queue.insert_at(key_of(id), (now + self.timeout).into()));
        map.insert(key_of(id), (timer, id));
    }

    #[inline]
    fn touch(&mut self, id: u64, _handle: Pin<&mut ()>, now: Instant) -> bool {
        let MapAndQueue { map, queue } =
            &mut *self.locked.lock().expect("no other thread or task panicked");
        let Some((timer, _)) = map.get(&key_of(id)) else { return false };
        queue.reset_at(timer, (now + self.timeout).into());
        true
    }

    fn poll(&mut self, _now: Instant, connections: &mut Connections<()>) {
        self.reactor.poll_timers();
        let MapAndQueue { map, queue } =
            &mut *self.locked.lock().expect("no other thread or task panicked");
        let mut context = Context::from_waker(Waker::noop());
        self.reactor.with_context(|| {
            while let Poll::Ready(Some(key)) = queue.poll_expired(&mut context) {
                connections
                    .close(map.remove(key.get_ref()).expect("every queued key is in the map").1);
            }
        });
    }
}

/// A `DashMap` of boxed tokio sleeps.
pub struct SleepMap {
    map: DashMap<u64, (Pin<Box<Sleep>>, u64)>,
    reactor: Reactor,
    timeout: Duration,
}

impl Timeouts for SleepMap {
    type Handle = ();

    fn new(ServerConfig { connections, timeout, .. }: ServerConfig) -> Self {
        let map = DashMap::with_capacity(connections as usize);
        Self { map, reactor: Reactor::new(), timeout }
    }

    fn open(&mut self, id: u64, now: Instant) {
        let deadline = (now + self.timeout).into();
        let mut sleep = Box::pin(self.reactor.with_context(|| tokio::time::sleep_until(deadline)));
        Reactor::arm(id, sleep.as_mut());
        self.map.insert(key_of(id), (sleep, id));
    }

    #[inline]
    fn touch(&mut self, id: u64, _handle: Pin<&mut ()>, now: Instant) -> bool {
        let Some(mut entry) = self.map.get_mut(&key_of(id)) else { return false };
        entry.0.as_mut().reset((now + self.timeout).into());
        true
    }

    fn poll(&mut self, _now: Instant, connections: &mut Connections<()>) {
        for id in self.reactor.poll_timers() {
            self.map.remove(&key_of(id));
            connections.close(id);
        }
    }
}

/// moka's cache with a time to idle. A read restarts it.
pub struct Moka {
    cache: moka::sync::Cache<u64, u64>,
    evicted: mpsc::Receiver<u64>,
}

impl Timeouts for Moka {
    type Handle = ();

    fn new(config: ServerConfig) -> Self {
        let (report, evicted) = mpsc::channel();
        let cache = moka::sync::Cache::builder()
            .initial_capacity(config.connections as usize)
            .time_to_idle(config.timeout)
            .eviction_listener(move |_, id, _| _ = report.send(id))
            .build();
        Self { cache, evicted }
    }

    fn open(&mut self, id: u64, _now: Instant) {
        self.cache.insert(key_of(id), id);
    }

    #[inline]
    fn touch(&mut self, id: u64, _handle: Pin<&mut ()>, _now: Instant) -> bool {
        self.cache.get(&key_of(id)).is_some()
    }

    fn poll(&mut self, _now: Instant, connections: &mut Connections<()>) {
        self.cache.run_pending_tasks();
        self.evicted.try_iter().for_each(|id| connections.close(id));
    }
}
