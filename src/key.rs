//! The public identifiers: [`Key`], [`ShardId`], and the [`Timer`] that a firing delivers.

use std::fmt;
use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

/// A slot's index within its wheel or shard.
pub(crate) type Slot = u32;

const SLOT_BITS: u32 = 27;
const SHARD_BITS: u32 = 10;

pub(crate) const MAX_SLOTS: usize = 1 << SLOT_BITS;
pub(crate) const MAX_SHARDS: usize = 1 << SHARD_BITS;

/// The number of timers that a slot held before its current timer. It never repeats.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Generation(pub(crate) u64);

impl Generation {
    pub(crate) const BITS: u32 = 41;
    pub(crate) const FIRST: Self = Self(0);
    /// No timer has this generation. A slot that reaches it is retired.
    pub(crate) const LAST: Self = Self((1 << Self::BITS) - 1);
}

/// Identifies a wheel or engine within the process, so that it treats other issuers' keys as stale.
///
/// It is a serial number, held in the bits that a key's other fields leave free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Issuer(Key);

impl Issuer {
    /// Set in every key that was issued, so that no key is zero.
    const ISSUED: NonZeroU64 = NonZeroU64::new(1 << 63).unwrap();
    /// The number of the serial number's bits that are stored in `Key::location`, above the shard
    /// and the slot.
    const LOCATION_BITS: u32 = u64::BITS - SHARD_BITS - SLOT_BITS;

    pub(crate) fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let serial = NEXT.fetch_add(1, Relaxed);
        Self(Key {
            origin: Self::ISSUED | serial >> Self::LOCATION_BITS << Generation::BITS,
            location: serial << (SHARD_BITS + SLOT_BITS),
        })
    }

    #[inline]
    pub(crate) fn key(self, shard: ShardId, slot: Slot, generation: Generation) -> Key {
        Key {
            origin: self.0.origin | generation.0,
            location: self.0.location | u64::from(shard.0) << SLOT_BITS | u64::from(slot),
        }
    }

    /// Returns the shard's index and the generation. For a key from another issuer, one of them is
    /// out of range.
    #[inline]
    pub(crate) fn decode(self, key: Key) -> (u64, Generation) {
        (
            (key.location ^ self.0.location) >> SLOT_BITS,
            Generation(key.origin.get() ^ self.0.origin.get()),
        )
    }
}

/// Identifies one timer, from scheduling until it fires or is cancelled.
///
/// After that the key is *stale* permanently: a call that takes it finds no timer, no matter how
/// many times its slot is reused. A key from another wheel or engine is stale too.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    /// From high bits to low: `Issuer::ISSUED`, the issuer's high bits, and the generation.
    origin: NonZeroU64,
    /// From high bits to low: the issuer's low bits, the shard, and the slot.
    location: u64,
}

impl Key {
    /// Matches no timer.
    pub(crate) const STALE: Self = Self { origin: NonZeroU64::MIN, location: 0 };

    /// The shard that holds the timer. Keys of a [`Wheel`](crate::Wheel) give shard 0.
    #[inline]
    #[must_use]
    pub fn shard(self) -> ShardId {
        ShardId::new((self.location >> SLOT_BITS) as usize % MAX_SHARDS)
    }

    /// The key as a number that is never zero. It means nothing in another process.
    #[inline]
    #[must_use]
    pub fn to_bits(self) -> u128 {
        u128::from(self.origin.get()) << 64 | u128::from(self.location)
    }

    /// The inverse of [`to_bits`](Self::to_bits). Any other number gives a key that is safe to use,
    /// and stale unless it happens to match a pending timer.
    #[inline]
    #[must_use]
    pub fn from_bits(bits: u128) -> Self {
        Self {
            origin: NonZeroU64::new((bits >> 64) as u64).unwrap_or(Self::STALE.origin),
            location: bits as u64,
        }
    }

    #[inline]
    pub(crate) fn slot(self) -> Slot {
        (self.location % MAX_SLOTS as u64) as Slot
    }

    #[inline]
    pub(crate) fn generation(self) -> Generation {
        Generation(self.origin.get() & Generation::LAST.0)
    }
}

/// A key without its issuer, for a struct that knows its engine and must stay small.
#[derive(Clone, Copy)]
pub(crate) struct ShortKey {
    /// From high bits to low: the slot's low bits, and the generation.
    pub(crate) low: u64,
    /// From high bits to low: the shard, and the slot's high bits.
    pub(crate) high: u16,
}

impl ShortKey {
    const LOW_LOCATION_BITS: u32 = u64::BITS - Generation::BITS;

    #[inline]
    pub(crate) fn new(key: Key) -> Self {
        let location = key.location % (1 << (SHARD_BITS + SLOT_BITS));
        let low = location << Generation::BITS | key.generation().0;
        Self { low, high: (location >> Self::LOW_LOCATION_BITS) as u16 }
    }

    #[inline]
    pub(crate) fn issued_by(self, Issuer(issuer): Issuer) -> Key {
        let location =
            u64::from(self.high) << Self::LOW_LOCATION_BITS | self.low >> Generation::BITS;
        Key {
            origin: issuer.origin | self.low & Generation::LAST.0,
            location: issuer.location | location,
        }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Key({}/{}#{})", self.shard().0, self.slot(), self.generation().0)
    }
}

/// Identifies one shard of an engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ShardId(u16);

impl ShardId {
    #[inline]
    pub(crate) const fn new(index: usize) -> Self {
        Self(index as u16)
    }

    /// The shard's index, counted from zero.
    #[inline]
    #[must_use]
    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// A timer that has ended: it fired, or was returned by a shutdown.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Timer<T> {
    /// The key that it had, which is now stale.
    pub key: Key,
    /// Its deadline, rounded up to its tick.
    pub deadline: Instant,
    /// The value that it was scheduled with.
    pub value: T,
}

impl<T> Timer<T> {
    /// A timer with a stale key, for testing a handler without an engine.
    ///
    /// ```
    /// let timer = shardwheel::Timer::new(std::time::Instant::now(), "connection 7");
    /// assert_eq!(timer.value, "connection 7");
    /// ```
    pub fn new(deadline: Instant, value: T) -> Self {
        Self { key: Key::STALE, deadline, value }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn issued_by_restores_the_key_of_a_short_key() {
        let (mut rng, issuer) = (fastrand::Rng::with_seed(1), Issuer::unique());
        for _ in 0..1000 {
            let (shard, slot) = (ShardId::new(rng.usize(..MAX_SHARDS)), rng.usize(..MAX_SLOTS));
            let key = issuer.key(shard, slot as Slot, Generation(rng.u64(..=Generation::LAST.0)));
            assert_eq!(ShortKey::new(key).issued_by(issuer), key);
        }
    }
}
