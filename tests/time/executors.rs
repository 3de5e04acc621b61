//! The free functions, on the real clock and under real executors.

use std::future::pending;

use shardwheel::time::{interval, interval_at, sleep, sleep_until, timeout, timeout_at};

use super::*;

async fn use_each_function(delay: Duration) {
    let started = Instant::now();
    sleep(delay).await;
    assert!(started.elapsed() >= delay);
    sleep_until(started + 2 * delay).await;
    assert!(started.elapsed() >= 2 * delay);
    assert!(timeout(delay, pending::<()>()).await.is_err());
    assert!(started.elapsed() >= 3 * delay);
    assert!(timeout_at(started + 4 * delay, sleep(HOUR)).await.is_err());
    assert!(started.elapsed() >= 4 * delay);
    assert_eq!(timeout(HOUR, sleep(delay)).await, Ok(()));
    for mut ticks in [interval_at(started, delay), interval(delay)] {
        let first = ticks.tick().await;
        assert_eq!(ticks.tick().await, first + delay);
        assert!(first.elapsed() >= delay);
    }
}

#[test]
fn sleep_timeout_and_interval_work_on_futures_executor() {
    futures_executor::block_on(use_each_function(ms(2)));
}

#[test]
fn sleep_timeout_and_interval_work_on_smol() {
    let executor = smol::Executor::new();
    let tasks: Vec<_> = (1..=5).map(|delay| executor.spawn(use_each_function(ms(delay)))).collect();
    smol::block_on(executor.run(futures_util::future::join_all(tasks)));
}

#[test]
fn timeout_ends_always_ready_loop_and_lets_other_tasks_run_on_smol() {
    let executor = smol::Executor::new();
    let busy = executor.spawn(timeout(ms(20), async {
        let started_at = Instant::now();
        while started_at.elapsed() < support::TEST_TIMEOUT {
            sleep(Duration::ZERO).await;
        }
    }));
    let other = executor.spawn(async {});
    assert!(smol::block_on(executor.run(busy)).is_err());
    assert!(other.is_finished());
}

#[test]
fn sleep_assigns_threads_evenly_to_shards() {
    support::process::run_in_child_process(|| {
        let engine = Engine::spawn(Builder::new().shards(8)).unwrap();
        let schedule_timer = || MockTask::new().poll_expect_pending(engine.handle().sleep(HOUR));
        let schedule_on_new_thread =
            |_| thread::scope(|scope| scope.spawn(schedule_timer).join().unwrap());
        let _sleeps: Vec<_> = (0..2000).map(schedule_on_new_thread).collect();
        let counts = engine.handle().stats().shards.into_iter().map(|shard| shard.pending);
        assert_eq!(counts.collect::<Vec<_>>(), [250; 8]);
    });
}

#[test]
fn sleep_timeout_and_interval_work_on_tokio() {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_time()
        .build()
        .unwrap();
    let delays = (1..=2000).map(|n| Duration::from_micros(3 * n));
    let tasks: Vec<_> = delays.map(|delay| runtime.spawn(use_each_function(delay))).collect();
    wait_until("all tasks finish", || tasks.iter().all(|task| task.is_finished()));
    tasks.into_iter().for_each(|task| runtime.block_on(task).unwrap());
}

#[tokio::test]
async fn sleep_loses_no_wakeup_on_idle_engine() {
    let engine = Engine::spawn(Builder::new().shards(1)).unwrap();
    let _distant_sleep = MockTask::new().poll_expect_pending(engine.handle().sleep(HOUR));
    for round in 0..200 {
        let sleep = engine.handle().sleep(Duration::from_micros(10 * round));
        // If the sleep were polled first, the watchdog's own wake-up would hide a lost one.
        tokio::select! {
            biased;
            () = tokio::time::sleep(Duration::from_secs(20)) => panic!("round {round} hung"),
            () = sleep => {}
        }
    }
}
