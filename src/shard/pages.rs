//! The slab's memory: a directory of segments, each with the slot states of its pages, and the data
//! of each page that is open. Nothing ever moves. The parent module has a diagram.
//!
//! Any thread may open a page. It first reserves the page by a bit in `reserved`, so two threads
//! that grow the slab at once open two pages, and neither waits. Only the owner closes pages.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::slot_set::{SEGMENT_SLOTS, SlotBatch, SlotSet};
use super::slot_state::{Flag, SlotState};
use crate::error::Reason;
use crate::key::{Generation, MAX_SLOTS, Slot};
use crate::sys::cpu::prefetch;
use crate::sys::sync::sizes::{BUCKET_RESERVATION_BYTES, FAN_OUT, MAX_SEGMENTS};
use crate::sys::sync::{
    AtomicPtr, AtomicU64, AtomicU128, AtomicUsize, Guard, MmapSlice, Zeroable, discard, zeroable,
};
use crate::util::page::{PAGE_SLOTS, page_of, slots_of};

const SEGMENT_PAGES: usize = SEGMENT_SLOTS / PAGE_SLOTS;

const _: () = assert!(MAX_SEGMENTS * SEGMENT_SLOTS <= MAX_SLOTS, "a key can name every slot");

zeroable! {
    /// A contiguous range of `SEGMENT_PAGES` pages. It stays mapped as long as the slab lives.
    #[repr(C)]
    pub(super) struct Segment<S> {
        // First, so that each page's slot states start on an OS page.
        states: [AtomicU128; SEGMENT_SLOTS],
        pages: [Page<S>; SEGMENT_PAGES],
        /// A bit for each page that is open, opening or closing.
        reserved: AtomicU64,
        /// The free slots that are in no cache.
        pub(super) free: SlotSet,
        /// Slots whose notification did not fit in the ring.
        pub(super) overflow: SlotSet,
    }
}

zeroable! {
    struct Page<S> {
        /// Null while the page is closed.
        data: AtomicPtr<PageData<S>>,
        /// Null once the owner has unmapped the reservation.
        bucket_reservation: AtomicPtr<BucketReservation>,
        /// The generation at which the slots start when the page is next opened.
        min_generation: AtomicU64,
    }
}

zeroable! {
    /// The values of one open page.
    #[repr(C)]
    pub(super) struct PageData<S> {
        storage: [S; PAGE_SLOTS],
    }
}

/// Address space that a new page reserves, and never touches, until the owner maps memory for the
/// page's slots in its buckets. Running out of memory then fails the caller's `schedule`, which can
/// return an error, and not the owner, which cannot.
type BucketReservation = MaybeUninit<[u8; BUCKET_RESERVATION_BYTES]>;

impl<S> Page<S> {
    fn release_bucket_reservation(&self) {
        if !self.bucket_reservation.load(Relaxed).is_null() {
            // Acquire: pairs with the store in `open`, or the reservation could be unmapped before
            // it is mapped. Loom cannot see the need for Acquire: nothing reads or writes the
            // reserved memory.
            let reservation = self.bucket_reservation.swap(ptr::null_mut(), Acquire);
            // SAFETY: `open` made the pointer, and the swap has taken it out of the page.
            drop(unsafe { into_owned(reservation) });
        }
    }
}

impl<S> Segment<S> {
    fn page(&self, page: usize) -> &Page<S> {
        &self.pages[page % SEGMENT_PAGES]
    }

    fn page_states(&self, page: usize) -> &[AtomicU128] {
        &self.states[page % SEGMENT_PAGES * PAGE_SLOTS..][..PAGE_SLOTS]
    }

    /// Reserves the lowest page that is closed.
    fn reserve_page(&self) -> Option<usize> {
        let lowest_clear = |reserved: u64| reserved.trailing_ones() as usize;
        let reserve =
            |reserved| (lowest_clear(reserved) < SEGMENT_PAGES).then(|| reserved | (reserved + 1));
        // Acquire: pairs with the `fetch_and` on `reserved` in `close`. With a weaker ordering,
        // `open` could read an old `min_generation`, and make stale keys valid again.
        self.reserved.try_update(Acquire, Relaxed, reserve).ok().map(lowest_clear)
    }
}

