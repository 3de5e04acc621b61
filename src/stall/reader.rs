//! The activity that one reading thread publishes, and the public [`Reader`] that wraps it.
//!
//! The reading thread writes its [`Progress`], and every shard's owner samples it. A reader never
//! wakes an owner: an owner with deferred timers samples again shortly, so no wake-up can be lost.
//! During an async wait, any thread may also end the wait through the [`TimestampingWaker`].

use std::fmt;
use std::future::{IntoFuture, poll_fn};
use std::mem::DropGuard;
use std::pin::pin;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Wake, Waker};

use super::constants::MIN_IDLE_WAIT;
use crate::sys::sync::AtomicU64;
use crate::util::{Clock, Nanos};

/// The value of `Progress::wait_end` during a blocking wait.
const BLOCKING_WAIT: Nanos = Nanos::MAX;
/// The value of `Progress::wait_end` during an async wait. It differs from `BLOCKING_WAIT` so that a
/// leftover waker cannot end a later blocking wait.
const ASYNC_WAIT: Nanos = Nanos(u64::MAX - 1);

/// One reader's activity, as an owner sees it at one moment.
pub(super) struct Sample {
    /// The reader's latest poll began at this time.
    pub(super) poll_start: Nanos,
    /// The time at which that poll ended, or the time of the sample if it is still in progress.
    pub(super) poll_end: Nanos,
    pub(super) watermark: Nanos,
}

/// The timestamps that one reader publishes.
#[repr(align(128))]
pub(crate) struct Progress {
    wait_start: AtomicU64,
    wait_end: AtomicU64,
    watermark: AtomicU64,
}

impl Progress {
    /// A reader that has no input from before `now`.
    pub(super) fn new(now: Nanos) -> Self {
        Self {
            wait_start: AtomicU64::new(now.0),
            wait_end: AtomicU64::new(now.0),
            watermark: AtomicU64::new(now.0),
        }
    }

    /// Publishes that the reader starts a blocking wait for input at `now`.
    #[inline]
    pub(crate) fn begin_wait(&self, now: Nanos) {
        self.publish_wait(now, BLOCKING_WAIT);
    }

    /// Publishes that the reader is not waiting, and polled at `now`.
    #[cfg(feature = "mio")]
    pub(crate) fn record_poll(&self, now: Nanos) {
        self.publish_wait(now, now);
    }

    /// Publishes that the current wait ended at `now`.
    #[inline]
    pub(crate) fn end_wait(&self, now: Nanos) {
        self.wait_end.store(now.0, Relaxed);
    }

    /// As [`Self::end_wait`], for a wait whose length shows whether input was queued.
    #[inline]
    pub(super) fn end_read(&self, now: Nanos) {
        self.end_wait(now);
        self.advance_if_blocked(now);
    }

    /// Publishes that all activity that arrived by `watermark` has been reported.
    #[inline]
    pub(crate) fn set_watermark(&self, watermark: Nanos) {
        // Release: pairs with the load of `watermark` in `sample`, or an owner could end a timer
        // ahead of a reset that this watermark covers. Loom cannot see the need for Release: it
        // never moves the owner's CAS ahead of that load.
        self.watermark.store(watermark.0, Release);
    }

    pub(super) fn sample(&self, now: Nanos) -> Sample {
        // Acquire: pairs with the store of `wait_end` in `publish_wait`.
        let wait_end = Nanos(self.wait_end.load(Acquire));
        let poll_start = Nanos(self.wait_start.load(Relaxed));
        let is_idle = wait_end >= ASYNC_WAIT && now - poll_start >= MIN_IDLE_WAIT;
        // Acquire: pairs with the store of `watermark` in `set_watermark`. Loom cannot see the need
        // for Acquire, as stated there.
        let watermark = if is_idle { now } else { Nanos(self.watermark.load(Acquire)) };
        Sample { poll_start, poll_end: wait_end.min(now), watermark }
    }

    #[inline]
    fn publish_wait(&self, start: Nanos, end: Nanos) {
        self.wait_start.store(start.0, Relaxed);
        // Release: pairs with the load of `wait_end` in `sample`, or an owner could combine this
        // wait with an earlier `wait_start`, and mistake a busy reader for an idle one.
        self.wait_end.store(end.0, Release);
    }

    /// Moves the watermark to the start of the latest wait, if that wait blocked until `now`.
    #[inline]
    fn advance_if_blocked(&self, now: Nanos) {
        let wait_start = Nanos(self.wait_start.load(Relaxed));
        if now - wait_start >= MIN_IDLE_WAIT {
            self.set_watermark(wait_start);
        }
    }

