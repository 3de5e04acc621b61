//! A model of `MmapSlice`. It constructs each element, since zero bytes are invalid for loom's
//! types.
//!
//! Freeing counts as a write to each element, which loom checks against every earlier access. The
//! memory stays allocated until the execution ends, so that a later access fails the model too.

use std::mem::{self, MaybeUninit};
use std::ops::{Deref, DerefMut, Range};
use std::ptr::{self, NonNull};

use super::execution::defer_drop;

pub(crate) trait Zeroable: Sized {
    fn zero() -> Self;

    fn zeros(len: usize) -> Box<[Self]> {
        (0..len).map(|_| Self::zero()).collect()
    }

    fn discard(&self) {}

    fn free(&mut self) {}

    fn free_all(elements: &mut [Self]) {
        elements.iter_mut().for_each(Self::free);
    }
}

impl Zeroable for u32 {
    fn zero() -> Self {
        0
    }
}

impl Zeroable for u64 {
    fn zero() -> Self {
        0
    }
}

/// These are allocated in bulk as bucket reservations, so neither method iterates over them.
impl<T> Zeroable for MaybeUninit<T> {
    fn zero() -> Self {
        Self::uninit()
    }

    fn zeros(len: usize) -> Box<[Self]> {
        Box::new_uninit_slice(len)
    }

    fn free_all(_: &mut [Self]) {}
}

impl<E: Zeroable, const N: usize> Zeroable for [E; N] {
    fn zero() -> Self {
        std::array::from_fn(|_| E::zero())
    }

    fn discard(&self) {
        self.iter().for_each(E::discard);
    }

    fn free(&mut self) {
        E::free_all(self);
    }
}