/// A slot whose state can be read. Its page may be closed.
pub(super) struct SlotRef<'a, S> {
    pub(super) segment: &'a Segment<S>,
    pub(super) index: Slot,
}

impl<S> Clone for SlotRef<'_, S> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<S> Copy for SlotRef<'_, S> {}

impl<'a, S> SlotRef<'a, S> {
    #[inline]
    pub(super) fn load(self) -> SlotState {
        // Acquire: pairs with `compare_exchange`. With a weaker ordering, a thread could see a
        // timer armed and still read the storage of the slot's previous timer.
        SlotState(self.atomic_state().load(Acquire))
    }

    /// Changes the state from `current` to `next`, or returns the state that it found instead.
    #[inline]
    pub(super) fn compare_exchange(
        self,
        current: SlotState,
        next: SlotState,
    ) -> Result<(), SlotState> {
        // SeqCst: publishes the value from the thread whose CAS arms the slot to the thread whose
        // CAS acquires it. It also pairs with the fence after `is_stopped` is set, or a shutdown
        // could miss a timer.
        // Acquire on failure: as in `load`.
        let result = self.atomic_state().compare_exchange(current.0, next.0, SeqCst, Acquire);
        result.map(drop).map_err(SlotState)
    }

    /// Applies `change` to the state in a CAS loop, and returns the new state.
    #[inline]
    pub(super) fn modify(self, mut change: impl FnMut(SlotState) -> SlotState) -> SlotState {
        let mut current = self.load();
        loop {
            let next = change(current);
            match if next == current { Ok(()) } else { self.compare_exchange(current, next) } {
                Ok(()) => return next,
                Err(found) => current = found,
            }
        }
    }

    /// # Safety
    ///
    /// The page must stay open while the reference is in use. It does if the caller has acquired the
    /// slot, or is the owner and knows that the page is open.
    pub(super) unsafe fn storage(self) -> &'a S {
        // SAFETY: guaranteed by the caller.
        unsafe { &(*self.page_data()).storage[self.index as usize % PAGE_SLOTS] }
    }

    /// The storage, unless the page is closed.
    pub(super) fn pinned_storage<'guard>(self, _: &'guard Guard) -> Option<&'guard S>
    where
        'a: 'guard,
    {
        // SAFETY: a page's data is freed an epoch after it is unlinked, and so outlives the guard.
        Some(&unsafe { self.page_data().as_ref() }?.storage[self.index as usize % PAGE_SLOTS])
    }

    pub(super) fn is_open(self) -> bool {
        !self.page_data().is_null()
    }

    pub(super) fn prefetch_state(self) {
        prefetch(self.atomic_state());
    }

    pub(super) fn prefetch_storage(self) {
        prefetch(self.page_data().cast::<S>().wrapping_add(self.index as usize % PAGE_SLOTS));
    }

    fn atomic_state(self) -> &'a AtomicU128 {
        &self.segment.states[self.index as usize % SEGMENT_SLOTS]
    }

    /// Null if the page is closed.
    fn page_data(self) -> *const PageData<S> {
        // Acquire: pairs with the store in `open`. With a weaker ordering, an owner that acts on an
        // old notification could change a slot state that `open` then overwrites. Loom cannot see
        // the need for Acquire: it never reorders the owner's CAS on the state before the store of
        // that state in `open`.
        self.segment.page(page_of(self.index)).data.load(Acquire)
    }
}

/// The leaves for `page` in its segment's slot sets.
pub(super) fn leaves_of(page: usize) -> Range<usize> {
    let first = page % SEGMENT_PAGES * (PAGE_SLOTS / FAN_OUT);
    first..first + PAGE_SLOTS / FAN_OUT
}

/// The directory of a slab's segments.
pub(super) struct Pages<S> {
    /// Filled from the start, with no gaps.
    segments: [AtomicPtr<Segment<S>>; MAX_SEGMENTS],
    open_page_count: AtomicUsize,
    /// The lowest page that may have a bucket reservation, or `usize::MAX`.
    first_reservation: AtomicUsize,
    owns: PhantomData<S>,
}

