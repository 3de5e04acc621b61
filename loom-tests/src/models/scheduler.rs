//! The scheduler's handshakes: waiting for a run, following the system clock, and `run_now` requests.

use std::ops::ControlFlow;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Waker};
use std::time::{Duration, SystemTime};

use event_listener::EventListener;

use super::fixture::build_engine;
use super::{explore, race};
use crate::Key;
use crate::scheduler::{ClockJumpDetector, ClockReading, ExtraRunQueue, RunRegistry};
use crate::sys::sync::AtomicBool;
use crate::util::Nanos;

models![
    wait_races_with_shard_run,
    wait_races_with_executor_handoff,
    wait_races_with_executor_run,
    register_races_with_park,
    record_races_with_forward_jump,
    record_races_with_backward_jump,
    push_races_with_take_all,
];

#[derive(Debug, PartialEq)]
enum WaitOutcome {
    CancelledTimer,
    CancelledQueuedRun,
    /// The wait returned at once. `saw_effect` is whether the job's write was visible then.
    Returned {
        saw_effect: bool,
    },
    Listened {
        is_notified: bool,
    },
}

/// Does what `cancel_and_wait` does after its cancel has failed, up to the point where it would block.
fn start_wait(
    runs: &RunRegistry,
    key: Key,
    effect: &AtomicBool,
) -> ControlFlow<WaitOutcome, EventListener> {
    runs.check_or_listen(key).map_break(|has_cancelled| match has_cancelled {
        true => WaitOutcome::CancelledQueuedRun,
        false => WaitOutcome::Returned { saw_effect: effect.load(Relaxed) },
    })
}

/// Call it after the race, when every notification has been sent.
fn finish_wait(wait: ControlFlow<WaitOutcome, EventListener>) -> WaitOutcome {
    match wait {
        ControlFlow::Break(outcome) => outcome,
        ControlFlow::Continue(listener) => {
            let poll = pin!(listener).poll(&mut Context::from_waker(Waker::noop()));
            WaitOutcome::Listened { is_notified: poll.is_ready() }
        }
    }
}

const RETURNED: WaitOutcome = WaitOutcome::Returned { saw_effect: true };
const NOTIFIED: WaitOutcome = WaitOutcome::Listened { is_notified: true };

/// Races `cancel_and_wait` with a shard that fires the job and passes it to `dispatch`.
fn race_wait_with_shard(dispatch: fn(&RunRegistry, Key, &AtomicBool)) -> WaitOutcome {
    let (caller, mut owner) = build_engine();
    let key = caller.schedule(10, 'a');
    owner.poll(0);
    let (runs, effect) = (RunRegistry::new(), AtomicBool::new(false));
    let cancel_and_wait = || match caller.cancel(key) {
        Some(_) => ControlFlow::Break(WaitOutcome::CancelledTimer),
        None => start_wait(&runs, key, &effect),
    };
    let run_shard = || {
        runs.set_current_job(key);
        owner.poll(10);
        dispatch(&runs, key, &effect);
        runs.clear_current_job(key);
        runs.set_current_job(Key::STALE);
    };
    finish_wait(race(cancel_and_wait, run_shard).0)
}

fn wait_races_with_shard_run() {
    explore(3, [WaitOutcome::CancelledTimer, RETURNED, NOTIFIED], || {
        race_wait_with_shard(|_, _, effect| effect.store(true, Relaxed))
    });
}

/// The run never starts, so the waiter must find it either as the current job or in the table.
fn wait_races_with_executor_handoff() {
    explore(3, [WaitOutcome::CancelledTimer, WaitOutcome::CancelledQueuedRun, NOTIFIED], || {
        race_wait_with_shard(|runs, key, _| _ = runs.insert_run(key, false))
    });
}

fn wait_races_with_executor_run() {
    explore(
        3,
        [(WaitOutcome::CancelledQueuedRun, false), (RETURNED, true), (NOTIFIED, true)],
        || {
            let (runs, key, effect) = (RunRegistry::new(), Key::STALE, AtomicBool::new(false));
            let run_id = runs.insert_run(key, false);
            let run_executor = || {
                effect.store(runs.try_start_run(key), Relaxed);
                runs.remove_run(key, run_id);
            };
            let (wait, ()) = race(|| start_wait(&runs, key, &effect), run_executor);
            (finish_wait(wait), effect.load(Relaxed))
        },
    );
}

fn reading_at_hour(hour: u64) -> ClockReading {
    let wall = SystemTime::UNIX_EPOCH + Duration::from_hours(hour);
    ClockReading { monotonic: Nanos::ZERO, wall }
}

/// The outcome is whether the caller unparks the shard, and whether the shard limits its park.
fn register_races_with_park() {
    explore(3, [(true, false), (false, true), (true, true)], || {
        let detector = Arc::new(ClockJumpDetector::new());
        // An earlier job leaves `is_polling` set.
        let earlier_job = detector.register_job();
        assert!(detector.prepare_to_park());
        drop(earlier_job);
        let schedule = || (detector.register_job(), detector.record_estimate(reading_at_hour(1)));
        let ((_registration, must_unpark), is_park_limited) =
            race(schedule, || detector.prepare_to_park());
        (must_unpark, is_park_limited)
    });
}

/// Races a job whose estimate predates a jump to `hour` with the check for that jump. Either that
/// check's scan or the next check's must find the job.
fn explore_jump(hour: u64, take_jump: fn(&ClockJumpDetector, ClockReading) -> Option<Duration>) {
    explore(3, [(true, false), (false, true), (true, true)], move || {
        let (caller, owner) = build_engine();
        let (detector, stale_reading) = (ClockJumpDetector::new(), reading_at_hour(1));
        caller.cancel(caller.schedule(10, 'a'));
        detector.record_estimate(stale_reading);
        let schedule = || {
            caller.schedule(20, 'b');
            detector.record_estimate(stale_reading);
        };
        let check_finds_job = || {
            let mut is_found = false;
            if take_jump(&detector, reading_at_hour(hour)).is_some() {
                caller.0.shared.update_all(owner.shard.id(), |_, _| {
                    is_found = true;
                    None
                });
            }
            is_found
        };
        (race(schedule, check_finds_job).1, check_finds_job())
    });
}

fn record_races_with_forward_jump() {
    explore_jump(2, ClockJumpDetector::take_forward_jump);
}

fn record_races_with_backward_jump() {
    explore_jump(0, ClockJumpDetector::take_backward_jump);
}

/// No request is lost or duplicated. The outcome is how many the racing `take_all` received.
fn push_races_with_take_all() {
    explore(3, [1, 2, 3], || {
        let (queue, keys) = (ExtraRunQueue::new(), [1, 2, 3].map(Key::from_bits));
        queue.push(keys[0]);
        let push_two = || race(|| queue.push(keys[1]), || queue.push(keys[2]));
        let (mut taken, _) = race(|| queue.take_all(), push_two);
        let taken_count = taken.len();
        taken.extend(queue.take_all());
        taken.sort_by_key(|key| key.to_bits());
        assert_eq!(taken, keys);
        taken_count
    });
}
