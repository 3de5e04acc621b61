//! A due timer, as the driver passes it to a layer.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Instant;

use super::counters::Counters;
use super::pages::SlotRef;
use super::shared::Shared;
use super::slot_state::{Flag, SlotState, TimerState};
use super::storage::Storage;
use super::value_guard::ValueGuard;
use crate::key::{Key, ShardId, Timer};
use crate::util::{InstantCache, Nanos, Tick};
use crate::wheel::buckets::DeferredTimer;

/// A timer that the owner has found due, but has not yet acquired.
///
/// Each method that changes the timer makes one CAS that expects the state that the owner read. It
/// fails if the state has changed since, as it has when a reset or a cancel won the race.
pub(crate) struct Due<'a, S: Storage> {
    pub(super) shared: &'a Arc<Shared<S>>,
    pub(super) shard: ShardId,
    /// Borrowed from the `SlabOwner`, which therefore cannot close its page.
    pub(super) slot: SlotRef<'a, S>,
    /// Armed, and not borrowed.
    pub(super) state: SlotState,
    pub(super) instants: &'a mut InstantCache,
    pub(super) is_deferred: bool,
    /// The latest time that the owner has polled.
    pub(crate) now: Nanos,
}

impl<'a, S: Storage> Due<'a, S> {
    pub(crate) fn key(&self) -> Key {
        self.shared.issuer.key(self.shard, self.slot.index, self.state.generation())
    }

    pub(crate) fn state(&self) -> TimerState {
        self.state.timer()
    }

    /// The timer's storage. Data read from it belongs to this timer only if a later CAS on the
    /// slot's state succeeds.
    pub(crate) fn storage(&self) -> &'a S {
        // SAFETY: the slot was armed, so its page was open, and the owner cannot close it during `'a`.
        unsafe { self.slot.storage() }
    }

    pub(crate) fn counters(&self) -> &'a Counters {
        self.shared.counters(self.shard)
    }

    /// The first tick that is not due yet.
    pub(crate) fn min_tick(&self) -> Tick {
        self.shared.min_tick(self.shard)
    }

    /// When the timer fell due.
    pub(crate) fn due_at(&self) -> Nanos {
        self.shared
            .scale
            .start_of(self.shared.due_tick(self.shard, self.state()))
            .unwrap_or(self.now)
    }

    /// As [`Self::due_at`], as an instant.
    pub(crate) fn deadline(&mut self) -> Instant {
        self.instants.get(self.shared.due_tick(self.shard, self.state()), &self.shared.scale)
    }

    /// Ends the timer, takes its value, and counts the delivery.
    #[inline]
    pub(crate) fn deliver(&mut self) -> Option<Timer<S::Value>> {
        let ended = self.state.ended().without(Flag::REGISTERED);
        let value = self.shared.slab(self.shard).try_end(self.slot, self.state, ended).ok()??;
        self.shared.release_permit();
        self.count_delivery();
        Some(Timer { key: self.key(), deadline: self.deadline(), value })
    }

    /// Leaves the timer due, and out of the buckets. The layer must pass the result to
    /// [`Driver::retry`](super::Driver::retry). The timer keeps its tick, so its lateness is
    /// accurate.
    ///
    /// The CAS clears `REGISTERED`. If a caller changes the timer before the CAS, the CAS fails. If
    /// a caller changes it afterwards, that caller sends a notification. In both cases the changed
    /// timer does not wait for the retry.
    #[must_use]
    pub(crate) fn defer(&mut self) -> Option<DeferredTimer> {
        self.is_deferred =
            self.slot.compare_exchange(self.state, self.state.without(Flag::REGISTERED)).is_ok();
        self.is_deferred.then_some(DeferredTimer { tick: self.state.tick(), slot: self.slot.index })
    }

    /// Leaves the timer pending, with the tick and tag of `timer`.
    #[must_use]
    pub(crate) fn rearm(&mut self, timer: TimerState) -> bool {
        self.slot.compare_exchange(self.state, self.state.with_timer(timer)).is_ok()
    }

    /// Takes the value out, and leaves the timer pending at its current tick.
    pub(crate) fn borrow_value(&mut self) -> Option<ValueGuard<'a, S>> {
        ValueGuard::borrow_if(self.shared, self.key(), |state| state == self.state)
    }

    /// Records a delivery, and how late it is, in the shard's statistics.
    pub(crate) fn count_delivery(&self) {
        self.counters().count_delivery(self.now - self.due_at());
    }
}