macro_rules! zeroable {
    ($(#[$meta:meta])* $vis:vis struct $name:ident $(<$param:ident>)? {
        $($(#[$field_meta:meta])* $field_vis:vis $field:ident: $type:ty,)*
    }) => {
        $(#[$meta])* $vis struct $name $(<$param>)? {
            $($(#[$field_meta])* $field_vis $field: $type,)*
        }

        impl $(<$param>)? $crate::sys::sync::Zeroable for $name $(<$param>)?
        where $($type: $crate::sys::sync::Zeroable,)* {
            fn zero() -> Self {
                Self { $($field: $crate::sys::sync::Zeroable::zero(),)* }
            }

            fn discard(&self) {
                $($crate::sys::sync::Zeroable::discard(&self.$field);)*
            }

            fn free(&mut self) {
                $($crate::sys::sync::Zeroable::free(&mut self.$field);)*
            }
        }
    };
}
pub(crate) use zeroable;

pub(crate) struct UnsafeCell<T> {
    cell: loom::cell::UnsafeCell<T>,
    is_freed: bool,
}

impl<T> UnsafeCell<T> {
    #[track_caller]
    pub(crate) fn with_mut<R>(&self, access: impl FnOnce(*mut T) -> R) -> R {
        assert!(!self.is_freed, "a cell was used after it was freed");
        self.cell.with_mut(access)
    }
}

impl<T: Zeroable> Zeroable for UnsafeCell<T> {
    fn zero() -> Self {
        Self { cell: loom::cell::UnsafeCell::new(T::zero()), is_freed: false }
    }

    fn discard(&self) {
        self.with_mut(|_| ());
    }

    fn free(&mut self) {
        self.with_mut(|_| ());
        self.is_freed = true;
    }
}

pub(crate) const REMAPS: bool = false;

pub(crate) struct MmapSlice<E> {
    elements: NonNull<[E]>,
}

/// `free::<E>` as a function pointer, since `Drop` cannot have an `E: Zeroable` bound.
type FreeFn = unsafe fn(NonNull<u8>, usize);

// SAFETY: an `MmapSlice` owns its elements, as a `Box<[E]>` does.
unsafe impl<E: Send> Send for MmapSlice<E> {}
// SAFETY: a shared `MmapSlice` gives out only shared references to its elements.
unsafe impl<E: Sync> Sync for MmapSlice<E> {}

thread_local! {
    /// The address and `FreeFn` of each block that has not been freed.
    static LIVE_BLOCKS: std::cell::RefCell<Vec<(NonNull<u8>, FreeFn)>> = Default::default();
}

impl<E> MmapSlice<E> {
    pub(crate) const fn empty() -> Self {
        Self { elements: NonNull::slice_from_raw_parts(NonNull::dangling(), 0) }
    }

    pub(crate) fn new(len: usize) -> Option<Self>
    where
        E: Zeroable,
    {
        let block = Self { elements: NonNull::from(Box::leak(E::zeros(len))) };
        if size_of_val(&*block) > 0 {
            LIVE_BLOCKS.with_borrow_mut(|live| live.push((block.elements.cast(), free::<E>)));
        }
        Some(block)
    }

    pub(crate) fn grow(&mut self, len: usize) -> bool
    where
        E: Zeroable,
    {
        let mut grown = Self::new(len).expect("`MmapSlice::new` never fails under loom");
        grown[..self.len()].swap_with_slice(self);
        *self = grown;
        true
    }

    pub(crate) fn discard(&mut self, _: Range<usize>) {}

    pub(crate) fn into_raw(self) -> *mut E {
        mem::ManuallyDrop::new(self).elements.as_ptr().cast()
    }

    /// # Safety
    ///
    /// `start` must come from [`Self::into_raw`] on an `MmapSlice` of `len` elements, and be used once.
    pub(crate) unsafe fn from_raw(start: NonNull<E>, len: usize) -> Self {
        Self { elements: NonNull::slice_from_raw_parts(start, len) }
    }
}

impl<E> Deref for MmapSlice<E> {
    type Target = [E];

    fn deref(&self) -> &[E] {
        // SAFETY: `elements` is empty or a leaked box that `self` owns until it is dropped.
        unsafe { self.elements.as_ref() }
    }
}

impl<E> DerefMut for MmapSlice<E> {
    fn deref_mut(&mut self) -> &mut [E] {
        // SAFETY: as in `deref`, and `&mut self` excludes any other reference.
        unsafe { self.elements.as_mut() }
    }
}

impl<E> Drop for MmapSlice<E> {
    fn drop(&mut self) {
        if size_of_val(&**self) > 0 {
            let (start, free) = LIVE_BLOCKS.with_borrow_mut(|live| {
                let index = live.iter().position(|&(start, _)| start == self.elements.cast());
                live.swap_remove(index.expect("a block was freed twice"))
            });
            // SAFETY: `new` recorded `free` for this block's element type. The record has just been
            // removed, so the block is freed only once.
            unsafe { free(start, self.len()) };
        }
    }
}

/// # Safety
///
/// `start` and `len` must describe an `MmapSlice<E>` that has not been passed here before.
unsafe fn free<E: Zeroable>(start: NonNull<u8>, len: usize) {
    struct FreedBlock(NonNull<u8>, usize, FreeFn);

    impl Drop for FreedBlock {
        fn drop(&mut self) {
            // SAFETY: `self.2` is `deallocate` for this block's element type, and the execution has
            // ended, so no thread can access the block.
            unsafe { self.2(self.0, self.1) }
        }
    }

    unsafe fn deallocate<E>(start: NonNull<u8>, len: usize) {
        // SAFETY: `MmapSlice::new` leaked this box.
        drop(unsafe {
            Box::<[E]>::from_raw(ptr::slice_from_raw_parts_mut(start.as_ptr().cast(), len))
        });
    }

    // SAFETY: the caller guarantees `len` initialised elements at `start`, which it owns.
    E::free_all(unsafe { NonNull::slice_from_raw_parts(start.cast(), len).as_mut() });
    defer_drop(FreedBlock(start, len, deallocate::<E>));
}

/// Fails the model if an `MmapSlice` was never freed.
pub(super) fn assert_none_leaked() {
    assert!(LIVE_BLOCKS.with_borrow(Vec::is_empty), "an MmapSlice was never freed");
}

/// # Safety
///
/// The requirements are those of the library's `discard`. This model does not rely on them.
pub(crate) unsafe fn discard<E: Zeroable>(items: &[E]) {
    // The library's `discard` may leave any element unchanged, so this skips every second one.
    items.iter().step_by(2).for_each(E::discard);
}
