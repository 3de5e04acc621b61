use std::pin::pin;
use std::sync::Barrier;

use shardwheel::time::Sleep;

use super::*;

#[test]
fn sleep_is_small_send_sync_and_unpin() {
    fn assert_send_sync_unpin<T: Send + Sync + Unpin>() {}
    assert_send_sync_unpin::<Sleep>();
    assert_send_sync_unpin::<Handle>();
    assert!(size_of::<Sleep>() <= 40);
    assert_eq!(size_of::<Option<Sleep>>(), size_of::<Sleep>());
}

#[test]
fn sleep_owns_timer_only_from_first_poll_to_drop() {
    let (_engine, time, clock) = spawn_manual();
    let (task, sleep) = (MockTask::new(), time.sleep(ms(10)));
    assert_eq!(time.pending(), 0);
    let sleep = task.poll_expect_pending(sleep);
    assert_eq!((time.pending(), task.waker_clone_count()), (1, 1));
    drop(sleep);
    assert_eq!((time.pending(), task.waker_clone_count()), (0, 0));
    clock.advance(HOUR);
    assert_eq!(task.wake_count(), 0);
}

#[test]
fn sleep_is_pending_until_exact_deadline_then_stays_ready() {
    let (_engine, time, clock) = spawn_manual();
    let task = MockTask::new();
    let mut sleep = task.poll_expect_pending(time.sleep(ms(10)));
    clock.advance(ms(10) - Duration::from_nanos(1));
    assert!(task.poll(&mut sleep).is_pending() && !sleep.is_elapsed());
    assert_eq!(task.wake_count(), 0);
    clock.advance(Duration::from_nanos(1));
    assert_eq!(task.wake_count(), 1);
    assert!(sleep.is_elapsed());
    assert!(task.poll(&mut sleep).is_ready() && task.poll(&mut sleep).is_ready());
}

#[test]
fn sleep_counts_from_call_not_first_poll() {
    let (_engine, time, clock) = spawn_manual();
    let mut sleep = time.sleep(ms(10));
    clock.advance(ms(10));
    assert!(MockTask::new().poll(&mut sleep).is_ready());
}

#[test]
fn sleep_with_elapsed_deadline_needs_no_timer() {
    let before_start = Instant::now();
    let engine = Engine::spawn(Builder::new().shards(1).max_timers(1)).unwrap();
    let (time, task) = (engine.handle(), MockTask::new());
    let _only_timer = task.poll_expect_pending(time.sleep(HOUR));
    assert!(task.poll(&mut time.sleep_until(before_start)).is_ready());
    for _ in 0..1000 {
        assert!(task.poll_past_yield(&mut time.sleep(Duration::ZERO)).is_ready());
        assert!(task.poll_past_yield(&mut time.sleep_until(Instant::now())).is_ready());
    }
}

#[test]
fn sleep_is_never_early_under_busy_polling() {
    let task = MockTask::new();
    for micros in 0..300 {
        let delay = Duration::from_micros(micros);
        let started = Instant::now();
        let mut sleep = shardwheel::time::sleep(delay);
        assert!(sleep.deadline() >= started + delay);
        while task.poll(&mut sleep).is_pending() {}
        assert!(Instant::now() >= sleep.deadline());
    }
}

#[test]
fn deadline_returns_requested_instant() {
    let before_start = Instant::now();
    let (_engine, time, clock) = spawn_manual();
    let unaligned_delay = Duration::from_nanos(1_234_567);
    assert_eq!(time.sleep(unaligned_delay).deadline(), clock.now() + unaligned_delay);
    for deadline in
        [before_start, clock.now() + unaligned_delay, clock.now() + HOUR * 24 * 365 * 490]
    {
        assert_eq!(time.sleep_until(deadline).deadline(), deadline);
    }
    let beyond_range = clock.now() + HOUR * 24 * 365 * 600;
    assert!(time.sleep_until(beyond_range).deadline() > beyond_range);
}

#[test]
fn poll_replaces_previous_waker() {
    let (_engine, time, clock) = spawn_manual_with(Builder::new().max_timers(1));
    let (first, second) = (MockTask::new(), MockTask::new());
    let _sleep = second.poll_expect_pending(first.poll_expect_pending(time.sleep(ms(10))));
    assert_eq!((time.pending(), first.waker_clone_count()), (1, 0));
    clock.advance(ms(10));
    assert_eq!((first.wake_count(), second.wake_count()), (0, 1));
}

#[test]
fn reset_earlier_or_later_wakes_task_without_another_poll() {
    let (_engine, time, clock) = spawn_manual();
    for (first, last) in [(ms(10), ms(50)), (HOUR, ms(15)), (Duration::MAX, ms(15))] {
        let task = MockTask::new();
        let mut sleep = task.poll_expect_pending(time.sleep(first));
        sleep.reset_after(ms(60_000));
        sleep.reset(clock.now() + last);
        clock.advance(last - ms(1));
        assert_eq!(task.wake_count(), 0);
        clock.advance(ms(1));
        assert_eq!(task.wake_count(), 1);
        assert!(task.poll(&mut sleep).is_ready());
    }
}

