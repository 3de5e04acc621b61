//! After an allocation fails, an engine still delivers or returns every timer that it accepted.
#![cfg(target_os = "linux")]

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use shardwheel::{Builder, ManualClock, Reason, Scheduler};

use crate::limits::run_with_memory_limit;
use crate::support::HOUR;
use crate::support::process::run_in_child_process;

/// A `Vec` of this many timers exceeds the 64 MiB arena that glibc reserves for each thread.
const INITIAL_COUNT: usize = 2_200_000;

/// Calls `add` [`INITIAL_COUNT`] times, and then under a memory limit until it fails. Calls `check`
/// with the number of accepted calls while the limit still applies.
fn fill_until_out_of_memory(mut add: impl FnMut() -> Option<Reason>, check: impl FnOnce(usize)) {
    (0..INITIAL_COUNT).for_each(|_| assert_eq!(add(), None));
    run_with_memory_limit(1 << 20, || {
        let (accepted, reason) = (INITIAL_COUNT..).find_map(|count| Some((count, add()?))).unwrap();
        assert_eq!(reason, Reason::OutOfMemory);
        check(accepted);
    });
}

#[test]
fn drain_returns_every_timer_when_out_of_memory() {
    run_in_child_process(|| {
        let engine = Builder::new().shards(1).clock(ManualClock::new()).spawn(|_, _| ()).unwrap();
        let timers = engine.timers().clone();
        let add = || timers.schedule(0, HOUR, 0_u64).err().map(|error| error.reason());
        fill_until_out_of_memory(add, |accepted| assert_eq!(engine.drain().count(), accepted));
    });
}

#[test]
fn drain_returns_every_job_when_out_of_memory() {
    run_in_child_process(|| {
        let engine = Scheduler::spawn(Builder::new().shards(1).clock(ManualClock::new())).unwrap();
        let jobs = engine.scheduler().clone();
        let add = || jobs.run_after(HOUR, || ()).err().map(|error| error.reason());
        fill_until_out_of_memory(add, |accepted| assert_eq!(engine.drain().count(), accepted));
    });
}

#[test]
fn mass_expiry_runs_every_job_when_out_of_memory() {
    static RUNS: AtomicUsize = AtomicUsize::new(0);

    run_in_child_process(|| {
        let clock = ManualClock::new();
        let engine = Scheduler::spawn(Builder::new().shards(1).clock(clock.clone())).unwrap();
        let job = || _ = RUNS.fetch_add(1, Relaxed);
        let add = || engine.scheduler().run_after(HOUR, job).err().map(|error| error.reason());
        fill_until_out_of_memory(add, |accepted| {
            clock.advance(HOUR);
            assert_eq!(RUNS.load(Relaxed), accepted);
        });
    });
}
