//! An engine's time, as nanoseconds since it was built.
//!
//! `Instant::now()` costs more than a whole reset, and keeps cache misses from overlapping. So each
//! thread caches its last reading, and reuses it while the cycle counter shows that at most
//! `MAX_CACHE_AGE` has passed. Timers are armed from that reading plus a margin, and fired by the
//! reading itself, so no timer fires early.

use std::cell::Cell;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use super::manual_clock::ManualClock;
use super::units::Nanos;
use crate::sys::counter::CycleCounter;

const MAX_CACHE_AGE: Duration = Duration::from_micros(6);
/// Added to a cached reading to make an upper bound. The part above `MAX_CACHE_AGE` covers a clock
/// that is being slewed, a counter that counts in steps, and a counter read that runs out of order.
const UPPER_BOUND_MARGIN: u64 = 8_000;

/// Cached readings are relative to this instant, so that one reading serves every engine.
static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
static COUNTER: LazyLock<Option<CycleCounter>> = LazyLock::new(|| CycleCounter::new(MAX_CACHE_AGE));

thread_local! {
    /// A cycle count, and the time since `ORIGIN` just after it was read.
    static CACHED_READING: Cell<(u64, Nanos)> = const { Cell::new((0, Nanos::ZERO)) };
}

#[derive(Clone)]
enum Source {
    /// The system's monotonic clock, cached with the help of the cycle counter.
    Cached(CycleCounter),
    /// The system's monotonic clock, on a machine with no usable counter.
    System,
    Manual(ManualClock),
}

#[derive(Clone)]
pub(crate) struct Clock {
    source: Source,
    /// The source's reading at the engine's start.
    offset: Nanos,
}

impl Clock {
    /// Returns the clock, and the instant at which it reads zero.
    pub(crate) fn start(manual: Option<ManualClock>) -> (Self, Instant) {
        let (origin, start, source) = match manual {
            Some(manual) => (manual.origin(), manual.now(), Source::Manual(manual)),
            None => (*ORIGIN, Instant::now(), COUNTER.map_or(Source::System, Source::Cached)),
        };
        (Self { source, offset: (start - origin).into() }, start)
    }

    pub(crate) fn manual(&self) -> Option<&ManualClock> {
        if let Source::Manual(manual) = &self.source { Some(manual) } else { None }
    }

    pub(crate) fn instant(&self) -> Instant {
        self.manual().map_or_else(Instant::now, ManualClock::now)
    }

    #[inline(never)]
    pub(crate) fn exact(&self) -> Nanos {
        self.manual().map_or_else(|| ORIGIN.elapsed().into(), ManualClock::elapsed) - self.offset
    }

    /// A time that is not before now, to arm timers from.
    #[inline(always)]
    pub(crate) fn upper_bound(&self) -> Nanos {
        let Source::Cached(counter) = self.source else { return self.exact() };
        Nanos(read_cached(counter).0 + UPPER_BOUND_MARGIN - self.offset.0)
    }

    /// A time that is not after now, to fire timers by.
    #[inline]
    pub(crate) fn lower_bound(&self) -> Nanos {
        let Source::Cached(counter) = self.source else { return self.exact() };
        read_cached(counter) - self.offset
    }

    /// Whether the time has reached `deadline`. The result is exact, though the call reads the
    /// system's clock only within microseconds of `deadline`.
    #[inline]
    pub(crate) fn has_reached(&self, deadline: Nanos) -> bool {
        // A manual clock can saturate at `Nanos::MAX`, as the deadline did.
        self.upper_bound() >= deadline
            && deadline != Nanos::MAX
            && (self.lower_bound() >= deadline || self.exact() >= deadline)
    }
}

#[inline(always)]
fn read_cached(counter: CycleCounter) -> Nanos {
    let (cycles, (cached_cycles, time)) = (counter.read(), CACHED_READING.get());
    if counter.within_window(cached_cycles, cycles) { time } else { refresh_cache(cycles) }
}

#[cold]
fn refresh_cache(cycles: u64) -> Nanos {
    let time = ORIGIN.elapsed().into();
    CACHED_READING.set((cycles, time));
    time
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bounds_enclose_the_exact_time_and_lie_within_10_us_of_it() {
        let ((clock, _), error) = (Clock::start(None), Nanos(10_000));
        for _ in 0..200_000 {
            let before = clock.exact();
            let (lower, upper) = (clock.lower_bound(), clock.upper_bound());
            let after = clock.exact();
            assert!(before <= upper && upper <= after + error, "{before:?} {upper:?} {after:?}");
            assert!(before <= lower + error && lower <= after, "{before:?} {lower:?} {after:?}");
        }
    }
}
