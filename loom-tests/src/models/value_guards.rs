//! A borrowed timer ends exactly once, and its slot is freed once, by the guard if necessary.

use super::fixture::{Caller, build_engine, log};
use super::shutdown::shut_down;
use super::{explore, race};
use crate::Key;
use crate::shard::{ValueCell, ValueGuard};
use crate::util::{Nanos, Tick};

models![
    borrow_races_with_cancel,
    borrow_races_with_firing,
    shutdown_waits_for_guard,
    shutdown_does_not_wait_for_detached_guard,
    borrow_races_with_borrow,
    borrow_on_expiry_races_with_cancel,
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum BorrowOutcome {
    NotBorrowed,
    Restored,
    /// The timer ended during the borrow, so `restore_value` returned the value to the borrower.
    Ended,
}
use BorrowOutcome::{Ended, NotBorrowed, Restored};

/// Restores the value in upper case, with a deadline of tick 20.
fn uppercase_and_restore(guard: Option<ValueGuard<'_, ValueCell<char>>>) -> BorrowOutcome {
    let Some(mut guard) = guard else { return NotBorrowed };
    guard.make_ascii_uppercase();
    guard.restore_value(|state, _| Some(state.with_tick(Tick(20)))).map_or(Restored, |_| Ended)
}

fn borrow(caller: &Caller, key: Key) -> BorrowOutcome {
    uppercase_and_restore(ValueGuard::borrow(&caller.0.shared, key))
}

const CANCEL_OUTCOMES: [(BorrowOutcome, Option<char>); 3] =
    [(NotBorrowed, Some('a')), (Restored, Some('A')), (Ended, None)];

fn borrow_races_with_cancel() {
    explore(3, CANCEL_OUTCOMES, || {
        let (caller, mut owner) = build_engine();
        let key = caller.schedule(10, 'a');
        owner.poll(0);
        let cancel_and_reuse = || {
            let value = caller.cancel(key);
            caller.schedule(30, 'b');
            value
        };
        let outcome = race(|| borrow(&caller, key), cancel_and_reuse);
        assert_eq!((caller.0.len(), owner.run_to_end()), (1, log("b@30")));
        outcome
    });
}

fn borrow_races_with_firing() {
    explore(4, [(NotBorrowed, log("a@10")), (Restored, log("A@20"))], || {
        let (caller, mut owner) = build_engine();
        let key = caller.schedule(10, 'a');
        owner.poll(0);
        (race(|| borrow(&caller, key), || owner.poll(10)).0, owner.run_to_end())
    });
}

/// The shutdown returns the value in every interleaving.
fn shutdown_waits_for_guard() {
    explore(3, [(NotBorrowed, log("a")), (Restored, log("A"))], || {
        let (caller, mut owner) = build_engine();
        let key = caller.schedule(10, 'a');
        owner.poll(0);
        let outcome = race(|| borrow(&caller, key), || shut_down(owner));
        assert_eq!(caller.0.len(), 0);
        outcome
    });
}

fn shutdown_does_not_wait_for_detached_guard() {
    explore(3, [(NotBorrowed, log("a")), (Restored, log("A")), (Ended, log(""))], || {
        let (caller, mut owner) = build_engine();
        let key = caller.schedule(10, 'a');
        owner.poll(0);
        let detach = || {
            uppercase_and_restore(ValueGuard::borrow(&caller.0.shared, key).map(ValueGuard::detach))
        };
        let outcome = race(detach, || shut_down(owner));
        assert_eq!(caller.0.len(), 0);
        outcome
    });
}

fn borrow_races_with_borrow() {
    explore(3, [(Restored, Restored), (Restored, NotBorrowed), (NotBorrowed, Restored)], || {
        let (caller, mut owner) = build_engine();
        let key = caller.schedule(10, 'a');
        owner.poll(0);
        let outcome = race(|| borrow(&caller, key), || borrow(&caller, key));
        assert_eq!(owner.run_to_end(), "A@20");
        outcome
    });
}

/// The owner borrows a due timer's value, as the scheduler does to run a repeating job.
fn borrow_on_expiry_races_with_cancel() {
    explore(3, CANCEL_OUTCOMES, || {
        let (caller, mut owner) = build_engine();
        let key = caller.schedule(10, 'a');
        let deliver =
            || {
                uppercase_and_restore(
                    owner.shard.owner.driver.pop(Nanos::from_millis(10), |due| {
                        due.borrow_value().map(ValueGuard::detach)
                    }),
                )
            };
        let outcome = race(deliver, || caller.cancel(key));
        assert_eq!((caller.0.len(), owner.run_to_end()), (0, log("")));
        outcome
    });
}
