//! Tracks each pending timer, and checks that it has exactly one outcome.
//!
//! Each entry belongs to one worker, and only that worker schedules its timer and changes its
//! deadline. The thread that ends the timer records the outcome. All accesses are `Relaxed`, so the
//! tracker adds no ordering that could hide a race in the engine.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use shardwheel::{Key, Stats, Timer, Timers};

/// Exits the process if `condition` is false. The engine would catch a panic in a handler.
pub fn require(condition: bool, message: &str) {
    if !condition {
        eprintln!("FAILED: {message}");
        std::process::exit(1);
    }
}

/// A timer's value. The `Box` lets a sanitizer detect a leak or a double drop.
pub struct TimerValue {
    entry_index: usize,
    sequence: Box<u64>,
}

#[derive(Clone, Copy)]
pub enum Outcome {
    Fired,
    Cancelled,
    Drained,
}

#[derive(Default)]
pub struct TrackerEntry {
    /// Incremented when a timer is scheduled and when it ends, so it is odd while one is pending.
    sequence: AtomicU64,
    /// A lower bound on the timer's deadline, in nanoseconds since `Tracker::start`.
    min_deadline: AtomicU64,
    /// The high and low halves of the latest key. Other threads may read halves of different keys.
    key: [AtomicU64; 2],
}

impl TrackerEntry {
    pub fn is_pending(&self) -> bool {
        self.sequence.load(Relaxed) % 2 == 1
    }

    pub fn key(&self) -> Key {
        let [high, low] = self.key.each_ref().map(|half| u128::from(half.load(Relaxed)));
        Key::from_bits(high << 64 | low)
    }

    pub fn set_key(&self, key: Key) {
        self.key[0].store((key.to_bits() >> 64) as u64, Relaxed);
        self.key[1].store(key.to_bits() as u64, Relaxed);
    }

    pub fn min_deadline(&self) -> u64 {
        self.min_deadline.load(Relaxed)
    }

    pub fn set_min_deadline(&self, nanos: u64) {
        self.min_deadline.store(nanos, Relaxed);
    }
}

pub struct Tracker {
    start: Instant,
    entries: Vec<TrackerEntry>,
    workers: usize,
    outcome_counts: [AtomicU64; 3],
    pub operations: AtomicU64,
    pub panics: AtomicU64,
}

impl Tracker {
    pub fn new(workers: usize, entries_per_worker: usize) -> Self {
        let entries = (0..workers * entries_per_worker).map(|_| TrackerEntry::default()).collect();
        let (outcome_counts, operations, panics) = Default::default();
        Self { start: Instant::now(), entries, workers, outcome_counts, operations, panics }
    }

    pub fn nanos_since_start(&self, instant: Instant) -> u64 {
        (instant - self.start).as_nanos().try_into().unwrap_or(u64::MAX)
    }

    /// Returns the index of `worker`'s first entry, and all its entries.
    pub fn entries_of(&self, worker: usize) -> (usize, &[TrackerEntry]) {
        let entry_count = self.entries.len() / self.workers;
        let first_index = worker * entry_count;
        (first_index, &self.entries[first_index..][..entry_count])
    }

    /// Uses `random` to select a worker and one of its first `HOT_ENTRY_COUNT` entries.
    pub fn pick_hot_key(&self, random: usize) -> Key {
        let (_, entries) = self.entries_of(random % self.workers);
        entries[random / self.workers % crate::worker::HOT_ENTRY_COUNT].key()
    }

    pub fn record_scheduled(&self, entry_index: usize, min_deadline: u64) -> TimerValue {
        let entry = &self.entries[entry_index];
        entry.set_min_deadline(min_deadline);
        TimerValue { entry_index, sequence: Box::new(entry.sequence.fetch_add(1, Relaxed) + 1) }
    }

    pub fn record_outcome(&self, value: &TimerValue, outcome: Outcome) {
        let sequence = self.entries[value.entry_index].sequence.fetch_add(1, Relaxed);
        require(sequence == *value.sequence, "a timer ended twice");
        self.outcome_counts[outcome as usize].fetch_add(1, Relaxed);
    }

    pub fn record_fired(&self, timer: &Timer<TimerValue>) {
        require(timer.deadline <= Instant::now(), "a timer fired before its tick");
        let min_deadline = self.entries[timer.value.entry_index].min_deadline();
        require(
            self.nanos_since_start(timer.deadline) >= min_deadline,
            "a timer fired before its deadline",
        );
        self.record_outcome(&timer.value, Outcome::Fired);
    }

    pub fn cancel(&self, timers: &Timers<TimerValue>, key: Key) {
        if let Some(value) = timers.cancel(key) {
            self.record_outcome(&value, Outcome::Cancelled);
        }
    }

    pub fn scheduled_count(&self) -> u64 {
        self.entries.iter().map(|entry| entry.sequence.load(Relaxed).div_ceil(2)).sum()
    }

    pub fn outcome_count(&self, outcome: Outcome) -> u64 {
        self.outcome_counts[outcome as usize].load(Relaxed)
    }

    /// Checks, after shutdown, that no timer is pending and that `stats` matches the tracker.
    pub fn verify_totals(&self, stats: &Stats) {
        require(
            !self.entries.iter().any(TrackerEntry::is_pending),
            "a timer was not fired, cancelled or drained",
        );
        require(stats.pending() == 0, "stats.pending() is not 0 after shutdown");
        require(
            stats.fired() == self.outcome_count(Outcome::Fired),
            "stats.fired() differs from the tracker's count",
        );
        require(
            stats.panics() == self.panics.load(Relaxed),
            "stats.panics() differs from the tracker's count",
        );
    }
}
