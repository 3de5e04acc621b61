//! One run of a job, on the shard's thread, in an executor or in an async task.
//!
//! A [`Job`] owns the job's data, or the borrow of it, so no other thread can run the same job. Other
//! threads may still cancel or reschedule it. [`Job::confirm`] detects that before the user's code
//! starts, and the CAS that ends the borrow detects it afterwards.
//!
//! Dropping the `Job` completes the run, whether or not it started: it restores a borrowed value, and
//! then notifies the waiters. Panics in user code are caught, so they cannot prevent either step.

use std::fmt;
use std::future::poll_fn;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::Poll;
use std::time::{Instant, SystemTime};

use super::context::ShardContext;
use super::running::RunId;
use super::schedule::JobDeadline;
use super::storage::{BoxedJob, JobBody, JobCell, JobData, JobFlags, JobFuture, Spawner};
use crate::key::Key;
use crate::shard::ValueGuard;

/// A job for you to run. It is due and [passed to your executor](crate::Scheduler::spawn_on), or was
/// returned by a shutdown, or was refused.
///
/// Dropping it skips the run, which counts in the stats' `dropped_jobs` if it was due. A repeating
/// job that is still scheduled then continues as if it had run.
#[must_use = "a job does nothing unless it is run"]
pub struct Job {
    context: Arc<ShardContext>,
    key: Key,
    /// The mutex is never contended. It makes `ScheduleError<Job>` `Sync`, as errors should be.
    run: Mutex<JobRun>,
    /// The run's entry in the shard's registry, if it was passed to an executor.
    run_id: Option<RunId>,
    has_started: bool,
}

/// What the shard acquired from a job's timer.
#[derive(Default)]
pub(super) enum JobRun {
    /// Nothing: the shard lost a race, the job was not due, or the run has been consumed.
    #[default]
    Empty,
    /// The job was cancelled during a borrow, so its data must only be dropped.
    Cancelled(JobData),
    /// The timer has ended, and this is the job's last run.
    Last(JobData),
    /// Boxed to keep `Result<Key, ScheduleError<Job>>` small.
    Repeating(Box<RepeatingRun>),
}

/// A run of a repeating job, whose timer is still pending.
pub(super) struct RepeatingRun {
    pub(super) guard: ValueGuard<'static, JobCell>,
    pub(super) kind: RunKind,
    /// When the timer expired, or when an extra run was dispatched.
    pub(super) expired_at: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RunKind {
    /// A run of the job's schedule.
    Scheduled,
    /// A run that `run_now` requested, which does not advance the schedule.
    Extra,
    /// The closure is not called. The job only calculates its next deadline.
    Skipped,
}

impl Job {
    pub(super) fn new(context: &Arc<ShardContext>, key: Key, run: JobRun) -> Self {
        let (context, run) = (Arc::clone(context), Mutex::new(run));
        Self { context, key, run, run_id: None, has_started: false }
    }

    /// Runs the closure once, on this thread, or spawns an async job on its runtime. A panic in the
    /// job reaches the panic hook and is counted in the stats, but does not unwind into the caller.
    ///
    /// Nothing runs if the run was [cancelled](crate::guide::scheduler#cancelling-and-rescheduling)
    /// while it waited for the executor, or has become [too late](crate::Repeat::max_lateness).
    pub fn run(mut self) {
        match self.spawner().cloned() {
            Some(spawn) => spawn(Box::pin(self.run_async())),
            None => drop(self.start()),
        }
    }

    /// The key that the job was scheduled under. A refused job has a stale key.
    #[must_use]
    pub fn key(&self) -> Key {
        self.key
    }

    /// Whether the job came from [`Scheduler::repeat`](crate::Scheduler::repeat).
    #[must_use]
    pub fn repeats(&self) -> bool {
        let run = self.run.lock().unwrap_or_else(PoisonError::into_inner);
        run.as_boxed().is_some_and(|job| job.schedule.repeats())
    }

    /// The time of day that this run was scheduled for, if the job uses the system clock. `None` for
    /// an extra run.
    #[must_use]
    pub fn system_time(&self) -> Option<SystemTime> {
        match &*self.run.lock().unwrap_or_else(PoisonError::into_inner) {
            JobRun::Repeating(run) if run.kind == RunKind::Extra => None,
            run => run.as_boxed()?.schedule.system_time(),
        }
    }

    /// `Some` for an async job.
    pub(super) fn spawner(&mut self) -> Option<&Spawner> {
        get_run(&mut self.run).as_boxed()?.callback.spawner.as_ref()
    }

    /// Returns whether the closure should be called: the run is neither cancelled nor too late.
    pub(super) fn confirm(&mut self) -> bool {
        match get_run(&mut self.run) {
            JobRun::Empty | JobRun::Cancelled(_) => false,
            JobRun::Last(_) => true,
            JobRun::Repeating(run) => run.confirm(&self.context),
        }
    }

    /// Inserts the run in the shard's registry, before it is passed to an executor.
    pub(super) fn register(&mut self) {
        let repeats = matches!(get_run(&mut self.run), JobRun::Repeating(_));
        self.run_id = Some(self.context.runs.insert_run(self.key, repeats));
    }

