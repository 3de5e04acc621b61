//! Makes a task yield now and then, though its timers are always ready.
//!
//! A tokio task has its budget for that. Under any other executor, each thread counts the timers
//! that were ready without having waited.

use std::cell::Cell;
use std::task::{Context, Poll, ready};

use super::runtime;

/// How many timers may be ready at once before one yields.
const LONGEST_STREAK: u32 = 32;

thread_local!(static STREAK: Cell<u32> = const { Cell::new(0) });

/// Lets a timer be ready, or else has its task polled again.
#[inline]
pub(super) fn poll_proceed(cx: &mut Context<'_>, has_waited: bool) -> Poll<()> {
    if !has_waited {
        ready!(poll_streak(cx));
        extend_streak();
    }
    runtime::poll_budget(cx)
}

/// Spans a timeout's poll of its future, and tells whose fault it is if the future must yield.
///
/// A future that had no chance must not time out. One that uses up every chance must.
pub(super) struct Turn {
    had_budget: bool,
    /// The streak so far. It is set aside, so that the future starts with none.
    streak: u32,
}

impl Turn {
    #[inline]
    pub(super) fn begin(cx: &Context<'_>) -> Poll<Self> {
        ready!(poll_streak(cx));
        Poll::Ready(Self { had_budget: runtime::has_budget(), streak: STREAK.replace(0) })
    }

    /// As [`poll_proceed`], for the timeout's own timer.
    pub(super) fn poll_proceed(self, cx: &mut Context<'_>, has_waited: bool) -> Poll<()> {
        if !has_waited {
            extend_streak();
        }
        let future_spent_budget = self.had_budget && !runtime::has_budget();
        if future_spent_budget { Poll::Ready(()) } else { runtime::poll_budget(cx) }
    }
}

impl Drop for Turn {
    #[inline]
    fn drop(&mut self) {
        if self.streak > 0 {
            STREAK.update(|streak| streak.saturating_add(self.streak));
        }
    }
}

#[inline]
fn poll_streak(cx: &Context<'_>) -> Poll<()> {
    if STREAK.get() < LONGEST_STREAK {
        return Poll::Ready(());
    }
    STREAK.set(0);
    cx.waker().wake_by_ref();
    Poll::Pending
}

fn extend_streak() {
    if !runtime::is_worker() {
        STREAK.update(|streak| streak.saturating_add(1));
    }
}
