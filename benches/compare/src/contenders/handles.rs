//! An array of a contender's handles, pinned so that futures can be stored unboxed.
//!
//! The vector is allocated once and never grows. No `&mut` to a handle leaves this module unpinned.

use std::pin::Pin;

use crate::prefetch::prefetch;

pub struct HandleArray<H>(Vec<H>);

impl<H> HandleArray<H> {
    /// Creates `count` handles. `schedule` maps an index to a timer id and its handle, and `arm` is
    /// called once that handle is pinned.
    pub fn new(
        count: u32,
        mut schedule: impl FnMut(u64) -> (u64, H),
        arm: impl Fn(u64, Pin<&mut H>),
    ) -> Self {
        let mut handles = Self(Vec::with_capacity(count as usize));
        for index in 0..count {
            let (id, handle) = schedule(index.into());
            handles.0.push(handle);
            arm(id, handles.as_slice().get(index).1);
        }
        handles
    }

    pub fn as_slice(&mut self) -> HandleSlice<'_, H> {
        HandleSlice { first_id: 0, handles: &mut self.0 }
    }

    /// Splits the array into `count` slices of nearly equal length.
    pub fn split_evenly(&mut self, count: u32) -> Vec<HandleSlice<'_, H>> {
        let (mut first_id, mut rest) = (0, &mut self.0[..]);
        let slices = (1..=count as usize).rev().map(|left| {
            let handles = rest
                .split_off_mut(..rest.len() / left)
                .expect("the split length is at most rest.len()");
            let slice = HandleSlice { first_id, handles };
            first_id += u64::from(slice.len());
            slice
        });
        slices.collect()
    }
}

/// The contiguous range of handles that one thread uses.
pub struct HandleSlice<'a, H> {
    first_id: u64,
    handles: &'a mut [H],
}

impl<'a, H> HandleSlice<'a, H> {
    #[inline]
    pub fn len(&self) -> u32 {
        self.handles.len() as u32
    }

    /// The id and handle at `index`.
    #[inline]
    pub fn get(&mut self, index: u32) -> (u64, Pin<&mut H>) {
        // SAFETY: the handle stays in place until the vector drops it there; see the module docs.
        let handle = unsafe { Pin::new_unchecked(&mut self.handles[index as usize]) };
        (self.first_id + u64::from(index), handle)
    }

    /// Prefetches the handle at `index`.
    #[inline]
    pub fn prefetch(&self, index: u32) {
        prefetch(&self.handles[index as usize]);
    }

    pub fn into_pins(self) -> impl Iterator<Item = (u64, Pin<&'a mut H>)> {
        // SAFETY: as in `get`.
        let pins = self.handles.iter_mut().map(|handle| unsafe { Pin::new_unchecked(handle) });
        (self.first_id..).zip(pins)
    }
}
