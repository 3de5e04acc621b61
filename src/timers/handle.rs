//! The handle through which any thread schedules, resets and cancels.

use std::borrow::Borrow;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::engine::{Layer, handle_methods};
use crate::error::ScheduleError;
use crate::key::{Key, Timer};
use crate::route::Route;
use crate::shard::{Due, Shared, Tag, ValueCell};
use crate::stall::{compress_timeout, decompress_timeout};
use crate::util::{Nanos, Tick};

/// A handle on an engine's timers, for any number of threads. Clones share the engine.
///
/// Scheduling, resetting and cancelling take no lock and never wait for another thread. Each timer
/// ends exactly once: it fires, is cancelled, or is returned by a shutdown.
///
/// ```
/// use std::time::Duration;
/// use shardwheel::Builder;
///
/// let engine = Builder::new().spawn(|_, timer| println!("{} timed out", timer.value))?;
/// let timers = engine.timers();
///
/// let connection = 7;
/// let key = timers.schedule(connection, Duration::from_secs(60), "request 1")?;
/// assert!(timers.reset(key, Duration::from_secs(90)));
/// assert_eq!(timers.cancel(key), Some("request 1"));
/// assert_eq!(timers.cancel(key), None);
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct Timers<T> {
    pub(crate) shared: Arc<Shared<ValueCell<T>>>,
}

impl<T> Timers<T> {
    pub(crate) fn new(shared: &Arc<Shared<ValueCell<T>>>) -> Self {
        Self { shared: Arc::clone(shared) }
    }

    /// Adds a timer that fires `delay` from now, on the shard that `route` picks.
    ///
    /// # Errors
    ///
    /// If the engine is full or stopped, memory allocation fails, or there is no such shard. The
    /// error contains `value`.
    #[inline(always)]
    pub fn schedule(
        &self,
        route: impl Into<Route>,
        delay: Duration,
        value: T,
    ) -> Result<Key, ScheduleError<T>> {
        self.shared.schedule(
            route.into(),
            self.shared.tick_after(delay),
            tag_for_delay(delay),
            value,
        )
    }

    /// Adds a timer that fires at `deadline`, or at the next tick if that has passed.
    ///
    /// # Errors
    ///
    /// As for [`schedule`](Self::schedule).
    #[inline(always)]
    pub fn schedule_at(
        &self,
        route: impl Into<Route>,
        deadline: Instant,
        value: T,
    ) -> Result<Key, ScheduleError<T>> {
        let (route, tick) = (route.into(), self.shared.scale.deadline_tick(deadline));
        let tag = self.tag_for_tick(tick, self.shared.min_tick(self.shared.shard_of(route)));
        self.shared.schedule(route, tick, tag, value)
    }

    /// Sets a timer's deadline to `delay` from now, which may be earlier or later than its old
    /// deadline. `key` stays valid.
    ///
    /// If this returns `true`, the old deadline is never delivered, even if it had passed. `false`
    /// means that the timer has ended, is being delivered, or was passed to
    /// [`expire`](Self::expire).
    #[inline(always)]
    pub fn reset(&self, key: Key, delay: Duration) -> bool {
        self.reset_to(key, self.shared.tick_after(delay), tag_for_delay(delay))
    }

    /// As [`reset`](Self::reset), but takes an absolute `deadline`. This saves reading the clock.
    #[inline(always)]
    pub fn reset_at(&self, key: Key, deadline: Instant) -> bool {
        let tick = self.shared.scale.deadline_tick(deadline);
        self.shared.update(key, move |state, min_tick| {
            Some(state.reset_to(tick, min_tick)?.with_tag(self.tag_for_tick(tick, min_tick)))
        })
    }

    /// Resets each of `keys`, and returns the number of timers that were still pending. Much faster
    /// than a loop: it reads the clock once and overlaps the cache misses.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # let (timers, _shards) = shardwheel::Builder::new().build()?;
    /// let limit = Duration::from_secs(30);
    /// let active = [timers.schedule(1, limit, ())?, timers.schedule(2, limit, ())?];
    /// timers.cancel(active[0]);
    /// assert_eq!(timers.reset_many(&active, limit), 1);
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn reset_many(&self, keys: &[Key], delay: Duration) -> usize {
        let (tick, tag) = (self.shared.tick_after(delay), tag_for_delay(delay));
        self.shared
            .count_prefetched(keys.iter().copied(), false, |key| self.reset_to(key, tick, tag))
    }

    /// Ends a timer and returns its value; it will never fire. `None` means that it has already
    /// ended.
    #[inline(always)]
    pub fn cancel(&self, key: Key) -> Option<T> {
        self.shared.cancel(key).flatten()
    }

    /// Prefetches a timer into the processor's cache, so that a call on it a little later need not
    /// wait for memory. With many timers, that wait is most of a call's cost.
    ///
    /// This helps when `key` itself is already in the cache. Directly after a cache miss on loading
    /// `key`, it can cost more than it saves. So load the struct that stores `key`, such as a
    /// connection's state, one or two messages earlier.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # let (timers, _shards) = shardwheel::Builder::new().build()?;
    /// # let ready = [timers.schedule(1, Duration::from_secs(30), ())?];
    /// for &key in &ready {
    ///     timers.prefetch(key);
    ///     // Read the connection's socket here, while the prefetch loads the timer.
    ///     timers.reset(key, Duration::from_secs(30));
    /// }
    /// # Ok::<(), std::io::Error>(())
    /// ```
    #[inline]
    pub fn prefetch(&self, key: Key) {
        self.shared.prefetch(key, true);
    }

