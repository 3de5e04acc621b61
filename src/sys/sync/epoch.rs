//! The crate's own epoch collector.
//!
//! A thread *pins* the epoch while it reads memory that another thread may unlink, and such memory
//! is freed only once every thread that was pinned at the time has unpinned.
//!
//! The collector is private so that a pin never runs another crate's destructors. Any thread may
//! pin. Only shard owners defer work, and they flush it at once, so none is left queued on an idle
//! thread. No user code runs while pinned, or when deferred work is collected.

#![allow(unsafe_code)]

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::{Arc, LazyLock};

pub(crate) use crossbeam_epoch::Guard;
use crossbeam_epoch::{Atomic, Collector, LocalHandle, Owned};

static COLLECTOR: LazyLock<Collector> = LazyLock::new(Collector::new);

thread_local!(static HANDLE: LocalHandle = COLLECTOR.register());

#[inline]
pub(crate) fn pin() -> Guard {
    // The handle is gone if we are called from another thread-local's destructor.
    HANDLE.try_with(LocalHandle::pin).unwrap_or_else(|_| COLLECTOR.register().pin())
}

/// A period that ends once every thread that was pinned at its start has unpinned.
pub(crate) struct GracePeriod(Arc<AtomicBool>);

impl GracePeriod {
    /// Deferred work runs two epochs later, and each flush advances the epoch by one at most.
    const FLUSHES: usize = 3;

    /// Begins the period. `garbage` is dropped when it ends, even if `is_over` is never called.
    pub(crate) fn begin(garbage: impl Send + 'static) -> Self {
        let over = Arc::new(AtomicBool::new(false));
        let signal = Arc::clone(&over);
        let guard = pin();
        guard.defer(move || {
            drop(garbage);
            // Release: pairs with the load in `is_over`, which then sees that `garbage` has been
            // dropped.
            signal.store(true, Release);
        });
        guard.flush();
        Self(over)
    }

    /// Lets the collector advance, and returns whether the period has ended. Never blocks.
    pub(crate) fn is_over(&self) -> bool {
        (0..Self::FLUSHES).any(|_| {
            pin().flush();
            // Acquire: pairs with the store in `begin`.
            self.0.load(Acquire)
        })
    }
}

/// A value that one thread replaces while others take copies, with no lock.
pub(crate) struct AtomicValue<T>(Atomic<T>);

impl<T: Clone + Send + Sync + 'static> AtomicValue<T> {
    pub(crate) fn empty() -> Self {
        // Every engine creates an `AtomicValue`, so no later call can find the collector partly
        // initialized.
        LazyLock::force(&COLLECTOR);
        Self(Atomic::null())
    }

    pub(crate) fn get(&self) -> Option<T> {
        let guard = pin();
        // Acquire: pairs with the swap in `set`, or we could clone a value that is partly
        // initialized.
        let current = self.0.load(Acquire, &guard);
        // SAFETY: a replaced value is destroyed only after this guard is gone.
        unsafe { current.as_ref() }.cloned()
    }

    pub(crate) fn set(&self, value: T) {
        let guard = pin();
        // AcqRel: pairs with the load in `get`, and with the swap that stored the old value.
        let old = self.0.swap(Owned::new(value), AcqRel, &guard);
        if !old.is_null() {
            // SAFETY: the swap unlinked `old`, so only threads that are pinned now can see it.
            unsafe { guard.defer_destroy(old) };
            guard.flush();
        }
    }
}

impl<T> Drop for AtomicValue<T> {
    fn drop(&mut self) {
        // SAFETY: `&mut self` shows that no other thread can reach the value.
        drop(unsafe { self.0.load(Relaxed, crossbeam_epoch::unprotected()).try_into_owned() });
    }
}
