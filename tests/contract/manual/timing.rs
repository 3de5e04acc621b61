//! When timers fire: never early, within a tick, in order, and for any input.

use std::time::Duration;

use super::manual_clock_builder;
use crate::spawn_forwarding_engine;
use crate::support::{
    HOUR, ShardedBackend, TimerBackend, YEAR, micros, ms, secs, test_each_backend,
};

const NANO: Duration = Duration::from_nanos(1);

test_each_backend!(
    schedule_rounds_deadline_up_to_tick,
    schedule_with_long_tick_does_not_fire_early,
    schedule_beyond_each_level_fires_on_time,
    schedule_in_past_fires_at_next_tick,
    schedule_before_start_fires_at_first_tick,
    schedule_with_huge_deadline_stays_pending,
    schedule_after_long_uptime_fires_on_time,
    schedule_range_ends_at_documented_limit,
    pop_expired_ignores_backward_clock_step,
    pop_expired_after_jump_of_centuries_fires_all_in_order,
    pop_expired_orders_by_deadline_not_insertion,
    reset_to_earlier_fires_once_at_last_deadline,
    schedule_with_zero_delay_waits_for_next_tick_on_frozen_clock,
    pop_expired_may_stop_at_any_point,
);

fn schedule_rounds_deadline_up_to_tick<S: TimerBackend<u64>>() {
    let mut backend = S::new();
    backend.poll(micros(200_900));
    let key = backend.schedule_at_offset(micros(220_900), 1);
    assert_eq!(backend.deadline(key), Some(backend.at(ms(221))));
    for early in [ms(220), micros(220_800), ms(221) - NANO] {
        assert!(backend.poll(early).is_empty());
    }
    let fired = backend.pop_all(backend.at(ms(221))).remove(0);
    assert_eq!((fired.key, fired.deadline, fired.value), (key, backend.at(ms(221)), 1));
}

fn schedule_with_long_tick_does_not_fire_early<S: TimerBackend<u64>>() {
    let mut backend = S::with_tick(ms(100));
    backend.poll(ms(99));
    backend.schedule_at_offset(ms(199), 1);
    assert_eq!(backend.run_event_loop(ms(99), HOUR).fired, [(ms(200), 1)]);
}

#[test]
fn schedule_counts_delay_from_call_not_last_poll() {
    let mut backend = <ShardedBackend<u64>>::new();
    backend.clock.advance(ms(50));
    backend.timers.schedule(7, ms(30), 1).unwrap();
    let [moved, batched] = [2, 3].map(|value| backend.timers.schedule(7, HOUR, value).unwrap());
    backend.clock.advance(micros(900));
    assert!(backend.timers.reset(moved, ms(40)));
    assert_eq!(backend.timers.reset_many(&[batched], ms(50)), 1);
    assert_eq!(
        backend.run_event_loop(ms(51), HOUR).fired,
        [(ms(80), 1), (ms(91), 2), (ms(101), 3)]
    );
}

fn schedule_beyond_each_level_fires_on_time<S: TimerBackend<u64>>() {
    let spans = [8, 9, 16, 17, 24, 25, 32, 33, 40].map(|bits| 1_u64 << bits);
    let mut ticks: Vec<_> = spans.iter().flat_map(|s| [s + 5, 2 * s + 5, 10 * s + 5]).collect();
    ticks.sort();
    let mut backend = S::new();
    for &tick in &ticks {
        backend.schedule_at_offset(ms(tick), tick);
    }
    let on_time: Vec<_> = ticks.iter().map(|&tick| (ms(tick), tick)).collect();
    assert_eq!(backend.run_event_loop(ms(0), Duration::MAX).fired, on_time);
}

