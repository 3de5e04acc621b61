//! The future that the others are built on.
//!
//! Its [`Link`] decides whether a sleep is over, and its timer only has the task polled again. So a
//! timer that has gone needs no explaining: if the time has not come, the sleep arms another, which
//! a stopped engine refuses.
//!
//! Unless the user has chosen an engine, a sleep takes the one of whoever polls it, each time that
//! it arms. So it works in any runtime, and in a forked child, wherever it was made.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use super::armed::Armed;
use super::clock::{self, Time};
use super::link::{Kind, Link};
use super::{coop, default, runtime};
use crate::error::Reason;
use crate::util::{DEFAULT_TICK, Nanos, Tick};

/// How long a sleep waits for a worker to poll its sockets. One that blocks on the sleep never does.
const LONGEST_HOLD: Duration = Duration::from_millis(50);

/// A future that is ready once its deadline has come, from [`sleep`](super::sleep()) or
/// [`sleep_until`](super::sleep_until). Dropping it cancels its timer.
///
/// It is `Unpin`, so it can sit in a struct or a `select!` loop as it is. A task that waits for it
/// is woken at most one tick after the deadline.
///
/// ```
/// use shardwheel::time::{Duration, sleep};
///
/// let mut idle = sleep(Duration::from_secs(60));
/// idle.reset_after(Duration::from_millis(5));
/// futures_executor::block_on(&mut idle);
/// assert!(idle.is_elapsed());
/// ```
///
/// # Panics
///
/// When polled before its deadline, if its engine has stopped or has no room for another timer.
/// [`try_poll`](Self::try_poll) returns an error instead. Also as [`sleep`](super::sleep()) says.
#[must_use = "a future does nothing unless it is awaited"]
pub struct Sleep {
    /// Present if the user chose the engine, and whenever there is a timer.
    link: Option<Arc<Link>>,
    deadline: Time,
    stage: Stage,
}

#[derive(Clone, Copy)]
enum Stage {
    /// There is no timer. The time at which the deadline was set is kept if it was read anyway.
    Idle(Option<Time>),
    Armed(Armed),
    Over,
}

/// What a poll found, before the task's budget has had its say.
#[derive(Clone, Copy)]
pub(super) struct Over {
    pub(super) has_waited: bool,
}

impl Sleep {
    #[inline]
    pub(super) fn after(link: Option<Arc<Link>>, delay: Duration) -> Self {
        let now = now_for(link.as_deref(), delay);
        Self { link, deadline: now.plus(Nanos::from(delay)), stage: Stage::Idle(Some(now)) }
    }

    #[inline]
    pub(super) fn until(link: Option<Arc<Link>>, deadline: Instant) -> Self {
        Self { link, deadline: deadline.into(), stage: Stage::Idle(None) }
    }

    /// The deadline, as it was given. One made from a duration may lie up to 10 µs later than the
    /// call plus that duration. One that is over 500 years away never comes, and reads as 1,000.
    #[must_use]
    pub fn deadline(&self) -> Instant {
        self.deadline.instant()
    }

    /// Whether the deadline has come.
    #[must_use]
    pub fn is_elapsed(&self) -> bool {
        self.deadline != Time::NEVER && self.deadline <= self.now().into()
    }

    /// Moves the deadline, earlier or later, also after the sleep has completed. A task that is
    /// waiting need not poll again: it is woken by the new deadline.
    #[inline]
    pub fn reset(&mut self, deadline: impl Into<Instant>) {
        self.move_to(deadline.into().into(), None);
    }

    /// As [`reset`](Self::reset), to `delay` from now. This is cheaper than reading the clock.
    #[inline]
    pub fn reset_after(&mut self, delay: Duration) {
        let now = now_for(self.link.as_deref(), delay);
        self.move_to(now.plus(Nanos::from(delay)), Some(now));
    }

    /// Polls, and reports an engine that cannot wait instead of panicking.
    ///
    /// # Errors
    ///
    /// If the deadline has not come and the engine is stopped, full or out of memory. The task will
    /// not be woken, but may poll again.
    #[inline]
    pub fn try_poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Reason>> {
        let Over { has_waited } = ready!(self.poll_deadline(cx))?;
        coop::poll_proceed(cx, has_waited).map(Ok)
    }

