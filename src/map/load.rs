//! Lets threads wait for a loader that another thread is running, without deadlock.
//!
//! A [`Load`] stays in its stripe while the loader runs with no lock held. A thread that needs the
//! key takes a [`LoadWaiter`] under the stripe's lock, releases the lock, and waits. Removing the
//! `Load` wakes the waiters, which then look the key up again.
//!
//! A loader may call a map, and so wait for another loader or for itself. Only such nested waits can
//! form a cycle. They are recorded in `NESTED_WAITS`, and one that would close a cycle is refused.

use std::cell::Cell;
use std::mem::DropGuard;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use crate::key::Slot;
use crate::sys::sync::thread_number;

/// For each thread that waits inside a loader: its `thread_number`, and the load that it waits for.
static NESTED_WAITS: Mutex<Vec<(usize, LoadWaiter)>> = Mutex::new(Vec::new());

thread_local!(static IS_IN_LOADER: Cell<bool> = const { Cell::new(false) });

/// A key whose loader is running.
pub(super) struct Load<K> {
    pub(super) key: K,
    pub(super) hash: u32,
    /// The slot of the timer that is reserved for the entry.
    pub(super) slot: Slot,
    pub(super) completion: Completion,
}

/// Wakes the waiters of a load when it is dropped.
pub(super) struct Completion {
    loader_thread: usize,
    /// Allocated by the first waiter.
    signal: Option<Arc<OnceLock<()>>>,
}

impl Completion {
    pub(super) fn for_current_thread() -> Self {
        Self { loader_thread: thread_number(), signal: None }
    }

    pub(super) fn add_waiter(&mut self) -> LoadWaiter {
        let signal = Arc::clone(self.signal.get_or_insert_default());
        LoadWaiter { loader_thread: self.loader_thread, signal }
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        if let Some(signal) = &self.signal {
            _ = signal.set(());
        }
    }
}

#[derive(Clone)]
pub(super) struct LoadWaiter {
    loader_thread: usize,
    signal: Arc<OnceLock<()>>,
}

impl LoadWaiter {
    /// Blocks until the load has ended. Returns `false` at once if that would deadlock.
    pub(super) fn wait(self) -> bool {
        if !IS_IN_LOADER.get() {
            self.signal.wait();
            return true;
        }
        let lock_waits = || NESTED_WAITS.lock().unwrap_or_else(PoisonError::into_inner);
        let (current_thread, mut waits) = (thread_number(), lock_waits());
        let mut next = Some(&self);
        while let Some(waiter) = next.filter(|waiter| waiter.signal.get().is_none()) {
            if waiter.loader_thread == current_thread {
                return false;
            }
            next = waits
                .iter()
                .find(|(thread, _)| *thread == waiter.loader_thread)
                .map(|(_, next)| next);
        }
        waits.push((current_thread, self.clone()));
        drop(waits);
        self.signal.wait();
        lock_waits().retain(|(thread, _)| *thread != current_thread);
        true
    }
}

/// Runs `load`, and records that the calls which it makes are nested.
pub(super) fn run_loader<V>(load: impl FnOnce() -> V) -> V {
    let _restore = DropGuard::new(IS_IN_LOADER.replace(true), |outer| IS_IN_LOADER.set(outer));
    load()
}
