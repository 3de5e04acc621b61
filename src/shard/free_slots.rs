//! Allocates and releases a slab's slots, and counts those in use.
//!
//! A free slot is in a thread cache or in its segment's free set, and the thread that removes it has
//! acquired it. The thread cache is tried first, and the free sets yield their lowest slots first.
//! After a spike the owner keeps high slots out of the caches, so that short timers stop reusing pages
//! that could otherwise be released.
//!
//! No thread owns a thread cache. A thread uses one cache until a CAS on it fails, and then
//! switches to another. So every slot is added and removed by CAS, and `ThreadCache::top` is only a
//! hint. If `top` is wrong, the caller uses the free sets until the owner next flushes the caches.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::pages::Pages;
use super::slot_set::SlotBatch;
use crate::key::{MAX_SLOTS, Slot};
use crate::sys::sync::sizes::{PAGE_SLOTS, THREAD_CACHE_DEPTH};
use crate::sys::sync::{
    AtomicU32, AtomicU64, AtomicUsize, change_stripe, stripe_count, thread_stripe,
};

/// The free slots of one slab.
pub(super) struct FreeSlots {
    /// The length is a power of two, and depends on the CPU count, not the thread count.
    caches: Box<[ThreadCache]>,
    /// Slots with this index or higher bypass the caches.
    cache_limit: AtomicU32,
}

impl FreeSlots {
    pub(super) fn new() -> Self {
        let caches = (0..stripe_count()).map(|_| ThreadCache::new()).collect();
        Self { caches, cache_limit: AtomicU32::new(Slot::MAX) }
    }

    #[inline]
    pub(super) fn take<S>(&self, pages: &Pages<S>) -> Option<Slot> {
        let cache = self.own_cache();
        cache.take_hot(USED_UNIT).or_else(|| self.take_cold(cache, pages))
    }

    #[inline]
    pub(super) fn release<S>(&self, pages: &Pages<S>, slot: Slot) {
        let cache = self.own_cache();
        let may_cache = slot < self.cache_limit.load(Relaxed);
        if !(may_cache && cache.put_hot(slot)) {
            self.release_cold(cache, pages, slot, may_cache);
        }
    }

    /// Stops counting a slot that has used every generation.
    pub(super) fn count_retired(&self) {
        self.own_cache().hot.fetch_sub(USED_UNIT, Relaxed);
    }

    /// The number of slots in use, exact when no call is in flight. One cache's count means nothing
    /// alone, since a slot may be released to another cache.
    pub(super) fn used_count(&self) -> usize {
        let counts = self.caches.iter().map(|cache| cache.hot.load(Relaxed) & !(USED_UNIT - 1));
        let total = counts.fold(0, u64::wrapping_add).cast_signed();
        (total.max(0).cast_unsigned() / USED_UNIT) as usize
    }

    pub(super) fn bytes(&self) -> usize {
        size_of_val(&*self.caches)
    }

    /// Returns every cached slot to the free sets, and sets `cache_limit` to suit the current load.
    pub(super) fn flush_caches<S>(&self, pages: &Pages<S>) {
        self.cache_limit.store((2 * self.used_count() + PAGE_SLOTS) as Slot, Relaxed);
        for batch in self.caches.iter().flat_map(ThreadCache::take_all) {
            pages.insert_free(batch);
        }
    }

    /// Lets every slot into the caches again, for a slab that is growing.
    pub(super) fn remove_cache_limit(&self) {
        // Every cancel reads this cache line, so it is written only if the value changes.
        if self.cache_limit.load(Relaxed) != Slot::MAX {
            self.cache_limit.store(Slot::MAX, Relaxed);
        }
    }

    #[inline]
    fn own_cache(&self) -> &ThreadCache {
        &self.caches[thread_stripe() & (self.caches.len() - 1)]
    }

    #[inline(never)]
    fn take_cold<S>(&self, cache: &ThreadCache, pages: &Pages<S>) -> Option<Slot> {
        let slot = cache.pop().or_else(|| cache.refill(pages))?;
        cache.hot.fetch_add(USED_UNIT, Relaxed);
        Some(slot)
    }

    #[inline(never)]
    fn release_cold<S>(&self, cache: &ThreadCache, pages: &Pages<S>, slot: Slot, may_cache: bool) {
        cache.hot.fetch_sub(USED_UNIT, Relaxed);
        if !(may_cache && cache.push(SlotBatch::single(slot))) {
            pages.insert_free(SlotBatch::single(slot));
        }
    }
}

/// The amount that one slot in use adds to `ThreadCache::hot`. The lower bits hold a slot index
/// plus one.
const USED_UNIT: u64 = 2 * MAX_SLOTS as u64;

