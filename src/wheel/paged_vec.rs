//! A single-threaded array that grows without copying anything large, and shrinks a page at a time.
//!
//! Where the OS can move a mapping (`REMAPS`), the array is one block, and indexing is as cheap as
//! a slice's. Elsewhere the first block grows to one page, and each later page is a separate block.

use std::alloc::{Layout, handle_alloc_error};
use std::ops::{Index, IndexMut, Range};

use crate::sys::sync::{MmapSlice, REMAPS, Zeroable};
use crate::util::page::{PAGE_SLOTS, page_of, slots_of};

const MIN_BLOCK_LEN: usize = PAGE_SLOTS.div_ceil(64);

/// Elements are zero-initialized, and use no physical memory until they are accessed.
pub(crate) struct PagedVec<E> {
    first_block: MmapSlice<E>,
    /// Indexed by page. Empty if `REMAPS`.
    later_blocks: Vec<MmapSlice<E>>,
}

impl<E: Zeroable> PagedVec<E> {
    pub(crate) const fn new() -> Self {
        Self { first_block: MmapSlice::empty(), later_blocks: Vec::new() }
    }

    pub(crate) fn get(&self, index: u32) -> Option<&E> {
        let (block, offset) = self.locate(index);
        block.get(offset)
    }

    pub(crate) fn get_mut(&mut self, index: u32) -> Option<&mut E> {
        if REMAPS || page_of(index) == 0 {
            return self.first_block.get_mut(index as usize);
        }
        self.later_blocks.get_mut(page_of(index))?.get_mut(index as usize % PAGE_SLOTS)
    }

    /// Returns the allocated elements of `range`, which must be within one page.
    pub(crate) fn slice(&self, range: Range<u32>) -> &[E] {
        let (block, offset) = self.locate(range.start);
        block.get(offset..block.len().min(offset + range.len())).unwrap_or(&[])
    }

    /// Grows the array, if necessary, so that `index` is allocated.
    pub(crate) fn ensure_allocated(&mut self, index: u32) {
        if self.get(index).is_none() {
            self.grow(index);
        }
    }

    /// Releases the memory of `page`, which must not be the first. Each of its elements may be
    /// deallocated, zeroed or left unchanged.
    pub(crate) fn release(&mut self, page: usize) {
        let Range { start, end } = slots_of(page);
        if let Some(block) = self.later_blocks.get_mut(page) {
            *block = MmapSlice::empty();
        } else if end as usize <= self.first_block.len() {
            self.first_block.discard(start as usize..end as usize);
        }
    }

    /// Allocates the first `len` elements, rounded up to a page. Returns `false` if allocation
    /// fails.
    pub(crate) fn try_reserve(&mut self, len: usize) -> bool {
        let len = len.next_multiple_of(PAGE_SLOTS);
        if REMAPS {
            return len <= self.first_block.len() || self.first_block.grow(len);
        }
        (0..len / PAGE_SLOTS).all(|page| {
            let block = self.block_mut(page);
            block.len() == PAGE_SLOTS || block.grow(PAGE_SLOTS)
        })
    }

    #[cold]
    fn grow(&mut self, index: u32) {
        let page = page_of(index);
        let doubled = (index as usize + 1).next_power_of_two().max(MIN_BLOCK_LEN);
        let len = if REMAPS { doubled } else { doubled.min(PAGE_SLOTS) };
        if !self.block_mut(page).grow(len) {
            handle_alloc_error(Layout::array::<E>(len).unwrap_or(Layout::new::<E>()));
        }
    }

    fn block_mut(&mut self, page: usize) -> &mut MmapSlice<E> {
        if REMAPS || page == 0 {
            return &mut self.first_block;
        }
        self.later_blocks.resize_with(self.later_blocks.len().max(page + 1), MmapSlice::empty);
        &mut self.later_blocks[page]
    }

    fn locate(&self, index: u32) -> (&[E], usize) {
        if REMAPS || page_of(index) == 0 {
            return (&self.first_block, index as usize);
        }
        (
            self.later_blocks.get(page_of(index)).map_or(&[], |block| block),
            index as usize % PAGE_SLOTS,
        )
    }
}

impl<E: Zeroable> Default for PagedVec<E> {
    fn default() -> Self {
        Self::new()
    }
}

impl<E: Zeroable> Index<u32> for PagedVec<E> {
    type Output = E;

    fn index(&self, index: u32) -> &E {
        self.get(index).expect("PagedVec index is not allocated")
    }
}

impl<E: Zeroable> IndexMut<u32> for PagedVec<E> {
    fn index_mut(&mut self, index: u32) -> &mut E {
        self.get_mut(index).expect("PagedVec index is not allocated")
    }
}
