//! Races cancel, reset and slot reuse with the sweep, as it fires or reregisters a timer.

use std::fmt::Debug;

use super::fixture::{Caller, Log, build_engine, log, ms};
use super::{explore, race};
use crate::Key;

models![
    cancel_races_with_firing,
    cancel_races_with_reregistration,
    reset_earlier_races_with_firing,
    reset_earlier_races_with_reregistration,
    reset_later_races_with_firing,
    reset_later_races_with_reregistration,
    reuse_races_with_firing,
    reuse_races_with_reregistration,
    reuse_races_with_deregistration,
    expire_races_with_reregistration,
    cancel_races_with_first_registration,
    schedule_races_with_poll_of_same_tick,
    cancel_races_with_cancel,
    reset_does_not_rely_on_paused_reset,
];

const FIRING: u64 = 10;
const REREGISTERING: u64 = 20;

/// Races `operation` with the sweep of tick 10, at which `a` is registered. `a` is due at
/// `deadline`.
fn race_with_sweep<R: Debug + PartialEq + Clone + Send + Sync + 'static>(
    deadline: u64,
    outcomes: &[(R, &str)],
    operation: impl Fn(&Caller, Key) -> R + Send + Sync + 'static,
) {
    let outcomes: Vec<(R, Log)> =
        outcomes.iter().map(|(result, fired)| (result.clone(), log(fired))).collect();
    explore(3, outcomes, move || {
        let (caller, mut owner) = build_engine();
        let key = caller.schedule(10, 'a');
        owner.poll(0);
        assert!(caller.reset(key, deadline));
        let ((), result) = race(|| owner.poll(10), || operation(&caller, key));
        let fired = owner.run_to_end();
        assert_eq!(caller.0.len(), 0);
        (result, fired)
    });
}

/// Cancels `key`, schedules `b`, and checks that `key` is stale. Returns whether the cancel
/// succeeded.
fn cancel_and_reuse(caller: &Caller, key: Key, deadline: u64) -> bool {
    let cancelled = caller.cancel(key).is_some();
    let next = caller.schedule(deadline, 'b');
    assert!(!cancelled || next.slot() == key.slot());
    assert!(!caller.reset(key, 50));
    cancelled
}

fn cancel_races_with_firing() {
    race_with_sweep(FIRING, &[(Some('a'), ""), (None, "a@10")], Caller::cancel);
}

fn cancel_races_with_reregistration() {
    race_with_sweep(REREGISTERING, &[(Some('a'), "")], Caller::cancel);
}

/// A deadline that has passed becomes the tick after the last one polled.
fn reset_earlier_races_with_firing() {
    let outcomes = [(true, "a@10"), (true, "a@11"), (false, "a@10")];
    race_with_sweep(FIRING, &outcomes, |caller, key| caller.reset(key, 5));
}

fn reset_earlier_races_with_reregistration() {
    race_with_sweep(REREGISTERING, &[(true, "a@15")], |caller, key| caller.reset(key, 15));
}

fn reset_later_races_with_firing() {
    race_with_sweep(FIRING, &[(true, "a@30"), (false, "a@10")], |caller, key| {
        caller.reset(key, 30)
    });
}

fn reset_later_races_with_reregistration() {
    race_with_sweep(REREGISTERING, &[(true, "a@30")], |caller, key| caller.reset(key, 30));
}

fn reuse_races_with_firing() {
    let outcomes = [(true, "b@30"), (false, "a@10 b@30")];
    race_with_sweep(FIRING, &outcomes, |caller, key| cancel_and_reuse(caller, key, 30));
}

fn reuse_races_with_reregistration() {
    race_with_sweep(REREGISTERING, &[(true, "b@15")], |caller, key| {
        cancel_and_reuse(caller, key, 15)
    });
    race_with_sweep(REREGISTERING, &[(true, "b@30")], |caller, key| {
        cancel_and_reuse(caller, key, 30)
    });
}

/// The new timer relies on its slot's old registration, which the sweep is about to remove.
fn reuse_races_with_deregistration() {
    explore(4, [log("b@30")], || {
        let (caller, mut owner) = build_engine();
        let key = caller.schedule(10, 'a');
        owner.poll(0);
        caller.cancel(key);
        race(|| assert_eq!(caller.schedule(30, 'b').slot(), key.slot()), || owner.poll(10));
        owner.run_to_end()
    });
}

fn expire_races_with_reregistration() {
    race_with_sweep(REREGISTERING, &[(true, "a@10")], |caller, key| caller.0.expire(key));
}

fn cancel_races_with_first_registration() {
    for deadline in [5, 30] {
        explore(2, [format!("b@{deadline}")], move || {
            let (caller, mut owner) = build_engine();
            let key = caller.schedule(10, 'a');
            race(|| owner.poll(1), || assert!(cancel_and_reuse(&caller, key, deadline)));
            owner.run_to_end()
        });
    }
}

fn schedule_races_with_poll_of_same_tick() {
    explore(3, [log("a@10"), log("a@11")], || {
        let (caller, mut owner) = build_engine();
        race(|| owner.poll(10), || caller.schedule(10, 'a'));
        owner.run_to_end()
    });
}

fn cancel_races_with_cancel() {
    explore(3, [(Some('a'), None), (None, Some('a'))], || {
        let (caller, _owner) = build_engine();
        let key = caller.schedule(10, 'a');
        race(|| caller.cancel(key), || caller.cancel(key))
    });
}

/// One thread clears `REGISTERED` and is paused before it sends its notification. The other thread
/// must send its own.
fn reset_does_not_rely_on_paused_reset() {
    explore(3, [true, false], || {
        let (caller, mut owner) = build_engine();
        let key = caller.schedule(30, 'a');
        owner.poll(0);
        let reset_and_poll = || {
            assert!(caller.reset(key, 10));
            owner.poll(10);
            let deadline = caller.0.now() + ms(10);
            assert_ne!(
                caller.0.deadline(key),
                Some(deadline),
                "the timer is due but has not fired"
            );
        };
        race(|| caller.reset(key, 10), reset_and_poll).0
    });
}