    /// The exact time on this sleep's clock.
    pub(super) fn now(&self) -> Instant {
        self.link.as_deref().map_or_else(clock::now, Link::now)
    }

    /// After completing, the latest time for which a sleep would be over too.
    pub(super) fn reached(&self) -> Instant {
        match self.link.as_deref().filter(|link| link.is_to_runtime()) {
            Some(link) => {
                let polled = link.shared.scale.start_of(link.min_tick() - 1).unwrap_or_default();
                self.deadline.max(link.start.plus(polled)).instant()
            }
            None => self.now(),
        }
    }

    /// The resolution of this sleep's engine.
    pub(super) fn tick(&self) -> Duration {
        self.link.as_ref().map_or(DEFAULT_TICK, |link| link.shared.scale.tick())
    }

    /// The engine that the user chose, or that the sleep last waited on.
    pub(super) fn link(&self) -> Option<&Arc<Link>> {
        self.link.as_ref()
    }

    /// Whether the sleep has completed, even if its task then had to yield.
    #[inline]
    pub(super) fn is_over(&self) -> bool {
        matches!(self.stage, Stage::Over)
    }

    /// Whether the sleep has completed, or its timer has fired for the deadline.
    #[cfg(feature = "tokio")]
    pub(crate) fn has_fired(&self) -> bool {
        match (self.stage, &self.link) {
            (Stage::Over, _) => true,
            (Stage::Armed(_), Some(link)) => link.has_reached(self.deadline),
            _ => false,
        }
    }

    #[inline]
    pub(super) fn poll_deadline(&mut self, cx: &mut Context<'_>) -> Poll<Result<Over, Reason>> {
        match (&self.stage, &self.link) {
            (Stage::Armed(timer), Some(link))
                if timer.waker().is(cx.waker())
                    && timer.is_pending(link, link.tick(self.deadline))
                    && (link.is_to_runtime() || !link.has_reached(self.deadline)) =>
            {
                return Poll::Pending;
            }
            (&Stage::Idle(now), None) => {
                if let Some((link, timer, tick)) = runtime::take_spare(cx.waker()) {
                    self.stage = Stage::Armed(timer);
                    self.link = Some(link);
                    self.follow_deadline(|_| tick, now);
                    return Poll::Pending;
                }
            }
            _ => {}
        }
        self.poll_engine(cx)
    }

    /// Gives up the timer, which the task's next sleep may take over.
    #[inline]
    pub(super) fn release(&mut self) {
        let Stage::Armed(timer) = &self.stage else { return };
        match self.link.take_if(|link| link.is_to_runtime()) {
            Some(link) => {
                runtime::release(link, timer, self.deadline);
                self.stage = Stage::Idle(None);
            }
            None => self.disarm(),
        }
    }

    #[inline(never)]
    fn poll_engine(&mut self, cx: &mut Context<'_>) -> Poll<Result<Over, Reason>> {
        let deadline = self.deadline;
        let now = match self.stage {
            Stage::Over => return Poll::Ready(Ok(Over { has_waited: false })),
            Stage::Idle(now) => now,
            Stage::Armed(_) => None,
        };
        let is_chosen = self.link.as_ref().is_some_and(|link| link.kind == Kind::Chosen);
        let chosen = if is_chosen { None } else { default::chosen() };
        let is_chosen = is_chosen || chosen.is_some();
        if let Some(link) = chosen {
            self.relink(link);
        }
        if self.link.as_ref().is_some_and(|link| link.has_reached(deadline)) {
            return self.complete(cx).map(Ok);
        }
        if !is_chosen {
            match runtime::link() {
                Ok(Some(link)) => self.relink(link),
                // A deadline that has come must not start the default engine.
                Ok(None) if deadline.has_come() => return self.complete(cx).map(Ok),
                Ok(None) => self.relink(default::link()),
                Err(reason) => return refusal(reason, true),
            }
        }
        let link = self.link.as_deref().expect("chosen or just linked");
        if link.runtime_has_passed(deadline, now) {
            return self.complete(cx).map(Ok);
        }
        let tick = link.tick(deadline);
        match Armed::new(link, self.timer(), tick, cx.waker()) {
            Ok(timer) => self.stage = Stage::Armed(timer),
            Err(reason) => return refusal(reason, link.is_to_runtime()),
        }
        // The shard has passed the deadline meanwhile, and has set the timer for its next tick. A
        // manual clock need never reach that.
        if tick < link.min_tick() {
            return self.complete(cx).map(Ok);
        }
        Poll::Pending
    }

