//! The startup, idle and shutdown workloads.

use std::thread;
use std::time::{Duration, Instant};

use crate::case::{Case, Metric, Sample};
use crate::contenders::expiry_log::ExpiryLog;
use crate::contenders::handles::HandleArray;
use crate::contenders::{SharedBenchmark, SharedConfig, SharedTimer};
use crate::process_stats::{Stopwatch, count_background_wakeups, read_resident_bytes, to_millis};

pub const ELAPSED: Metric = Metric::new("elapsed_ms", "ms");
pub const RESIDENT: Metric = Metric::new("resident_kib", "resident KiB");
pub const WAKE_UPS: Metric = Metric::new("wake_ups", "wake-ups per s");
pub const IDLE_CPU: Metric = Metric::new("idle_cpu_us", "CPU us per s");

/// Starts a contender and schedules `case.timers` timers that are due in 10 minutes.
pub fn start_filled<C: SharedTimer>(case: &Case) -> (C, HandleArray<C::Handle>) {
    let timer = C::start(SharedConfig::new(case));
    let handles = timer.schedule_all(case.timers, || Duration::from_mins(10));
    (timer, handles)
}

/// Waits for background threads to start and to process the queued timers.
pub fn wait_for_background_threads(case: &Case) {
    thread::sleep(case.scale_duration(Duration::from_secs(1)));
}

pub struct Build;

impl SharedBenchmark for Build {
    fn run<C: SharedTimer>(case: &Case) -> Sample {
        let expiry_log = ExpiryLog::open(case.timers);
        let before = read_resident_bytes();
        let started = Instant::now();
        let (timer, mut handles) = start_filled::<C>(case);
        let elapsed = started.elapsed();
        thread::sleep(Duration::from_millis(20));
        let resident = read_resident_bytes() - before;
        Sample::new(expiry_log.check_pending_timers(&timer, &mut handles))
            .with(ELAPSED, to_millis(elapsed))
            .with(RESIDENT, resident / 1024.0)
    }
}

pub struct Idle;

impl SharedBenchmark for Idle {
    fn run<C: SharedTimer>(case: &Case) -> Sample {
        let expiry_log = ExpiryLog::open(case.timers);
        let (timer, mut handles) = start_filled::<C>(case);
        wait_for_background_threads(case);
        let sleeps = count_background_wakeups();
        let stopwatch = Stopwatch::start();
        thread::sleep(case.scale_duration(Duration::from_secs(4)));
        let (cpu, seconds) = (stopwatch.cpu_time(), stopwatch.wall_time().as_secs_f64());
        let wake_ups = count_background_wakeups() - sleeps;
        Sample::new(expiry_log.check_pending_timers(&timer, &mut handles))
            .with(WAKE_UPS, wake_ups as f64 / seconds)
            .with(IDLE_CPU, cpu.as_secs_f64() * 1e6 / seconds)
    }
}

pub struct Shutdown;

impl SharedBenchmark for Shutdown {
    fn run<C: SharedTimer>(case: &Case) -> Sample {
        let expiry_log = ExpiryLog::open(case.timers);
        let (timer, handles) = start_filled::<C>(case);
        wait_for_background_threads(case);
        let started = Instant::now();
        drop(handles);
        let handed_back = timer.stop();
        let elapsed = started.elapsed();
        let (mut faults, _) = expiry_log.check_expiries(0, |_| started);
        if let Some(count) = handed_back {
            faults.lost += u64::from(case.timers).saturating_sub(count as u64);
            faults.doubled += (count as u64).saturating_sub(case.timers.into());
        }
        Sample::new(faults).with(ELAPSED, to_millis(elapsed))
    }
}
