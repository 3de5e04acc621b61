//! A seeded random number generator that costs one multiplication per number.
//!
//! `java/Rng.java` implements the same generator, so the JVM selects the same timers.

/// A linear congruential generator, of which only the high bits are used.
#[derive(Clone)]
pub struct Rng(u64);

impl Rng {
    pub fn new(seed: u64) -> Self {
        Self(hash_id(seed))
    }

    #[inline]
    pub fn next_below(&mut self, bound: u32) -> u32 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        scale_to_range(self.0, bound)
    }

    pub fn shuffle<T>(&mut self, items: impl Iterator<Item = T>) -> Vec<T> {
        let mut items: Vec<T> = items.collect();
        for last in 1..items.len() {
            items.swap(last, self.next_below(last as u32 + 1) as usize);
        }
        items
    }
}

/// A bijective hash, for values that must be recomputed from `id` without a memory access.
#[inline]
pub fn hash_id(id: u64) -> u64 {
    const ODD: u64 = 0x9E37_79B9_7F4A_7C15;
    let spread = id.wrapping_add(1).wrapping_mul(ODD);
    (spread ^ (spread >> 32)).wrapping_mul(ODD)
}

/// Maps random `bits` onto `0..bound`.
#[inline]
pub fn scale_to_range(bits: u64, bound: u32) -> u32 {
    (((bits >> 32) * u64::from(bound)) >> 32) as u32
}
