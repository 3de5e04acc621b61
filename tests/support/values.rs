//! Test values that count their drops, panic on drop, or have unusual layouts.

use std::cell::Cell;
use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

/// A shared atomic counter.
#[derive(Clone, Debug, Default)]
pub struct Counter(Arc<AtomicUsize>);

impl Counter {
    /// Increments the counter and returns its previous value.
    pub fn add(&self) -> usize {
        self.0.fetch_add(1, SeqCst)
    }

    pub fn get(&self) -> usize {
        self.0.load(SeqCst)
    }

    /// Returns a value that increments this counter when it is dropped.
    pub fn count_on_drop(&self) -> OnDrop {
        self.count_on_drop_then(|| ())
    }

    /// Returns a value that increments this counter and then panics when it is dropped.
    pub fn panic_on_drop(&self) -> OnDrop {
        self.count_on_drop_then(|| panic!("a destructor panics on purpose"))
    }

    pub fn count_on_drop_then(&self, then: impl FnOnce() + Send + 'static) -> OnDrop {
        let counter = self.clone();
        OnDrop(Some(Box::new(move || {
            counter.add();
            then();
        })))
    }
}

pub struct OnDrop(Option<Box<dyn FnOnce() + Send>>);

impl Drop for OnDrop {
    fn drop(&mut self) {
        self.0.take().expect("a value is dropped once")();
    }
}

/// A value that a model can rebuild from its `seed`, for comparison.
pub trait TestValue: PartialEq + Debug + Send + 'static {
    fn from_seed(seed: u64) -> Self;
}

impl TestValue for u64 {
    fn from_seed(seed: u64) -> Self {
        seed
    }
}

impl TestValue for () {
    fn from_seed(_: u64) {}
}

/// A value of odd size whose every byte depends on the seed.
pub type LargeValue = [u8; 1001];

impl TestValue for LargeValue {
    fn from_seed(seed: u64) -> Self {
        std::array::from_fn(|index| seed.rotate_right(index as u32) as u8)
    }
}

#[derive(Debug, PartialEq)]
#[repr(align(128))]
pub struct CacheLineAligned(u64);

impl TestValue for CacheLineAligned {
    fn from_seed(seed: u64) -> Self {
        Self(seed)
    }
}

/// A value whose alignment exceeds that of a 4 KiB OS page.
#[derive(Debug, PartialEq)]
#[repr(align(8192))]
pub struct PageAligned(u64);

impl TestValue for PageAligned {
    fn from_seed(seed: u64) -> Self {
        Self(seed)
    }
}

thread_local!(static LIVE_COUNT: Cell<isize> = const { Cell::new(0) });

/// Owns heap memory, so that a sanitizer also sees a leak or a second drop.
#[derive(Debug, PartialEq)]
pub struct LiveCounted(Box<u64>);

impl LiveCounted {
    /// Returns the number of values that this thread has created and not yet dropped.
    pub fn live_count() -> isize {
        LIVE_COUNT.get()
    }
}

impl TestValue for LiveCounted {
    fn from_seed(seed: u64) -> Self {
        LIVE_COUNT.set(LIVE_COUNT.get() + 1);
        Self(Box::new(seed))
    }
}

impl Drop for LiveCounted {
    fn drop(&mut self) {
        LIVE_COUNT.set(LIVE_COUNT.get() - 1);
    }
}
