//! shardwheel, through each of its three interfaces, with default settings.

use std::pin::Pin;
use std::time::{Duration, Instant};

use shardwheel::{Builder, Engine, Key, ManualClock, Shard, Timer, Timers, Wheel};

use super::clocks::TickConverter;
use super::expiry_log;
use super::handles::HandleSlice;
use super::traits::{LocalConfig, LocalTimer, SharedConfig, SharedTimer, Value};
use crate::aging;

pub struct ShardwheelWheel<V> {
    wheel: Wheel<V>,
    ticks: TickConverter,
}

impl<V: Value> LocalTimer for ShardwheelWheel<V> {
    type Handle = Key;
    type Time = Instant;

    fn new(config: LocalConfig) -> Self {
        let mut ticks = TickConverter::new(Instant::now(), config.tick);
        let mut wheel = Wheel::with_tick(ticks.origin, config.tick)
            .expect("config.tick is a valid tick duration");
        if config.aged {
            aging::age_wheel(&mut wheel, config.timers, ticks.origin, V::new);
            ticks = ticks.wait_for_page_release(|now| assert!(wheel.pop_expired(now).is_none()));
        }
        Self { wheel, ticks }
    }

    #[inline]
    fn to_time(&self, ticks: u64) -> Instant {
        self.ticks.to_instant(ticks)
    }

    #[inline]
    fn schedule(&mut self, id: u64, deadline: Instant) -> Key {
        self.wheel.schedule_at(deadline, V::new(id))
    }

    #[inline]
    fn cancel(&mut self, id: u64, key: Key) -> bool {
        self.wheel.cancel(key).map(V::into_id) == Some(id)
    }

    #[inline]
    fn reset(&mut self, _id: u64, key: &mut Key, deadline: Instant) -> bool {
        self.wheel.reset_at(*key, deadline)
    }

    #[inline]
    fn poll(&mut self, now: Instant, mut fire: impl FnMut(u64)) {
        while let Some(timer) = self.wheel.pop_expired(now) {
            fire(timer.value.into_id());
        }
    }
}

/// One shard. Its `ManualClock` only sets the tick origin: every call passes an explicit `Instant`.
pub struct ShardwheelShard<V: Value> {
    timers: Timers<V>,
    shard: Shard<V>,
    ticks: TickConverter,
}

impl<V: Value> LocalTimer for ShardwheelShard<V> {
    type Handle = Key;
    type Time = Instant;

    fn new(config: LocalConfig) -> Self {
        let clock = ManualClock::new();
        let mut ticks = TickConverter::new(clock.now(), config.tick);
        let builder = Builder::new().shards(1).tick(config.tick).clock(clock);
        let (timers, mut shards) = builder.build().expect("the builder settings are valid");
        if config.aged {
            aging::age_timers(&timers, config.timers, V::new);
            ticks =
                ticks.wait_for_page_release(|now| assert!(shards[0].pop_expired(now).is_none()));
        }
        Self { timers, shard: shards.remove(0), ticks }
    }

    #[inline]
    fn to_time(&self, ticks: u64) -> Instant {
        self.ticks.to_instant(ticks)
    }

    #[inline]
    fn schedule(&mut self, id: u64, deadline: Instant) -> Key {
        self.timers
            .schedule_at(id, deadline, V::new(id))
            .expect("the timer capacity is not exhausted")
    }

    #[inline]
    fn cancel(&mut self, id: u64, key: Key) -> bool {
        self.timers.cancel(key).map(V::into_id) == Some(id)
    }

    #[inline]
    fn reset(&mut self, _id: u64, key: &mut Key, deadline: Instant) -> bool {
        self.timers.reset_at(*key, deadline)
    }

    #[inline]
    fn poll(&mut self, now: Instant, mut fire: impl FnMut(u64)) {
        while let Some(timer) = self.shard.pop_expired(now) {
            fire(timer.value.into_id());
        }
    }
}

pub struct ShardwheelEngine<V: Value, const ONE_SHARD: bool = false> {
    timers: Timers<V>,
    route_mask: u64,
    engine: Engine<V>,
}

impl<V: Value, const ONE_SHARD: bool> SharedTimer for ShardwheelEngine<V, ONE_SHARD> {
    type Handle = Key;

    fn start(config: SharedConfig) -> Self {
        let on_expiry = |_: &Timers<V>, timer: Timer<V>| expiry_log::record(timer.value.into_id());
        let builder = if ONE_SHARD { Builder::new().shards(1) } else { Builder::new() };
        let engine =
            builder.tick(config.tick).spawn(on_expiry).expect("the builder settings are valid");
        if let Some(delay) = config.page_release_delay {
            // A `route_mask` of 0 routes every timer to one shard, so age that many slots in each.
            let shard_factor =
                if config.route_mask == 0 { engine.timers().shards().len() } else { 1 };
            aging::age_timers(engine.timers(), config.timers * shard_factor, V::new);
            aging::wait_for_page_release(delay, || ());
        }
        Self { timers: engine.timers().clone(), route_mask: config.route_mask, engine }
    }

    #[inline]
    fn schedule(&self, id: u64, delay: Duration) -> Key {
        self.timers
            .schedule(id & self.route_mask, delay, V::new(id))
            .expect("the timer capacity is not exhausted")
    }

    #[inline]
    fn schedule_at(&self, id: u64, deadline: Instant) -> Key {
        self.timers
            .schedule_at(id & self.route_mask, deadline, V::new(id))
            .expect("the timer capacity is not exhausted")
    }

    #[inline]
    fn cancel(&self, id: u64, key: Pin<&mut Key>) -> bool {
        self.timers.cancel(*key).map(V::into_id) == Some(id)
    }

    #[inline]
    fn reset(&self, _id: u64, key: Pin<&mut Key>, delay: Duration) -> bool {
        self.timers.reset(*key, delay)
    }

    #[inline]
    fn reset_at(&self, _id: u64, key: Pin<&mut Key>, deadline: Instant) -> bool {
        self.timers.reset_at(*key, deadline)
    }

    #[inline]
    fn reset_many<const N: usize>(
        &self,
        slice: &mut HandleSlice<'_, Key>,
        indices: [u32; N],
        delay: Duration,
    ) -> usize {
        self.timers.reset_many(&indices.map(|index| *slice.get(index).1), delay)
    }

    #[inline]
    fn prefetch(&self, key: &Key) {
        self.timers.prefetch(*key);
    }

    fn duplicate(key: &Key) -> Option<Key> {
        Some(*key)
    }

    fn stop(self) -> Option<usize> {
        Some(self.engine.shutdown().len())
    }
}
