//! Wall-clock jobs, while the system clock is stepped.

use std::assert_matches;
use std::sync::mpsc;
use std::time::{Duration, Instant, SystemTime};

use shardwheel::MissedTickBehavior::{Burst, Delay, Skip};
use shardwheel::{Repeat, Scheduler};

use crate::fixture::{Fixture, one_shard, wall_time};
use crate::support::{HOUR, TEST_TIMEOUT, ms, secs};

fn hourly() -> Repeat {
    Repeat::at_times((1..).map(|hour| wall_time(HOUR * hour)))
}

#[test]
fn run_at_system_time_runs_on_time_or_immediately_if_past() {
    let fixture = Fixture::new();
    let (jobs, log) = (&fixture.scheduler, fixture.log());
    let key = jobs.run_at_system_time(wall_time(ms(20)), log.one_shot_job()).unwrap();
    jobs.run_at_system_time(SystemTime::UNIX_EPOCH - HOUR, log.one_shot_job()).unwrap();
    let distant =
        jobs.run_at_system_time(wall_time(HOUR * 24 * 365 * 8000), log.one_shot_job()).unwrap();
    fixture.step_to_millis(30);
    assert_eq!(log.runs(), [1, 20]);
    assert!(!jobs.cancel(key) && jobs.cancel(distant));
    assert_eq!((jobs.len(), log.clone_count()), (0, 0));
}

#[test]
fn clock_step_backward_delays_job() {
    let fixture = Fixture::new();
    let log = fixture.log();
    fixture.scheduler.run_at_system_time(wall_time(ms(10)), log.one_shot_job()).unwrap();
    fixture.clock.set_system_time(wall_time(ms(0)) - ms(25));
    fixture.step_to_millis(50);
    assert_eq!((log.runs(), fixture.scheduler.stats().fired()), (vec![35], 1));
}

#[test]
fn clock_step_forward_advances_only_wall_clock_jobs() {
    let fixture = Fixture::new();
    let (jobs, log, monotonic_log) = (&fixture.scheduler, fixture.log(), fixture.log());
    jobs.run_at_system_time(wall_time(HOUR / 2), log.one_shot_job()).unwrap();
    jobs.run_at_system_time(wall_time(HOUR + ms(20)), log.one_shot_job()).unwrap();
    jobs.run_after(ms(25), monotonic_log.one_shot_job()).unwrap();
    jobs.repeat(Repeat::fixed_rate(ms(15)), monotonic_log.repeating_job()).unwrap();
    let moved = jobs.run_at_system_time(wall_time(HOUR / 2), monotonic_log.one_shot_job()).unwrap();
    assert!(jobs.reschedule(moved, ms(28)));
    fixture.clock.set_system_time(wall_time(HOUR));
    fixture.step_to_millis(30);
    assert_eq!((log.runs(), monotonic_log.runs()), (vec![1, 20], vec![15, 25, 28, 30]));
}

#[test]
fn clock_step_corrects_job_scheduled_while_clock_was_wrong() {
    for tick in [Duration::from_micros(10), ms(1)] {
        let fixture = Fixture::with_builder(one_shard().tick(tick));
        let log = fixture.log();
        fixture.scheduler.run_at_system_time(wall_time(ms(10)), log.one_shot_job()).unwrap();
        fixture.clock.set_system_time(SystemTime::UNIX_EPOCH);
        fixture.scheduler.run_at_system_time(wall_time(ms(20)), log.one_shot_job()).unwrap();
        fixture.clock.set_system_time(wall_time(ms(0)));
        fixture.step_to_millis(30);
        assert_eq!(log.runs(), [10, 20]);
    }
}

#[test]
fn clock_steps_below_threshold_accumulate() {
    let fixture = Fixture::new();
    let log = fixture.log();
    fixture.scheduler.run_at_system_time(wall_time(ms(400)), log.one_shot_job()).unwrap();
    for step in 1..=120 {
        fixture.clock.set_system_time(fixture.clock.system_time() + ms(3));
        fixture.step_to_millis(step);
    }
    assert_matches!(log.runs()[..], [100..=103]);
}

#[test]
fn at_times_runs_once_after_suspend_unless_burst() {
    for (missed, late_runs) in [(Skip, 1), (Delay, 1), (Burst, 5)] {
        let fixture = Fixture::new();
        let log = fixture.log();
        fixture.scheduler.repeat(hourly().on_missed(missed), log.repeating_job()).unwrap();
        fixture.clock.set_system_time(wall_time(HOUR * 6 - ms(10)));
        fixture.step_to_millis(20);
        assert_eq!(log.runs(), [vec![1; late_runs], vec![10]].concat(), "{missed:?}");
    }
}

