//! Wraps a layer, and defers its idle timeouts by the [`StallRule`]. Only the shard's owner uses it.
//!
//! The owner cannot detect a stall that occurs during one of its own sleeps. So a long sleep counts
//! as a stall, and the owner sleeps in steps short enough that their recovery ends before the next
//! deadline.

use std::sync::Arc;
use std::time::Duration;

use super::constants::{MIN_RETRY_PERIOD, MIN_SAMPLE_PERIOD, RECOVERY_FACTOR, STALL_THRESHOLD};
use super::queue::DeferredQueue;
use super::registry::Readers;
use super::rule::StallRule;
use crate::engine::{Builder, Layer};
use crate::shard::{Driver, Due, Shared};
use crate::util::Nanos;
use crate::wheel::buckets::MAX_DEFERRALS_PER_POLL;

pub(crate) struct StallMonitor<L> {
    pub(crate) layer: L,
    pub(crate) rule: StallRule,
    queue: DeferredQueue,
    /// `false` on a manual clock, whose jumps are not stalls of the owner.
    is_real_time: bool,
    /// The earliest time at which `pop_released` checks `queue` again. Set once the current run of
    /// deliveries has found no timer to release.
    next_release: Option<Nanos>,
    /// When the owner must call `pop` again, if the queue is not empty.
    next_retry: Nanos,
    /// During a deferral that the statistics report: the time up to which `held_nanos` includes it.
    counted_until: Option<Nanos>,
}

impl<L: Layer> Layer for StallMonitor<L> {
    type Storage = L::Storage;
    type Event = L::Event;
    const THREAD_NAME: &'static str = L::THREAD_NAME;

    #[inline]
    fn on_expire(
        &mut self,
        due: &mut Due<'_, L::Storage>,
        _: impl FnOnce(&mut Due<'_, L::Storage>, Nanos) -> bool,
    ) -> Option<L::Event> {
        self.layer.on_expire(due, |due, timeout| {
            let must_defer =
                !due.state().is_evicted() && self.rule.must_defer(due.due_at(), timeout);
            if must_defer && let Some(timer) = due.defer() {
                self.queue.push(timer, timeout);
            }
            must_defer
        })
    }

    /// First retries the deferred timers that the rule has released.
    #[inline]
    fn pop(&mut self, driver: &mut Driver<L::Storage>, now: Nanos) -> Option<L::Event> {
        if self.rule.registry.is_some() {
            self.record_poll(driver);
        }
        let released = if self.queue.is_empty() { None } else { self.pop_released(driver, now) };
        let event = released.or_else(|| driver.pop(now, |due| self.on_expire(due, |_, _| false)));
        if event.is_none() && (!self.queue.is_empty() || driver.counters().deferred.get() > 0) {
            self.finish_deliveries(driver);
        }
        event
    }

    /// For an owner that sleeps without polling any sockets.
    fn prepare_to_park(&mut self, driver: &mut Driver<L::Storage>, now: Nanos) -> Option<Duration> {
        if self.rule.poll_cycle.deactivate()
            && let Some(progress) = &self.rule.own_progress
        {
            progress.begin_wait(Nanos::ZERO);
        }
        self.prepare_to_poll(driver, now)
    }
}

impl<L: Layer> StallMonitor<L> {
    /// With no `registry`, only the owner's own mio loop can defer a timeout.
    pub(crate) fn new(
        layer: L,
        shared: &Shared<L::Storage>,
        builder: &Builder,
        registry: Option<&Arc<Readers>>,
    ) -> Self {
        let mut rule = StallRule::default();
        rule.max_hold = builder.configured_max_hold();
        rule.registry = registry.filter(|_| rule.max_hold != Some(Nanos::ZERO)).cloned();
        Self {
            layer,
            rule,
            queue: DeferredQueue::default(),
            is_real_time: shared.clock.manual().is_none(),
            next_release: None,
            next_retry: Nanos::ZERO,
            counted_until: None,
        }
    }

    /// As [`Driver::prepare_to_park`], for an owner that reports the poll to its `PollCycle`.
    pub(crate) fn prepare_to_poll(
        &mut self,
        driver: &mut Driver<L::Storage>,
        now: Nanos,
    ) -> Option<Duration> {
        if self.rule.registry.is_none() && self.queue.is_empty() || driver.is_stopped() {
            return driver.prepare_to_park(now);
        }
        self.record_poll(driver);
        let until_retry = (!self.queue.is_empty()).then(|| self.next_retry - now);
        if until_retry == Some(Nanos::ZERO) {
            return Some(Duration::ZERO);
        }
        let until_due = driver.prepare_to_park(now);
        until_retry
            .into_iter()
            .chain(self.sample_period(driver, now))
            .map(Duration::from)
            .chain(until_due)
            .min()
    }

