//! The atomics, memory and thread primitives that the concurrent code uses. The loom models replace
//! this module alone.

#[cfg(any(feature = "map", feature = "mio"))]
mod allocator;
mod epoch;
#[cfg(all(unix, not(shardwheel_portable)))]
pub(super) mod mapping;
mod mmap_slice;
mod threads;

pub(crate) use std::sync::atomic::{
    AtomicBool, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize, fence,
};
pub(crate) use std::sync::{Mutex, MutexGuard};
pub(crate) use std::thread::yield_now;

#[cfg(any(feature = "map", feature = "mio"))]
pub(crate) use allocator::MmapAllocator;
pub(crate) use epoch::{AtomicValue, GracePeriod, Guard, pin};
pub(crate) use mmap_slice::{MmapSlice, REMAPS, UnsafeCell, Zeroable, discard, zeroable};
pub(crate) use threads::{change_stripe, stripe_count, thread_index, thread_number, thread_stripe};

cfg_select! {
    all(target_arch = "x86_64", target_pointer_width = "64", not(shardwheel_portable)) => {
        mod wide;
        pub(crate) use wide::{AtomicU128, has_wide_atomics};
        // Keeps cargo from reporting this dependency as unused. On x86-64, only portable builds
        // need it.
        use portable_atomic as _;
    }
    _ => {
        pub(crate) use portable_atomic::AtomicU128;

        /// portable-atomic works on any processor.
        pub(crate) fn has_wide_atomics() -> bool {
            true
        }
    }
}

#[allow(unsafe_code)]
// SAFETY: it has the layout of a `u128`, and zero is a number.
unsafe impl Zeroable for AtomicU128 {}

/// The slab's dimensions. The loom models shrink them, so that a few timers reach every rare path.
pub(crate) mod sizes {
    /// The bits used in each word of a slot set.
    pub(crate) const FAN_OUT: usize = 64;
    /// A page's slot states fill a whole number of OS pages, even of 64 KiB ones.
    pub(crate) const PAGE_SLOTS: usize = 8192;
    pub(crate) const MAX_SEGMENTS: usize = 512;
    /// The bytes that the buckets need for one page's slots, plus a margin for partly filled
    /// chunks.
    pub(crate) const BUCKET_RESERVATION_BYTES: usize = 5 * PAGE_SLOTS;
    /// The number of batches of free slots that a thread cache holds.
    pub(crate) const THREAD_CACHE_DEPTH: usize = 30;
}
