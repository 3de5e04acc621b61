//! Jobs that run once and jobs that repeat, on the shard's thread.

use std::assert_matches;
use std::error::Error;
use std::sync::{Arc, Barrier, Mutex, mpsc};
use std::time::Duration;

use shardwheel::MissedTickBehavior::{Burst, Delay, Skip};
use shardwheel::{Reason, Repeat, after};

use crate::fixture::{Fixture, one_shard, wall_time};
use crate::support::values::Counter;
use crate::support::{TEST_TIMEOUT, ms, secs};

#[test]
fn run_after_runs_once_at_last_deadline() {
    let fixture = Fixture::new();
    let (jobs, log) = (&fixture.scheduler, fixture.log());
    let plain = jobs.run_after(ms(10), log.one_shot_job()).unwrap();
    let sooner = jobs.run_at(fixture.start + secs(10), log.one_shot_job()).unwrap();
    let later = jobs.run_after(ms(5), log.one_shot_job()).unwrap();
    let cancelled = jobs.run_after(ms(5), log.one_shot_job()).unwrap();
    assert!(jobs.reschedule(sooner, ms(15)) && jobs.reschedule_at(later, fixture.start + ms(20)));
    assert_eq!(jobs.deadline(sooner), Some(fixture.start + ms(15)));
    assert!(jobs.cancel(cancelled));
    assert_eq!((jobs.len(), log.clone_count()), (3, 3));

    fixture.step_to_millis(30);
    assert_eq!(log.runs(), [10, 15, 20]);
    for key in [plain, cancelled] {
        assert!(!jobs.cancel(key) && !jobs.reschedule(key, ms(1)) && jobs.deadline(key).is_none());
    }
    assert_eq!((jobs.len(), log.clone_count()), (0, 0));
}

#[test]
fn on_missed_skips_delays_or_bursts() {
    let cases = [
        (None, vec![100, 550, 600, 700]),
        (Some(Skip), vec![100, 550, 600, 700]),
        (Some(Delay), vec![100, 550, 650]),
        (Some(Burst), vec![100, 550, 550, 550, 550, 600, 700]),
    ];
    for (missed, expected) in cases {
        for is_job_slow in [false, true] {
            let fixture = Fixture::new();
            let (log, clock) = (fixture.log(), fixture.clock.clone());
            let repeat = missed.into_iter().fold(Repeat::fixed_rate(ms(100)), Repeat::on_missed);
            let job = log.repeating_job_then(move |_, _, run| {
                if is_job_slow && run == 1 {
                    clock.advance(ms(450));
                }
            });
            fixture.scheduler.repeat(repeat, job).unwrap();
            fixture.step_to_millis(100);
            fixture.clock.advance(if is_job_slow { ms(0) } else { ms(450) });
            fixture.step_to_millis(700);
            assert_eq!(log.runs(), expected, "{missed:?}, slow: {is_job_slow}");
        }
    }
}

#[test]
fn fixed_rate_does_not_drift() {
    for missed in [Skip, Delay, Burst] {
        let fixture = Fixture::with_builder(one_shard().tick(ms(10)));
        let (log, clock) = (fixture.log(), fixture.clock.clone());
        let job = log.repeating_job_then(move |_, _, _| clock.advance(ms(3)));
        fixture.scheduler.repeat(Repeat::fixed_rate(ms(25)).on_missed(missed), job).unwrap();
        for tick in 1..=2500 {
            fixture.clock.advance(fixture.start + ms(10 * tick) - fixture.clock.now());
        }
        let on_time: Vec<_> = (1..=1000u64).map(|n| (25 * n).next_multiple_of(10)).collect();
        assert_eq!(log.runs(), on_time, "{missed:?}");
    }
}

#[test]
fn fixed_delay_counts_from_end_of_run() {
    let fixture = Fixture::new();
    let (log, clock) = (fixture.log(), fixture.clock.clone());
    let job = log.repeating_job_then(move |_, _, _| clock.advance(ms(3)));
    fixture.scheduler.repeat(Repeat::fixed_delay(ms(10)).first_after(ms(2)), job).unwrap();
    fixture.step_to_millis(45);
    assert_eq!(log.runs(), [2, 15, 28, 41]);
}