    /// Moves to `link`, unless there is a timer on that engine already.
    #[inline]
    fn relink(&mut self, link: Arc<Link>) {
        let is_same_engine = |old: &Arc<Link>| Arc::ptr_eq(&old.shared, &link.shared);
        if self.timer().is_none() || !self.link.as_ref().is_some_and(is_same_engine) {
            self.disarm();
            self.link = Some(link);
        }
    }

    fn complete(&mut self, cx: &mut Context<'_>) -> Poll<Over> {
        let has_waited = self.timer().is_some();
        ready!(self.poll_hold(cx));
        self.disarm();
        self.stage = Stage::Over;
        Poll::Ready(Over { has_waited })
    }

    /// An engine's threads run on while a tokio worker is stalled. The worker must then poll its
    /// sockets before the sleep is over, or it would time out a peer whose bytes are waiting.
    fn poll_hold(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Some(link) = self.link.as_deref() else { return Poll::Ready(()) };
        if link.is_to_runtime() || !link.forgives_stalls() {
            return Poll::Ready(());
        }
        let now = link.roughly_now();
        let bound = match self.stage {
            Stage::Armed(timer) if timer.is_held => {
                link.shared.state(timer.key(link)).map(|state| state.tick)
            }
            _ => Some(link.tick(now.plus(Nanos::from(LONGEST_HOLD)))),
        };
        if let Some(bound) = bound
            && runtime::poll_sockets(cx, self.deadline, now).is_pending()
            && let Ok(timer) = Armed::new(link, self.timer(), bound, cx.waker())
        {
            self.stage = Stage::Armed(timer.held());
            return Poll::Pending;
        }
        Poll::Ready(())
    }

    #[inline]
    fn timer(&self) -> Option<Armed> {
        match self.stage {
            Stage::Armed(timer) => Some(timer),
            Stage::Idle(_) | Stage::Over => None,
        }
    }

    #[inline]
    fn disarm(&mut self) {
        if let (Some(timer), Some(link)) = (self.timer(), &self.link) {
            self.stage = Stage::Idle(None);
            timer.cancel(link);
        }
    }

    #[inline]
    fn move_to(&mut self, deadline: Time, now: Option<Time>) {
        let old = std::mem::replace(&mut self.deadline, deadline);
        self.follow_deadline(|link| link.tick(old), now);
    }

    /// Brings the timer into line with a deadline that has moved from the tick `old`.
    #[inline(always)]
    fn follow_deadline(&mut self, old: impl FnOnce(&Link) -> Tick, now: Option<Time>) {
        if let (Stage::Armed(timer), Some(link)) = (&mut self.stage, &self.link) {
            let now = || link.tick(now.unwrap_or_else(|| link.roughly_now()));
            timer.follow(link, (old(link), link.tick(self.deadline)), now);
        } else {
            self.stage = Stage::Idle(now);
        }
    }
}

impl Future for Sleep {
    type Output = ();

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.try_poll(cx).map(|result| result.unwrap_or_else(|reason| cannot_wait(reason)))
    }
}

impl Drop for Sleep {
    #[inline]
    fn drop(&mut self) {
        self.release();
    }
}

impl fmt::Debug for Sleep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sleep").field("deadline", &self.deadline()).finish_non_exhaustive()
    }
}

#[inline]
fn now_for(link: Option<&Link>, delay: Duration) -> Time {
    match link {
        Some(link) => link.now_for(delay),
        None => Time::now_for(delay),
    }
}

/// A runtime that shuts down stops its shards while other workers still poll tasks. It is about to
/// drop those tasks too, so they wait instead of failing.
#[cold]
fn refusal(reason: Reason, is_from_runtime: bool) -> Poll<Result<Over, Reason>> {
    if reason == Reason::Stopped && is_from_runtime && runtime::is_worker() {
        return Poll::Pending;
    }
    Poll::Ready(Err(reason))
}

#[cold]
pub(super) fn cannot_wait(reason: Reason) -> ! {
    panic!("shardwheel::time cannot wait for the deadline: {reason}")
}
