//! The single-threaded wheel in terms of ticks and slots. [`Wheel`](super::Wheel) adds instants and
//! keys, which a layer that stores each timer's slot does not need.

use std::ops::{Index, IndexMut};
use std::time::Duration;
use std::{iter, mem};

use super::buckets::{Buckets, Slots};
use super::entry::Entry;
use super::id_allocator::IdAllocator;
use super::paged_vec::PagedVec;
use crate::key::{Generation, MAX_SLOTS, Slot};
use crate::util::page::{PageReleaser, page_of, slots_of};
use crate::util::{Nanos, Tick, TickScale, drop_all};

/// Slots are registered this many at a time, so that their cache misses overlap.
const REGISTER_BATCH_SIZE: usize = 64;

#[derive(Clone, Copy, Default)]
struct PageState {
    is_open: bool,
    /// The generation of each slot when the page is next opened, so that old keys stay stale.
    min_generation: Generation,
}

pub(crate) struct RawWheel<T> {
    pub(crate) scale: TickScale,
    entries: PagedVec<Entry<T>>,
    len: usize,
    free_slots: IdAllocator,
    pages: Vec<PageState>,
    /// Every slot below this is allocated in `entries`, in an open page.
    initialized_end: Slot,
    /// The number of open pages other than the first, which is never released.
    releasable_page_count: usize,
    page_releaser: PageReleaser,
    buckets: Buckets,
    /// The first `queue_len` slots in this array must be registered before `buckets` is next read.
    queue: [Slot; REGISTER_BATCH_SIZE],
    queue_len: usize,
    /// The latest time that was polled.
    now: Nanos,
}

