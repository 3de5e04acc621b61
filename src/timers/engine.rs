//! Builds a plain engine, on threads of its own or for the user's loops.

use std::fmt;

use super::handle::Timers;
use super::shard::Shard;
use crate::engine::{Builder, Threads, collect_with_capacity};
use crate::error::BuildError;
use crate::key::{ShardId, Timer};
use crate::shard::ValueCell;

impl Builder {
    /// Starts one thread for each shard. Each calls its own clone of `on_expiry`. See [`Engine`].
    ///
    /// # Errors
    ///
    /// If a setting is out of range, or the operating system refuses a thread or memory.
    pub fn spawn<T, F>(self, on_expiry: F) -> Result<Engine<T>, BuildError>
    where
        T: Send + 'static,
        F: FnMut(&Timers<T>, Timer<T>) + Clone + Send + 'static,
    {
        self.spawn_with(|_| on_expiry.clone())
    }

    /// As [`spawn`](Self::spawn), with a handler that `make_handler` makes for each shard.
    ///
    /// # Errors
    ///
    /// As for [`spawn`](Self::spawn).
    pub fn spawn_with<T, F>(
        self,
        mut make_handler: impl FnMut(ShardId) -> F,
    ) -> Result<Engine<T>, BuildError>
    where
        T: Send + 'static,
        F: FnMut(&Timers<T>, Timer<T>) + Send + 'static,
    {
        let make_worker = |timers: &Timers<T>, shard| {
            let mut handler = make_handler(shard);
            (timers.clone(), move |timers: &mut Timers<T>, timer| handler(timers, timer))
        };
        Threads::spawn(&self, |shared| Ok(Timers::new(shared)), make_worker).map(Engine)
    }

    /// Starts no threads: each of your event loops takes one [`Shard`]. The shards are returned in
    /// order of id.
    ///
    /// # Errors
    ///
    /// If a setting is out of range, or the operating system refuses memory.
    pub fn build<T: Send + 'static>(self) -> Result<(Timers<T>, Vec<Shard<T>>), BuildError> {
        let (shared, drivers) = self.build_shards()?;
        Ok((
            Timers::new(&shared),
            drivers.into_iter().map(|driver| Shard::new(driver, &self)).collect(),
        ))
    }
}

/// Owns one thread for each shard, from [`Builder::spawn`]. Each thread sleeps until a timer is
/// due.
///
/// The handler runs on those threads. It may block, panic, use the timers or stop the engine; while
/// it blocks, only its own shard's timers wait. If the engine was spawned inside a tokio runtime, the
/// handler may call `tokio::spawn`. Dropping the engine stops it and drops the pending
/// values, even while [`Timers`] clones live.
///
/// ```
/// use std::{sync::mpsc, time::Duration};
/// use shardwheel::Builder;
///
/// let (sender, fired) = mpsc::channel();
/// let engine = Builder::new().spawn(move |_, timer| _ = sender.send(timer.value))?;
/// engine.timers().schedule(1, Duration::from_millis(5), "soon")?;
/// engine.timers().schedule(2, Duration::from_hours(1), "later")?;
///
/// assert_eq!(fired.recv(), Ok("soon"));
/// assert_eq!(engine.timers().stats().fired(), 1);
/// assert_eq!(engine.shutdown()[0].value, "later");
/// # Ok::<(), std::io::Error>(())
/// ```
#[must_use = "dropping the engine stops it"]
pub struct Engine<T>(Threads<Timers<T>, ValueCell<T>>);

impl<T> Engine<T> {
    /// The handle for scheduling. Clone it for other threads.
    #[must_use]
    pub fn timers(&self) -> &Timers<T> {
        &self.0.handle
    }

    /// Stops the engine, and returns the timers that never fired, in no particular order.
    ///
    /// It waits for running handlers to return, unless it is itself called on an engine's thread.
    pub fn shutdown(self) -> Vec<Timer<T>> {
        collect_with_capacity(self.timers().len(), self.drain())
    }

    /// As [`shutdown`](Self::shutdown), but yields the timers one at a time, and so needs no
    /// memory for them. Those that you do not consume are dropped with the iterator.
    ///
    /// ```
    /// # use std::{io::Write, time::Duration};
    /// # let engine = shardwheel::Builder::new().spawn(|_, _| ())?;
    /// # engine.timers().schedule(1, Duration::from_hours(1), "later")?;
    /// # let mut file = Vec::new();
    /// for timer in engine.drain() {
    ///     writeln!(file, "{}", timer.value)?;
    /// }
    /// # assert_eq!(file, b"later\n");
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn drain(mut self) -> impl Iterator<Item = Timer<T>> {
        self.0.drain()
    }
}

impl<T> fmt::Debug for Engine<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Engine").field(self.timers()).finish()
    }
}