#[test]
fn fixed_rate_stays_aligned_to_past_start() {
    let fixture = Fixture::new();
    let log = fixture.log();
    fixture.step_to_millis(25);
    fixture
        .scheduler
        .repeat(Repeat::fixed_rate(ms(10)).first_at(fixture.start), log.repeating_job())
        .unwrap();
    fixture.step_to_millis(45);
    assert_eq!(log.runs(), [26, 30, 40]);
}

#[test]
fn cancel_during_run_stops_repeating_job() {
    for from_itself in [true, false] {
        let fixture = Fixture::new();
        let log = fixture.log();
        let job = log.repeating_job_then(move |jobs, key, run| match run {
            3 if from_itself => assert!(jobs.cancel(key) && !jobs.cancel(key)),
            3 => std::thread::scope(|scope| _ = scope.spawn(|| assert!(jobs.cancel(key)))),
            _ => {}
        });
        fixture.scheduler.repeat(Repeat::fixed_rate(ms(10)), job).unwrap();
        fixture.step_to_millis(100);
        assert_eq!(log.runs(), [10, 20, 30]);
        assert_eq!(
            (fixture.scheduler.len(), log.clone_count(), fixture.scheduler.stats().panics()),
            (0, 0, 0)
        );
    }
}

#[test]
fn reschedule_realigns_fixed_rate() {
    let fixture = Fixture::new();
    let log = fixture.log();
    let job = log.repeating_job_then(|jobs, key, run| match run {
        2 => assert!(jobs.deadline(key).is_none() && jobs.reschedule(key, ms(3))),
        4 => assert!(jobs.reschedule(key, Duration::MAX)),
        _ => {}
    });
    let key = fixture.scheduler.repeat(Repeat::fixed_rate(ms(10)), job).unwrap();
    fixture.step_to_millis(100);
    assert_eq!(log.runs(), [10, 20, 23, 33], "the job must pause itself in run 4");
    assert!(fixture.scheduler.reschedule(key, ms(7)));
    fixture.step_to_millis(120);
    assert_eq!(log.runs()[4..], [107, 117]);
    assert_eq!(fixture.scheduler.stats().panics(), 0);
}

#[test]
fn repeat_with_zero_period_runs_once_per_tick() {
    let rates = [Skip, Delay, Burst].map(|missed| Repeat::fixed_rate(ms(0)).on_missed(missed));
    for repeat in rates.into_iter().chain([Repeat::fixed_delay(ms(0))]) {
        let fixture = Fixture::new();
        let (log, other) = (fixture.log(), fixture.log());
        fixture.scheduler.repeat(repeat, log.repeating_job()).unwrap();
        fixture.scheduler.run_after(ms(2), other.one_shot_job()).unwrap();
        fixture.step_to_millis(3);
        fixture.clock.advance(secs(1));
        assert_eq!((log.runs(), other.runs()), (vec![1, 2, 3, 1003], vec![2]));
        assert_eq!(fixture.engine.shutdown().len(), 1);
    }
}

#[test]
fn fixed_rate_shorter_than_tick_is_kept_only_by_burst() {
    for (missed, runs) in [(Skip, 5), (Delay, 5), (Burst, 20)] {
        let fixture = Fixture::new();
        let log = fixture.log();
        let repeat = Repeat::fixed_rate(Duration::from_micros(250)).on_missed(missed);
        fixture.scheduler.repeat(repeat, log.repeating_job()).unwrap();
        fixture.step_to_millis(5);
        assert_eq!(log.runs().len(), runs, "{missed:?}");
    }
}

#[test]
fn fixed_rate_overrun_starves_no_other_job() {
    let fixture = Fixture::new();
    let (slow, other, clock) = (fixture.log(), fixture.log(), fixture.clock.clone());
    let job = slow.repeating_job_then(move |jobs, key, run| match run {
        50 => _ = jobs.cancel(key),
        _ => clock.advance(ms(10)),
    });
    fixture.scheduler.repeat(Repeat::fixed_rate(ms(1)).on_missed(Burst), job).unwrap();
    fixture.scheduler.run_after(ms(100), other.one_shot_job()).unwrap();
    fixture.step_to_millis(1);
    assert_matches!(other.runs()[..], [100..=121]);
}

