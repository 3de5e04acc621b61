//! The hierarchical hashed wheel that [`Wheel`](crate::Wheel) and [`Shard`](crate::Shard) share.
//!
//! It stores slot indices by tick, and is independent of threads, clocks and values. *Registering*
//! a slot guarantees only that it is inspected no later than that tick. By then its timer may have
//! been postponed, cancelled or replaced. So the *sweep*, which visits the buckets in tick order,
//! reads the slot's current tick, and then returns the slot, registers it again, or deregisters it.
//! To *cascade* a bucket is to move its slots to lower levels.

pub(crate) use super::bucket_lists::Position;
use super::bucket_lists::{Bucket, CHUNK_LEN, ChunkPool};
use super::levels::{BUCKET_COUNT, BUCKETS_PER_LEVEL, BucketId, Occupancy, bucket_width};
use crate::key::Slot;
use crate::util::Tick;

/// A bucket above level 0 with more slots than this is *oversized*. It is cascaded ahead of time,
/// in batches of about this size per tick, so that no single poll moves all of its slots.
const CASCADE_BATCH_SIZE: u32 = 1024;

/// One poll of a wheel defers or retries at most this many timers, so that it causes no long pause.
pub(crate) const MAX_DEFERRALS_PER_POLL: usize = 1024;

/// A due timer that the wheel's owner has taken out of the buckets, and must retry later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct DeferredTimer {
    /// If the slot has another tick at the retry, its timer has been reset or replaced.
    pub(crate) tick: Tick,
    pub(crate) slot: Slot,
}

/// The per-slot state that [`Buckets`] reads and writes.
pub(crate) trait Slots {
    /// Returns the tick of a slot that the sweep has reached, or `None` if it has no timer.
    fn inspect(&mut self, slot: Slot) -> Option<Tick>;
    fn position(&self, slot: Slot) -> Option<Position>;
    fn set_position(&mut self, slot: Slot, position: Option<Position>);
    /// Prefetches what moving `slot` to another bucket will access.
    fn prefetch_for_register(&self, slot: Slot);
    /// Prefetches what firing the timer in `slot` will access.
    fn prefetch_for_fire(&self, slot: Slot);
}

pub(crate) struct Buckets {
    /// Indexed by `BucketId`. A level is allocated when it, or a higher one, is first used.
    buckets: Vec<Bucket>,
    occupied: Occupancy,
    pool: ChunkPool,
    /// The latest tick that the owner has polled.
    polled: Tick,
    /// The tick being swept. No slot is registered at an earlier tick, and it never exceeds
    /// `polled`.
    cursor: Tick,
    /// No occupied bucket starts before this.
    next_start: Tick,
    /// No occupied bucket above level 0 starts before this.
    next_cascade: Tick,
    /// No bucket that starts after this is oversized.
    oversized_until: Tick,
    /// The last tick at which `cascade_batches` ran.
    last_batch_tick: Tick,
    /// The cursor's bucket needs its next prefetch when its length falls to this.
    prefetched_to: u32,
}

impl Buckets {
    pub(crate) fn new() -> Self {
        Self {
            buckets: Vec::new(),
            occupied: Occupancy::new(),
            pool: ChunkPool::default(),
            polled: Tick::ZERO,
            cursor: Tick::ZERO,
            next_start: Tick::NEVER,
            next_cascade: Tick::NEVER,
            oversized_until: Tick::ZERO,
            last_batch_tick: Tick::ZERO,
            prefetched_to: u32::MAX,
        }
    }

    pub(crate) fn polled(&self) -> Tick {
        self.polled
    }

    pub(crate) fn cursor(&self) -> Tick {
        self.cursor
    }

    /// Allows [`Self::pop_due`] to advance `cursor` up to `tick`.
    #[inline]
    pub(crate) fn poll(&mut self, tick: Tick) {
        self.polled = self.polled.max(tick);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.occupied.level_count() == 0
    }

    pub(crate) fn bytes(&self) -> usize {
        self.pool.bytes() + self.buckets.len() * size_of::<Bucket>()
    }

    /// Reserves address space for a total of `slot_count` registered slots, however they are
    /// distributed over the buckets. Returns `false` if allocation fails.
    ///
    /// Without `REMAPS`, a page that is used and then emptied is unmapped, and the next call
    /// reserves it again.
    pub(crate) fn try_reserve(&mut self, slot_count: usize) -> bool {
        // Each occupied bucket may have one chunk that is not full, and a cascade holds one more.
        let chunk_count = slot_count / CHUNK_LEN as usize + slot_count.min(BUCKET_COUNT) + 1;
        self.buckets.try_reserve_exact(BUCKET_COUNT - self.buckets.len()).is_ok()
            && self.pool.try_reserve(chunk_count)
    }

