//! An engine's statistics at one time.

use std::ops::Sub;
use std::time::Duration;

use super::lateness::Lateness;
use crate::key::ShardId;

/// A snapshot of an engine, from [`Timers::stats`](crate::Timers::stats) or any layer's `stats`.
///
/// Counts run from the engine's start. Subtract an earlier snapshot to get what has happened since.
/// Gauges, such as `pending` and `overdue`, then have the later snapshot's values.
///
/// ```
/// use std::time::Duration;
/// use shardwheel::{Builder, ManualClock};
///
/// let clock = ManualClock::new();
/// let engine = Builder::new().clock(clock.clone()).spawn(|_, _| ())?;
/// let before = engine.timers().stats();
///
/// engine.timers().schedule(1, Duration::from_secs(1), ())?;
/// clock.advance(Duration::from_secs(3));
/// let lateness = (&engine.timers().stats() - &before).lateness();
/// assert_eq!((lateness.count(), lateness.sum()), (1, Duration::from_secs(2)));
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stats {
    /// One entry for each shard, in order.
    pub shards: Vec<ShardStats>,
}

/// A snapshot of one shard. Counts are exact when no call is in flight.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ShardStats {
    /// Which shard this is.
    pub shard: ShardId,
    /// Timers that have not ended.
    pub pending: usize,
    /// How long ago the earliest timer that has yet to be delivered fell due. It grows while a
    /// handler is stuck or a timeout is deferred. Under 10 ms it may read zero.
    pub overdue: Duration,
    /// Deliveries so far. Each ping, each death and each run of a periodic job counts as one.
    pub fired: u64,
    /// How many of the deliveries were heartbeat pings.
    pub pings: u64,
    /// How many of the deliveries were heartbeat deaths, evictions included.
    pub deaths: u64,
    /// How long after their tick began timers were delivered.
    pub lateness: Lateness,
    /// Timers that were refused because the engine was full, stopped or out of memory.
    pub refusals: u64,
    /// The number of times idle timeouts have been [deferred](crate::guide::stalls) for over 20 ms.
    pub stalls: u64,
    /// The total length of those deferrals.
    pub held: Duration,
    /// Idle timeouts that are deferred now. A timeout that is reset or cancelled meanwhile is
    /// counted until its deferral would have ended.
    pub deferred: usize,
    /// Jobs that were given to an executor, which dropped them without running them.
    pub dropped_jobs: u64,
    /// Notifications that found the ring full and used the slower overflow set. None was lost.
    pub ring_overflows: u64,
    /// Panics caught in handlers, wakers and destructors.
    pub panics: u64,
    /// The number of times the owner woke from a sleep.
    pub wakeups: u64,
    /// Memory held for timers, buckets, deferrals and the ring. Pages count in full, touched or not.
    pub bytes: usize,
    /// The CPU core that the shard's thread is pinned to. `None` if it is not pinned.
    pub pinned_core: Option<usize>,
}

macro_rules! totals {
    ($($field:ident: $type:ty),*) => {$(
        #[doc = concat!("The sum of [`ShardStats::", stringify!($field), "`] over all shards.")]
        #[must_use]
        pub fn $field(&self) -> $type {
            self.shards.iter().map(|shard| shard.$field).sum()
        }
    )*};
}

impl Stats {
    totals!(pending: usize, fired: u64, pings: u64, deaths: u64, refusals: u64, stalls: u64);
    totals!(deferred: usize, dropped_jobs: u64, panics: u64, wakeups: u64, bytes: usize);

    /// The greatest [`ShardStats::overdue`] of any shard.
    #[must_use]
    pub fn overdue(&self) -> Duration {
        self.shards.iter().map(|shard| shard.overdue).max().unwrap_or_default()
    }

    /// The greatest [`ShardStats::held`] of any shard. One stall defers timeouts on all shards at
    /// once.
    #[must_use]
    pub fn held(&self) -> Duration {
        self.shards.iter().map(|shard| shard.held).max().unwrap_or_default()
    }

    /// The lateness of all shards' deliveries together.
    #[must_use]
    pub fn lateness(&self) -> Lateness {
        Lateness::total(self.shards.iter().map(|shard| &shard.lateness))
    }
}

impl Sub for &Stats {
    type Output = Stats;

    /// A shard that is missing from the earlier snapshot, because its engine had not started, keeps
    /// its full counts.
    fn sub(self, earlier: Self) -> Stats {
        let since = |now: &ShardStats| match earlier.shards.get(now.shard.index()) {
            Some(then) => now - then,
            None => now.clone(),
        };
        Stats { shards: self.shards.iter().map(since).collect() }
    }
}

impl Sub for &ShardStats {
    type Output = ShardStats;

    fn sub(self, earlier: Self) -> ShardStats {
        let since = |count: fn(&ShardStats) -> u64| count(self).saturating_sub(count(earlier));
        ShardStats {
            fired: since(|stats| stats.fired),
            pings: since(|stats| stats.pings),
            deaths: since(|stats| stats.deaths),
            lateness: &self.lateness - &earlier.lateness,
            refusals: since(|stats| stats.refusals),
            stalls: since(|stats| stats.stalls),
            held: self.held.saturating_sub(earlier.held),
            dropped_jobs: since(|stats| stats.dropped_jobs),
            ring_overflows: since(|stats| stats.ring_overflows),
            panics: since(|stats| stats.panics),
            wakeups: since(|stats| stats.wakeups),
            ..*self
        }
    }
}
