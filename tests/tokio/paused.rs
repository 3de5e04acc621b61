//! Timers under tokio's paused clock, which only a current-thread runtime has.

use std::future::pending;

use futures_util::StreamExt;
use shardwheel::tokio::time::{Instant, interval, sleep, timeout};
use tokio::time::advance;

use crate::support::{HOUR, ms, secs};

#[tokio::test(start_paused = true)]
async fn timeout_interoperates_with_tokio_sleep_in_both_directions() {
    let started_at = Instant::now();
    assert!(timeout(secs(1), tokio::time::sleep(HOUR)).await.is_err());
    assert!(tokio::time::timeout(secs(1), sleep(HOUR)).await.is_err());
    assert_eq!(started_at.elapsed(), secs(2));
}

#[tokio::test(start_paused = true)]
async fn advance_wakes_a_sleep_at_its_deadline_and_not_before() {
    let sleep_task = tokio::spawn(sleep(ms(10)));
    for (step, is_finished) in [(9, false), (1, true)] {
        advance(ms(step)).await;
        tokio::task::yield_now().await;
        assert_eq!(sleep_task.is_finished(), is_finished);
    }
}

#[tokio::test(start_paused = true)]
async fn cancel_prevents_auto_advance_to_deadline() {
    let started_at = Instant::now();
    timeout(HOUR, sleep(ms(1))).await.unwrap();
    let (sender, receiver) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || {
        std::thread::sleep(ms(20));
        sender.send(())
    });
    receiver.await.unwrap();
    assert_eq!(started_at.elapsed(), ms(1));
}

#[tokio::test(start_paused = true)]
async fn interval_implements_stream() {
    let started_at = Instant::now();
    let ticks: Vec<_> = interval(secs(5)).take(3).map(|tick| tick - started_at).collect().await;
    assert_eq!(ticks, [secs(0), secs(5), secs(10)]);
}

#[tokio::test(start_paused = true)]
async fn timeout_error_equals_default_elapsed() {
    let expected = shardwheel::time::Elapsed::default();
    assert_eq!(timeout(secs(1), pending::<()>()).await, Err(expected));
}

#[tokio::test(start_paused = true)]
async fn poll_expired_does_not_spin() {
    let (timers, mut shards) = shardwheel::Builder::new().shards(1).build().unwrap();
    timers.schedule(0, ms(200), ()).unwrap();
    let mut polls = 0;
    let next = std::future::poll_fn(|cx| {
        polls += 1;
        shards[0].poll_expired(cx)
    });
    assert!(next.await.is_some());
    assert!(polls < 20, "{polls} polls");
}