    /// Ensures that the sweep inspects `slot` by `tick`. The slot moves only if its bucket starts
    /// after `tick`.
    pub(crate) fn register(&mut self, slots: &mut impl Slots, slot: Slot, tick: Tick) {
        if let Some(position) = slots.position(slot) {
            let id = self.pool.bucket_of(position);
            let earliest = &mut self.buckets[id.0].earliest;
            if id.start(*earliest) <= tick {
                *earliest = tick.min(*earliest);
                return;
            }
            self.remove(slots, id, position);
        }
        self.insert(slots, slot, tick);
    }

    pub(crate) fn deregister(&mut self, slots: &mut impl Slots, slot: Slot) {
        if let Some(position) = slots.position(slot) {
            self.remove(slots, self.pool.bucket_of(position), position);
            slots.set_position(slot, None);
        }
    }

    /// Deregisters and returns a slot whose tick has been polled, lowest tick first.
    // Most polls find nothing due, and call overhead would be much of their cost.
    #[inline(always)]
    pub(crate) fn pop_due(&mut self, slots: &mut impl Slots) -> Option<Slot> {
        while self.next_start <= self.polled {
            if let Some(slot) = self.sweep(slots) {
                return Some(slot);
            }
        }
        self.cursor = self.polled;
        if self.cursor < self.oversized_until && self.last_batch_tick != self.cursor {
            self.cascade_batches(slots);
        }
        None
    }

    /// Returns the first tick at which `pop_due` may have work. A tick that has already been polled
    /// means that it may have work now.
    pub(crate) fn next_wake(&self) -> Tick {
        let mut wake = Tick::NEVER;
        for level in 0..self.occupied.level_count() {
            let Some(first) = self.occupied.first(BucketId::at(level, self.cursor)) else {
                continue;
            };
            wake = wake.min(self.next_wake_of(first));
            // The next bucket's first cascade batch may precede this bucket's first timer.
            if level > 0 && self.buckets[first.next().0].len > 0 {
                wake = wake.min(self.next_wake_of(first.next()));
            }
        }
        wake
    }

    fn insert(&mut self, slots: &mut impl Slots, slot: Slot, tick: Tick) {
        if tick == Tick::NEVER {
            return slots.set_position(slot, None);
        }
        let tick = tick.max(self.cursor);
        let id = BucketId::for_tick(tick, self.cursor);
        let Some(bucket) = self.buckets.get_mut(id.0) else {
            return self.insert_in_new_level(slots, slot, tick);
        };
        if bucket.len == 0 {
            bucket.earliest = tick;
            self.occupied.insert(id);
            if id.level() == 0 {
                self.next_start = self.next_start.min(tick);
            } else {
                self.next_cascade = self.next_cascade.min(id.start(tick));
                self.next_start = self.next_start.min(self.next_cascade);
            }
        } else {
            bucket.earliest = bucket.earliest.min(tick);
            if bucket.len == CASCADE_BATCH_SIZE {
                self.oversized_until = self.oversized_until.max(id.start(tick));
            }
        }
        let position = self.pool.push(bucket, id, slot);
        slots.set_position(slot, Some(position));
    }

    #[cold]
    #[inline(never)]
    fn insert_in_new_level(&mut self, slots: &mut impl Slots, slot: Slot, tick: Tick) {
        self.buckets.resize(self.buckets.len() + BUCKETS_PER_LEVEL, Bucket::default());
        self.insert(slots, slot, tick);
    }

    fn remove(&mut self, slots: &mut impl Slots, id: BucketId, position: Position) {
        let bucket = &mut self.buckets[id.0];
        if let Some(moved) = self.pool.remove(bucket, position) {
            slots.set_position(moved, Some(position));
        }
        if bucket.len == 0 {
            self.occupied.remove(id);
        }
    }

    /// Moves the cursor to the next occupied bucket, and takes one slot from it. Returns that slot
    /// if it is due.
    #[inline(always)]
    fn sweep(&mut self, slots: &mut impl Slots) -> Option<Slot> {
        if self.next_start >= self.next_cascade {
            let id = BucketId::at(1, self.next_cascade);
            if self.occupied.is_only_level(1) && self.buckets[id.0].len == 1 {
                return self.sweep_single(slots, id);
            }
            self.cascade_next(slots);
            return None;
        }
        self.cursor = self.next_start;
        let id = BucketId::at(0, self.cursor);
        let bucket = &mut self.buckets[id.0];
        if bucket.len == 0 {
            self.next_start = self.occupied.first_start(0, self.cursor).min(self.next_cascade);
            return None;
        }
        if bucket.len == 1 {
            self.prefetched_to = u32::MAX;
            self.occupied.remove(id);
            self.next_start = self.occupied.first_start(0, self.cursor).min(self.next_cascade);
        } else if bucket.len <= self.prefetched_to {
            self.prefetched_to = bucket.len - bucket.top_chunk().len() as u32;
            self.pool.prefetch_top_chunk(*bucket, |slot| slots.prefetch_for_fire(slot));
        }
        let slot = self.pool.pop(bucket);
        self.take_if_due(slots, slot, self.cursor)
    }