    /// Ends the async wait at `now`, unless it has ended already.
    fn end_async_wait(&self, now: Nanos) {
        if self.wait_end.compare_exchange(ASYNC_WAIT.0, now.0, Relaxed, Relaxed).is_ok() {
            self.advance_if_blocked(now);
        }
    }
}

/// Tells an engine when one thread waits for input, so that no peer is timed out while its messages
/// are queued for that thread.
///
/// Each thread that reports activity takes a `Reader`, for example from [`Heartbeats::reader`], and
/// makes its blocking read inside [`wait`](Self::wait). Drop it when the thread stops reading. [The
/// stall rule](crate::guide::stalls#which-loops-need-a-reader) lists the loops that need one.
///
/// ```
/// use std::{sync::mpsc, time::Duration};
/// use shardwheel::{Builder, Heartbeats, Policy};
///
/// let policy = Policy::dead_after(Duration::from_secs(60));
/// let engine = Heartbeats::spawn(Builder::new(), policy, |_, event| println!("{event:?}"))?;
/// let beats = engine.heartbeats();
/// # let (sender, messages) = mpsc::channel();
/// # sender.send(beats.watch(7)?).unwrap();
/// # drop(sender);
///
/// let mut reader = beats.reader();
/// while let Ok(watch) = reader.wait(|| messages.recv()) {
///     beats.beat(watch);
/// }
/// # Ok::<(), std::io::Error>(())
/// ```
///
/// [`Heartbeats::reader`]: crate::Heartbeats::reader
#[must_use = "dropping a reader ends its protection"]
pub struct Reader(Arc<TimestampingWaker>);

impl Reader {
    pub(super) fn new(progress: Arc<Progress>, clock: Clock) -> Self {
        let task = Mutex::new(Waker::noop().clone());
        Self(Arc::new(TimestampingWaker { progress, clock, task }))
    }

    /// Runs `read`, which should block until there is input, and do nothing else.
    ///
    /// A `read` that blocks shows that the thread has no backlog. The time between two calls is a
    /// stall if it exceeds 20 ms.
    #[inline]
    pub fn wait<T>(&mut self, read: impl FnOnce() -> T) -> T {
        let TimestampingWaker { progress, clock, .. } = &*self.0;
        progress.begin_wait(clock.upper_bound());
        let _end_wait = DropGuard::new((), |()| progress.end_read(clock.upper_bound()));
        read()
    }

    /// As [`wait`](Self::wait), for async code that is not a task of the engine's tokio runtime: on
    /// another executor, or in the body of `#[tokio::main]`. It is as cancel-safe as `read` is.
    ///
    /// The wait ends when `read` is woken, so an executor that is then slow to poll it counts as
    /// stalled. If the stalled thread is also the one that polls the sockets, nothing wakes `read`.
    /// Put [`wait`](Self::wait) around that thread's poll instead.
    pub async fn wait_async<F: IntoFuture>(&mut self, read: F) -> F::Output {
        let TimestampingWaker { progress, clock, task } = &*self.0;
        let waker = Waker::from(Arc::clone(&self.0));
        let mut read = pin!(read.into_future());
        let _end_wait = DropGuard::new((), |()| progress.end_async_wait(clock.upper_bound()));
        poll_fn(|cx| {
            task.lock().unwrap_or_else(PoisonError::into_inner).clone_from(cx.waker());
            let now = clock.upper_bound();
            progress.end_async_wait(now);
            progress.publish_wait(now, ASYNC_WAIT);
            read.as_mut().poll(&mut Context::from_waker(&waker))
        })
        .await
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        // A leftover waker may keep the `Progress` registered. An endless wait defers nothing.
        self.0.progress.publish_wait(Nanos::ZERO, BLOCKING_WAIT);
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader").finish_non_exhaustive()
    }
}

/// Ends a reader's async wait at the moment that input arrives, and then wakes the reader's task.
struct TimestampingWaker {
    progress: Arc<Progress>,
    clock: Clock,
    task: Mutex<Waker>,
}

impl Wake for TimestampingWaker {
    fn wake(self: Arc<Self>) {
        self.progress.end_async_wait(self.clock.upper_bound());
        let task = self.task.lock().unwrap_or_else(PoisonError::into_inner).clone();
        task.wake();
    }
}
