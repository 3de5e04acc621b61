//! A value that is borrowed from a timer which stays pending.
//!
//! The CAS that sets `BORROWED` acquires the slot. Other threads may still move or cancel the timer,
//! but it cannot fire. The CAS that restores the value detects a cancellation, and in that case the
//! borrower frees the slot and keeps the value.
//!
//! A shutdown waits for a borrow to end, so that it can return the value. No user code may therefore
//! run while a guard is held, unless it has been [detached](ValueGuard::detach).

#![allow(unsafe_code)]

use std::borrow::Cow;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::shared::Shared;
use super::slot_state::{Flag, SlotState, TimerState};
use super::storage::Storage;
use crate::key::Key;
use crate::util::Tick;

/// Holds a pending timer's value. Dropping it restores the value and leaves the timer unchanged.
pub(crate) struct ValueGuard<'a, S: Storage> {
    shared: Cow<'a, Arc<Shared<S>>>,
    key: Key,
    /// `None` once it has been restored.
    value: Option<S::Value>,
}

impl<'a, S: Storage> ValueGuard<'a, S> {
    /// Takes the value out of a pending timer. `None` if it has ended or is already borrowed.
    pub(crate) fn borrow(shared: &'a Arc<Shared<S>>, key: Key) -> Option<Self> {
        Self::borrow_if(shared, key, |_| true)
    }

    /// As [`Self::borrow`], if `predicate` accepts the slot's state.
    pub(super) fn borrow_if(
        shared: &'a Arc<Shared<S>>,
        key: Key,
        predicate: impl Fn(SlotState) -> bool,
    ) -> Option<Self> {
        let (_, slot, generation) = shared.find(key)?;
        let mut state = slot.load();
        while state.is_pending(generation) && state.can_fire() && predicate(state) {
            if let Err(found) = slot.compare_exchange(state, state.with(Flag::BORROWED)) {
                state = found;
                continue;
            }
            // SAFETY: the CAS set `BORROWED`, which acquires the slot, and a pending timer has a value.
            let value = Some(unsafe { slot.storage().take() });
            return Some(Self { shared: Cow::Borrowed(shared), key, value });
        }
        None
    }

    pub(crate) fn key(&self) -> Key {
        self.key
    }

    /// Lets the borrow continue while user code runs, on any thread. A shutdown then ends the timer
    /// without waiting, and the value stays with the guard.
    pub(crate) fn detach<'any>(mut self) -> ValueGuard<'any, S> {
        let slot = self.shared.slab(self.key.shard()).pages.known_slot(self.key.slot());
        slot.modify(|state| state.with(Flag::DETACHED));
        let shared = Cow::Owned(Arc::clone(&self.shared));
        ValueGuard { shared, key: self.key, value: self.value.take() }
    }

    /// Restores the value, with a change as in [`Shared::update`]. If `change` returns `None`, the
    /// timer ends. Returns the value if the timer has ended, whether through `change` or through
    /// another thread.
    pub(crate) fn restore_value(
        mut self,
        change: impl FnMut(TimerState, Tick) -> Option<TimerState>,
    ) -> Option<S::Value> {
        self.restore_in_place(change)
    }

    fn restore_in_place(
        &mut self,
        mut change: impl FnMut(TimerState, Tick) -> Option<TimerState>,
    ) -> Option<S::Value> {
        let value = self.value.take()?;
        let (shard, slot) = (self.key.shard(), self.key.slot());
        let slab = self.shared.slab(shard);
        // SAFETY: this guard represents the slot's borrow, and taking `value` has consumed it.
        let result =
            unsafe { slab.restore_value(slot, value, |state| change(state, slab.min_tick())) };
        match result {
            Ok(state) => self.shared.notify(shard, slot, state),
            Err(_) => self.shared.release_permit(),
        }
        result.err()
    }
}

impl<S: Storage> Deref for ValueGuard<'_, S> {
    type Target = S::Value;

    fn deref(&self) -> &S::Value {
        self.value.as_ref().expect("`restore_value` consumes the guard")
    }
}

impl<S: Storage> DerefMut for ValueGuard<'_, S> {
    fn deref_mut(&mut self) -> &mut S::Value {
        self.value.as_mut().expect("`restore_value` consumes the guard")
    }
}

impl<S: Storage> Drop for ValueGuard<'_, S> {
    fn drop(&mut self) {
        self.restore_in_place(|state, _| Some(state));
    }
}