    /// The fast path of `sweep` when bucket `id` of level 1 has one slot and all other levels are
    /// empty. Sparse timers are usually in this state, and skip the cascade to level 0.
    fn sweep_single(&mut self, slots: &mut impl Slots, id: BucketId) -> Option<Slot> {
        let slot = self.pool.pop(&mut self.buckets[id.0]);
        self.occupied.remove(id);
        self.cursor = self.next_cascade;
        self.next_cascade = self.occupied.first_start(1, self.cursor);
        self.next_start = self.next_cascade;
        self.take_if_due(slots, slot, self.polled.min(self.next_start - 1))
    }

    /// Returns `slot`, which is in no bucket, if it is due by `max_tick`. Otherwise registers it
    /// again.
    fn take_if_due(&mut self, slots: &mut impl Slots, slot: Slot, max_tick: Tick) -> Option<Slot> {
        let tick = slots.inspect(slot).unwrap_or(Tick::NEVER);
        if tick > max_tick {
            self.register_again(slots, slot, tick);
            return None;
        }
        self.cursor = self.cursor.max(tick);
        slots.set_position(slot, None);
        Some(slot)
    }

    #[inline(never)]
    fn register_again(&mut self, slots: &mut impl Slots, slot: Slot, tick: Tick) {
        self.insert(slots, slot, tick);
    }

    /// Moves the cursor to `next_cascade`, and cascades its bucket in each level above 0.
    #[inline(never)]
    fn cascade_next(&mut self, slots: &mut impl Slots) {
        self.cursor = std::mem::replace(&mut self.next_cascade, Tick::NEVER);
        for level in (1..self.occupied.level_count()).rev() {
            self.cascade(slots, BucketId::at(level, self.cursor), u32::MAX);
            self.next_cascade =
                self.next_cascade.min(self.occupied.first_start(level, self.cursor));
        }
        self.next_start = self.occupied.first_start(0, self.cursor).min(self.next_cascade);
    }

    /// Moves about `count` slots out of bucket `id`, which is the current or next bucket of a level
    /// above 0. No slot returns to that bucket, since the level below spans both.
    fn cascade(&mut self, slots: &mut impl Slots, id: BucketId, count: u32) {
        let mut bucket = self.buckets[id.0];
        let remaining_len = bucket.len.saturating_sub(count);
        while bucket.len > remaining_len.max(1) {
            self.pool.prefetch_top_chunk(bucket, |slot| slots.prefetch_for_register(slot));
            for index in bucket.top_chunk() {
                let slot = self.pool.entries[index];
                let tick = slots.inspect(slot).unwrap_or(Tick::NEVER);
                self.insert(slots, slot, tick);
            }
            let moved = bucket.top_chunk().len() as u32;
            self.pool.discard_top(&mut bucket, moved);
        }
        if bucket.len == 1 {
            self.occupied.remove(id);
            let slot = self.pool.pop(&mut bucket);
            let tick = slots.inspect(slot).unwrap_or(Tick::NEVER);
            self.insert(slots, slot, tick);
        }
        self.buckets[id.0] = bucket;
    }

    /// Cascades this tick's batch from each level's next bucket. Batches start as late as possible,
    /// since a timer that is reset or cancelled before then is not moved twice.
    #[inline(never)]
    fn cascade_batches(&mut self, slots: &mut impl Slots) {
        self.last_batch_tick = self.cursor;
        for level in 1..self.occupied.level_count() {
            let id = BucketId::at(level, self.cursor).next();
            let bucket = self.buckets[id.0];
            if bucket.len > CASCADE_BATCH_SIZE {
                let ticks_left =
                    cascade_deadline(id, bucket.earliest).0.saturating_sub(self.cursor.0).max(1);
                let batch_size = u64::from(bucket.len).div_ceil(ticks_left) as u32;
                if batch_size >= CASCADE_BATCH_SIZE {
                    self.cascade(slots, id, batch_size);
                }
            }
        }
    }

    /// Returns the first tick at which the occupied bucket `id` has a due timer or a cascade batch.
    fn next_wake_of(&self, id: BucketId) -> Tick {
        let bucket = self.buckets[id.0];
        if id.level() == 0 || bucket.len <= CASCADE_BATCH_SIZE {
            return bucket.earliest;
        }
        let becomes_next = id.start(bucket.earliest) - bucket_width(id.level());
        let first_batch =
            cascade_deadline(id, bucket.earliest) - u64::from(bucket.len / CASCADE_BATCH_SIZE);
        first_batch.max(becomes_next).max(self.last_batch_tick + 1)
    }
}

/// Returns the tick by which the oversized bucket `id`, which contains `tick`, should be empty.
/// That leaves the level below time to cascade in batches too.
fn cascade_deadline(id: BucketId, tick: Tick) -> Tick {
    id.start(tick) - bucket_width(id.level() - 1)
}

#[cfg(test)]
mod tests;
