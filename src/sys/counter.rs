//! The processor's cycle counter, which is cheaper to read than the clock.
//!
//! It is used only where it never stops, agrees between cores and has a fixed rate. Then a
//! small difference between two counts proves that little time has passed.

#![allow(unsafe_code)]

use std::num::NonZeroU64;
use std::time::Duration;

/// Checks whether a short, fixed window of time may have passed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CycleCounter {
    /// The window's length, in counter increments.
    window: NonZeroU64,
}

impl CycleCounter {
    /// Returns `None` if the machine has no counter whose resolution is finer than `window`.
    pub(crate) fn new(window: Duration) -> Option<Self> {
        Self::at_rate(arch::min_hertz()?, window)
    }

    fn at_rate(hertz: u64, window: Duration) -> Option<Self> {
        let counts = u64::try_from(u128::from(hertz) * window.as_nanos() / 1_000_000_000).ok()?;
        Some(Self { window: NonZeroU64::new(counts)? })
    }

    #[inline]
    pub(crate) fn read(self) -> u64 {
        arch::read()
    }

    /// If `true`, less than the window passed between the two counts.
    #[inline]
    pub(crate) fn within_window(self, earlier: u64, later: u64) -> bool {
        later.wrapping_sub(earlier) < self.window.get()
    }
}

#[cfg(all(target_os = "linux", target_arch = "x86_64", not(shardwheel_portable)))]
mod arch {
    use std::arch::x86_64::{__cpuid, _rdtsc};
    use std::time::{Duration, Instant};

    /// A lower bound on the rate of any fixed-rate time-stamp counter.
    const MIN_HERTZ: u64 = 600_000_000;
    /// How long one measurement of the rate takes.
    const SAMPLE_TIME: Duration = Duration::from_micros(10);
    /// Far more reads than a running clock needs for `SAMPLE_TIME`.
    const MAX_CLOCK_READS: usize = 100_000;
    /// Clocks that a hypervisor offers to its guests, each a scaled time-stamp counter.
    const PARAVIRTUAL_SOURCES: [&str; 3] = ["kvm-clock", "xen", "hyperv_clocksource_tsc_page"];

    pub(super) fn min_hertz() -> Option<u64> {
        let read_sources = |kind| {
            let directory = "/sys/devices/system/clocksource/clocksource0";
            std::fs::read_to_string(format!("{directory}/{kind}_clocksource")).ok()
        };
        let (current, available) = (read_sources("current")?, read_sources("available")?);
        if !is_trusted(current.trim(), &available, is_invariant) {
            return None;
        }
        Some(measure_hertz(Instant::now)?.min(measure_hertz(Instant::now)?).max(MIN_HERTZ))
    }

    /// The kernel does not expose the rate. Both counts lie between the two readings of the clock, so
    /// a pause can only make the result too low, which is safe. A suspend stops the clock and not
    /// the counter, so the caller takes the lower of two results.
    ///
    /// Returns `None` if the clock does not advance, as when a test has mocked it.
    pub(super) fn measure_hertz(read_clock: impl Fn() -> Instant) -> Option<u64> {
        let (start, first_count) = (read_clock(), read());
        (0..MAX_CLOCK_READS).find_map(|_| {
            let (counts, elapsed) = (read().saturating_sub(first_count), read_clock() - start);
            (elapsed >= SAMPLE_TIME).then(|| (counts as f64 / elapsed.as_secs_f64()) as u64)
        })
    }

    /// The kernel uses the counter as its clock source only where it is reliable. A guest may
    /// prefer its hypervisor's clock even so. In that case the processor must report a fixed rate,
    /// and the kernel must still offer `tsc`, which it withdraws if the cores disagree or the
    /// counter drifts.
    pub(super) fn is_trusted(current: &str, available: &str, is_invariant: fn() -> bool) -> bool {
        let is_offered = available.split_whitespace().any(|source| source == "tsc");
        current == "tsc" || (PARAVIRTUAL_SOURCES.contains(&current) && is_offered && is_invariant())
    }

