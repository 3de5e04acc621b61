//! Stress-tests one engine, and checks that every timer has exactly one outcome.
//!
//! More threads than cores schedule, reset, expire and cancel timers through small rings.
//! Meanwhile, load spikes allocate and release pages, handlers panic, and the process receives
//! `SIGSTOP` and `SIGCONT`. The run fails at the first timer that fires early, is lost, ends twice
//! or is modified through a stale key. With the `map` feature, it also stress-tests one `TimerMap`,
//! and tests leases in another.

#[path = "../common/mod.rs"]
#[allow(dead_code, reason = "this example does not measure lateness")]
mod common;
#[cfg(feature = "map")]
mod leases;
#[cfg(feature = "map")]
mod map;
#[cfg(unix)]
mod pauses;
mod tracker;
mod worker;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{io, panic, thread};

use clap::Parser;
use clap::builder::RangedU64ValueParser;
use common::{print_progress, print_row};
use shardwheel::{Builder, Timer, Timers};
use tracker::{Outcome, TimerValue, Tracker, require};
use worker::Worker;

/// One handler call in this many panics.
const PANIC_ONE_IN: u32 = 1000;

#[derive(Parser)]
#[command(about = "Stress-tests one engine, and checks that every timer has exactly one outcome")]
struct Options {
    /// Stop after this long.
    #[arg(long, default_value = "6s", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Stop sooner, after about this many calls to the engine.
    #[arg(long)]
    operations: Option<u64>,
    /// Threads that call the engine.
    #[arg(long, default_value_t = 6, value_parser = RangedU64ValueParser::<usize>::from(1..=1024))]
    threads: usize,
    #[arg(long, default_value_t = 3)]
    shards: usize,
    #[arg(long, default_value_t = 8)]
    ring_capacity: usize,
    #[arg(long, default_value = "100us", value_parser = humantime::parse_duration)]
    tick: Duration,
    /// Timers that each thread adds in a spike.
    #[arg(long, default_value_t = 30_000)]
    spike: usize,
    /// Seeds the threads' choices. Their interleaving still differs from run to run.
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Run in this process, and do not stop and continue it.
    #[arg(long)]
    no_pauses: bool,
}

fn main() -> io::Result<()> {
    let options = Options::parse();
    #[cfg(unix)]
    if !options.no_pauses {
        return pauses::run_in_child_process();
    }
    run_soak(&options)
}

fn run_soak(options: &Options) -> io::Result<()> {
    let tracker = Arc::new(Tracker::new(options.threads, worker::HOT_ENTRY_COUNT + options.spike));
    let builder = || {
        Builder::new()
            .shards(options.shards)
            .ring_capacity(options.ring_capacity)
            .tick(options.tick)
    };
    let engine = builder().spawn_with(|_| create_handler(Arc::clone(&tracker)))?;
    let (timers, start_time) = (engine.timers().clone(), Instant::now());
    let is_finished = || {
        let reached_limit =
            options.operations.is_some_and(|limit| tracker.operations.load(Relaxed) >= limit);
        reached_limit || start_time.elapsed() >= options.duration
    };
    let shrink_count = thread::scope(|scope| {
        for worker_index in 0..options.threads {
            let worker = Worker::new(&timers, &tracker, worker_index, options.seed);
            scope.spawn(|| worker.run(is_finished));
        }
        #[cfg(feature = "map")]
        scope.spawn(|| {
            map::run_soak(builder(), options.seed, is_finished).expect("cannot spawn the TimerMap")
        });
        #[cfg(feature = "map")]
        scope.spawn(|| {
            leases::run_soak(builder(), options.seed, is_finished)
                .expect("cannot spawn the TimerMap")
        });
        monitor_progress(&timers, options, is_finished)
    });
    for timer in engine.shutdown() {
        tracker.record_outcome(&timer.value, Outcome::Drained);
    }
    tracker.verify_totals(&timers.stats());

    print_row("operations", tracker.operations.load(Relaxed));
    print_row("timers", tracker.scheduled_count());
    print_row("fired", tracker.outcome_count(Outcome::Fired));
    print_row("cancelled", tracker.outcome_count(Outcome::Cancelled));
    print_row("drained at shutdown", tracker.outcome_count(Outcome::Drained));
    print_row("handler panics", timers.stats().panics());
    print_row(
        "ring overflows",
        timers.stats().shards.iter().map(|s| s.ring_overflows).sum::<u64>(),
    );
    print_row("times memory halved", shrink_count);
    print_row("result", "every timer had one outcome, and none was early");
    Ok(())
}

fn create_handler(tracker: Arc<Tracker>) -> impl FnMut(&Timers<TimerValue>, Timer<TimerValue>) {
    move |timers, timer| {
        tracker.record_fired(&timer);
        match fastrand::u32(..PANIC_ONE_IN) {
            0 => {
                tracker.panics.fetch_add(1, Relaxed);
                // `resume_unwind` skips the panic hook, whose output would obscure the report.
                panic::resume_unwind(Box::new(timer));
            }
            1..100 => tracker.cancel(timers, tracker.pick_hot_key(fastrand::usize(..))),
            100..200 => require(timers.cancel(timer.key).is_none(), "a fired timer was cancelled"),
            _ => {}
        }
    }
}

/// Prints progress until `is_finished`. Returns how often memory use fell to half of its peak.
fn monitor_progress(
    timers: &Timers<TimerValue>,
    options: &Options,
    is_finished: impl Fn() -> bool,
) -> u32 {
    let (start_time, mut reports) = (Instant::now(), 0);
    let (mut peak, mut shrink_count) = (0, 0);
    while !is_finished() {
        thread::sleep(Duration::from_millis(50));
        let bytes = timers.stats().bytes();
        peak = peak.max(bytes);
        if bytes < peak / 2 {
            (peak, shrink_count) = (bytes, shrink_count + 1);
        }
        if start_time.elapsed() > options.duration / 5 * (reports + 1) {
            reports += 1;
            let message = format_args!("{} pending in {} KiB", timers.len(), bytes / 1024);
            print_progress(start_time.elapsed(), options.duration, message);
        }
    }
    shrink_count
}
