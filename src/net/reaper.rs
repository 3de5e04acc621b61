//! Idle timeouts for one event loop.

use std::time::{Duration, Instant};
use std::{fmt, io};

use mio::{Events, Poll, Token};

use super::poll::{LoopTimers, subtract_oversleep};
use super::token_timeouts::TokenTimeouts;
use crate::error::BuildError;
use crate::stall::{PollCycle, StallRule};
use crate::util::{DEFAULT_TICK, Nanos, TickScale};

/// Why [`IdleReaper::pop_event`] reports a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum IdleEvent {
    /// The token was not [touched](IdleReaper::touch) within its limit. It is no longer watched.
    ReadIdle,
    /// Nothing was [sent](IdleReaper::sent) within the token's write limit. The token is still
    /// watched, and that limit restarts.
    WriteIdle,
    /// The token reached its [deadline](IdleReaper::set_deadline). It is no longer watched.
    Deadline,
    /// The token was passed to [`expire`](IdleReaper::expire). It is no longer watched.
    Expired,
}

/// Finds the connections of one mio event loop that have been idle for too long.
///
/// It needs no thread and no [`Waker`](mio::Waker). Any token values work, in memory proportional
/// to the number of connections. No connection is reported early, or because of an earlier user of
/// its token, or while its data waits unread because the loop is behind.
///
/// ```
/// use std::time::{Duration, Instant};
/// use mio::{Events, Poll, Token};
/// use shardwheel::IdleReaper;
///
/// let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(1024));
/// let mut reaper = IdleReaper::new(Duration::from_millis(5));
/// reaper.watch(Token(7), Instant::now()); // On accept. On close, call `forget`.
///
/// while !reaper.is_empty() {
///     reaper.poll(&mut poll, &mut events, None)?;
///     let now = Instant::now();
///     for event in &events {
///         reaper.touch(event.token(), now);
///     }
///     while let Some(token) = reaper.pop_idle(now) {
///         assert_eq!(token, Token(7)); // Close it.
///     }
/// }
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct IdleReaper {
    scale: TickScale,
    limit: Duration,
    write_limit: Duration,
    /// Contains every watched token.
    reads: TokenTimeouts,
    /// Contains the tokens with a write limit.
    writes: TokenTimeouts,
    /// Contains the tokens with a deadline, and those passed to `expire`. These are never deferred.
    deadlines: TokenTimeouts,
    rule: StallRule,
    /// Whether the loop has polled, and has not yet computed its next timeout.
    is_in_iteration: bool,
}

impl IdleReaper {
    /// Creates a reaper with an idle timeout of `limit` and a 1 ms tick. [`Duration::MAX`] means no
    /// timeout.
    #[must_use]
    pub fn new(limit: Duration) -> Self {
        Self::with_tick(limit, Instant::now(), DEFAULT_TICK).expect("the default tick is valid")
    }

    /// As [`new`](Self::new), with time counted in ticks of your choice from `start`. A longer tick
    /// reaps in fewer, larger batches.
    ///
    /// # Errors
    ///
    /// If `tick` is not between 10 µs and 1 minute.
    pub fn with_tick(limit: Duration, start: Instant, tick: Duration) -> Result<Self, BuildError> {
        let scale = TickScale::new(start, tick)?;
        Ok(Self {
            scale,
            limit,
            write_limit: Duration::MAX,
            reads: TokenTimeouts::new(scale),
            writes: TokenTimeouts::new(scale),
            deadlines: TokenTimeouts::new(scale),
            rule: StallRule::default(),
            is_in_iteration: false,
        })
    }

