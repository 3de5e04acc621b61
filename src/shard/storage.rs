//! Where a slot keeps its value.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use crate::sys::sync::{UnsafeCell, Zeroable, zeroable};

/// Storage for one value. Any thread may hold a reference to it at any time, but only the thread
/// that has acquired the slot may call `put` or `take`.
pub(crate) trait Storage: Zeroable {
    type Value;

    /// # Safety
    ///
    /// The caller has acquired the slot, and the storage is empty.
    unsafe fn put(&self, value: Self::Value);

    /// # Safety
    ///
    /// The caller has acquired the slot, and the storage has a value.
    unsafe fn take(&self) -> Self::Value;
}

zeroable! {
    /// Holds any value, and exposes it only to the thread that has acquired the slot.
    pub(crate) struct ValueCell<T> {
        value: UnsafeCell<MaybeUninit<T>>,
    }
}

// SAFETY: threads transfer the value, one at a time, and never share it: as with a mutex.
unsafe impl<T: Send> Sync for ValueCell<T> {}

impl<T> Storage for ValueCell<T> {
    type Value = T;

    unsafe fn put(&self, value: T) {
        // SAFETY: the caller is the only thread with access.
        self.value.with_mut(|cell| unsafe { cell.write(MaybeUninit::new(value)) });
    }

    unsafe fn take(&self) -> T {
        // SAFETY: the caller is the only thread with access, and the value was put and not taken.
        self.value.with_mut(|cell| unsafe { (*cell).assume_init_read() })
    }
}

/// Storage made of atomics, which any thread may read without acquiring the slot. A successful CAS
/// on the slot's state then confirms that the value read belongs to the expected timer.
pub(crate) trait AtomicStorage: Zeroable {
    type Value;

    fn store(&self, value: Self::Value);
    fn load(&self) -> Self::Value;
}

impl<S: AtomicStorage> Storage for S {
    type Value = S::Value;

    unsafe fn put(&self, value: S::Value) {
        self.store(value);
    }

    unsafe fn take(&self) -> S::Value {
        self.load()
    }
}
