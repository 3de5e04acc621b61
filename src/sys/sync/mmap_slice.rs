//! Zeroed memory that goes back to the operating system when it is dropped.
//!
//! Allocators tend to keep freed memory, so large blocks are mapped directly where the OS allows. A
//! mapped block also costs nothing until it is touched.

#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::{Deref, DerefMut, Range};
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};

#[cfg(all(unix, not(shardwheel_portable)))]
pub(super) use super::mapping;

/// A type that can be zero-initialized, and zeroed again later.
///
/// # Safety
///
/// All-zero bytes must be a valid value of the type, and so must any value with some fields zeroed.
pub(crate) unsafe trait Zeroable {}

macro_rules! zero_is_valid {
    ($($(<$param:ident>)? for $type:ty),*) => {$(
        // SAFETY: zero is a number, `false`, a null pointer or an uninitialised value.
        unsafe impl$(<$param>)? Zeroable for $type {}
    )*};
}
zero_is_valid!(for u32, for u64, for AtomicBool, for AtomicU32, for AtomicU64, for AtomicUsize);
zero_is_valid!(<T> for AtomicPtr<T>, <T> for MaybeUninit<T>, <T> for UnsafeCell<MaybeUninit<T>>);

// SAFETY: an array has no bytes but its elements'.
unsafe impl<E: Zeroable, const N: usize> Zeroable for [E; N] {}

