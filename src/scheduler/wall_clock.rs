//! Deadlines on the system clock, for timers that count monotonic time.
//!
//! A wall-clock job's tick is an estimate, calculated from the *offset* between the two clocks. When
//! that tick is due, the shard compares the job's time with the system clock, and estimates again if
//! it is early. A shard that has such jobs also reads the offset once every [`CHECK_PERIOD`]:
//!
//! - If it has increased, the clock was set forward or the machine was suspended. One scan of the
//!   shard makes every estimate earlier.
//! - If it has decreased, the clock was set back. One scan makes every calendar recalculate its time.
//!
//! # Races
//!
//! Any thread may register a job, arm its timer, and then record the offset that it used. Only the
//! shard's thread detects jumps and parks.
//!
//! - **Arming against a scan.** The shard resets the recorded offset and then scans. If the scan misses
//!   a job, that job's offset is recorded after the reset, so the next check detects the jump again.
//! - **Registering against a park.** The caller increments `job_count` and then reads `is_polling`.
//!   The shard clears `is_polling` and then reads `job_count`. So either the shard limits its park to
//!   `CHECK_PERIOD`, or the caller unparks it.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::{Duration, SystemTime};

use crate::sys::sync::{AtomicBool, AtomicU64, AtomicUsize, fence};
use crate::util::{Clock, ManualClock, Nanos, Tick, TickScale};

/// The period at which a shard that has wall-clock jobs compares the two clocks.
pub(super) const CHECK_PERIOD: Duration = Duration::from_secs(1);

/// The system clock minus the engine's clock, in microseconds, plus [`ZERO_OFFSET`].
pub(super) type ClockOffset = u64;

/// Keeps a [`ClockOffset`] unsigned for 292,000 years on each side of the Unix epoch.
const ZERO_OFFSET: ClockOffset = 1 << 63;
/// The largest increase of the offset that causes no scan. A slewed clock always drifts a little.
const FORWARD_TOLERANCE: Duration = Duration::from_millis(10);
/// The largest decrease of the offset that does not count as setting the clock back.
const BACKWARD_TOLERANCE: Duration = Duration::from_secs(1);

/// Reads the system clock, or the time of day of a [`ManualClock`].
pub(super) fn read_system_time(clock: &Clock) -> SystemTime {
    clock.manual().map_or_else(SystemTime::now, ManualClock::system_time)
}

/// Both clocks, read at about the same moment.
#[derive(Clone, Copy)]
pub(crate) struct ClockReading {
    pub(crate) monotonic: Nanos,
    pub(crate) wall: SystemTime,
}

impl ClockReading {
    /// A pause between the two reads overstates the offset. That makes estimates early, never late.
    pub(super) fn new(clock: &Clock) -> Self {
        Self { monotonic: clock.exact(), wall: read_system_time(clock) }
    }

    /// Returns the tick at which the system clock is expected to reach `time`.
    pub(super) fn estimate_tick(self, time: SystemTime, scale: &TickScale) -> Tick {
        match time.duration_since(self.wall) {
            Ok(ahead) if !ahead.is_zero() => scale.round_up(self.monotonic + ahead.into()),
            // A time that has been reached must not wait for the current tick to end.
            Ok(_) => scale.round_down(self.monotonic),
            Err(behind) => scale.round_down(self.monotonic - behind.duration().into()),
        }
    }

    pub(super) fn offset(self) -> ClockOffset {
        let to_micros = |span: Duration| u64::try_from(span.as_micros()).unwrap_or(u64::MAX);
        let wall_micros = match self.wall.duration_since(SystemTime::UNIX_EPOCH) {
            Ok(after_epoch) => ZERO_OFFSET.saturating_add(to_micros(after_epoch)),
            Err(before_epoch) => ZERO_OFFSET.saturating_sub(to_micros(before_epoch.duration())),
        };
        wall_micros.saturating_sub(to_micros(self.monotonic.into()))
    }

    /// Returns how far the system clock has been set back since its offset was `previous`, if that
    /// exceeds `BACKWARD_TOLERANCE`.
    pub(super) fn backward_jump_since(self, previous: ClockOffset) -> Option<Duration> {
        let jump = Duration::from_micros(previous.saturating_sub(self.offset()));
        (jump > BACKWARD_TOLERANCE).then_some(jump)
    }

