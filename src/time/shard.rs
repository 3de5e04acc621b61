//! Lets a task own a shard.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use super::{Sleep, coop, default, sleep};
use crate::engine::{Layer, Owner};
use crate::util::{Nanos, after};

/// The state of `Shard::poll_expired` between polls.
pub(crate) struct ShardPoller {
    sleep: Sleep,
    /// The waker that unparks the shard.
    waker: Option<Waker>,
    /// The time up to which timers are delivered. It advances only when `sleep` completes, so in a
    /// runtime the sockets have been polled by then.
    now: Nanos,
    /// Whether the last poll delivered a timer.
    has_delivered: bool,
}

impl ShardPoller {
    pub(crate) fn new() -> Self {
        Self { sleep: sleep(Duration::MAX), waker: None, now: Nanos::ZERO, has_delivered: false }
    }

    pub(crate) fn poll<L: Layer>(
        &mut self,
        owner: &mut Owner<L>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<L::Event>> {
        if !self.waker.as_ref().is_some_and(|waker| waker.will_wake(cx.waker())) {
            let waker = self.waker.insert(cx.waker().clone()).clone();
            owner.driver.wake_with(Arc::new(move || waker.wake_by_ref()));
        }
        if std::mem::take(&mut self.has_delivered) {
            ready!(coop::poll_proceed(cx, false));
        }
        owner.driver.mark_running();
        let is_manual = owner.driver.shared().clock.manual().is_some();
        loop {
            if is_manual {
                self.now = owner.driver.shared().clock.exact();
            }
            let event = owner.pop(self.now);
            if event.is_some() || owner.driver.is_stopped() {
                self.has_delivered = true;
                return Poll::Ready(event);
            }
            match owner.prepare_to_park(self.now) {
                Some(Duration::ZERO) => {}
                Some(timeout) if !is_manual => {
                    let shared = owner.driver.shared();
                    self.sleep
                        .reset(after(shared.scale.start(), (self.now + timeout.into()).into()));
                    ready!(Pin::new(&mut self.sleep).poll(cx));
                    let reached = shared.scale.since_start(self.sleep.reached());
                    self.now = reached.min(shared.clock.exact());
                    // A paused clock that has run ahead would end each further sleep at once.
                    if self.now < reached {
                        self.sleep = Sleep::after(Some(default::lasting_link()), Duration::MAX);
                    }
                }
                _ => return Poll::Pending,
            }
        }
    }
}
