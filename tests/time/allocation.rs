//! Futures allocate nothing.

use std::future::pending;
use std::pin::Pin;
use std::task::{Context, Waker};

use shardwheel::Builder;
use shardwheel::time::{Engine, Handle};

use crate::support::HOUR;

fn poll_expect_pending<F: Future + Unpin>(future: &mut F) {
    assert!(Pin::new(future).poll(&mut Context::from_waker(Waker::noop())).is_pending());
}

/// Counts this thread's allocations in many rounds of `work`, after one to warm up.
fn count_allocations(mut work: impl FnMut()) -> u64 {
    work();
    allocation_counter::measure(|| (0..1000).for_each(|_| work())).count_total
}

#[test]
fn sleep_timeout_and_interval_do_not_allocate() {
    let engine = Engine::spawn(Builder::new()).unwrap();
    for time in [&Handle::default(), engine.handle()] {
        let count = count_allocations(|| {
            let mut sleep = time.sleep(HOUR);
            poll_expect_pending(&mut sleep);
            sleep.reset_after(HOUR / 2);
            poll_expect_pending(&mut sleep);
            poll_expect_pending(&mut time.timeout(HOUR, pending::<()>()));
            poll_expect_pending(&mut std::pin::pin!(
                time.interval_at(time.now() + HOUR, HOUR).tick()
            ));
        });
        assert_eq!(count, 0);
    }
}

#[cfg(feature = "hyper")]
#[test]
fn reset_through_hyper_timer_does_not_allocate() {
    use hyper::rt::Timer;

    let timer: &dyn Timer = &Handle::default();
    let mut sleep = timer.sleep(HOUR);
    let count = count_allocations(|| {
        timer.reset(&mut sleep, timer.now() + HOUR);
        poll_expect_pending(&mut sleep);
    });
    assert_eq!(count, 0);
    assert_eq!(
        count_allocations(|| drop(timer.sleep(HOUR))),
        1000,
        "hyper's Timer::sleep returns one Box per call"
    );
}
