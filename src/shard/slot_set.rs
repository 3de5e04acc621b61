//! A lock-free set of the slots of one segment: a tree of bitmaps, three levels deep.
//!
//! Any thread inserts, from the leaf up. A branch bit means that its child may be non-empty. It is
//! cleared only by a thread that reads the child again afterwards. Inserting writes the child and
//! then reads the parent; pruning writes the parent and then reads the child; all four are
//! `SeqCst`, so one sees the other and no member is lost. Each insert checks every level, so it
//! does not rely on another insert that is paused.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};

use crate::sys::sync::sizes::FAN_OUT;
use crate::sys::sync::{AtomicU64, zeroable};

pub(super) const SEGMENT_SLOTS: usize = FAN_OUT * FAN_OUT * FAN_OUT;
const FULL_LEAF: u64 = u64::MAX >> (64 - FAN_OUT);

zeroable! {
    /// A set of one segment's slots. It takes slot indices, and yields offsets within the segment.
    pub(super) struct SlotSet {
        root: AtomicU64,
        branches: [AtomicU64; FAN_OUT],
        leaves: [AtomicU64; FAN_OUT * FAN_OUT],
    }
}

/// Up to 32 nearby members: `first + n` for each bit `n` of `mask`, whose bit 0 is set.
#[derive(Clone, Copy, Debug)]
pub(super) struct SlotBatch {
    pub(super) first: u32,
    pub(super) mask: u32,
}

impl SlotBatch {
    /// The members `base + n` for each bit `n` of `mask`, if there are any.
    #[inline]
    fn new(base: u32, mask: u32) -> Option<Self> {
        let skip = std::num::NonZero::new(mask)?.trailing_zeros();
        Some(Self { first: base + skip, mask: mask >> skip })
    }

    #[inline]
    pub(super) fn without_first(self) -> Option<Self> {
        Self::new(self.first, self.mask - 1)
    }

    #[inline]
    pub(super) fn single(member: u32) -> Self {
        Self { first: member, mask: 1 }
    }

    /// The result is never zero.
    pub(super) fn pack(self) -> u64 {
        u64::from(self.first) << 32 | u64::from(self.mask)
    }

    #[inline]
    pub(super) fn unpack(packed: u64) -> Option<Self> {
        (packed != 0).then_some(Self { first: (packed >> 32) as u32, mask: packed as u32 })
    }
}

impl SlotSet {
    #[inline]
    pub(super) fn insert(&self, batch: SlotBatch) {
        let first = batch.first as usize % SEGMENT_SLOTS;
        self.insert_leaf(first / FAN_OUT, u64::from(batch.mask) << (first % FAN_OUT));
    }

    #[inline]
    pub(super) fn prefetch(&self, slot: u32) {
        crate::sys::cpu::prefetch(&self.leaves[slot as usize % SEGMENT_SLOTS / FAN_OUT]);
    }

    pub(super) fn fill_leaf(&self, leaf: usize) {
        self.insert_leaf(leaf, FULL_LEAF);
    }

    pub(super) fn is_leaf_full(&self, leaf: usize) -> bool {
        self.leaves[leaf].load(Relaxed) == FULL_LEAF
    }

    /// Takes a leaf's members if the leaf is full.
    pub(super) fn take_full_leaf(&self, leaf: usize) -> bool {
        // Acquire: pairs with the insert of each member, so each slot's last user has finished with
        // it.
        self.leaves[leaf].compare_exchange(FULL_LEAF, 0, Acquire, Relaxed).is_ok()
    }

    /// Takes some of the lowest members.
    pub(super) fn take_lowest(&self) -> Option<SlotBatch> {
        loop {
            // Relaxed, all three: these loads only select the leaf for the `fetch_and` below.
            let high = set_bits(self.root.load(Relaxed)).next()?;
            let branch = &self.branches[high];
            let Some(low) = set_bits(branch.load(Relaxed)).next() else {
                prune(&self.root, high, branch);
                continue;
            };
            let index = high * FAN_OUT + low;
            let leaf = &self.leaves[index];
            let Some(lowest) = set_bits(leaf.load(Relaxed)).next() else {
                if prune(branch, low, leaf) {
                    // Another thread may have found the branch empty just now, and pruned it.
                    set_bit(&self.root, high);
                }
                continue;
            };
            let shift = lowest / 32 * 32;
            // Acquire: pairs with the insert of each member, so each slot's last user has finished
            // with it.
            let mask = (leaf.fetch_and(!(u64::from(u32::MAX) << shift), Acquire) >> shift) as u32;
            if let Some(batch) = SlotBatch::new((index * FAN_OUT + shift) as u32, mask) {
                return Some(batch);
            }
        }
    }