    /// Whether the counter keeps one rate in every power state.
    fn is_invariant() -> bool {
        const HIGHEST_LEAF: u32 = 0x8000_0000;
        const POWER_LEAF: u32 = 0x8000_0007;
        const INVARIANT_TSC: u32 = 1 << 8;
        __cpuid(HIGHEST_LEAF).eax >= POWER_LEAF && __cpuid(POWER_LEAF).edx & INVARIANT_TSC != 0
    }

    #[inline]
    pub(super) fn read() -> u64 {
        // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
        unsafe { _rdtsc() }
    }
}

/// The architecture requires the virtual counter to be shared by all cores, always on and of a
/// fixed rate. Linux lets programs read it, and emulates the read on processors whose counter is
/// faulty.
#[cfg(all(target_os = "linux", target_arch = "aarch64", not(shardwheel_portable)))]
mod arch {
    use std::arch::asm;

    pub(super) fn min_hertz() -> Option<u64> {
        let hertz;
        // SAFETY: Linux lets programs read this register, and the read touches no memory.
        unsafe { asm!("mrs {}, cntfrq_el0", out(reg) hertz, options(nostack, preserves_flags)) };
        Some(hertz)
    }

    #[inline]
    pub(super) fn read() -> u64 {
        let count;
        // Without `isb`, the processor may read the counter speculatively, and so too early.
        // SAFETY: as above. Without `nomem`, the compiler does not reorder the read.
        unsafe {
            asm!("isb", "mrs {}, cntvct_el0", out(reg) count, options(nostack, preserves_flags))
        };
        count
    }
}

#[cfg(not(all(
    target_os = "linux",
    any(target_arch = "x86_64", target_arch = "aarch64"),
    not(shardwheel_portable)
)))]
mod arch {
    pub(super) fn min_hertz() -> Option<u64> {
        None
    }

    pub(super) fn read() -> u64 {
        0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn at_rate_scales_the_window_and_never_rounds_it_up() {
        let counter = |hertz| CycleCounter::at_rate(hertz, Duration::from_micros(6));
        for (hertz, counts) in
            [(1_000_000, 6), (19_200_000, 115), (1_000_000_000, 6000), (5_000_000_000, 30_000)]
        {
            let counter = counter(hertz).unwrap();
            assert!(counter.within_window(7, 7 + counts - 1));
            assert!(!counter.within_window(7, 7 + counts));
            assert!(!counter.within_window(7, 6), "a counter that went back proves nothing");
        }
        // Firmware that reports no rate, and a counter whose one step is longer than the window.
        assert!(counter(0).is_none() && counter(32_768).is_none());
    }

    #[test]
    #[cfg(all(target_os = "linux", target_arch = "x86_64", not(shardwheel_portable)))]
    fn is_trusted_requires_a_guest_counter_to_be_invariant_and_offered() {
        assert!(arch::is_trusted("tsc", "tsc hpet \n", || false));
        assert!(arch::is_trusted("kvm-clock", "kvm-clock tsc acpi_pm \n", || true));
        assert!(!arch::is_trusted("kvm-clock", "kvm-clock tsc acpi_pm \n", || false));
        assert!(!arch::is_trusted("kvm-clock", "kvm-clock tsc-early acpi_pm \n", || true));
        assert!(!arch::is_trusted("hpet", "tsc hpet \n", || true));
    }

    #[test]
    #[cfg(all(target_os = "linux", target_arch = "x86_64", not(shardwheel_portable)))]
    fn measure_hertz_returns_on_a_frozen_clock() {
        let frozen = std::time::Instant::now();
        assert_eq!(arch::measure_hertz(|| frozen), None);
        assert!(arch::measure_hertz(std::time::Instant::now).is_some());
    }

    #[test]
    #[cfg(all(target_os = "linux", target_arch = "aarch64", not(shardwheel_portable)))]
    fn new_accepts_the_virtual_counter() {
        assert!(CycleCounter::new(Duration::from_micros(6)).is_some());
    }
}
