//! An engine whose own threads wake sleepers.
//!
//! A timer's value is a task's waker, and whoever ends the timer owns it. A shard's thread wakes it
//! when it is due, and whoever stops the engine wakes all that are left. A sleeper that arms during
//! the stop is either found by it or refused, so none is left waiting.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::task::Waker;

use super::link::{Kind, Link};
use super::{Handle, default};
use crate::engine::{Builder, Layer, Threads};
use crate::error::BuildError;
use crate::key::ShardId;
use crate::shard::{Drain, Driver, Due, Shared, ValueCell};
use crate::sys::cpu;
use crate::util::{Nanos, catch_panic};

pub(super) type WakerShared = Shared<ValueCell<Waker>>;
pub(super) type WakerDriver = Driver<ValueCell<Waker>>;

/// The most wakers in one [`Batch`].
const BATCH: usize = 1024;

/// Owns the threads that wake sleepers. Dropping it [stops](Self::stop) it.
///
/// ```
/// use shardwheel::time::{Duration, Engine};
/// use shardwheel::{Builder, ManualClock};
///
/// let clock = ManualClock::new();
/// let engine = Engine::spawn(Builder::new().clock(clock.clone()))?;
///
/// let night = engine.handle().sleep(Duration::from_hours(8));
/// clock.advance(Duration::from_hours(8));
/// futures_executor::block_on(night);
/// # Ok::<(), std::io::Error>(())
/// ```
#[must_use = "dropping the engine stops it"]
pub struct Engine {
    threads: Threads<Handle, ValueCell<Waker>>,
}

impl Engine {
    /// Starts one thread for each shard.
    ///
    /// # Errors
    ///
    /// If a setting is out of range, or the operating system refuses a thread or memory.
    pub fn spawn(builder: Builder) -> Result<Self, BuildError> {
        Self::spawn_as(&builder, Kind::Chosen)
    }

    pub(super) fn spawn_as(builder: &Builder, kind: Kind) -> Result<Self, BuildError> {
        let handle = |shared: &_| Ok(Handle::new(shared, kind, builder.configured_max_hold()));
        Ok(Self {
            threads: Threads::spawn(builder, handle, |_, _| {
                (Batch::default(), |_: &mut _, waker: Waker| waker.wake())
            })?,
        })
    }

    #[inline]
    pub(super) fn link(&self) -> Arc<Link> {
        self.handle().link().expect("an engine's handle has links")
    }

    pub(super) fn shared(&self) -> &Arc<WakerShared> {
        &self.threads.shared
    }

    /// The handle that makes futures on this engine. Clone it for other threads.
    #[must_use]
    pub fn handle(&self) -> &Handle {
        &self.threads.handle
    }

    /// Makes this the engine of the free functions, for the rest of the process, inside a
    /// tokio runtime too. A forked child does not inherit it.
    ///
    /// # Errors
    ///
    /// Gives the engine back if another was made the default, or the default one has started.
    pub fn make_default(self) -> Result<(), Self> {
        default::choose(self)
    }

    /// Stops the engine, and wakes every sleeper from the calling thread. From now on, polling a
    /// future whose time has not come panics.
    pub fn stop(&self) {
        wake_sleepers(self.shared(), self.shared().shard_ids());
    }

    /// [Stops](Self::stop) the engine and waits for its threads, unless it is itself called on an
    /// engine's thread. Dropping it does the same.
    pub fn shutdown(self) {}
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.stop();
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Engine").field(&self.threads.handle).finish()
    }
}

/// Wakers that are due. They are woken in a run, so that the cache misses on their tasks overlap,
/// and an executor does not go back to sleep between one and the next.
#[derive(Default)]
pub(super) struct Batch(VecDeque<Waker>);

impl Layer for Batch {
    type Storage = ValueCell<Waker>;
    type Event = Waker;
    const THREAD_NAME: &'static str = "sw-time";

    fn on_expire(
        &mut self,
        due: &mut Due<'_, Self::Storage>,
        _: impl FnOnce(&mut Due<'_, Self::Storage>, Nanos) -> bool,
    ) -> Option<Waker> {
        due.deliver().map(|timer| timer.value)
    }

    fn pop(&mut self, driver: &mut WakerDriver, now: Nanos) -> Option<Waker> {
        if self.0.is_empty() {
            while self.0.len() < BATCH
                && let Some(waker) = driver.pop(now, |due| self.on_expire(due, |_, _| false))
            {
                cpu::prefetch(waker.data());
                self.0.push_back(waker);
            }
        }
        self.0.pop_front()
    }
}

/// Stops `shards`, and wakes the tasks that wait on them.
pub(super) fn wake_sleepers(shared: &Arc<WakerShared>, shards: impl IntoIterator<Item = ShardId>) {
    for timer in Drain::new(shared, shards) {
        catch_panic(|| timer.value.wake());
    }
}