/// A few free slots that one thread usually has to itself. A cancel and the next schedule then
/// share no cache line with other threads, and reuse a slot that is still in the processor's cache.
#[repr(C, align(128))]
struct ThreadCache {
    /// The low bits hold the hot slot, which is the one released last. The high bits count the
    /// slots taken through this cache minus those released to it. The two share one atomic so that
    /// a cancel and a schedule each need just one CAS.
    hot: AtomicU64,
    /// The index of the top cell of `stack`. The stack wraps around, so it can start at any index.
    top: AtomicUsize,
    /// Each cell is a packed `SlotBatch`, or zero.
    stack: [AtomicU64; THREAD_CACHE_DEPTH],
}

impl ThreadCache {
    fn new() -> Self {
        let stack = std::array::from_fn(|_| AtomicU64::new(0));
        Self { hot: AtomicU64::new(0), top: AtomicUsize::new(0), stack }
    }

    /// Takes the hot slot, and adds `count_change` to the count. The slot index comes from the load,
    /// so that work on it need not wait for the CAS.
    #[inline]
    fn take_hot(&self, count_change: u64) -> Option<Slot> {
        let current = self.hot.load(Relaxed);
        let slot = ((current % USED_UNIT) as Slot).checked_sub(1)?;
        let next = (current & !(USED_UNIT - 1)).wrapping_add(count_change);
        // Acquire: pairs with the CAS in `put_hot`, so the slot's previous user has read its value
        // out before this thread overwrites it.
        check_contention(self.hot.compare_exchange(current, next, Acquire, Relaxed)).then_some(slot)
    }

    /// Makes `slot` the hot one and counts it as unused, unless there is a hot slot already.
    #[inline]
    fn put_hot(&self, slot: Slot) -> bool {
        let current = self.hot.load(Relaxed);
        let next = current.wrapping_sub(USED_UNIT) | u64::from(slot + 1);
        // Release: pairs with the CAS in `take_hot`, or the slot's next user could overwrite the
        // value before this thread has read it out.
        current.is_multiple_of(USED_UNIT)
            && check_contention(self.hot.compare_exchange(current, next, Release, Relaxed))
    }

    /// Returns `false` if the stack is full.
    #[inline]
    fn push(&self, batch: SlotBatch) -> bool {
        let top = (self.top.load(Relaxed) + 1) % THREAD_CACHE_DEPTH;
        let cell = &self.stack[top];
        // Release: pairs with the CAS in `replace_batch`, as in `put_hot`.
        let is_pushed = cell.load(Relaxed) == 0
            && check_contention(cell.compare_exchange(0, batch.pack(), Release, Relaxed));
        if is_pushed {
            self.top.store(top, Relaxed);
        }
        is_pushed
    }

    #[inline]
    fn pop(&self) -> Option<Slot> {
        let top = self.top.load(Relaxed) % THREAD_CACHE_DEPTH;
        let batch = SlotBatch::unpack(self.stack[top].load(Relaxed))?;
        let rest = batch.without_first();
        if rest.is_none() {
            self.top.store(top + THREAD_CACHE_DEPTH - 1, Relaxed);
        }
        replace_batch(&self.stack[top], batch, rest).then_some(batch.first)
    }

    /// Takes a batch from the free sets. Returns its first slot, and caches the rest.
    fn refill<S>(&self, pages: &Pages<S>) -> Option<Slot> {
        let batch = pages.segments().find_map(|(first_slot, segment)| {
            let batch = segment.free.take_lowest()?;
            Some(SlotBatch { first: first_slot + batch.first, ..batch })
        })?;
        if let Some(rest) = batch.without_first().filter(|&rest| !self.push(rest)) {
            pages.insert_free(rest);
        }
        Some(batch.first)
    }

    /// Empties the cache, and leaves the count unchanged. A cell that another thread changes is skipped.
    fn take_all(&self) -> impl Iterator<Item = SlotBatch> {
        let stacked = self.stack.iter().filter_map(|cell| {
            SlotBatch::unpack(cell.load(Relaxed)).filter(|&batch| replace_batch(cell, batch, None))
        });
        stacked.chain(self.take_hot(0).map(SlotBatch::single))
    }
}

#[inline]
fn replace_batch(cell: &AtomicU64, current: SlotBatch, next: Option<SlotBatch>) -> bool {
    let next = next.map_or(0, SlotBatch::pack);
    // Acquire: pairs with the CAS in `push`.
    check_contention(cell.compare_exchange(current.pack(), next, Acquire, Relaxed))
}

/// Returns whether a CAS succeeded. If not, another thread uses the cache, so the calling thread
/// switches to another cache.
#[inline]
fn check_contention(result: Result<u64, u64>) -> bool {
    result.inspect_err(|_| change_stripe()).is_ok()
}
