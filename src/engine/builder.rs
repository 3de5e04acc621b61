//! An engine's settings.

use std::num::NonZero;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io, thread};

use crate::error::{BuildError, MAX_RING_CAPACITY};
use crate::key::{MAX_SHARDS, ShardId};
use crate::shard::{Driver, ShardConfig, Shared, Storage};
use crate::sys::process::{CORE_ID_LIMIT, allowed_cores};
use crate::sys::sync::has_wide_atomics;
use crate::util::{Clock, DEFAULT_TICK, ManualClock, Nanos, TickScale};

const DEFAULT_RING_CAPACITY: usize = 8192;

/// Settings for an engine. Invalid ones are reported when it is built.
///
/// [`spawn`](Self::spawn) and [`build`](Self::build) make a plain engine. The layers take a builder
/// too: [`Heartbeats`](crate::Heartbeats), [`Scheduler`](crate::Scheduler) and
/// [`time::Engine`](crate::time::Engine).
///
/// ```
/// use std::time::Duration;
/// use shardwheel::{Builder, Reason};
///
/// let builder = Builder::new().shards(2).tick(Duration::from_millis(10)).max_timers(1);
/// let (timers, _shards) = builder.build()?;
///
/// timers.schedule(1, Duration::from_secs(5), "first")?;
/// let refusal = timers.schedule(2, Duration::from_secs(5), "second").unwrap_err();
/// assert_eq!((refusal.reason(), refusal.into_inner()), (Reason::Full, "second"));
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    shards: Option<usize>,
    tick: Duration,
    max_timers: Option<usize>,
    ring_capacity: usize,
    pub(super) pin_threads: Option<bool>,
    clock: Option<ManualClock>,
    cores: Option<Vec<usize>>,
    pub(super) thread_name: Option<String>,
    pub(super) on_thread_start: Option<StartHook>,
    forgive_stalls: bool,
    max_hold: Option<Nanos>,
}

impl Builder {
    /// Creates a builder with one shard for each usable core, a 1 ms tick, no pinning, and no limit
    /// on timers.
    pub fn new() -> Self {
        Self {
            shards: None,
            tick: DEFAULT_TICK,
            max_timers: None,
            ring_capacity: DEFAULT_RING_CAPACITY,
            pin_threads: None,
            clock: None,
            cores: None,
            thread_name: None,
            on_thread_start: None,
            forgive_stalls: true,
            max_hold: None,
        }
    }

    /// The number of shards, from 1 to 1,024. The default is one for each core that the calling
    /// thread's affinity mask and its container's quota allow.
    pub fn shards(self, n: usize) -> Self {
        Self { shards: Some(n), ..self }
    }

    /// The resolution, from 10 µs to 1 minute. A short tick costs nothing while nothing is due.
    pub fn tick(self, tick: Duration) -> Self {
        Self { tick, ..self }
    }

    /// Refuses timers while `n` are pending, whichever shards they are on. It must not be zero.
    /// This is the one setting that makes all threads write to a shared counter.
    pub fn max_timers(self, n: usize) -> Self {
        Self { max_timers: Some(n), ..self }
    }

    /// The number of messages that each shard's ring holds: from 1 to 2²⁴, rounded up to a power of
    /// two, and 8,192 by default. A full ring is slower, but loses nothing.
    pub fn ring_capacity(self, n: usize) -> Self {
        Self { ring_capacity: n, ..self }
    }

    /// Whether to pin each shard's thread to a core, assigned round-robin from the calling thread's
    /// affinity mask.
    ///
    /// Threads are not pinned by default. Any thread or process that a pinned handler starts
    /// inherits the affinity to that one core. A failure to pin is not an error, and is visible in
    /// the stats.
    pub fn pin_threads(self, pin: bool) -> Self {
        Self { pin_threads: Some(pin), ..self }
    }

    /// Makes one shard for each of these cores, and pins its thread there. If
    /// [`shards`](Self::shards) asks for another number, the shards are assigned to the cores
    /// round-robin.
    ///
    /// ```
    /// let engine = shardwheel::Builder::new().cores([0]).thread_name("timeouts").spawn(|_, _| ())?;
    /// # engine.timers().schedule(0, std::time::Duration::ZERO, ())?;
    /// assert_eq!(engine.timers().shards().len(), 1);
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn cores(self, ids: impl IntoIterator<Item = usize>) -> Self {
        // One id over the limit is enough to report the error, even if `ids` is infinite.
        let cores = Some(ids.into_iter().take(MAX_SHARDS + 1).collect());
        Self { cores, pin_threads: Some(true), ..self }
    }

    /// Names the threads `prefix-0`, `prefix-1` and so on. By default each layer has its own prefix.
    pub fn thread_name(self, prefix: impl Into<String>) -> Self {
        Self { thread_name: Some(prefix.into()), ..self }
    }

