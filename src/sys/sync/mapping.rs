//! Anonymous memory mappings on Unix.

#![allow(unsafe_code)]

use std::alloc::Layout;
use std::ops::Range;
use std::ptr::{self, NonNull};

const MIN_MAPPING_BYTES: usize = 32 * 1024;
const MIN_OS_PAGE_BYTES: usize = 4096;

/// Whether a block with this layout is mapped, and not taken from the allocator.
pub(super) fn should_map(layout: Layout) -> bool {
    layout.size() >= MIN_MAPPING_BYTES && layout.align() <= MIN_OS_PAGE_BYTES
}

pub(super) fn map(bytes: usize) -> Option<NonNull<u8>> {
    let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
    // SAFETY: a new anonymous mapping, placed by the kernel, touches no existing memory.
    let start = check_mapping(unsafe { libc::mmap(ptr::null_mut(), bytes, access, kind, -1, 0) })?;
    // With transparent huge pages, one touched word would cost 2 MiB, and the kernel would fill
    // discarded ranges in again. The advice stays with the block when it is remapped.
    #[cfg(target_os = "linux")]
    // SAFETY: this advice changes no contents.
    unsafe {
        libc::madvise(start.as_ptr().cast(), bytes, libc::MADV_NOHUGEPAGE);
    }
    Some(start)
}

/// # Safety
///
/// The block must come from [`map`] and never be used again.
pub(super) unsafe fn unmap(start: NonNull<u8>, bytes: usize) {
    // SAFETY: guaranteed by the caller.
    unsafe { libc::munmap(start.as_ptr().cast(), bytes) };
}

/// Lengthens a block with zeros, without copying it. A failed call leaves the block as it was.
///
/// # Safety
///
/// The block must come from [`map`] or from this function. If it moves, the old address is invalid.
#[cfg(target_os = "linux")]
pub(super) unsafe fn remap(start: NonNull<u8>, old: usize, new: usize) -> Option<NonNull<u8>> {
    // SAFETY: guaranteed by the caller.
    let moved = unsafe { libc::mremap(start.as_ptr().cast(), old, new, libc::MREMAP_MAYMOVE) };
    let moved = check_mapping(moved)?;
    // Under `mlockall` the kernel has filled the new part, most of which may never be used.
    // SAFETY: that part is in the block, and is zeros already.
    unsafe { discard(moved.as_ptr().add(old), new - old) };
    Some(moved)
}

fn check_mapping(start: *mut libc::c_void) -> Option<NonNull<u8>> {
    if start == libc::MAP_FAILED { None } else { NonNull::new(start.cast()) }
}

/// Releases the OS pages that lie wholly within the range. They stay mapped throughout.
///
/// # Safety
///
/// It must be sound for each of those pages to be zeroed, now or at any time before it is next
/// written: Linux reclaims the memory at once, and the other systems when they need it.
pub(super) unsafe fn discard(start: *mut u8, bytes: usize) {
    let os_page = os_page_size();
    let skipped = start.addr().next_multiple_of(os_page) - start.addr();
    let whole = bytes.saturating_sub(skipped) / os_page * os_page;
    if whole > 0 {
        // SAFETY: guaranteed by the caller.
        unsafe { release_os_pages(start.add(skipped), whole) }
    }
}

/// Discards `range` of `block`. The range may start or end inside an OS page, as it does where OS
/// pages are large. Its part of such a page is zeroed, and the page is released once the whole page
/// is zeros.
///
/// # Safety
///
/// The block must come from [`map`] and the caller must have exclusive access to it. Zeros must be
/// valid in `range`.
pub(super) unsafe fn discard_within(block: *mut [u8], range: Range<usize>) {
    // SAFETY: guaranteed by the caller.
    unsafe {
        let pages = clear_ends(block, range, os_page_size());
        discard(block.cast::<u8>().add(pages.start), pages.len());
    }
}

/// Zeroes the parts of `range` that fill no whole page. Returns the pages that can then be
/// released.
///
/// # Safety
///
/// The caller has exclusive access to the block, and zeros are valid in `range`.
unsafe fn clear_ends(block: *mut [u8], range: Range<usize>, os_page: usize) -> Range<usize> {
    let first = block.cast::<u8>();
    let clear = |page: usize| {
        let page_end = block.len().min(page + os_page);
        let (from, to) = (range.start.max(page), range.end.min(page_end));
        // SAFETY: all of this lies in the block. The bytes outside `range` may be padding, which
        // Rust must not read, so `memcmp` compares each byte with the next.
        unsafe {
            first.add(from).write_bytes(0, to - from);
            let (bytes, next) = (first.add(page), first.add(page + 1));
            libc::memcmp(bytes.cast(), next.cast(), page_end - page - 1) == 0
        }
    };
    if range.is_empty() {
        return 0..0;
    }
    let mut pages = range.start / os_page * os_page..range.end.next_multiple_of(os_page);
    let last = pages.end - os_page;
    if pages.start < range.start && !clear(pages.start) {
        pages.start += os_page;
    }
    if pages.end > range.end && !clear(last) {
        pages.end = last;
    }
    pages
}

/// # Safety
///
/// As for [`discard`], and the range is whole OS pages.
unsafe fn release_os_pages(start: *mut u8, bytes: usize) {
    // SAFETY: guaranteed by the caller.
    let advise = |advice| unsafe { libc::madvise(start.cast(), bytes, advice) };
    cfg_select! {
        target_os = "linux" => {
            /// For pages under `mlockall`, since Linux 5.18. They are locked again when next touched.
            const MADV_DONTNEED_LOCKED: libc::c_int = 24;
            if advise(libc::MADV_DONTNEED) != 0 {
                advise(MADV_DONTNEED_LOCKED);
            }
        }
        // On macOS and the BSDs, `MADV_DONTNEED` only makes pages the first to be swapped out.
        target_vendor = "apple" => _ = advise(libc::MADV_FREE_REUSABLE),
        any(
            target_os = "dragonfly",
            target_os = "freebsd",
            target_os = "netbsd",
            target_os = "openbsd"
        ) => _ = advise(libc::MADV_FREE),
        _ => _ = advise(libc::MADV_DONTNEED),
    }
}

fn os_page_size() -> usize {
    // SAFETY: `sysconf` only reads.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clear_ends_frees_every_os_page_and_preserves_adjacent_ranges() {
        const PARTS: usize = 11;
        let mut rng = fastrand::Rng::with_seed(1);
        for os_page in [4, 16, 64] {
            for part in [1, 8, 24, 32, 64, 96, 160] {
                let mut block = vec![1; PARTS * part];
                let mut expected = block.clone();
                let mut resident = vec![true; block.len().div_ceil(os_page)];
                let mut order = Vec::from_iter(0..PARTS);
                rng.shuffle(&mut order);
                for range in order.into_iter().map(|n| n * part..(n + 1) * part) {
                    expected[range.clone()].fill(0);
                    // SAFETY: the block is ours, and any byte may be zero.
                    let pages = unsafe { clear_ends(&raw mut block[..], range, os_page) };
                    for page in pages.step_by(os_page) {
                        block.iter_mut().skip(page).take(os_page).for_each(|byte| *byte = 0);
                        resident[page / os_page] = false;
                    }
                    assert_eq!(block, expected);
                }
                assert!(!resident.contains(&true), "parts of {part}, pages of {os_page}");
            }
        }
    }
}
