//! Makes futures on an engine of the user's choice, or on whichever serves the free functions.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::engine::WakerShared;
use super::link::{Kind, Link};
use super::{Interval, Sleep, Timeout, clock, default, runtime};
use crate::shard::Stats;
use crate::sys::sync::{stripe_count, thread_index};
use crate::util::Nanos;

/// Makes futures on one [`Engine`](super::Engine). Clones share the engine, but do not keep it
/// running.
///
/// `Handle::default()` stands for the engine of the free functions, which is the runtime's wherever
/// the handle is used inside one. Until that engine has been needed, it has no timers and no shards.
///
/// With the `hyper` feature, a handle is a `hyper::rt::Timer`.
#[derive(Clone, Default)]
pub struct Handle {
    /// Threads are dealt out to these in turn. Each shard has equally many.
    links: Option<Arc<[Arc<Link>]>>,
}

impl Handle {
    pub(super) fn new(shared: &Arc<WakerShared>, kind: Kind, max_hold: Option<Nanos>) -> Self {
        let rounds = stripe_count().div_ceil(shared.shard_ids().len());
        let shards = (0..rounds).flat_map(|_| shared.shard_ids());
        Self {
            links: Some(
                shards.map(|shard| Link::to_threads(shared, shard, kind, max_hold)).collect(),
            ),
        }
    }

    /// As [`sleep`](super::sleep()), on this engine.
    #[inline]
    pub fn sleep(&self, duration: Duration) -> Sleep {
        Sleep::after(self.link(), duration)
    }

    /// As [`sleep_until`](super::sleep_until), on this engine.
    #[inline]
    pub fn sleep_until(&self, deadline: impl Into<Instant>) -> Sleep {
        Sleep::until(self.link(), deadline.into())
    }

    /// As [`timeout`](super::timeout()), on this engine.
    #[inline]
    pub fn timeout<F: IntoFuture>(&self, duration: Duration, future: F) -> Timeout<F::IntoFuture> {
        Timeout::new(self.sleep(duration), future.into_future())
    }

    /// As [`timeout_at`](super::timeout_at), on this engine.
    #[inline]
    pub fn timeout_at<F: IntoFuture>(
        &self,
        deadline: impl Into<Instant>,
        future: F,
    ) -> Timeout<F::IntoFuture> {
        Timeout::new(self.sleep_until(deadline), future.into_future())
    }

    /// As [`interval`](super::interval()), on this engine.
    ///
    /// # Panics
    ///
    /// If `period` is zero.
    #[track_caller]
    pub fn interval(&self, period: Duration) -> Interval {
        self.interval_at(self.now(), period)
    }

    /// As [`interval_at`](super::interval_at), on this engine.
    ///
    /// # Panics
    ///
    /// If `period` is zero.
    #[track_caller]
    pub fn interval_at(&self, start: impl Into<Instant>, period: Duration) -> Interval {
        Interval::new(self.sleep_until(start), period)
    }

    /// The time on this engine's clock.
    #[must_use]
    pub fn now(&self) -> Instant {
        self.link().map_or_else(clock::now, |link| link.now())
    }

    /// The number of futures that hold a timer. Exact when no other call is in flight.
    #[must_use]
    pub fn pending(&self) -> usize {
        self.read(WakerShared::len, runtime::pending).unwrap_or(0)
    }

    /// Counts and lateness for each shard.
    #[must_use]
    pub fn stats(&self) -> Stats {
        self.read(WakerShared::stats, runtime::stats).unwrap_or(Stats { shards: Vec::new() })
    }

    /// This thread's link to the engine, if the user has chosen one.
    #[inline]
    pub(super) fn link(&self) -> Option<Arc<Link>> {
        let Some(links) = &self.links else { return default::chosen() };
        Some(Arc::clone(&links[thread_index(links.len())]))
    }

    /// Reads the engine that a sleep would use now, without starting it.
    fn read<R>(
        &self,
        of_threads: fn(&WakerShared) -> R,
        of_runtime: fn() -> Option<R>,
    ) -> Option<R> {
        match self.link() {
            Some(link) => Some(of_threads(&link.shared)),
            None => of_runtime().or_else(|| Some(of_threads(default::get()?.0.shared()))),
        }
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.links {
            Some(_) => f.debug_struct("Handle").field("pending", &self.pending()).finish(),
            None => f.write_str("Handle::default()"),
        }
    }
}
