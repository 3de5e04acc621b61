//! Futures that wait, for any executor.
//!
//! The names and meanings are those of `tokio::time`. Deadlines may be std's or tokio's `Instant`, and
//! those that are returned are std's. The [guide](crate::guide::async_timers) has the whole story.
//!
//! ```
//! use shardwheel::time::{Duration, sleep, timeout};
//!
//! futures_executor::block_on(async {
//!     let slow_call = sleep(Duration::from_secs(60));
//!     assert!(timeout(Duration::from_millis(5), slow_call).await.is_err());
//! });
//! ```
//!
//! Inside a tokio runtime, the free functions use shards that the runtime itself drives. Elsewhere
//! they use a default engine, which starts when a timer is first armed. A [`Handle`] offers the same
//! on an [`Engine`] of your own. No sleep allocates, and none holds a timer until it has had to
//! return `Pending`.

mod armed;
mod clock;
mod coop;
mod default;
mod engine;
pub mod error;
mod handle;
#[cfg(any(feature = "tokio", shardwheel_loom))]
pub(crate) mod hosted;
#[cfg(feature = "hyper")]
mod hyper;
mod interval;
mod keepalive;
mod link;
#[cfg_attr(not(feature = "tokio"), path = "no_runtime.rs")]
pub(crate) mod runtime;
mod shard;
mod sleep;
mod timeout;
mod waker_id;
pub(crate) mod watchdog;

#[doc(no_inline)]
pub use std::time::{Duration, Instant};

pub use crate::util::MissedTickBehavior;
pub use engine::Engine;
pub use error::Elapsed;
pub use handle::Handle;
pub use interval::Interval;
pub use keepalive::{Keepalive, KeepaliveEvent};
pub(crate) use shard::ShardPoller;
pub use sleep::Sleep;
pub use timeout::Timeout;

/// Waits until `duration` has passed, counted from this call.
///
/// # Panics
///
/// Like every future made here, the sleep panics when it has to wait in a tokio runtime that was built
/// without `enable_time`, or if the operating system refuses the default engine a thread or memory.
#[inline]
pub fn sleep(duration: Duration) -> Sleep {
    Handle::default().sleep(duration)
}

/// Waits until `deadline`.
#[inline]
pub fn sleep_until(deadline: impl Into<Instant>) -> Sleep {
    Handle::default().sleep_until(deadline)
}

/// Gives `future` until `duration` has passed, counted from this call.
#[inline]
pub fn timeout<F: IntoFuture>(duration: Duration, future: F) -> Timeout<F::IntoFuture> {
    Handle::default().timeout(duration, future)
}

/// Gives `future` until `deadline`.
#[inline]
pub fn timeout_at<F: IntoFuture>(
    deadline: impl Into<Instant>,
    future: F,
) -> Timeout<F::IntoFuture> {
    Handle::default().timeout_at(deadline, future)
}

/// Ticks at once, and then every `period`.
///
/// # Panics
///
/// If `period` is zero.
#[track_caller]
pub fn interval(period: Duration) -> Interval {
    Handle::default().interval(period)
}

/// Ticks at `start`, and then every `period`.
///
/// # Panics
///
/// If `period` is zero.
#[track_caller]
pub fn interval_at(start: impl Into<Instant>, period: Duration) -> Interval {
    Handle::default().interval_at(start, period)
}
