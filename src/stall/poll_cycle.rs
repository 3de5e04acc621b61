//! Derives the watermark of an event loop from the batches that its polls return.
//!
//! A poll that leaves spare capacity in its batch has returned all sources that were ready when it
//! began. A full batch proves nothing, and under overload every batch is full. But the kernel queues
//! sources in the order in which they become ready. So when a source appears a second time, all that
//! were queued at its first appearance have been returned. The polls in between are one *cycle*.

use super::constants::MAX_IDLE_LAG;
use crate::util::Nanos;

/// The maximum number of sources in `PollCycle::sample`.
const SAMPLE_SIZE: usize = 256;
/// An allowance for sockets that have no timer, such as those that are closed as soon as accepted.
const UNTIMED_SOCKETS: usize = 1024;

/// An event's token, and whether it is for reading, since kqueue queues reads and writes separately.
pub(crate) type EventSource = (usize, bool);

/// The watermark of one event loop.
#[derive(Default)]
pub(crate) struct PollCycle {
    /// All sources that were ready at this time have been returned.
    watermark: Nanos,
    /// Whether the loop reports its polls. A loop that sleeps by other means defers nothing.
    is_active: bool,
    /// When the first poll of the current cycle began.
    started_at: Option<Nanos>,
    /// The first `SAMPLE_SIZE` sources of the cycle, sorted.
    sample: Vec<EventSource>,
    event_count: usize,
    /// The total spare capacity of the cycle's batches.
    spare_capacity: usize,
    /// An upper bound on the number of sockets that the loop has had during the cycle.
    peak_socket_count: usize,
}

impl PollCycle {
    pub(crate) fn watermark(&self) -> Nanos {
        self.watermark
    }

    /// Whether input that arrived before `deadline` may still be unread.
    #[inline]
    pub(crate) fn is_behind(&self, deadline: Nanos) -> bool {
        self.is_active && self.watermark < deadline
    }

    /// Whether too little time has passed since the watermark for a backlog to have built up.
    pub(crate) fn is_caught_up(&self, now: Nanos) -> bool {
        now - self.watermark <= MAX_IDLE_LAG
    }

    /// Clears `is_active`, so that no timeout is deferred until the next poll is recorded. Returns
    /// its previous value.
    pub(crate) fn deactivate(&mut self) -> bool {
        std::mem::take(&mut self.is_active)
    }

    /// Records a poll that failed, and so returned no sources.
    pub(crate) fn record_failure(&mut self) {
        self.is_active = true;
    }

    /// Records a poll that began at `began`, and returned all sources that were ready.
    pub(crate) fn record_drained(&mut self, began: Nanos) {
        self.is_active = true;
        self.watermark = self.watermark.max(began);
        self.started_at = None;
    }

    /// Records a poll that began at `began`, and may have left sources in the kernel's queue.
    ///
    /// `spare_capacity` is non-zero only on Windows, where the events of closed sockets take up
    /// capacity without being returned. Each socket leaves at most one such event. So once a cycle's
    /// spare capacity exceeds its number of sockets, the queue has been empty at some point.
    pub(crate) fn record_batch(
        &mut self,
        began: Nanos,
        batch: impl Iterator<Item = EventSource> + Clone,
        spare_capacity: usize,
        timer_count: usize,
    ) {
        self.is_active = true;
        let socket_count = timer_count + UNTIMED_SOCKETS;
        self.peak_socket_count = self.peak_socket_count.max(socket_count);
        self.spare_capacity += spare_capacity;
        if let Some(started_at) = self.started_at {
            let has_repeat = batch.clone().any(|source| self.sample.binary_search(&source).is_ok());
            if has_repeat || self.spare_capacity > self.peak_socket_count {
                self.record_drained(started_at);
                self.peak_socket_count = socket_count;
            } else if self.event_count > 2 * self.peak_socket_count {
                // No source in `sample` has appeared again, so this cycle may never end. Start a
                // new cycle.
                self.started_at = None;
            }
        }
        if self.started_at.is_none() {
            (self.started_at, self.event_count, self.spare_capacity) = (Some(began), 0, 0);
            self.sample.clear();
        }
        self.event_count += batch.clone().count();
        if self.sample.len() < SAMPLE_SIZE {
            self.sample.extend(batch.take(SAMPLE_SIZE - self.sample.len()));
            self.sample.sort_unstable();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    fn record_reads(
        cycle: &mut PollCycle,
        began: u64,
        tokens: impl Iterator<Item = usize> + Clone,
    ) {
        cycle.record_batch(Nanos(began), tokens.map(|token| (token, true)), 0, 0);
    }

    #[test]
    fn record_batch_ends_the_cycle_when_a_source_repeats() {
        let mut cycle = PollCycle::default();
        record_reads(&mut cycle, 10, 0..4);
        cycle.record_batch(
            Nanos(20),
            [(4, true), (5, true), (6, true), (0, false)].into_iter(),
            0,
            0,
        );
        assert_eq!(cycle.watermark().0, 0);
        record_reads(&mut cycle, 30, [7, 8, 9, 1].into_iter());
        assert_eq!(cycle.watermark().0, 10);
        record_reads(&mut cycle, 40, 2..6);
        assert_eq!(cycle.watermark().0, 10, "these were first seen in the previous cycle");
        record_reads(&mut cycle, 50, 6..10);
        assert_eq!(cycle.watermark().0, 30);
    }

    #[test]
    fn record_batch_replaces_a_sample_of_sources_that_never_repeat() {
        let mut cycle = PollCycle::default();
        record_reads(&mut cycle, 1, 1000..2000);
        for began in 2..500 {
            record_reads(&mut cycle, began, 0..8);
            assert!(cycle.sample.len() <= SAMPLE_SIZE);
        }
        assert_eq!(cycle.watermark().0, 498);
    }

    #[test]
    fn record_batch_ignores_spare_capacity_that_closed_sockets_may_have_used() {
        const BATCH_SIZE: usize = 8;
        for closed_count in [0, 7, 8, 9, 1000, 5000] {
            let mut cycle = PollCycle::default();
            cycle.record_batch(Nanos(0), [].into_iter(), 0, closed_count + 1);
            let mut queue = VecDeque::from(vec![None; closed_count]);
            queue.push_back(Some((7, true)));
            cycle.started_at = None;
            let mut poll_count = 0;
            while cycle.watermark().0 == 0 {
                let batch: Vec<_> = queue.drain(..BATCH_SIZE.min(queue.len())).flatten().collect();
                poll_count += 1;
                let spare_capacity = BATCH_SIZE - batch.len();
                cycle.record_batch(Nanos(poll_count as u64), batch.into_iter(), spare_capacity, 1);
            }
            assert!(queue.is_empty(), "the live socket is behind {closed_count} closed ones");
            assert!(poll_count <= (closed_count + UNTIMED_SOCKETS) / BATCH_SIZE + 3);
        }
    }
}
