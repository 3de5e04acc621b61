//! Decides whether one shard must defer a due idle timeout. Only the shard's owner uses it.
//!
//! The owner samples each reader whenever it wakes, and keeps a [`StallDetector`] for it. It keeps
//! one for itself too: if the owner was stalled, as by SIGSTOP, so was every reader, including those
//! that are not registered or that appear to be waiting.

use std::sync::Arc;

use super::constants::{MIN_SAMPLE_PERIOD, resolve_max_hold};
use super::detector::StallDetector;
use super::poll_cycle::PollCycle;
use super::reader::Progress;
use super::registry::{Readers, Source};
use crate::util::Nanos;

#[derive(Default)]
pub(crate) struct StallRule {
    pub(crate) max_hold: Option<Nanos>,
    /// The watermark of the owner's own mio loop.
    pub(crate) poll_cycle: PollCycle,
    /// `None` if the owner's loop is the only reader.
    pub(super) registry: Option<Arc<Readers>>,
    /// What the owner's loop publishes for the other shards.
    pub(super) own_progress: Option<Arc<Progress>>,
    pub(super) owner: StallDetector,
    readers: Vec<SampledReader>,
    next_reader_id: u64,
    sampled_at: Nanos,
}

struct SampledReader {
    source: Source,
    detector: StallDetector,
    watermark: Nanos,
}

impl StallRule {
    /// When the owner was last seen running.
    pub(super) fn now(&self) -> Nanos {
        self.owner.last_poll()
    }

    /// Records that the owner is running at `now`, and samples the readers if that is due.
    #[inline]
    pub(crate) fn record_poll(&mut self, now: Nanos) {
        self.owner.record_poll(now);
        if now - self.sampled_at >= MIN_SAMPLE_PERIOD / 2 {
            self.sample_readers();
        }
    }

    /// Whether an idle timeout of `timeout` that expired at `deadline` must not be delivered yet.
    #[inline]
    pub(crate) fn must_defer(&mut self, deadline: Nanos, timeout: Nanos) -> bool {
        let is_owner_behind = self.poll_cycle.is_behind(deadline)
            || self.registry.is_some()
                && self.owner.remaining_recovery(deadline, timeout) > Nanos::ZERO;
        is_owner_behind
            && self.owner.remaining_budget(deadline, timeout, self.max_hold) > Nanos::ZERO
            || self.registry.is_some() && self.is_any_reader_behind(deadline, timeout)
    }

    pub(super) fn sample_readers(&mut self) {
        let now = self.now();
        self.sampled_at = now;
        let Some(registry) = &self.registry else { return };
        let own_progress = self.own_progress.as_ref().map(Arc::as_ptr);
        for mut source in registry.list_new(&mut self.next_reader_id) {
            let is_own =
                matches!(&source, Source::Thread(other) if Some(other.as_ptr()) == own_progress);
            if !is_own && let Some(sample) = source.sample(now) {
                let detector = StallDetector::new(sample.poll_start);
                self.readers.push(SampledReader { source, detector, watermark: sample.watermark });
            }
        }
        // A reader that was stopped inside its wait appears idle until it is scheduled again.
        let follows_stall = self.owner.has_just_stalled();
        self.readers.retain_mut(|reader| {
            let Some(sample) = reader.source.sample(now) else { return false };
            reader.detector.record_poll(sample.poll_start);
            if follows_stall {
                reader.detector.record_poll(sample.poll_end);
            } else {
                reader.detector.record_idle(sample.poll_end);
                reader.watermark = reader.watermark.max(sample.watermark);
            }
            true
        });
    }

    fn is_any_reader_behind(&mut self, deadline: Nanos, timeout: Nanos) -> bool {
        if deadline > self.sampled_at {
            self.sample_readers();
        }
        let max_hold = resolve_max_hold(self.max_hold, timeout);
        let is_behind = |SampledReader { detector, watermark, .. }: &SampledReader| {
            (*watermark < deadline || detector.remaining_recovery(deadline, timeout) > Nanos::ZERO)
                && detector.running_time(deadline, timeout) < timeout
                // A reader that stays blocked defers timers only until `timeout + max_hold` after
                // its last poll, not again for each timer.
                && self.now() - detector.last_poll() < timeout + max_hold
        };
        self.readers.iter().any(is_behind) && self.owner.running_time(deadline, timeout) < max_hold
    }
}
