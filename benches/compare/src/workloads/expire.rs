//! Workloads in which every timer fires, on virtual time.
//!
//! A deadline is a hash of the id, so checking an expiry needs no memory access.

use std::marker::PhantomData;
use std::time::{Duration, Instant};

use super::{CPU, LATE_MAX, LOSS_TIMEOUT, WALL, build_local_config};
use crate::case::{Case, Faults, Metric, Sample};
use crate::contenders::{LocalBenchmark, LocalTimer};
use crate::process_stats::{Stopwatch, nanos_per_operation, to_millis};
use crate::random::{hash_id, scale_to_range};

pub const PAUSE: Metric = Metric::new("pause_ms", "longest pause, ms");

/// Small cases fill and drain the same structure until this many timers have fired.
const MIN_EXPIRY_COUNT: u64 = 300_000;

/// A distribution of delays, in ticks of 1 ms.
pub trait DelayDistribution {
    const MAX_DELAY: u64;
    fn from_bits(bits: u64) -> u64;
}

pub struct UniformDelays;

impl DelayDistribution for UniformDelays {
    const MAX_DELAY: u64 = 60_000;

    #[inline]
    fn from_bits(bits: u64) -> u64 {
        1 + u64::from(scale_to_range(bits, Self::MAX_DELAY as u32))
    }
}

/// Approximately log-uniform delays from one second to three days.
pub struct CacheDelays;

impl DelayDistribution for CacheDelays {
    const MAX_DELAY: u64 = 1_000 << 18;

    #[inline]
    fn from_bits(bits: u64) -> u64 {
        let floor = 1_000 << scale_to_range(bits, 18);
        u64::from(floor + scale_to_range(bits << 32, floor))
    }
}

struct BurstDelays;

impl DelayDistribution for BurstDelays {
    const MAX_DELAY: u64 = 30_500;

    #[inline]
    fn from_bits(bits: u64) -> u64 {
        30_000 + u64::from(scale_to_range(bits, 500))
    }
}

/// The timers scheduled at tick `start`, and the counters that verify their expiry.
struct ExpiryRound<D> {
    start: u64,
    pending: i64,
    /// The sum of the pending timers' hashes. It detects a lost timer that a duplicate hides in
    /// `pending`.
    pending_hashes: u64,
    early: u64,
    max_lateness: u64,
    delays: PhantomData<D>,
}

impl<D: DelayDistribution> ExpiryRound<D> {
    fn new(start: u64) -> Self {
        Self {
            start,
            pending: 0,
            pending_hashes: 0,
            early: 0,
            max_lateness: 0,
            delays: PhantomData,
        }
    }

    #[inline]
    fn derive_hash_and_deadline(&self, id: u64) -> (u64, u64) {
        let hash = hash_id(id ^ self.start.rotate_left(32));
        (hash, self.start + D::from_bits(hash))
    }

    #[inline]
    fn schedule<C: LocalTimer>(&mut self, timer: &mut C, ids: std::ops::Range<u64>) {
        for id in ids {
            let (hash, deadline) = self.derive_hash_and_deadline(id);
            let handle = timer.schedule(id, timer.to_time(deadline));
            timer.release(handle);
            self.pending += 1;
            self.pending_hashes = self.pending_hashes.wrapping_add(hash);
        }
    }

    #[inline]
    fn poll<C: LocalTimer>(&mut self, timer: &mut C, now: u64) {
        timer.poll(timer.to_time(now), |id| {
            let (hash, deadline) = self.derive_hash_and_deadline(id);
            self.early += u64::from(now < deadline);
            self.max_lateness = self.max_lateness.max(now.saturating_sub(deadline));
            self.pending -= 1;
            self.pending_hashes = self.pending_hashes.wrapping_sub(hash);
        });
    }

    fn is_finished(&self, now: u64) -> bool {
        self.pending <= 0 || now > self.start + D::MAX_DELAY + LOSS_TIMEOUT.as_millis() as u64
    }

    fn add_faults_to(&self, faults: &mut Faults) {
        let hash_mismatch = u64::from(self.pending == 0 && self.pending_hashes != 0);
        faults.early += self.early;
        faults.lost += self.pending.max(0) as u64 + hash_mismatch;
        faults.doubled += (-self.pending).max(0) as u64 + hash_mismatch;
    }
}

/// Polls every tick, or about once per timer where timers are further apart.
pub struct Expire<D>(PhantomData<D>);

impl<D: DelayDistribution> LocalBenchmark for Expire<D> {
    fn run<C: LocalTimer>(case: &Case) -> Sample {
        let timers = u64::from(case.timers);
        let rounds = if case.quick { 2 } else { MIN_EXPIRY_COUNT.div_ceil(timers) };
        let step = D::MAX_DELAY.div_ceil(timers);
        let mut timer = C::new(build_local_config(case));
        let (mut faults, mut max_lateness, mut now) = (Faults::default(), 0, 0);

        let stopwatch = Stopwatch::start();
        for _ in 0..rounds {
            let mut round = ExpiryRound::<D>::new(now);
            round.schedule(&mut timer, 0..timers);
            while !round.is_finished(now) {
                now += step;
                round.poll(&mut timer, now);
            }
            round.add_faults_to(&mut faults);
            max_lateness = max_lateness.max(round.max_lateness);
        }
        let (wall, cpu) = (stopwatch.wall_time(), stopwatch.cpu_time());
        Sample::new(faults)
            .with(WALL, nanos_per_operation(wall, rounds * timers))
            .with(CPU, nanos_per_operation(cpu, rounds * timers))
            .with(LATE_MAX, max_lateness as f64)
    }
}

/// The timers arrive over the first second. Every tick is polled, and every poll timed.
pub struct Burst;

impl LocalBenchmark for Burst {
    fn run<C: LocalTimer>(case: &Case) -> Sample {
        let arrived_by = |now: u64| u64::from(case.timers) * now.min(1_000) / 1_000;
        let mut timer = C::new(build_local_config(case));
        let mut round = ExpiryRound::<BurstDelays>::new(0);
        let (mut longest, mut now) = (Duration::ZERO, 0);
        while now < 1_000 || !round.is_finished(now) {
            round.schedule(&mut timer, arrived_by(now)..arrived_by(now + 1));
            now += 1;
            let started = Instant::now();
            round.poll(&mut timer, now);
            longest = longest.max(started.elapsed());
        }
        let mut faults = Faults::default();
        round.add_faults_to(&mut faults);
        Sample::new(faults)
            .with(PAUSE, to_millis(longest))
            .with(LATE_MAX, round.max_lateness as f64)
    }
}
