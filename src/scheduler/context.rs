//! The state that one shard's thread shares with [`Scheduler`](crate::Scheduler) handles and jobs.
//!
//! Any thread may call any method here, but only the shard's thread takes requests for extra runs.
//!
//! # Races
//!
//! - **A reschedule or a cancel against the end of a run.** The CAS in [`ShardContext::restore_job`]
//!   observes either, so the job keeps its new tick or ends.
//! - **`run_now` against a run.** The caller whose CAS sets `has_extra_run` pushes a request. The shard
//!   discards a request for a borrowed job, and `restore_job` then sees the flag and pushes another.
//! - **`run_now` against a park.** The caller pushes and then unparks. The shard announces its park
//!   and then checks the queue. The `SeqCst` fences in the shard's parker order both pairs of
//!   operations.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::running::{RunRegistry, run_as_job};
use super::schedule::{DeadlineSource, JobDeadline};
use super::storage::{JobCell, JobData, JobFlags};
use super::wall_clock::ClockJumpDetector;
use crate::key::{Key, ShardId};
use crate::shard::{Shared, ValueGuard};
use crate::sys::sync::AtomicUsize;
use crate::util::{Tick, catch_panic};

/// The earliest tick for a job that is overdue. `Tick::ZERO` would mark its timer as evicted.
pub(super) const EARLIEST_TICK: Tick = Tick(1);

/// Aligned so that the shard's writes for each job share no cache line with another shard's.
#[repr(align(128))]
pub(super) struct ShardContext {
    pub(super) shared: Arc<Shared<JobCell>>,
    pub(super) id: ShardId,
    pub(super) runs: RunRegistry,
    pub(super) extra_runs: ExtraRunQueue,
    pub(super) jump_detector: Arc<ClockJumpDetector>,
}

impl ShardContext {
    pub(super) fn new(shared: &Arc<Shared<JobCell>>, id: ShardId) -> Self {
        Self {
            shared: Arc::clone(shared),
            id,
            runs: RunRegistry::new(),
            extra_runs: ExtraRunQueue::new(),
            jump_detector: Arc::new(ClockJumpDetector::new()),
        }
    }

    /// Runs code of the job `key`. If it panics, this counts the panic and returns `None`.
    pub(super) fn run_user_code<R>(&self, key: Key, user_code: impl FnOnce() -> R) -> Option<R> {
        let result = run_as_job(key, || catch_panic(user_code));
        if result.is_none() {
            self.shared.counters(self.id).count_panic();
        }
        result
    }

    /// Reports a `deadline` that has just been armed to the jump detector, if it is an estimate.
    pub(super) fn record_deadline(&self, deadline: JobDeadline) {
        if deadline.reading.is_some_and(|reading| self.jump_detector.record_estimate(reading)) {
            self.shared.unpark(self.id);
        }
    }

    /// Asks the shard to dispatch the job `key`, whose `has_extra_run` flag is set.
    pub(super) fn request_extra_run(&self, key: Key) {
        if !self.shared.is_shard_stopped(self.id) {
            self.extra_runs.push(key);
            self.shared.unpark(self.id);
        }
    }

    /// Ends a borrow. The timer is armed for `next`, or ends if that is `None`, unless the job was
    /// rescheduled during the borrow. Returns the job's data if the timer has ended.
    pub(super) fn restore_job(
        &self,
        guard: ValueGuard<'_, JobCell>,
        next: Option<JobDeadline>,
    ) -> Option<JobData> {
        let key = guard.key();
        let mut needs_request = false;
        let ended_job = guard.restore_value(|state, min_tick| {
            let mut flags = JobFlags::from_state(state);
            // An overdue job runs immediately, but after the jobs of earlier ticks.
            let current_tick = (min_tick - 1).max(EARLIEST_TICK);
            let tick = if flags.is_rescheduled {
                state.tick
            } else if let Some(next) = next {
                flags.source = next.source;
                next.tick.max(current_tick)
            } else if flags.has_extra_run {
                // The schedule has no more runs, so the extra run becomes the job's last.
                flags.source = DeadlineSource::Override;
                flags.has_extra_run = false;
                current_tick
            } else {
                return None;
            };
            flags.is_rescheduled = false;
            needs_request = flags.has_extra_run;
            Some(state.with_tick(tick).with_tag(flags.to_tag()))
        });
        if let Some(next) = next {
            self.record_deadline(next);
        }
        if needs_request {
            self.request_extra_run(key);
        }
        ended_job
    }
}

/// The keys for which `run_now` has requested a run: a lock-free linked stack that is emptied whole.
///
/// The ABA problem is harmless, because `push` never dereferences `head`. Links are exposed addresses,
/// so that a link stays valid if its node was replaced by another at the same address.
pub(crate) struct ExtraRunQueue {
    /// The address of the newest request, or zero.
    head: AtomicUsize,
}

struct ExtraRunRequest {
    key: Key,
    /// The address of the previous request, or zero.
    next: AtomicUsize,
}

#[allow(unsafe_code)]
impl ExtraRunQueue {
    pub(crate) fn new() -> Self {
        Self { head: AtomicUsize::new(0) }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.head.load(Relaxed) == 0
    }

    pub(crate) fn push(&self, key: Key) {
        let request = Box::into_raw(Box::new(ExtraRunRequest { key, next: AtomicUsize::new(0) }));
        let link_to_head = |head| {
            // SAFETY: `request` is a live allocation, which only this thread can access until the
            // CAS succeeds.
            unsafe { &*request }.next.store(head, Relaxed);
            Some(request.expose_provenance())
        };
        // Release: pairs with the swap of `head` in `take_all`, which reads the request's fields.
        _ = self.head.try_update(Release, Relaxed, link_to_head);
    }

    /// Removes every request, and returns their keys with the newest first.
    pub(crate) fn take_all(&self) -> Vec<Key> {
        let mut keys = Vec::new();
        // Acquire: pairs with the CAS on `head` in `push`.
        let mut address = self.head.swap(0, Acquire);
        while address != 0 {
            // SAFETY: `push` exposed each nonzero link from `Box::into_raw`, and the swap has made this
            // thread the only owner of the list.
            let request: Box<ExtraRunRequest> =
                unsafe { Box::from_raw(ptr::with_exposed_provenance_mut(address)) };
            keys.push(request.key);
            address = request.next.load(Relaxed);
        }
        keys
    }
}

impl Drop for ExtraRunQueue {
    fn drop(&mut self) {
        self.take_all();
    }
}