    /// Makes a timer due now, ahead of any others that are waiting to be delivered. It can still be
    /// cancelled, but no longer reset. Returns `false` if it has ended.
    pub fn expire(&self, key: Key) -> bool {
        self.shared.evict(key)
    }

    /// Resets the timer in `key` to `deadline`, or cancels it if `deadline` is `None`. If there is
    /// a deadline but no timer that can be reset, this schedules `value()` and stores the new key
    /// in `key`.
    ///
    /// This suits a protocol such as QUIC, which recomputes one optional deadline after each event.
    /// A timer that was passed to [`expire`](Self::expire) cannot be reset, so it still fires.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # let (timers, _shards) = shardwheel::Builder::new().build()?;
    /// let (connection, mut key) = (7, None);
    /// timers.set(connection, &mut key, Some(timers.now() + Duration::from_secs(1)), || "loss")?;
    /// assert_eq!(timers.len(), 1);
    /// timers.set(connection, &mut key, None, || "loss")?;
    /// assert_eq!((timers.len(), key), (0, None));
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`schedule`](Self::schedule). `key` is then `None`.
    pub fn set(
        &self,
        route: impl Into<Route>,
        key: &mut Option<Key>,
        deadline: Option<Instant>,
        value: impl FnOnce() -> T,
    ) -> Result<(), ScheduleError<T>> {
        match (key.take(), deadline) {
            (old, None) => drop(old.and_then(|old| self.cancel(old))),
            (Some(old), Some(deadline)) if self.reset_at(old, deadline) => *key = Some(old),
            (_, Some(deadline)) => *key = Some(self.schedule_at(route, deadline, value())?),
        }
        Ok(())
    }

    /// A pending timer's deadline, rounded up to its tick.
    #[must_use]
    pub fn deadline(&self, key: Key) -> Option<Instant> {
        self.shared.deadline(key)
    }

    /// A guard that cancels `key`'s timer when it is dropped. It holds a clone of this handle; to
    /// borrow instead, use [`CancelOnDrop::new`].
    pub fn cancel_on_drop(&self, key: Key) -> CancelOnDrop<T> {
        CancelOnDrop::new(self.clone(), key)
    }

    handle_methods!("pending timers", routed<T>);

    #[inline(always)]
    fn reset_to(&self, key: Key, tick: Tick, tag: Tag) -> bool {
        self.shared
            .update(key, move |state, min_tick| Some(state.reset_to(tick, min_tick)?.with_tag(tag)))
    }

    /// As [`tag_for_delay`], with the delay counted from the shard's last poll to save a clock read.
    #[inline]
    fn tag_for_tick(&self, tick: Tick, min_tick: Tick) -> Tag {
        let delay = self.shared.scale.start_of(tick + 1 - min_tick.0);
        Tag(compress_timeout(delay.unwrap_or_default()))
    }
}

/// A timer's tag holds its delay, which bounds how long `Shard::poll` may defer it.
#[inline]
fn tag_for_delay(delay: Duration) -> Tag {
    Tag(compress_timeout(delay.into()))
}

impl<T> Layer for Timers<T> {
    type Storage = ValueCell<T>;
    type Event = Timer<T>;
    const THREAD_NAME: &'static str = "shardwheel";

    fn on_expire(
        &mut self,
        due: &mut Due<'_, ValueCell<T>>,
        try_defer: impl FnOnce(&mut Due<'_, ValueCell<T>>, Nanos) -> bool,
    ) -> Option<Timer<T>> {
        let timeout = decompress_timeout(due.state().tag.0);
        if try_defer(due, timeout) { None } else { due.deliver() }
    }
}

impl<T> Clone for Timers<T> {
    fn clone(&self) -> Self {
        Self { shared: Arc::clone(&self.shared) }
    }
}

impl<T> fmt::Debug for Timers<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Timers")
            .field("len", &self.len())
            .field("shards", &self.shards().len())
            .field("tick", &self.shared.scale.tick())
            .finish_non_exhaustive()
    }
}

/// Cancels a timer when it is dropped. `H` is a [`Timers`] or a reference to one.
#[derive(Debug)]
#[must_use = "dropping the guard cancels the timer"]
pub struct CancelOnDrop<T, H: Borrow<Timers<T>> = Timers<T>> {
    timers: H,
    key: Key,
    value: PhantomData<fn() -> T>,
}

impl<T, H: Borrow<Timers<T>>> CancelOnDrop<T, H> {
    /// Guards `key`'s timer.
    pub fn new(timers: H, key: Key) -> Self {
        Self { timers, key, value: PhantomData }
    }

    /// The timer's key.
    pub fn key(&self) -> Key {
        self.key
    }

    /// Consumes the guard and leaves the timer pending.
    pub fn disarm(mut self) -> Key {
        std::mem::replace(&mut self.key, Key::STALE)
    }
}

impl<T, H: Borrow<Timers<T>>> Drop for CancelOnDrop<T, H> {
    fn drop(&mut self) {
        self.timers.borrow().cancel(self.key);
    }
}
