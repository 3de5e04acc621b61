//! Jobs on an executor, and races on the real clock.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use shardwheel::MissedTickBehavior::Burst;
use shardwheel::{Builder, Job, Repeat, Scheduler, SchedulerEngine};

use crate::fixture::{Fixture, one_shard, wall_time};
use crate::support::{HOUR, TEST_TIMEOUT, ms};

fn spawn_on_tokio(runtime: &tokio::runtime::Runtime) -> SchedulerEngine {
    let (tokio, builder) = (runtime.handle().clone(), one_shard().tick(Duration::from_micros(50)));
    Scheduler::spawn_on(builder, move |job| drop(tokio.spawn_blocking(|| job.run()))).unwrap()
}

#[test]
fn dispatch_does_not_repeat_job_that_executor_owns() {
    let (fixture, due) = Fixture::with_queue();
    let (log, other) = (fixture.log(), fixture.log());
    fixture.scheduler.repeat(Repeat::fixed_rate(ms(10)), log.repeating_job()).unwrap();
    fixture.scheduler.run_after(ms(30), other.one_shot_job()).unwrap();
    fixture.step_to_millis(45);
    let queued: Vec<_> = due.try_iter().collect();
    assert_eq!(queued.iter().map(Job::repeats).collect::<Vec<_>>(), [true, false]);
    queued.into_iter().for_each(Job::run);
    fixture.step_to_millis(50);
    due.try_iter().for_each(Job::run);
    assert_eq!((log.runs(), other.runs()), (vec![45, 50], vec![45]));
}

#[test]
fn cancel_reschedule_and_shutdown_revoke_queued_run() {
    let (fixture, due) = Fixture::with_queue();
    let (jobs, log) = (&fixture.scheduler, fixture.log());
    let [cancelled, moved] =
        [(); 2].map(|()| jobs.repeat(Repeat::fixed_rate(ms(10)), log.repeating_job()).unwrap());
    fixture.step_to_millis(10);
    assert!(jobs.cancel(cancelled) && jobs.reschedule(moved, ms(5)));
    // The new deadline passes while the executor still has the job.
    fixture.step_to_millis(17);
    due.try_iter().take(2).collect::<Vec<_>>().into_iter().for_each(Job::run);
    assert_eq!((log.runs(), log.clone_count(), jobs.len()), (vec![], 1, 1));
    fixture.clock.advance(ms(0));
    due.try_recv().unwrap().run();
    assert_eq!(log.runs(), [17]);

    fixture.step_to_millis(30);
    assert!(fixture.engine.shutdown().is_empty());
    due.try_recv().unwrap().run();
    assert_eq!((log.runs(), log.clone_count(), jobs.len()), (vec![17], 0, 0));
    assert_eq!(jobs.stats().dropped_jobs(), 0);
}

#[test]
fn dispatch_skips_run_that_executor_drops() {
    for panics in [false, true] {
        let mut dispatch_count = 0;
        let fixture = Fixture::with_executor(move |job| {
            dispatch_count += 1;
            match dispatch_count {
                1 | 3 => assert!(!panics, "the pool refuses"),
                _ => job.run(),
            }
        });
        let (jobs, log) = (&fixture.scheduler, fixture.log());
        jobs.run_after(ms(1), log.one_shot_job()).unwrap();
        let times = [10, 20, 30].map(|millis| wall_time(ms(millis)));
        jobs.repeat(Repeat::at_times(times), log.repeating_job()).unwrap();
        fixture.step_to_millis(40);
        assert_eq!((log.runs(), log.clone_count(), jobs.len()), (vec![10, 30], 0, 0));
        assert_eq!(jobs.stats().panics(), if panics { 2 } else { 0 });
        assert_eq!((jobs.stats().fired(), jobs.stats().dropped_jobs()), (4, 2));
    }
}

#[test]
fn job_panic_does_not_reach_executor() {
    let (fixture, due) = Fixture::with_queue();
    fixture.scheduler.repeat(Repeat::fixed_delay(ms(1)), |_, _| panic!("every time")).unwrap();
    for run in 1..=3 {
        fixture.step_to_millis(run);
        due.try_recv().unwrap().run();
    }
    assert_eq!((fixture.scheduler.stats().panics(), fixture.scheduler.len()), (3, 1));
}

