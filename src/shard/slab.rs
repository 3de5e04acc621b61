//! One shard's timers, which any thread arms, moves and ends without a lock.
//!
//! The parent module says who acquires a slot, and shows the memory layout. This file has what any
//! thread may do, and `SlabOwner` has the owner's part. The slab sends no notifications. Its methods
//! return the state that they stored, and the caller notifies if that state is not `REGISTERED`.

#![allow(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use super::free_slots::FreeSlots;
use super::pages::{Pages, SlotRef};
use super::slot_state::{Flag, SlotState, Tag, TimerState};
use super::storage::Storage;
use crate::error::Reason;
use crate::key::{Generation, Slot};
use crate::sys::sync::AtomicU64;
use crate::util::Tick;
use crate::util::page::PAGE_SLOTS;

/// The slots of one shard.
#[repr(align(128))]
pub(super) struct Slab<S> {
    /// The first tick that the owner has yet to poll, and so the earliest tick that a timer may be
    /// given. Reading an old value only lets a timer whose deadline has passed fire a tick sooner.
    min_tick: AtomicU64,
    pub(super) free_slots: FreeSlots,
    pub(super) pages: Pages<S>,
}

impl<S: Storage> Slab<S> {
    pub(super) fn new() -> Self {
        Self { min_tick: AtomicU64::new(1), free_slots: FreeSlots::new(), pages: Pages::new() }
    }

    /// Arms a free slot, or returns `value` if the slab must grow first.
    #[inline(always)]
    pub(super) fn insert(
        &self,
        value: S::Value,
        tick: Tick,
        tag: Tag,
    ) -> Result<(Slot, SlotState), S::Value> {
        let Some(slot) = self.free_slots.take(&self.pages) else { return Err(value) };
        let slot = self.pages.known_slot(slot);
        // SAFETY: taking the slot from the free slots has acquired it, and a free slot has no value.
        unsafe { slot.storage().put(value) };
        let timer = TimerState { tick: tick.max(self.min_tick()), tag, is_borrowed: false };
        Ok((slot.index, slot.modify(|state| state.with_timer(timer).with(Flag::ARMED))))
    }

    /// Opens another page.
    pub(super) fn grow(&self) -> Result<(), Reason> {
        self.free_slots.remove_cache_limit();
        self.pages.grow()
    }

    /// Ends the timer whose state is `expected`, or returns the state that it found instead.
    ///
    /// The value is `None` if it is borrowed. The borrower then keeps it, and frees the slot.
    #[inline(always)]
    pub(super) fn try_end(
        &self,
        slot: SlotRef<'_, S>,
        expected: SlotState,
        ended: SlotState,
    ) -> Result<Option<S::Value>, SlotState> {
        debug_assert!(expected.has(Flag::ARMED) && !ended.has(Flag::ARMED));
        slot.compare_exchange(expected, ended)?;
        // SAFETY: the CAS ended a timer that was not borrowed, which acquires the slot and its value.
        Ok((!expected.has(Flag::BORROWED)).then(|| unsafe { self.take_and_free(slot, ended) }))
    }

    /// Ends a borrow, and changes the timer's state. If `change` returns `None`, the timer ends.
    /// Returns the new state, or the value if the timer has ended.
    ///
    /// # Safety
    ///
    /// The caller has borrowed the value of `slot`, and has not restored it since.
    pub(super) unsafe fn restore_value(
        &self,
        slot: Slot,
        value: S::Value,
        mut change: impl FnMut(TimerState) -> Option<TimerState>,
    ) -> Result<SlotState, S::Value> {
        let slot = self.pages.known_slot(slot);
        // SAFETY: the borrow acquired the slot, and took its value out.
        unsafe { slot.storage().put(value) };
        let state = slot.modify(|state| {
            let restored = state.without(Flag::BORROWED).without(Flag::DETACHED);
            if !state.has(Flag::ARMED) {
                return restored;
            }
            change(state.timer()).map_or(restored.ended(), |timer| restored.with_timer(timer))
        });
        if state.has(Flag::ARMED) {
            Ok(state)
        } else {
            // SAFETY: the thread that ended the timer left the slot to the borrower, and the value
            // is in it.
            Err(unsafe { self.take_and_free(slot, state) })
        }
    }

    /// # Safety
    ///
    /// The caller has acquired the slot, which has a value. `state` is the slot's, and is not armed.
    #[inline(always)]
    unsafe fn take_and_free(&self, slot: SlotRef<'_, S>, state: SlotState) -> S::Value {
        // SAFETY: guaranteed by the caller.
        let value = unsafe { slot.storage().take() };
        if state.generation() < Generation::LAST {
            self.free_slots.release(&self.pages, slot.index);
        } else {
            self.free_slots.count_retired();
        }
        value
    }
}

impl<S> Slab<S> {
    pub(super) fn min_tick(&self) -> Tick {
        Tick(self.min_tick.load(Relaxed))
    }

    /// Only the owner calls this.
    pub(super) fn set_min_tick(&self, tick: Tick) {
        self.min_tick.store(tick.0, Relaxed);
    }

    pub(super) fn len(&self) -> usize {
        self.free_slots.used_count()
    }

    /// The number of slots in open pages.
    pub(super) fn capacity(&self) -> usize {
        self.pages.open_count() * PAGE_SLOTS
    }

    /// Whether any page other than the first is open. The first page is never released.
    pub(super) fn has_releasable_pages(&self) -> bool {
        self.pages.open_count() > 1
    }

    pub(super) fn bytes(&self) -> usize {
        let slot_bytes = size_of::<SlotState>() + size_of::<S>();
        // Each slot also has a bit in the free set.
        size_of::<Self>()
            + self.free_slots.bytes()
            + self.capacity() * slot_bytes
            + self.capacity() / 8
    }
}

#[cfg(test)]
mod tests;