#[test]
fn run_after_and_repeat_with_huge_durations_stay_pending() {
    let fixture = Fixture::new();
    let (jobs, log, rescheduled_log) = (&fixture.scheduler, fixture.log(), fixture.log());
    let mut keys = Vec::new();
    for huge in [Duration::MAX, ms(u64::MAX), secs(5 * 365 * 86_400)] {
        keys.push(jobs.run_after(huge, log.one_shot_job()).unwrap());
        keys.push(jobs.run_at(after(fixture.start, huge), log.one_shot_job()).unwrap());
        keys.push(
            jobs.repeat(Repeat::fixed_rate(ms(1)).first_after(huge), log.repeating_job()).unwrap(),
        );
        let moved = jobs.run_after(ms(1), log.one_shot_job()).unwrap();
        assert!(jobs.reschedule(moved, huge));
        keys.push(moved);
        let rates = [Skip, Delay, Burst].map(|missed| Repeat::fixed_rate(huge).on_missed(missed));
        for repeat in rates.into_iter().chain([Repeat::fixed_delay(huge)]) {
            keys.push(jobs.repeat(repeat, rescheduled_log.repeating_job()).unwrap());
            assert!(jobs.reschedule(*keys.last().unwrap(), ms(10)));
        }
    }
    fixture.clock.advance(secs(86_400));
    fixture.clock.advance(secs(86_400));
    assert_eq!((log.runs().len(), rescheduled_log.runs().len(), jobs.stats().panics()), (0, 12, 0));
    assert!(keys.into_iter().all(|key| jobs.cancel(key)));
}

#[test]
fn job_panic_is_counted_and_loses_no_run() {
    let fixture = Fixture::new();
    let (jobs, log, others) = (&fixture.scheduler, fixture.log(), fixture.log());
    jobs.repeat(Repeat::fixed_rate(ms(10)), log.repeating_job_then(|_, _, run| assert_ne!(run, 1)))
        .unwrap();
    jobs.run_after(ms(10), others.one_shot_job()).unwrap();
    jobs.run_after(ms(10), || panic!("in a job")).unwrap();
    jobs.run_at_system_time(wall_time(ms(10)), || panic!("in a wall-clock job")).unwrap();
    let panic_on_drop = Counter::default().panic_on_drop();
    let cancels_itself =
        others.repeating_job_then(move |jobs, key, _| _ = (&panic_on_drop, jobs.cancel(key)));
    jobs.repeat(Repeat::fixed_rate(ms(10)), cancels_itself).unwrap();
    fixture.step_to_millis(30);
    assert_eq!((log.runs(), others.runs()), (vec![10, 20, 30], vec![10, 10]));
    assert_eq!((jobs.stats().panics(), jobs.len()), (4, 1));
}

#[test]
fn shutdown_returns_pending_jobs_in_order() {
    let fixture = Fixture::new();
    let (jobs, log) = (&fixture.scheduler, fixture.log());
    jobs.run_after(ms(1), log.one_shot_job()).unwrap();
    let once = jobs.run_after(secs(9), log.one_shot_job()).unwrap();
    let daily = jobs.run_at_system_time(wall_time(secs(5)), log.one_shot_job()).unwrap();
    let poll = jobs.repeat(Repeat::fixed_rate(ms(10)), log.repeating_job()).unwrap();
    fixture.step_to_millis(15);

    let returned = fixture.engine.shutdown();
    let seen = returned.iter().map(|timer| {
        let job = &timer.value;
        (job.key(), timer.deadline - fixture.start, job.repeats(), job.system_time())
    });
    let expected = [
        (poll, ms(20), true, None),
        (daily, secs(5), false, Some(wall_time(secs(5)))),
        (once, secs(9), false, None),
    ];
    assert_eq!(seen.collect::<Vec<_>>(), expected);
    returned.into_iter().for_each(|timer| timer.value.run());
    assert_eq!((log.runs(), log.clone_count()), (vec![1, 10, 15, 15, 15], 0));
    assert!(jobs.is_stopped() && jobs.is_empty() && !jobs.cancel(poll));
}

#[test]
fn drop_engine_drops_jobs_that_own_scheduler_handle() {
    let fixture = Fixture::new();
    let (log, handle) = (fixture.log(), fixture.scheduler.clone());
    let job = log.repeating_job_then(move |_, _, _| _ = handle.len());
    fixture.scheduler.repeat(Repeat::fixed_rate(ms(1)), job).unwrap();
    fixture.step_to_millis(2);
    drop(fixture.engine);
    assert_eq!(log.clone_count(), 0);
}

