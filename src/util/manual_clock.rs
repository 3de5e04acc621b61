//! A clock that advances only when `advance` is called.
//!
//! The time is one atomic, so reading it takes no lock. One lock guards the handshake by which
//! `advance` waits for engine threads: it begins a numbered round and wakes them, and each reports
//! the round that it has finished. A second lock guards the time of day. No user code runs under
//! either lock.

use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant, SystemTime};

use super::tick_scale::after;
use super::units::Nanos;
use super::user_code::is_engine_thread;

/// A clock for tests and simulations. Give it to [`Builder::clock`](crate::Builder::clock).
///
/// ```
/// use std::{sync::mpsc, time::Duration};
/// use shardwheel::{Builder, ManualClock};
///
/// let clock = ManualClock::new();
/// let (sender, fired) = mpsc::channel();
/// let engine = Builder::new()
///     .clock(clock.clone())
///     .spawn(move |_, timer| sender.send(timer.value).unwrap())?;
///
/// engine.timers().schedule(7, Duration::from_hours(1), "an hour later")?;
/// clock.advance(Duration::from_hours(1));
/// assert_eq!(fired.try_recv(), Ok("an hour later"));
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone)]
pub struct ManualClock(Arc<Inner>);

/// The state that the clones of a clock share.
struct Inner {
    origin: Instant,
    elapsed: AtomicU64,
    /// The system time that was last set, and what `elapsed` was then.
    wall_time: Mutex<(SystemTime, Nanos)>,
    rounds: Mutex<Rounds>,
    reported: Condvar,
}

/// The state of the handshake between `advance` and the engine threads.
#[derive(Default)]
struct Rounds {
    current: u64,
    /// The last round that each engine thread finished.
    finished: HashMap<u64, u64>,
    last_participant_number: u64,
    /// The number of calls to `finish_round` with `delivered` set.
    busy_report_count: u64,
    engines: Vec<Weak<dyn ClockListener>>,
}

/// An engine on this clock, which `advance` wakes.
pub(crate) trait ClockListener: Send + Sync {
    fn on_advance(&self);
}

impl ManualClock {
    /// A clock that is stopped at the current instant.
    #[must_use]
    pub fn new() -> Self {
        Self(Arc::new(Inner {
            origin: Instant::now(),
            elapsed: AtomicU64::new(0),
            wall_time: Mutex::new((SystemTime::now(), Nanos::ZERO)),
            rounds: Mutex::default(),
            reported: Condvar::new(),
        }))
    }

    /// The clock's time.
    #[must_use]
    pub fn now(&self) -> Instant {
        after(self.0.origin, self.elapsed().into())
    }

    /// Advances the clock in one step, and wakes your own shards.
    ///
    /// Returns once every spawned shard has handled all that is due; from a handler, it returns at
    /// once. The clock stops after 584 years.
    pub fn advance(&self, by: Duration) {
        let add = |elapsed| Some((Nanos(elapsed) + by.into()).0);
        // AcqRel: pairs with the load in `elapsed`.
        let _ = self.0.elapsed.try_update(AcqRel, Acquire, add);
        // A handler can make a timer due on a shard that has already reported.
        while self.run_round() {}
    }

    /// The time of day that a [`Scheduler`](crate::Scheduler) on this clock sees. It starts at the
    /// machine's time of day, and moves forward with [`advance`](Self::advance).
    #[must_use]
    pub fn system_time(&self) -> SystemTime {
        let (time, set_at) = *self.lock_wall_time();
        time.checked_add((self.elapsed() - set_at).into()).unwrap_or(time)
    }

    /// Steps [`system_time`](Self::system_time) forwards or back, as an administrator or a suspend
    /// would, and leaves [`now`](Self::now) alone. Jobs follow at the next `advance`.
    pub fn set_system_time(&self, time: SystemTime) {
        *self.lock_wall_time() = (time, self.elapsed());
    }

    pub(crate) fn origin(&self) -> Instant {
        self.0.origin
    }

    pub(crate) fn elapsed(&self) -> Nanos {
        // Acquire: pairs with the update in `advance`, so a handler sees what the test did before it.
        Nanos(self.0.elapsed.load(Acquire))
    }

    pub(crate) fn add_listener(&self, engine: Weak<impl ClockListener + 'static>) {
        let engines = &mut self.lock_rounds().engines;
        engines.retain(|engine| engine.strong_count() > 0);
        engines.push(engine);
    }

    /// Makes `advance` wait for one more engine thread, until the result is dropped.
    pub(crate) fn add_participant(&self) -> Participant {
        let mut rounds = self.lock_rounds();
        rounds.last_participant_number += 1;
        let number = rounds.last_participant_number;
        rounds.finished.insert(number, 0);
        Participant { clock: self.clone(), number }
    }

    /// Returns whether anything was delivered.
    fn run_round(&self) -> bool {
        let (round, busy_before, engines) = {
            let mut rounds = self.lock_rounds();
            rounds.current += 1;
            (rounds.current, rounds.busy_report_count, rounds.engines.clone())
        };
        engines.iter().filter_map(Weak::upgrade).for_each(|engine| engine.on_advance());
        if is_engine_thread() {
            return false;
        }
        let behind = |rounds: &mut Rounds| rounds.finished.values().any(|&done| done < round);
        let rounds = self.0.reported.wait_while(self.lock_rounds(), behind);
        rounds.unwrap_or_else(PoisonError::into_inner).busy_report_count != busy_before
    }

    fn lock_wall_time(&self) -> MutexGuard<'_, (SystemTime, Nanos)> {
        self.0.wall_time.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn lock_rounds(&self) -> MutexGuard<'_, Rounds> {
        self.0.rounds.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Default for ManualClock {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for ManualClock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ManualClock").field(&Duration::from(self.elapsed())).finish()
    }
}

/// An engine thread that `advance` waits for.
pub(crate) struct Participant {
    clock: ManualClock,
    number: u64,
}

impl Participant {
    /// The current round. Read it before the time, so that the time includes the `advance` that
    /// began the round.
    pub(crate) fn current_round(&self) -> u64 {
        self.clock.lock_rounds().current
    }

    /// Reports that this thread has finished `round`. Returns `false` if another round has begun.
    pub(crate) fn finish_round(&self, round: u64, delivered: bool) -> bool {
        let mut rounds = self.clock.lock_rounds();
        rounds.finished.insert(self.number, round);
        rounds.busy_report_count += u64::from(delivered);
        self.clock.0.reported.notify_all();
        rounds.current == round
    }
}

impl Drop for Participant {
    fn drop(&mut self) {
        self.clock.lock_rounds().finished.remove(&self.number);
        self.clock.0.reported.notify_all();
    }
}