    /// Runs `f` on each of the engine's threads, after any pinning and before any handler, for
    /// example to set a priority. Spawning waits for `f` to return. A panic in `f` is counted in
    /// the stats, as a handler's panic is.
    pub fn on_thread_start(self, f: impl Fn(ShardId) + Send + Sync + 'static) -> Self {
        Self { on_thread_start: Some(StartHook(Arc::new(AssertUnwindSafe(Box::new(f))))), ..self }
    }

    /// Runs the engine on a clock that you advance.
    pub fn clock(self, clock: ManualClock) -> Self {
        Self { clock: Some(clock), ..self }
    }

    /// Whether idle timeouts are [deferred](crate::guide::stalls) while this process has a backlog
    /// of unread input. The default is `true`. `false` is the same as a `max_hold` of zero.
    pub fn forgive_stalls(self, forgive: bool) -> Self {
        Self { forgive_stalls: forgive, ..self }
    }

    /// The longest total time for which an idle timeout is [deferred](crate::guide::stalls). The
    /// default is 30 s or the timeout itself, whichever is longer. Only a reader that stays blocked
    /// makes a timeout wait that long.
    ///
    /// ```
    /// # use std::time::Duration;
    /// let builder = shardwheel::Builder::new().max_hold(Duration::from_secs(5));
    /// ```
    pub fn max_hold(self, limit: Duration) -> Self {
        Self { max_hold: Some(limit.into()), ..self }
    }

    /// The limit that `max_hold` and `forgive_stalls` set together. `None` means the default.
    pub(crate) fn configured_max_hold(&self) -> Option<Nanos> {
        if self.forgive_stalls { self.max_hold } else { Some(Nanos::ZERO) }
    }

    /// Checks the settings, and builds an engine for a layer whose timers store an `S`.
    #[expect(clippy::type_complexity, reason = "the pair is taken apart at once")]
    pub(crate) fn build_shards<S>(&self) -> Result<(Arc<Shared<S>>, Vec<Driver<S>>), BuildError>
    where
        S: Storage + Send + Sync + 'static,
    {
        let Self { ring_capacity, max_timers, .. } = *self;
        if !(1..=MAX_RING_CAPACITY).contains(&ring_capacity) {
            return Err(BuildError::RingCapacity(ring_capacity));
        }
        if max_timers == Some(0) {
            return Err(BuildError::MaxTimers);
        }
        if self.thread_name.as_ref().is_some_and(|name| name.contains('\0')) {
            return Err(BuildError::ThreadName);
        }
        if !has_wide_atomics() {
            let cause = "the processor has no 128-bit compare-and-swap";
            return Err(BuildError::Os(io::Error::new(io::ErrorKind::Unsupported, cause)));
        }
        let cores = self.shard_cores()?;
        let (clock, start) = Clock::start(self.clock.clone());
        let scale = TickScale::new(start, self.tick)?;
        let drivers =
            Driver::build_all(ShardConfig { scale, clock, cores, ring_capacity, max_timers })
                .ok_or_else(|| BuildError::Os(io::ErrorKind::OutOfMemory.into()))?;
        Ok((Arc::clone(drivers[0].shared()), drivers))
    }

    /// For each shard, the core that its thread is pinned to if pinning is requested.
    fn shard_cores(&self) -> Result<Vec<Option<usize>>, BuildError> {
        let usable = || thread::available_parallelism().map_or(1, NonZero::get).min(MAX_SHARDS);
        let listed = self.cores.as_ref().map(Vec::len);
        let mut counts = self.shards.into_iter().chain(listed);
        if let Some(count) = counts.find(|count| !(1..=MAX_SHARDS).contains(count)) {
            return Err(BuildError::Shards(count));
        }
        let cores = match (&self.cores, self.pin_threads) {
            (_, Some(false)) => Vec::new(),
            (Some(cores), _) => cores.clone(),
            (None, _) => allowed_cores(),
        };
        if let Some(&id) = cores.iter().find(|&&id| id >= CORE_ID_LIMIT) {
            return Err(BuildError::Core(id));
        }
        let mut cores = cores.into_iter().cycle();
        Ok((0..self.shards.or(listed).unwrap_or_else(usable)).map(|_| cores.next()).collect())
    }
}

/// The closure given to [`Builder::on_thread_start`]. A builder that holds one stays unwind-safe.
#[derive(Clone)]
pub(super) struct StartHook(Arc<AssertUnwindSafe<Box<StartFn>>>);

type StartFn = dyn Fn(ShardId) + Send + Sync;

impl StartHook {
    pub(super) fn call(self, shard: ShardId) {
        (self.0.0)(shard);
    }
}

impl fmt::Debug for StartHook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

impl Default for Builder {
    fn default() -> Self {
        Self::new()
    }
}
