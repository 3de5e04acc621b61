//! Thread numbers, which distribute threads over shards and over striped data.
//!
//! Nothing is registered and no number is reused, so a thread that has exited costs nothing.

use std::cell::Cell;
use std::num::NonZero;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

const UNSET: usize = usize::MAX;

thread_local! {
    static NUMBER: Cell<usize> = const { Cell::new(UNSET) };
    static STRIPE: Cell<usize> = const { Cell::new(0) };
}

/// The calling thread's number. Threads get consecutive numbers, in the order of their first call.
#[inline]
pub(crate) fn thread_number() -> usize {
    match NUMBER.get() {
        UNSET => assign_number(),
        number => number,
    }
}

/// Assigns threads to `0..count` round-robin.
#[inline]
pub(crate) fn thread_index(count: usize) -> usize {
    // `count` is usually a power of two, which needs no division.
    if count.is_power_of_two() { thread_number() & (count - 1) } else { thread_number() % count }
}

/// The number of stripes that avoids contention between this machine's running threads. It is a
/// power of two.
pub(crate) fn stripe_count() -> usize {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    if COUNT.load(Relaxed) == 0 {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        COUNT.store((2 * cores).next_power_of_two().clamp(8, 64), Relaxed);
    }
    COUNT.load(Relaxed)
}

/// The stripe that the calling thread uses, modulo the number of stripes.
#[inline]
pub(crate) fn thread_stripe() -> usize {
    STRIPE.get()
}

/// Moves the calling thread off a stripe on which it has contended with another thread. All threads
/// start on the first stripe and spread out in this way, as they do in Java's `LongAdder`.
#[cold]
pub(crate) fn change_stripe() {
    static NEXT: AtomicUsize = AtomicUsize::new(1);
    STRIPE.set(NEXT.fetch_add(1, Relaxed));
}

#[cold]
fn assign_number() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    NUMBER.set(NEXT.fetch_add(1, Relaxed) % UNSET);
    NUMBER.get()
}
