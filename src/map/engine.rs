//! The owners of a map's shards, which deliver expired entries: on threads of its own, or in the
//! user's loops.

use std::fmt;
use std::time::Instant;

use super::timer_map::{HashCell, TimerMap};
use crate::engine::{Builder, Owner, Threads, collect_with_capacity, shard_methods};
use crate::error::BuildError;
use crate::shard::Drain;
use crate::stall::StallMonitor;

impl<K: Send + 'static, V: Send + 'static> TimerMap<K, V> {
    /// Starts one thread for each shard. Each gives expired entries to its own clone of `on_expiry`.
    ///
    /// The entry is removed from the map before `on_expiry` is called. The handler may block,
    /// panic, use the map or stop it. Called inside a tokio runtime, it makes that runtime a
    /// [reader](crate::guide::stalls).
    ///
    /// # Errors
    ///
    /// If a setting is out of range, or the operating system refuses a thread or memory.
    pub fn spawn<F>(builder: Builder, on_expiry: F) -> Result<MapEngine<K, V>, BuildError>
    where
        F: FnMut(&Self, K, V) + Clone + Send + 'static,
    {
        let make_worker = |map: &Self, _| {
            let mut on_expiry = on_expiry.clone();
            let handler = move |monitor: &mut StallMonitor<Self>, (key, value)| {
                on_expiry(&monitor.layer, key, value)
            };
            (map.new_monitor(&builder), handler)
        };
        let engine = MapEngine(Threads::spawn(
            &builder,
            |shared| Ok(Self::new(shared, &builder)),
            make_worker,
        )?);
        engine.map().readers.add_current_runtime(&engine.map().shared.clock);
        engine.map().table.fork_guard.arm();
        Ok(engine)
    }

    /// Starts no threads: each of your event loops takes one [`MapShard`]. The shards are returned
    /// in order of id.
    ///
    /// # Errors
    ///
    /// If a setting is out of range, or the operating system refuses memory.
    pub fn build(builder: Builder) -> Result<(Self, Vec<MapShard<K, V>>), BuildError> {
        let (shared, drivers) = builder.build_shards()?;
        let map = Self::new(&shared, &builder);
        let owners =
            drivers.into_iter().map(|driver| Owner { driver, layer: map.new_monitor(&builder) });
        Ok((map.clone(), owners.map(|owner| MapShard { owner }).collect()))
    }

    fn new_monitor(&self, builder: &Builder) -> StallMonitor<Self> {
        StallMonitor::new(self.clone(), &self.shared, builder, Some(&self.readers))
    }
}

/// Owns the threads of a [`TimerMap`], from [`TimerMap::spawn`].
///
/// Dropping it stops the map and drops the entries, even while clones of the map live.
#[must_use = "dropping the engine stops it"]
pub struct MapEngine<K, V>(Threads<TimerMap<K, V>, HashCell>);

impl<K, V> MapEngine<K, V> {
    /// The map. Clone it for other threads.
    #[must_use]
    pub fn map(&self) -> &TimerMap<K, V> {
        &self.0.handle
    }

    /// Stops the map, and returns the entries that were never delivered, in no particular order.
    ///
    /// It waits for running handlers to return, unless it is itself called on an engine's thread.
    pub fn shutdown(self) -> Vec<(K, V)> {
        collect_with_capacity(self.map().len(), self.drain())
    }

    /// As [`shutdown`](Self::shutdown), but yields the entries one at a time, and so needs no
    /// memory for them. Those that you do not consume are dropped with the iterator.
    pub fn drain(mut self) -> impl Iterator<Item = (K, V)> {
        self.take_entries()
    }

    fn take_entries(&mut self) -> impl Iterator<Item = (K, V)> + use<K, V> {
        drop(self.0.drain());
        self.map().drain_shards(&Vec::from_iter(self.map().shared.shard_ids()))
    }
}

impl<K, V> Drop for MapEngine<K, V> {
    fn drop(&mut self) {
        drop(self.take_entries());
    }
}

impl<K, V> fmt::Debug for MapEngine<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MapEngine").field(self.map()).finish()
    }
}

/// The owner's handle to one shard of a [`TimerMap`], from [`TimerMap::build`].
///
/// It works as a [`Shard`](crate::Shard) does. Dropping it stops the shard and drops its entries.
///
/// ```
/// use std::time::Duration;
/// use shardwheel::{Builder, ManualClock, map::TimerMap};
///
/// let clock = ManualClock::new();
/// let (map, mut shards) = TimerMap::build(Builder::new().shards(1).clock(clock.clone()))?;
/// map.insert("lease", Duration::from_secs(10), 7)?;
///
/// clock.advance(Duration::from_secs(10));
/// assert_eq!(shards[0].pop_expired(map.now()), Some(("lease", 7)));
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct MapShard<K, V> {
    owner: Owner<StallMonitor<TimerMap<K, V>>>,
}

impl<K, V> MapShard<K, V> {
    shard_methods!();

    /// As [`Shard::poll`](crate::Shard::poll). It also makes this loop a [reader](crate::guide::stalls)
    /// for the engine's other shards, so report the activity in `events` before you poll again.
    ///
    /// # Errors
    ///
    /// As for [`IdleReaper::poll`](crate::IdleReaper::poll).
    #[cfg(feature = "mio")]
    pub fn poll(
        &mut self,
        poll: &mut mio::Poll,
        events: &mut mio::Events,
        bound: Option<std::time::Duration>,
    ) -> std::io::Result<()> {
        crate::net::poll_shard(&mut self.owner, poll, events, bound)
    }

    /// Removes an entry that is due at `now`, as [`Shard::pop_expired`](crate::Shard::pop_expired)
    /// removes a timer.
    pub fn pop_expired(&mut self, now: Instant) -> Option<(K, V)> {
        self.owner.pop_at(now)
    }

    /// Stops this shard, and returns its entries that were never delivered, in no particular order.
    pub fn shutdown(self) -> Vec<(K, V)> {
        collect_with_capacity(self.owner.driver.len(), self.drain())
    }

    /// As [`shutdown`](Self::shutdown), but yields the entries one at a time, and so needs no
    /// memory for them. Those that you do not consume are dropped with the iterator.
    pub fn drain(self) -> impl Iterator<Item = (K, V)> {
        self.take_entries()
    }

    fn take_entries(&self) -> impl Iterator<Item = (K, V)> + use<K, V> {
        drop(Drain::new(self.owner.driver.shared(), [self.id()]));
        self.owner.layer.layer.drain_shards(&[self.id()])
    }
}

impl<K, V> Drop for MapShard<K, V> {
    fn drop(&mut self) {
        drop(self.take_entries());
    }
}

impl<K, V> fmt::Debug for MapShard<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MapShard").field(&self.id().index()).finish()
    }
}
