//! How a shard's owner parks, and how callers unpark it.
//!
//! The owner announces when it will wake, checks for work once more, and then sleeps. A caller
//! publishes work, and then reads the announcement. Both are sequentially consistent, so at least
//! one of them sees the other.
//!
//! Each park has an id, so that the waker is called about once for it. A wake-up is recorded only
//! after the waker has returned, so that a paused caller does not suppress the next caller's
//! wake-up.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};

use crate::sys::sync::{AtomicU64, AtomicValue, fence, thread_number};
use crate::util::{Tick, catch_panic};

/// Unparks the owner. It may be user code.
pub(crate) type WakeFn = dyn Fn() + Send + Sync;

/// Only the owner calls `announce`, `set_next_wake` and `set_waker`.
#[repr(align(128))]
pub(super) struct Parker {
    next_wake: AtomicU64,
    /// The id of the park that was last announced.
    park_id: AtomicU64,
    /// The id of the last park for which the waker has been called.
    woken_park_id: AtomicU64,
    waker: AtomicValue<Weak<WakeFn>>,
    /// The park and thread of the latest waker call that has not returned, or zero. A thread uses
    /// it only to detect its own re-entrant call, so loom need not model it.
    active_call: std::sync::atomic::AtomicU64,
    panic_count: AtomicU64,
}

impl Parker {
    /// The value of `next_wake` while the owner is running. No tick is earlier, so nobody wakes it.
    pub(super) const RUNNING: Tick = Tick::ZERO;

    pub(super) fn new() -> Self {
        Self {
            next_wake: AtomicU64::new(Tick::NEVER.0),
            park_id: AtomicU64::new(1),
            woken_park_id: AtomicU64::new(0),
            waker: AtomicValue::empty(),
            active_call: 0.into(),
            panic_count: AtomicU64::new(0),
        }
    }

    /// Begins a park until `tick`. The owner must then check for work once more.
    pub(super) fn announce(&self, tick: Tick) {
        self.set_next_wake(tick);
        self.park_id.store(self.park_id.load(Relaxed) + 1, Relaxed);
        // SeqCst: pairs with a caller's write of its work and its loads in `unpark_by`. With a
        // weaker ordering, the owner could miss the work while the caller misses the announcement.
        fence(SeqCst);
    }

    /// Makes the announced tick earlier. A caller that reads the old `next_wake` only causes a
    /// spurious wake-up.
    pub(super) fn set_next_wake(&self, tick: Tick) {
        self.next_wake.store(tick.0, Relaxed);
    }

    pub(super) fn set_waker(&self, waker: &Arc<WakeFn>) {
        self.waker.set(Arc::downgrade(waker));
        // The old waker may have been called for this park, but the new one has not.
        self.announce(Tick(self.next_wake.load(Relaxed)));
    }

    /// Wakes the owner if it would sleep past `tick`. Call it after a `SeqCst` write of the work.
    #[inline]
    pub(super) fn unpark_by(&self, tick: Tick) {
        // SeqCst: pairs with the fence in `announce`, so either this load sees the new `next_wake`
        // or the owner sees the work.
        if tick.0 < self.next_wake.load(SeqCst) {
            self.wake_once();
        }
    }

    /// Wakes the owner unless it is running.
    pub(super) fn unpark(&self) {
        // SeqCst: substitutes for a `SeqCst` write of the work, whatever ordering published it.
        fence(SeqCst);
        self.unpark_by(Self::RUNNING);
    }

    /// Returns `next_wake`, or `None` if the owner is running or has been unparked.
    pub(super) fn parked_until(&self) -> Option<Tick> {
        let is_woken = self.woken_park_id.load(Relaxed) >= self.park_id.load(Relaxed);
        Some(Tick(self.next_wake.load(Relaxed))).filter(|&tick| tick != Self::RUNNING && !is_woken)
    }

    /// The number of times the waker has panicked.
    pub(super) fn panic_count(&self) -> u64 {
        self.panic_count.load(Relaxed)
    }

    #[cold]
    fn wake_once(&self) {
        // SeqCst: pairs with the fence in `announce`. With a weaker ordering, this could load an
        // old `park_id` that `woken_park_id` has already reached, and skip the wake-up.
        let park_id = self.park_id.load(SeqCst);
        if self.woken_park_id.load(Relaxed) >= park_id {
            return;
        }
        // A waker may schedule a timer, and so re-enter here. Calling the waker again would recurse
        // infinitely. If another thread overwrites `active_call` meanwhile, the waker is called
        // once more, which `wake_with` allows.
        let this_call = park_id << 32 | u64::from((thread_number() as u32).wrapping_add(1));
        if self.active_call.swap(this_call, Relaxed) == this_call {
            return;
        }
        let waker = self.waker.get().and_then(|waker| waker.upgrade());
        // A panic must not unwind out of `schedule`, which has a key to return.
        match catch_panic(|| waker.map(|wake| wake())) {
            Some(_) => self.woken_park_id.fetch_max(park_id, Relaxed),
            None => self.panic_count.fetch_add(1, Relaxed),
        };
        _ = self.active_call.compare_exchange(this_call, 0, Relaxed, Relaxed);
    }
}