    /// Marks the run as started and advances the schedule. Returns `false` if it must not run.
    fn try_claim(&mut self) -> bool {
        self.has_started = true;
        let is_claimed =
            (self.run_id.is_none() || self.context.runs.try_start_run(self.key)) && self.confirm();
        if is_claimed
            && let JobRun::Repeating(run) = get_run(&mut self.run)
            && run.kind == RunKind::Scheduled
        {
            run.guard.expect_boxed().schedule.consume_run(&self.context.shared);
        }
        is_claimed
    }

    /// Calls the closure. For an async job, it returns the future that completes the run.
    fn start(&mut self) -> Option<JobFuture> {
        if !self.try_claim() {
            return None;
        }
        let (context, key) = (&*self.context, self.key);
        let call = |job: &mut BoxedJob| context.run_user_code(key, || (job.callback.call)(key))?;
        let run = get_run(&mut self.run);
        if let JobRun::Repeating(run) = run {
            return call(run.guard.expect_boxed());
        }
        let JobRun::Last(data) = std::mem::take(run) else { return None };
        match data.body {
            JobBody::Inline(closure) => {
                context.run_user_code(key, || closure.call());
                None
            }
            JobBody::Boxed(mut job) => {
                let future = call(&mut job);
                context.run_user_code(key, || drop(job));
                future
            }
        }
    }

    /// The task of an async run. It drops the user's future before `self`, which completes the run.
    async fn run_async(mut self) {
        let Some(mut future) = self.start() else { return };
        poll_fn(|task_context| {
            let poll = self.context.run_user_code(self.key, || future.as_mut().poll(task_context));
            poll.unwrap_or(Poll::Ready(()))
        })
        .await;
        self.context.run_user_code(self.key, || drop(future));
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if self.run_id.is_some() && !self.has_started && self.try_claim() {
            self.context.shared.counters(self.context.id).count_dropped_job();
        }
        let ended_job = match std::mem::take(get_run(&mut self.run)) {
            JobRun::Empty => None,
            // A refused or returned job is the user's own value, so its destructor may unwind.
            JobRun::Last(_) if self.run_id.is_none() => None,
            JobRun::Last(data) | JobRun::Cancelled(data) => Some(data),
            JobRun::Repeating(run) => run.finish(&self.context),
        };
        if let Some(data) = ended_job {
            self.context.run_user_code(self.key, || drop(data));
        }
        if let Some(run_id) = self.run_id {
            self.context.runs.remove_run(self.key, run_id);
        }
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job")
            .field("key", &self.key)
            .field("repeats", &self.repeats())
            .field("system_time", &self.system_time())
            .finish()
    }
}

/// Accesses `Job::run` without locking, and without borrowing the job's other fields.
fn get_run(run: &mut Mutex<JobRun>) -> &mut JobRun {
    run.get_mut().unwrap_or_else(PoisonError::into_inner)
}

impl JobRun {
    fn as_boxed(&self) -> Option<&BoxedJob> {
        match self {
            Self::Empty | Self::Cancelled(_) => None,
            Self::Last(data) => data.as_boxed(),
            Self::Repeating(run) => run.guard.as_boxed(),
        }
    }
}

impl RepeatingRun {
    /// As [`Job::confirm`]. A run that is rejected becomes `Skipped`, so that it is counted only once.
    fn confirm(&mut self, context: &ShardContext) -> bool {
        let (key, shared) = (self.guard.key(), &*context.shared);
        let schedule = &mut self.guard.expect_boxed().schedule;
        let should_run = shared.state(key).is_some_and(|state| match self.kind {
            RunKind::Skipped => false,
            RunKind::Extra => true,
            RunKind::Scheduled if !JobFlags::is_run_current(state) => false,
            RunKind::Scheduled if !schedule.is_too_late(shared) => true,
            RunKind::Scheduled => {
                let is_due = context.run_user_code(key, || schedule.skip_late_runs(shared));
                if is_due != Some(true) {
                    shared.counters(context.id).count_dropped_job();
                }
                is_due == Some(true)
            }
        });
        if !should_run {
            self.kind = RunKind::Skipped;
        }
        should_run
    }

    /// Arms the timer for the next run. Returns the job's data if the timer has ended instead.
    fn finish(mut self, context: &ShardContext) -> Option<JobData> {
        let (key, shared) = (self.guard.key(), &*context.shared);
        let schedule = &mut self.guard.expect_boxed().schedule;
        let next = shared.state(key).and_then(|state| {
            let source = JobFlags::from_state(state).source;
            // An extra run does not change the timer's tick, unless that tick is an estimate. An
            // estimate is recalculated, because the scan after a clock jump skips borrowed timers.
            if self.kind == RunKind::Extra && !source.is_estimate() {
                return Some(JobDeadline { tick: state.tick, source, reading: None });
            }
            context.run_user_code(key, || schedule.next_deadline(shared, self.expired_at))?
        });
        context.restore_job(self.guard, next)
    }
}