fn schedule_in_past_fires_at_next_tick<S: TimerBackend<u64>>() {
    let mut backend = S::new();
    backend.poll(ms(1000));
    for past in [950, 999, 1000] {
        backend.schedule_at_offset(ms(past), 1);
    }
    assert_eq!(backend.run_event_loop(ms(1000), ms(1001)).fired, [(ms(1001), 1); 3]);

    backend.schedule_at_offset(ms(1002), 2);
    assert_eq!(backend.poll(ms(1101)), [2], "a poll that is 100 ms late must deliver the timer");
}

fn schedule_before_start_fires_at_first_tick<S: TimerBackend<u64>>() {
    let mut backend = S::new();
    let before = backend.start() - ms(5);
    backend.schedule_at(before, 1);
    assert!(backend.pop_all(before).is_empty());
    assert_eq!(backend.run_event_loop(ms(0), HOUR).fired, [(ms(1), 1)]);
}

const HUGE_DELAYS: [Duration; 3] = [Duration::MAX, ms(u64::MAX), secs(5 * YEAR.as_secs())];

fn schedule_with_huge_deadline_stays_pending<S: TimerBackend<u64>>() {
    let mut backend = S::new();
    let keys = HUGE_DELAYS.map(|delay| backend.schedule_at_offset(delay, 0));
    let moved = backend.schedule_at_offset(Duration::MAX, 1);
    let day = 24 * HOUR;
    assert!(backend.poll(day).is_empty());
    assert!(backend.reset_at(moved, backend.at(day + ms(10))));
    assert_eq!(backend.run_event_loop(day, YEAR).fired, [(day + ms(10), 1)]);
    assert_eq!(keys.map(|key| backend.cancel(key)), [Some(0); 3]);
}

#[test]
fn schedule_and_reset_accept_huge_delays() {
    let (builder, clock) = manual_clock_builder(2);
    let (engine, fired) = spawn_forwarding_engine(builder);
    let timers = engine.timers();
    clock.advance(ms(3));
    let mut keys = Vec::new();
    for huge in HUGE_DELAYS {
        let [plain, moved, batched] =
            [huge, ms(1), ms(1)].map(|delay| timers.schedule(7, delay, ()).unwrap());
        assert!(timers.reset(moved, huge));
        assert_eq!(timers.reset_many(&[batched], huge), 1);
        keys.extend([plain, moved, batched]);
    }
    clock.advance(24 * HOUR);
    assert!(keys.iter().all(|&key| timers.deadline(key) > Some(clock.now() + YEAR)));
    assert!(timers.reset(keys[0], ms(10)));
    clock.advance(ms(10));
    assert_eq!(Vec::from_iter(fired.try_iter().map(|timer| timer.key)), keys[..1]);
    assert!(keys[1..].iter().all(|&key| timers.cancel(key).is_some()));
}

fn schedule_after_long_uptime_fires_on_time<S: TimerBackend<u64>>() {
    let mut backend = S::new();
    for now in [31, 32, 36, 40].map(|bits| (1 << bits) - 3) {
        backend.poll(ms(now));
        let on_time = [1, 3, 4, 1000].map(|ticks| (ms(now + ticks), ticks));
        for (deadline, value) in on_time {
            backend.schedule_at_offset(deadline, value);
        }
        assert_eq!(backend.run_event_loop(ms(now), ms(now + 1000)).fired, on_time);
    }
}

fn schedule_range_ends_at_documented_limit<S: TimerBackend<u64>>() {
    let ticks = (1 << 44) - 2;
    let ranges = [(micros(10), micros(10 * ticks)), (micros(100), micros(100 * ticks))];
    for (tick, range) in ranges.into_iter().chain([(ms(1), 500 * YEAR), (secs(60), 500 * YEAR)]) {
        let mut backend = S::with_tick(tick);
        backend.schedule_at_offset(range, 1);
        let beyond = backend.schedule_at_offset(range + NANO, 2);
        assert_eq!(backend.run_event_loop(ms(0), Duration::MAX).fired, [(range, 1)]);
        let too_late = backend.schedule_at_offset(ms(1), 3);
        assert!(backend.run_event_loop(Duration::MAX, Duration::MAX).fired.is_empty());
        assert_eq!([beyond, too_late].map(|key| backend.cancel(key)), [Some(2), Some(3)]);
    }
}

