//! The owner's part of a slab: registering slots in the buckets, and releasing pages.
//!
//! Each slab has one `SlabOwner`, and only it closes pages, so it reads open pages without a pin. It
//! races with other threads only on a slot's state, and only by CAS.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;

use super::pages::{PageData, SlotRef, leaves_of};
use super::slab::Slab;
use super::slot_state::Flag;
use super::storage::Storage;
use crate::key::Slot;
use crate::sys::sync::{GracePeriod, MmapSlice};
use crate::util::Tick;
use crate::util::page::slots_of;
use crate::wheel::buckets::{Buckets, Position, Slots};

pub(super) struct SlabOwner<S: Storage> {
    slabs: Arc<[Slab<S>]>,
    index: usize,
    /// Slots whose timers were evicted. They are registered here instead of in a bucket.
    evicted: VecDeque<Slot>,
    /// Closed pages whose data a pinned thread may still be reading.
    retired_pages: Vec<GracePeriod>,
    /// Chosen in `new`, so that only `new` needs `S: Send + 'static`.
    retire_page: fn(MmapSlice<PageData<S>>) -> GracePeriod,
}

impl<S: Storage> SlabOwner<S> {
    /// # Safety
    ///
    /// `slabs[index]` has no other owner.
    pub(super) unsafe fn new(slabs: Arc<[Slab<S>]>, index: usize) -> Self
    where
        S: Send + 'static,
    {
        let (evicted, retired_pages) = (VecDeque::new(), Vec::new());
        Self { slabs, index, evicted, retired_pages, retire_page: GracePeriod::begin }
    }

    pub(super) fn slab(&self) -> &Slab<S> {
        &self.slabs[self.index]
    }

    pub(super) fn slot(&self, slot: Slot) -> SlotRef<'_, S> {
        self.slab().pages.known_slot(slot)
    }

    /// Handles a notification, which may be out of date in any way.
    pub(super) fn process_notification(&mut self, buckets: &mut Buckets, slot: Slot) {
        if self.slot(slot).is_open() && !self.slot(slot).load().has(Flag::REGISTERED) {
            self.register(buckets, slot);
        }
    }

    /// Ensures that the owner reads the state of `slot` by that state's tick. The page must be open.
    pub(super) fn register(&mut self, buckets: &mut Buckets, slot: Slot) {
        let state = self.slot(slot).modify(|state| {
            // A free slot is registered too, so that its next timer needs no notification. But once
            // its tick has passed, the thread that arms the slot or restores its value must send a
            // notification.
            if state.can_fire() || state.tick() > buckets.polled() {
                state.with(Flag::REGISTERED)
            } else {
                state.without(Flag::REGISTERED)
            }
        });
        if !state.has(Flag::REGISTERED) {
            return;
        }
        // If `evicted` cannot grow, the timer only loses its priority.
        if state.timer().is_evicted() && self.evicted.try_reserve(1).is_ok() {
            buckets.deregister(self, slot);
            self.evicted.push_back(slot);
        } else {
            buckets.register(self, slot, state.tick());
        }
    }

    /// The next slot whose timer was evicted. The caller must [`register`](Self::register) it again.
    pub(super) fn pop_evicted(&mut self) -> Option<Slot> {
        while let Some(slot) = self.evicted.pop_front() {
            if self.slot(slot).is_open() {
                return Some(slot);
            }
        }
        None
    }

    pub(super) fn has_evicted(&self) -> bool {
        !self.evicted.is_empty()
    }

    /// Unmaps each new page's reservation, and grows `buckets` to the slab's capacity.
    pub(super) fn claim_bucket_reservations(&mut self, buckets: &mut Buckets) {
        if self.slab().pages.release_bucket_reservations() {
            // If this fails, the buckets try again when they need the memory.
            buckets.try_reserve(self.slab().capacity());
        }
    }

    /// Whether there is memory that may have to be released later.
    pub(super) fn needs_maintenance(&self) -> bool {
        self.slab().has_releasable_pages() || !self.retired_pages.is_empty()
    }

    /// Returns the open pages whose slots are all free.
    pub(super) fn scan_pages(&self) -> Vec<usize> {
        let Slab { free_slots, pages, .. } = self.slab();
        free_slots.flush_caches(pages);
        let open_pages = pages.open_pages_from(0);
        open_pages
            .filter(|(page, segment)| leaves_of(*page).all(|leaf| segment.free.is_leaf_full(leaf)))
            .map(|(page, _)| page)
            .collect()
    }

    /// Takes a page's slots out of the buckets and closes it, unless a slot is in use.
    pub(super) fn release_page(&mut self, buckets: &mut Buckets, page: usize) {
        self.evicted.shrink_to_fit();
        if page > 0 {
            return self.close_if_empty(page, |owner, slot| buckets.deregister(owner, slot));
        }
        // The first page stays open. Acquiring its slots, even briefly, could make a schedule grow
        // the slab, so its free slots are deregistered one by one as the sweep would.
        for slot in slots_of(page) {
            if self.inspect(slot).is_none() {
                buckets.deregister(self, slot);
            }
        }
    }

    /// Frees the data of closed pages that no pinned thread can be reading any more.
    pub(super) fn collect_garbage(&mut self) {
        while self.retired_pages.pop_if(|page| page.is_over()).is_some() {}
    }

    fn close_if_empty(&mut self, page: usize, mut deregister: impl FnMut(&mut Self, Slot)) {
        let free = &self.slot(slots_of(page).start).segment.free;
        let taken_count = leaves_of(page).take_while(|&leaf| free.take_full_leaf(leaf)).count();
        if taken_count < leaves_of(page).len() {
            return leaves_of(page).take(taken_count).for_each(|leaf| free.fill_leaf(leaf));
        }
        slots_of(page).for_each(|slot| deregister(self, slot));
        // SAFETY: this is the owner, and it has taken every slot of the page from the free set. The
        // grace period keeps the data until the threads that are pinned now have unpinned.
        let data = unsafe { self.slab().pages.close(page) };
        self.retired_pages.push((self.retire_page)(data));
    }
}

impl<S: Storage> Slots for SlabOwner<S> {
    fn inspect(&mut self, slot: Slot) -> Option<Tick> {
        let state = self.slot(slot).modify(|state| {
            if state.has(Flag::ARMED) { state } else { state.without(Flag::REGISTERED) }
        });
        state.has(Flag::ARMED).then_some(state.tick())
    }

    fn position(&self, slot: Slot) -> Option<Position> {
        self.slot(slot).load().position()
    }

    fn set_position(&mut self, slot: Slot, position: Option<Position>) {
        self.slot(slot).modify(|state| state.with_position(position));
    }

    fn prefetch_for_register(&self, slot: Slot) {
        self.slot(slot).prefetch_state();
    }

    fn prefetch_for_fire(&self, slot: Slot) {
        let slot = self.slot(slot);
        slot.prefetch_state();
        slot.prefetch_storage();
        slot.segment.free.prefetch(slot.index);
    }
}

impl<S: Storage> Drop for SlabOwner<S> {
    fn drop(&mut self) {
        // Handles may keep the slab alive for a long time yet. The buckets are never read again.
        for page in self.scan_pages().into_iter().filter(|&page| page > 0) {
            self.close_if_empty(page, |_, _| ());
        }
        self.collect_garbage();
    }
}
