//! `tokio::time`, with its signatures, its `Instant` and its panics, on this crate's timers.
//!
//! To switch from tokio, change the import. Tests still call tokio's `pause`, `advance` and
//! `resume`, and these timers follow them.
//!
//! ```
//! use shardwheel::tokio::time::{Duration, Instant, sleep, timeout}; // was: use tokio::time::..
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
//! let started = Instant::now();
//! assert!(timeout(Duration::from_secs(1), sleep(Duration::from_hours(1))).await.is_err());
//! assert_eq!(started.elapsed(), Duration::from_secs(1));
//! # }
//! ```
//!
//! # Panics
//!
//! As in tokio, each function panics outside a runtime, and in one built without `enable_time`. The
//! functions of [`crate::time`] need no runtime.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

#[doc(no_inline)]
pub use ::tokio::time::{Duration, Instant};

use crate::time;
use crate::time::runtime::require_timers;
pub use crate::time::{MissedTickBehavior, Timeout};

/// The errors, at the paths where tokio has them.
pub mod error {
    #[doc(no_inline)]
    pub use ::tokio::time::error::Error;

    pub use crate::time::Elapsed;
}

/// tokio clamps a longer delay to this, so that adding it to an `Instant` cannot overflow.
const LONGEST_DELAY: Duration = Duration::from_hours(30 * 365 * 24);

/// Waits until `duration` has passed, or 30 years if that is less.
#[inline]
#[track_caller]
pub fn sleep(duration: Duration) -> Sleep {
    require_timers();
    Sleep(time::sleep(duration.min(LONGEST_DELAY)))
}

/// Waits until `deadline`.
#[inline]
#[track_caller]
pub fn sleep_until(deadline: Instant) -> Sleep {
    require_timers();
    Sleep(time::sleep_until(deadline))
}

/// Requires `future` to complete within `duration`.
#[inline]
#[track_caller]
pub fn timeout<F: IntoFuture>(duration: Duration, future: F) -> Timeout<F::IntoFuture> {
    require_timers();
    time::timeout(duration, future)
}

/// Requires `future` to complete by `deadline`.
#[inline]
#[track_caller]
pub fn timeout_at<F: IntoFuture>(deadline: Instant, future: F) -> Timeout<F::IntoFuture> {
    require_timers();
    time::timeout_at(deadline, future)
}

/// Ticks at once, and then every `period`.
///
/// # Panics
///
/// If `period` is zero.
#[track_caller]
pub fn interval(period: Duration) -> Interval {
    interval_at(time::Handle::default().now().into(), period)
}

/// Ticks at `start`, and then every `period`.
///
/// # Panics
///
/// If `period` is zero.
#[track_caller]
pub fn interval_at(start: Instant, period: Duration) -> Interval {
    assert!(!period.is_zero(), "`period` must be non-zero.");
    require_timers();
    Interval(time::interval_at(start, period.min(LONGEST_DELAY)))
}

/// A [`time::Sleep`] with tokio's methods, from [`sleep`] or [`sleep_until`].
#[derive(Debug)]
#[must_use = "a future does nothing unless it is awaited"]
pub struct Sleep(time::Sleep);

impl Sleep {
    /// When the sleep ends.
    #[must_use]
    pub fn deadline(&self) -> Instant {
        self.0.deadline().into()
    }

    /// Whether the sleep has been polled, and its timer has fired for the deadline.
    #[must_use]
    pub fn is_elapsed(&self) -> bool {
        self.0.has_fired()
    }

    /// Sets the deadline to an earlier or a later time, even if the sleep has completed.
    #[inline]
    pub fn reset(self: Pin<&mut Self>, deadline: Instant) {
        self.get_mut().0.reset(deadline);
    }

    /// As [`reset`](Self::reset), with a deadline of `delay` from now. This is cheaper than reading
    /// the clock.
    #[inline]
    pub fn reset_after(self: Pin<&mut Self>, delay: Duration) {
        self.get_mut().0.reset_after(delay.min(LONGEST_DELAY));
    }
}

impl Future for Sleep {
    type Output = ();

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        Pin::new(&mut self.0).poll(cx)
    }
}

/// A [`time::Interval`] with tokio's `Instant`, from [`interval`] or [`interval_at`]. It is also an
/// endless `Stream`.
#[derive(Debug)]
pub struct Interval(time::Interval);

impl Interval {
    /// Waits for the next tick, and returns when it was due. Dropping this future loses no tick.
    pub async fn tick(&mut self) -> Instant {
        poll_fn(|cx| self.poll_tick(cx)).await
    }

    /// As [`time::Interval::poll_tick`].
    pub fn poll_tick(&mut self, cx: &mut Context<'_>) -> Poll<Instant> {
        self.0.poll_tick(cx).map(Instant::from)
    }

    /// As [`time::Interval::reset`].
    pub fn reset(&mut self) {
        self.0.reset();
    }

    /// As [`time::Interval::reset_immediately`].
    pub fn reset_immediately(&mut self) {
        self.0.reset_immediately();
    }

    /// As [`time::Interval::reset_after`].
    pub fn reset_after(&mut self, delay: Duration) {
        self.0.reset_after(delay.min(LONGEST_DELAY));
    }

    /// As [`time::Interval::reset_at`].
    pub fn reset_at(&mut self, deadline: Instant) {
        self.0.reset_at(deadline);
    }

    /// As [`time::Interval::deadline`].
    #[must_use]
    pub fn deadline(&self) -> Instant {
        self.0.deadline().into()
    }

    /// As [`time::Interval::period`].
    #[must_use]
    pub fn period(&self) -> Duration {
        self.0.period()
    }

    /// As [`time::Interval::missed_tick_behavior`].
    #[must_use]
    pub fn missed_tick_behavior(&self) -> MissedTickBehavior {
        self.0.missed_tick_behavior()
    }

    /// As [`time::Interval::set_missed_tick_behavior`].
    pub fn set_missed_tick_behavior(&mut self, behavior: MissedTickBehavior) {
        self.0.set_missed_tick_behavior(behavior);
    }
}

impl futures_core::Stream for Interval {
    type Item = Instant;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Instant>> {
        self.get_mut().poll_tick(cx).map(Some)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.0.size_hint()
    }
}
