//! The work of a shard's thread: it sorts the due jobs, and then acquires and dispatches each in order.
//!
//! Only that thread accesses the [`Dispatcher`], and only it borrows jobs. A job in `due_jobs` is
//! merely [deferred](Due::defer): its timer is still pending, so a cancel, a reschedule or a shutdown
//! can win the race against the CAS that acquires it.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use super::context::{EARLIEST_TICK, ShardContext};
use super::job::{Job, JobRun, RepeatingRun, RunKind};
use super::schedule::DeadlineSource;
use super::storage::{JobCell, JobFlags};
use super::wall_clock::{CHECK_PERIOD, ClockReading, read_system_time};
use crate::engine::Layer;
use crate::key::Key;
use crate::shard::{Driver, Due, ValueGuard};
use crate::util::{Nanos, Tick};
use crate::wheel::buckets::DeferredTimer;

/// The distance in `due_jobs` from the current job to the job that is prefetched.
const PREFETCH_DISTANCE: usize = 8;
/// The capacity to which `due_jobs` shrinks before a park.
const RETAINED_CAPACITY: usize = 16_384;

pub(super) struct Dispatcher<E> {
    context: Arc<ShardContext>,
    executor: Option<E>,
    /// The deferred timers with their sequence numbers. The last element runs first.
    due_jobs: Vec<(DeferredTimer, u64)>,
    /// The requests from `run_now`, which precede `due_jobs`. The last element runs first.
    extra_runs: Vec<Key>,
    last_clock_check: Nanos,
    next_clock_check: Nanos,
}

impl<E: FnMut(Job)> Dispatcher<E> {
    pub(super) fn new(context: &Arc<ShardContext>, executor: Option<E>) -> Self {
        Self {
            context: Arc::clone(context),
            executor,
            due_jobs: Vec::with_capacity(PREFETCH_DISTANCE),
            extra_runs: Vec::new(),
            last_clock_check: Nanos::ZERO,
            next_clock_check: Nanos::ZERO,
        }
    }

    /// Runs a job that `pop` returned, or passes it to its executor, and clears the current job.
    pub(super) fn dispatch(&mut self, (key, run): (Key, JobRun)) {
        let mut job = Job::new(&self.context, key, run);
        let is_async = job.spawner().is_some();
        if (is_async || self.executor.is_some()) && job.confirm() {
            job.register();
            self.context.runs.clear_current_job(key);
            match &mut self.executor {
                Some(executor) if !is_async => executor(job),
                _ => job.run(),
            }
            return;
        }
        // A rejected async run must not spawn a task. Dropping it arms the timer again.
        if is_async {
            drop(job);
        } else {
            job.run();
        }
        self.context.runs.clear_current_job(key);
    }

    /// Collects the jobs that are due at `now`. Returns `false` if there are none.
    fn collect_jobs(&mut self, driver: &mut Driver<JobCell>, now: Nanos) -> bool {
        if now >= self.next_clock_check {
            self.check_system_clock();
            self.last_clock_check = now;
            self.next_clock_check = now + CHECK_PERIOD.into();
        }
        self.extra_runs = self.context.extra_runs.take_all();
        let defer = |due: &mut Due<'_, JobCell>| Some((due.defer()?, due.storage().sequence()));
        // If `due_jobs` cannot grow, the jobs run in batches of its capacity.
        while self.due_jobs.try_reserve(1).is_ok()
            && let Some(job) = driver.pop(now, defer)
        {
            self.due_jobs.push(job);
        }
        self.due_jobs.sort_unstable_by_key(|&(timer, sequence)| Reverse((timer.tick, sequence)));
        !self.due_jobs.is_empty() || !self.extra_runs.is_empty()
    }

    /// Corrects the estimated ticks if the system clock has jumped since `last_clock_check`.
    fn check_system_clock(&self) {
        let ShardContext { shared, jump_detector, .. } = &*self.context;
        if !jump_detector.has_jobs() {
            return;
        }
        // A pause between these reads understates the offset, so it is never mistaken for a forward
        // jump.
        let wall = read_system_time(&shared.clock);
        let (reading, scale) =
            (ClockReading { wall, monotonic: shared.clock.exact() }, &shared.scale);
        if let Some(jump) = jump_detector.take_forward_jump(reading) {
            let Tick(jump_ticks) = scale.round_up(jump.into());
            let current_tick = scale.round_down(reading.monotonic);
            let max_tick = scale.round_down(Nanos::MAX);
            let new_tick = |tick: Tick| (tick.min(max_tick) - jump_ticks).max(current_tick);
            self.advance_deadlines(DeadlineSource::is_estimate, new_tick);
        }
        if jump_detector.take_backward_jump(reading).is_some() {
            // The jump may have directly followed the last check, so calendars resume from there.
            let tick = scale.round_down(self.last_clock_check);
            self.advance_deadlines(|source| source == DeadlineSource::Calendar, |_| tick);
        }
    }

    /// Sets the tick of each job for which `is_affected(source)` is `true` to `new_tick(tick)`, if
    /// that is earlier. It skips borrowed jobs, which are estimated again when they are restored.
    #[cold]
    fn advance_deadlines(
        &self,
        is_affected: impl Fn(DeadlineSource) -> bool,
        new_tick: impl Fn(Tick) -> Tick,
    ) {
        self.context.shared.update_all(self.context.id, |state, _| {
            let is_eligible = is_affected(JobFlags::from_state(state).source) && !state.is_borrowed;
            let tick = new_tick(state.tick).max(EARLIEST_TICK);
            (is_eligible && tick < state.tick).then(|| state.with_tick(tick))
        });
    }