#[test]
fn spawn_on_leaves_executor_threads_unpinned() {
    let engine = Scheduler::spawn_on(Builder::new(), |job| drop(thread::spawn(|| job.run())));
    let (engine, (report, cores)) = (engine.unwrap(), mpsc::channel());
    let job = move || report.send(core_affinity::get_core_ids()).unwrap();
    engine.scheduler().run_after(ms(1), job).unwrap();
    assert_eq!(cores.recv_timeout(TEST_TIMEOUT).unwrap(), core_affinity::get_core_ids());
}

#[test]
fn dispatch_continues_while_one_job_blocks() {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let engine = spawn_on_tokio(&runtime);
    let ((release, released), (finish, finished)) = (mpsc::channel(), mpsc::channel());
    let blocked = move || finish.send(released.recv_timeout(TEST_TIMEOUT)).unwrap();
    engine.scheduler().run_after(ms(1), blocked).unwrap();
    let scheduled_at = Instant::now();
    engine
        .scheduler()
        .run_after(ms(20), move || release.send(scheduled_at.elapsed()).unwrap())
        .unwrap();
    assert!(finished.recv().unwrap().unwrap() >= ms(20));
}

#[test]
fn repeat_racing_with_reschedule_never_overlaps_and_ends_on_cancel() {
    #[derive(Default)]
    struct Probe {
        running: AtomicBool,
        runs: AtomicUsize,
    }
    let runtime = tokio::runtime::Builder::new_current_thread().max_blocking_threads(3).build();
    let runtime = runtime.unwrap();
    let engine = spawn_on_tokio(&runtime);
    let jobs = engine.scheduler();
    let race = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut cancelled = Vec::new();
        for _ in 0..150 {
            let probe = Arc::new(Probe::default());
            let seen = Arc::clone(&probe);
            let repeat = Repeat::fixed_rate(Duration::from_micros(20)).on_missed(Burst);
            let job = move |_: &_, _| {
                assert!(!seen.running.swap(true, SeqCst));
                seen.runs.fetch_add(1, SeqCst);
                thread::yield_now();
                seen.running.store(false, SeqCst);
            };
            let key = jobs.repeat(repeat, job).unwrap();
            // If `reschedule` lost the job, `runs` would stop increasing.
            for _ in 0..3 {
                let (runs, started_at) = (probe.runs.load(SeqCst), Instant::now());
                assert!(jobs.reschedule(key, Duration::from_micros(random.u64(..100))));
                while probe.runs.load(SeqCst) < runs + 2 {
                    assert!(started_at.elapsed() < TEST_TIMEOUT);
                    thread::sleep(Duration::from_micros(random.u64(..50)));
                }
            }
            assert!(jobs.cancel(key));
            cancelled.push((probe.runs.load(SeqCst), probe));
        }
        cancelled
    };
    let cancelled = thread::scope(|scope| {
        [1, 2].map(|seed| scope.spawn(move || race(seed))).map(|racer| racer.join().unwrap())
    });
    let jobs = jobs.clone();
    assert!(engine.shutdown().is_empty());
    drop(runtime);
    assert_eq!((jobs.len(), jobs.stats().panics()), (0, 0));
    for (runs_at_cancel, probe) in cancelled.into_iter().flatten() {
        assert!(probe.runs.load(SeqCst) <= runs_at_cancel + 1);
        assert_eq!(Arc::strong_count(&probe), 1);
    }
}

