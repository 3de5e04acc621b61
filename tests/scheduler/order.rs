//! Jobs that one thread adds with the same delay run in that order.

use std::sync::mpsc;
use std::thread;

use shardwheel::{Builder, Key, Repeat, Scheduler};

use crate::fixture::{Fixture, one_shard};
use crate::support::{HOUR, TEST_TIMEOUT, micros, ms, secs, wait_until};

#[test]
fn run_after_is_fifo_with_reused_slots_and_full_ring() {
    let mut random = fastrand::Rng::with_seed(1);
    for ring in [8192, 2] {
        let fixture = Fixture::with_builder(one_shard().ring_capacity(ring));
        let (jobs, (ran, order)) = (&fixture.scheduler, mpsc::channel());
        for delay in [ms(0), ms(50), secs(30), HOUR] {
            for n in 0..3000 {
                let ran = ran.clone();
                match n % 10 {
                    0 => jobs.repeat(Repeat::fixed_delay(delay), move |jobs, key| {
                        ran.send(n).unwrap();
                        jobs.cancel(key);
                    }),
                    _ => jobs.run_after(delay, move || ran.send(n).unwrap()),
                }
                .unwrap();
            }
            fixture.clock.advance(delay.max(ms(1)));
            assert!(order.try_iter().eq(0..3000), "{delay:?}");

            let stale = (0..3000).map(|_| jobs.run_after(ms(random.u64(..100)), || ()).unwrap());
            let mut stale: Vec<Key> = stale.collect();
            random.shuffle(&mut stale);
            stale.into_iter().for_each(|key| assert!(jobs.cancel(key)));
        }
    }
}

#[test]
fn run_after_is_fifo_per_thread_on_real_clock() {
    const JOBS: usize = 20_000;
    let engine = Scheduler::spawn(Builder::new().shards(2).tick(micros(50))).unwrap();
    let jobs = engine.scheduler();
    thread::scope(|scope| {
        for delay in [ms(0), micros(70), ms(5)] {
            scope.spawn(move || {
                let (ran, order) = mpsc::channel();
                for n in 0..JOBS {
                    let ran = ran.clone();
                    jobs.run_after(delay, move || ran.send(n).unwrap()).unwrap();
                }
                (0..JOBS).for_each(|n| assert_eq!(order.recv_timeout(TEST_TIMEOUT), Ok(n)));
            });
        }
    });
}

#[test]
fn dispatch_and_shutdown_preserve_job_order() {
    let (fixture, due) = Fixture::with_queue();
    let add = |delay| {
        Vec::from_iter((0..500).map(|_| fixture.scheduler.run_after(delay, || ()).unwrap()))
    };
    let soon = add(ms(5));
    fixture.clock.advance(ms(5));
    assert!(due.try_iter().map(|job| job.key()).eq(soon));
    let later = add(HOUR);
    assert!(fixture.engine.shutdown().iter().map(|timer| timer.key).eq(later));
}

#[test]
fn cancel_and_reschedule_apply_to_due_job_that_has_not_started() {
    let engine = Scheduler::spawn(one_shard()).unwrap();
    let (jobs, due) = (engine.scheduler().clone(), engine.scheduler().now() + ms(200));
    let ((started, has_started), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    let (ran, runs) = mpsc::channel();
    jobs.run_at(due, move || _ = (started.send(()), released.recv())).unwrap();
    let [cancelled, moved, untouched] = [0, 1, 2].map(|n| {
        let ran = ran.clone();
        jobs.run_at(due, move || ran.send(n).unwrap()).unwrap()
    });
    has_started.recv_timeout(TEST_TIMEOUT).unwrap();

    assert!(jobs.cancel(cancelled) && jobs.reschedule(moved, HOUR));
    assert!(jobs.deadline(untouched).is_some_and(|deadline| deadline >= due));
    wait_until("stats report the shard as overdue", || jobs.stats().shards[0].overdue > ms(20));
    jobs.stop();
    drop(release);
    assert!(engine.shutdown().iter().map(|timer| timer.key).eq([untouched, moved]));
    assert!(runs.try_recv().is_err());
}

#[test]
fn reschedule_or_replacement_of_due_job_loses_no_run() {
    let fixture = Fixture::new();
    let (jobs, log) = (fixture.scheduler.clone(), fixture.log());
    let (send_keys, keys) = mpsc::channel::<[Key; 2]>();
    let replacement = log.one_shot_job();
    let change_due_jobs = move || {
        let [cancelled, moved] = keys.recv().unwrap();
        assert!(jobs.cancel(cancelled) && jobs.reschedule(moved, ms(5)));
        jobs.run_after(ms(7), replacement).unwrap();
    };
    fixture.scheduler.run_after(ms(1), change_due_jobs).unwrap();
    send_keys
        .send([(); 2].map(|()| fixture.scheduler.run_after(ms(1), log.one_shot_job()).unwrap()))
        .unwrap();
    fixture.step_to_millis(10);
    assert_eq!(log.runs(), [6, 8]);
}
