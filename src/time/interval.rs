//! A sleep that moves on by a period each time it completes.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use super::{MissedTickBehavior, Sleep};
use crate::util::{after, missed_tick_tolerance};

/// Ticks once a period, without drift. From [`interval`](super::interval()) or
/// [`interval_at`](super::interval_at).
///
/// A tick is missed if it is taken more than 4 ms plus the engine's resolution late. What follows
/// is then up to the [`MissedTickBehavior`], which is `Burst` at first. With the `tokio` feature, an
/// interval is also an endless `Stream`.
///
/// ```
/// use shardwheel::time::{Duration, interval};
///
/// futures_executor::block_on(async {
///     let mut frames = interval(Duration::from_millis(5));
///     let (first, second) = (frames.tick().await, frames.tick().await);
///     assert_eq!(second - first, frames.period());
/// });
/// ```
///
/// # Panics
///
/// As a [`Sleep`] does.
#[derive(Debug)]
pub struct Interval {
    next: Sleep,
    period: Duration,
    missed: MissedTickBehavior,
}

impl Interval {
    #[track_caller]
    pub(super) fn new(first: Sleep, period: Duration) -> Self {
        assert!(!period.is_zero(), "an interval's period must not be zero");
        Self { next: first, period, missed: MissedTickBehavior::Burst }
    }

    /// Waits for the next tick, and returns when it was due. Dropping this future loses no tick.
    pub async fn tick(&mut self) -> Instant {
        poll_fn(|cx| self.poll_tick(cx)).await
    }

    /// Takes the next tick if it is due. If not, the latest caller's task is woken when it is.
    pub fn poll_tick(&mut self, cx: &mut Context<'_>) -> Poll<Instant> {
        ready!(Pin::new(&mut self.next).poll(cx));
        let due = self.deadline();
        let tolerance = missed_tick_tolerance(self.next.tick());
        self.next.reset(self.missed.next_deadline(due, self.next.now(), self.period, tolerance));
        Poll::Ready(due)
    }

    /// Moves the next tick to one period from now.
    pub fn reset(&mut self) {
        self.reset_after(self.period);
    }

    /// Makes the next tick due now.
    pub fn reset_immediately(&mut self) {
        self.reset_after(Duration::ZERO);
    }

    /// Moves the next tick to `delay` from now.
    pub fn reset_after(&mut self, delay: Duration) {
        self.reset_at(after(self.next.now(), delay));
    }

    /// Moves the next tick to `deadline`. Later ticks count from there.
    pub fn reset_at(&mut self, deadline: impl Into<Instant>) {
        self.next.reset(deadline);
    }

    /// When the next tick is due.
    #[must_use]
    pub fn deadline(&self) -> Instant {
        self.next.deadline()
    }

    /// The time between ticks.
    #[must_use]
    pub fn period(&self) -> Duration {
        self.period
    }

    /// What follows a missed tick.
    #[must_use]
    pub fn missed_tick_behavior(&self) -> MissedTickBehavior {
        self.missed
    }

    /// Sets what follows a missed tick.
    pub fn set_missed_tick_behavior(&mut self, behavior: MissedTickBehavior) {
        self.missed = behavior;
    }
}

#[cfg(feature = "tokio")]
impl futures_core::Stream for Interval {
    type Item = Instant;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Instant>> {
        self.get_mut().poll_tick(cx).map(Some)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (usize::MAX, None)
    }
}