#[test]
fn run_at_system_time_racing_with_cancel_completes_once() {
    let engine = Scheduler::spawn(one_shard().tick(Duration::from_micros(10))).unwrap();
    let jobs = engine.scheduler();
    let (started_at, mut outcomes) = (Instant::now(), Vec::new());
    while outcomes.len() < 5000 && started_at.elapsed() < ms(1000) {
        let runs = Arc::new(AtomicUsize::new(0));
        let count = Arc::clone(&runs);
        let time = SystemTime::now() + Duration::from_micros(20);
        let key = jobs.run_at_system_time(time, move || _ = count.fetch_add(1, SeqCst)).unwrap();
        // `deadline` becomes `None` when the shard takes the job to check the system time. Race
        // with that check.
        while jobs.deadline(key).is_some() {
            assert!(started_at.elapsed() < TEST_TIMEOUT);
        }
        let stopped = match outcomes.len() % 2 {
            0 => jobs.cancel(key),
            _ => jobs.reschedule(key, Duration::MAX),
        };
        outcomes.push((runs, stopped));
    }
    drop(engine);
    for (runs, stopped) in outcomes {
        assert_eq!(Arc::into_inner(runs).unwrap().into_inner(), usize::from(!stopped));
    }
}

#[test]
fn shutdown_from_job_loses_no_wall_clock_job_of_another_shard() {
    const JOBS: usize = 2000;
    for _ in 0..20 {
        let fixture = Fixture::with_builder(one_shard().shards(2));
        let log = fixture.log();
        let shards: Vec<_> =
            fixture.scheduler.shards().map(|s| fixture.scheduler.with_route(s)).collect();
        let add = |_| shards[0].run_at_system_time(wall_time(ms(1)), log.one_shot_job()).unwrap();
        let keys = Vec::from_iter((0..JOBS).map(add));
        let (ends, due) = ([keys[0], keys[JOBS - 1]], fixture.scheduler.deadline(keys[0]));
        // After this clock step, shard 0 has to reschedule every one of its jobs.
        fixture.clock.set_system_time(SystemTime::UNIX_EPOCH);
        let (returned_count, engine) = (Arc::new(Mutex::new(0)), fixture.engine);
        let count = Arc::clone(&returned_count);
        let busy = fixture.scheduler.clone();
        let shut_down = move || {
            while ends.iter().all(|&key| busy.deadline(key) == due) {
                thread::yield_now();
            }
            *count.lock().unwrap() = engine.shutdown().len();
        };
        shards[1].run_after(ms(1), shut_down).unwrap();
        fixture.clock.advance(ms(1));
        assert_eq!((*returned_count.lock().unwrap(), log.runs().len()), (JOBS, 0));
    }
}

#[test]
fn stats_do_not_count_returned_or_cancelled_job_as_dropped() {
    let (fixture, due) = Fixture::with_queue();
    let key = fixture.scheduler.repeat(Repeat::fixed_rate(ms(1)), |_, _| ()).unwrap();
    fixture.scheduler.run_after(ms(50), || ()).unwrap();
    fixture.step_to_millis(1);
    assert!(fixture.scheduler.cancel(key));
    drop((due.try_recv().unwrap(), fixture.engine.shutdown()));
    assert_eq!(fixture.scheduler.stats().dropped_jobs(), 0);
}

#[test]
fn shutdown_from_job_works_while_shard_blocks_on_executor() {
    let stop_methods: [fn(SchedulerEngine) -> usize; 3] = [
        |engine| engine.shutdown().len(),
        |engine| engine.drain().count(),
        |engine| {
            drop(engine);
            1
        },
    ];
    for end in stop_methods {
        // A pool of one thread, with no queue.
        let ((pool, due), (offer, offers)) = (mpsc::sync_channel(0), mpsc::channel());
        thread::spawn(move || due.into_iter().for_each(Job::run));
        let executor = move |job| _ = (offer.send(()), pool.send(job));
        let engine = Scheduler::spawn_on(one_shard(), executor).unwrap();
        let (jobs, (report, returned_count)) = (engine.scheduler().clone(), mpsc::channel());
        jobs.run_after(HOUR, || ()).unwrap();
        let stop_engine = move || {
            offers.iter().take(2).for_each(drop);
            report.send(end(engine)).unwrap();
        };
        jobs.run_after(ms(1), stop_engine).unwrap();
        jobs.run_after(ms(1), || ()).unwrap();
        assert_eq!(returned_count.recv_timeout(TEST_TIMEOUT), Ok(1));
    }
}
