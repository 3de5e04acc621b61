//! A scheduler on a manual clock, and a log of when its jobs ran.

use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use shardwheel::{Builder, Job, Key, ManualClock, Repeat, Scheduler, SchedulerEngine};

use crate::support::{ms, secs};

/// Returns the system time `since_start` after a `Fixture`'s initial system time.
pub fn wall_time(since_start: Duration) -> SystemTime {
    SystemTime::UNIX_EPOCH + secs(1_800_000_000) + since_start
}

pub fn one_shard() -> Builder {
    Builder::new().shards(1)
}

pub struct Fixture {
    pub clock: ManualClock,
    pub start: Instant,
    pub scheduler: Scheduler,
    pub engine: SchedulerEngine,
}

impl Fixture {
    pub fn new() -> Self {
        Self::with_builder(one_shard())
    }

    pub fn with_builder(builder: Builder) -> Self {
        Self::from_spawner(|clock| Scheduler::spawn(builder.clock(clock)).unwrap())
    }

    /// Builds a fixture whose executor sends due jobs to the returned channel, for the test to run.
    pub fn with_queue() -> (Self, Receiver<Job>) {
        let (queue, due) = mpsc::channel();
        (Self::with_executor(move |job| drop(queue.send(job))), due)
    }

    pub fn with_executor(executor: impl FnMut(Job) + Clone + Send + 'static) -> Self {
        Self::from_spawner(|clock| Scheduler::spawn_on(one_shard().clock(clock), executor).unwrap())
    }

    fn from_spawner(spawn: impl FnOnce(ManualClock) -> SchedulerEngine) -> Self {
        let clock = ManualClock::new();
        clock.set_system_time(wall_time(Duration::ZERO));
        let engine = spawn(clock.clone());
        Self { start: clock.now(), clock, scheduler: engine.scheduler().clone(), engine }
    }

    /// Advances a millisecond at a time, until `millis` after the start.
    pub fn step_to_millis(&self, millis: u64) {
        while self.clock.now() < self.start + ms(millis) {
            self.clock.advance(ms(1));
        }
    }

    /// Advances `count` times by `step`.
    pub fn advance_steps(&self, count: u32, step: Duration) {
        (0..count).for_each(|_| self.clock.advance(step));
    }

    pub fn log(&self) -> RunLog {
        RunLog { clock: self.clock.clone(), start: self.start, runs: Arc::default() }
    }
}

/// When jobs ran, in milliseconds since the start.
#[derive(Clone)]
pub struct RunLog {
    clock: ManualClock,
    start: Instant,
    runs: Arc<Mutex<Vec<u64>>>,
}

impl RunLog {
    /// Records a run at the current time, and returns the number of runs so far.
    pub fn record_run(&self) -> usize {
        let mut runs = self.runs.lock().unwrap();
        runs.push((self.clock.now() - self.start).as_millis() as u64);
        runs.len()
    }

    pub fn one_shot_job(&self) -> impl FnOnce() + Send + use<> {
        let log = self.clone();
        move || _ = log.record_run()
    }

    pub fn repeating_job(&self) -> impl FnMut(&Scheduler, Key) + Send + use<> {
        self.repeating_job_then(|_, _, _| ())
    }

    /// `then` is also given the number of the run, from 1.
    pub fn repeating_job_then<F>(&self, mut then: F) -> impl FnMut(&Scheduler, Key) + Send + use<F>
    where
        F: FnMut(&Scheduler, Key, usize) + Send,
    {
        let log = self.clone();
        move |scheduler, key| then(scheduler, key, log.record_run())
    }

    pub fn runs(&self) -> Vec<u64> {
        self.runs.lock().unwrap().clone()
    }

    /// Returns the number of other clones of this log, such as those that job closures own.
    pub fn clone_count(&self) -> usize {
        Arc::strong_count(&self.runs) - 1
    }
}

pub const DAY: Duration = secs(86_400);

/// A calendar of each multiple of `period` since 1970. [`wall_time`] counts from a whole hour.
pub fn every(period: Duration) -> impl FnMut(SystemTime) -> Option<SystemTime> + Send {
    move |time| {
        let periods =
            time.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs() / period.as_secs();
        Some(SystemTime::UNIX_EPOCH + secs((periods + 1) * period.as_secs()))
    }
}

/// Returns a `Repeat::calendar` and a `Repeat::at_times`, each due every `period` from the
/// fixture's start.
pub fn periodic_calendar_and_list(period: Duration) -> [Repeat; 2] {
    let calendar = move |time: SystemTime| {
        let passed = time.duration_since(wall_time(Duration::ZERO)).unwrap_or_default();
        Some(wall_time(period * (1 + (passed.as_nanos() / period.as_nanos()) as u32)))
    };
    [Repeat::calendar(calendar), Repeat::at_times((1..).map(move |n| wall_time(period * n)))]
}