    /// Records that the owner is running.
    pub(crate) fn record_poll(&mut self, driver: &Driver<L::Storage>) {
        let now = driver.shared().clock.upper_bound();
        if !self.is_real_time {
            self.rule.owner.record_idle(now);
        }
        self.rule.record_poll(now);
    }

    /// Returns the `Progress` in which the owner's loop publishes its activity, and registers it on
    /// the first call. Returns `None` if no other shard samples it.
    #[cfg(feature = "mio")]
    pub(crate) fn get_or_register_progress(
        &mut self,
        driver: &Driver<L::Storage>,
    ) -> Option<&super::reader::Progress> {
        let (is_sampled, now) =
            (driver.shared().shard_ids().len() > 1 && self.is_real_time, self.rule.now());
        let registry = self.rule.registry.as_ref().filter(|_| is_sampled)?;
        Some(self.rule.own_progress.get_or_insert_with(|| registry.add_thread(now)))
    }

    #[cold]
    fn pop_released(&mut self, driver: &mut Driver<L::Storage>, now: Nanos) -> Option<L::Event> {
        if let Some(event) = driver.pop_evicted(now, |due| self.on_expire(due, |_, _| false)) {
            return Some(event);
        }
        let (Self { rule, queue, next_release, .. }, scale) = (&mut *self, driver.shared().scale);
        if queue.peek_released().is_none() && next_release.is_none_or(|time| rule.now() >= time) {
            rule.sample_readers();
            queue.release(driver.len(), |tick, timeout| {
                rule.must_defer(scale.start_of(tick).unwrap_or_default(), timeout)
            });
            *next_release = queue.peek_released().is_none().then(|| rule.now() + MIN_RETRY_PERIOD);
        }
        (0..MAX_DEFERRALS_PER_POLL).find_map(|_| {
            let timer = self.queue.pop_released()?;
            driver.retry(timer, now, |due| self.on_expire(due, |_, _| false))
        })
    }

    /// Ends a run of deliveries: sets the time of the next retry, and updates the statistics.
    #[cold]
    fn finish_deliveries(&mut self, driver: &Driver<L::Storage>) {
        let (now, counters) = (self.rule.now(), driver.counters());
        let earliest =
            self.queue.earliest_tick().and_then(|tick| driver.shared().scale.start_of(tick));
        self.next_retry = match (earliest, self.next_release.take()) {
            // Most deferrals end within a millisecond. A longer deferral is retried less often.
            (Some(deadline), Some(_)) if !self.rule.poll_cycle.is_behind(deadline) => {
                now + ((now - deadline) / 8).clamp(MIN_RETRY_PERIOD, MIN_SAMPLE_PERIOD / 2)
            }
            _ => Nanos::ZERO,
        };
        counters.deferred.set(self.queue.len() as u64);
        counters.deferred_bytes.set(self.queue.bytes() as u64);
        // A busy reader defers most timeouts briefly, which the statistics do not count as a stall.
        let stalled_since = earliest.filter(|&deadline| now - deadline > STALL_THRESHOLD);
        if let Some(start) = self.counted_until.or(stalled_since) {
            counters.stalls.add(self.counted_until.is_none().into());
            counters.held_nanos.add((now - start).0);
            self.counted_until = stalled_since.map(|_| now);
        }
    }

    /// How long the owner may sleep before it samples the readers again.
    fn sample_period(&self, driver: &Driver<L::Storage>, now: Nanos) -> Option<Nanos> {
        let remaining = driver.shared().scale.start_of(driver.next_tick())? - now;
        let is_needed = remaining > MIN_SAMPLE_PERIOD
            && self.rule.registry.is_some()
            && self.is_real_time
            && driver.len() > 0;
        // One sleep, its recovery, and a margin for oversleeping fit before the deadline.
        is_needed.then(|| (remaining / (RECOVERY_FACTOR + 2)).max(MIN_SAMPLE_PERIOD))
    }
}

#[cfg(test)]
mod tests;
