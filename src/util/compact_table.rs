//! A hash table whose capacity grows and shrinks with its length.

use std::ops::{Index, IndexMut};

use hashbrown::HashTable;

use crate::sys::sync::MmapAllocator;

/// A table with at most this many buckets does not shrink.
const MIN_BUCKETS: usize = 16;

/// Wraps hashbrown's table, and addresses items by bucket index. An index is valid until the next
/// `insert` or `remove`. Both take `get_hash`, which returns an item's hash for a rehash.
pub(crate) struct CompactTable<T>(HashTable<T, MmapAllocator>);

impl<T> CompactTable<T> {
    pub(crate) fn with_capacity(capacity: usize) -> Self {
        Self(HashTable::with_capacity_in(capacity, MmapAllocator))
    }

    pub(crate) fn find(&self, hash: u64, is_match: impl FnMut(&T) -> bool) -> Option<usize> {
        self.0.find_bucket_index(hash, is_match)
    }

    pub(crate) fn find_mut(
        &mut self,
        hash: u64,
        is_match: impl FnMut(&T) -> bool,
    ) -> Option<&mut T> {
        self.0.find_mut(hash, is_match)
    }

    pub(crate) fn insert(&mut self, item: T, get_hash: impl Fn(&T) -> u64) {
        // hashbrown would double a table that is only half full if the rest is tombstones.
        if self.0.len() == self.0.capacity() {
            self.rebuild(&get_hash);
        }
        self.0.insert_unique(get_hash(&item), item, get_hash);
    }

    pub(crate) fn remove(&mut self, index: usize, get_hash: impl Fn(&T) -> u64) -> T {
        let Ok(entry) = self.0.get_bucket_entry(index) else { panic!("bucket {index} is vacant") };
        let (item, _) = entry.remove();
        if self.0.num_buckets() > MIN_BUCKETS.max(6 * self.0.len()) {
            self.rebuild(&get_hash);
        }
        item
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter()
    }

    pub(crate) fn take_all(&mut self) -> impl ExactSizeIterator<Item = T> + use<T> {
        std::mem::take(&mut self.0).into_iter()
    }

    /// Moves the items to the smallest table that has some spare capacity.
    #[cold]
    fn rebuild(&mut self, get_hash: &impl Fn(&T) -> u64) {
        let capacity = self.0.len() + self.0.len() / 16 + 1;
        for item in std::mem::replace(self, Self::with_capacity(capacity)).0 {
            self.0.insert_unique(get_hash(&item), item, get_hash);
        }
    }
}

impl<T> Default for CompactTable<T> {
    fn default() -> Self {
        Self(HashTable::default())
    }
}

impl<T> Index<usize> for CompactTable<T> {
    type Output = T;

    fn index(&self, index: usize) -> &T {
        self.0.get_bucket(index).expect("the index came from `find`")
    }
}

impl<T> IndexMut<usize> for CompactTable<T> {
    fn index_mut(&mut self, index: usize) -> &mut T {
        self.0.get_bucket_mut(index).expect("the index came from `find`")
    }
}
