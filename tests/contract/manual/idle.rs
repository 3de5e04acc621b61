//! An event loop that follows `next_timeout` does not wake while nothing is due.

use crate::support::{HOUR, SLOTS_PER_PAGE, TimerBackend, ms, secs, test_each_backend, wait_until};

test_each_backend!(
    next_timeout_is_none_when_empty,
    wakeups_scale_with_expiries_not_ticks,
    wakeups_are_at_most_one_per_second_with_distant_timers,
    wakeups_stop_once_empty_and_trimmed,
    sweep_of_many_cancelled_timers_takes_several_passes,
);

fn next_timeout_is_none_when_empty<S: TimerBackend<u64>>() {
    assert_eq!(S::new().run_event_loop(ms(0), HOUR).polls, [ms(0)]);
}

fn wakeups_scale_with_expiries_not_ticks<S: TimerBackend<u64>>() {
    let mut backend = S::new();
    let deadlines = Vec::from_iter((1..200).map(|n| ms(500 * n)).chain([HOUR, 1000 * HOUR]));
    deadlines.iter().for_each(|&deadline| _ = backend.schedule_at_offset(deadline, 0));
    assert_eq!(backend.run_event_loop(ms(0), 2000 * HOUR).polls[1..], deadlines);
}

fn wakeups_are_at_most_one_per_second_with_distant_timers<S: TimerBackend<u64>>() {
    let mut backend = S::new();
    (0..3 * SLOTS_PER_PAGE as u64).for_each(|n| _ = backend.schedule_at_offset(HOUR + ms(n), n));
    let polls = backend.run_event_loop(ms(0), secs(600)).polls;
    assert!(polls.array_windows().all(|&[earlier, later]| later - earlier >= secs(1)), "{polls:?}");
}

fn sweep_of_many_cancelled_timers_takes_several_passes<S: TimerBackend<u64>>() {
    let mut backend = S::new();
    let keys = Vec::from_iter(
        (0..5 * SLOTS_PER_PAGE as u64).map(|n| backend.schedule_at_offset(ms(1000 + n % 900), n)),
    );
    backend.run_event_loop(ms(0), ms(0));
    keys.iter().for_each(|&key| _ = backend.cancel(key));
    let passes = backend.run_event_loop(ms(0), ms(1999)).polls.len();
    assert!(passes > keys.len() / SLOTS_PER_PAGE * 4, "{passes} passes");
}

fn wakeups_stop_once_empty_and_trimmed<S: TimerBackend<u64>>() {
    for count in [1, 100, 3 * SLOTS_PER_PAGE as u64] {
        let mut backend = S::new();
        let keys = Vec::from_iter((0..count).map(|n| backend.schedule_at_offset(secs(60 + n), n)));
        backend.run_event_loop(ms(0), ms(0));
        keys.iter().for_each(|&key| _ = backend.cancel(key));
        // The loop may still wake at the first cancelled deadline, 60 s.
        let polls = backend.run_event_loop(ms(0), secs(65)).polls;
        assert!(polls.len() < 50, "{polls:?}");
        // Another test's thread, preempted while it pins the epoch, can delay the last page
        // release.
        wait_until("next_timeout returns None", || {
            backend.poll(secs(65)).is_empty()
                && backend.next_timeout(backend.at(secs(65))).is_none()
        });
    }
}
