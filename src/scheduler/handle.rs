//! The public handle that schedules jobs, and the engine that owns the threads.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::context::ShardContext;
use super::dispatcher::Dispatcher;
use super::job::{Job, JobRun};
use super::running::RunRegistry;
use super::schedule::{Repeat, Schedule};
use super::storage::{BoxedJob, Callback, InlineClosure, JobBody, JobCell, JobData, JobFlags};
use super::wall_clock::read_system_time;
use crate::engine::{Builder, Threads, collect_with_capacity, handle_methods};
use crate::error::{BuildError, ScheduleError};
use crate::key::{Key, ShardId, Timer};
use crate::route::Route;
use crate::shard::{Shared, Tag};
use crate::util::Tick;

/// Runs closures later: once or repeatedly, after a delay or at a time of day. Clones share the
/// engine, and any thread or job may use them.
///
/// A [`Key`] identifies a job. It stays valid until the job's only run starts, its schedule ends, or
/// it is cancelled. Dropping the key does not cancel the job. See also the
/// [guide](crate::guide::scheduler).
///
/// ```
/// use std::time::Duration;
/// use shardwheel::{Builder, Repeat, Scheduler};
///
/// let secs = Duration::from_secs;
/// let engine = Scheduler::spawn(Builder::new())?;
/// let scheduler = engine.scheduler();
///
/// let reminder = scheduler.run_after(secs(600), || println!("still there?"))?;
/// let poll = scheduler.repeat(Repeat::fixed_rate(secs(30)), |_, _| println!("poll"))?;
///
/// assert!(scheduler.reschedule(reminder, secs(900)));
/// assert!(scheduler.cancel(poll));
/// assert_eq!(engine.shutdown().len(), 1);
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone)]
pub struct Scheduler {
    shared: Arc<Shared<JobCell>>,
    /// One for each shard, in order.
    contexts: Arc<[Arc<ShardContext>]>,
    /// The shard for new jobs, if `with_route` has selected one.
    route: Option<ShardId>,
}

impl Scheduler {
    /// Starts one thread for each shard, and runs the jobs on those threads. While a job runs, the
    /// other jobs of its shard wait.
    ///
    /// # Errors
    ///
    /// If a setting is out of range, or the operating system refuses a thread or memory.
    pub fn spawn(builder: Builder) -> Result<SchedulerEngine, BuildError> {
        SchedulerEngine::start(&builder, None::<fn(Job)>)
    }