    /// Sets the write limit for tokens that are watched after this call: the longest time without a
    /// call to [`sent`](Self::sent). By default there is no write limit.
    ///
    /// ```
    /// use std::time::{Duration, Instant};
    /// use mio::Token;
    /// use shardwheel::{IdleEvent, IdleReaper};
    ///
    /// let secs = Duration::from_secs;
    /// let mut reaper = IdleReaper::new(secs(60)).with_write_limit(secs(40));
    /// let (token, start) = (Token(1), Instant::now());
    /// reaper.watch(token, start);
    ///
    /// assert_eq!(reaper.pop_event(start + secs(41)), Some((token, IdleEvent::WriteIdle)));
    /// reaper.sent(token, start + secs(41)); // A ping does not restart the read limit.
    /// assert_eq!(reaper.pop_event(start + secs(61)), Some((token, IdleEvent::ReadIdle)));
    /// ```
    #[must_use]
    pub fn with_write_limit(self, write_limit: Duration) -> Self {
        Self { write_limit, ..self }
    }

    /// Limits how long an idle token is [deferred](crate::guide::stalls) while the loop is behind.
    /// It is never deferred for more than its own limit. Zero turns deferral off.
    #[must_use]
    pub fn max_hold(mut self, limit: Duration) -> Self {
        self.rule.max_hold = Some(limit.into());
        self
    }

    /// Starts watching `token`, with `now` as the time of its last activity. A token that is
    /// already watched is restarted, with the reaper's limits and no deadline.
    ///
    /// # Panics
    ///
    /// If 2²⁷ tokens are already watched.
    pub fn watch(&mut self, token: Token, now: Instant) {
        self.reads.start(token, self.limit.into(), self.scale.since_start(now));
        self.start_write_limit(token, self.write_limit, now);
        self.deadlines.remove(token);
    }

    /// Restarts a watched token's timeout at `now`, even if it was already due. Ignores any other token,
    /// and returns `false`. A `now` before the token's last activity changes nothing.
    #[inline]
    pub fn touch(&mut self, token: Token, now: Instant) -> bool {
        self.reads.touch(token, self.scale.since_start(now))
    }

    /// Restarts a watched token's write limit at `now`, if it has one. Sending does not show that
    /// the peer is alive, so the read limit is unchanged. Returns `false` if it is not watched.
    #[inline]
    pub fn sent(&mut self, token: Token, now: Instant) -> bool {
        self.writes.touch(token, self.scale.since_start(now)) || self.reads.contains(token)
    }

    /// Stops watching `token`. Returns `false` if it was not watched.
    pub fn forget(&mut self, token: Token) -> bool {
        self.writes.remove(token);
        self.deadlines.remove(token);
        self.reads.remove(token)
    }

    /// Makes a watched token the next to be reported, however active it is, and even if the loop is
    /// behind. Only `forget` and `watch` undo that. Returns `false` if it is not watched.
    ///
    /// ```
    /// # use std::time::{Duration, Instant};
    /// # use mio::Token;
    /// let mut reaper = shardwheel::IdleReaper::new(Duration::from_secs(60));
    /// reaper.watch(Token(1), Instant::now());
    /// reaper.expire(Token(1));
    /// assert_eq!(reaper.pop_idle(Instant::now()), Some(Token(1)));
    /// ```
    pub fn expire(&mut self, token: Token) -> bool {
        let is_watched = self.reads.contains(token);
        if is_watched {
            self.deadlines.expire(token);
        }
        is_watched
    }

    /// Gives a watched token a limit of its own, longer or shorter, and restarts its timeout at
    /// `now`. Its deadline is unchanged. Returns `false` if it is not watched.
    pub fn set_limit(&mut self, token: Token, limit: Duration, now: Instant) -> bool {
        let is_watched = self.reads.contains(token);
        if is_watched {
            self.reads.start(token, limit.into(), self.scale.since_start(now));
        }
        is_watched
    }

    /// Gives a watched token a [write limit](Self::with_write_limit) of its own, counted from `now`.
    /// [`Duration::MAX`] means none. Returns `false` if it is not watched.
    pub fn set_write_limit(&mut self, token: Token, limit: Duration, now: Instant) -> bool {
        let is_watched = self.reads.contains(token);
        if is_watched {
            self.start_write_limit(token, limit, now);
        }
        is_watched
    }

