//! Prefetching of the caller's own memory, which any contender's user could do.

use std::ptr;

const CACHE_LINE: usize = 64;

/// Prefetches every cache line of `item`. Does nothing except on x86-64.
#[inline]
pub fn prefetch<T>(item: &T) {
    for offset in (0..size_of::<T>()).step_by(CACHE_LINE) {
        prefetch_line(ptr::from_ref(item).cast::<i8>().wrapping_add(offset));
    }
}

#[inline]
fn prefetch_line(_address: *const i8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is only a hint, and cannot fault.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(_address);
    }
}