    /// As [`spawn`](Self::spawn), but passes each due job to `executor`, which should send it to
    /// another thread to [`run`](Job::run). A slow job then delays no other job.
    ///
    /// ```
    /// use shardwheel::{Builder, Scheduler};
    ///
    /// let runtime = tokio::runtime::Runtime::new()?;
    /// let tokio = runtime.handle().clone();
    /// let engine = Scheduler::spawn_on(Builder::new(), move |job| {
    ///     tokio.spawn_blocking(|| job.run());
    /// })?;
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`spawn`](Self::spawn).
    pub fn spawn_on<E>(builder: Builder, executor: E) -> Result<SchedulerEngine, BuildError>
    where
        E: FnMut(Job) + Clone + Send + 'static,
    {
        SchedulerEngine::start(&builder, Some(executor))
    }

    /// Runs `job` once, `delay` from now. Jobs that one thread adds to a shard with the same `delay`
    /// run in that order.
    ///
    /// # Errors
    ///
    /// If the engine is full or stopped, the route names no shard, or the operating system refuses
    /// memory for more timers. The error contains the job.
    ///
    /// A `job` that captures more than three `usize`s is boxed. If that allocation fails, the process
    /// [aborts](crate::guide::scheduler#running-out-of-memory), as it does for `Box::new`.
    pub fn run_after(
        &self,
        delay: Duration,
        job: impl FnOnce() + Send + 'static,
    ) -> Result<Key, ScheduleError<Job>> {
        let tick = self.shared.tick_after(delay);
        self.insert(tick, Tag::NONE, JobBody::Inline(InlineClosure::new(job)))
    }

    /// Runs `job` once at `deadline`, or at the next tick if `deadline` has passed.
    ///
    /// # Errors
    ///
    /// As for [`run_after`](Self::run_after).
    pub fn run_at(
        &self,
        deadline: Instant,
        job: impl FnOnce() + Send + 'static,
    ) -> Result<Key, ScheduleError<Job>> {
        let tick = self.shared.scale.deadline_tick(deadline);
        self.insert(tick, Tag::NONE, JobBody::Inline(InlineClosure::new(job)))
    }

    /// Runs `job` once, when the system clock shows `time` or later.
    ///
    /// If that clock is set back, the job waits. If it is set forward, or the machine resumes from
    /// suspend, the job's deadline is corrected within a second.
    ///
    /// # Errors
    ///
    /// As for [`repeat`](Self::repeat).
    pub fn run_at_system_time(
        &self,
        time: impl Into<SystemTime>,
        job: impl FnOnce() + Send + 'static,
    ) -> Result<Key, ScheduleError<Job>> {
        let mut job = Some(job);
        let call = Box::new(move |_| {
            job.take()?();
            None
        });
        let schedule = Schedule::once_at_system_time(time.into());
        self.insert_boxed(schedule, Callback { call, spawner: None })
    }

    /// Runs `job` at the times that `repeat` gives, and never twice at once. `job` receives a handle
    /// that is routed to its shard, and its own key, so that it can cancel or reschedule itself. A
    /// panic in one run does not prevent the next.
    ///
    /// # Errors
    ///
    /// If the engine is full or stopped, the route names no shard, or the operating system refuses
    /// memory for more timers. The error contains the job.
    ///
    /// The job is always boxed. If that allocation fails, there is no error: the process
    /// [aborts](crate::guide::scheduler#running-out-of-memory), as it does for `Box::new`.
    pub fn repeat(
        &self,
        repeat: Repeat,
        mut job: impl FnMut(&Self, Key) + Send + 'static,
    ) -> Result<Key, ScheduleError<Job>> {
        let scheduler = self.with_fixed_route();
        let call = Box::new(move |key| {
            job(&scheduler, key);
            None
        });
        self.insert_boxed(repeat.0, Callback { call, spawner: None })
    }

    /// Runs a job as soon as its shard is free. Returns `false` if the job has ended or its only run
    /// has started.
    ///
    /// For a repeating job this is an extra run, which does not change its schedule, even if it is
    /// paused. If the job is running, the extra run follows. All calls made before the extra run is
    /// dispatched result in that one run.
    ///
    /// ```
    /// # use std::{sync::mpsc, time::Duration};
    /// # use shardwheel::{Builder, Repeat, Scheduler};
    /// # let engine = Scheduler::spawn(Builder::new())?;
    /// # let (scheduler, (done, backups)) = (engine.scheduler(), mpsc::channel());
    /// let daily = Repeat::fixed_rate(Duration::from_hours(24));
    /// let backup = scheduler.repeat(daily, move |_, _| _ = done.send("backed up"))?;
    ///
    /// assert!(scheduler.run_now(backup));
    /// assert_eq!(backups.recv(), Ok("backed up"));
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn run_now(&self, key: Key) -> bool {
        let mut needs_request = false;
        let is_pending = self.shared.update(key, |state, _| {
            let flags = JobFlags::from_state(state);
            needs_request = flags.repeats && !flags.has_extra_run;
            Some(if flags.repeats {
                state.with_tag(JobFlags { has_extra_run: true, ..flags }.to_tag())
            } else {
                JobFlags::mark_rescheduled(state.evicted())
            })
        });
        if is_pending && needs_request {
            self.contexts[key.shard().index()].request_extra_run(key);
        }
        is_pending
    }

    /// Sets the time of a job's next run to `delay` from now, which may be earlier or later than
    /// before. Returns `false` if the job has ended or its only run has started.
    ///
    /// A fixed rate continues from the new time. A job that uses the system clock ignores that clock
    /// for this one run. `Duration::MAX` pauses a job until it is rescheduled again.
    #[inline]
    pub fn reschedule(&self, key: Key, delay: Duration) -> bool {
        self.reschedule_to_tick(key, self.shared.tick_after(delay))
    }

    /// As [`reschedule`](Self::reschedule), but takes an absolute `deadline`.
    #[inline]
    pub fn reschedule_at(&self, key: Key, deadline: Instant) -> bool {
        self.reschedule_to_tick(key, self.shared.scale.deadline_tick(deadline))
    }

    /// Ends a job and drops its closure. Returns `false` if it has ended or its only run has started.
    ///
    /// It does not wait. If a repeating job is running, that run is its last, and the closure is
    /// dropped after it.
    #[inline]
    pub fn cancel(&self, key: Key) -> bool {
        self.shared.cancel(key).is_some()
    }

    /// As [`cancel`](Self::cancel), and then blocks until the job is not running. It also cancels a
    /// run that is still queued in your executor, even if that is the job's only run.
    ///
    /// A job that calls this does not wait for itself, or for a job that is waiting for it here.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use shardwheel::{Builder, Repeat, Scheduler};
    /// # let engine = Scheduler::spawn(Builder::new())?;
    /// # let scheduler = engine.scheduler();
    /// let flush = scheduler.repeat(Repeat::fixed_rate(Duration::from_secs(1)), |_, _| ())?;
    ///
    /// assert!(scheduler.cancel_and_wait(flush));
    /// // No flush is running, and none will: the file can be closed.
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn cancel_and_wait(&self, key: Key) -> bool {
        let was_pending = self.cancel(key);
        self.find_registry(key).is_some_and(|runs| runs.wait_blocking(key)) || was_pending
    }

    /// When a job next runs, rounded up to its tick. `None` if it has ended, or is running and has
    /// not been rescheduled. For a time of day this is an estimate.
    #[must_use]
    pub fn deadline(&self, key: Key) -> Option<Instant> {
        let state = self.shared.state(key).filter(|&state| !JobFlags::is_run_current(state))?;
        Some(self.shared.scale.instant(self.shared.due_tick(key.shard(), state)))
    }

    /// Returns a handle whose new jobs go to the shard that `route` selects. Without a route, each
    /// thread's jobs go to one shard, and threads are assigned to the shards round-robin.
    #[must_use]
    pub fn with_route(&self, route: impl Into<Route>) -> Self {
        Self { route: Some(self.shared.shard_of(route.into())), ..self.clone() }
    }

    handle_methods!("jobs", routed);

    /// The time of day on this engine's clock: the machine's, or a
    /// [`ManualClock`](crate::ManualClock)'s.
    #[must_use]
    pub fn system_time(&self) -> SystemTime {
        read_system_time(&self.shared.clock)
    }

    #[cfg(feature = "tokio")]
    pub(crate) async fn cancel_and_wait_async(&self, key: Key) -> bool {
        let was_pending = self.cancel(key);
        let Some(runs) = self.find_registry(key) else { return was_pending };
        runs.wait_async(key).await || was_pending
    }

    /// Returns a handle that, on any thread, uses the shard that `self` uses on the calling thread.
    pub(crate) fn with_fixed_route(&self) -> Self {
        self.with_route(self.target_shard())
    }

    /// Schedules a job that repeats, uses the system clock, or is async.
    pub(crate) fn insert_boxed(
        &self,
        mut schedule: Schedule,
        callback: Callback,
    ) -> Result<Key, ScheduleError<Job>> {
        let Some(deadline) = schedule.start(&self.shared) else { return Ok(Key::STALE) };
        let context = self.get_context(self.target_shard());
        let flags = JobFlags {
            source: deadline.source,
            repeats: schedule.repeats(),
            is_rescheduled: false,
            has_extra_run: false,
        };
        let _registration =
            schedule.uses_system_clock().then(|| context.jump_detector.register_job());
        let job = Box::new(BoxedJob { schedule, callback, _registration });
        let key = self.insert(deadline.tick, flags.to_tag(), JobBody::Boxed(job))?;
        context.record_deadline(deadline);
        Ok(key)
    }

    #[inline]
    fn insert(&self, tick: Tick, tag: Tag, body: JobBody) -> Result<Key, ScheduleError<Job>> {
        let result =
            self.shared.schedule(self.target_shard().into(), tick, tag, JobData::new(body));
        result.map_err(|error| error.map(|data| self.wrap_ended_job(Key::STALE, data)))
    }

    #[inline]
    fn reschedule_to_tick(&self, key: Key, tick: Tick) -> bool {
        self.shared.update(key, |state, min_tick| {
            state.reset_to(tick, min_tick).map(JobFlags::mark_rescheduled)
        })
    }

    /// The shard for new jobs.
    #[inline]
    fn target_shard(&self) -> ShardId {
        self.route.unwrap_or_else(|| self.shared.shard_of_this_thread())
    }

    /// The context of `shard`. If there is no such shard, the job is refused, and this returns the
    /// context of shard 0.
    fn get_context(&self, shard: ShardId) -> &Arc<ShardContext> {
        self.contexts.get(shard.index()).unwrap_or(&self.contexts[0])
    }

    /// The registry of the shard of `key`. `None` in a forked child, where no job is running.
    fn find_registry(&self, key: Key) -> Option<&RunRegistry> {
        let context = self.contexts.get(key.shard().index())?;
        (!self.shared.fork_guard.is_in_child()).then_some(&context.runs)
    }

    /// Wraps the data of a job that was refused, or that a shutdown returns.
    fn wrap_ended_job(&self, key: Key, data: JobData) -> Job {
        Job::new(self.get_context(key.shard()), key, JobRun::Last(data))
    }

    fn wrap_timer(&self, Timer { key, deadline, value }: Timer<JobData>) -> Timer<Job> {
        Timer { key, deadline, value: self.wrap_ended_job(key, value) }
    }
}

