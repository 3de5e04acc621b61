//! Wraps loom's atomics to fix three limitations. `models/litmus.rs` checks the first two.
//!
//! - Loom treats a `SeqCst` access as acquire and release. Here the execution order is the single
//!   total order, and a load never returns a value that this order forbids. So `SeqCst` accesses
//!   are checked as written, without substituting fences.
//! - Loom records only a location's last access. When a thread loads and then writes, its load
//!   overwrites the record of another thread's load, so loom never tries the opposite order.
//! - Loom does not detect a use after free. Here an access to a freed atomic fails the model.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release, SeqCst};

use loom::sync::atomic as raw;

use super::execution::{MAX_THREADS, is_single_threaded, thread_number};
use super::mmap_slice::Zeroable;
use super::weaken::effective_ordering;

pub(crate) type AtomicBool = Atomic<bool>;
pub(crate) type AtomicU32 = Atomic<u32>;
pub(crate) type AtomicU64 = Atomic<u64>;
pub(crate) type AtomicU128 = Atomic<u128>;
pub(crate) type AtomicUsize = Atomic<usize>;
pub(crate) type AtomicPtr<T> = Atomic<*mut T>;

thread_local! {
    /// The sequence number of the next write or fence. It is not reset between executions, so the
    /// fences of an earlier execution precede every write of this one.
    static STEP: Cell<u64> = const { Cell::new(0) };
    /// The step of each thread's latest `SeqCst` fence.
    static LAST_FENCE_STEPS: Cell<[u64; MAX_THREADS]> = const { Cell::new([0; MAX_THREADS]) };
}

fn next_step() -> u64 {
    STEP.replace(STEP.get() + 1)
}

#[track_caller]
pub(crate) fn fence(order: Ordering) {
    let order = effective_ordering(order);
    if order == SeqCst {
        let mut fence_steps = LAST_FENCE_STEPS.get();
        fence_steps[thread_number()] = next_step();
        LAST_FENCE_STEPS.set(fence_steps);
    }
    if order != Relaxed {
        raw::fence(order);
    }
}

struct WriteRecord {
    bits: u64,
    thread: usize,
    step: u64,
    order: Ordering,
}

impl WriteRecord {
    /// Whether the `SeqCst` total order forbids a load by thread `reader`, with ordering `load`, to
    /// return a value older than this write. Loom itself handles a fence on both threads.
    fn hides_older_writes(&self, reader: usize, load: Ordering) -> bool {
        let precedes_fence_of = |thread: usize| self.step < LAST_FENCE_STEPS.get()[thread];
        match (self.order, load) {
            (SeqCst, SeqCst) => true,
            (SeqCst, _) => precedes_fence_of(reader),
            (_, SeqCst) => precedes_fence_of(self.thread),
            _ => false,
        }
    }
}

pub(crate) struct Atomic<T> {
    bits: raw::AtomicU64,
    /// The writes since the first thread was spawned, oldest first.
    writes: RefCell<Vec<WriteRecord>>,
    /// The first thread to load since the last write.
    reader: Cell<Option<usize>>,
    /// Both `reader` and the next writer store to this, so that loom explores both orders.
    conflict: raw::AtomicBool,
    is_freed: bool,
    value_type: PhantomData<fn() -> T>,
}

// SAFETY: all of a model's threads run on one OS thread, and loom never switches between them while
// `writes` is borrowed.
unsafe impl<T> Sync for Atomic<T> {}

impl<T: Bits> Atomic<T> {
    pub(crate) fn new(value: T) -> Self {
        Self {
            bits: raw::AtomicU64::new(value.to_bits()),
            writes: RefCell::default(),
            reader: Cell::new(None),
            conflict: raw::AtomicBool::new(false),
            is_freed: false,
            value_type: PhantomData,
        }
    }

    #[track_caller]
    pub(crate) fn load(&self, order: Ordering) -> T {
        let order =
            Some(effective_ordering(order)).filter(|&order| order != AcqRel).unwrap_or(Acquire);
        let thread = thread_number();
        if !is_single_threaded() && self.reader.get().is_none_or(|reader| reader == thread) {
            self.reader.set(Some(thread));
            self.conflict.store(true, Relaxed);
        }
        let writes = || self.writes.borrow();
        let oldest = writes()
            .iter()
            .rposition(|w| w.thread != thread && w.hides_older_writes(thread, order));
        let is_allowed = |bits: &u64| {
            oldest.is_none_or(|oldest| writes()[oldest..].iter().any(|write| write.bits == *bits))
        };
        let has_multiple_candidates = oldest.is_none_or(|oldest| oldest + 1 < writes().len());
        let chosen = has_multiple_candidates.then(|| self.bits.load(order)).filter(is_allowed);
        self.finish_access(chosen.unwrap_or_else(|| self.load_newest(order)))
    }

    #[track_caller]
    pub(crate) fn store(&self, value: T, order: Ordering) {
        let order =
            Some(effective_ordering(order)).filter(|&order| order != AcqRel).unwrap_or(Release);
        let store = |bits: &raw::AtomicU64| {
            bits.store(value.to_bits(), order);
            0
        };
        self.modify(order, store, |_| Some(value.to_bits()));
    }

    #[track_caller]
    pub(crate) fn swap(&self, value: T, order: Ordering) -> T {
        let (new, order) = (value.to_bits(), effective_ordering(order));
        self.modify(order, |bits| bits.swap(new, order), |_| Some(new))
    }

