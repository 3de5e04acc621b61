//! The deferred timers of one wheel.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use crate::util::{Nanos, Tick};
use crate::wheel::buckets::{DeferredTimer, MAX_DEFERRALS_PER_POLL};

/// A deferred timer and its timeout, ordered so that a max-heap yields the earliest tick.
type DeferredEntry = Reverse<(DeferredTimer, Nanos)>;

/// Holds timers that are due and out of their buckets, until the stall rule releases them.
///
/// An entry becomes stale when its timer is reset or ends. Stale entries are dropped when they are
/// retried, which is forced once they outnumber the pending timers.
#[derive(Default)]
pub(crate) struct DeferredQueue {
    /// One non-empty heap for each compressed timeout. Timers with equal timeouts are released in
    /// tick order, so only the first entry of each heap needs to be checked.
    heaps: BTreeMap<u16, BinaryHeap<DeferredEntry>>,
    /// The entries to retry next. The last is the earliest.
    released: Vec<DeferredEntry>,
    len: usize,
}

impl DeferredQueue {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(super) fn bytes(&self) -> usize {
        let capacity: usize = self.heaps.values().map(BinaryHeap::capacity).sum();
        (capacity + self.released.capacity()) * size_of::<DeferredEntry>()
    }

    pub(super) fn earliest_tick(&self) -> Option<Tick> {
        let first_entries = self.heaps.values().filter_map(BinaryHeap::peek);
        first_entries.chain(self.released.last()).map(|Reverse((timer, _))| timer.tick).min()
    }

    pub(crate) fn push(&mut self, timer: DeferredTimer, timeout: Nanos) {
        self.heaps.entry(compress_timeout(timeout)).or_default().push(Reverse((timer, timeout)));
        self.len += 1;
    }

    /// Releases the next batch of timers for which `must_defer(tick, timeout)` is `false`, unless
    /// part of the previous batch is left. `timer_count` is the number of pending timers.
    pub(crate) fn release(
        &mut self,
        timer_count: usize,
        mut must_defer: impl FnMut(Tick, Nanos) -> bool,
    ) {
        if !self.released.is_empty() {
            return;
        }
        if self.len > 2 * timer_count + MAX_DEFERRALS_PER_POLL {
            let largest = self.heaps.values_mut().max_by_key(|heap| heap.len());
            self.released = largest.map(std::mem::take).unwrap_or_default().into_vec();
        } else {
            for heap in self.heaps.values_mut() {
                while self.released.len() < MAX_DEFERRALS_PER_POLL
                    && let Some(&Reverse((timer, timeout))) = heap.peek()
                    && !must_defer(timer.tick, timeout)
                {
                    self.released.extend(heap.pop());
                }
            }
            self.released.sort_unstable();
        }
        self.heaps.retain(|_, heap| !heap.is_empty());
    }

    pub(crate) fn peek_released(&self) -> Option<DeferredTimer> {
        self.released.last().map(|&Reverse((timer, _))| timer)
    }

    pub(crate) fn pop_released(&mut self) -> Option<DeferredTimer> {
        let Reverse((timer, _)) = self.released.pop()?;
        self.len -= 1;
        if self.released.is_empty() {
            self.released = Vec::new();
        }
        Some(timer)
    }
}

/// The number of significant bits that [`compress_timeout`] keeps, after the leading one.
const MANTISSA_BITS: u32 = 5;

/// Encodes `timeout` as an 11-bit floating-point number, rounding down by at most 3%.
#[inline]
pub(crate) fn compress_timeout(Nanos(timeout): Nanos) -> u16 {
    let exponent = (timeout | 1 << MANTISSA_BITS).ilog2() - MANTISSA_BITS;
    (exponent << MANTISSA_BITS) as u16 + (timeout >> exponent) as u16
}

/// The inverse of [`compress_timeout`].
pub(crate) fn decompress_timeout(encoded: u16) -> Nanos {
    let exponent = (encoded >> MANTISSA_BITS).saturating_sub(1);
    Nanos(u64::from(encoded - (exponent << MANTISSA_BITS)) << exponent)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shard::Tag;

    #[test]
    fn compress_timeout_fits_a_tag_and_rounds_down_by_at_most_3_percent() {
        let mut rng = fastrand::Rng::with_seed(1);
        let random = std::iter::repeat_with(|| rng.u64(..) >> rng.u32(..64)).take(10_000);
        for timeout in random.chain(0..200).chain([u64::MAX]) {
            let encoded = compress_timeout(Nanos(timeout));
            assert!(encoded <= Tag::MAX.0);
            assert!(timeout - decompress_timeout(encoded).0 <= timeout / 32, "{timeout}");
        }
    }
}
