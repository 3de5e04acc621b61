//! When a job runs: the user's [`Repeat`], and the [`Schedule`] that calculates each next run.
//!
//! A schedule is part of its timer's value, so only the thread that has acquired the job accesses it.

use std::fmt;
use std::time::{Duration, Instant, SystemTime};

use super::wall_clock::{ClockOffset, ClockReading, read_system_time};
use crate::shard::Shared;
use crate::util::{MissedTickBehavior, Tick, after, missed_tick_tolerance};

/// The maximum number of a list's past times that are skipped before the shard's other jobs may
/// run.
const MAX_SKIPS: usize = 1024;
/// If the system clock is set back by at most this duration, a calendar repeats no run.
const SMALL_JUMP: Duration = Duration::from_secs(60);
/// If the system clock is set back by at most this duration, a calendar does not repeat its last
/// run. A nightly job therefore still runs once a night.
const MEDIUM_JUMP: Duration = Duration::from_hours(3);
/// The delay before a calendar is called again, if it returned a time that was not later than its
/// argument.
const CALENDAR_RETRY_DELAY: Duration = Duration::from_secs(1);

/// When a job repeats, for [`Scheduler::repeat`](crate::Scheduler::repeat).
///
/// ```
/// use std::time::Duration;
/// use shardwheel::{MissedTickBehavior, Repeat};
///
/// // Now, and then 20 times a second, including any runs that a stall has delayed.
/// let game_loop = Repeat::fixed_rate(Duration::from_millis(50))
///     .first_after(Duration::ZERO)
///     .on_missed(MissedTickBehavior::Burst);
/// ```
#[must_use]
pub struct Repeat(pub(crate) Schedule);

impl Repeat {
    /// Runs one `period` from now, and then every `period` without drift: run `n` is due `n` periods
    /// after the start, however long the runs take. A zero `period` means once every tick.
    pub fn fixed_rate(period: Duration) -> Self {
        Self(Schedule::new(Recurrence::FixedRate(period)))
    }

    /// Runs `delay` from now, and then `delay` after each run has ended.
    pub fn fixed_delay(delay: Duration) -> Self {
        Self(Schedule::new(Recurrence::FixedDelay(delay)))
    }

    /// Runs at times of day. `next_after` receives a time, and returns the job's first time after it.
    ///
    /// It is called with the current time when the job is scheduled, after each run, and when the
    /// system clock is set back. So a clock jump of any size costs one or two calls. The
    /// [guide](crate::guide::scheduler#times-of-day) says which runs happen after a jump, and has a
    /// cron example.
    ///
    /// The job ends when `next_after` returns `None` or panics. If there is no first time, the job's
    /// key is stale from the start. A result that is not later than the argument is ignored, and
    /// `next_after` is called again after one second.
    ///
    /// ```
    /// use std::time::{Duration, UNIX_EPOCH};
    ///
    /// let on_the_hour = shardwheel::Repeat::calendar(|time| {
    ///     let hours = time.duration_since(UNIX_EPOCH).ok()?.as_secs() / 3600;
    ///     Some(UNIX_EPOCH + Duration::from_hours(hours + 1))
    /// });
    /// ```
    pub fn calendar(
        next_after: impl FnMut(SystemTime) -> Option<SystemTime> + Send + 'static,
    ) -> Self {
        Self(Schedule::new(Recurrence::Calendar(Calendar {
            next_after: Box::new(next_after),
            max_offset: ClockOffset::MIN,
            covered_until: None,
            last_run: None,
        })))
    }

    /// Runs at each time of day in `times`. For an endless rule, use [`calendar`](Self::calendar): an
    /// iterator must be advanced through every time that the clock jumps over, and cannot go back.
    ///
    /// The first time is read when the job is scheduled, and each later one after a run. A time that
    /// is not later than the previous one is skipped. The job ends when the iterator ends or panics.
    /// If `times` is empty, the job's key is stale from the start.
    pub fn at_times<I>(times: I) -> Self
    where
        I: IntoIterator<Item: Into<SystemTime>, IntoIter: Send + 'static>,
    {
        // `Iterator::map` would require the item type to be `'static`.
        let mut times = times.into_iter();
        let next_time = Box::new(move || times.next().map(Into::into));
        Self(Schedule::new(Recurrence::List { next_time, last_skipped: None }))
    }

