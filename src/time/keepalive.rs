//! The heartbeat of one connection, owned by the connection's task.

use std::future::poll_fn;
use std::hash::{BuildHasher, RandomState};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::watchdog::Watchdog;
use super::{Handle, Sleep};
use crate::error::BuildError;
use crate::policy::{Policy, Timeouts};
use crate::util::Nanos;

/// What a [`Keepalive`] asks of its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum KeepaliveEvent {
    /// The peer has been silent for the policy's `ping_after`. Send something that it must answer.
    Ping,
    /// The peer has been silent for the policy's `dead_after`. Close the connection.
    Dead,
    /// Nothing has been sent for [`write_idle_after`](Keepalive::write_idle_after).
    WriteIdle,
}

/// What comes next, if the peer stays silent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Ping,
    /// The task is sending the ping, and has not polled since.
    SendingPing,
    Death,
}

/// Tells a connection's task when to ping its peer, and when the peer is dead. It works on any
/// executor, and needs no handler, map or channel.
///
/// ```
/// use shardwheel::Policy;
/// use shardwheel::time::{Duration, Keepalive, KeepaliveEvent};
///
/// let ms = Duration::from_millis;
/// let mut alive = Keepalive::new(Policy::dead_after(ms(20)).ping_after(ms(10)))?;
///
/// futures_executor::block_on(async {
///     assert_eq!(alive.next().await, KeepaliveEvent::Ping);
///     alive.received();
///     assert_eq!(alive.next().await, KeepaliveEvent::Ping);
///     assert_eq!(alive.next().await, KeepaliveEvent::Dead);
/// });
/// # Ok::<(), shardwheel::BuildError>(())
/// ```
///
/// Await [`next`](Self::next) in the `select!` that reads from the peer. Then a peer whose bytes
/// are waiting is not declared dead, in whatever order the branches are polled, and however long
/// the task was stalled. The [guide](crate::guide::tokio_servers) has such a loop.
#[derive(Debug)]
pub struct Keepalive {
    silence: Watchdog,
    timeouts: Timeouts,
    phase: Phase,
    /// `Nanos::MAX` if write idleness is not reported.
    write_limit: Nanos,
    write_idle: Sleep,
}

impl Keepalive {
    /// Starts counting the peer's silence from now, on the default engine.
    ///
    /// # Errors
    ///
    /// If the policy's `ping_after` is not shorter than its `dead_after`.
    pub fn new(policy: Policy) -> Result<Self, BuildError> {
        Self::with_handle(&Handle::default(), policy)
    }

    /// As [`new`](Self::new), on the engine of `handle`.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new).
    pub fn with_handle(handle: &Handle, policy: Policy) -> Result<Self, BuildError> {
        let mut alive = Self {
            silence: Watchdog::new(handle, None),
            timeouts: draw_timeouts(policy)?,
            phase: Phase::Death,
            write_limit: Nanos::MAX,
            write_idle: handle.sleep(Duration::MAX),
        };
        alive.received();
        Ok(alive)
    }

    /// Also reports [`WriteIdle`](KeepaliveEvent::WriteIdle) each time that `limit` passes without
    /// a call to [`sent`](Self::sent), for protocols in which each side must keep talking.
    #[must_use]
    pub fn write_idle_after(mut self, limit: Duration) -> Self {
        self.write_limit = Nanos::from(limit);
        self.sent();
        self
    }

    /// Limits how long [`Dead`](KeepaliveEvent::Dead) is [deferred](crate::guide::stalls), in place
    /// of the engine's [`max_hold`](crate::Builder::max_hold). Zero turns deferral off.
    #[must_use]
    pub fn max_hold(mut self, limit: Duration) -> Self {
        self.silence.max_hold = Some(Nanos::from(limit));
        self
    }

    /// Changes the policy, as after a handshake. The peer's silence counts from now.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new). The old policy and its deadline then stay in effect.
    pub fn set_policy(&mut self, policy: Policy) -> Result<(), BuildError> {
        self.timeouts = draw_timeouts(policy)?;
        self.silence.unregister();
        self.received();
        Ok(())
    }

    /// Notes a sign of life from the peer. Its silence counts from now.
    #[inline]
    pub fn received(&mut self) {
        self.phase = if self.timeouts.is_ping_next(false) { Phase::Ping } else { Phase::Death };
        self.silence.restart(self.timeouts.idle_timeout);
    }

    /// Notes that something was sent. That puts off only [`WriteIdle`](KeepaliveEvent::WriteIdle):
    /// sending says nothing about the peer.
    #[inline]
    pub fn sent(&mut self) {
        if self.write_limit != Nanos::MAX {
            self.write_idle.reset_after(Duration::from(self.write_limit));
        }
    }

    /// Waits for the next event. [`Dead`](KeepaliveEvent::Dead) repeats until
    /// [`received`](Self::received) is called.
    ///
    /// This is cancel-safe: dropping the future loses no event and restarts no time limit. A death
    /// is reported only once this future has been pending, which shows that every other branch of
    /// the `select!` was pending too. A branch that is always ready therefore defers a death, by
    /// at most one more timeout.
    ///
    /// # Panics
    ///
    /// As a [`Sleep`] does, if the engine has stopped or has no room for another timer.
    #[inline]
    #[expect(clippy::should_implement_trait, reason = "it is asynchronous, as a stream's is")]
    pub fn next(&mut self) -> impl Future<Output = KeepaliveEvent> + Unpin {
        self.silence.reset_yield_count();
        poll_fn(|cx| self.poll_next(cx))
    }

    /// Polls for the next event, for a hand-written future. Read from the peer first, until that
    /// is pending.
    ///
    /// # Panics
    ///
    /// As [`next`](Self::next) does.
    #[inline]
    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<KeepaliveEvent> {
        if let Poll::Ready(event) = self.poll_silence(cx) {
            return Poll::Ready(event);
        }
        // An event would end the `select!`, and so put off a death that is about to be reported.
        if self.write_limit == Nanos::MAX || self.silence.sleep.is_over() {
            return Poll::Pending;
        }
        ready!(Pin::new(&mut self.write_idle).poll(cx));
        self.sent();
        Poll::Ready(KeepaliveEvent::WriteIdle)
    }

    #[inline]
    fn poll_silence(&mut self, cx: &mut Context<'_>) -> Poll<KeepaliveEvent> {
        match self.phase {
            Phase::Ping => {
                ready!(Pin::new(&mut self.silence.sleep).poll(cx));
                self.silence.restart(self.timeouts.response_timeout);
                self.phase = Phase::SendingPing;
                return Poll::Ready(KeepaliveEvent::Ping);
            }
            Phase::SendingPing => {
                // The task may have stalled before the ping went out.
                self.silence.restart_if_real_time(self.timeouts.response_timeout);
                self.phase = Phase::Death;
            }
            Phase::Death => {}
        }
        match ready!(self.silence.poll(cx, self.timeouts.total())) {
            Ok(()) => Poll::Ready(KeepaliveEvent::Dead),
            Err(reason) => panic!("a Keepalive cannot wait for its deadline: {reason}"),
        }
    }
}

/// The timeouts of `policy`, with a random amount of its jitter.
fn draw_timeouts(policy: Policy) -> Result<Timeouts, BuildError> {
    Ok(policy.validate()?.apply_jitter(RandomState::new().hash_one(())))
}
