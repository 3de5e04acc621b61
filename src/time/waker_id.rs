//! Recognises a waker without holding it, in nine bytes.

use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

/// The addresses of the vtables that have been seen: a hash set that only grows. Entry zero stays
/// empty. An entry never changes once set and publishes nothing else, so accesses are relaxed.
static VTABLES: [AtomicUsize; 256] = [const { AtomicUsize::new(0) }; 256];

/// How many entries are tried for a vtable, before its wakers go unrecognised.
const PROBES: usize = 4;

/// A waker's two pointers, as `Waker::will_wake` compares them. It means something only while that
/// waker lives, since its address may then be used again.
#[derive(Clone, Copy)]
pub(super) struct WakerId {
    pub(super) data: usize,
    /// An index into [`VTABLES`], which wakers of one executor share. Zero means unknown.
    pub(super) vtable: u8,
}

impl WakerId {
    /// Matches no waker.
    pub(super) const UNKNOWN: Self = Self { data: 0, vtable: 0 };

    #[inline]
    pub(super) fn of(waker: &Waker) -> Self {
        let address = vtable_address(waker);
        for probe in 0..PROBES {
            let vtable = ((address / size_of::<usize>() + probe) as u8).max(1);
            let entry = &VTABLES[usize::from(vtable)];
            if entry.load(Relaxed) == 0 {
                _ = entry.compare_exchange(0, address, Relaxed, Relaxed);
            }
            if entry.load(Relaxed) == address {
                return Self { data: waker.data().addr(), vtable };
            }
        }
        Self::UNKNOWN
    }

    #[inline]
    pub(super) fn is(self, waker: &Waker) -> bool {
        self.data == waker.data().addr()
            && VTABLES[usize::from(self.vtable)].load(Relaxed) == vtable_address(waker)
    }
}

#[inline]
fn vtable_address(waker: &Waker) -> usize {
    ptr::from_ref(waker.vtable()).addr()
}
