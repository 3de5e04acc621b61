//! All that the futures know of tokio. `no_runtime.rs` has the same functions without it.

mod alarm;
mod engines;
mod probe;
mod spare;

use std::cell::Cell;
use std::pin::pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Wake};
use std::time::Instant;

pub(super) use alarm::has_passed;
pub(crate) use engines::require_timers;
pub(super) use engines::{link, pending, stats};
pub(super) use probe::shared_detector;
pub(super) use spare::{release, take_spare};
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::task::{coop, yield_now};

use super::clock::Time;
use crate::engine::current_runtime;

thread_local! {
    /// When a sleep last asked this worker to poll its sockets.
    static ASKED: Cell<Time> = const { Cell::new(Time::EARLIEST) };
    /// A time after which this worker has polled its sockets.
    static POLLED: Cell<Time> = const { Cell::new(Time::EARLIEST) };
}

/// Whether this thread is running a runtime's tasks.
#[inline]
pub(super) fn is_worker() -> bool {
    tokio::runtime::worker_index().is_some()
}

/// The time on tokio's clock, if a test could have paused that. Otherwise it is the system's.
#[inline]
pub(super) fn pausable_now() -> Option<Instant> {
    let can_pause = |runtime: Handle| runtime.runtime_flavor() == RuntimeFlavor::CurrentThread;
    let can_differ = has_test_util()
        && !engines::is_multi_thread_worker()
        && current_runtime().is_some_and(can_pause);
    can_differ.then(|| tokio::time::Instant::now().into_std())
}

/// Whether tokio was built with its `test-util` feature, without which no clock can be paused. No
/// `cfg` shows another crate's features, but a glob import of `pause` hides ours only if it exists.
#[inline]
#[allow(dead_code, unused_imports)]
fn has_test_util() -> bool {
    fn pause() -> u8 {
        0
    }
    fn returns_nothing<R>(_: fn() -> R) -> bool {
        size_of::<R>() == 0
    }
    {
        use tokio::time::*;
        returns_nothing(pause)
    }
}

#[inline]
pub(super) fn has_budget() -> bool {
    coop::has_budget_remaining()
}

/// Spends one unit of the task's budget, or has the task polled again.
#[inline]
pub(super) fn poll_budget(cx: &mut Context<'_>) -> Poll<()> {
    coop::poll_proceed(cx).map(|unit| unit.made_progress())
}

/// Ready unless this is a worker that has yet to poll its sockets after `deadline`.
pub(super) fn poll_sockets(cx: &mut Context<'_>, deadline: Time, now: Time) -> Poll<()> {
    struct NotePolled;

    impl Wake for NotePolled {
        fn wake(self: Arc<Self>) {
            POLLED.set(ASKED.get());
        }
    }
    static NOTE_POLLED: LazyLock<Arc<NotePolled>> = LazyLock::new(|| Arc::new(NotePolled));

    if !is_worker() || POLLED.get() >= deadline {
        return Poll::Ready(());
    }
    // A worker wakes those who have yielded once it has polled its sockets. The task may be polled
    // for other reasons before that, so its own wake-up proves nothing.
    ASKED.set(now);
    for waker in [cx.waker(), &Arc::clone(&NOTE_POLLED).into()] {
        _ = pin!(yield_now()).poll(&mut Context::from_waker(waker));
    }
    Poll::Pending
}