    /// Sets or clears a time at which a watched token is reported however active it is, so that a
    /// peer cannot keep its connection open by sending bytes slowly. Returns `false` if it is not
    /// watched.
    ///
    /// ```
    /// use std::time::{Duration, Instant};
    /// use mio::Token;
    ///
    /// let mut reaper = shardwheel::IdleReaper::new(Duration::from_secs(60));
    /// let (token, accepted) = (Token(1), Instant::now());
    /// let at = |secs| accepted + Duration::from_secs(secs);
    ///
    /// reaper.watch(token, accepted);
    /// reaper.set_deadline(token, Some(at(10))); // For the whole of the first request.
    /// reaper.touch(token, at(9));
    /// assert_eq!(reaper.pop_idle(at(11)), Some(token));
    /// ```
    pub fn set_deadline(&mut self, token: Token, deadline: Option<Instant>) -> bool {
        let is_watched = self.reads.contains(token);
        if is_watched && !self.deadlines.is_evicted(token) {
            match deadline {
                Some(deadline) => {
                    _ = self.deadlines.start(token, Nanos::ZERO, self.scale.since_start(deadline))
                }
                None => _ = self.deadlines.remove(token),
            }
        }
        is_watched
    }

    /// Returns the earliest token that has reached its read limit, write limit or deadline by
    /// `now`, and stops watching it. Returns `None` if no token is due, or if [`poll`](Self::poll)
    /// has deferred all due tokens.
    pub fn pop_idle(&mut self, now: Instant) -> Option<Token> {
        let (token, _) = self.find_first_due(self.scale.since_start(now))?;
        self.forget(token);
        Some(token)
    }

    /// As [`pop_idle`](Self::pop_idle), but also returns which limit was reached, and keeps
    /// watching a token that has only reached its [write limit](Self::with_write_limit).
    pub fn pop_event(&mut self, now: Instant) -> Option<(Token, IdleEvent)> {
        let now = self.scale.since_start(now);
        let (token, event) = self.find_first_due(now)?;
        match event {
            IdleEvent::WriteIdle => self.writes.restart(token, now),
            _ => _ = self.forget(token),
        }
        Some((token, event))
    }

    /// Calls [`Poll::poll`], sleeping no longer than the next deadline or `bound`, rounded up to a
    /// millisecond. It may return with no events and no idle token, as it does after a signal.
    ///
    /// From then on [`pop_idle`](Self::pop_idle) [defers](crate::guide::stalls) an idle token while
    /// events that were ready at its limit are unread, so handle `events` before you pop. Deadlines
    /// and [`expire`](Self::expire) are never deferred.
    ///
    /// Activity that you report between two polls counts from the start of the second poll, unless
    /// your `now` is later. So neither a stale `now` nor a slow iteration of your loop shortens a
    /// timeout.
    ///
    /// # Errors
    ///
    /// If `events` has no capacity, or [`Poll::poll`] fails other than by being interrupted.
    pub fn poll(
        &mut self,
        poll: &mut Poll,
        events: &mut Events,
        bound: Option<Duration>,
    ) -> io::Result<()> {
        let result = self.wait(poll, events, bound);
        self.begin_iteration();
        result
    }

    /// The timeout for a loop that calls [`Poll::poll`] itself; `None` means no timeout. A long
    /// timeout is shortened by 1%, because the kernel oversleeps.
    ///
    /// This ends any deferral that [`poll`](Self::poll) has caused. To have
    /// the same protection, call [`polled`](Self::polled) after each poll of your own.
    pub fn next_timeout(&mut self, now: Instant) -> Option<Duration> {
        self.rule.poll_cycle.deactivate();
        // Inside an iteration of a real loop, the caller's `now` may be stale.
        let now = if self.is_in_iteration { now.max(Instant::now()) } else { now };
        self.end_iteration(self.scale.since_start(now)).map(subtract_oversleep)
    }