#[test]
fn reset_to_past_wakes_task_on_frozen_clock() {
    let (_engine, time, clock) = spawn_manual();
    let (task, start) = (MockTask::new(), clock.now());
    let mut sleep = task.poll_expect_pending(time.sleep(HOUR));
    clock.advance(ms(5));
    sleep.reset(start);
    wait_until("the task is woken", || task.wake_count() == 1);
    assert!(task.poll(&mut sleep).is_ready());
}

#[test]
fn reset_after_firing_rearms_through_tokio_signature() {
    let (_engine, time, clock) = spawn_manual();
    let task = MockTask::new();
    let mut sleep = pin!(time.sleep(ms(10)));
    for round in 1..=4 {
        assert!(task.poll(&mut sleep).is_pending());
        clock.advance(ms(10));
        assert_eq!(task.wake_count(), round);
        // Every other firing is reset before the task has seen it.
        assert!(round % 2 == 0 || task.poll(&mut sleep).is_ready());
        sleep.as_mut().reset(tokio::time::Instant::from_std(clock.now()) + ms(10));
    }
}

#[test]
fn reset_to_later_sends_no_notification() {
    let (_engine, time, clock) = spawn_manual_with(Builder::new().ring_capacity(1));
    let task = MockTask::new();
    let mut sleeps: Vec<_> =
        (0..1000).map(|_| task.poll_expect_pending(time.sleep(ms(10)))).collect();
    clock.advance(ms(1));
    let overflows = || time.stats().shards.iter().map(|shard| shard.ring_overflows).sum::<u64>();
    let before = overflows();
    sleeps.iter_mut().for_each(|sleep| sleep.reset_after(HOUR));
    assert_eq!(overflows(), before);
    clock.advance(ms(1));
    sleeps.iter_mut().for_each(|sleep| sleep.reset_after(ms(5)));
    assert!(overflows() > before, "an earlier reset must overflow a ring of capacity 1");
}

#[test]
fn sleep_with_huge_delay_neither_overflows_nor_fires() {
    let (_engine, time, clock) = spawn_manual();
    let task = MockTask::new();
    let huge = [Duration::MAX, ms(u64::MAX), HOUR * 24 * 365 * 5];
    let mut sleeps = huge.map(|delay| task.poll_expect_pending(time.sleep(delay)));
    for delay in huge {
        drop(task.poll_expect_pending(time.timeout(delay, std::future::pending::<()>())));
        sleeps[2].reset_after(delay);
    }
    clock.advance(HOUR * 24);
    sleeps[1].reset_after(ms(10));
    clock.advance(ms(10));
    assert_eq!(task.wake_count(), 1);
    assert_eq!(sleeps.each_mut().map(|sleep| task.poll(sleep).is_ready()), [false, true, false]);
    clock.advance(Duration::MAX);
    assert!(task.poll(&mut sleeps[0]).is_pending() && sleeps[0].deadline() > clock.now());
}

#[test]
fn advance_wakes_all_due_sleeps() {
    let (_engine, time, clock) = spawn_manual();
    let task = MockTask::new();
    let _sleeps: Vec<_> = (0..5000).map(|_| task.poll_expect_pending(time.sleep(ms(5)))).collect();
    clock.advance(ms(5));
    assert_eq!((task.wake_count(), task.waker_clone_count(), time.pending()), (5000, 0, 0));
}

#[test]
fn waker_panic_loses_no_other_sleep() {
    let (_engine, time, clock) = spawn_manual();
    let tasks = [MockTask::new(), MockTask::on_wake(|| panic!("in a waker")), MockTask::new()];
    let mut sleeps = tasks.each_ref().map(|task| task.poll_expect_pending(time.sleep(ms(5))));
    clock.advance(ms(5));
    assert_eq!(tasks.each_ref().map(MockTask::wake_count), [1, 1, 1]);
    assert_eq!((time.stats().panics(), time.pending()), (1, 0));
    assert!(sleeps.iter_mut().all(|sleep| tasks[0].poll(sleep).is_ready()));
}

#[test]
fn poll_racing_with_advance_loses_no_wakeup() {
    const ROUNDS: usize = 2000;
    let (_engine, time, clock) = spawn_manual();
    let barrier = Arc::new(Barrier::new(2));
    let advancer = thread::spawn({
        let barrier = Arc::clone(&barrier);
        move || {
            for _ in 0..ROUNDS {
                barrier.wait();
                clock.advance(ms(2));
                barrier.wait();
            }
        }
    });
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..ROUNDS {
        let (deadline, tasks) = (time.now() + ms(1), [MockTask::new(), MockTask::new()]);
        let mut sleep = time.sleep_until(deadline);
        barrier.wait();
        let mut last = (&tasks[0], Poll::Pending);
        for _ in 0..random.usize(1..200) {
            if random.bool() {
                sleep = time.sleep_until(deadline);
            }
            let task = &tasks[random.usize(..2)];
            last = (task, task.poll(&mut sleep));
        }
        barrier.wait();
        wait_until("the task is ready or woken", || last.1.is_ready() || last.0.wake_count() > 0);
    }
    advancer.join().unwrap();
    assert_eq!(time.pending(), 0);
}