/// Declares a struct and makes it [`Zeroable`], which compiles only if every field is.
macro_rules! zeroable {
    ($(#[$meta:meta])* $vis:vis struct $name:ident $(<$param:ident>)? {
        $($(#[$field_meta:meta])* $field_vis:vis $field:ident: $type:ty,)*
    }) => {
        $(#[$meta])* $vis struct $name $(<$param>)? {
            $($(#[$field_meta])* $field_vis $field: $type,)*
        }

        #[allow(unsafe_code)]
        // SAFETY: the bounds require zero to be valid for every field.
        unsafe impl $(<$param>)? $crate::sys::sync::Zeroable for $name $(<$param>)?
        where $($type: $crate::sys::sync::Zeroable,)* {}
    };
}
pub(crate) use zeroable;

/// [`std::cell::UnsafeCell`] with the interface through which loom tracks accesses.
pub(crate) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub(crate) fn with_mut<R>(&self, access: impl FnOnce(*mut T) -> R) -> R {
        access(self.0.get())
    }
}

/// Whether a large [`MmapSlice`] grows without being copied.
pub(crate) const REMAPS: bool = cfg!(all(target_os = "linux", not(shardwheel_portable)));

/// An owned slice that starts as zeros. Its elements are never dropped.
pub(crate) struct MmapSlice<E> {
    start: NonNull<E>,
    len: usize,
}

// SAFETY: an `MmapSlice` owns its elements, as a `Box<[E]>` does.
unsafe impl<E: Send> Send for MmapSlice<E> {}
// SAFETY: a shared `MmapSlice` gives out only shared references to its elements.
unsafe impl<E: Sync> Sync for MmapSlice<E> {}

impl<E> MmapSlice<E> {
    pub(crate) const fn empty() -> Self {
        Self { start: NonNull::dangling(), len: 0 }
    }

    /// Returns `None` if memory allocation fails.
    pub(crate) fn new(len: usize) -> Option<Self>
    where
        E: Zeroable,
    {
        let layout = Layout::array::<E>(len).ok()?;
        let start = if layout.size() == 0 {
            NonNull::dangling()
        } else if mapping::should_map(layout) {
            mapping::map(layout.size())?.cast()
        } else {
            // SAFETY: the size is not zero.
            NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?.cast()
        };
        Some(Self { start, len })
    }

    /// Lengthens the slice with zeros. Returns `false` if memory allocation fails.
    pub(crate) fn grow(&mut self, len: usize) -> bool
    where
        E: Zeroable,
    {
        assert!(len >= self.len);
        #[cfg(all(target_os = "linux", not(shardwheel_portable)))]
        if mapping::should_map(Layout::for_value(&**self)) {
            let (old, Ok(new)) = (size_of_val(&**self), Layout::array::<E>(len)) else {
                return false;
            };
            // SAFETY: `new` mapped this block, and the borrow is exclusive.
            let moved = unsafe { mapping::remap(self.start.cast(), old, new.size()) };
            let Some(start) = moved else { return false };
            (self.start, self.len) = (start.cast(), len);
            return true;
        }
        let Some(mut grown) = Self::new(len) else { return false };
        grown[..self.len].swap_with_slice(self);
        *self = grown;
        true
    }

    /// Releases the memory of `range` to the OS, where supported. Each element may then be zeroed,
    /// at any time until it is next written.
    pub(crate) fn discard(&mut self, range: Range<usize>)
    where
        E: Zeroable,
    {
        let layout = Layout::for_value(&**self);
        let bytes = size_of_val(&self[..range.start])..size_of_val(&self[..range.end]);
        if mapping::should_map(layout) {
            let block = ptr::slice_from_raw_parts_mut(self.start.as_ptr().cast(), layout.size());
            // SAFETY: `new` mapped this block, and the borrow is exclusive. Any part of a
            // `Zeroable` may be zeros.
            unsafe { mapping::discard_within(block, bytes) }
        }
    }

    pub(crate) fn into_raw(self) -> *mut E {
        ManuallyDrop::new(self).start.as_ptr()
    }

    /// # Safety
    ///
    /// `start` must come from [`Self::into_raw`] on an `MmapSlice` of `len` elements, and be used once.
    pub(crate) unsafe fn from_raw(start: NonNull<E>, len: usize) -> Self {
        Self { start, len }
    }
}

impl<E> Deref for MmapSlice<E> {
    type Target = [E];

    fn deref(&self) -> &[E] {
        // SAFETY: the slice owns `len` elements, which were valid from the start as zeros.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl<E> DerefMut for MmapSlice<E> {
    fn deref_mut(&mut self) -> &mut [E] {
        // SAFETY: as in `deref`, and the borrow is exclusive.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl<E> Drop for MmapSlice<E> {
    fn drop(&mut self) {
        let layout = Layout::array::<E>(self.len).expect("`new` made this layout");
        if mapping::should_map(layout) {
            // SAFETY: `new` mapped this block, and no borrow of it is left.
            unsafe { mapping::unmap(self.start.cast(), layout.size()) }
        } else if layout.size() != 0 {
            // SAFETY: `new` allocated this block with this layout, and no borrow of it is left.
            unsafe { alloc::dealloc(self.start.as_ptr().cast(), layout) }
        }
    }
}

/// Releases the memory of `items` to the OS, where supported. They stay mapped, so other threads
/// may keep reading and updating them.
///
/// # Safety
///
/// Each item may be zeroed, at any time until it is next written. So all must be atomics, or cells
/// that nobody is using.
pub(crate) unsafe fn discard<E: Zeroable>(items: &[E]) {
    // SAFETY: guaranteed by the caller.
    unsafe { mapping::discard(items.as_ptr().cast_mut().cast(), size_of_val(items)) }
}

/// Without a way to map memory, every block comes from the allocator. `--cfg shardwheel_portable`
/// picks this anywhere: to test it, and so that sanitizers can see the blocks.
#[cfg(any(not(unix), shardwheel_portable))]
pub(super) mod mapping {
    use super::{Layout, NonNull, Range};

    pub(crate) fn should_map(_: Layout) -> bool {
        false
    }

    pub(crate) fn map(_: usize) -> Option<NonNull<u8>> {
        None
    }

    pub(crate) unsafe fn unmap(_: NonNull<u8>, _: usize) {}

    pub(crate) unsafe fn discard(_: *mut u8, _: usize) {}

    pub(crate) unsafe fn discard_within(_: *mut [u8], _: Range<usize>) {}
}
