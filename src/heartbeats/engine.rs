//! The owners of the shards of [`Heartbeats`]: threads of its own, or the user's event loops.

use std::fmt;
use std::time::Instant;

use super::handle::{Heartbeats, Liveness, Watch};
use super::record::Record;
use crate::engine::{Builder, Owner, Threads, collect_with_capacity, shard_methods};
use crate::error::BuildError;
use crate::key::ShardId;
use crate::policy::Policy;
use crate::stall::StallMonitor;

impl Heartbeats {
    /// Starts one thread for each shard. Each calls its own clone of `on_event`.
    ///
    /// Called inside a tokio runtime, it makes that runtime a
    /// [reader](crate::guide::stalls).
    ///
    /// # Errors
    ///
    /// If a setting or the policy is invalid, or the operating system refuses a thread or memory.
    pub fn spawn<F>(
        builder: Builder,
        policy: Policy,
        on_event: F,
    ) -> Result<HeartbeatEngine, BuildError>
    where
        F: FnMut(&Heartbeats, Liveness) + Clone + Send + 'static,
    {
        Self::spawn_with(builder, policy, |_| on_event.clone())
    }

    /// As [`spawn`](Self::spawn), with a handler that `make_handler` makes for each shard.
    ///
    /// ```
    /// # use shardwheel::{Builder, Heartbeats, Policy};
    /// # let policy = Policy::dead_after(std::time::Duration::from_secs(60));
    /// let engine = Heartbeats::spawn_with(Builder::new(), policy, |shard| {
    ///     move |_, event| println!("shard {}: {event:?}", shard.index())
    /// })?;
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`spawn`](Self::spawn).
    pub fn spawn_with<F>(
        builder: Builder,
        policy: Policy,
        mut make_handler: impl FnMut(ShardId) -> F,
    ) -> Result<HeartbeatEngine, BuildError>
    where
        F: FnMut(&Heartbeats, Liveness) + Send + 'static,
    {
        let make_worker = |beats: &Self, shard| {
            let mut handler = make_handler(shard);
            let handle_event = move |monitor: &mut StallMonitor<Self>, event| {
                handler(&monitor.layer, event);
                if let Liveness::Ping { watch, .. } = event {
                    monitor.layer.restart_response_timeout(watch);
                }
            };
            (beats.new_monitor(&builder), handle_event)
        };
        let threads = Threads::spawn(&builder, |shared| Self::new(shared, policy), make_worker)?;
        threads.handle.readers.add_current_runtime(&threads.shared.clock);
        Ok(HeartbeatEngine(threads))
    }

    /// Starts no threads: each of your event loops takes one shard, as with [`Builder::build`].
    ///
    /// # Errors
    ///
    /// If a setting or the policy is invalid, or the operating system refuses memory.
    pub fn build(
        builder: Builder,
        policy: Policy,
    ) -> Result<(Self, Vec<HeartbeatShard>), BuildError> {
        let (shared, drivers) = builder.build_shards()?;
        let beats = Self::new(&shared, policy)?;
        let owners =
            drivers.into_iter().map(|driver| Owner { driver, layer: beats.new_monitor(&builder) });
        let shards = owners.map(|owner| HeartbeatShard { owner }).collect();
        Ok((beats, shards))
    }

    fn new_monitor(&self, builder: &Builder) -> StallMonitor<Self> {
        StallMonitor::new(self.clone(), &self.shared, builder, Some(&self.readers))
    }
}

/// Owns the threads of a [`Heartbeats`], as an [`Engine`](crate::Engine) does. Dropping it stops them.
#[must_use = "dropping the engine stops it"]
pub struct HeartbeatEngine(Threads<Heartbeats, Record>);

impl HeartbeatEngine {
    /// The handle that starts and updates watches. Clone it for other threads.
    #[must_use]
    pub fn heartbeats(&self) -> &Heartbeats {
        &self.0.handle
    }

    /// Stops the threads, and returns the id and watch of each peer that was still watched.
    pub fn shutdown(self) -> Vec<(u64, Watch)> {
        collect_with_capacity(self.heartbeats().len(), self.drain())
    }

    /// As [`shutdown`](Self::shutdown), but yields the peers one at a time, and so needs no
    /// memory for them.
    pub fn drain(mut self) -> impl Iterator<Item = (u64, Watch)> {
        self.0.drain().map(|timer| (timer.value.0, Watch(timer.key)))
    }
}

impl fmt::Debug for HeartbeatEngine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HeartbeatEngine").field(&self.0.handle).finish()
    }
}

/// One shard of a [`Heartbeats`], for a loop of your own. It is used as a [`Shard`](crate::Shard) is,
/// and [the guide](crate::guide::heartbeats#in-your-own-loop) has an example.
pub struct HeartbeatShard {
    owner: Owner<StallMonitor<Heartbeats>>,
}

impl HeartbeatShard {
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

    /// Returns a `Ping` or `Dead` event that is due at `now`. Returns `None` if no event is due, or
    /// if all due events are [deferred](crate::guide::stalls).
    pub fn pop_event(&mut self, now: Instant) -> Option<Liveness> {
        self.owner.pop_at(now)
    }

    /// Stops this shard, and returns the id and watch of each peer that it still watched.
    pub fn shutdown(self) -> Vec<(u64, Watch)> {
        collect_with_capacity(self.owner.driver.len(), self.drain())
    }

    /// As [`shutdown`](Self::shutdown), but yields the peers one at a time, and so needs no
    /// memory for them.
    pub fn drain(self) -> impl Iterator<Item = (u64, Watch)> {
        self.owner.drain().map(|timer| (timer.value.0, Watch(timer.key)))
    }
}

impl fmt::Debug for HeartbeatShard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HeartbeatShard").field(&self.id().index()).finish()
    }
}