    /// Makes the first run due `delay` after the job is scheduled.
    ///
    /// With times of day, that run replaces the first time. For an extra run, call
    /// [`run_now`](crate::Scheduler::run_now).
    pub fn first_after(self, delay: Duration) -> Self {
        Self(Schedule { first_run: Some(FirstRun::After(delay)), ..self.0 })
    }

    /// Moves the first run to `deadline`, as [`first_after`](Self::first_after) does. A fixed rate
    /// counts from `deadline`, even if it has passed.
    pub fn first_at(self, deadline: Instant) -> Self {
        Self(Schedule { first_run: Some(FirstRun::At(deadline)), ..self.0 })
    }

    /// Sets how to handle runs that were missed in a stall or a slow run. The default is `Skip`.
    ///
    /// A fixed delay misses no runs. Times of day cannot shift, so for them `Delay` acts as `Skip`.
    pub fn on_missed(self, missed: MissedTickBehavior) -> Self {
        Self(Schedule { on_missed: missed, ..self.0 })
    }

    /// Skips any run that cannot start within `limit` of its time, whether a stall, a suspend or your
    /// executor's queue delayed it. The job continues with its first time that is within `limit`.
    ///
    /// `limit` is raised to at least one tick plus 4 ms, since even a punctual run can be that late.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # let at_four_each_night = |_| None;
    /// // Between 04:00 and 04:05, or not that night.
    /// let backup = shardwheel::Repeat::calendar(at_four_each_night)
    ///     .max_lateness(Duration::from_mins(5));
    /// ```
    pub fn max_lateness(self, limit: Duration) -> Self {
        Self(Schedule { max_lateness: limit, ..self.0 })
    }
}

impl fmt::Debug for Repeat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut repeat = f.debug_struct("Repeat");
        match &self.0.recurrence {
            Recurrence::FixedRate(period) => repeat.field("fixed_rate", period),
            Recurrence::FixedDelay(delay) => repeat.field("fixed_delay", delay),
            _ => repeat.field("times_of_day", &format_args!("..")),
        };
        repeat.field("first", &self.0.first_run).field("on_missed", &self.0.on_missed);
        repeat.field("max_lateness", &self.0.max_lateness).finish()
    }
}

/// A job's timing settings, and its position among its runs.
pub(crate) struct Schedule {
    recurrence: Recurrence,
    first_run: Option<FirstRun>,
    on_missed: MissedTickBehavior,
    max_lateness: Duration,
    /// When the next run is due, unrounded so that rounding errors do not accumulate. `None` if the
    /// system clock decides that.
    next_instant: Option<Instant>,
    next_wall_time: WallTime,
}

enum Recurrence {
    Once,
    FixedRate(Duration),
    FixedDelay(Duration),
    List {
        next_time: Box<dyn FnMut() -> Option<SystemTime> + Send>,
        last_skipped: Option<SystemTime>,
    },
    Calendar(Calendar),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum FirstRun {
    After(Duration),
    At(Instant),
}

/// The time of day of a job's next run.
#[derive(Clone, Copy)]
enum WallTime {
    /// The job does not use the system clock, or has no more times.
    None,
    At(SystemTime),
    /// The job's first time after this one, which has not been calculated yet.
    After(SystemTime),
}

/// What determined a job's tick.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum DeadlineSource {
    /// The job's own delay, instant or period.
    Monotonic,
    /// A reschedule, which overrides the schedule for one run.
    Override,
    /// An estimate of when the system clock reaches a fixed time.
    WallClock,
    /// As `WallClock`, for a time that a calendar must recalculate if the clock is set back.
    Calendar,
}

impl DeadlineSource {
    pub(super) fn is_estimate(self) -> bool {
        matches!(self, Self::WallClock | Self::Calendar)
    }
}

