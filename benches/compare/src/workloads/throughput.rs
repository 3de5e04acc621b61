//! Timing for workloads that repeat one operation for `Case::window`.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use super::{CPU, TIMEOUT, WALL};
use crate::case::{Case, Faults, Sample};
use crate::contenders::expiry_log::ExpiryLog;
use crate::contenders::handles::HandleArray;
use crate::contenders::{SharedConfig, SharedTimer};
use crate::process_stats::{Stopwatch, nanos_per_operation};
use crate::random::Rng;

/// The number of operations between clock reads.
pub const BATCH_SIZE: u32 = 1024;
/// The time for background threads to finish queued work, so that their CPU time is included.
const BACKGROUND_WORK_DELAY: Duration = Duration::from_millis(10);

/// The timeouts of a request workload.
pub trait TimeoutDistribution {
    const FIXED: bool;
    fn next_millis(rng: &mut Rng) -> u64;
}

pub struct FixedTimeout;

impl TimeoutDistribution for FixedTimeout {
    const FIXED: bool = true;

    #[inline]
    fn next_millis(_picks: &mut Rng) -> u64 {
        TIMEOUT.as_millis() as u64
    }
}

pub struct MixedTimeout;

impl TimeoutDistribution for MixedTimeout {
    const FIXED: bool = false;

    #[inline]
    fn next_millis(rng: &mut Rng) -> u64 {
        30_000 + u64::from(rng.next_below(270_000))
    }
}

/// One thread's timing and operation count.
pub struct Measurement {
    stopwatch: Stopwatch,
    ended: Instant,
    operations: u64,
}

impl Measurement {
    /// Warms up, waits for the other threads at `start`, then repeats `batch` for `case.window`.
    /// `batch` returns its operation count.
    ///
    /// The warm-up runs at least one operation per timer, because a newly filled structure has a
    /// sequential memory layout that does not represent the steady state.
    pub fn run(case: &Case, start: &Barrier, mut batch: impl FnMut() -> u32) -> Self {
        let mut repeat = |min_operations: u32, window: Duration| {
            let stopwatch = Stopwatch::start();
            let mut operations = 0;
            while operations < u64::from(min_operations) || stopwatch.wall_time() < window {
                operations += u64::from(batch());
            }
            Self { stopwatch, ended: Instant::now(), operations }
        };
        repeat(case.timers / case.threads, case.window / 8);
        start.wait();
        repeat(1, case.window)
    }

    /// Runs `work` on a thread for each input.
    pub fn run_on_threads<C: SharedTimer, I: Send>(
        timer: &C,
        inputs: Vec<I>,
        work: impl Fn(u64, I, &Barrier) -> (Self, u64) + Sync,
    ) -> (Vec<Self>, u64) {
        let start = Barrier::new(inputs.len());
        let (start, work) = (&start, &work);
        thread::scope(|scope| {
            let spawn = |(seed, input)| {
                // Abort on panic, or the other workers would wait at the barrier forever.
                let work = move || timer.with_context(|| work(seed, input, start));
                scope.spawn(move || replace_with::on_unwind(work, || std::process::abort()))
            };
            let threads: Vec<_> = (0..).zip(inputs).map(spawn).collect();
            let results = threads
                .into_iter()
                .map(|thread| thread.join().expect("a worker panic aborts the process"));
            let (measurements, missing): (_, Vec<u64>) = results.unzip();
            (measurements, missing.iter().sum())
        })
    }

    /// Wall and CPU time per operation, over all threads.
    pub fn summarize(measurements: &[Self]) -> Sample {
        let stopwatches = measurements.iter().map(|measurement| measurement.stopwatch);
        let stopwatch = stopwatches
            .min_by_key(|stopwatch| stopwatch.started)
            .expect("measurements is not empty");
        let ended = measurements
            .iter()
            .map(|measurement| measurement.ended)
            .max()
            .expect("measurements is not empty");
        let operations = measurements.iter().map(|measurement| measurement.operations).sum();
        Sample::new(Faults::default())
            .with(WALL, nanos_per_operation(ended - stopwatch.started, operations))
            .with(CPU, nanos_per_operation(stopwatch.cpu_time(), operations))
    }
}

/// Schedules `case.timers` timers, runs `work`, and checks the timers. `work` returns its
/// measurements and the number of calls whose timer was not pending.
pub fn measure_shared<C: SharedTimer>(
    case: &Case,
    config: SharedConfig,
    initial_delay: impl FnMut() -> Duration,
    work: impl FnOnce(&C, &mut HandleArray<C::Handle>) -> (Vec<Measurement>, u64),
) -> Sample {
    let expiry_log = ExpiryLog::open(case.timers);
    let timer = C::start(config);
    let mut handles = timer.schedule_all(case.timers, initial_delay);
    let (measurements, missing) = work(&timer, &mut handles);
    thread::sleep(BACKGROUND_WORK_DELAY);
    let mut sample = Measurement::summarize(&measurements);
    sample.faults = expiry_log.check_pending_timers(&timer, &mut handles);
    sample.faults.lost += missing;
    // The process is about to exit, and dropping millions of timers is slow.
    std::mem::forget((handles, timer));
    sample
}