impl fmt::Debug for Scheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scheduler").field("len", &self.len()).finish_non_exhaustive()
    }
}

/// Owns the threads of a [`Scheduler`], as an [`Engine`](crate::Engine) does. Dropping it stops
/// them and drops the jobs.
#[must_use = "dropping the engine stops it"]
pub struct SchedulerEngine(Threads<Scheduler, JobCell>);

impl SchedulerEngine {
    fn start<E>(builder: &Builder, executor: Option<E>) -> Result<Self, BuildError>
    where
        E: FnMut(Job) + Clone + Send + 'static,
    {
        let make_handle = |shared: &Arc<Shared<JobCell>>| {
            let contexts = shared.shard_ids().map(|id| Arc::new(ShardContext::new(shared, id)));
            Ok(Scheduler { shared: Arc::clone(shared), contexts: contexts.collect(), route: None })
        };
        let make_worker = |scheduler: &Scheduler, shard| {
            (Dispatcher::new(scheduler.get_context(shard), executor.clone()), Dispatcher::dispatch)
        };
        Threads::spawn(builder, make_handle, make_worker).map(Self)
    }

    /// The handle for scheduling. Clone it for other threads.
    #[must_use]
    pub fn scheduler(&self) -> &Scheduler {
        &self.0.handle
    }