    #[track_caller]
    pub(crate) fn compare_exchange(
        &self,
        current: T,
        new: T,
        success: Ordering,
        failure: Ordering,
    ) -> Result<T, T> {
        let (current, new) = (current.to_bits(), new.to_bits());
        let (success, failure) = (effective_ordering(success), effective_ordering(failure));
        let exchange = |bits: &raw::AtomicU64| {
            bits.compare_exchange(current, new, success, failure).unwrap_or_else(|found| found)
        };
        let found = self.modify(success, exchange, |found| (found == current).then_some(new));
        if found.to_bits() == current { Ok(found) } else { Err(found) }
    }

    #[track_caller]
    pub(crate) fn try_update(
        &self,
        success: Ordering,
        failure: Ordering,
        mut update: impl FnMut(T) -> Option<T>,
    ) -> Result<T, T> {
        let mut seen = self.load(failure);
        while let Some(new) = update(seen) {
            match self.compare_exchange(seen, new, success, failure) {
                Ok(old) => return Ok(old),
                Err(found) => seen = found,
            }
        }
        Err(seen)
    }

    /// Reads the newest value with a CAS that fails, which in loom never returns a stale value.
    fn load_newest(&self, order: Ordering) -> u64 {
        const UNUSED_VALUE: u64 = 0xA5A5_A5A5_A5A5_A5A5;
        self.bits
            .compare_exchange(UNUSED_VALUE, UNUSED_VALUE, order, order)
            .unwrap_or_else(|found| found)
    }

    /// Runs `access`, which returns the previous bits, and records the write. `written` maps those
    /// bits to the new ones, or to `None` if nothing was written.
    fn modify(
        &self,
        order: Ordering,
        access: impl FnOnce(&raw::AtomicU64) -> u64,
        written: impl FnOnce(u64) -> Option<u64>,
    ) -> T {
        let thread = thread_number();
        if self.reader.take().is_some_and(|reader| reader != thread) {
            self.conflict.store(true, Relaxed);
        }
        let found = access(&self.bits);
        if let Some(bits) = written(found).filter(|_| !is_single_threaded()) {
            self.writes.borrow_mut().push(WriteRecord { bits, thread, step: next_step(), order });
        }
        self.finish_access(found)
    }

    fn finish_access(&self, bits: u64) -> T {
        assert!(!self.is_freed, "an atomic was used after it was freed");
        T::from_bits(bits)
    }
}

macro_rules! impl_fetch_operations {
    ($($name:ident: $result:expr,)*) => {
        #[allow(dead_code, reason = "the library may use any of them")]
        impl<T: WordSized> Atomic<T> {$(
            #[track_caller]
            pub(crate) fn $name(&self, operand: T, order: Ordering) -> T {
                let (operand, order) = (operand.to_bits(), effective_ordering(order));
                let access = |bits: &raw::AtomicU64| bits.$name(operand, order);
                self.modify(order, access, |found| Some($result(found, operand)))
            }
        )*}
    };
}
impl_fetch_operations! {
    fetch_add: u64::wrapping_add,
    fetch_sub: u64::wrapping_sub,
    fetch_and: std::ops::BitAnd::bitand,
    fetch_or: std::ops::BitOr::bitor,
    fetch_max: u64::max,
    fetch_min: u64::min,
}

impl<T: Bits> Zeroable for Atomic<T> {
    fn zero() -> Self {
        Self::new(T::from_bits(0))
    }

    fn discard(&self) {
        self.store(T::from_bits(0), Relaxed);
    }

    fn free(&mut self) {
        self.bits.with_mut(|_| ());
        self.is_freed = true;
    }
}

/// A value that an [`Atomic`] can store as a `u64`.
pub(crate) trait Bits: Copy {
    fn to_bits(self) -> u64;
    fn from_bits(bits: u64) -> Self;
}

/// Loom has no 128-bit atomic, so each value is interned and its ID is stored. Zero has ID 0.
impl Bits for u128 {
    fn to_bits(self) -> u64 {
        INTERNED_U128.with_borrow_mut(|(values, ids)| {
            *ids.entry(self).or_insert_with(|| {
                values.push(self);
                values.len() as u64 - 1
            })
        })
    }

    fn from_bits(bits: u64) -> Self {
        INTERNED_U128.with_borrow(|(values, _)| values[bits as usize])
    }
}

thread_local! {
    static INTERNED_U128: RefCell<(Vec<u128>, HashMap<u128, u64>)> =
        RefCell::new((vec![0], HashMap::from([(0, 0)])));
}

/// An integer type for which `u64` arithmetic on its bits is correct.
pub(crate) trait WordSized: Bits {}
impl WordSized for u64 {}
impl WordSized for usize {}

macro_rules! impl_bits {
    ($($(<$param:ident>)? for $type:ty: $from:expr,)*) => {$(
        impl$(<$param>)? Bits for $type {
            fn to_bits(self) -> u64 {
                self as u64
            }

            fn from_bits(bits: u64) -> Self {
                $from(bits)
            }
        }
    )*};
}
impl_bits! {
    for bool: |bits| bits != 0,
    for u32: |bits| bits as u32,
    for u64: |bits| bits,
    for usize: |bits| bits as usize,
    <T> for *mut T: |bits| bits as *mut T,
}