    /// Borrows the job `key` for the run that `run_now` requested. If it is already borrowed,
    /// `restore_job` repeats the request.
    fn acquire_extra_run(&self, key: Key) -> JobRun {
        let shared = &self.context.shared;
        let has_cleared_flag = shared.update(key, |state, _| {
            let flags = JobFlags::from_state(state);
            let cleared_tag = JobFlags { has_extra_run: false, ..flags }.to_tag();
            (flags.has_extra_run && !state.is_borrowed).then(|| state.with_tag(cleared_tag))
        });
        // Only this thread borrows jobs, so the borrow fails only if the timer has ended.
        if has_cleared_flag && let Some(guard) = ValueGuard::borrow(shared, key) {
            shared.counters(self.context.id).count_delivery(Nanos::ZERO);
            let (guard, expired_at) = (guard.detach(), shared.clock.instant());
            return JobRun::Repeating(Box::new(RepeatingRun {
                guard,
                kind: RunKind::Extra,
                expired_at,
            }));
        }
        JobRun::Empty
    }

    /// Borrows a repeating job whose timer is due.
    fn acquire_repeating(&self, due: &mut Due<'_, JobCell>, source: DeadlineSource) -> JobRun {
        let Some(mut guard) = due.borrow_value() else { return JobRun::Empty };
        let (schedule, expired_at) = (&mut guard.expect_boxed().schedule, due.deadline());
        if source == DeadlineSource::Override {
            schedule.override_next_run(expired_at);
        }
        let mut kind = RunKind::Skipped;
        if schedule.is_due(&self.context.shared) {
            kind = RunKind::Scheduled;
            due.count_delivery();
        }
        JobRun::Repeating(Box::new(RepeatingRun { guard: guard.detach(), kind, expired_at }))
    }

    /// Ends the timer of a one-shot job if the system clock has reached its time, and otherwise
    /// estimates its tick again.
    fn acquire_at_system_time(&self, due: &mut Due<'_, JobCell>) -> JobRun {
        let Some(mut guard) = due.borrow_value() else { return JobRun::Empty };
        let (key, shared) = (guard.key(), &*self.context.shared);
        let schedule = &mut guard.expect_boxed().schedule;
        let (next, is_acquired) = if schedule.is_due(shared) {
            // The eviction decides the race with a reschedule, and `cancel` decides the race with a
            // cancel.
            let evict = |state, _| JobFlags::is_run_current(state).then(|| state.evicted());
            (None, shared.update(key, evict) && shared.cancel(key).is_some())
        } else {
            (schedule.next_deadline(shared, due.deadline()), false)
        };
        match self.context.restore_job(guard, next) {
            Some(data) if is_acquired => {
                due.count_delivery();
                JobRun::Last(data)
            }
            Some(data) => JobRun::Cancelled(data),
            None => JobRun::Empty,
        }
    }
}

impl<E: FnMut(Job)> Layer for Dispatcher<E> {
    type Storage = JobCell;
    /// Every `set_current_job` produces an event, even after a lost race, so that `dispatch` clears
    /// `current_job`.
    type Event = (Key, JobRun);
    const THREAD_NAME: &'static str = "sw-scheduler";

    fn pop(&mut self, driver: &mut Driver<JobCell>, now: Nanos) -> Option<Self::Event> {
        while !driver.is_stopped() {
            if let Some(key) = self.extra_runs.pop() {
                self.context.runs.set_current_job(key);
                return Some((key, self.acquire_extra_run(key)));
            }
            if let Some((timer, _)) = self.due_jobs.pop() {
                if let Some(&(upcoming, _)) = self.due_jobs.iter().nth_back(PREFETCH_DISTANCE) {
                    driver.prefetch(upcoming);
                }
                let event = driver.retry(timer, now, |due| self.on_expire(due, |_, _| false));
                if event.is_some() {
                    return event;
                }
            } else if !self.collect_jobs(driver, now) {
                break;
            }
        }
        None
    }

    fn on_expire(
        &mut self,
        due: &mut Due<'_, JobCell>,
        _: impl FnOnce(&mut Due<'_, JobCell>, Nanos) -> bool,
    ) -> Option<Self::Event> {
        let (key, flags) = (due.key(), JobFlags::from_state(due.state()));
        self.context.runs.set_current_job(key);
        let run = if flags.repeats {
            self.acquire_repeating(due, flags.source)
        } else if flags.source.is_estimate() {
            self.acquire_at_system_time(due)
        } else {
            due.deliver().map_or(JobRun::Empty, |timer| JobRun::Last(timer.value))
        };
        Some((key, run))
    }

    fn prepare_to_park(&mut self, driver: &mut Driver<JobCell>, now: Nanos) -> Option<Duration> {
        // Check the system clock at the next wake-up, whatever causes it.
        self.next_clock_check = Nanos::ZERO;
        self.due_jobs.shrink_to(RETAINED_CAPACITY);
        let timeout = driver.prepare_to_park(now);
        // A request that was pushed before the park was announced did not unpark this thread.
        if !self.context.extra_runs.is_empty() {
            Some(Duration::ZERO)
        } else if self.context.jump_detector.prepare_to_park() {
            Some(timeout.map_or(CHECK_PERIOD, |timeout| timeout.min(CHECK_PERIOD)))
        } else {
            timeout
        }
    }
}
