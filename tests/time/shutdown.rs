//! Sleeps on an engine that has stopped or is full.

use std::assert_matches;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use shardwheel::time::Sleep;
use shardwheel::{BuildError, Reason};

use super::*;

fn catch_poll_panic(sleep: &mut Sleep) -> String {
    let panic = catch_unwind(AssertUnwindSafe(|| MockTask::new().poll(sleep))).unwrap_err();
    *panic.downcast().unwrap()
}

#[test]
fn stop_shutdown_and_drop_wake_sleeps_which_then_panic() {
    let stop_methods: [fn(&mut Option<Engine>); 3] = [
        |engine| engine.as_ref().unwrap().stop(),
        |engine| engine.take().unwrap().shutdown(),
        |engine| *engine = None,
    ];
    for stop in stop_methods {
        let (engine, time, _clock) = spawn_manual();
        let (mut engine, task) = (Some(engine), MockTask::new());
        let mut sleep = task.poll_expect_pending(time.sleep(HOUR));
        stop(&mut engine);
        assert_eq!(
            (task.wake_count(), task.waker_clone_count(), sleep.is_elapsed()),
            (1, 0, false)
        );
        sleep.reset_after(ms(1));
        assert!(catch_poll_panic(&mut sleep).ends_with("the timer engine has stopped"));
        assert!(catch_poll_panic(&mut time.sleep(HOUR)).ends_with("the timer engine has stopped"));
    }
}

#[test]
fn stop_leaves_elapsed_sleep_ready() {
    let (engine, time, clock) = spawn_manual();
    let task = MockTask::new();
    let mut fired = task.poll_expect_pending(time.sleep(ms(1)));
    let mut between_ticks = task.poll_expect_pending(time.sleep(Duration::from_micros(1500)));
    clock.advance(Duration::from_micros(1500));
    drop((engine, time));
    assert_eq!(task.wake_count(), 2);
    assert!(task.poll(&mut fired).is_ready() && task.poll(&mut between_ticks).is_ready());
}

#[test]
fn stop_wakes_all_sleeps_when_waker_panics() {
    let (engine, time, _clock) = spawn_manual();
    let tasks = [MockTask::new(), MockTask::on_wake(|| panic!("in a waker")), MockTask::new()];
    let _sleeps = tasks.each_ref().map(|task| task.poll_expect_pending(time.sleep(HOUR)));
    drop(engine);
    assert_eq!(tasks.each_ref().map(MockTask::wake_count), [1, 1, 1]);
}

#[test]
fn drop_engine_works_from_waker() {
    let (engine, time, clock) = spawn_manual();
    let engine = Mutex::new(Some(engine));
    let (dropper, other) =
        (MockTask::on_wake(move || *engine.lock().unwrap() = None), MockTask::new());
    let _sleeps = [
        dropper.poll_expect_pending(time.sleep(ms(1))),
        other.poll_expect_pending(time.sleep(HOUR)),
    ];
    clock.advance(ms(1));
    assert_eq!((dropper.wake_count(), other.wake_count()), (1, 1));
}

#[test]
fn stop_rejects_or_wakes_racing_sleep() {
    for _ in 0..100 {
        let (engine, time, _clock) = spawn_manual();
        let poll_until_refused = || {
            let mut waiting = Vec::new();
            loop {
                // The second poll borrows the timer's waker, to replace it.
                let (mut sleep, tasks) = (time.sleep(HOUR), [MockTask::new(), MockTask::new()]);
                for task in &tasks {
                    if let Poll::Ready(result) = sleep.try_poll(&mut task.context()) {
                        assert_eq!(result, Err(Reason::Stopped));
                        return waiting;
                    }
                }
                waiting.push((sleep, tasks));
            }
        };
        let waiting = thread::scope(|scope| {
            let poller = scope.spawn(poll_until_refused);
            wait_until("a sleep is pending", || time.pending() > 0);
            drop(engine);
            poller.join().unwrap()
        });
        assert!(waiting.iter().all(|(_, [_, last])| last.wake_count() == 1));
        assert_eq!(time.pending(), 0);
    }
}

#[test]
fn sleep_is_rejected_until_engine_has_capacity() {
    let (_engine, time, clock) = spawn_manual_with(Builder::new().max_timers(1));
    let task = MockTask::new();
    let first = task.poll_expect_pending(time.sleep(HOUR));
    let mut second = time.sleep(ms(5));
    assert_eq!(second.try_poll(&mut task.context()), Poll::Ready(Err(Reason::Full)));
    assert!(catch_poll_panic(&mut second).ends_with("the timer engine is full"));
    drop(first);
    let _second = task.poll_expect_pending(second);
    clock.advance(ms(5));
    assert_eq!((task.wake_count(), task.waker_clone_count()), (1, 0));
}

#[test]
fn spawn_rejects_invalid_setting() {
    assert_matches!(Engine::spawn(Builder::new().shards(0)), Err(BuildError::Shards(0)));
}
