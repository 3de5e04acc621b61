use std::future::{pending, ready};
use std::io;

use super::*;

#[test]
fn timeout_elapses_at_deadline() {
    let (_engine, time, clock) = spawn_manual();
    let task = MockTask::new();
    let mut timeout =
        task.poll_expect_pending(time.timeout_at(clock.now() + ms(10), pending::<()>()));
    clock.advance(ms(9));
    assert!(task.poll(&mut timeout).is_pending());
    clock.advance(ms(1));
    assert_eq!(task.wake_count(), 1);
    let Poll::Ready(Err(elapsed)) = task.poll(&mut timeout) else {
        panic!("expected Err(Elapsed)")
    };
    assert_eq!(io::Error::from(elapsed).kind(), io::ErrorKind::TimedOut);
}

#[test]
fn timeout_prefers_ready_future_to_elapsed_deadline() {
    let (_engine, time, clock) = spawn_manual();
    let task = MockTask::new();
    let mut timeout = task.poll_expect_pending(time.timeout(ms(10), time.sleep(ms(20))));
    clock.advance(HOUR);
    assert_eq!(task.poll(&mut timeout), Poll::Ready(Ok(())));
    assert_eq!(task.poll(&mut time.timeout(Duration::ZERO, ready(7))), Poll::Ready(Ok(7)));
}

#[test]
fn timeout_of_ready_future_needs_no_timer() {
    let (engine, time, _clock) = spawn_manual();
    drop(engine);
    assert_eq!(MockTask::new().poll(&mut time.timeout(HOUR, ready(7))), Poll::Ready(Ok(7)));
}

#[test]
fn timeout_cancels_timer_on_completion_or_into_inner() {
    let (_engine, time, clock) = spawn_manual();
    let task = MockTask::new();
    let mut timeout = task.poll_expect_pending(time.timeout(HOUR, time.sleep(ms(5))));
    clock.advance(ms(5));
    assert_eq!(task.poll(&mut timeout), Poll::Ready(Ok(())));
    assert_eq!(time.pending(), 0);

    let timeout = task.poll_expect_pending(time.timeout(HOUR, time.sleep(ms(5))));
    assert_eq!(time.pending(), 2);
    let inner = timeout.into_inner();
    assert_eq!((time.pending(), inner.deadline()), (1, clock.now() + ms(5)));
}