#[test]
fn clock_step_backward_repeats_no_run() {
    let fixture = Fixture::new();
    let log = fixture.log();
    fixture.scheduler.repeat(hourly(), log.repeating_job()).unwrap();
    fixture.clock.advance(HOUR);
    fixture.clock.set_system_time(wall_time(ms(0)));
    (0..2).for_each(|_| fixture.clock.advance(HOUR));
    assert_eq!(log.runs(), [3_600_000, 3 * 3_600_000]);
}

#[test]
fn at_times_ends_with_its_iterator() {
    let fixture = Fixture::new();
    let (jobs, log, panicking_log) = (&fixture.scheduler, fixture.log(), fixture.log());
    let times = [5, 5, 3, 9].map(|millis| wall_time(ms(millis)));
    jobs.repeat(Repeat::at_times(times).on_missed(Burst), log.repeating_job()).unwrap();
    let empty = jobs.repeat(Repeat::at_times(None::<SystemTime>), log.repeating_job()).unwrap();
    let panics = (1..).inspect(|&n| assert!(n < 3)).map(|n| wall_time(ms(n)));
    jobs.repeat(Repeat::at_times(panics), panicking_log.repeating_job()).unwrap();
    assert!(!jobs.cancel(empty));
    fixture.step_to_millis(20);
    assert_eq!((log.runs(), panicking_log.runs()), (vec![5, 9], vec![1, 2]));
    assert_eq!((jobs.len(), log.clone_count(), jobs.stats().panics()), (0, 0, 1));
}

#[test]
fn at_times_with_many_past_times_delays_no_other_job() {
    let fixture = Fixture::new();
    let (jobs, log, endless_log) = (&fixture.scheduler, fixture.log(), fixture.log());
    let backlog =
        (0..5000).rev().map(|age| wall_time(ms(0)) - secs(age)).chain([wall_time(ms(20))]);
    jobs.repeat(Repeat::at_times(backlog), log.repeating_job()).unwrap();
    let endless = Repeat::at_times(std::iter::repeat(wall_time(ms(2)))).on_missed(Burst);
    let key = jobs.repeat(endless, endless_log.repeating_job()).unwrap();
    fixture.step_to_millis(30);
    assert_eq!((log.runs(), endless_log.runs()), (vec![1, 20], vec![2]));
    assert!(jobs.cancel(key));
}

#[test]
fn reschedule_moves_one_calendar_run() {
    let fixture = Fixture::new();
    let (jobs, log) = (&fixture.scheduler, fixture.log());
    let times = || Repeat::at_times([10, 20, 30].map(|millis| wall_time(ms(millis))));
    let key = jobs.repeat(times(), log.repeating_job()).unwrap();
    assert!(jobs.reschedule(key, ms(4)));
    jobs.repeat(times().first_after(ms(25)), log.repeating_job()).unwrap();
    fixture.step_to_millis(40);
    assert_eq!(log.runs(), [4, 20, 25, 30, 30]);
}

#[test]
fn run_at_system_time_fires_no_timer_until_due() {
    let fixture = Fixture::with_builder(one_shard().ring_capacity(64));
    let (jobs, log) = (&fixture.scheduler, fixture.log());
    for n in 1..=20_000 {
        jobs.run_at_system_time(wall_time(HOUR + secs(n)), log.one_shot_job()).unwrap();
    }
    (0..100).for_each(|_| fixture.clock.advance(secs(1)));
    assert_eq!(jobs.stats().shards[0].fired, 0);
    fixture.clock.set_system_time(wall_time(HOUR + secs(5000)));
    fixture.clock.advance(ms(1));
    assert_eq!((log.runs().len(), jobs.stats().shards[0].fired), (5000, 5000));
}

#[test]
fn run_at_system_time_wakes_shard_once_per_second_while_pending() {
    let engine = Scheduler::spawn(one_shard()).unwrap();
    let jobs = engine.scheduler();
    let wakeups_during = |window: Duration| {
        let (started_at, before) = (Instant::now(), jobs.stats().shards[0].wakeups);
        std::thread::sleep(window);
        (jobs.stats().shards[0].wakeups - before, started_at.elapsed().as_secs())
    };
    // The shard sleeps until this job, so the wall-clock job must wake it to start the clock
    // checks.
    jobs.run_after(HOUR, || ()).unwrap();
    std::thread::sleep(ms(100));
    let key = jobs.run_at_system_time(SystemTime::now() + 2 * HOUR, || ()).unwrap();
    std::thread::sleep(ms(200));
    let (wakeups, seconds) = wakeups_during(ms(2200));
    assert!((1..=seconds + 1).contains(&wakeups), "{wakeups} in {seconds} s");
    assert!(jobs.cancel(key));
    assert!(wakeups_during(ms(2200)).0 <= 1);

    let (time, (ran, runs)) = (SystemTime::now() + ms(20), mpsc::channel());
    jobs.run_at_system_time(time, move || ran.send(SystemTime::now()).unwrap()).unwrap();
    assert!(runs.recv_timeout(TEST_TIMEOUT).unwrap() >= time);
}
