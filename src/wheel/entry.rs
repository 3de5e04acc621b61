//! One slot of a single-threaded wheel: a timer's state, its bucket position, and its value.
//!
//! They are adjacent in memory, so that an operation on an uncached slot costs one cache miss.
//!
//! ```text
//! state: tick : 44 | EXPIRED | ARMED | the generation's high bits : 18
//! ```

#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use super::buckets::{Position, Slots};
use super::paged_vec::PagedVec;
use crate::key::{Generation, Slot};
use crate::sys::cpu::prefetch;
use crate::sys::sync::zeroable;
use crate::util::Tick;

const TICK_SHIFT: u32 = u64::BITS - Tick::BITS;
const NON_TICK_MASK: u64 = (1 << TICK_SHIFT) - 1;
/// The slot holds a pending timer. Its value is initialised exactly while this is set.
const ARMED: u64 = 1 << 18;
/// `expire` was called for the timer, so it can no longer be reset.
const EXPIRED: u64 = 1 << 19;
const GENERATION_HIGH_MASK: u64 = ARMED - 1;

const CACHE_LINE_BYTES: usize = 64;
/// The hardware prefetcher loads the rest of a larger entry.
const MAX_PREFETCH_BYTES: usize = 8 * CACHE_LINE_BYTES;

zeroable! {
    /// All zeros is a free slot that has never been used.
    #[repr(C)]
    pub(crate) struct Entry<T> {
        state: u64,
        generation_low: u32,
        /// The slot's position plus one, or zero if it is in no bucket. A slot stays in its bucket
        /// when its timer ends, so that its next timer may not need to be registered.
        position: Position,
        value: MaybeUninit<T>,
    }
}

impl<T> Entry<T> {
    /// The number of timers that have ended in this slot.
    pub(super) fn generation(&self) -> Generation {
        Generation(
            (self.state & GENERATION_HIGH_MASK) << u32::BITS | u64::from(self.generation_low),
        )
    }

    pub(super) fn set_generation(&mut self, Generation(generation): Generation) {
        self.state =
            self.state & !GENERATION_HIGH_MASK | (generation >> u32::BITS) & GENERATION_HIGH_MASK;
        self.generation_low = generation as u32;
    }

    pub(crate) fn tick(&self) -> Tick {
        Tick(self.state >> TICK_SHIFT)
    }

    pub(crate) fn is_armed(&self) -> bool {
        self.state & ARMED != 0
    }

    /// Whether the slot's timer is pending, can be reset, and is due no later than `tick`.
    pub(super) fn can_postpone_to(&self, tick: Tick) -> bool {
        self.state & (ARMED | EXPIRED) == ARMED && self.tick() <= tick
    }

    pub(crate) fn is_expired(&self) -> bool {
        self.state & EXPIRED != 0
    }

    /// Moves the timer to `tick` and sets `EXPIRED`. The caller must register the slot.
    pub(super) fn expire_at(&mut self, tick: Tick) {
        self.set_tick(tick);
        self.state |= EXPIRED;
    }

    /// Returns whether the slot must be registered: it is in no bucket, or its tick has decreased.
    pub(super) fn set_tick(&mut self, tick: Tick) -> bool {
        let old = self.state;
        self.state = tick.0 << TICK_SHIFT | old & NON_TICK_MASK;
        (self.position == 0) | (self.state < old)
    }

    /// Moves the timer to `tick` if that is later. The slot's registration stays valid.
    pub(crate) fn postpone(&mut self, tick: Tick) {
        self.set_tick(tick.max(self.tick()));
    }

    /// Stores a timer in this free slot. Returns whether the slot must be registered.
    pub(super) fn arm(&mut self, tick: Tick, value: T) -> bool {
        self.value.write(value);
        self.state |= ARMED;
        self.set_tick(tick)
    }

    /// Ends the pending timer. Reusing the slot also requires [`Self::increment_generation`].
    pub(super) fn take(&mut self) -> T {
        assert!(self.is_armed());
        self.state &= !(ARMED | EXPIRED);
        // SAFETY: `ARMED` was set, so `value` is initialised. `ARMED` is now clear, so `value` is
        // not read again.
        unsafe { self.value.assume_init_read() }
    }

    /// Increments the generation. Returns `false` if it has reached `Generation::LAST`, so the slot
    /// must not be reused.
    pub(super) fn increment_generation(&mut self) -> bool {
        if self.generation_low < u32::MAX - 1 {
            self.generation_low += 1;
            return true;
        }
        self.increment_generation_with_carry()
    }

    #[cold]
    fn increment_generation_with_carry(&mut self) -> bool {
        self.set_generation(Generation(self.generation().0 + 1));
        self.generation() < Generation::LAST
    }

    pub(crate) fn value(&self) -> &T {
        assert!(self.is_armed());
        // SAFETY: `ARMED` is set, which only `arm` does, after it has initialised `value`.
        unsafe { self.value.assume_init_ref() }
    }

    pub(crate) fn value_mut(&mut self) -> &mut T {
        assert!(self.is_armed());
        // SAFETY: `ARMED` is set, which only `arm` does, after it has initialised `value`.
        unsafe { self.value.assume_init_mut() }
    }
}

impl<T> Slots for PagedVec<Entry<T>> {
    fn inspect(&mut self, slot: Slot) -> Option<Tick> {
        let entry = &self[slot];
        entry.is_armed().then_some(entry.tick())
    }

    fn position(&self, slot: Slot) -> Option<Position> {
        self[slot].position.checked_sub(1)
    }

    fn set_position(&mut self, slot: Slot, position: Option<Position>) {
        self[slot].position = position.map_or(0, |position| position + 1);
    }

    fn prefetch_for_register(&self, slot: Slot) {
        prefetch(&self[slot]);
    }

    fn prefetch_for_fire(&self, slot: Slot) {
        let Some(entry) = self.get(slot) else { return };
        let last = size_of_val(entry).min(MAX_PREFETCH_BYTES) - 1;
        for offset in (0..last).step_by(CACHE_LINE_BYTES).chain([last]) {
            prefetch(std::ptr::from_ref(entry).wrapping_byte_add(offset));
        }
    }
}
