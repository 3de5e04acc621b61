//! Replaces the library's `sys::sync` module with the same interface, implemented on loom.

#![allow(unsafe_code)]

#[path = "atomic.rs"]
mod atomic;
#[path = "epoch.rs"]
mod epoch;
#[path = "execution.rs"]
mod execution;
#[path = "mmap_slice.rs"]
mod mmap_slice;
#[path = "weaken.rs"]
mod weaken;

pub(crate) use atomic::{
    AtomicBool, AtomicPtr, AtomicU32, AtomicU64, AtomicU128, AtomicUsize, fence,
};
pub(crate) use epoch::{AtomicValue, GracePeriod, Guard, pin};
pub(crate) use execution::{explore, race, thread_number};
pub(crate) use loom::sync::{Mutex, MutexGuard};
pub(crate) use loom::thread::yield_now;
pub(crate) use mmap_slice::{MmapSlice, REMAPS, UnsafeCell, Zeroable, discard, zeroable};

/// Threads 0 and 2 share a stripe. No thread changes its stripe.
pub(crate) fn stripe_count() -> usize {
    2
}

pub(crate) fn thread_index(count: usize) -> usize {
    thread_number() % count
}

pub(crate) fn thread_stripe() -> usize {
    thread_number()
}

pub(crate) fn change_stripe() {}

pub(crate) fn has_wide_atomics() -> bool {
    true
}

/// Minimal sizes, so that a few timers reach every slow path.
pub(crate) mod sizes {
    pub(crate) const FAN_OUT: usize = 2;
    pub(crate) const PAGE_SLOTS: usize = 2;
    pub(crate) const MAX_SEGMENTS: usize = 2;
    pub(crate) const THREAD_CACHE_DEPTH: usize = 1;
    pub(crate) const BUCKET_RESERVATION_BYTES: usize = 1;
}
