//! A histogram of how late timers were delivered.

use std::fmt;
use std::ops::Sub;
use std::time::Duration;

use crate::util::Nanos;

/// Eight bins for each doubling.
const SUB_BITS: u32 = 3;
/// Lateness is binned in units of 1,024 ns, up to 2³² of them, which is over an hour.
const UNIT_BITS: u32 = 10;
pub(super) const BIN_COUNT: usize = (u32::BITS - SUB_BITS + 1) as usize * (1 << SUB_BITS);

/// How long after their tick began timers were delivered. This excludes the rounding of each
/// deadline up to its tick.
///
/// Subtract an earlier reading from a later one to get the deliveries between them.
#[derive(Clone)]
pub struct Lateness {
    pub(super) bins: Vec<u64>,
    pub(super) sum: Duration,
    pub(super) max: Duration,
}

impl Lateness {
    /// The number of deliveries.
    #[must_use]
    pub fn count(&self) -> u64 {
        self.bins.iter().sum()
    }

    /// The lateness of all deliveries, added up.
    #[must_use]
    pub fn sum(&self) -> Duration {
        self.sum
    }

    /// The greatest lateness recorded. In the difference of two readings, it is overstated by as
    /// much as a [`percentile`](Self::percentile) is.
    #[must_use]
    pub fn max(&self) -> Duration {
        self.max
    }

    /// The lateness that `percent` of deliveries did not exceed, overstated by at most an eighth
    /// or 1 µs. Zero if there were none.
    #[must_use]
    pub fn percentile(&self, percent: f64) -> Duration {
        let rank = (self.count() as f64 * percent / 100.0).ceil().max(1.0) as u64;
        let mut seen = 0;
        for (bin, count) in self.bins.iter().enumerate() {
            seen += count;
            if seen >= rank {
                return bin_end(bin).min(self.max);
            }
        }
        self.max
    }

    /// The histogram, as each bucket's upper bound and the number of deliveries in that bucket alone.
    ///
    /// The 30 bounds never change. They double from 8.192 µs to 37 minutes, and the last is
    /// [`Duration::MAX`].
    pub fn buckets(&self) -> impl ExactSizeIterator<Item = (Duration, u64)> {
        let doublings = self.bins.chunks(1 << SUB_BITS).enumerate();
        doublings.map(|(index, bins)| (bin_end(((index + 1) << SUB_BITS) - 1), bins.iter().sum()))
    }

    pub(super) fn total<'a>(parts: impl Iterator<Item = &'a Self> + Clone) -> Self {
        Self {
            bins: (0..BIN_COUNT)
                .map(|bin| parts.clone().map(|part| part.bins[bin]).sum())
                .collect(),
            sum: parts.clone().map(Self::sum).sum(),
            max: parts.map(Self::max).max().unwrap_or_default(),
        }
    }
}

impl Sub for &Lateness {
    type Output = Lateness;

    fn sub(self, earlier: Self) -> Lateness {
        let pairs = self.bins.iter().zip(&earlier.bins);
        let bins: Vec<u64> = pairs.map(|(now, then)| now.saturating_sub(*then)).collect();
        let highest = bins.iter().rposition(|&count| count > 0);
        let max = highest.map_or(Duration::ZERO, |bin| bin_end(bin).min(self.max));
        Lateness { bins, sum: self.sum.saturating_sub(earlier.sum), max }
    }
}

impl fmt::Debug for Lateness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lateness")
            .field("p50", &self.percentile(50.0))
            .field("p99", &self.percentile(99.0))
            .field("p99.9", &self.percentile(99.9))
            .field("max", &self.max)
            .finish()
    }
}

#[inline]
pub(super) fn bin_of(lateness: Nanos) -> usize {
    let units = (lateness.0 >> UNIT_BITS).min(u32::MAX.into());
    let shift = (units >> SUB_BITS | 1).ilog2();
    (u64::from(shift << SUB_BITS) + (units >> shift)) as usize
}

fn bin_start(bin: usize) -> u64 {
    let shift = (bin >> SUB_BITS).saturating_sub(1);
    ((bin - (shift << SUB_BITS)) as u64) << shift << UNIT_BITS
}

/// The last bin is unbounded.
fn bin_end(bin: usize) -> Duration {
    if bin + 1 < BIN_COUNT { Duration::from_nanos(bin_start(bin + 1)) } else { Duration::MAX }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bin_of_covers_every_lateness_with_bins_at_most_an_eighth_wide() {
        assert_eq!((bin_start(0), bin_of(Nanos::MAX)), (0, BIN_COUNT - 1));
        for bin in 0..BIN_COUNT {
            let (start, end) = (bin_start(bin), bin_start(bin + 1));
            assert_eq!((bin_of(Nanos(start)), bin_of(Nanos(end - 1))), (bin, bin));
            assert!(end - start <= (start / 8).max(1 << UNIT_BITS));
        }
    }

    #[test]
    fn percentile_does_not_understate_lateness_beyond_the_last_bin() {
        let (mut bins, day) = (vec![0; BIN_COUNT], Duration::from_hours(24));
        bins[bin_of(day.into())] = 1;
        assert_eq!(Lateness { bins, sum: day, max: day }.percentile(50.0), day);
    }
}
