//! `Repeat::calendar` and `Repeat::at_times`, when the system clock has an offset or is stepped.

use std::sync::{Arc, Mutex};
use std::time::UNIX_EPOCH;

use jiff::{Timestamp, ZonedDateTime};
use shardwheel::MissedTickBehavior::Burst;
use shardwheel::Repeat;

use crate::fixture::{DAY, Fixture, RunLog, every, one_shard, wall_time};
use crate::support::values::Counter;
use crate::support::{HOUR, YEAR, ms, secs};

fn repeat_every_ten_seconds(fixture: &Fixture) -> RunLog {
    let log = fixture.log();
    fixture.scheduler.repeat(Repeat::calendar(every(secs(10))), log.repeating_job()).unwrap();
    log
}

#[test]
fn calendar_runs_once_and_is_queried_once_after_step_from_epoch() {
    for tick in [ms(1), secs(1)] {
        let fixture = Fixture::with_builder(one_shard().tick(tick));
        fixture.clock.set_system_time(UNIX_EPOCH);
        let (log, call_count, mut calendar) = (fixture.log(), Counter::default(), every(secs(10)));
        let shared_call_count = call_count.clone();
        let counted = move |time| calendar(time).inspect(|_| _ = shared_call_count.add());
        fixture.scheduler.repeat(Repeat::calendar(counted), log.repeating_job()).unwrap();
        fixture.clock.set_system_time(wall_time(secs(0)));
        fixture.advance_steps(20, secs(1));
        assert_eq!((log.runs(), call_count.get()), (vec![1000, 10_000, 20_000], 4));

        fixture.clock.set_system_time(UNIX_EPOCH);
        fixture.advance_steps(10, secs(1));
        assert_eq!((&log.runs()[3..], call_count.get()), (&[30_000][..], 6));
    }
}

#[test]
fn at_times_skips_missed_times_within_one_tick() {
    let fixture = Fixture::with_builder(one_shard().tick(secs(1)));
    let (log, other) = (fixture.log(), fixture.log());
    let times = (1..).map(|n| wall_time(secs(10 * n)));
    fixture.scheduler.repeat(Repeat::at_times(times), log.repeating_job()).unwrap();
    fixture.scheduler.run_after(secs(1), other.one_shot_job()).unwrap();
    fixture.clock.set_system_time(wall_time(secs(10_000_000)));
    fixture.advance_steps(20, secs(1));
    assert_eq!((log.runs(), other.runs()), (vec![1000, 10_000, 20_000], vec![1000]));
    assert_eq!(fixture.scheduler.stats().fired(), 4);
}

#[test]
fn calendar_keeps_later_runs_after_forward_step_is_reverted() {
    for clock_offset in [secs(300), HOUR, DAY, 70 * YEAR] {
        let fixture = Fixture::new();
        let log = repeat_every_ten_seconds(&fixture);
        fixture.advance_steps(12, secs(1));
        fixture.clock.set_system_time(wall_time(secs(12) + clock_offset));
        fixture.advance_steps(10, secs(1));
        fixture.clock.set_system_time(wall_time(secs(22)));
        fixture.advance_steps(20, secs(1));
        assert_eq!(log.runs(), [10_000, 13_000, 20_000, 30_000, 40_000], "{clock_offset:?}");
    }
}

#[test]
fn calendar_keeps_later_runs_after_initial_offset_is_corrected() {
    for (clock_offset, seconds_before_step) in [(HOUR, 0), (HOUR, 25), (70 * YEAR, 25)] {
        let fixture = Fixture::new();
        fixture.clock.set_system_time(wall_time(clock_offset));
        let log = repeat_every_ten_seconds(&fixture);
        fixture.advance_steps(seconds_before_step, secs(1));
        fixture.clock.set_system_time(wall_time(secs(seconds_before_step.into())));
        fixture.advance_steps(40 - seconds_before_step, secs(1));
        assert_eq!(log.runs(), [10_000, 20_000, 30_000, 40_000], "{clock_offset:?}");
    }
}

#[test]
fn calendar_keeps_frequent_runs_after_long_lived_offset_is_corrected() {
    for clock_offset in [secs(70), HOUR] {
        let fixture = Fixture::new();
        let log = repeat_every_ten_seconds(&fixture);
        fixture.advance_steps(720, secs(10));
        fixture.clock.set_system_time(wall_time(2 * HOUR - clock_offset));
        fixture.advance_steps(20, secs(1));
        assert_eq!(log.runs()[719..], [7_200_000, 7_210_000, 7_220_000], "{clock_offset:?}");
    }
}

#[test]
fn calendar_does_not_repeat_late_or_rescheduled_run_after_backward_step() {
    // Midnight is 16 hours away. The clock steps to 00:10, and then back to 23:40.
    let fixture = Fixture::new();
    let log = fixture.log();
    fixture.scheduler.repeat(Repeat::calendar(every(DAY)), log.repeating_job()).unwrap();
    for time in [16 * HOUR + secs(600), 16 * HOUR - secs(1200)] {
        fixture.clock.set_system_time(wall_time(time));
        fixture.advance_steps(2, secs(1));
    }
    fixture.advance_steps(24, HOUR);
    assert_eq!(log.runs(), [1000]);

    for step in [secs(2), HOUR] {
        let fixture = Fixture::new();
        let log = fixture.log();
        let nightly =
            fixture.scheduler.repeat(Repeat::calendar(every(DAY)), log.repeating_job()).unwrap();
        assert!(fixture.scheduler.reschedule(nightly, secs(1)));
        fixture.clock.advance(secs(1));
        fixture.clock.set_system_time(wall_time(secs(1)) - step);
        fixture.advance_steps(39, HOUR);
        assert_eq!(log.runs(), [1000], "{step:?}");
        fixture.advance_steps(3, HOUR);
        assert_eq!(log.runs().len(), 2, "{step:?}");
    }
}