/// When a job's timer is next due.
#[derive(Clone, Copy)]
pub(super) struct JobDeadline {
    pub(super) tick: Tick,
    pub(super) source: DeadlineSource,
    /// The reading from which `tick` was estimated, if it is an estimate.
    pub(super) reading: Option<ClockReading>,
}

impl JobDeadline {
    fn monotonic(tick: Tick) -> Self {
        Self { tick, source: DeadlineSource::Monotonic, reading: None }
    }

    /// `instant`, or the next tick if that is later, so that a job with no delay lets time advance.
    fn in_future_tick<S>(instant: Instant, shared: &Shared<S>) -> Self {
        let next_tick = shared.scale.round_down(shared.clock.exact()) + 1;
        Self::monotonic(shared.scale.deadline_tick(instant).max(next_tick))
    }
}

impl Schedule {
    fn new(recurrence: Recurrence) -> Self {
        Self {
            recurrence,
            first_run: None,
            on_missed: MissedTickBehavior::Skip,
            max_lateness: Duration::MAX,
            next_instant: None,
            next_wall_time: WallTime::None,
        }
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn once(run: FirstRun) -> Self {
        Self { first_run: Some(run), ..Self::new(Recurrence::Once) }
    }

    pub(crate) fn once_at_system_time(time: SystemTime) -> Self {
        Self { next_wall_time: WallTime::At(time), ..Self::new(Recurrence::Once) }
    }

    pub(super) fn repeats(&self) -> bool {
        !matches!(self.recurrence, Recurrence::Once)
    }

    /// Whether the job runs at times of day. The result is valid only after `start`, and while the
    /// schedule has more runs.
    pub(super) fn uses_system_clock(&self) -> bool {
        !matches!(self.next_wall_time, WallTime::None)
    }

    /// The time of day of the next run, if it has one and that has been calculated.
    pub(super) fn system_time(&self) -> Option<SystemTime> {
        if let WallTime::At(time) = self.next_wall_time { Some(time) } else { None }
    }

    /// Returns the first deadline, or `None` if there are no runs. This may run user code.
    pub(super) fn start<S>(&mut self, shared: &Shared<S>) -> Option<JobDeadline> {
        // `run_after` also reads `upper_bound`, so jobs of both kinds run in the order of scheduling.
        let now = after(shared.scale.start(), shared.clock.upper_bound().into());
        self.max_lateness = self.max_lateness.max(missed_tick_tolerance(shared.scale.tick()));
        match &mut self.recurrence {
            Recurrence::Once => {}
            Recurrence::FixedRate(delay) | Recurrence::FixedDelay(delay) => {
                self.first_run.get_or_insert(FirstRun::After(*delay));
            }
            // A list starts with its first time, even if that has passed.
            Recurrence::List { next_time, .. } => self.next_wall_time = WallTime::At(next_time()?),
            Recurrence::Calendar(calendar) => {
                let reading = ClockReading::new(&shared.clock);
                calendar.max_offset = reading.offset();
                self.next_wall_time = WallTime::After(reading.wall);
            }
        }
        let mut source = DeadlineSource::Monotonic;
        if self.uses_system_clock() {
            let deadline = self.find_wall_deadline(shared, now)?;
            if self.first_run.is_none() {
                return Some(deadline);
            }
            source = DeadlineSource::Override;
        }
        let instant = match self.first_run? {
            FirstRun::After(delay) => after(now, delay),
            FirstRun::At(instant) => instant,
        };
        self.next_instant = Some(instant);
        Some(JobDeadline { tick: shared.scale.deadline_tick(instant), source, reading: None })
    }

    /// Makes the next run due at `instant`, instead of its scheduled time.
    pub(super) fn override_next_run(&mut self, instant: Instant) {
        self.next_instant = Some(instant);
    }

    /// Whether the next run is due. Call it only when the job's timer is due. An estimated tick may
    /// be early.
    pub(super) fn is_due<S>(&self, shared: &Shared<S>) -> bool {
        self.next_instant.is_some()
            || self.system_time().is_some_and(|time| time <= read_system_time(&shared.clock))
    }

    /// Whether the next run is more than `max_lateness` overdue.
    pub(super) fn is_too_late<S>(&self, shared: &Shared<S>) -> bool {
        if self.max_lateness == Duration::MAX
            || matches!(self.recurrence, Recurrence::FixedRate(Duration::ZERO))
        {
            return false;
        }
        let lateness = match (self.next_instant, self.system_time()) {
            (Some(instant), _) => shared.clock.instant().checked_duration_since(instant),
            (None, Some(time)) => read_system_time(&shared.clock).duration_since(time).ok(),
            (None, None) => None,
        };
        lateness.is_some_and(|lateness| lateness > self.max_lateness)
    }

    /// Skips the runs that are too late, and returns whether a later run is due. This may run user code.
    pub(super) fn skip_late_runs<S>(&mut self, shared: &Shared<S>) -> bool {
        let now = shared.clock.instant();
        match (&self.recurrence, &mut self.next_instant) {
            (Recurrence::FixedRate(period), Some(instant)) => {
                let cutoff = now.checked_sub(self.max_lateness).unwrap_or(*instant);
                let skip = MissedTickBehavior::Skip;
                *instant = skip.next_deadline(*instant, cutoff, *period, Duration::ZERO);
                *instant <= now
            }
            (_, Some(_)) => {
                self.consume_run(shared);
                false
            }
            (_, None) => {
                let reading = ClockReading::new(&shared.clock);
                // A time exactly at the limit still runs. Windows counts in units of 100 ns.
                let limit = self.max_lateness.saturating_add(Duration::from_nanos(100));
                if let Some(cutoff) = reading.wall.checked_sub(limit) {
                    self.skip_until(cutoff, reading);
                    self.find_wall_deadline(shared, now);
                }
                self.is_due(shared)
            }
        }
    }

    /// Advances past the run that is due, and past those that `on_missed` skips.
    pub(super) fn consume_run<S>(&mut self, shared: &Shared<S>) {
        if let Recurrence::FixedRate(period) = self.recurrence
            && let Some(instant) = &mut self.next_instant
        {
            let tolerance = missed_tick_tolerance(shared.scale.tick()).min(period / 2);
            let now = shared.clock.instant();
            *instant = self.on_missed.next_deadline(*instant, now, period, tolerance);
        } else if let WallTime::At(time) | WallTime::After(time) = self.next_wall_time {
            let reading = ClockReading::new(&shared.clock);
            let is_burst = self.on_missed == MissedTickBehavior::Burst;
            let covered_until = if is_burst { time } else { time.max(reading.wall) };
            self.skip_until(covered_until, reading);
            if let Recurrence::Calendar(calendar) = &mut self.recurrence {
                calendar.covered_until = Some(covered_until);
                calendar.last_run = Some(time);
            }
        }
    }

    /// Returns the deadline that follows the timer's expiry at `expired_at`, or `None` if the job has
    /// no more runs. This runs user code for a list or a calendar.
    pub(super) fn next_deadline<S>(
        &mut self,
        shared: &Shared<S>,
        expired_at: Instant,
    ) -> Option<JobDeadline> {
        match self.recurrence {
            Recurrence::FixedRate(Duration::ZERO) => {
                Some(JobDeadline::in_future_tick(expired_at, shared))
            }
            Recurrence::FixedRate(_) => {
                Some(JobDeadline::monotonic(shared.scale.deadline_tick(self.next_instant?)))
            }
            Recurrence::FixedDelay(delay) => {
                let instant = self.next_instant.insert(after(shared.clock.instant(), delay));
                Some(JobDeadline::in_future_tick(*instant, shared))
            }
            Recurrence::Once | Recurrence::List { .. } | Recurrence::Calendar(_) => {
                self.next_instant = None;
                self.find_wall_deadline(shared, expired_at)
            }
        }
    }

    /// Skips every time of day up to and including `time`.
    fn skip_until(&mut self, time: SystemTime, reading: ClockReading) {
        self.next_wall_time = WallTime::After(time);
        if let Recurrence::Calendar(calendar) = &mut self.recurrence {
            calendar.max_offset = calendar.max_offset.max(reading.offset());
        }
    }

    /// Calculates `next_wall_time` if necessary, and returns its estimate. If the calculation is
    /// incomplete, it returns when to resume. A backward jump of the clock is assumed to have happened
    /// no earlier than `earliest_jump`.
    fn find_wall_deadline<S>(
        &mut self,
        shared: &Shared<S>,
        earliest_jump: Instant,
    ) -> Option<JobDeadline> {
        let (reading, scale) = (ClockReading::new(&shared.clock), &shared.scale);
        let mut source = DeadlineSource::WallClock;
        if let Recurrence::Calendar(calendar) = &mut self.recurrence {
            source = DeadlineSource::Calendar;
            let max_jump_age = reading.monotonic - scale.since_start(earliest_jump);
            if let Some(time) = calendar.rewind_after_jump(reading, max_jump_age.into()) {
                self.next_wall_time = WallTime::After(time);
            }
        }
        let time = match (self.next_wall_time, &mut self.recurrence) {
            (WallTime::After(previous), Recurrence::List { next_time, last_skipped }) => 'search: {
                let skipped_before = *last_skipped;
                for _ in 0..MAX_SKIPS {
                    match next_time() {
                        Some(time) if time <= previous => {
                            *last_skipped = Some(time).max(*last_skipped);
                        }
                        time => break 'search time,
                    }
                }
                // Resume immediately if the list's times are increasing, and otherwise in the next tick.
                return Some(if *last_skipped > skipped_before {
                    JobDeadline::monotonic(scale.round_down(reading.monotonic))
                } else {
                    JobDeadline::in_future_tick(shared.clock.instant(), shared)
                });
            }
            (WallTime::After(previous), Recurrence::Calendar(calendar)) => {
                let (argument, time) = calendar.find_time_after(previous);
                if time.is_some_and(|time| time <= argument) {
                    self.next_wall_time = WallTime::After(previous.max(reading.wall));
                    let retry_at = after(shared.clock.instant(), CALENDAR_RETRY_DELAY);
                    return Some(JobDeadline::in_future_tick(retry_at, shared));
                }
                time
            }
            _ => self.system_time(),
        };
        self.next_wall_time = time.map_or(WallTime::None, WallTime::At);
        let tick = reading.estimate_tick(time?, scale);
        Some(JobDeadline { tick, source, reading: Some(reading) })
    }
}

