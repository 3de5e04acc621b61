//! The limit on how late a run may start, and lateness in the statistics.

use std::sync::mpsc;
use std::time::Duration;

use shardwheel::MissedTickBehavior::{Burst, Skip};
use shardwheel::Repeat;

use crate::fixture::{DAY, Fixture, one_shard, periodic_calendar_and_list, wall_time};
use crate::support::{HOUR, ms, secs};

#[test]
fn max_lateness_runs_daily_job_after_suspend_only_if_recent() {
    for (resume_delay, runs) in [(10 * HOUR, 0), (secs(301), 0), (secs(300), 1), (secs(30), 1)] {
        for nightly in periodic_calendar_and_list(DAY) {
            let fixture = Fixture::new();
            let log = fixture.log();
            fixture.scheduler.repeat(nightly.max_lateness(secs(300)), log.repeating_job()).unwrap();
            fixture.clock.set_system_time(wall_time(3 * DAY + resume_delay - secs(1)));
            fixture.clock.advance(secs(1));
            assert_eq!(log.runs().len(), runs, "{resume_delay:?}");
            assert_eq!(fixture.scheduler.stats().dropped_jobs(), 1 - runs as u64);
            fixture.clock.advance(DAY - resume_delay);
            assert_eq!(log.runs().len(), runs + 1, "the next night, after {resume_delay:?}");
        }
    }
}

#[test]
fn max_lateness_gives_executor_occurrence_within_limit() {
    for nightly in periodic_calendar_and_list(DAY) {
        let (fixture, due) = Fixture::with_queue();
        fixture.scheduler.repeat(nightly.max_lateness(secs(300)), |_, _| ()).unwrap();
        fixture.clock.set_system_time(wall_time(3 * DAY));
        fixture.clock.advance(secs(30));
        assert_eq!(due.try_recv().unwrap().system_time(), Some(wall_time(3 * DAY)));
    }
}

#[test]
fn max_lateness_skips_only_late_runs_after_stall() {
    let rate = || Repeat::fixed_rate(ms(100));
    let [calendar, list] = periodic_calendar_and_list(ms(100));
    let cases = [
        (rate().on_missed(Skip), 20, vec![600, 700]),
        (rate().on_missed(Skip), 60, vec![550, 600, 700]),
        (rate().on_missed(Burst), 160, vec![550, 550, 600, 700]),
        (calendar.on_missed(Burst), 160, vec![550, 550, 600, 700]),
        (list.on_missed(Burst), 160, vec![550, 550, 600, 700]),
        (Repeat::fixed_delay(ms(100)), 20, vec![650]),
    ];
    for (repeat, limit, expected) in cases {
        let (fixture, name) = (Fixture::new(), format!("{repeat:?}"));
        let log = fixture.log();
        fixture.scheduler.repeat(repeat.max_lateness(ms(limit)), log.repeating_job()).unwrap();
        fixture.clock.advance(ms(550));
        fixture.step_to_millis(700);
        assert_eq!(log.runs(), expected, "{name}");
    }
}

#[test]
fn max_lateness_includes_time_in_executor_queue() {
    let (fixture, due) = Fixture::with_queue();
    let log = fixture.log();
    fixture
        .scheduler
        .repeat(Repeat::fixed_rate(ms(100)).max_lateness(ms(20)), log.repeating_job())
        .unwrap();
    for now in [130, 210] {
        fixture.step_to_millis(now);
        due.try_recv().unwrap().run();
    }
    assert_eq!((log.runs(), fixture.scheduler.stats().dropped_jobs()), (vec![210], 1));
}

#[test]
fn max_lateness_excludes_tick_rounding() {
    let fixture = Fixture::with_builder(one_shard().tick(secs(1)));
    let log = fixture.log();
    let repeat = Repeat::fixed_rate(ms(1500)).max_lateness(Duration::ZERO);
    fixture.scheduler.repeat(repeat, log.repeating_job()).unwrap();
    fixture.advance_steps(5, secs(1));
    assert_eq!(log.runs(), [2000, 3000, 5000]);
}

#[test]
fn stats_overdue_reports_jobs_behind_blocked_job() {
    let fixture = Fixture::new();
    let (jobs, clock) = (fixture.scheduler.clone(), fixture.clock.clone());
    let (report, seen) = mpsc::channel();
    let blocking_job = move || {
        clock.advance(ms(680));
        report.send(jobs.stats().overdue()).unwrap();
    };
    fixture.scheduler.run_after(ms(1), blocking_job).unwrap();
    (0..500).for_each(|_| _ = fixture.scheduler.run_after(ms(1), || ()).unwrap());
    fixture.clock.advance(ms(1));
    assert_eq!((seen.try_recv(), fixture.scheduler.stats().overdue()), (Ok(ms(680)), ms(0)));
}
