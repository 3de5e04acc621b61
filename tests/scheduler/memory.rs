//! Memory release on a busy shard, and the allocations of `drain`.

use std::sync::mpsc;

use shardwheel::Repeat;

use crate::fixture::Fixture;
use crate::support::values::Counter;
use crate::support::{HOUR, ms};

#[test]
fn memory_is_released_while_job_is_always_due() {
    let fixture = Fixture::new();
    let (jobs, log, clock) = (&fixture.scheduler, fixture.log(), fixture.clock.clone());
    let spike: Vec<_> = (0..200_000).map(|_| jobs.run_after(HOUR, || ()).unwrap()).collect();
    fixture.step_to_millis(1);
    let peak = jobs.stats().bytes();
    spike.into_iter().for_each(|key| assert!(jobs.cancel(key)));

    let (report, remaining_bytes) = mpsc::channel();
    let overruns = log.repeating_job_then(move |jobs, key, run| {
        clock.advance(ms(110));
        // Just under five seconds have passed, and the shard has never been idle.
        if run == 44 {
            report.send(jobs.stats().bytes()).unwrap();
            jobs.cancel(key);
        }
    });
    jobs.repeat(
        Repeat::fixed_rate(ms(100)).on_missed(shardwheel::MissedTickBehavior::Burst),
        overruns,
    )
    .unwrap();
    fixture.clock.advance(ms(100));
    let remaining_bytes = remaining_bytes.try_recv().unwrap();
    assert!(remaining_bytes < peak / 10, "{remaining_bytes} of {peak} bytes are left");
}

#[test]
fn drain_allocates_nothing_per_job_and_drops_remainder() {
    const JOBS: usize = 100_000;
    let (fixture, runs, drops) = (Fixture::new(), Counter::default(), Counter::default());
    for _ in 0..JOBS {
        let (runs, capture) = (runs.clone(), drops.count_on_drop());
        fixture.scheduler.run_after(HOUR, move || _ = (&capture, runs.add())).unwrap();
    }
    let (mut drain, mut allocated_bytes) = (None, 0);
    allocated_bytes +=
        allocation_counter::measure(|| drain = Some(fixture.engine.drain())).bytes_total;
    let run_half = || drain.unwrap().take(JOBS / 2).for_each(|timer| timer.value.run());
    allocated_bytes += allocation_counter::measure(run_half).bytes_total;
    assert!(allocated_bytes < JOBS as u64, "{allocated_bytes} bytes");
    assert_eq!((runs.get(), drops.get(), fixture.scheduler.len()), (JOBS / 2, JOBS, 0));
}
