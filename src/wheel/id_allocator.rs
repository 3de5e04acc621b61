//! Allocates the lowest unused ID, so that high pages become empty and can be released.

use std::ops::Range;

/// A set of free IDs. Initially all are free.
#[derive(Default)]
pub(super) struct IdAllocator {
    /// A cached free ID that is lower than all others. With it, a `free` followed by an `allocate`
    /// does not access `tree`.
    lowest: Option<u32>,
    /// No ID below this is in `tree`.
    tree_min: u32,
    /// Level 0 has a bit for each free ID. Each later level has a bit for each non-zero word of the
    /// previous level.
    tree: [Vec<u64>; 3],
}

impl IdAllocator {
    #[inline]
    pub(super) fn allocate(&mut self) -> u32 {
        self.lowest.take().unwrap_or_else(|| self.allocate_from_tree())
    }

    #[inline]
    pub(super) fn free(&mut self, id: u32) {
        if self.lowest.is_none() && id < self.tree_min {
            self.lowest = Some(id);
        } else {
            self.free_to_tree(id);
        }
    }

    #[inline(never)]
    fn free_to_tree(&mut self, mut id: u32) {
        if let Some(lowest) = &mut self.lowest {
            (*lowest, id) = (id.min(*lowest), id.max(*lowest));
        }
        self.tree_min = self.tree_min.min(id);
        let bits = &mut self.tree[0][id as usize / 64];
        if std::mem::replace(bits, *bits | 1 << (id % 64)) == 0 {
            self.mark_word_nonzero(id as usize / 64);
        }
    }

    #[inline(never)]
    fn allocate_from_tree(&mut self) -> u32 {
        let mut index = self.tree_min as usize / 64;
        if self.tree[0].get(index).is_none_or(|&bits| bits == 0) {
            index = self.find_nonzero_word();
        }
        let bits = &mut self.tree[0][index];
        let id = index as u32 * 64 + bits.trailing_zeros();
        *bits &= *bits - 1;
        if *bits == 0 {
            self.mark_word_zero(index);
        }
        self.tree_min = id + 1;
        id
    }

    /// Reserves capacity for a total of `count` IDs. Returns `false` if allocation fails.
    pub(super) fn try_reserve(&mut self, mut count: usize) -> bool {
        self.tree.iter_mut().all(|level| {
            count = count.div_ceil(64);
            level.try_reserve(count.saturating_sub(level.len())).is_ok()
        })
    }

    /// Whether every ID in `range` is free. Both bounds must be multiples of 64.
    pub(super) fn are_free(&self, range: Range<u32>) -> bool {
        (range.start / 64..range.end / 64).all(|index| {
            let lowest = self.lowest.filter(|lowest| lowest / 64 == index);
            let cached = lowest.map_or(0, |lowest| 1 << (lowest % 64));
            self.tree[0].get(index as usize).is_none_or(|bits| bits | cached == u64::MAX)
        })
    }

    /// Returns the index of the first word of level 0 with a free ID. Appends one if none has.
    #[inline(never)]
    fn find_nonzero_word(&mut self) -> usize {
        let [bits, middle, top] = &mut self.tree;
        if let Some(top_index) = top.iter().position(|&word| word != 0) {
            let middle_index = top_index * 64 + top[top_index].trailing_zeros() as usize;
            return middle_index * 64 + middle[middle_index].trailing_zeros() as usize;
        }
        let index = bits.len();
        bits.push(u64::MAX);
        middle.resize(index / 64 + 1, 0);
        top.resize(index / 64 / 64 + 1, 0);
        self.mark_word_nonzero(index);
        index
    }

    /// Records in the upper levels that word `index` of level 0 has a free ID.
    #[inline(never)]
    fn mark_word_nonzero(&mut self, mut index: usize) {
        for level in &mut self.tree[1..] {
            level[index / 64] |= 1 << (index % 64);
            index /= 64;
        }
    }

    /// Records in the upper levels that word `index` of level 0 has no free ID.
    fn mark_word_zero(&mut self, mut index: usize) {
        for level in &mut self.tree[1..] {
            level[index / 64] &= !(1 << (index % 64));
            index /= 64;
            if level[index] != 0 {
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// Enough to need a second word at the top of the tree.
    const ID_COUNT: u32 = 64 * 64 * 64 + 1000;

    #[test]
    fn allocate_returns_lowest_free_id() {
        let (mut ids, mut rng) = (IdAllocator::default(), fastrand::Rng::with_seed(1));
        assert!((0..ID_COUNT).all(|id| ids.allocate() == id));
        let mut free = BTreeSet::from_iter(ID_COUNT..ID_COUNT + 5000);
        for _ in 0..5000 {
            for _ in 0..rng.u8(..6) {
                let id = [rng.u32(..200), rng.u32(..ID_COUNT), rng.u32(ID_COUNT - 2000..ID_COUNT)];
                let id = id[rng.usize(..3)];
                if free.insert(id) {
                    ids.free(id);
                }
            }
            for _ in 0..rng.u8(..5) {
                assert_eq!(Some(ids.allocate()), free.pop_first());
            }
        }
    }

    #[test]
    fn are_free_requires_every_id_in_range() {
        for last in [64, 100, 191] {
            let mut ids = IdAllocator::default();
            (0..256).for_each(|_| _ = ids.allocate());
            (64..192).filter(|&id| id != last).for_each(|id| ids.free(id));
            assert!(!ids.are_free(64..192));
            ids.free(last);
            assert!(ids.are_free(64..192) && ids.are_free(256..1024));
            assert!(!ids.are_free(0..192) && !ids.are_free(64..256));
        }
    }
}