fn pop_expired_ignores_backward_clock_step<S: TimerBackend<u64>>() {
    let mut backend = S::new();
    backend.schedule_at_offset(ms(1005), 1);
    let fired = [1000, 999, 1001, 990, 1005, 1004].map(|now| backend.poll(ms(now)).len());
    assert_eq!(fired, [0, 0, 0, 0, 1, 0]);

    backend.schedule_at_offset(ms(1010), 2);
    assert_eq!(backend.next_timeout(backend.at(ms(0))), Some(ms(5)));
}

/// Stepping through the 10¹³ ticks would take hours.
fn pop_expired_after_jump_of_centuries_fires_all_in_order<S: TimerBackend<u64>>() {
    let mut backend = S::new();
    for year in (1..=400).rev() {
        backend.schedule_at_offset(YEAR * year, year.into());
    }
    assert_eq!(backend.poll(400 * YEAR), Vec::from_iter(1..=400));
}

fn pop_expired_orders_by_deadline_not_insertion<S: TimerBackend<u64>>() {
    let mut backend = S::new();
    backend.schedule_at_offset(ms(5000), 5000);
    backend.run_event_loop(ms(0), ms(4990));
    backend.poll(ms(4990));
    backend.schedule_at_offset(ms(4995), 4995);
    assert_eq!(backend.poll(ms(6000)), [4995, 5000]);
}

fn reset_to_earlier_fires_once_at_last_deadline<S: TimerBackend<u64>>() {
    let cases: [(&[Duration], _); 4] = [
        (&[secs(10), ms(15)], ms(15)),
        (&[Duration::MAX, ms(15)], ms(15)),
        (&[secs(10), ms(1)], ms(6)),
        (&[secs(10), secs(60), ms(15)], ms(15)),
    ];
    for (deadlines, due) in cases {
        let mut backend = S::new();
        let key = backend.schedule_at_offset(deadlines[0], 1);
        for &deadline in &deadlines[1..] {
            backend.run_event_loop(ms(5), ms(5));
            assert!(backend.reset_at(key, backend.at(deadline)));
        }
        assert_eq!(backend.run_event_loop(ms(5), HOUR).fired, [(due, 1)]);
    }
}

fn schedule_with_zero_delay_waits_for_next_tick_on_frozen_clock<S: TimerBackend<u64>>() {
    let mut backend = S::new();
    backend.schedule_at_offset(ms(0), 0);
    for tick in 1..5 {
        let now = backend.at(ms(tick));
        assert!(backend.pop_from(0, now).is_some());
        backend.schedule_at(now, 0);
        assert!(backend.pop_from(0, now).is_none());
        assert_eq!(backend.next_timeout(now), Some(ms(1)));
    }
}

fn pop_expired_may_stop_at_any_point<S: TimerBackend<u64>>() {
    let mut backend = S::new();
    for n in 0..300 {
        backend.schedule_at_offset(ms(1 + n / 3 * 1000), n);
    }
    let now = backend.at(HOUR);
    for _ in 0..300 {
        assert_eq!(backend.next_timeout(now), Some(Duration::ZERO));
        assert!(backend.pop_from(0, now).is_some());
    }
    assert!(backend.pop_from(0, now).is_none());
    assert_eq!(backend.next_timeout(now), None);
}

#[test]
fn pop_expired_returns_timer_expired_since_last_none() {
    let mut backend = <ShardedBackend<u64>>::new();
    let key = backend.schedule_at_offset(HOUR, 1);
    assert!(backend.poll(ms(5)).is_empty());
    assert!(backend.timers.expire(key));
    assert_eq!(backend.poll(ms(5)), [1]);
}