impl<T> RawWheel<T> {
    pub(crate) fn new(scale: TickScale) -> Self {
        Self {
            scale,
            entries: PagedVec::new(),
            len: 0,
            free_slots: IdAllocator::default(),
            pages: Vec::new(),
            initialized_end: 0,
            releasable_page_count: 0,
            page_releaser: PageReleaser::default(),
            buckets: Buckets::new(),
            queue: [0; REGISTER_BATCH_SIZE],
            queue_len: 0,
            now: Nanos::ZERO,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Returns the entry of `slot`, armed or not, or `None` if the slot is not allocated.
    pub(crate) fn entry(&self, slot: Slot) -> Option<&Entry<T>> {
        self.entries.get(slot)
    }

    pub(crate) fn entry_mut(&mut self, slot: Slot) -> Option<&mut Entry<T>> {
        self.entries.get_mut(slot)
    }

    /// Prefetches the entry of `slot`, if it is allocated.
    pub(crate) fn prefetch(&self, slot: Slot) {
        self.entries.prefetch_for_fire(slot);
    }

    /// Returns `tick`, or the first unpolled tick if that is later.
    pub(crate) fn clamp_to_unpolled(&self, tick: Tick) -> Tick {
        tick.max(self.buckets.polled() + 1)
    }

    /// Arms the lowest free slot, and returns it with its generation.
    pub(crate) fn insert(&mut self, tick: Tick, value: T) -> (Slot, Generation) {
        let slot = self.free_slots.allocate();
        if slot >= self.initialized_end {
            self.initialize_slot(slot);
        }
        self.len += 1;
        let entry = &mut self.entries[slot];
        let must_register = entry.arm(tick, value);
        let generation = entry.generation();
        self.enqueue_if(must_register, slot);
        (slot, generation)
    }

    /// Moves the timer in `slot`, which must be armed, to `tick`.
    pub(crate) fn reset(&mut self, slot: Slot, tick: Tick) {
        let must_register = self.entries[slot].set_tick(tick);
        self.enqueue_if(must_register, slot);
    }

    /// Makes `slot`, which must be armed, the next slot that [`Self::pop_due`] returns.
    pub(crate) fn expire(&mut self, slot: Slot) {
        // A bucket is a stack, so `slot` must be the last slot pushed onto the cursor's bucket.
        self.register_queued();
        self.buckets.deregister(&mut self.entries, slot);
        let tick = self.buckets.cursor();
        self.entries[slot].expire_at(tick);
        self.buckets.register(&mut self.entries, slot, tick);
    }

    /// Ends the timer in `slot`, which must be armed, and returns its value.
    pub(crate) fn remove(&mut self, slot: Slot) -> T {
        let entry = &mut self.entries[slot];
        assert!(entry.is_armed());
        self.len -= 1;
        if entry.increment_generation() {
            self.free_slots.free(slot);
        }
        // The value is read last, so that a large one is copied only once.
        entry.take()
    }

    /// Finds a timer that is due at `now`, earliest tick first. The caller must remove or reset it.
    #[inline(always)]
    pub(crate) fn pop_due(&mut self, now: Nanos) -> Option<Slot> {
        if self.queue_len > 0 {
            self.register_queued();
        }
        if now > self.now {
            self.now = now;
            self.buckets.poll(self.scale.round_down(now));
        }
        let slot = self.buckets.pop_due(&mut self.entries);
        if slot.is_none() && self.maintenance_at().is_some_and(|time| self.now >= time) {
            self.release_pages();
        }
        slot
    }

    /// Returns the time from `now` until [`Self::pop_due`] may have work.
    pub(crate) fn next_timeout(&mut self, now: Nanos) -> Option<Duration> {
        self.register_queued();
        // The slots of cancelled timers stay in the buckets. With only the first page open, there
        // is at most one page of them. One later sweep can remove that many, so they need no
        // wakeup.
        let is_idle = self.len == 0 && self.releasable_page_count == 0;
        let tick = if is_idle { Tick::NEVER } else { self.buckets.next_wake() };
        self.scale.time_until(tick, self.maintenance_at(), now.max(self.now))
    }

    /// Returns the first armed slot that is not below `start`.
    pub(super) fn next_armed(&self, start: Slot) -> Option<Slot> {
        (page_of(start)..self.pages.len()).filter(|&page| self.pages[page].is_open).find_map(
            |page| {
                let first = slots_of(page).start.max(start);
                let entries = self.entries.slice(first..slots_of(page).end);
                Some(first + entries.iter().position(Entry::is_armed)? as Slot)
            },
        )
    }

    /// Queues `slot` without branching on `must_register`, which depends on a cache miss and is
    /// unpredictable when timeouts are mixed.
    fn enqueue_if(&mut self, must_register: bool, slot: Slot) {
        self.queue[self.queue_len % REGISTER_BATCH_SIZE] = slot;
        self.queue_len += usize::from(must_register);
        if self.queue_len == REGISTER_BATCH_SIZE {
            self.register_queued();
        }
    }

    #[inline(never)]
    fn register_queued(&mut self) {
        for &slot in &self.queue[..mem::take(&mut self.queue_len)] {
            // A cancelled timer's slot is registered too: the slot's next timer skips registration
            // if it is due at this tick or later.
            let tick = self.entries[slot].tick();
            self.buckets.register(&mut self.entries, slot, tick);
        }
    }

    /// Allocates the entry of `slot` and opens its page. All lower slots must be initialized.
    #[cold]
    fn initialize_slot(&mut self, slot: Slot) {
        if slot as usize >= MAX_SLOTS {
            self.free_slots.free(slot);
            panic!("a Wheel holds at most {MAX_SLOTS} timers");
        }
        let page = page_of(slot);
        self.entries.ensure_allocated(slot);
        self.pages.resize(self.pages.len().max(page + 1), PageState::default());
        let PageState { is_open, min_generation } = self.pages[page];
        if !is_open {
            self.pages[page].is_open = true;
            self.releasable_page_count += usize::from(page > 0);
            if min_generation > Generation::FIRST {
                slots_of(page).for_each(|slot| self.entries[slot].set_generation(min_generation));
            }
        }
        self.initialized_end = slot + self.entries.slice(slot..slots_of(page).end).len() as Slot;
    }

    /// Returns when to call `release_pages`, or `None` if no page can be released.
    fn maintenance_at(&self) -> Option<Nanos> {
        (self.releasable_page_count > 0).then(|| self.page_releaser.due_at())
    }

    #[cold]
    fn release_pages(&mut self) {
        let is_empty =
            |&page: &usize| self.pages[page].is_open && self.free_slots.are_free(slots_of(page));
        let scan_pages = || (1..self.pages.len()).filter(is_empty).collect();
        let mut batch = self.page_releaser.take_batch(self.now, scan_pages);
        // A page may have been used since the scan.
        batch.retain(is_empty);
        for page in batch {
            slots_of(page).for_each(|slot| self.buckets.deregister(&mut self.entries, slot));
            // If a slot reopened with a lower generation, a stale key could match a later timer.
            let generations = self.entries.slice(slots_of(page)).iter().map(Entry::generation);
            let min_generation = generations.max().unwrap_or_default();
            self.pages[page] = PageState { is_open: false, min_generation };
            self.entries.release(page);
            self.initialized_end = self.initialized_end.min(slots_of(page).start);
            self.releasable_page_count -= 1;
        }
    }
}

impl<T> Index<Slot> for RawWheel<T> {
    type Output = Entry<T>;

    fn index(&self, slot: Slot) -> &Entry<T> {
        &self.entries[slot]
    }
}

impl<T> IndexMut<Slot> for RawWheel<T> {
    fn index_mut(&mut self, slot: Slot) -> &mut Entry<T> {
        &mut self.entries[slot]
    }
}

impl<T> Drop for RawWheel<T> {
    fn drop(&mut self) {
        if mem::needs_drop::<T>() {
            let mut slot = 0;
            drop_all(iter::from_fn(|| {
                slot = self.next_armed(slot)?;
                Some(self.entries[slot].take())
            }));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;
    use crate::util::DEFAULT_TICK;

    fn new_wheel() -> RawWheel<()> {
        RawWheel::new(TickScale::new(Instant::now(), DEFAULT_TICK).unwrap())
    }

    #[test]
    fn reset_keeps_timer_in_one_bucket() {
        let mut wheel = new_wheel();
        let (slot, _) = wheel.insert(Tick(1_000_000), ());
        for secs in (1..1000).rev() {
            wheel.reset(slot, Tick(1000 * secs));
            assert_eq!(wheel.next_timeout(Nanos::ZERO), Some(Duration::from_secs(secs)));
        }
        wheel[slot].postpone(Tick(1500));
        assert_eq!(wheel.pop_due(Nanos::from_millis(2000)), Some(slot));
        assert!(wheel.buckets.is_empty());
    }

    /// Sets slot 0 to `generation`, and returns the slot and generation of three successive timers.
    fn insert_and_remove_three(generation: u64) -> [(Slot, u64); 3] {
        let mut wheel = new_wheel();
        wheel.initialize_slot(0);
        wheel[0].set_generation(Generation(generation));
        [(); 3].map(|()| {
            let (slot, generation) = wheel.insert(Tick(1), ());
            wheel.remove(slot);
            (slot, generation.0)
        })
    }

    #[test]
    fn remove_carries_generation_into_high_bits() {
        let boundary = 1 << 32;
        assert_eq!(
            insert_and_remove_three(boundary - 1),
            [(0, boundary - 1), (0, boundary), (0, boundary + 1)]
        );
    }

    #[test]
    fn remove_retires_slot_at_last_generation() {
        assert_eq!(
            insert_and_remove_three(Generation::LAST.0 - 1),
            [(0, Generation::LAST.0 - 1), (1, 0), (1, 1)]
        );
    }
}
