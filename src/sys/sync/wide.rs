//! The 128-bit atomic that holds a slot's state on x86-64.
//!
//! The baseline x86-64 target promises neither `cmpxchg16b` nor atomic 16-byte loads, so
//! portable-atomic picks its instructions at run time, behind a function pointer. That makes a
//! reset in a tight loop about 15% slower. Here the processor is checked once, when an engine is built.

#![allow(unsafe_code)]

use std::arch::asm;
use std::cell::UnsafeCell;
use std::sync::atomic::Ordering;

/// Every operation is sequentially consistent. Use it only if [`has_wide_atomics`].
#[repr(C, align(16))]
pub(crate) struct AtomicU128(UnsafeCell<u128>);

// SAFETY: every access is by an instruction that is atomic on x86-64.
unsafe impl Sync for AtomicU128 {}

/// Whether the processor has `cmpxchg16b`. Only the earliest x86-64 processors lack it.
pub(crate) fn has_wide_atomics() -> bool {
    std::is_x86_feature_detected!("cmpxchg16b")
}

impl AtomicU128 {
    /// Reads the low half, the high half, and the low half again until it has not changed.
    ///
    /// That is atomic unless the low half changes and changes back between the reads. In a slot's
    /// state that happens in two ways. The bucket position may revert, but only its one writer reads
    /// it. Or a page may open and close again, seconds apart, which zeroes the state. A reader that
    /// was paused through both could see a first-generation key as pending, but its CAS would fail.
    #[inline(always)]
    pub(crate) fn load(&self, _: Ordering) -> u128 {
        let (low, high): (u64, u64);
        // SAFETY: the pointer is valid, and aligned 8-byte loads are atomic. The compiler moves no
        // access across the block, and x86 keeps loads in order.
        unsafe {
            asm!(
                "2:",
                "mov {low}, [{address}]",
                "mov {high}, [{address} + 8]",
                "cmp {low}, [{address}]",
                "jne 2b",
                address = in(reg) self.0.get(),
                low = out(reg) low,
                high = out(reg) high,
                options(nostack),
            );
        }
        u128::from(high) << 64 | u128::from(low)
    }

    #[inline(always)]
    pub(crate) fn compare_exchange(
        &self,
        current: u128,
        new: u128,
        _: Ordering,
        _: Ordering,
    ) -> Result<u128, u128> {
        let (mut low, mut high) = (current as u64, (current >> 64) as u64);
        let swapped: u8;
        // SAFETY: the pointer is valid and aligned to 16 bytes, and the builder has checked for the
        // instruction, which is a full barrier. It takes the new low half in `rbx`, which LLVM
        // reserves, so `rsi` holds the old contents of `rbx` meanwhile.
        unsafe {
            asm!(
                "xchg rsi, rbx",
                "lock cmpxchg16b [rdi]",
                "sete cl",
                "mov rbx, rsi",
                in("rdi") self.0.get(),
                inout("rsi") new as u64 => _,
                in("rcx") (new >> 64) as u64,
                lateout("cl") swapped,
                inout("rax") low,
                inout("rdx") high,
                options(nostack),
            );
        }
        let found = u128::from(high) << 64 | u128::from(low);
        if swapped != 0 { Ok(found) } else { Err(found) }
    }

    pub(crate) fn store(&self, value: u128, order: Ordering) {
        let mut seen = 0;
        while let Err(found) = self.compare_exchange(seen, value, order, order) {
            seen = found;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::SeqCst;

    use super::*;

    #[test]
    fn operations_agree_with_portable_atomic() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (atomic, portable) = (AtomicU128(0.into()), portable_atomic::AtomicU128::new(0));
        for _ in 0..10_000 {
            let new = rng.u128(..);
            // Half the expected values differ from the actual one, in a single bit.
            let current = portable.load(SeqCst) ^ u128::from(rng.bool()) << rng.u32(..128);
            assert_eq!(
                atomic.compare_exchange(current, new, SeqCst, SeqCst),
                portable.compare_exchange(current, new, SeqCst, SeqCst)
            );
            if rng.bool() {
                atomic.store(!new, SeqCst);
                portable.store(!new, SeqCst);
            }
            assert_eq!(atomic.load(SeqCst), portable.load(SeqCst));
        }
    }

    #[test]
    fn load_and_compare_exchange_are_atomic_under_contention() {
        const INCREMENT: u128 = 1 << 64 | 1;
        const INCREMENTS_PER_THREAD: u128 = 200_000;
        let atomic = AtomicU128(0.into());
        let try_increment = || {
            let value = atomic.load(SeqCst);
            assert_eq!((value >> 64) as u64, value as u64, "torn read");
            atomic.compare_exchange(value, value + INCREMENT, SeqCst, SeqCst).is_ok()
        };
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..INCREMENTS_PER_THREAD).for_each(|_| while !try_increment() {}));
            }
        });
        assert_eq!(atomic.load(SeqCst), 4 * INCREMENTS_PER_THREAD * INCREMENT);
    }
}
