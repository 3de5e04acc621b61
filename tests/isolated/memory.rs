//! Memory is released under any kernel configuration, including huge pages and `mlockall`.
//! `.ci/cross` also runs the basic test with OS pages of 16 KiB and 64 KiB.
#![cfg(target_os = "linux")]

use std::ops::Range;
use std::{fs, io, ptr};

use crate::support::process::{resident_bytes, run_in_child_process};
use crate::support::{ShardedBackend, TimerBackend, WheelBackend, ms, secs};

const MIB: usize = 1 << 20;
/// Just above a power of two, where a doubling array has the most unused capacity.
const SPIKE_SIZE: usize = (1 << 21) + 50_000;

/// Fires `SPIKE_SIZE` timers and calls `after_expiry`. Asserts that 90% of the peak is released.
fn assert_memory_is_released<S: TimerBackend<u64>>(after_expiry: impl Fn()) {
    let mut backend = S::new();
    (0..100).for_each(|_| _ = backend.schedule_at_offset(ms(0), 0));
    backend.poll(ms(0));
    let before = resident_bytes();
    (0..SPIKE_SIZE as u64).for_each(|n| _ = backend.schedule_at_offset(ms(1000 + n % 1000), n));
    backend.poll(ms(500));
    let peak = resident_bytes() - before;
    let mut fired = 0;
    for now in (1000..9000).step_by(10) {
        fired += backend.poll(ms(now)).len();
    }
    after_expiry();
    let remaining_bytes = resident_bytes().saturating_sub(before);
    eprintln!("{remaining_bytes} of {peak} bytes are left");
    assert_eq!(fired, SPIKE_SIZE);
    assert!(peak >= 16 * SPIKE_SIZE && remaining_bytes <= peak / 10);
}

fn assert_wheel_and_shards_release_memory(after_expiry: impl Fn()) {
    assert_memory_is_released::<WheelBackend<_>>(&after_expiry);
    assert_memory_is_released::<ShardedBackend<_, 2>>(&after_expiry);
}

#[test]
fn memory_is_released_with_current_size_of_os_page() {
    run_in_child_process(|| assert_wheel_and_shards_release_memory(|| ()));
}

#[test]
fn memory_is_released_under_mlockall() {
    run_in_child_process(|| {
        if !can_lock_and_discard() {
            return eprintln!("skipped: needs Linux 5.18, and the right to lock much memory");
        }
        assert_wheel_and_shards_release_memory(|| ());
    });
}

#[test]
fn memory_stays_released_with_huge_pages_always_on() {
    run_in_child_process(|| {
        if let Some(huge_pages) = HugePages::for_later_mappings() {
            assert_wheel_and_shards_release_memory(|| huge_pages.collapse());
        }
    });
}

#[test]
fn memory_of_small_engine_stays_small_with_huge_pages_always_on() {
    run_in_child_process(|| {
        let Some(huge_pages) = HugePages::for_later_mappings() else { return };
        let before = resident_bytes();
        let engines = [(); 10].map(|()| {
            let mut engine = <ShardedBackend<u64, 2>>::new();
            (0..100).for_each(|n| _ = engine.schedule_at_offset(secs(n), n));
            assert_eq!(engine.poll(secs(49)).len(), 50);
            engine
        });
        huge_pages.collapse();
        let bytes_per_engine = (resident_bytes() - before) / engines.len();
        eprintln!("{bytes_per_engine} bytes for each engine of two shards");
        assert!(bytes_per_engine < MIB / 2);
    });
}

/// Locks all later mappings. Returns whether a large one can then be made, and discarded.
fn can_lock_and_discard() -> bool {
    const MADV_DONTNEED_LOCKED: libc::c_int = 24;
    // SAFETY: the call changes no contents.
    let locked = unsafe { libc::mlockall(libc::MCL_FUTURE) } == 0;
    let works = locked && is_madvise_supported(256 * MIB, MADV_DONTNEED_LOCKED);
    if !works {
        // SAFETY: as above.
        unsafe { libc::munlockall() };
    }
    works
}

fn is_madvise_supported(bytes: usize, advice: libc::c_int) -> bool {
    let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
    // SAFETY: the mapping is new, and nothing else uses it.
    unsafe {
        let start = libc::mmap(ptr::null_mut(), bytes, access, kind, -1, 0);
        if start == libc::MAP_FAILED {
            return false;
        }
        start.write_bytes(1, bytes);
        let worked = libc::madvise(start, bytes, advice) == 0;
        libc::munmap(start, bytes);
        worked
    }
}

/// Simulates `khugepaged` with transparent huge pages always on: collapses every 2 MiB range that
/// has a resident page, unless its mapping has opted out.
struct HugePages {
    existing_mappings: Vec<Range<usize>>,
}

impl HugePages {
    const SIZE: usize = 2 * MIB;
    const MADV_COLLAPSE: libc::c_int = 25;

    fn for_later_mappings() -> Option<Self> {
        if !is_madvise_supported(2 * Self::SIZE, Self::MADV_COLLAPSE) {
            eprintln!("skipped: no huge pages on request: {}", io::Error::last_os_error());
            return None;
        }
        Some(Self { existing_mappings: read_anonymous_mappings() })
    }

    fn collapse(&self) {
        let is_earlier =
            |start| self.existing_mappings.iter().any(|mapping| mapping.contains(&start));
        for mapping in read_anonymous_mappings() {
            let starts = mapping.start.next_multiple_of(Self::SIZE)..mapping.end;
            for start in starts.step_by(Self::SIZE).filter(|&start| !is_earlier(start)) {
                let start = ptr::without_provenance_mut(start);
                // SAFETY: this advice changes no contents.
                unsafe { libc::madvise(start, Self::SIZE, Self::MADV_COLLAPSE) };
            }
        }
    }
}

fn read_anonymous_mappings() -> Vec<Range<usize>> {
    let address = |hex| usize::from_str_radix(hex, 16).unwrap();
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let anonymous = maps.lines().filter_map(|line| line.trim().strip_suffix(" 00:00 0"));
    let ranges = anonymous.filter_map(|line| line.split_once(' ')?.0.split_once('-'));
    ranges.map(|(start, end)| address(start)..address(end)).collect()
}
