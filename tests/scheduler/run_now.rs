//! `Scheduler::run_now`.

use std::time::Duration;

use shardwheel::{Job, Repeat, Scheduler};

use crate::fixture::{DAY, Fixture, one_shard, periodic_calendar_and_list, wall_time};
use crate::support::values::Counter;
use crate::support::{HOUR, ms, secs, wait_until};

#[test]
fn run_now_keeps_scheduled_runs() {
    let others = [Repeat::fixed_rate(DAY), Repeat::fixed_delay(DAY)];
    for nightly in periodic_calendar_and_list(DAY).into_iter().chain(others) {
        let fixture = Fixture::new();
        let log = fixture.log();
        let key = fixture.scheduler.repeat(nightly, log.repeating_job()).unwrap();
        for _ in 0..3 {
            assert!(fixture.scheduler.run_now(key));
            fixture.clock.advance(ms(0));
            assert_eq!(fixture.scheduler.deadline(key), Some(fixture.start + DAY));
        }
        fixture.advance_steps(3, DAY);
        assert_eq!(log.runs(), [0, 0, 0, 1, 2, 3].map(|days| days * 86_400_000));
    }
}

#[test]
fn run_now_consumes_one_shot_job() {
    let fixture = Fixture::new();
    let (jobs, log) = (&fixture.scheduler, fixture.log());
    let keys = [
        jobs.run_after(HOUR, log.one_shot_job()),
        jobs.run_at_system_time(wall_time(HOUR), log.one_shot_job()),
    ];
    let keys = keys.map(Result::unwrap);
    assert!(keys.iter().all(|&key| jobs.run_now(key)));
    fixture.clock.advance(ms(0));
    assert!(!keys.iter().any(|&key| jobs.run_now(key)));
    fixture.advance_steps(2, HOUR);
    assert_eq!((log.runs(), jobs.len()), (vec![0, 0], 0));
}

#[test]
fn run_now_keeps_paused_or_rescheduled_deadline() {
    for (delay, expected) in [(Duration::MAX, vec![0]), (ms(25), vec![0, 25, 35])] {
        let fixture = Fixture::new();
        let log = fixture.log();
        let key =
            fixture.scheduler.repeat(Repeat::fixed_rate(ms(10)), log.repeating_job()).unwrap();
        assert!(fixture.scheduler.reschedule(key, delay) && fixture.scheduler.run_now(key));
        fixture.clock.advance(ms(0));
        fixture.step_to_millis(40);
        assert_eq!(log.runs(), expected);
    }
}

#[test]
fn run_now_calls_during_run_coalesce_even_after_last_run() {
    for (repeat, pending_count) in
        [(Repeat::fixed_rate(ms(10)), 1), (Repeat::at_times([wall_time(ms(10))]), 0)]
    {
        let fixture = Fixture::new();
        let log = fixture.log();
        let job = log.repeating_job_then(|jobs, key, run| {
            assert!(run > 1 || jobs.run_now(key) && jobs.run_now(key));
        });
        fixture.scheduler.repeat(repeat, job).unwrap();
        fixture.step_to_millis(15);
        assert_eq!((log.runs(), fixture.scheduler.len()), (vec![10, 10], pending_count));
    }
}

#[test]
fn run_now_delays_scheduled_run_and_is_revoked_by_cancel() {
    let (fixture, due) = Fixture::with_queue();
    let (jobs, log) = (&fixture.scheduler, fixture.log());
    let key =
        jobs.repeat(Repeat::at_times([HOUR, DAY].map(wall_time)), log.repeating_job()).unwrap();
    assert!(jobs.run_now(key));
    fixture.clock.advance(ms(0));
    fixture.clock.set_system_time(wall_time(HOUR));
    fixture.clock.advance(secs(1));
    for time in [None, Some(wall_time(HOUR))] {
        let [job]: [Job; 1] = Vec::from_iter(due.try_iter()).try_into().unwrap();
        assert_eq!(job.system_time(), time);
        job.run();
        fixture.clock.advance(ms(0));
    }
    assert!(jobs.run_now(key));
    fixture.clock.advance(ms(0));
    assert!(jobs.cancel(key));
    due.try_recv().unwrap().run();
    assert_eq!((log.runs(), log.clone_count()), (vec![1000, 1000], 0));
}

#[test]
fn run_now_from_racing_threads_is_always_followed_by_run() {
    let engine = Scheduler::spawn(one_shard()).unwrap();
    let (jobs, runs) = (engine.scheduler(), Counter::default());
    let count = runs.clone();
    let key = jobs.repeat(Repeat::fixed_rate(DAY), move |_, _| _ = count.add()).unwrap();
    let call_and_wait = || {
        for _ in 0..300 {
            let before = runs.get();
            assert!(jobs.run_now(key));
            wait_until("the job runs", || runs.get() > before);
        }
    };
    std::thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(call_and_wait)));
    assert!(runs.get() <= 900);
}
