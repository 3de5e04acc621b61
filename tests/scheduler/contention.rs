//! The scheduler with many waiters, many concurrent callers, or no capacity.

use std::sync::{Barrier, mpsc};
use std::thread;
use std::time::Duration;

use shardwheel::{Builder, ManualClock, Reason, Repeat, Scheduler};

const TEST_TIMEOUT: Duration = Duration::from_secs(60);
const DELAY: Duration = Duration::from_millis(1);

#[test]
#[cfg(feature = "tokio")]
fn cancel_and_wait_wakes_each_of_10_000_waiters_once() {
    use std::sync::Arc;
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;
    use std::task::{Context, Poll, Wake, Waker};

    use shardwheel::tokio::AsyncScheduler;
    use tokio::sync::{Semaphore, oneshot};

    struct WakeCounter(AtomicUsize);

    impl Wake for WakeCounter {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Relaxed);
        }
    }

    const WAITER_COUNT: usize = 10_000;
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let clock = ManualClock::new();
    let engine = Scheduler::spawn(Builder::new().shards(1).clock(clock.clone())).unwrap();
    let jobs = AsyncScheduler::new(engine.scheduler(), runtime.handle().clone());

    // Each job runs until its `release` sender is dropped.
    let started = Arc::new(Semaphore::new(0));
    let schedule_job = |_| {
        let ((release, released), started) = (oneshot::channel::<()>(), Arc::clone(&started));
        let job = async move {
            started.add_permits(1);
            _ = released.await;
        };
        (jobs.run_after(DELAY, job).unwrap(), release)
    };
    let (keys, releases): (Vec<_>, Vec<_>) = (0..WAITER_COUNT).map(schedule_job).unzip();
    clock.advance(DELAY);
    drop(runtime.block_on(started.acquire_many(WAITER_COUNT as u32)).unwrap());

    let wake_counter = Arc::new(WakeCounter(AtomicUsize::new(0)));
    let mut waiters = Vec::new();
    for key in keys {
        let mut waiter = Box::pin(jobs.cancel_and_wait(key));
        let waker = Waker::from(Arc::clone(&wake_counter));
        assert!(waiter.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        waiters.push(waiter);
    }
    // All waiters share one waker, so poll each to show that the right one was notified.
    for (finished_count, (release, mut waiter)) in (1..).zip(releases.into_iter().zip(waiters)) {
        drop(release);
        while wake_counter.0.load(Relaxed) < finished_count {
            runtime.block_on(tokio::task::yield_now());
        }
        assert_eq!(wake_counter.0.load(Relaxed), finished_count);
        let poll = waiter.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        assert_eq!(poll, Poll::Ready(false));
    }
}

#[test]
fn run_now_from_many_threads_runs_each_job_once() {
    const THREAD_COUNT: usize = 4;
    const JOBS_PER_THREAD: usize = 500;
    let engine = Scheduler::spawn(Builder::new().shards(1)).unwrap();
    let (scheduler, (run_sender, run_receiver)) = (engine.scheduler(), mpsc::channel());
    let schedule_job = |_| {
        let run_sender = run_sender.clone();
        let paused = Repeat::fixed_delay(Duration::MAX);
        scheduler.repeat(paused, move |_, key| run_sender.send(key).unwrap()).unwrap()
    };
    let mut keys: Vec<_> = (0..THREAD_COUNT * JOBS_PER_THREAD).map(schedule_job).collect();

    let barrier = Barrier::new(THREAD_COUNT);
    thread::scope(|scope| {
        for chunk in keys.chunks(JOBS_PER_THREAD) {
            scope.spawn(|| {
                barrier.wait();
                assert!(chunk.iter().all(|&key| scheduler.run_now(key)));
            });
        }
    });
    let receive_key = |_| run_receiver.recv_timeout(TEST_TIMEOUT).unwrap();
    let mut run_keys: Vec<_> = (0..keys.len()).map(receive_key).collect();
    drop(engine);
    run_keys.extend(run_receiver.try_iter());
    run_keys.sort_by_key(|key| key.to_bits());
    keys.sort_by_key(|key| key.to_bits());
    assert_eq!(run_keys, keys);
}

/// `Reason::OutOfMemory` takes the same path, and could not be returned if that path allocated.
#[test]
fn run_after_returns_a_refused_small_closure_without_allocating() {
    let builder = Builder::new().shards(1).max_timers(1).clock(ManualClock::new());
    let engine = Scheduler::spawn(builder).unwrap();
    let scheduler = engine.scheduler();
    scheduler.run_after(DELAY, || ()).unwrap();
    let allocations = allocation_counter::measure(|| {
        let error = scheduler.run_after(DELAY, || ()).unwrap_err();
        assert_eq!(error.reason(), Reason::Full);
        error.into_inner().run();
    });
    assert_eq!(allocations.count_total, 0);
}
