//! Performance hints, on the processors that support them. None is needed for correctness.

#![allow(unsafe_code)]

/// Prefetches `item` into the cache.
#[inline]
pub(crate) fn prefetch<T>(item: *const T) {
    cfg_select! {
        target_arch = "x86_64" => {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            // SAFETY: a prefetch never faults, and every x86-64 processor has the instruction.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(item.cast()) }
        }
        target_arch = "aarch64" => {
            use std::arch::asm;
            // SAFETY: a prefetch never faults, and every AArch64 processor has the instruction.
            unsafe {
                asm!("prfm pldl1keep, [{}]", in(reg) item, options(nostack, readonly, preserves_flags))
            }
        }
        _ => _ = item,
    }
}
