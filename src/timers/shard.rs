//! One shard of plain timers, for an event loop or a task of the user's.

use std::fmt;
use std::task::{Context, Poll};
use std::time::Instant;

use super::handle::Timers;
use crate::engine::{Builder, Owner, collect_with_capacity, shard_methods};
use crate::key::Timer;
use crate::shard::{Driver, ValueCell};
use crate::stall::StallMonitor;
use crate::time::ShardPoller;

/// The owner's handle to one shard, which delivers its timers. It comes from
/// [`Builder::build`](crate::Builder::build).
///
/// One loop owns it, while any thread schedules on it through [`Timers`](crate::Timers). Dropping
/// it stops the shard and drops its timers' values.
///
/// ```
/// use std::{thread, time::Duration};
/// use shardwheel::Builder;
///
/// let (timers, mut shards) = Builder::new().shards(1).build()?;
/// let mut shard = shards.remove(0);
/// let owner = thread::current();
/// shard.wake_with(move || owner.unpark());
///
/// timers.schedule(shard.id(), Duration::from_millis(5), "done")?;
/// let timer = loop {
///     if let Some(timer) = shard.pop_expired(timers.now()) {
///         break timer;
///     }
///     thread::park_timeout(shard.next_timeout(timers.now()).unwrap_or(Duration::MAX));
/// };
/// assert_eq!(timer.value, "done");
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct Shard<T> {
    pub(crate) owner: Owner<StallMonitor<Timers<T>>>,
    /// Created by the first `poll_expired`.
    poller: Option<Box<ShardPoller>>,
}

impl<T> Shard<T> {
    pub(super) fn new(driver: Driver<ValueCell<T>>, builder: &Builder) -> Self {
        let layer = StallMonitor::new(Timers::new(driver.shared()), driver.shared(), builder, None);
        Self { owner: Owner { driver, layer }, poller: None }
    }

    shard_methods!();

    /// Removes a timer that is due at `now`, evicted ones first and then by tick. Returns `None` if
    /// no timer is due, or if the shard has stopped.
    ///
    /// You need not pop every due timer. If `now` is earlier than in a previous call, the previous
    /// value is used. After `Shard::poll`, a timer is [deferred](crate::guide::stalls) while
    /// earlier events are unread.
    #[inline]
    pub fn pop_expired(&mut self, now: Instant) -> Option<Timer<T>> {
        self.owner.pop_at(now)
    }

    /// Calls [`mio::Poll::poll`], sleeping no longer than this shard's next deadline or `bound`.
    ///
    /// It protects live connections as [`IdleReaper::poll`](crate::IdleReaper::poll) does: until
    /// the next `poll` or [`next_timeout`](Self::next_timeout), [`pop_expired`](Self::pop_expired)
    /// [defers](crate::guide::stalls) a timer while events that were ready at its deadline are
    /// unread. So handle `events` first, [`reset`](crate::Timers::reset) the timers of the
    /// connections that were active, and then pop. A timer passed to
    /// [`expire`](crate::Timers::expire) is not deferred.
    ///
    /// Give [`wake_with`](Self::wake_with) this `Poll`'s [`Waker`](mio::Waker) if other threads use
    /// the shard. Your own calls between two polls never call the waker. Stopping the shard
    /// interrupts only one `poll`, so check [`is_stopped`](Self::is_stopped) after each. On a
    /// [`ManualClock`](crate::ManualClock), deadlines follow that clock, and `bound` is measured in
    /// real time.
    ///
    /// ```
    /// use std::time::Duration;
    /// use mio::{Events, Poll, Token, Waker};
    ///
    /// let (timers, mut shards) = shardwheel::Builder::new().shards(1).build()?;
    /// let (mut shard, mut poll) = (shards.remove(0), Poll::new()?);
    /// let waker = Waker::new(poll.registry(), Token(usize::MAX))?;
    /// shard.wake_with(move || waker.wake().expect("the poll is open"));
    ///
    /// // A token means nothing to another worker, so its timer goes on this worker's shard.
    /// timers.schedule(shard.id(), Duration::from_millis(5), Token(7))?;
    /// let mut events = Events::with_capacity(1024);
    /// while !timers.is_empty() {
    ///     shard.poll(&mut poll, &mut events, None)?;
    ///     // Handle `events` here.
    ///     while let Some(timer) = shard.pop_expired(timers.now()) {
    ///         assert_eq!(timer.value, Token(7));
    ///     }
    /// }
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`IdleReaper::poll`](crate::IdleReaper::poll).
    #[cfg(feature = "mio")]
    pub fn poll(
        &mut self,
        poll: &mut mio::Poll,
        events: &mut mio::Events,
        bound: Option<std::time::Duration>,
    ) -> std::io::Result<()> {
        crate::net::poll_shard(&mut self.owner, poll, events, bound)
    }

    /// Removes a timer that is due, or registers this task to be woken when a timer becomes due. It
    /// returns `None` once the shard has stopped. It replaces whatever was given to
    /// [`wake_with`](Self::wake_with).
    ///
    /// The task waits on a [`Sleep`](crate::time::Sleep), so it works under any executor, and
    /// yields during a long run of timers. Timers use their own engine's clock, and do not follow
    /// `tokio::time::pause`.
    ///
    /// ```
    /// use std::{future::poll_fn, time::Duration};
    ///
    /// let (timers, mut shards) = shardwheel::Builder::new().shards(1).build()?;
    /// timers.schedule(0, Duration::from_millis(5), "done")?;
    ///
    /// let timer = futures_executor::block_on(poll_fn(|cx| shards[0].poll_expired(cx)));
    /// assert_eq!(timer.unwrap().value, "done");
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Panics
    ///
    /// As a [`Sleep`](crate::time::Sleep) does.
    pub fn poll_expired(&mut self, cx: &mut Context<'_>) -> Poll<Option<Timer<T>>> {
        self.poller.get_or_insert_with(|| Box::new(ShardPoller::new())).poll(&mut self.owner, cx)
    }

    /// Stops this shard, and returns its timers that never fired, in no particular order.
    pub fn shutdown(self) -> Vec<Timer<T>> {
        collect_with_capacity(self.owner.driver.len(), self.drain())
    }

    /// As [`shutdown`](Self::shutdown), but yields the timers one at a time, and so needs no memory
    /// for them. Those that you do not consume are dropped with the iterator.
    pub fn drain(self) -> impl Iterator<Item = Timer<T>> {
        self.owner.drain()
    }
}

impl<T> fmt::Debug for Shard<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Shard").field(&self.id().index()).finish()
    }
}
