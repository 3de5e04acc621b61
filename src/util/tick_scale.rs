//! Converts times to ticks. Deadlines round up and "now" rounds down, so nothing fires early.

use std::time::{Duration, Instant};

use super::stopwatch::Stopwatch;
use super::units::{Nanos, Tick};
use crate::error::BuildError;

pub(crate) const DEFAULT_TICK: Duration = Duration::from_millis(1);
const MIN_TICK: Duration = Duration::from_micros(10);
const MAX_TICK: Duration = Duration::from_secs(60);

const SECS_PER_YEAR: u64 = 31_557_600;
const RANGE: Nanos = Nanos::from_millis(500 * SECS_PER_YEAR * 1000);
const BEYOND_RANGE: Duration = Duration::from_secs(1000 * SECS_PER_YEAR);
/// The extra bits of precision that the reciprocal of `MIN_TICK` can have and still fit a `u64`.
const RECIPROCAL_SHIFT: u32 = 13;

/// Returns `now + delay`, or an instant that no timer ever reaches if the delay is huge.
///
/// `Instant + Duration` panics on overflow; this does not.
///
/// ```
/// use std::time::{Duration, Instant};
///
/// let now = Instant::now();
/// assert_eq!(shardwheel::after(now, Duration::from_secs(5)), now + Duration::from_secs(5));
/// assert!(shardwheel::after(now, Duration::MAX) > now);
/// ```
#[inline]
#[must_use]
pub fn after(now: Instant, delay: Duration) -> Instant {
    let mut delay = delay.min(BEYOND_RANGE);
    loop {
        match now.checked_add(delay) {
            Some(deadline) => return deadline,
            None => delay /= 2,
        }
    }
}

/// Converts between instants, nanoseconds and ticks for one start and one tick length.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TickScale {
    stopwatch: Stopwatch,
    tick_nanos: u64,
    /// When the last tick in range begins.
    end: Nanos,
    /// Below this time, multiplying by `reciprocal` divides exactly by `tick_nanos`.
    reciprocal_limit: Nanos,
    reciprocal: u64,
}

impl TickScale {
    pub(crate) fn new(start: Instant, tick: Duration) -> Result<Self, BuildError> {
        if !(MIN_TICK..=MAX_TICK).contains(&tick) {
            return Err(BuildError::Tick(tick));
        }
        let Nanos(tick_nanos) = tick.into();
        let end = Nanos((RANGE.0 / tick_nanos).min(Tick::NEVER.0 - 1) * tick_nanos);
        // The reciprocal is too large by less than `tick_nanos` parts in `ONE`. That cannot change
        // a quotient while the time multiplied by `tick_nanos` is below `ONE`.
        const ONE: u128 = 1 << (u64::BITS + RECIPROCAL_SHIFT);
        let reciprocal = ONE.div_ceil(tick_nanos.into()) as u64;
        let reciprocal_limit =
            end.min(Nanos(((ONE / u128::from(tick_nanos)) as u64 - tick_nanos).min(1 << 62)));
        Ok(Self { stopwatch: Stopwatch::new(start), tick_nanos, end, reciprocal_limit, reciprocal })
    }

    pub(crate) fn start(&self) -> Instant {
        self.stopwatch.start()
    }

    pub(crate) fn tick(&self) -> Duration {
        Duration::from_nanos(self.tick_nanos)
    }

    #[inline]
    pub(crate) fn since_start(&self, instant: Instant) -> Nanos {
        Nanos(self.stopwatch.until(instant))
    }

    /// The first tick that begins at or after `deadline`.
    #[inline]
    pub(crate) fn round_up(&self, deadline: Nanos) -> Tick {
        if deadline < self.reciprocal_limit {
            return self.divide_by_tick_nanos(deadline.0 + self.tick_nanos - 1);
        }
        std::hint::cold_path();
        if deadline > self.end { Tick::NEVER } else { Tick(deadline.0.div_ceil(self.tick_nanos)) }
    }

    /// The last tick that has begun by `now`.
    #[inline]
    pub(crate) fn round_down(&self, now: Nanos) -> Tick {
        if now < self.reciprocal_limit {
            self.divide_by_tick_nanos(now.0)
        } else {
            Tick(now.min(self.end).0 / self.tick_nanos)
        }
    }

    #[inline]
    pub(crate) fn deadline_tick(&self, deadline: Instant) -> Tick {
        self.round_up(self.since_start(deadline))
    }

    /// When `tick` begins, or `None` if it lies beyond the range.
    #[inline]
    pub(crate) fn start_of(&self, tick: Tick) -> Option<Nanos> {
        tick.0.checked_mul(self.tick_nanos).map(Nanos).filter(|&time| time <= self.end)
    }

    /// How long from `now` until `tick` or `other_time`, whichever is first. `None` if `tick` is
    /// beyond the range and `other_time` is `None`.
    pub(crate) fn time_until(
        &self,
        tick: Tick,
        other_time: Option<Nanos>,
        now: Nanos,
    ) -> Option<Duration> {
        Some((self.start_of(tick).into_iter().chain(other_time).min()? - now).into())
    }

    pub(crate) fn instant(&self, tick: Tick) -> Instant {
        after(self.start(), self.start_of(tick).map_or(BEYOND_RANGE, Duration::from))
    }

    #[inline]
    fn divide_by_tick_nanos(&self, nanos: u64) -> Tick {
        Tick(((u128::from(nanos) * u128::from(self.reciprocal)) >> 64) as u64 >> RECIPROCAL_SHIFT)
    }
}

/// Caches the last conversion of a tick to an instant, since consecutive timers usually fire at the
/// same tick.
#[derive(Debug)]
pub(crate) struct InstantCache(Tick, Instant);

impl InstantCache {
    pub(crate) fn new(scale: &TickScale) -> Self {
        Self(Tick::ZERO, scale.start())
    }

    #[inline]
    pub(crate) fn get(&mut self, tick: Tick, scale: &TickScale) -> Instant {
        if self.0 != tick {
            *self = Self(tick, scale.instant(tick));
        }
        self.1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_agrees_with_plain_division() {
        let mut rng = fastrand::Rng::with_seed(1);
        let edges = [10_000, 16_384, 16_385, 1_000_000, 1 << 35, 60_000_000_000];
        let random = std::iter::repeat_with(|| rng.u64(10_000..60_000_000_000));
        for tick in random.take(200).chain(edges).collect::<Vec<_>>() {
            let scale = TickScale::new(Instant::now(), Duration::from_nanos(tick)).unwrap();
            let Nanos(end) = scale.end;
            let times = std::iter::repeat_with(|| (rng.u64(..) >> rng.u32(..40)).min(end));
            for near in times.take(200).chain([scale.reciprocal_limit.0, end]) {
                let boundary = (near / tick).max(1) * tick;
                for time in [boundary - 1, boundary, boundary + 1] {
                    let expected = if time > end { Tick::NEVER } else { Tick(time.div_ceil(tick)) };
                    assert_eq!(scale.round_up(Nanos(time)), expected);
                    assert_eq!(scale.round_down(Nanos(time)), Tick(time / tick));
                }
            }
        }
    }
}
