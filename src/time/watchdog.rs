//! An idle timeout that one task polls, under the [stall rule](crate::guide::stalls).
//!
//! When the timeout expires, the peer's input may be unread in two places:
//!
//! - **In the kernel**, after a stall. An executor takes many iterations to collect a backlog of
//!   socket events, and fires timers between them. So the watchdog waits for the executor to recover.
//! - **In another branch** of the task's `select!`. So the watchdog reports the timeout only after
//!   the whole `select!` has been pending.
//!
//! Both waits share one budget.

use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::clock::{self, Time};
use super::{Handle, Sleep, runtime};
use crate::error::Reason;
use crate::stall::TaskDetector;
use crate::util::{Nanos, after};

/// How often the task yields before the timeout is reported. After only one yield, the other
/// branches may have been pending because tokio's cooperative budget was spent.
const REQUIRED_YIELDS: u8 = 2;

/// A sleep that is deferred after a stall. To stay small it does not store its timeout: the owner
/// passes the same one to each call.
#[derive(Debug)]
pub(crate) struct Watchdog {
    pub(super) sleep: Sleep,
    /// When the task first saw the timeout expired.
    expired_at: Option<Time>,
    yield_count: u8,
    /// Whether the watchdog has looked for its runtime's detector.
    has_registered: bool,
    /// Shared with the runtime's probe task if there is one, and otherwise created at expiry.
    detector: Option<Arc<Mutex<TaskDetector>>>,
    /// Overrides the engine's `max_hold`.
    pub(crate) max_hold: Option<Nanos>,
}

impl Watchdog {
    /// A watchdog that does not expire until it is restarted.
    pub(crate) fn new(handle: &Handle, max_hold: Option<Nanos>) -> Self {
        let sleep = handle.sleep(Duration::MAX);
        Self {
            sleep,
            expired_at: None,
            yield_count: 0,
            has_registered: false,
            detector: None,
            max_hold,
        }
    }

    /// Expires `delay` from now.
    #[inline]
    pub(crate) fn restart(&mut self, delay: Nanos) {
        self.expired_at = None;
        self.sleep.reset_after(Duration::from(delay));
    }

    /// As [`Self::restart`], unless the clock is simulated or deferral is off.
    pub(super) fn restart_if_real_time(&mut self, delay: Nanos) {
        if let Some(now) = clock::real_reading(|| self.sleep.now())
            && self.effective_max_hold() != Some(Nanos::ZERO)
        {
            self.sleep.reset(after(now, Duration::from(delay)).max(self.sleep.deadline()));
        }
    }

    /// Records that some branch of the `select!` was ready, so later ones may not have been polled.
    #[inline]
    pub(super) fn reset_yield_count(&mut self) {
        self.yield_count = 0;
    }

    /// Must follow a change of the timeout that the owner passes.
    pub(crate) fn unregister(&mut self) {
        self.has_registered = false;
    }

    /// Ready once the sleep has expired, and the task has had the chance to read the peer's input.
    #[inline]
    pub(crate) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        timeout: Nanos,
    ) -> Poll<Result<(), Reason>> {
        if self.sleep.try_poll(cx)?.is_pending() {
            if !self.has_registered {
                self.register(timeout);
            }
            return Poll::Pending;
        }
        self.poll_expired(cx, timeout)
    }

    #[cold]
    fn poll_expired(&mut self, cx: &mut Context<'_>, timeout: Nanos) -> Poll<Result<(), Reason>> {
        loop {
            match self.remaining_deferral(timeout) {
                None => return Poll::Ready(Ok(())),
                Some(Nanos::ZERO) if self.yield_count == REQUIRED_YIELDS => {
                    return Poll::Ready(Ok(()));
                }
                Some(Nanos::ZERO) => {
                    self.yield_count += 1;
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
                Some(recovery) => {
                    self.yield_count = 0;
                    self.sleep.reset_after(Duration::from(recovery));
                    ready!(self.sleep.try_poll(cx))?;
                }
            }
        }
    }

    /// As [`TaskDetector::remaining_deferral`].
    fn remaining_deferral(&mut self, timeout: Nanos) -> Option<Nanos> {
        let real_now = clock::real_reading(|| self.sleep.now());
        let now = Time::from(real_now.unwrap_or_else(|| self.sleep.now()));
        if self.expired_at.is_none() {
            self.yield_count = 0;
        }
        let (expired_at, max_hold) =
            (*self.expired_at.get_or_insert(now), self.effective_max_hold());
        // A test that advances a manual or paused clock has not stalled.
        if real_now.is_none() {
            return (now.since(expired_at) < timeout.min(max_hold.unwrap_or(timeout)))
                .then_some(Nanos::ZERO);
        }
        let expected = Time::from(self.sleep.deadline()).as_nanos();
        let new_detector = || Arc::new(Mutex::new(TaskDetector::new(expected)));
        let detector = self.detector.get_or_insert_with(new_detector);
        let mut detector = detector.lock().unwrap_or_else(PoisonError::into_inner);
        detector.record_wakeup(expected, now.as_nanos());
        detector.remaining_deferral(expired_at.as_nanos(), timeout, max_hold)
    }

    /// Has the current runtime, if any, detect the stalls that could affect `timeout`.
    #[cold]
    fn register(&mut self, timeout: Nanos) {
        self.has_registered = true;
        if timeout != Nanos::MAX
            && self.effective_max_hold() != Some(Nanos::ZERO)
            && clock::real_reading(|| self.sleep.now()).is_some()
        {
            self.detector =
                runtime::shared_detector(self.sleep.link(), timeout).or(self.detector.take());
        }
    }

    fn effective_max_hold(&self) -> Option<Nanos> {
        self.max_hold.or_else(|| self.sleep.link()?.max_hold)
    }
}