/// The user's calendar function, and the history that prevents repeated runs after a backward jump.
struct Calendar {
    next_after: Box<dyn FnMut(SystemTime) -> Option<SystemTime> + Send>,
    /// The highest clock offset at which the schedule has advanced since the last backward jump.
    max_offset: ClockOffset,
    /// The end of the range of times that the last run consumed: its own scheduled time, and any
    /// missed times that it skipped. A backward jump of at most `SMALL_JUMP` repeats none of them.
    covered_until: Option<SystemTime>,
    /// The time for which the last run was scheduled.
    last_run: Option<SystemTime>,
}

impl Calendar {
    /// If the clock has been set back, at most `max_jump_age` ago, returns the time after which the
    /// job continues.
    fn rewind_after_jump(
        &mut self,
        reading: ClockReading,
        max_jump_age: Duration,
    ) -> Option<SystemTime> {
        let jump = reading.backward_jump_since(self.max_offset)?;
        self.max_offset = reading.offset();
        self.covered_until.take_if(|_| jump > SMALL_JUMP);
        self.last_run.take_if(|_| jump > MEDIUM_JUMP);
        let jump_target = reading.wall.checked_sub(max_jump_age).unwrap_or(reading.wall);
        self.covered_until.max(Some(jump_target))
    }

    /// Calls `next_after`, and calls it again if it returns `last_run`. Returns the final call's
    /// argument and result.
    fn find_time_after(&mut self, previous: SystemTime) -> (SystemTime, Option<SystemTime>) {
        match (self.next_after)(previous) {
            Some(time) if time > previous && Some(time) == self.last_run => {
                (time, (self.next_after)(time))
            }
            time => (previous, time),
        }
    }
}