impl<S> Pages<S> {
    pub(super) fn new() -> Self {
        Self {
            segments: std::array::from_fn(|_| AtomicPtr::new(ptr::null_mut())),
            open_page_count: AtomicUsize::new(0),
            first_reservation: AtomicUsize::new(usize::MAX),
            owns: PhantomData,
        }
    }

    #[inline]
    fn segment(&self, slot: Slot) -> Option<&Segment<S>> {
        // Acquire: pairs with the CAS in `segment_or_new`. With a weaker ordering, a guessed key
        // could read the segment before it is zeroed.
        let segment = self.segments.get(slot as usize / SEGMENT_SLOTS)?.load(Acquire);
        // SAFETY: a segment is freed only when `self` is dropped.
        unsafe { segment.as_ref() }
    }

    /// `None` if `index` lies beyond the last segment, as it may in a key made from arbitrary bits.
    #[inline]
    pub(super) fn slot(&self, index: Slot) -> Option<SlotRef<'_, S>> {
        Some(SlotRef { segment: self.segment(index)?, index })
    }

    /// As [`Self::slot`], for a slot that has been allocated before.
    #[inline]
    pub(super) fn known_slot(&self, index: Slot) -> SlotRef<'_, S> {
        self.slot(index).expect("a slot that was allocated has a segment")
    }

    /// The armed slots from `first` up, each with the state that it had when it was scanned.
    pub(super) fn armed_slots_from(
        &self,
        first: Slot,
    ) -> impl Iterator<Item = (SlotRef<'_, S>, SlotState)> {
        let slots = self.open_pages_from(page_of(first)).flat_map(move |(page, segment)| {
            (slots_of(page).start.max(first)..slots_of(page).end)
                .map(move |index| SlotRef { segment, index })
        });
        slots.map(|slot| (slot, slot.load())).filter(|(_, state)| state.has(Flag::ARMED))
    }

    /// Adds slots to their segment's free set.
    pub(super) fn insert_free(&self, batch: SlotBatch) {
        self.known_slot(batch.first).segment.free.insert(batch);
    }

    /// Each segment, with its first slot.
    pub(super) fn segments(&self) -> impl Iterator<Item = (Slot, &Segment<S>)> {
        (0..).step_by(SEGMENT_SLOTS).map_while(|first| Some((first, self.segment(first)?)))
    }

    /// The open pages from `first` up, each with its segment.
    pub(super) fn open_pages_from(
        &self,
        first: usize,
    ) -> impl Iterator<Item = (usize, &Segment<S>)> {
        let pages = self.pages_from(first);
        // Relaxed: a thread that then accesses the data loads the pointer again.
        pages.filter(|(page, segment)| !segment.page(*page).data.load(Relaxed).is_null())
    }

    pub(super) fn open_count(&self) -> usize {
        self.open_page_count.load(Relaxed)
    }

    /// Opens the lowest page that is closed, and makes its slots available.
    pub(super) fn grow(&self) -> Result<(), Reason>
    where
        S: Zeroable,
    {
        let data = MmapSlice::new(1).ok_or(Reason::OutOfMemory)?;
        let bucket_reservation = MmapSlice::new(1).ok_or(Reason::OutOfMemory)?;
        for index in 0..MAX_SEGMENTS {
            let segment = self.segment_or_new(index).ok_or(Reason::OutOfMemory)?;
            if let Some(page) = segment.reserve_page() {
                self.open(segment, index * SEGMENT_PAGES + page, data, bucket_reservation);
                return Ok(());
            }
        }
        Err(Reason::Full)
    }

    /// Unmaps the pages' bucket reservations. Returns `false` if there were none.
    #[inline]
    pub(super) fn release_bucket_reservations(&self) -> bool {
        // Relaxed: a reservation that this load misses is freed along with a later page's
        // reservation, or when its own page closes.
        if self.first_reservation.load(Relaxed) == usize::MAX {
            return false;
        }
        let first = self.first_reservation.swap(usize::MAX, Relaxed);
        self.pages_from(first)
            .for_each(|(page, segment)| segment.page(page).release_bucket_reservation());
        true
    }

    /// Unlinks an open page, releases its memory, and lets it be opened again.
    ///
    /// # Safety
    ///
    /// The caller is the owner and has acquired all the page's slots. It keeps the data that is returned
    /// until every thread that is pinned now has unpinned.
    pub(super) unsafe fn close(&self, page: usize) -> MmapSlice<PageData<S>>
    where
        S: Zeroable,
    {
        let segment = self.segment(slots_of(page).start).expect("the page is open");
        let (entry, states) = (segment.page(page), segment.page_states(page));
        // Relaxed: the fence that begins the grace period orders this swap against pinned readers.
        let data = entry.data.swap(ptr::null_mut(), Relaxed);
        // SAFETY: `open` made the pointer, and the swap has taken it out of the page.
        let data = unsafe { into_owned(data) }.expect("the page is open");
        entry.release_bucket_reservation();
        let generations = states.iter().map(|state| SlotState(state.load(Relaxed)).generation());
        // With a lower generation, a stale key could match a later timer.
        entry.min_generation.store(generations.max().unwrap_or_default().0, Relaxed);
        self.open_page_count.fetch_sub(1, Relaxed);
        // SAFETY: the slot states are atomics, and every slot is free, so the data holds no value.
        unsafe {
            discard(states);
            discard(&data);
        }
        // Release: pairs with the CAS in `reserve_page`, so that `open` reads the new
        // `min_generation`.
        segment.reserved.fetch_and(!(1 << (page % SEGMENT_PAGES)), Release);
        data
    }

    fn pages_from(&self, first: usize) -> impl Iterator<Item = (usize, &Segment<S>)> {
        (first..).map_while(|page| Some((page, self.segment(slots_of(page).start)?)))
    }

    fn open(
        &self,
        segment: &Segment<S>,
        page: usize,
        data: MmapSlice<PageData<S>>,
        bucket_reservation: MmapSlice<BucketReservation>,
    ) {
        let entry = segment.page(page);
        let generation = Generation(entry.min_generation.load(Relaxed));
        if generation > Generation::FIRST {
            let free = SlotState::free(generation);
            segment.page_states(page).iter().for_each(|state| state.store(free.0, Relaxed));
        }
        self.open_page_count.fetch_add(1, Relaxed);
        // Release: pairs with the swap in `Page::release_bucket_reservation`, which unmaps this
        // memory. Loom cannot see the need for Release: nothing reads or writes the reserved
        // memory.
        entry.bucket_reservation.store(bucket_reservation.into_raw(), Release);
        self.first_reservation.fetch_min(page, Relaxed);
        // SeqCst: publishes the slot states to `SlotRef::page_data`. It also pairs with the fence
        // before a shutdown's scan, which could otherwise skip the page and its first timer.
        entry.data.store(data.into_raw(), SeqCst);
        leaves_of(page).for_each(|leaf| segment.free.fill_leaf(leaf));
    }

    fn segment_or_new(&self, index: usize) -> Option<&Segment<S>> {
        let first = (index * SEGMENT_SLOTS) as Slot;
        if self.segment(first).is_none() {
            let mut fresh = MmapSlice::<Segment<S>>::new(1)?;
            let (entry, null) = (&self.segments[index], ptr::null_mut());
            // SeqCst: pairs with the load in `segment`, and with a shutdown's fence as in `open`.
            if entry.compare_exchange(null, fresh.as_mut_ptr(), SeqCst, Relaxed).is_ok() {
                fresh.into_raw();
            }
        }
        self.segment(first)
    }
}

impl<S> Drop for Pages<S> {
    fn drop(&mut self) {
        for segment in &self.segments {
            // SAFETY: no other thread can reach the pointers of a slab being dropped.
            let Some(segment) = (unsafe { into_owned(segment.load(Relaxed)) }) else { break };
            for page in &segment[0].pages {
                page.release_bucket_reservation();
                // SAFETY: as above.
                drop(unsafe { into_owned(page.data.load(Relaxed)) });
            }
        }
    }
}

/// # Safety
///
/// `pointer` is null, or came from `into_raw` on a slice of one element and is passed to this
/// function only once.
unsafe fn into_owned<E>(pointer: *mut E) -> Option<MmapSlice<E>> {
    // SAFETY: guaranteed by the caller.
    Some(unsafe { MmapSlice::from_raw(NonNull::new(pointer)?, 1) })
}
