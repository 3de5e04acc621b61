//! Async jobs, on a current-thread runtime that each test drives manually.

use std::pin::pin;
use std::sync::Arc;

use futures_util::FutureExt;
use shardwheel::MissedTickBehavior::Burst;
use shardwheel::Repeat;
use shardwheel::tokio::AsyncScheduler;
use tokio::runtime::{Builder, Handle};
use tokio::sync::Semaphore;

use crate::fixture::{Fixture, RunLog, wall_time};
use crate::support::{HOUR, ms};

fn build_async_scheduler(fixture: &Fixture) -> AsyncScheduler {
    AsyncScheduler::new(&fixture.scheduler, Handle::current())
}

/// Advances to `millis` after the start in 1 ms steps, running the shard and the runtime at each.
async fn step_to_millis(fixture: &Fixture, millis: u64) {
    for now in (fixture.clock.now() - fixture.start).as_millis() as u64..=millis {
        fixture.step_to_millis(now);
        for _ in 0..3 {
            tokio::task::yield_now().await;
            fixture.clock.advance(ms(0));
        }
    }
}

/// Returns a future that records a run in `log`, and completes when it acquires a `gate` permit.
fn build_gated_job(log: &RunLog, gate: &Arc<Semaphore>) -> impl Future<Output = ()> + use<> {
    let (log, gate) = (log.clone(), Arc::clone(gate));
    async move {
        log.record_run();
        gate.acquire().await.unwrap().forget();
    }
}

#[tokio::test]
async fn run_after_runs_once_on_runtime_not_engine_executor() {
    let (fixture, _due) = Fixture::with_queue();
    let (jobs, log, gate) =
        (build_async_scheduler(&fixture), fixture.log(), Arc::new(Semaphore::new(9)));
    jobs.run_after(ms(2), build_gated_job(&log, &gate)).unwrap();
    jobs.run_at(fixture.start + ms(4), build_gated_job(&log, &gate)).unwrap();
    jobs.run_at_system_time(wall_time(ms(6)), build_gated_job(&log, &gate)).unwrap();
    assert!(fixture.scheduler.cancel(jobs.run_after(ms(3), build_gated_job(&log, &gate)).unwrap()));
    step_to_millis(&fixture, 10).await;
    assert_eq!((log.runs(), log.clone_count(), fixture.scheduler.len()), (vec![2, 4, 6], 0, 0));
}

#[tokio::test]
async fn repeat_never_overlaps_runs() {
    let bursts = Repeat::fixed_rate(ms(10)).on_missed(Burst);
    for (repeat, expected) in
        [(bursts, vec![10, 35, 35, 35, 40]), (Repeat::fixed_delay(ms(10)), vec![10, 35, 45])]
    {
        let fixture = Fixture::new();
        let (log, gate) = (fixture.log(), Arc::new(Semaphore::new(0)));
        let (job_log, job_gate) = (log.clone(), Arc::clone(&gate));
        let key = build_async_scheduler(&fixture)
            .repeat(repeat, move |_, _| build_gated_job(&job_log, &job_gate));
        step_to_millis(&fixture, 20).await;
        assert!(fixture.scheduler.run_now(key.unwrap()));
        step_to_millis(&fixture, 35).await;
        assert_eq!(log.runs(), [10]);
        gate.add_permits(99);
        step_to_millis(&fixture, 35).await;
        step_to_millis(&fixture, 45).await;
        assert_eq!(log.runs(), expected);
    }
}

#[tokio::test]
async fn cancel_and_wait_awaits_running_future_or_revokes_queued_task() {
    let fixture = Fixture::new();
    let (jobs, log, gate) =
        (build_async_scheduler(&fixture), fixture.log(), Arc::new(Semaphore::new(0)));
    let [running, queued] =
        [1, 2].map(|n| jobs.run_after(ms(n), build_gated_job(&log, &gate)).unwrap());
    step_to_millis(&fixture, 1).await;
    fixture.step_to_millis(2);
    assert_eq!(jobs.cancel_and_wait(queued).now_or_never(), Some(true));
    let mut wait = pin!(jobs.cancel_and_wait(running));
    assert_eq!(wait.as_mut().now_or_never(), None);
    gate.add_permits(1);
    assert!(!wait.await);
    step_to_millis(&fixture, 3).await;
    assert_eq!((log.runs(), log.clone_count()), (vec![1], 0));
}

#[tokio::test]
async fn repeat_survives_panic_and_may_cancel_and_wait_for_itself() {
    let fixture = Fixture::new();
    let (log, job_log) = (fixture.log(), fixture.log());
    let ends = log.clone();
    let job = move |scheduler, key| {
        let (run, ends) = (job_log.record_run(), ends.clone());
        async move {
            tokio::task::yield_now().await;
            assert_ne!(run, 1, "the first run panics on purpose");
            assert!(AsyncScheduler::new(&scheduler, Handle::current()).cancel_and_wait(key).await);
            ends.record_run();
        }
    };
    build_async_scheduler(&fixture).repeat(Repeat::fixed_rate(ms(10)), job).unwrap();
    step_to_millis(&fixture, 40).await;
    assert_eq!(
        (log.runs(), log.clone_count(), fixture.scheduler.stats().panics()),
        (vec![20], 0, 1)
    );
}

#[tokio::test]
async fn drain_returns_job_that_spawns_when_run() {
    let fixture = Fixture::new();
    let (log, gate) = (fixture.log(), Arc::new(Semaphore::new(1)));
    build_async_scheduler(&fixture).run_after(HOUR, build_gated_job(&log, &gate)).unwrap();
    fixture.engine.drain().for_each(|timer| timer.value.run());
    tokio::task::yield_now().await;
    assert_eq!((log.runs(), log.clone_count()), (vec![0], 0));
}

#[test]
fn stats_count_runs_as_dropped_after_runtime_shutdown() {
    let (fixture, runtime) = (Fixture::new(), Builder::new_current_thread().build().unwrap());
    let jobs = AsyncScheduler::new(&fixture.scheduler, runtime.handle().clone());
    let key = jobs.repeat(Repeat::fixed_rate(ms(1)), |_, _| std::future::pending()).unwrap();
    runtime.block_on(step_to_millis(&fixture, 1));
    drop(runtime);
    fixture.step_to_millis(4);
    assert_eq!(fixture.scheduler.stats().dropped_jobs(), 3);
    assert!(fixture.scheduler.cancel_and_wait(key));
}

#[tokio::test]
async fn destructor_panic_in_future_is_counted() {
    struct PanicOnDrop;

    impl Drop for PanicOnDrop {
        fn drop(&mut self) {
            panic!("a destructor panics on purpose");
        }
    }
    let (fixture, capture) = (Fixture::new(), PanicOnDrop);
    let job = std::future::poll_fn(move |_| {
        std::hint::black_box(&capture);
        std::task::Poll::Ready(())
    });
    build_async_scheduler(&fixture).run_after(ms(1), job).unwrap();
    step_to_millis(&fixture, 1).await;
    assert_eq!(fixture.scheduler.stats().panics(), 1);
}
