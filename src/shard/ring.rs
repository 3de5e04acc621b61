//! A bounded lock-free queue of slot indices, with any number of producers and one consumer.
//!
//! A message is one `u64`, so one compare-and-swap (CAS) on its cell publishes it atomically. There
//! is no window between claiming a cell and filling it, so a paused producer blocks no other
//! thread: a producer that finds the tail pointing at a used cell advances the tail.
//!
//! Each cell has a *sequence number*: the number of times the ring has wrapped around before the
//! cell's current position. Producers fill an empty cell. Only the consumer empties it, and
//! increments its sequence number. A producer that was paused while the ring wrapped around finds a
//! different sequence number in the cell, and its CAS fails.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crossbeam_utils::CachePadded;

use crate::key::{MAX_SLOTS, Slot};
use crate::sys::sync::{AtomicU64, MmapSlice};

/// A cell is `sequence | FULL | slot`.
const FULL: u64 = MAX_SLOTS as u64;
const SEQUENCE_STEP: u64 = FULL << 1;

/// The result of [`Ring::push`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PushResult {
    Queued,
    /// Queued, and the consumer should drain the ring before it fills.
    HalfFull,
    /// Not queued.
    Full,
}

/// The queue itself, which the producers share.
pub(super) struct Ring {
    cells: MmapSlice<AtomicU64>,
    sequence_shift: u32,
    /// The position of the next empty cell. It is one less while a producer has filled a cell but
    /// not yet advanced `tail`.
    tail: CachePadded<AtomicU64>,
}

/// The consumer's position. There is one for each ring.
#[derive(Default)]
pub(super) struct Head(u64);

impl Ring {
    /// Rounds `capacity` up to a power of two. Returns `None` if memory allocation fails.
    pub(super) fn new(capacity: usize) -> Option<Self> {
        let cells = MmapSlice::new(capacity.next_power_of_two())?;
        let sequence_shift = cells.len().ilog2();
        Some(Self { cells, sequence_shift, tail: CachePadded::new(AtomicU64::new(0)) })
    }

    pub(super) fn bytes(&self) -> usize {
        // Cells take memory once they have been touched.
        self.tail.load(Relaxed).min(self.cells.len() as u64) as usize * size_of::<u64>()
    }

    #[inline]
    pub(super) fn push(&self, slot: Slot) -> PushResult {
        loop {
            // Acquire: pairs with the CAS on `tail` below. The CAS on `cell` then reads the message
            // of the previous sequence number or a later value, never the empty value that preceded
            // that message.
            let position = self.tail.load(Acquire);
            let (cell, empty) = self.cell(position);
            // SeqCst: publishes the slot's state to `pop`, and pairs with the fence in
            // `Parker::announce`. Acquire on failure: orders the CAS that filled `cell` before the
            // CAS of any producer that loads the `tail` that this thread stores below. Loom cannot
            // see the need for Acquire: it always orders `SeqCst` writes in execution order.
            let outcome =
                cell.compare_exchange(empty, empty | FULL | u64::from(slot), SeqCst, Acquire);
            if outcome.is_err_and(|found| {
                has_message_with_sequence(found, empty.wrapping_sub(SEQUENCE_STEP))
            }) {
                return PushResult::Full;
            }
            // Release: pairs with the load of `tail` above, so a producer that loads the new `tail`
            // also sees that `cell` was filled.
            let _ = self.tail.compare_exchange(position, position + 1, Release, Relaxed);
            if outcome.is_ok() {
                return if self.is_half_full(position) {
                    PushResult::HalfFull
                } else {
                    PushResult::Queued
                };
            }
        }
    }

    #[inline]
    pub(super) fn pop(&self, head: &mut Head) -> Option<Slot> {
        let (cell, empty) = self.cell(head.0);
        // Acquire: pairs with the CAS in `push`. With a weaker ordering, the owner could read the
        // slot's state as it was before the change that this message is about.
        let found = cell.load(Acquire);
        has_message_with_sequence(found, empty).then(|| {
            // Relaxed: this store publishes no data to producers other than the cell's own value.
            cell.store(empty.wrapping_add(SEQUENCE_STEP), Relaxed);
            head.0 += 1;
            (found % FULL) as Slot
        })
    }

    #[inline]
    pub(super) fn has_message(&self, head: &Head) -> bool {
        self.is_unread(head.0)
    }

    pub(super) fn capacity(&self) -> usize {
        self.cells.len()
    }

    /// Returns the cell for `position`, and the value that it has while it is empty at that
    /// position.
    #[inline]
    fn cell(&self, position: u64) -> (&AtomicU64, u64) {
        let index = position as usize & (self.cells.len() - 1);
        (&self.cells[index], (position >> self.sequence_shift).wrapping_mul(SEQUENCE_STEP))
    }

    /// At every quarter of the capacity, checks whether the message at `position - capacity / 2` is
    /// still unread.
    #[inline]
    fn is_half_full(&self, position: u64) -> bool {
        let half = self.cells.len() as u64 / 2;
        position & (half / 2).wrapping_sub(1) == 0
            && position >= half
            && half > 1
            && self.is_unread(position - half)
    }

    #[inline]
    fn is_unread(&self, position: u64) -> bool {
        let (cell, empty) = self.cell(position);
        has_message_with_sequence(cell.load(Relaxed), empty)
    }
}

#[inline]
fn has_message_with_sequence(cell: u64, sequence: u64) -> bool {
    cell & !(FULL - 1) == sequence | FULL
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn push_reports_half_full_every_quarter_capacity_while_half_is_unread() {
        let (ring, mut head) = (Ring::new(16).unwrap(), Head::default());
        let push_and_list_half_full =
            |count| Vec::from_iter((0..count).filter(|&n| ring.push(n) == PushResult::HalfFull));
        assert!(!ring.has_message(&head));
        assert_eq!((push_and_list_half_full(14), ring.bytes()), (vec![8, 12], 14 * 8));
        assert!(ring.has_message(&head));

        while ring.pop(&mut head).is_some() {}
        assert_eq!((push_and_list_half_full(16), ring.bytes()), (vec![10, 14], 16 * 8));
    }

    #[test]
    fn push_paused_before_advancing_the_tail_blocks_no_other_thread() {
        let (ring, mut head) = (Ring::new(2).unwrap(), Head::default());
        for _ in 0..3 {
            let (cell, empty) = ring.cell(ring.tail.load(Relaxed));
            cell.store(empty | FULL | 1, SeqCst);

            assert_eq!([ring.push(2), ring.push(3)], [PushResult::Queued, PushResult::Full]);
            assert_eq!([(); 3].map(|()| ring.pop(&mut head)), [Some(1), Some(2), None]);
        }
    }
}
