//! How late timers fire on the real clock, and what CPU they cost.

use std::thread;
use std::time::{Duration, Instant};

use super::LATE_MAX;
use crate::case::{Case, Metric, Sample};
use crate::contenders::expiry_log::ExpiryLog;
use crate::contenders::{SharedBenchmark, SharedConfig, SharedTimer};
use crate::process_stats::{Stopwatch, nanos_per_operation, to_millis};
use crate::random::Rng;

pub const P50: Metric = Metric::new("late_p50_ms", "p50 late, ms");
pub const P99: Metric = Metric::new("late_p99_ms", "p99 late, ms");
pub const P999: Metric = Metric::new("late_p999_ms", "p99.9 late, ms");
pub const LIFETIME_CPU: Metric = Metric::new("lifetime_cpu_ns", "CPU ns per timer");
pub const FIRING_CPU: Metric = Metric::new("firing_cpu_ns", "of which firing");

/// The time over which the timers fire: 100,000 a second, but for at least 2 s and at most 10 s.
fn compute_firing_period(case: &Case) -> Duration {
    (Duration::from_micros(10) * case.timers).clamp(Duration::from_secs(2), Duration::from_secs(10))
}

/// The delay before the first deadline. It lets the slowest contender schedule every timer.
fn compute_start_delay(case: &Case) -> Duration {
    Duration::from_millis(100) + Duration::from_nanos(700) * case.timers
}

pub struct Lateness;

impl SharedBenchmark for Lateness {
    fn run<C: SharedTimer>(case: &Case) -> Sample {
        let count = u64::from(case.timers);
        let expiry_log = ExpiryLog::open(case.timers);
        // Ids are in deadline order, so that the expiry log is written sequentially.
        let ids = Rng::new(0).shuffle(0..count);
        let timer = C::start(SharedConfig::new(case));

        let span = case.scale_duration(compute_firing_period(case)).as_nanos() as u64;
        let first = Instant::now() + compute_start_delay(case);
        let deadline = |id| first + Duration::from_nanos(id * span / count);
        let lifetime = Stopwatch::start();
        let handles = timer.create_handles(case.timers, |position| {
            let id = ids[position as usize];
            (id, timer.schedule_at(id, deadline(id)))
        });
        thread::sleep(first - Instant::now());
        let firing = Stopwatch::start();
        expiry_log.wait_for_expiries(count, deadline(count - 1));
        let (lifetime_cpu, firing_cpu) = (lifetime.cpu_time(), firing.cpu_time());

        let (faults, mut lateness) = expiry_log.check_expiries(count, deadline);
        std::mem::forget((handles, timer));
        lateness.sort_unstable();
        let mut sample = Sample::new(faults)
            .with(LIFETIME_CPU, nanos_per_operation(lifetime_cpu, count))
            .with(FIRING_CPU, nanos_per_operation(firing_cpu, count));
        if let Some(last) = lateness.len().checked_sub(1) {
            for (metric, quantile) in [(P50, 0.5), (P99, 0.99), (P999, 0.999), (LATE_MAX, 1.0)] {
                sample =
                    sample.with(metric, to_millis(lateness[(last as f64 * quantile) as usize]));
            }
        }
        sample
    }
}
