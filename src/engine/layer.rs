//! The interface between a layer and the owner of its shard.

use std::time::{Duration, Instant};

use crate::key::Timer;
use crate::shard::{Drain, Driver, Due, Storage};
use crate::util::Nanos;

/// Turns one shard's due timers into a layer's events.
///
/// No method runs user code. So a panic in one is a bug in this crate, and stops the shard.
pub(crate) trait Layer {
    type Storage: Storage;
    type Event;

    /// The prefix of an engine's thread names. Linux shows 15 bytes, including the shard's index.
    const THREAD_NAME: &'static str;

    /// Ends, re-arms or borrows a due timer, as for [`Driver::pop`].
    ///
    /// Before it ends an idle timeout, this method calls `try_defer` with that timeout's length. If
    /// the result is `true`, it must not change the timer.
    fn on_expire(
        &mut self,
        due: &mut Due<'_, Self::Storage>,
        try_defer: impl FnOnce(&mut Due<'_, Self::Storage>, Nanos) -> bool,
    ) -> Option<Self::Event>;

    /// Returns one event that is due at `now`.
    fn pop(&mut self, driver: &mut Driver<Self::Storage>, now: Nanos) -> Option<Self::Event> {
        driver.pop(now, |due| self.on_expire(due, |_, _| false))
    }

    /// As [`Driver::prepare_to_park`].
    fn prepare_to_park(
        &mut self,
        driver: &mut Driver<Self::Storage>,
        now: Nanos,
    ) -> Option<Duration> {
        driver.prepare_to_park(now)
    }
}

/// A shard together with its layer's state.
pub(crate) struct Owner<L: Layer> {
    pub(crate) driver: Driver<L::Storage>,
    pub(crate) layer: L,
}

impl<L: Layer> Owner<L> {
    #[inline]
    pub(crate) fn pop(&mut self, now: Nanos) -> Option<L::Event> {
        self.layer.pop(&mut self.driver, now)
    }

    pub(crate) fn prepare_to_park(&mut self, now: Nanos) -> Option<Duration> {
        self.layer.prepare_to_park(&mut self.driver, now)
    }

    #[inline]
    pub(crate) fn pop_at(&mut self, now: Instant) -> Option<L::Event> {
        self.pop(self.driver.shared().scale.since_start(now))
    }

    pub(crate) fn next_timeout(&mut self, now: Instant) -> Option<Duration> {
        self.prepare_to_park(self.driver.shared().scale.since_start(now))
    }

    /// Stops the shard, and yields its timers.
    pub(crate) fn drain(self) -> impl Iterator<Item = Timer<<L::Storage as Storage>::Value>> {
        Drain::new(self.driver.shared(), [self.driver.id()]).with_drivers(self.driver)
    }
}

/// Allocates once for a shutdown's result. A vector that grows by doubling needs up to three times
/// the memory.
pub(crate) fn collect_with_capacity<T>(capacity: usize, items: impl Iterator<Item = T>) -> Vec<T> {
    let mut collected = Vec::with_capacity(capacity);
    collected.extend(items);
    collected
}

/// The public methods of every handle, which has a field `shared`. `$items` is the noun for its
/// timers in the generated docs.
macro_rules! handle_methods {
    ($items:literal) => {
        #[doc = concat!("The number of ", $items, ". Exact when no other call is in flight.")]
        #[must_use]
        pub fn len(&self) -> usize {
            self.shared.len()
        }

        #[doc = concat!("Whether there are no ", $items, ".")]
        #[must_use]
        pub fn is_empty(&self) -> bool {
            self.len() == 0
        }

        /// The time on this engine's clock.
        #[must_use]
        pub fn now(&self) -> std::time::Instant {
            self.shared.clock.instant()
        }

        /// Stops the engine: nothing more is delivered or accepted. It does not block.
        ///
        #[doc = concat!("The ", $items, " can still be ended, and a shutdown returns them.")]
        pub fn stop(&self) {
            self.shared.stop();
        }

        /// Whether every shard has stopped. Always `true` for a spawned engine in a forked child.
        #[must_use]
        pub fn is_stopped(&self) -> bool {
            self.shared.is_stopped()
        }

        /// Counts and lateness for each shard.
        #[must_use]
        pub fn stats(&self) -> $crate::shard::Stats {
            self.shared.stats()
        }
    };
    ($items:literal, routed $(<$param:ident>)?) => {
        $crate::engine::handle_methods!($items);

        /// The shard that `route` selects.
        #[inline]
        pub fn shard_of(&self, route: impl Into<$crate::route::Route>) -> $crate::key::ShardId {
            self.shared.shard_of(route.into())
        }

        /// The engine's shards, in order.
        #[must_use]
        pub fn shards(&self) -> impl ExactSizeIterator<Item = $crate::key::ShardId> + use<$($param)?> {
            self.shared.shard_ids()
        }
    };
}
pub(crate) use handle_methods;

/// The public methods of every shard, which has a field `owner`.
macro_rules! shard_methods {
    () => {
        /// This shard's id, which is also a route to it.
        #[must_use]
        pub fn id(&self) -> $crate::key::ShardId {
            self.owner.driver.id()
        }

        /// How long you may sleep before the next pop. `None` means until woken. Call it last before
        /// each sleep, since it also tells other threads when you will wake.
        pub fn next_timeout(&mut self, now: std::time::Instant) -> Option<std::time::Duration> {
            self.owner.next_timeout(now)
        }

        /// Sets the callback with which other threads end your sleep early. They do so for an
        /// earlier deadline, a ring that is filling, a slab that has grown, or a stop.
        ///
        /// `wake` is called on their thread, about once for each sleep. It must not block, and its
        /// effect must last until you sleep, as that of `Thread::unpark` or `mio::Waker::wake` does.
        /// It may call the engine, and may then be called again from inside that call.
        pub fn wake_with(&mut self, wake: impl Fn() + Send + Sync + 'static) {
            self.owner.driver.wake_with(std::sync::Arc::new(wake));
        }

        /// Pins the calling thread to this shard's core. Threads that it starts later inherit that
        /// affinity.
        ///
        /// Returns `false` if the operating system refuses, or if the builder was given
        /// [`pin_threads(false)`](crate::Builder::pin_threads).
        pub fn pin_current_thread(&self) -> bool {
            self.owner.driver.pin_current_thread()
        }

        /// Whether this shard has stopped.
        #[must_use]
        pub fn is_stopped(&self) -> bool {
            self.owner.driver.is_stopped()
        }
    };
}
pub(crate) use shard_methods;
