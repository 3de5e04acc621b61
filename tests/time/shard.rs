//! A task that owns a shard of plain timers.

use std::future::poll_fn;

use shardwheel::Shard;

use super::*;

fn poll(task: &MockTask, shard: &mut Shard<char>) -> Poll<Option<char>> {
    let mut next = poll_fn(|cx| shard.poll_expired(cx));
    task.poll_past_yield(&mut next).map(|timer| timer.map(|timer| timer.value))
}

#[test]
fn poll_expired_is_woken_by_advance_and_stop() {
    let clock = ManualClock::new();
    let (timers, mut shards) = Builder::new().shards(1).clock(clock.clone()).build().unwrap();
    let (task, shard) = (MockTask::new(), &mut shards[0]);
    timers.schedule(0, ms(5), 'a').unwrap();
    assert_eq!(poll(&task, shard), Poll::Pending);
    let wakes = task.wake_count();
    clock.advance(ms(5));
    assert!(task.wake_count() > wakes);
    assert_eq!([poll(&task, shard), poll(&task, shard)], [Poll::Ready(Some('a')), Poll::Pending]);
    let wakes = task.wake_count();
    timers.stop();
    assert!(task.wake_count() > wakes);
    assert_eq!(poll(&task, shard), Poll::Ready(None));
}

#[tokio::test]
async fn poll_expired_delivers_timers_from_another_thread_once_and_never_early() {
    let (timers, mut shards) = Builder::new().shards(1).build().unwrap();
    timers.schedule(0, HOUR, Instant::now() + HOUR).unwrap();
    let producer = timers.clone();
    thread::spawn(move || {
        for delay in (0..1000).map(|number| Duration::from_micros(number * 37 % 5000)) {
            producer.schedule(0, delay, Instant::now() + delay).unwrap();
            thread::yield_now();
        }
    });
    for _ in 0..1000 {
        // If the shard were polled first, the watchdog's own wake-up would hide a lost one.
        tokio::select! {
            biased;
            () = tokio::time::sleep(support::TEST_TIMEOUT) => panic!("a wake-up was lost"),
            timer = poll_fn(|cx| shards[0].poll_expired(cx)) => {
                assert!(timer.unwrap().value <= Instant::now());
            }
        }
    }
    assert_eq!(timers.len(), 1);
}