    fn forward_jump_since(self, previous: ClockOffset) -> Duration {
        Duration::from_micros(self.offset().saturating_sub(previous))
    }
}

/// Detects jumps of the system clock for one shard.
pub(crate) struct ClockJumpDetector {
    /// The number of live [`WallClockRegistration`]s.
    job_count: AtomicUsize,
    /// The lowest offset that an estimate has used since the last forward jump.
    min_offset: AtomicU64,
    /// The highest offset that an estimate has used since the last backward jump.
    max_offset: AtomicU64,
    /// Whether the shard's latest park is limited to [`CHECK_PERIOD`].
    is_polling: AtomicBool,
}

impl ClockJumpDetector {
    pub(crate) fn new() -> Self {
        Self {
            job_count: AtomicUsize::new(0),
            min_offset: AtomicU64::new(ClockOffset::MAX),
            max_offset: AtomicU64::new(ClockOffset::MIN),
            is_polling: AtomicBool::new(false),
        }
    }

    pub(crate) fn register_job(self: &Arc<Self>) -> WallClockRegistration {
        self.job_count.fetch_add(1, Relaxed);
        WallClockRegistration(Arc::clone(self))
    }

    pub(super) fn has_jobs(&self) -> bool {
        self.job_count.load(Relaxed) > 0
    }

    /// Records the `reading` from which a registered job's tick was estimated. Call it after arming
    /// the timer. Returns `true` if the caller must unpark the shard.
    pub(crate) fn record_estimate(&self, reading: ClockReading) -> bool {
        // Release: pairs with the swap of `min_offset` in `take_forward_jump`, so that the scan
        // sees the timer.
        self.min_offset.fetch_min(reading.offset(), Release);
        // Release: pairs with the swap of `max_offset` in `take_backward_jump`, so that the scan
        // sees the timer.
        self.max_offset.fetch_max(reading.offset(), Release);
        // SeqCst: pairs with the fence in `prepare_to_park`. It orders the increment of `job_count`
        // before the load of `is_polling`.
        fence(SeqCst);
        !self.is_polling.load(Relaxed)
    }

    /// Returns whether the shard must limit its park to [`CHECK_PERIOD`]. The shard calls this after
    /// it has announced the park.
    pub(crate) fn prepare_to_park(&self) -> bool {
        self.is_polling.store(false, Relaxed);
        // SeqCst: pairs with the fence in `record_estimate`. With a weaker ordering, the shard
        // could miss a new job while its caller reads a stale `is_polling`, and the park would have
        // no limit.
        fence(SeqCst);
        let has_jobs = self.has_jobs();
        self.is_polling.store(has_jobs, Relaxed);
        has_jobs
    }

    /// Returns how far the clock has jumped forward since the oldest estimate, if that exceeds
    /// `FORWARD_TOLERANCE`. The caller must then scan the shard.
    pub(crate) fn take_forward_jump(&self, reading: ClockReading) -> Option<Duration> {
        if reading.forward_jump_since(self.min_offset.load(Relaxed)) <= FORWARD_TOLERANCE {
            return None;
        }
        // Acquire: pairs with the `fetch_min` on `min_offset` in `record_estimate`.
        Some(reading.forward_jump_since(self.min_offset.swap(reading.offset(), Acquire)))
    }

    /// As [`Self::take_forward_jump`], for a backward jump and `BACKWARD_TOLERANCE`.
    pub(crate) fn take_backward_jump(&self, reading: ClockReading) -> Option<Duration> {
        reading.backward_jump_since(self.max_offset.load(Relaxed))?;
        // Acquire: pairs with the `fetch_max` on `max_offset` in `record_estimate`.
        reading.backward_jump_since(self.max_offset.swap(reading.offset(), Acquire))
    }
}

/// Counts one wall-clock job in its shard's `job_count`, until it is dropped.
pub(crate) struct WallClockRegistration(Arc<ClockJumpDetector>);

impl Drop for WallClockRegistration {
    fn drop(&mut self) {
        self.0.job_count.fetch_sub(1, Relaxed);
    }
}
