//! An allocator whose large blocks go back to the OS when they are freed. The global allocator tends
//! to keep the memory that hash tables free after a spike.

#![allow(unsafe_code)]

use std::alloc::Layout;
use std::ptr::NonNull;

use allocator_api2::alloc::{AllocError, Allocator, Global};

use super::mmap_slice::mapping;

#[derive(Clone, Copy, Default)]
pub(crate) struct MmapAllocator;

// SAFETY: each block is a mapping of its own, which `should_map` shows to be aligned enough, or comes
// from `Global`. It stays valid until `deallocate`, independently of this value, which has no
// state.
unsafe impl Allocator for MmapAllocator {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        if !mapping::should_map(layout) {
            return Global.allocate(layout);
        }
        let start = mapping::map(layout.size()).ok_or(AllocError)?;
        Ok(NonNull::slice_from_raw_parts(start, layout.size()))
    }

    unsafe fn deallocate(&self, start: NonNull<u8>, layout: Layout) {
        if mapping::should_map(layout) {
            // SAFETY: `allocate` mapped `start` for this layout, and the caller no longer uses it.
            unsafe { mapping::unmap(start, layout.size()) }
        } else {
            // SAFETY: `allocate` took `start` from `Global` with this layout.
            unsafe { Global.deallocate(start, layout) }
        }
    }
}
