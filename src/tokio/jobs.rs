//! Async jobs: a [`Scheduler`] holds their timers, and a tokio runtime runs them.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use ::tokio::runtime::Handle;

use crate::error::ScheduleError;
use crate::key::Key;
use crate::scheduler::{Callback, FirstRun, Job, Repeat, Schedule, Scheduler};

/// Adds async jobs to a [`Scheduler`]. Each run is a task on one tokio runtime.
///
/// A run lasts until its future completes, so a repeating job never overlaps itself, and a fixed delay
/// counts from that completion. A cancel does not interrupt a run that has started. In other respects
/// the runtime acts as [an executor](Scheduler::spawn_on). Jobs use the scheduler's keys and clock, so
/// tests advance time with a [`ManualClock`](crate::ManualClock).
///
/// Every async job is boxed, so it [aborts](crate::guide::scheduler#running-out-of-memory) the process
/// if the heap is exhausted.
///
/// ```
/// use std::time::Duration;
/// use shardwheel::{Builder, Repeat, Scheduler, tokio::AsyncScheduler};
///
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// let engine = Scheduler::spawn(Builder::new())?;
/// let jobs = AsyncScheduler::new(engine.scheduler(), tokio::runtime::Handle::current());
///
/// let poll = jobs.repeat(Repeat::fixed_delay(Duration::from_secs(30)), |_, _| async {
///     tokio::task::yield_now().await;
/// })?;
/// assert!(jobs.scheduler().run_now(poll));
/// assert!(jobs.cancel_and_wait(poll).await);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct AsyncScheduler {
    scheduler: Scheduler,
    runtime: Handle,
}

impl AsyncScheduler {
    /// A handle whose jobs are timed by `scheduler`, and run on `runtime`.
    #[must_use]
    pub fn new(scheduler: &Scheduler, runtime: Handle) -> Self {
        Self { scheduler: scheduler.clone(), runtime }
    }

    /// The scheduler, which cancels and reschedules these jobs as it does any other.
    #[must_use]
    pub fn scheduler(&self) -> &Scheduler {
        &self.scheduler
    }

    /// As [`Scheduler::run_after`], and fails in the same cases.
    pub fn run_after(
        &self,
        delay: Duration,
        job: impl Future<Output = ()> + Send + 'static,
    ) -> Result<Key, ScheduleError<Job>> {
        self.insert_once(Schedule::once(FirstRun::After(delay)), job)
    }

    /// As [`Scheduler::run_at`], and fails in the same cases.
    pub fn run_at(
        &self,
        deadline: Instant,
        job: impl Future<Output = ()> + Send + 'static,
    ) -> Result<Key, ScheduleError<Job>> {
        self.insert_once(Schedule::once(FirstRun::At(deadline)), job)
    }

    /// As [`Scheduler::run_at_system_time`], and fails in the same cases.
    pub fn run_at_system_time(
        &self,
        time: impl Into<SystemTime>,
        job: impl Future<Output = ()> + Send + 'static,
    ) -> Result<Key, ScheduleError<Job>> {
        self.insert_once(Schedule::once_at_system_time(time.into()), job)
    }

    /// As [`Scheduler::repeat`], and fails in the same cases. `job` is called on the runtime, once
    /// for each run.
    pub fn repeat<F: Future<Output = ()> + Send + 'static>(
        &self,
        repeat: Repeat,
        mut job: impl FnMut(Scheduler, Key) -> F + Send + 'static,
    ) -> Result<Key, ScheduleError<Job>> {
        let scheduler = self.scheduler.with_fixed_route();
        self.insert(repeat.0, move |key| Some(job(scheduler.clone(), key)))
    }

    /// As [`Scheduler::cancel_and_wait`], without blocking the thread. The job is cancelled at the
    /// first poll, and stays cancelled if the future is then dropped.
    pub async fn cancel_and_wait(&self, key: Key) -> bool {
        self.scheduler.cancel_and_wait_async(key).await
    }

    fn insert_once(
        &self,
        schedule: Schedule,
        job: impl Future<Output = ()> + Send + 'static,
    ) -> Result<Key, ScheduleError<Job>> {
        let mut job = Some(job);
        self.insert(schedule, move |_| job.take())
    }

    /// Schedules a job that calls `make_future` on the runtime at the start of each run.
    fn insert<F: Future<Output = ()> + Send + 'static>(
        &self,
        schedule: Schedule,
        mut make_future: impl FnMut(Key) -> Option<F> + Send + 'static,
    ) -> Result<Key, ScheduleError<Job>> {
        let runtime = self.runtime.clone();
        let callback = Callback {
            call: Box::new(move |key| Some(Box::pin(make_future(key)?))),
            spawner: Some(Arc::new(move |task| drop(runtime.spawn(task)))),
        };
        self.scheduler.insert_boxed(schedule, callback)
    }
}