#[test]
fn schedule_error_returns_rejected_job() {
    let fixture = Fixture::with_builder(one_shard().max_timers(1));
    let (jobs, log) = (&fixture.scheduler, fixture.log());
    let full = log.repeating_job_then(|jobs, _, _| {
        assert_eq!(jobs.run_after(ms(1), || ()).unwrap_err().reason(), Reason::Full);
    });
    let key = jobs.repeat(Repeat::fixed_rate(ms(1)), full).unwrap();
    fixture.step_to_millis(2);
    jobs.run_after(ms(1), log.one_shot_job()).unwrap_err().into_inner().run();
    assert_eq!((log.runs(), jobs.stats().panics()), (vec![1, 2, 2], 0));
    assert!(jobs.cancel(key));

    let foreign = Fixture::with_builder(one_shard().shards(2)).scheduler.shards().last().unwrap();
    let error =
        jobs.with_route(foreign).run_at_system_time(wall_time(ms(1)), || panic!()).unwrap_err();
    assert_eq!(error.reason(), Reason::NoSuchShard);
    error.into_inner().run();

    jobs.stop();
    let error: Box<dyn Error + Send + Sync> = jobs.run_after(ms(1), || ()).unwrap_err().into();
    assert_eq!(error.to_string(), "the timer engine has stopped");
}

#[test]
fn shutdown_or_drop_works_from_jobs_on_two_shards() {
    for calls_shutdown in [true, false] {
        let fixture = Fixture::with_builder(one_shard().shards(2));
        let log = fixture.log();
        fixture.scheduler.run_at_system_time(wall_time(secs(60)), log.one_shot_job()).unwrap();
        let (engine, barrier) =
            (Arc::new(Mutex::new(Some(fixture.engine))), Arc::new(Barrier::new(2)));
        let (report, reports) = mpsc::channel();
        for shard in fixture.scheduler.shards() {
            let (engine, barrier, report) = (engine.clone(), barrier.clone(), report.clone());
            let job = move |_: &_, _| {
                barrier.wait();
                let engine = engine.lock().unwrap().take().filter(|_| calls_shutdown);
                report.send(engine.map_or(0, |engine| engine.shutdown().len())).unwrap();
                barrier.wait();
            };
            fixture.scheduler.with_route(shard).repeat(Repeat::fixed_rate(ms(1)), job).unwrap();
        }
        drop(report);
        fixture.clock.advance(ms(1));
        let returned_count: usize =
            (0..2).map(|_| reports.recv_timeout(TEST_TIMEOUT).unwrap()).sum();
        assert_eq!(returned_count, usize::from(calls_shutdown));
        assert_eq!(reports.recv_timeout(TEST_TIMEOUT), Err(mpsc::RecvTimeoutError::Disconnected));
        assert_eq!((fixture.scheduler.len(), log.clone_count()), (0, 0));
    }
}

#[test]
fn run_after_runs_or_drops_closure_of_any_layout_once() {
    #[derive(Clone, Debug, PartialEq)]
    #[repr(align(64))]
    struct Aligned(u8);

    fn check<T: Clone + PartialEq + Send + 'static>(capture: T) {
        let fixture = Fixture::new();
        let seen = Arc::new(Mutex::new(Vec::new()));
        let keys = [1, 1, 9].map(|delay| {
            let (seen, capture) = (Arc::clone(&seen), capture.clone());
            fixture
                .scheduler
                .run_after(ms(delay), move || seen.lock().unwrap().push(capture))
                .unwrap()
        });
        assert!(fixture.scheduler.cancel(keys[0]));
        assert_eq!(Arc::strong_count(&seen), 3);
        fixture.step_to_millis(2);
        drop(fixture.engine);
        assert!(Arc::into_inner(seen).unwrap().into_inner().unwrap() == [capture]);
    }
    check(());
    check([1u64, 2]);
    check([1u8; 17]);
    check(String::from("on the heap"));
    check(Aligned(7));
}

#[test]
fn run_after_with_small_closure_does_not_allocate() {
    let fixture = Fixture::new();
    let schedule_and_cancel = || {
        let capture = std::hint::black_box([0usize; 3]);
        let key = fixture.scheduler.run_after(secs(1), move || _ = std::hint::black_box(capture));
        assert!(fixture.scheduler.cancel(key.unwrap()));
    };
    schedule_and_cancel();
    fixture.clock.advance(ms(1));
    assert_eq!(allocation_counter::measure(schedule_and_cancel).count_total, 0);
}
