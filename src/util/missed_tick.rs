//! The next deadline of a periodic timer that has fallen behind.

use std::time::{Duration, Instant};

use super::tick_scale::after;

/// How an interval or a repeating job catches up after a stall.
///
/// With a period of 100 ms and a stall from 100 to 550 ms:
///
/// | Behaviour | Runs at |
/// |---|---|
/// | `Burst` | 550, 550, 550, 550, 600, 700 |
/// | `Delay` | 550, 650, 750 |
/// | `Skip` | 550, 600, 700 |
///
/// `Default` gives `Burst`, which is what an interval starts with, as in tokio. Scheduled jobs
/// start with `Skip`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum MissedTickBehavior {
    /// Makes up for every missed period, as fast as possible.
    #[default]
    Burst,
    /// Counts the next period from the late run, so that the whole schedule shifts.
    Delay,
    /// Skips the missed periods, and keeps to the original schedule.
    Skip,
}

impl MissedTickBehavior {
    /// The deadline that follows `previous`, which fired at `now`. Being late by up to `tolerance`
    /// is not a miss: without a tolerance, rounding to ticks would make `Delay` drift.
    pub(crate) fn next_deadline(
        self,
        previous: Instant,
        now: Instant,
        period: Duration,
        tolerance: Duration,
    ) -> Instant {
        let late = now.saturating_duration_since(previous);
        match self {
            Self::Delay if late > tolerance => after(now, period),
            Self::Skip if late > tolerance => {
                let rest = late.as_nanos().checked_rem(period.as_nanos()).unwrap_or(0);
                after(now, period - Duration::from_nanos_u128(rest))
            }
            _ => after(previous, period),
        }
    }
}

/// How late a run may begin and not count as missed. At the default tick, this is tokio's 5 ms.
pub(crate) fn missed_tick_tolerance(tick: Duration) -> Duration {
    tick + Duration::from_millis(4)
}
