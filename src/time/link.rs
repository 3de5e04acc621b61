//! A sleep's way to one shard of an engine.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::clock::{self, Time};
use super::engine::WakerShared;
use super::runtime;
use crate::key::ShardId;
use crate::util::{Nanos, Tick};

/// Whose engine a link leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "tokio"), allow(dead_code))]
pub(super) enum Kind {
    /// One that the user has chosen. A sleep never leaves it.
    Chosen,
    /// The default engine's threads.
    Default,
    /// A current-thread runtime, which runs timers only while someone blocks on it.
    CurrentThread,
    /// A multi-thread runtime.
    MultiThread,
}

/// Keeps an engine's memory alive for the sleeps that hold it. Threads use different links, so that
/// no reference count is written by all.
#[repr(align(128))]
pub(super) struct Link {
    pub(super) shared: Arc<WakerShared>,
    pub(super) shard: ShardId,
    /// When the shard's tick zero begins.
    pub(super) start: Time,
    pub(super) kind: Kind,
    /// Whether a test can move the clock. Tests count wake-ups, so a sleep then takes no short cut.
    pub(super) is_simulated: bool,
    /// The engine's limit on deferring an idle timeout. `None` means the default.
    pub(super) max_hold: Option<Nanos>,
}

impl Link {
    /// A link to an engine that has threads of its own.
    pub(super) fn to_threads(
        shared: &Arc<WakerShared>,
        shard: ShardId,
        kind: Kind,
        max_hold: Option<Nanos>,
    ) -> Arc<Self> {
        let (start, is_simulated) = (shared.scale.start().into(), shared.clock.manual().is_some());
        Arc::new(Self { shared: Arc::clone(shared), shard, start, kind, is_simulated, max_hold })
    }

    #[inline]
    pub(super) fn is_to_runtime(&self) -> bool {
        matches!(self.kind, Kind::CurrentThread | Kind::MultiThread)
    }

    /// Whether this engine holds timeouts back after a stall.
    pub(super) fn forgives_stalls(&self) -> bool {
        self.max_hold != Some(Nanos::ZERO) && self.shared.clock.manual().is_none()
    }

    /// The exact time.
    pub(super) fn now(&self) -> Instant {
        if self.kind == Kind::Chosen { self.shared.clock.instant() } else { clock::now() }
    }

    /// The time to count `delay` from.
    #[inline]
    pub(super) fn now_for(&self, delay: Duration) -> Time {
        match self.kind {
            Kind::Chosen => self.start.plus(clock::reading_for(&self.shared.clock, delay)),
            Kind::MultiThread => Time::system_now_for(delay),
            Kind::Default | Kind::CurrentThread => Time::now_for(delay),
        }
    }

    /// The time, or a few microseconds later.
    #[inline]
    pub(super) fn roughly_now(&self) -> Time {
        self.now_for(Duration::MAX)
    }

    /// The tick at which a timer for `deadline` fires. A new shard counts tick zero as polled, which
    /// a runtime's reactor may not have reached yet.
    #[inline]
    pub(super) fn tick(&self, deadline: Time) -> Tick {
        self.shared
            .scale
            .round_up(deadline.since(self.start))
            .max(Tick(self.is_to_runtime().into()))
    }

    /// The first tick that the shard has yet to poll.
    #[inline]
    pub(super) fn min_tick(&self) -> Tick {
        self.shared.min_tick(self.shard)
    }

    #[inline]
    pub(super) fn is_stopped(&self) -> bool {
        self.shared.is_shard_stopped(self.shard)
    }

    /// Whether a timer for `tick` has neither fired nor been drained. The answer can be out of date,
    /// but only while that timer's wake-up is still to come: the shard moves on before it wakes.
    #[inline]
    pub(super) fn has_yet_to_fire(&self, tick: Tick) -> bool {
        tick >= self.min_tick() && !self.is_stopped()
    }

    /// Whether a sleep until `deadline` is over.
    ///
    /// A runtime's shard decides that, and not the clock. The runtime polls its sockets before it
    /// runs the shard, so after a stall the bytes that are waiting come first.
    #[inline]
    pub(super) fn has_reached(&self, deadline: Time) -> bool {
        if self.is_to_runtime() {
            return self.tick(deadline) < self.min_tick();
        }
        self.shared.clock.has_reached(deadline.since(self.start))
    }

    /// As [`Self::has_reached`], for the runtime that the caller is in. Its shard may have had no
    /// reason to follow the time, so for a deadline in the past this asks the runtime itself.
    ///
    /// An `earlier` reading saves a new one. At worst, the timer is then armed and fires at once.
    #[inline]
    pub(super) fn runtime_has_passed(&self, deadline: Time, earlier: Option<Time>) -> bool {
        let now = || earlier.filter(|_| !self.is_simulated).unwrap_or_else(|| self.roughly_now());
        self.is_to_runtime() && deadline <= now() && runtime::has_passed(deadline.instant())
    }

    /// Follows a timer's start or end. A paused runtime jumps to its next alarm when it is idle, so
    /// that alarm must be set exactly while the shard has timers.
    #[inline]
    pub(super) fn count_changed(&self) {
        if self.is_simulated && self.is_to_runtime() {
            self.shared.unpark(self.shard);
        }
    }
}
