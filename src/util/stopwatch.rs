//! The time from a fixed start to any `Instant`, in a few instructions.
//!
//! `Instant::duration_since` is an out-of-line call that adds about 30% to `IdleReaper::touch`. But
//! an `Instant` writes its seconds and nanoseconds to a `Hasher`, and `Instant::hash` is inlined.
//! The standard library does not promise this, so each stopwatch first checks the fast path against
//! `duration_since`, and disables it if they disagree.

use std::hash::{Hash, Hasher};
use std::time::{Duration, Instant};

const NANOS_PER_SEC: u64 = 1_000_000_000;

/// Over a century, and small enough that no reading overflows.
const FAST_PATH_MAX_SECS: u64 = 1 << 32;

/// Converts instants to nanoseconds since `start`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stopwatch {
    start: Instant,
    /// `start`, as converted by `to_wrapping_nanos`.
    start_nanos: u64,
    /// The fast path handles instants with fewer seconds than this. Zero if the check in `new`
    /// failed, which disables the fast path.
    fast_path_max_secs: u64,
}

impl Stopwatch {
    pub(crate) fn new(start: Instant) -> Self {
        let start_nanos = InstantParts::from_instant(start).to_wrapping_nanos();
        let candidate = Self { start, start_nanos, fast_path_max_secs: FAST_PATH_MAX_SECS };
        let probes = [0, 1, NANOS_PER_SEC - 1, 1 << 60];
        let agrees = probes.into_iter().all(|probe| {
            let instant = start.checked_add(Duration::from_nanos(probe));
            instant.and_then(|instant| candidate.try_fast_path(instant)) == Some(probe)
        });
        Self { fast_path_max_secs: if agrees { FAST_PATH_MAX_SECS } else { 0 }, ..candidate }
    }

    pub(crate) fn start(&self) -> Instant {
        self.start
    }

    /// The time from the start until `instant`, saturating at both ends.
    #[inline]
    pub(crate) fn until(&self, instant: Instant) -> u64 {
        match self.try_fast_path(instant) {
            Some(time) if time.cast_signed() >= 0 => time,
            _ => self.slow_path(instant),
        }
    }

    /// Returns the nanoseconds since `start`, or `None` if the fast path does not apply. An instant
    /// before the start gives 2⁶³ or more.
    #[inline]
    fn try_fast_path(&self, instant: Instant) -> Option<u64> {
        let parts = InstantParts::from_instant(instant);
        (parts.write_count == 2 && parts.secs < self.fast_path_max_secs)
            .then(|| parts.to_wrapping_nanos().wrapping_sub(self.start_nanos))
    }

    #[cold]
    fn slow_path(&self, instant: Instant) -> u64 {
        super::Nanos::from(instant.saturating_duration_since(self.start)).0
    }
}

/// A `Hasher` that records what an `Instant` writes to it.
#[derive(Clone, Copy, Debug, Default)]
struct InstantParts {
    secs: u64,
    nanos: u32,
    /// The number of writes. A write of an unexpected type adds 3, so the count cannot equal the
    /// expected 2.
    write_count: u32,
}

impl InstantParts {
    #[inline]
    fn from_instant(instant: Instant) -> Self {
        let mut parts = Self::default();
        instant.hash(&mut parts);
        parts
    }

    #[inline]
    fn to_wrapping_nanos(self) -> u64 {
        self.secs.wrapping_mul(NANOS_PER_SEC).wrapping_add(self.nanos.into())
    }
}

impl Hasher for InstantParts {
    #[inline]
    fn write_u64(&mut self, secs: u64) {
        (self.secs, self.write_count) = (secs, self.write_count + 1);
    }

    #[inline]
    fn write_u32(&mut self, nanos: u32) {
        (self.nanos, self.write_count) = (nanos, self.write_count + 1);
    }

    fn write(&mut self, _: &[u8]) {
        self.write_count += 3;
    }

    fn finish(&self) -> u64 {
        self.secs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn until_agrees_with_duration_since_on_both_paths() {
        let mut rng = fastrand::Rng::with_seed(1);
        let base = Instant::now();
        for _ in 0..10_000 {
            let start = base + Duration::from_nanos(rng.u64(..3 * NANOS_PER_SEC));
            let instant = base + Duration::from_nanos(rng.u64(..) >> rng.u32(..64));
            let expected = instant.saturating_duration_since(start).as_nanos() as u64;
            let stopwatch = Stopwatch::new(start);
            assert_eq!(stopwatch.until(instant), expected);
            assert_eq!(Stopwatch { fast_path_max_secs: 0, ..stopwatch }.until(instant), expected);
        }
    }

    /// If this fails, the standard library has changed: results are still correct, but slower.
    #[test]
    #[cfg(target_os = "linux")]
    fn new_enables_the_fast_path() {
        assert_eq!(Stopwatch::new(Instant::now()).fast_path_max_secs, FAST_PATH_MAX_SECS);
    }
}
