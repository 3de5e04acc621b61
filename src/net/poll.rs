//! The wait on a [`Poll`] that every owner of timers shares.
//!
//! Everything here runs on the owner. A shard announces each sleep first, so a change from another
//! thread is either seen or calls the owner's waker. No thread calls the waker between sleeps.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use mio::{Events, Poll, Token};

use crate::engine::{Layer, Owner};
use crate::route::Route;
use crate::stall::{PollCycle, StallMonitor};
use crate::sys::POLL_DROPS_EVENTS;
use crate::util::{Nanos, after};

/// The longest timeout that `subtract_oversleep` leaves unchanged. Such a poll oversleeps by too
/// little to justify a second wake-up.
const SHORT_TIMEOUT: Duration = Duration::from_millis(20);

impl From<Token> for Route {
    fn from(token: Token) -> Self {
        Self::from(token.0 as u64)
    }
}

/// The timers of one event loop.
pub(super) trait LoopTimers {
    /// Reads the clock. Returns the time, and how long the loop may sleep from then.
    fn prepare_to_poll(&mut self) -> (Nanos, Option<Duration>);
    fn timer_count(&self) -> usize;
    fn poll_cycle(&mut self) -> &mut PollCycle;

    /// Calls `poll` once, at `now`, with `timeout` or a shorter one. `has_polled` is whether the
    /// current wait has already made a poll, which was empty.
    fn run_poll(
        &mut self,
        _now: Nanos,
        _has_polled: bool,
        timeout: Option<Duration>,
        poll: impl FnOnce(Option<Duration>) -> io::Result<()>,
    ) -> io::Result<()> {
        poll(timeout)
    }

    /// Records that a poll which started at `began` has ended with `result` and `events`.
    fn record_events(&mut self, began: Nanos, result: &io::Result<()>, events: &Events) {
        let spare_capacity = events.capacity().saturating_sub(events.iter().count());
        if result.is_err() {
            self.poll_cycle().record_failure();
        } else if spare_capacity > 0 && !POLL_DROPS_EVENTS {
            self.poll_cycle().record_drained(began);
        } else {
            let batch = events.iter().map(|event| (event.token().0, event.is_readable()));
            let timer_count = self.timer_count();
            self.poll_cycle().record_batch(began, batch, spare_capacity, timer_count);
        }
    }

    /// Waits for an event, a signal, a due timer, or the end of `bound`.
    fn wait(
        &mut self,
        poll: &mut Poll,
        events: &mut Events,
        bound: Option<Duration>,
    ) -> io::Result<()> {
        if events.capacity() == 0 {
            return Err(io::Error::new(ErrorKind::InvalidInput, "`events` has a capacity of zero"));
        }
        let end = bound.map(|bound| after(Instant::now(), bound));
        // A poll moves the watermark only to its own start, since a stall may follow it. So once the
        // timeout is zero, one more poll is needed before the due timers can be delivered.
        let mut timed_out_at = None;
        let mut has_polled = false;
        loop {
            let (now, until_due) = self.prepare_to_poll();
            let until_end = end.map(|end| end.saturating_duration_since(Instant::now()));
            let mut timeout = until_due.into_iter().chain(until_end).min();
            if timed_out_at.is_some() || timeout == Some(Duration::ZERO) {
                timed_out_at.get_or_insert(now);
                timeout = Some(Duration::ZERO);
            }
            let result =
                self.run_poll(now, has_polled, timeout.map(subtract_oversleep), |timeout| {
                    poll.poll(events, timeout)
                });
            has_polled = true;
            self.record_events(now, &result, events);
            let is_done = timed_out_at.is_some_and(|time| self.poll_cycle().watermark() >= time);
            match result {
                // Not retried here: the signal's handler may have set a flag for the caller's loop.
                Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(()),
                Ok(()) if events.is_empty() && !is_done => {}
                result => return result,
            }
        }
    }
}

/// Linux lets a poll oversleep by 0.1%, or 0.5% in a niced process, and mio rounds its timeout up to a
/// whole millisecond. So a long timeout is shortened, and a second poll covers the rest.
pub(super) fn subtract_oversleep(timeout: Duration) -> Duration {
    if timeout <= SHORT_TIMEOUT {
        timeout
    } else {
        timeout - timeout / 100 - Duration::from_millis(1)
    }
}

/// Waits on `poll` for any layer's shard.
pub(crate) fn poll_shard<L: Layer>(
    owner: &mut Owner<StallMonitor<L>>,
    poll: &mut Poll,
    events: &mut Events,
    bound: Option<Duration>,
) -> io::Result<()> {
    let result = owner.wait(poll, events, bound);
    owner.driver.mark_running();
    owner.layer.record_poll(&owner.driver);
    result
}

impl<L: Layer> LoopTimers for Owner<StallMonitor<L>> {
    fn prepare_to_poll(&mut self) -> (Nanos, Option<Duration>) {
        self.driver.count_wakeup();
        let now = self.driver.shared().clock.exact();
        (now, self.layer.prepare_to_poll(&mut self.driver, now))
    }

    fn timer_count(&self) -> usize {
        self.driver.len()
    }

    fn poll_cycle(&mut self) -> &mut PollCycle {
        &mut self.layer.rule.poll_cycle
    }

    /// Publishes this loop's progress to the other shards. It has handled its last batch by now.
    fn run_poll(
        &mut self,
        now: Nanos,
        has_polled: bool,
        timeout: Option<Duration>,
        poll: impl FnOnce(Option<Duration>) -> io::Result<()>,
    ) -> io::Result<()> {
        let (watermark, is_caught_up) =
            (self.poll_cycle().watermark(), self.poll_cycle().is_caught_up(now));
        let Some(progress) = self.layer.get_or_register_progress(&self.driver) else {
            return poll(timeout);
        };
        progress.set_watermark(watermark);
        // The loop may have a backlog. It counts as idle only after a poll with a zero timeout has
        // returned no events.
        if !is_caught_up && !has_polled {
            progress.record_poll(now);
            return poll(Some(Duration::ZERO));
        }
        progress.begin_wait(now);
        let result = poll(timeout);
        progress.end_wait(self.driver.shared().clock.upper_bound());
        result
    }
}
