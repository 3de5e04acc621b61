//! Carries notifications from any thread to a shard's owner, and never loses one.
//!
//! A notification is a slot index, and means "read this slot's state". It travels through the ring.
//! If the ring is full, the slot is added to its segment's overflow set instead, which cannot fail.
//! In both cases the sender then unparks the owner if the owner would otherwise wake too late.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::pages::Pages;
use super::parker::Parker;
use super::ring::{Head, PushResult, Ring};
use super::slot_set::SlotBatch;
use super::slot_state::TimerState;
use crate::key::Slot;
use crate::sys::sync::{AtomicBool, AtomicU64};

/// The number of notifications that are read, and their slots prefetched, before any is processed.
const BATCH_SIZE: usize = 32;

pub(super) struct NotificationQueue {
    pub(super) parker: Parker,
    pub(super) ring: Ring,
    /// Set when a slot has been added to an overflow set.
    has_overflow: AtomicBool,
    /// Set when a notification is about an evicted timer, which must not wait for a long sweep.
    has_eviction: AtomicBool,
    overflow_count: AtomicU64,
}

impl NotificationQueue {
    /// Returns `None` if memory allocation fails.
    pub(super) fn new(capacity: usize) -> Option<Self> {
        Some(Self {
            parker: Parker::new(),
            ring: Ring::new(capacity)?,
            has_overflow: AtomicBool::new(false),
            has_eviction: AtomicBool::new(false),
            overflow_count: AtomicU64::new(0),
        })
    }

    /// Notifies the owner that `slot` now holds a timer in `state`.
    #[inline(never)]
    pub(super) fn send<S>(&self, pages: &Pages<S>, slot: Slot, state: TimerState) {
        let result = self.ring.push(slot);
        if result == PushResult::Full {
            pages.known_slot(slot).segment.overflow.insert(SlotBatch::single(slot));
            self.overflow_count.fetch_add(1, Relaxed);
            // Release: pairs with the swap in `receive`, whose scan could otherwise miss the slot.
            // Loom cannot see the need for Release: it never reorders this swap before the insert
            // into `overflow`.
            self.has_overflow.swap(true, Release);
        }
        if state.is_evicted() {
            // Relaxed: `has_eviction` is a hint. An owner that misses it still reads the
            // notification before parking.
            self.has_eviction.store(true, Relaxed);
        }
        match result {
            PushResult::Queued => self.parker.unpark_by(state.tick),
            PushResult::HalfFull | PushResult::Full => self.parker.unpark(),
        }
    }

    /// Visits, in batches, at least every slot whose notification has been sent. It reads at most
    /// the ring's capacity, so senders cannot prolong the call. Only the owner, which has `head`,
    /// calls this.
    #[inline(never)]
    pub(super) fn receive<S>(
        &self,
        head: &mut Head,
        pages: &Pages<S>,
        mut visit: impl FnMut(&[Slot]),
    ) {
        let mut batch = [0; BATCH_SIZE];
        for _ in 0..self.ring.capacity().div_ceil(BATCH_SIZE) {
            let mut count = 0;
            while count < BATCH_SIZE
                && let Some(slot) = self.ring.pop(head)
            {
                batch[count] = slot;
                count += 1;
            }
            visit(&batch[..count]);
            if count < BATCH_SIZE {
                break;
            }
        }
        // Acquire: pairs with the swap in `send`. Loom cannot see the need for Acquire: it never
        // reorders the swaps in `take_all` before this swap of `has_overflow`.
        if self.has_overflow.load(Relaxed) && self.has_overflow.swap(false, Acquire) {
            for (first_slot, segment) in pages.segments() {
                segment.overflow.take_all(|offset| visit(&[first_slot + offset]));
            }
        }
    }

    #[inline]
    pub(super) fn is_empty(&self, head: &Head) -> bool {
        !self.ring.has_message(head) && !self.has_overflow.load(Relaxed)
    }

    /// Clears `has_eviction`, and returns whether a timer has been evicted since the last call.
    #[inline]
    pub(super) fn take_eviction_flag(&self) -> bool {
        self.has_eviction.load(Relaxed) && self.has_eviction.swap(false, Relaxed)
    }

    pub(super) fn overflow_count(&self) -> u64 {
        self.overflow_count.load(Relaxed)
    }
}
