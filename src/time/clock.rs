//! One time scale for all sleeps, so that a sleep need not know its engine until it has to wait.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use super::runtime;
use crate::util::{Clock, DEFAULT_TICK, Nanos, TickScale, after};

/// The system's clock, and a scale whose start is that clock's zero.
static SYSTEM: LazyLock<(Clock, TickScale)> = LazyLock::new(|| {
    let (clock, start) = Clock::start(None);
    (clock, TickScale::new(start, DEFAULT_TICK).expect("the default tick is valid"))
});

/// An `Instant` in half the space. It is exact from 70 years before its first use to 500 after.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Time(Nanos);

impl Time {
    #[cfg(feature = "tokio")]
    pub(super) const EARLIEST: Self = Self(Nanos::ZERO);
    /// Stands for every time beyond the range. No clock reaches it.
    pub(super) const NEVER: Self = Self(Nanos::MAX);
    /// The start of [`SYSTEM`].
    const START: Self = Self(Nanos(1 << 61));

    /// The time to count `delay` from, where no engine has been chosen.
    #[inline]
    pub(super) fn now_for(delay: Duration) -> Self {
        match runtime::pausable_now() {
            Some(now) => now.into(),
            None => Self::system_now_for(delay),
        }
    }

    /// As [`Self::now_for`], where no clock can be paused.
    #[inline]
    pub(super) fn system_now_for(delay: Duration) -> Self {
        Self::START.plus(reading_for(&SYSTEM.0, delay))
    }

    /// Whether the system's clock has reached this time.
    #[inline]
    pub(super) fn has_come(self) -> bool {
        SYSTEM.0.has_reached(self.since(Self::START))
    }

    #[inline]
    pub(super) fn plus(self, nanos: Nanos) -> Self {
        Self(self.0 + nanos)
    }

    /// Zero if `earlier` is in fact later, and the greatest value for [`Self::NEVER`].
    #[inline]
    pub(super) fn since(self, earlier: Self) -> Nanos {
        if self == Self::NEVER { Nanos::MAX } else { self.0 - earlier.0 }
    }

    /// The time as a plain number, for the stall detector.
    pub(super) fn as_nanos(self) -> Nanos {
        self.0
    }

    pub(super) fn instant(self) -> Instant {
        let start = SYSTEM.1.start();
        if self == Self::NEVER {
            after(start, Duration::MAX)
        } else if self >= Self::START {
            after(start, Duration::from(self.since(Self::START)))
        } else {
            start.checked_sub(Duration::from(Self::START.since(self))).unwrap_or(start)
        }
    }
}

impl From<Instant> for Time {
    #[inline]
    fn from(instant: Instant) -> Self {
        let scale = &SYSTEM.1;
        match scale.since_start(instant) {
            Nanos::ZERO => Self(Self::START.0 - Nanos::from(scale.start() - instant)),
            later => Self::START.plus(later),
        }
    }
}

/// The exact time, where no engine has been chosen.
pub(super) fn now() -> Instant {
    runtime::pausable_now().unwrap_or_else(Instant::now)
}

/// A reading of a clock, unless a test has moved or stopped that clock. tokio does not tell whether
/// its clock is paused, but only a real clock's reading lies between two of std's.
pub(super) fn real_reading(read: impl FnOnce() -> Instant) -> Option<Instant> {
    let (before, now, after) = (Instant::now(), read(), Instant::now());
    (before..=after).contains(&now).then_some(now)
}

/// A reading of `clock` to count `delay` from. The cheap one lies a little ahead, and would make a
/// zero delay wait.
#[inline]
pub(super) fn reading_for(clock: &Clock, delay: Duration) -> Nanos {
    if delay.is_zero() { clock.exact() } else { clock.upper_bound() }
}
