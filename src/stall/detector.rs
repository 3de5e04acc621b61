//! Turns the times at which one reader polls into its running time and its recovery time.

use std::ops::Range;

use super::constants::{
    MAX_PROBE_PERIOD, MAX_STALLS_PER_TIMEOUT, RECOVERY_FACTOR, STALL_THRESHOLD, resolve_max_hold,
};
use crate::util::Nanos;

/// The recent stalls of one reader.
///
/// The results depend on the timeout, so the detector keeps the stalls and computes on demand. One
/// detector then serves timers with any mix of timeouts.
#[derive(Debug, Default)]
pub(super) struct StallDetector {
    last_poll: Nanos,
    /// The stalls that can still affect some timeout, oldest first. There are typically about ten.
    stalls: Vec<Range<Nanos>>,
}

impl StallDetector {
    pub(crate) fn new(now: Nanos) -> Self {
        Self { last_poll: now, stalls: Vec::new() }
    }

    pub(super) fn last_poll(&self) -> Nanos {
        self.last_poll
    }

    /// Whether a stall ended within `STALL_THRESHOLD` of the last poll.
    pub(super) fn has_just_stalled(&self) -> bool {
        self.stalls.last().is_some_and(|stall| self.last_poll - stall.end < STALL_THRESHOLD)
    }

    /// Records a poll at `now`, and a stall if the previous poll was over `STALL_THRESHOLD` before.
    #[inline]
    pub(crate) fn record_poll(&mut self, now: Nanos) {
        if now - self.last_poll > STALL_THRESHOLD {
            self.record_stall(now);
        }
        self.record_idle(now);
    }

    /// Records that the reader was able to poll from its last poll up to `until`.
    #[inline]
    pub(super) fn record_idle(&mut self, until: Nanos) {
        self.last_poll = self.last_poll.max(until);
    }

    /// How long the reader has run since its first poll at or after `deadline`.
    pub(super) fn running_time(&self, deadline: Nanos, timeout: Nanos) -> Nanos {
        let stalls = self.stalls.iter().rev().take_while(|stall| stall.end > deadline);
        let excluded = stalls.map(|stall| match stall.start < deadline {
            true => stall.end - deadline,
            false => excluded_time(stall, timeout),
        });
        excluded.fold(self.last_poll - deadline, |running_time, excluded| running_time - excluded)
    }

    /// How much longer a timeout that expired at `deadline` may be deferred for this reader.
    pub(crate) fn remaining_budget(
        &self,
        deadline: Nanos,
        timeout: Nanos,
        max_hold: Option<Nanos>,
    ) -> Nanos {
        let budget = timeout.min(resolve_max_hold(max_hold, timeout));
        budget - self.running_time(deadline, timeout)
    }

    /// How much more running time the reader gets to clear the backlog of the stalls that began
    /// before `deadline`.
    pub(super) fn remaining_recovery(&self, deadline: Nanos, timeout: Nanos) -> Nanos {
        // A caller may poll its shard with a future time, which is not a stall.
        let now = self.last_poll.max(deadline);
        let (mut remaining, mut excluded) = (Nanos::ZERO, Nanos::ZERO);
        for stall in self.stalls.iter().rev() {
            if stall.start < deadline {
                let recovery = recovery_time(stall).min(timeout);
                remaining = remaining.max(recovery - (now - stall.end - excluded));
            }
            excluded = excluded + excluded_time(stall, timeout);
        }
        remaining
    }

    #[cold]
    fn record_stall(&mut self, now: Nanos) {
        // Remove the stalls that no longer affect any timeout. The last timeout that a stall
        // affects is the one equal to `recovery_time(stall)`. Once that timeout has used its
        // budget, so has every shorter timeout, and longer timeouts count the whole stall as
        // running time.
        for index in (0..self.stalls.len()).rev() {
            let stall = &self.stalls[index];
            if self.running_time(stall.end, recovery_time(stall)) >= recovery_time(stall) {
                self.stalls.remove(index);
            }
        }
        self.stalls.push(self.last_poll..now);
    }
}

fn recovery_time(stall: &Range<Nanos>) -> Nanos {
    (stall.end - stall.start) * RECOVERY_FACTOR
}

/// The part of `stall` that does not count as running time.
fn excluded_time(stall: &Range<Nanos>, timeout: Nanos) -> Nanos {
    stall.end - stall.start - Nanos(timeout.0.div_ceil(MAX_STALLS_PER_TIMEOUT))
}

/// Detects the stalls of an async executor from how late its tasks are woken.
///
/// A stall that ends just before a deadline does not make that timer late. So under tokio, all
/// timeouts share one detector, and a probe task adds a periodic wake-up.
#[derive(Debug)]
pub(crate) struct TaskDetector {
    detector: StallDetector,
    probe_period: Nanos,
    /// When the probe task is next due, or `Nanos::MAX` if there is none.
    next_probe: Nanos,
}

