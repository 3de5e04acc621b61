//! Cancelling a job, and waiting until it is not running.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier, OnceLock, mpsc};
use std::thread;

use shardwheel::{Builder, Key, Repeat, Scheduler, SchedulerEngine};

use crate::fixture::{Fixture, one_shard};
use crate::support::values::Counter;
use crate::support::{TEST_TIMEOUT, micros, ms};

/// One engine that runs jobs on its shards, and one that gives each to a new thread.
fn spawn_both_engines(builder: Builder) -> [SchedulerEngine; 2] {
    let run_on_new_thread = |job: shardwheel::Job| drop(thread::spawn(|| job.run()));
    [Scheduler::spawn(builder.clone()), Scheduler::spawn_on(builder, run_on_new_thread)]
        .map(Result::unwrap)
}

#[test]
fn cancel_and_wait_returns_after_run_ends_and_closure_drops() {
    for engine in spawn_both_engines(one_shard()) {
        for repeats in [false, true] {
            let (jobs, drops) = (engine.scheduler(), Counter::default());
            let ((started, has_started), capture) = (mpsc::channel(), drops.count_on_drop());
            let job = move || {
                _ = (&capture, started.send(()));
                thread::sleep(ms(50));
            };
            let key = match repeats {
                true => jobs.repeat(Repeat::fixed_rate(ms(1)), move |_, _| job()),
                false => jobs.run_after(ms(1), job),
            };
            has_started.recv_timeout(TEST_TIMEOUT).unwrap();
            assert_eq!(jobs.cancel_and_wait(key.unwrap()), repeats);
            assert_eq!(drops.get(), 1);
        }
    }
}

#[test]
fn cancel_and_wait_revokes_queued_run_without_waiting() {
    let (fixture, due) = Fixture::with_queue();
    let (jobs, log) = (&fixture.scheduler, fixture.log());
    let once = jobs.run_after(ms(1), log.one_shot_job()).unwrap();
    let repeating = jobs.repeat(Repeat::fixed_rate(ms(1)), log.repeating_job()).unwrap();
    fixture.step_to_millis(1);
    for key in [once, repeating] {
        assert!(jobs.cancel_and_wait(key) && !jobs.cancel_and_wait(key));
        due.try_recv().unwrap().run();
    }
    assert_eq!((log.runs(), log.clone_count(), jobs.stats().dropped_jobs()), (vec![], 0, 0));
    assert!(!jobs.cancel_and_wait(Key::from_bits(u128::MAX)));
}

#[test]
fn cancel_and_wait_on_self_or_in_cycle_does_not_deadlock() {
    for size in 1..=3 {
        for engine in spawn_both_engines(Builder::new().shards(size)) {
            let (jobs, (done, results)) = (engine.scheduler(), mpsc::channel());
            let (keys, all_running) =
                (Arc::new(OnceLock::<Vec<Key>>::new()), Arc::new(Barrier::new(size)));
            let add = |shard: shardwheel::ShardId| {
                let (keys, all_running, done) = (keys.clone(), all_running.clone(), done.clone());
                let job = move |jobs: &Scheduler, _| {
                    all_running.wait();
                    let next = keys.wait()[(shard.index() + 1) % size];
                    done.send(jobs.cancel_and_wait(next)).unwrap();
                };
                let once_soon = Repeat::fixed_delay(TEST_TIMEOUT).first_after(ms(1));
                jobs.with_route(shard).repeat(once_soon, job).unwrap()
            };
            keys.set(jobs.shards().map(add).collect()).unwrap();
            (0..size).for_each(|_| assert_eq!(results.recv_timeout(TEST_TIMEOUT), Ok(true)));
        }
    }
}

#[test]
fn cancel_and_wait_racing_with_run_leaves_job_finished_or_never_run() {
    let mut random = fastrand::Rng::with_seed(1);
    for engine in spawn_both_engines(one_shard().tick(micros(10))) {
        let jobs = engine.scheduler();
        let mut outcomes = Vec::new();
        for _ in 0..500 {
            let has_run = Arc::new(AtomicBool::new(false));
            let flag = Arc::clone(&has_run);
            let job = move || {
                thread::sleep(micros(20));
                flag.store(true, SeqCst);
            };
            let key = jobs.run_after(micros(20), job).unwrap();
            thread::sleep(micros(random.u64(..100)));
            let was_cancelled = jobs.cancel_and_wait(key);
            assert_ne!(was_cancelled, has_run.load(SeqCst));
            outcomes.push((was_cancelled, has_run));
        }
        assert!(
            outcomes.iter().all(|(was_cancelled, has_run)| *was_cancelled != has_run.load(SeqCst))
        );
    }
}

#[test]
#[cfg(target_os = "linux")]
fn cancel_and_wait_in_forked_child_ignores_run_in_parent() {
    use crate::support::process::{run_in_child_process, run_in_fork};

    run_in_child_process(|| {
        for engine in spawn_both_engines(one_shard()) {
            let ((started, has_started), (release, released)) = (mpsc::channel(), mpsc::channel());
            let job = move |_: &Scheduler, _| _ = (started.send(()), released.recv());
            let key = engine.scheduler().repeat(Repeat::fixed_rate(ms(1)), job).unwrap();
            has_started.recv_timeout(TEST_TIMEOUT).unwrap();
            let mut engine = Some(engine);
            run_in_fork(|| {
                let engine = engine.take().unwrap();
                assert!(engine.scheduler().cancel_and_wait(key));
                assert!(engine.shutdown().is_empty());
            });
            drop::<mpsc::Sender<()>>(release);
        }
    });
}
