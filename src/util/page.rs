//! Pages of slots, the unit in which a wheel or a shard allocates and releases memory.

use std::ops::Range;

use super::units::Nanos;
pub(crate) use crate::sys::sync::sizes::PAGE_SLOTS;

/// The interval between scans for empty pages.
const SCAN_PERIOD: Nanos = Nanos::from_millis(2000);
/// The pages that a scan finds are all released within this time, however seldom the owner polls.
const RELEASE_TIME: Nanos = Nanos::from_millis(1000);

/// The index of the page that contains `slot`.
pub(crate) fn page_of(slot: u32) -> usize {
    slot as usize / PAGE_SLOTS
}

/// The slots of `page`.
pub(crate) fn slots_of(page: usize) -> Range<u32> {
    (page * PAGE_SLOTS) as u32..((page + 1) * PAGE_SLOTS) as u32
}

/// Spreads the release of empty pages over time, so that it causes no long pause after a spike.
#[derive(Default)]
pub(crate) struct PageReleaser {
    last_scan: Nanos,
    /// The number of pages that the last scan found.
    found_count: usize,
    /// Pages that were empty at the last scan. They may have been used since.
    queue: Vec<usize>,
}

impl PageReleaser {
    /// When [`Self::take_batch`] should next be called.
    pub(crate) fn due_at(&self) -> Nanos {
        if self.queue.is_empty() { self.last_scan + SCAN_PERIOD } else { Nanos::ZERO }
    }

    /// Returns the pages to release now. If none are queued, it first calls `scan_pages` to list the
    /// empty ones.
    pub(crate) fn take_batch(
        &mut self,
        now: Nanos,
        scan_pages: impl FnOnce() -> Vec<usize>,
    ) -> Vec<usize> {
        if self.queue.is_empty() {
            self.queue = scan_pages();
            (self.found_count, self.last_scan) = (self.queue.len(), now);
        }
        let time_left = RELEASE_TIME - (now - self.last_scan);
        let keep_count = self.found_count as u64 * time_left.0 / RELEASE_TIME.0;
        self.queue.split_off(self.queue.len().saturating_sub(1).min(keep_count as usize))
    }
}