impl TaskDetector {
    pub(crate) fn new(now: Nanos) -> Self {
        let detector = StallDetector::new(now);
        Self { detector, probe_period: MAX_PROBE_PERIOD, next_probe: Nanos::MAX }
    }

    /// Makes the probe period short enough for `timeout`.
    #[cfg(feature = "tokio")]
    pub(crate) fn add_timeout(&mut self, timeout: Nanos) {
        use super::constants::{MIN_SAMPLE_PERIOD, PROBES_PER_TIMEOUT};
        let period = (timeout / PROBES_PER_TIMEOUT).max(MIN_SAMPLE_PERIOD);
        self.probe_period = self.probe_period.min(period);
    }

    /// Records that the probe task runs at `now`. Returns how long it should sleep.
    #[cfg(feature = "tokio")]
    pub(crate) fn record_probe(&mut self, now: Nanos) -> Nanos {
        self.record_wakeup(Nanos::MAX, now);
        self.next_probe = now + self.probe_period;
        self.probe_period
    }

    /// Records that a task whose timer was due at `expected` runs at `now`.
    pub(crate) fn record_wakeup(&mut self, expected: Nanos, now: Nanos) {
        let expected = expected.min(self.next_probe);
        let is_late = now - expected > STALL_THRESHOLD;
        // A stall may have begun at any time after the previous probe.
        let running_until = if is_late { expected - self.probe_period } else { now };
        self.detector.record_idle(running_until);
        self.detector.record_poll(now);
    }

    /// For a timeout that its task first saw expired at `expired_at`: how long to defer it for
    /// recovery, which may be zero. `None` if its budget is used up.
    pub(crate) fn remaining_deferral(
        &self,
        expired_at: Nanos,
        timeout: Nanos,
        max_hold: Option<Nanos>,
    ) -> Option<Nanos> {
        let budget = self.detector.remaining_budget(expired_at, timeout, max_hold);
        (budget > Nanos::ZERO)
            .then(|| self.detector.remaining_recovery(expired_at, timeout).min(budget))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLISECOND: Nanos = Nanos::from_millis(1);
    const SECOND: Nanos = Nanos::from_millis(1000);

    fn detector_with_polls(times: &[Nanos]) -> StallDetector {
        let mut detector = StallDetector::default();
        times.iter().for_each(|&time| detector.record_poll(time));
        detector
    }

    #[test]
    fn running_time_excludes_the_first_stall_and_caps_later_ones() {
        let detector = detector_with_polls(&[SECOND * 10, SECOND * 20, SECOND * 20 + MILLISECOND]);
        assert_eq!(detector.running_time(SECOND, SECOND * 4), SECOND + MILLISECOND);
        assert_eq!(detector.running_time(SECOND, SECOND * 60), SECOND * 10 + MILLISECOND);
        assert_eq!(detector.running_time(SECOND * 30, SECOND), Nanos::ZERO);
    }

    #[test]
    fn remaining_recovery_is_eight_stall_lengths_up_to_the_timeout() {
        let detector = detector_with_polls(&[SECOND]);
        assert_eq!(detector.remaining_recovery(Nanos(1), SECOND * 60), SECOND * 8);
        assert_eq!(detector.remaining_recovery(Nanos(1), SECOND * 3), SECOND * 3);
        assert_eq!(
            detector.remaining_recovery(Nanos::ZERO, SECOND * 3),
            Nanos::ZERO,
            "the stall began too late"
        );
        assert_eq!(
            detector_with_polls(&[STALL_THRESHOLD]).remaining_recovery(Nanos(1), SECOND),
            Nanos::ZERO
        );
    }

    #[test]
    fn record_stall_discards_only_stalls_that_change_no_decision() {
        for seed in 0..100 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut pruned, mut complete) = (StallDetector::default(), StallDetector::default());
            for _ in 0..300 {
                let now = pruned.last_poll + Nanos(rng.u64(..SECOND.0 * 10) >> rng.u32(..12));
                pruned.record_poll(now);
                if now - complete.last_poll > STALL_THRESHOLD {
                    complete.stalls.push(complete.last_poll..now);
                }
                complete.record_idle(now);

                let timeout = Nanos(rng.u64(MILLISECOND.0..SECOND.0 * 60));
                let deadline = now - Nanos(rng.u64(..4 * timeout.0));
                let [actual, expected] = [&pruned, &complete].map(|detector| {
                    let budget = detector.remaining_budget(deadline, timeout, None);
                    detector.remaining_recovery(deadline, timeout).min(budget)
                });
                assert_eq!(actual, expected, "seed {seed}");
                assert!(pruned.stalls.len() < 64);
            }
        }
    }
}