    /// Takes every member whose insert has returned, in one bounded pass.
    pub(super) fn take_all(&self, mut visit: impl FnMut(u32)) {
        // AcqRel: pairs with the writes in `insert_leaf`. An insert that follows this swap of the
        // same bitmap sees the bits in its ancestors cleared, and sets them again.
        let take = |bitmap: &AtomicU64| set_bits(bitmap.swap(0, AcqRel));
        for high in take(&self.root) {
            for index in take(&self.branches[high]).map(|low| high * FAN_OUT + low) {
                take(&self.leaves[index]).for_each(|bit| visit((index * FAN_OUT + bit) as u32));
            }
        }
    }

    #[inline]
    fn insert_leaf(&self, leaf: usize, members: u64) {
        // SeqCst: publishes the slots to the thread that takes them. It also pairs with the load in
        // `prune`, which could otherwise hide these members from every later search.
        self.leaves[leaf].fetch_or(members, SeqCst);
        set_bit(&self.branches[leaf / FAN_OUT], leaf % FAN_OUT);
        set_bit(&self.root, leaf / FAN_OUT);
    }
}

/// Sets a bit, without writing to a shared cache line that already has it.
#[inline]
fn set_bit(bitmap: &AtomicU64, bit: usize) {
    // SeqCst: pairs with the clearing in `prune` and `take_all`. With a weaker ordering, the load
    // could see the bit as set after it has been cleared, and the bit would stay clear.
    if bitmap.load(SeqCst) >> bit & 1 == 0 {
        bitmap.fetch_or(1 << bit, SeqCst);
    }
}

/// Clears the bit for `child`. If the child has gained members meanwhile, sets the bit again and
/// returns `true`.
fn prune(parent: &AtomicU64, bit: usize, child: &AtomicU64) -> bool {
    // SeqCst, all three: they pair with the `fetch_or` and the `set_bit` in `insert_leaf`.
    parent.fetch_and(!(1 << bit), SeqCst);
    let has_members = child.load(SeqCst) != 0;
    if has_members {
        parent.fetch_or(1 << bit, SeqCst);
    }
    has_members
}

#[inline]
fn set_bits(mut bitmap: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (bitmap != 0).then(|| bitmap.trailing_zeros() as usize);
        bitmap &= bitmap.wrapping_sub(1);
        lowest
    })
}

#[cfg(all(test, not(shardwheel_loom)))]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::sys::sync::MmapSlice;

    #[test]
    fn take_lowest_returns_each_member_once_in_ascending_order() {
        let (set, mut rng) = (MmapSlice::<SlotSet>::new(1).unwrap(), fastrand::Rng::with_seed(1));
        let mut members = BTreeSet::new();
        for _ in 0..2000 {
            for _ in 0..rng.u8(..4) {
                let member = rng.u32(..FAN_OUT.pow(3) as u32);
                set[0].insert(SlotBatch::single(member));
                members.insert(member);
            }
            for _ in 0..rng.u8(..4) {
                let SlotBatch { first, mask } =
                    set[0].take_lowest().unwrap_or(SlotBatch { first: 0, mask: 0 });
                assert!(mask != 0 || members.is_empty());
                for bit in set_bits(mask.into()) {
                    assert_eq!(Some(first + bit as u32), members.pop_first());
                }
            }
        }
    }

    #[test]
    fn prune_restores_the_bit_of_a_child_that_has_gained_members() {
        let (parent, child) = (AtomicU64::new(0b110), AtomicU64::new(1));
        assert!(prune(&parent, 2, &child));
        assert_eq!(parent.load(Relaxed), 0b110);
    }
}
