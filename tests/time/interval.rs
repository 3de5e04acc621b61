use shardwheel::time::Interval;
use shardwheel::time::MissedTickBehavior::{self, Burst, Delay, Skip};

use super::*;

/// Consumes every due tick, and returns their scheduled times.
fn take_due_ticks(task: &MockTask, interval: &mut Interval) -> Vec<Instant> {
    let tick = || match interval.poll_tick(&mut task.context()) {
        Poll::Ready(due) => Some(due),
        Poll::Pending => None,
    };
    std::iter::from_fn(tick).collect()
}

/// The times at which a period of 100 ms ticks, if the task is stalled from 100 ms to `until`.
fn record_ticks_after_stall(behavior: MissedTickBehavior, until: u64) -> Vec<u64> {
    let (_engine, time, clock) = spawn_manual();
    let (task, mut interval) = (MockTask::new(), time.interval_at(clock.now() + ms(100), ms(100)));
    interval.set_missed_tick_behavior(behavior);
    clock.advance(ms(100));
    assert_eq!(take_due_ticks(&task, &mut interval).len(), 1);
    clock.advance(ms(until - 100));
    let mut times = Vec::new();
    for now in until..until + 150 {
        times.extend(take_due_ticks(&task, &mut interval).iter().map(|_| now));
        clock.advance(ms(1));
    }
    times
}

#[test]
fn tick_after_miss_bursts_delays_or_skips() {
    assert_eq!(record_ticks_after_stall(Burst, 550), [550, 550, 550, 550, 600]);
    assert_eq!(record_ticks_after_stall(Delay, 550), [550, 650]);
    assert_eq!(record_ticks_after_stall(Skip, 550), [550, 600]);
    assert_eq!(record_ticks_after_stall(Skip, 500), [500, 600]);
}

#[test]
fn tick_five_milliseconds_late_is_not_missed() {
    assert_eq!(record_ticks_after_stall(Delay, 205), [205, 300]);
    assert_eq!(record_ticks_after_stall(Delay, 206), [206, 306]);
}

#[test]
fn tick_is_immediate_at_first_and_defaults_to_burst() {
    let (_engine, time, clock) = spawn_manual();
    let mut interval = time.interval(HOUR);
    assert_eq!((interval.missed_tick_behavior(), interval.period()), (Burst, HOUR));
    assert_eq!(futures_executor::block_on(interval.tick()), clock.now());
}

#[test]
fn tick_does_not_drift_when_period_is_not_multiple_of_engine_tick() {
    for behavior in [Burst, Delay, Skip] {
        let (_engine, time, clock) = spawn_manual_with(Builder::new().tick(ms(10)));
        let (task, start, mut interval) = (MockTask::new(), clock.now(), time.interval(ms(25)));
        interval.set_missed_tick_behavior(behavior);
        for run in 0..1000 {
            let due = start + ms(25 * run);
            assert_eq!(take_due_ticks(&task, &mut interval), [due]);
            assert!(clock.now() - due < ms(10));
            // The run takes 3 ms, and the next begins when the task is woken.
            clock.advance(ms(3));
            clock.advance(start + ms((25 * (run + 1)).next_multiple_of(10)) - clock.now());
            assert_eq!(task.wake_count() as u64, run + 1);
        }
    }
}

#[test]
fn reset_variants_move_schedule() {
    let (_engine, time, clock) = spawn_manual();
    let task = MockTask::new();
    let mut interval = time.interval(ms(100));
    let mut assert_next_tick_in = |millis, reset: &dyn Fn(&mut Interval)| {
        clock.advance(ms(30));
        take_due_ticks(&task, &mut interval);
        reset(&mut interval);
        assert_eq!(interval.deadline(), clock.now() + ms(millis));
        clock.advance(ms(millis));
        assert_eq!(take_due_ticks(&task, &mut interval), [clock.now()]);
        assert_eq!(interval.deadline(), clock.now() + ms(100));
    };
    assert_next_tick_in(100, &Interval::reset);
    assert_next_tick_in(0, &Interval::reset_immediately);
    assert_next_tick_in(7, &|interval| interval.reset_after(ms(7)));
    assert_next_tick_in(250, &|interval| interval.reset_at(clock.now() + ms(250)));
}

#[test]
fn tick_occurs_once_with_huge_period() {
    for behavior in [Burst, Delay, Skip] {
        let (_engine, time, clock) = spawn_manual();
        let (task, mut interval) = (MockTask::new(), time.interval(Duration::MAX));
        interval.set_missed_tick_behavior(behavior);
        clock.advance(HOUR);
        assert_eq!(take_due_ticks(&task, &mut interval).len(), 1);
        interval.reset();
        clock.advance(HOUR * 24 * 365);
        assert_eq!((take_due_ticks(&task, &mut interval).len(), task.wake_count()), (0, 0));
    }
}

#[test]
#[should_panic(expected = "period must not be zero")]
fn interval_panics_on_zero_period() {
    shardwheel::time::interval(Duration::ZERO);
}
