//! One of the threads that call the engine.

use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use shardwheel::{Key, Timers, after};

use crate::tracker::{TimerValue, Tracker, TrackerEntry, require};

/// The number of a worker's entries that are always in use. The rest are used only in spikes.
pub const HOT_ENTRY_COUNT: usize = 500;
const STEPS_PER_ROUND: usize = 200_000;
/// Long enough for the last spike's pages to be released.
const SPIKE_PERIOD: Duration = Duration::from_millis(4500);
/// A timer that is this late counts as lost.
pub const LOST_TIMER_TIMEOUT: Duration = Duration::from_secs(30);
const SHORT_DELAY: Duration = Duration::from_secs(1);

pub struct Worker<'a> {
    timers: &'a Timers<TimerValue>,
    tracker: &'a Tracker,
    first_index: usize,
    entries: &'a [TrackerEntry],
    /// For each entry, the key of a timer that has ended.
    stale_keys: Vec<Key>,
    rng: Rng,
    call_count: u64,
}

impl<'a> Worker<'a> {
    pub fn new(
        timers: &'a Timers<TimerValue>,
        tracker: &'a Tracker,
        worker_index: usize,
        seed: u64,
    ) -> Self {
        let (first_index, entries) = tracker.entries_of(worker_index);
        let stale_keys = vec![Key::from_bits(0); entries.len()];
        let rng = Rng::with_seed(seed.rotate_left(32) ^ worker_index as u64);
        Self { timers, tracker, first_index, entries, stale_keys, rng, call_count: 0 }
    }

    pub fn run(mut self, is_finished: impl Fn() -> bool) {
        let mut next_spike = Instant::now();
        while !is_finished() {
            let (mut active_count, mut steps) = (HOT_ENTRY_COUNT, STEPS_PER_ROUND);
            if Instant::now() >= next_spike {
                (active_count, steps) = (self.entries.len(), self.entries.len());
                (HOT_ENTRY_COUNT..active_count)
                    .for_each(|index| self.schedule(index, 60 * SHORT_DELAY));
                next_spike += SPIKE_PERIOD;
            }
            self.run_random_operations(active_count, steps);
            self.finish_round(active_count);
            self.tracker.operations.fetch_add(std::mem::take(&mut self.call_count), Relaxed);
        }
        // Leave some timers pending, so that shutdown has values to return.
        self.run_random_operations(HOT_ENTRY_COUNT, 10 * HOT_ENTRY_COUNT);
    }

    fn run_random_operations(&mut self, active_count: usize, steps: usize) {
        for _ in 0..steps {
            let (index, delay) = (self.rng.usize(..active_count), self.generate_delay());
            if !self.entries[index].is_pending() {
                self.schedule(index, delay);
                continue;
            }
            self.call_count += 1;
            match self.rng.u8(..100) {
                0..45 => self.reset(index, delay),
                45..75 => self.tracker.cancel(self.timers, self.entries[index].key()),
                75..85 => {
                    self.tracker.cancel(self.timers, self.tracker.pick_hot_key(self.rng.usize(..)));
                }
                85..90 => self.expire(index),
                _ => self.check_stale_key(),
            }
        }
    }

    /// Cancels the timers that are due after `SHORT_DELAY`, and waits for the rest to fire.
    fn finish_round(&mut self, active_count: usize) {
        let start_time = Instant::now();
        let cutoff = self.tracker.nanos_since_start(start_time + SHORT_DELAY);
        let pending_entries =
            || self.entries[..active_count].iter().filter(|entry| entry.is_pending());
        for entry in pending_entries().filter(|entry| entry.min_deadline() > cutoff) {
            self.call_count += 1;
            self.tracker.cancel(self.timers, entry.key());
        }
        while pending_entries().next().is_some() {
            require(start_time.elapsed() < LOST_TIMER_TIMEOUT, "a timer was lost");
            thread::sleep(Duration::from_millis(1));
        }
    }

    fn generate_delay(&mut self) -> Duration {
        match self.rng.u8(..20) {
            0..3 => Duration::ZERO,
            3..13 => Duration::from_nanos(self.rng.u64(..500_000)),
            13..16 => Duration::from_micros(self.rng.u64(..60_000)),
            16..19 => Duration::from_secs(self.rng.u64(60..100_000)),
            _ => Duration::MAX,
        }
    }

    fn schedule(&mut self, index: usize, delay: Duration) {
        let entry = &self.entries[index];
        // Some stale keys are rarely replaced, so that they outlive their pages.
        if self.rng.u32(..1 << (index % 16)) == 0 {
            self.stale_keys[index] = entry.key();
        }
        let (route, deadline) = (self.rng.u64(..), after(Instant::now(), delay));
        let value = self
            .tracker
            .record_scheduled(self.first_index + index, self.tracker.nanos_since_start(deadline));
        let scheduled = match self.rng.bool() {
            true => self.timers.schedule(route, delay, value),
            false => self.timers.schedule_at(route, deadline, value),
        };
        require(scheduled.map(|key| entry.set_key(key)).is_ok(), "a timer was refused");
        self.call_count += 1;
    }

    fn reset(&mut self, index: usize, delay: Duration) {
        let (entry, deadline) = (&self.entries[index], after(Instant::now(), delay));
        let (old, new) = (entry.min_deadline(), self.tracker.nanos_since_start(deadline));
        // Until the call returns, either deadline may be delivered.
        entry.set_min_deadline(old.min(new));
        let moved = match self.rng.u8(..3) {
            0 => self.timers.reset(entry.key(), delay),
            1 => self.timers.reset_at(entry.key(), deadline),
            _ => self.timers.reset_many(&[entry.key()], delay) == 1,
        };
        if moved {
            entry.set_min_deadline(new);
        } else if old != 0 {
            require(self.timers.deadline(entry.key()).is_none(), "reset failed on a pending timer");
        }
    }

    fn expire(&mut self, index: usize) {
        let entry = &self.entries[index];
        entry.set_min_deadline(0);
        self.timers.expire(entry.key());
    }

    fn check_stale_key(&mut self) {
        let candidate_count = [HOT_ENTRY_COUNT, self.stale_keys.len()][self.rng.usize(..2)];
        let key = self.stale_keys[self.rng.usize(..candidate_count)];
        let succeeded = match self.rng.u8(..3) {
            0 => self.timers.reset(key, Duration::MAX),
            1 => self.timers.expire(key),
            _ => self.timers.cancel(key).is_some(),
        };
        require(!succeeded, "a call with a stale key succeeded");
    }
}
