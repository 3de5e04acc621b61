//! The wheel's levels: which bucket a tick belongs in, and which buckets are occupied.
//!
//! Each level's buckets are 256 times as wide as those of the level below. A level spans two
//! buckets of the level above, the current one and the next, so the next can be cascaded early.

use crate::util::Tick;

const LEVEL_BITS: u32 = 8;
pub(super) const BUCKETS_PER_LEVEL: usize = 2 << LEVEL_BITS;
const LEVEL_COUNT: usize = Tick::BITS.div_ceil(LEVEL_BITS) as usize;
pub(super) const BUCKET_COUNT: usize = LEVEL_COUNT * BUCKETS_PER_LEVEL;
const WORDS_PER_LEVEL: usize = BUCKETS_PER_LEVEL / 64;
/// Rounded up to a power of two, so that `% WORD_COUNT` replaces a bounds check.
const WORD_COUNT: usize = 64;

/// A bucket's index among the buckets of all levels.
#[derive(Clone, Copy)]
pub(super) struct BucketId(pub(super) usize);

impl BucketId {
    /// The bucket of `level` that holds `tick`.
    #[inline]
    pub(super) fn at(level: usize, tick: Tick) -> Self {
        Self(
            level * BUCKETS_PER_LEVEL + (tick.0 / bucket_width(level)) as usize % BUCKETS_PER_LEVEL,
        )
    }

    /// Returns the bucket for `tick` in the lowest level that spans it. Requires `tick >= cursor`.
    #[inline]
    pub(super) fn for_tick(Tick(mut tick): Tick, Tick(mut cursor): Tick) -> Self {
        let mut first = 0;
        while (tick >> LEVEL_BITS) - (cursor >> LEVEL_BITS) > 1 {
            (tick, cursor) = (tick >> LEVEL_BITS, cursor >> LEVEL_BITS);
            first += BUCKETS_PER_LEVEL;
        }
        Self(first + tick as usize % BUCKETS_PER_LEVEL)
    }

    pub(super) fn level(self) -> usize {
        self.0 / BUCKETS_PER_LEVEL
    }

    /// Returns the bucket's first tick, given any `tick` that it contains.
    #[inline]
    pub(super) fn start(self, tick: Tick) -> Tick {
        Tick(tick.0 & !(bucket_width(self.level()) - 1))
    }

    /// The bucket that follows this one in its level.
    #[inline]
    pub(super) fn next(self) -> Self {
        Self(self.level() * BUCKETS_PER_LEVEL + (self.0 + 1) % BUCKETS_PER_LEVEL)
    }
}

/// The ticks that one bucket of `level` spans.
#[inline]
pub(super) fn bucket_width(level: usize) -> u64 {
    1 << (level as u32 * LEVEL_BITS)
}

/// A bitmap of the non-empty buckets, which lets the sweep skip empty ones.
pub(super) struct Occupancy {
    buckets: [u64; WORD_COUNT],
    /// One bit for each non-zero word of `buckets`, and so one byte for each level.
    summary: u64,
}

impl Occupancy {
    pub(super) const fn new() -> Self {
        Self { buckets: [0; WORD_COUNT], summary: 0 }
    }

    #[inline]
    pub(super) fn insert(&mut self, BucketId(id): BucketId) {
        self.buckets[id / 64 % WORD_COUNT] |= 1 << (id % 64);
        self.summary |= 1 << (id / 64);
    }

    /// The bucket must be marked as occupied.
    #[inline]
    pub(super) fn remove(&mut self, BucketId(id): BucketId) {
        self.buckets[id / 64 % WORD_COUNT] &= !(1 << (id % 64));
        self.summary ^= u64::from(self.buckets[id / 64 % WORD_COUNT] == 0) << (id / 64);
    }

    /// Whether every level other than `level` is empty.
    pub(super) fn is_only_level(&self, level: usize) -> bool {
        self.summary & !(u64::from(u8::MAX) << (level * WORDS_PER_LEVEL)) == 0
    }

    /// Returns one more than the highest non-empty level, or zero if all are empty.
    #[inline]
    pub(super) fn level_count(&self) -> usize {
        self.summary.bit_width().div_ceil(u8::BITS) as usize
    }

    /// Returns the start of the first occupied bucket of `level`, searching circularly from
    /// `cursor`, or `Tick::NEVER` if the level is empty.
    #[inline]
    pub(super) fn first_start(&self, level: usize, cursor: Tick) -> Tick {
        let current = BucketId::at(level, cursor);
        let distance_to =
            |first: BucketId| (first.0.wrapping_sub(current.0) % BUCKETS_PER_LEVEL) as u64;
        self.first(current).map_or(Tick::NEVER, |first| {
            Tick((cursor.0 / bucket_width(level) + distance_to(first)) * bucket_width(level))
        })
    }

    /// Returns the first occupied bucket in the level of `from`, searching circularly from `from`.
    #[inline]
    pub(super) fn first(&self, from: BucketId) -> Option<BucketId> {
        let rest = self.buckets[from.0 / 64 % WORD_COUNT] >> (from.0 % 64);
        if rest != 0 {
            return Some(BucketId(from.0 + rest.trailing_zeros() as usize));
        }
        let base = from.level() * WORDS_PER_LEVEL;
        let next = from.0 / 64 + 1;
        let words = ((self.summary >> base) as u8).rotate_right(next as u32);
        (words != 0).then(|| {
            let word = base + (next + words.trailing_zeros() as usize) % WORDS_PER_LEVEL;
            BucketId(word * 64 + self.buckets[word % WORD_COUNT].trailing_zeros() as usize)
        })
    }
}