    /// Stops the engine, and returns the jobs that were waiting for a run, earliest first.
    ///
    /// It waits for jobs that are running on the shards' threads, unless it is itself called from
    /// a job or a handler. It neither waits for nor returns a job that your executor holds. If such a
    /// job repeats, it ends.
    pub fn shutdown(mut self) -> Vec<Timer<Job>> {
        let mut timers = collect_with_capacity(self.scheduler().len(), self.0.drain());
        timers.sort_unstable_by_key(|timer| (timer.deadline, timer.value.sequence));
        timers.into_iter().map(|timer| self.scheduler().wrap_timer(timer)).collect()
    }

    /// As [`shutdown`](Self::shutdown), but yields the jobs one at a time and in no particular order,
    /// so it allocates no memory for them. Dropping the iterator drops the remaining jobs.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # let engine = shardwheel::Scheduler::spawn(shardwheel::Builder::new())?;
    /// engine.scheduler().run_after(Duration::from_secs(60), || println!("flush"))?;
    /// for timer in engine.drain().filter(|timer| !timer.value.repeats()) {
    ///     timer.value.run();
    /// }
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn drain(mut self) -> impl Iterator<Item = Timer<Job>> {
        let scheduler = self.scheduler().clone();
        self.0.drain().map(move |timer| scheduler.wrap_timer(timer))
    }
}

impl fmt::Debug for SchedulerEngine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SchedulerEngine").field(self.scheduler()).finish()
    }
}