    /// Records the `result` and `events` of your own call of [`Poll::poll`], made after `began`, and
    /// protects connections as [`poll`](Self::poll) would have.
    ///
    /// ```
    /// # use std::time::{Duration, Instant};
    /// # let (mut poll, mut events) = (mio::Poll::new()?, mio::Events::with_capacity(8));
    /// # let mut reaper = shardwheel::IdleReaper::new(Duration::ZERO);
    /// # reaper.watch(mio::Token(0), Instant::now());
    /// let began = Instant::now();
    /// let result = poll.poll(&mut events, reaper.next_timeout(began));
    /// reaper.polled(began, &result, &events);
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn polled(&mut self, began: Instant, result: &io::Result<()>, events: &Events) {
        self.record_events(self.scale.since_start(began), result, events);
        self.begin_iteration();
    }

    /// When `token` falls due if nothing more happens, rounded up to its tick. `None` if it is not
    /// watched.
    #[must_use]
    pub fn due_at(&self, token: Token) -> Option<Instant> {
        let all = [&self.reads, &self.writes, &self.deadlines];
        let tick = all.into_iter().filter_map(|timeouts| timeouts.due_tick(token)).min()?;
        Some(self.scale.instant(tick))
    }

    /// The number of watched tokens.
    #[must_use]
    pub fn len(&self) -> usize {
        self.reads.len()
    }

    /// Whether no token is watched.
    #[must_use]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn start_write_limit(&mut self, token: Token, limit: Duration, now: Instant) {
        match limit {
            Duration::MAX => _ = self.writes.remove(token),
            _ => _ = self.writes.start(token, limit.into(), self.scale.since_start(now)),
        }
    }

    /// Evictions come first, and then the earliest tick. Within a tick, an event that ends the
    /// watch comes before `WriteIdle`.
    fn find_first_due(&mut self, now: Nanos) -> Option<(Token, IdleEvent)> {
        let mut must_defer = |tick, timeout| {
            self.rule.must_defer(self.scale.start_of(tick).unwrap_or_default(), timeout)
        };
        let due = [
            (self.deadlines.find_first_due(now, |_, _| false), IdleEvent::Deadline),
            (self.reads.find_first_due(now, &mut must_defer), IdleEvent::ReadIdle),
            (self.writes.find_first_due(now, &mut must_defer), IdleEvent::WriteIdle),
        ];
        let due = due.into_iter().filter_map(|(due, event)| Some((due?, event)));
        let (due, event) = due.min_by_key(|(due, _)| (!due.is_evicted, due.tick))?;
        Some((due.token, if due.is_evicted { IdleEvent::Expired } else { event }))
    }

    fn read_clock(&self) -> Nanos {
        self.scale.since_start(Instant::now())
    }

    fn begin_iteration(&mut self) {
        let now = self.read_clock();
        self.rule.record_poll(now);
        self.reads.begin_iteration(now);
        self.writes.begin_iteration(now);
        self.is_in_iteration = true;
    }

    /// Ends the current iteration, if any. Returns how long the loop may sleep from `now`.
    fn end_iteration(&mut self, now: Nanos) -> Option<Duration> {
        if std::mem::take(&mut self.is_in_iteration) {
            self.reads.end_iteration(now);
            self.writes.end_iteration(now);
        }
        let all = [&mut self.reads, &mut self.writes, &mut self.deadlines];
        all.into_iter().filter_map(|timeouts| timeouts.next_timeout(now)).min()
    }
}

impl LoopTimers for IdleReaper {
    fn prepare_to_poll(&mut self) -> (Nanos, Option<Duration>) {
        let now = self.read_clock();
        (now, self.end_iteration(now))
    }

    fn timer_count(&self) -> usize {
        self.len()
    }

    fn poll_cycle(&mut self) -> &mut PollCycle {
        &mut self.rule.poll_cycle
    }
}

impl fmt::Debug for IdleReaper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IdleReaper")
            .field("len", &self.len())
            .field("limit", &self.limit)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests;