#[test]
fn calendar_runs_time_that_passes_before_backward_step_is_detected() {
    let fixture = Fixture::new();
    fixture.clock.set_system_time(wall_time(YEAR));
    let log = repeat_every_ten_seconds(&fixture);
    fixture.clock.advance(secs(1));
    fixture.clock.set_system_time(wall_time(secs(8)));
    fixture.clock.advance(secs(3));
    assert_eq!(log.runs(), [4000]);
}

#[test]
fn calendar_follows_clock_correction_during_run() {
    let fixture = Fixture::new();
    fixture.clock.set_system_time(wall_time(DAY));
    let (log, clock) = (fixture.log(), fixture.clock.clone());
    let job = log.repeating_job_then(move |_, _, run| {
        if run == 1 {
            clock.set_system_time(wall_time(secs(10)));
        }
    });
    fixture.scheduler.repeat(Repeat::calendar(every(secs(10))), job).unwrap();
    fixture.advance_steps(30, secs(1));
    assert_eq!(log.runs(), [10_000, 20_000, 30_000]);
}

#[test]
fn calendar_repeats_no_run_after_small_backward_step() {
    for step in [2, 15, 45, 60] {
        let fixture = Fixture::new();
        let log = repeat_every_ten_seconds(&fixture);
        fixture.advance_steps(21, secs(1));
        fixture.clock.set_system_time(wall_time(secs(21)) - secs(step));
        fixture.advance_steps(9 + step as u32, secs(1));
        assert_eq!(log.runs(), [10_000, 20_000, 1000 * (30 + step)]);
    }
    for step in [secs(2), HOUR, 2 * HOUR] {
        let fixture = Fixture::new();
        let log = fixture.log();
        // Midnight is 16 hours away.
        fixture.scheduler.repeat(Repeat::calendar(every(DAY)), log.repeating_job()).unwrap();
        fixture.advance_steps(16, HOUR);
        fixture.clock.set_system_time(wall_time(16 * HOUR) - step);
        fixture.advance_steps(23, HOUR);
        assert_eq!(log.runs().len(), 1, "{step:?}");
        fixture.advance_steps(3, HOUR);
        assert_eq!(log.runs().len(), 2, "{step:?}");
    }
}

#[test]
fn calendar_with_burst_runs_every_missed_time() {
    let fixture = Fixture::new();
    let log = fixture.log();
    fixture
        .scheduler
        .repeat(Repeat::calendar(every(HOUR)).on_missed(Burst), log.repeating_job())
        .unwrap();
    fixture.clock.set_system_time(wall_time(6 * HOUR - ms(10)));
    fixture.step_to_millis(20);
    assert_eq!(log.runs(), [1, 1, 1, 1, 1, 10]);
}

#[test]
fn calendar_ends_on_none_or_panic_and_retries_non_advancing_time() {
    let fixture = Fixture::new();
    let (jobs, finite_log, panicking_log, invalid_log) =
        (&fixture.scheduler, fixture.log(), fixture.log(), fixture.log());
    assert!(
        !jobs.cancel(jobs.repeat(Repeat::calendar(|_| None), finite_log.repeating_job()).unwrap())
    );
    let once = |time| Some(wall_time(secs(2))).filter(|&only| only > time);
    jobs.repeat(Repeat::calendar(once), finite_log.repeating_job()).unwrap();
    jobs.repeat(
        Repeat::calendar(move |time| Some(once(time).unwrap())),
        panicking_log.repeating_job(),
    )
    .unwrap();
    let initially_non_advancing =
        |time| Some(if time < wall_time(secs(3)) { time } else { time + secs(4) });
    jobs.repeat(Repeat::calendar(initially_non_advancing), invalid_log.repeating_job()).unwrap();
    fixture.advance_steps(9, secs(1));
    assert_eq!(
        (finite_log.runs(), panicking_log.runs(), invalid_log.runs()),
        (vec![2000], vec![2000], vec![7000])
    );
    assert_eq!((jobs.len(), jobs.stats().panics()), (1, 1));
}

#[test]
fn calendar_with_cron_keeps_local_time_across_dst_transitions() {
    for start in ["2026-03-27T09:00[Europe/Berlin]", "2026-10-23T09:00[Europe/Berlin]"] {
        let (fixture, start) = (Fixture::new(), start.parse::<ZonedDateTime>().unwrap());
        fixture.clock.set_system_time(start.timestamp().try_into().unwrap());
        let zone = start.time_zone().clone();
        let local = move |time| Timestamp::try_from(time).unwrap().to_zoned_datetime(zone.clone());
        let schedule: croner::Cron = "0 4 * * *".parse().unwrap();
        let (in_zone, hours) = (local.clone(), Arc::new(Mutex::new(Vec::new())));
        let nightly = move |time| schedule.iter_after(in_zone(time)).next()?.try_into().ok();
        let job_hours = Arc::clone(&hours);
        let job = move |jobs: &shardwheel::Scheduler, _| {
            job_hours.lock().unwrap().push(local(jobs.system_time()).hour());
        };
        fixture.scheduler.repeat(Repeat::calendar(nightly), job).unwrap();
        fixture.advance_steps(4 * 24, HOUR);
        assert_eq!(*hours.lock().unwrap(), [4; 4]);
    }
}
