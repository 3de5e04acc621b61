//! Runs a model under every interleaving, and holds the state of the current execution.
//!
//! Loom runs all of a model's threads on one OS thread, and switches only inside its own calls. So
//! the model's threads share a `std` thread-local, and accessing it does not synchronize them.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::fmt::Debug;
use std::sync::{Arc, Mutex};

use super::{epoch, mmap_slice};

pub(super) const MAX_THREADS: usize = 4;
const MAX_STEPS: usize = 10_000;

thread_local! {
    static THREAD_COUNT: Cell<usize> = const { Cell::new(1) };
    static DEFERRED_DROPS: RefCell<Vec<Box<dyn Any>>> = const { RefCell::new(Vec::new()) };
}
loom::thread_local!(static THREAD_NUMBER: Cell<usize> = Cell::new(0));

pub(crate) fn thread_number() -> usize {
    if is_single_threaded() { 0 } else { THREAD_NUMBER.with(Cell::get) }
}

/// Whether the model has not yet spawned a thread. All threads see the writes made until then.
pub(super) fn is_single_threaded() -> bool {
    THREAD_COUNT.get() == 1
}

/// Drops `item` when the current execution ends.
pub(super) fn defer_drop(item: impl Any) {
    DEFERRED_DROPS.with_borrow_mut(|items| items.push(Box::new(item)));
}

/// Runs `model` under every interleaving with at most `max_preemptions` preemptions. The set of its
/// results must equal `expected`: a missing result means that the race was not exercised.
///
/// `LOOM_MAX_PREEMPTIONS` overrides the bound.
pub(crate) fn explore<O>(
    max_preemptions: usize,
    expected: impl Into<Vec<O>>,
    model: impl Fn() -> O + Send + Sync + 'static,
) where
    O: Debug + PartialEq + Send + Sync + 'static,
{
    let outcomes: Vec<_> = expected.into().into_iter().map(|outcome| (outcome, 0)).collect();
    let outcomes = Arc::new(Mutex::new(outcomes));
    let shared_outcomes = Arc::clone(&outcomes);
    let mut loom = loom::model::Builder::new();
    loom.preemption_bound.get_or_insert(max_preemptions);
    (loom.max_branches, loom.max_duration, loom.max_permutations) = (MAX_STEPS, None, None);
    loom.check(move || {
        THREAD_COUNT.set(1);
        epoch::reset();
        let outcome = model();
        while let Some(item) = DEFERRED_DROPS.with_borrow_mut(Vec::pop) {
            drop(item);
        }
        mmap_slice::assert_none_leaked();
        match shared_outcomes.lock().unwrap().iter_mut().find(|(expected, _)| *expected == outcome)
        {
            Some((_, count)) => *count += 1,
            None => panic!("forbidden outcome {outcome:?}"),
        }
    });
    let outcomes = outcomes.lock().unwrap();
    assert!(
        outcomes.iter().all(|&(_, count)| count > 0),
        "an expected outcome never occurred: {outcomes:?}"
    );
    let schedules: usize = outcomes.iter().map(|(_, count)| count).sum();
    assert!(schedules > 1, "the model has only one interleaving");
}

/// Runs `first` on this thread and `second` on a new one. Nest calls for more threads.
pub(crate) fn race<A, B>(first: impl FnOnce() -> A, second: impl FnOnce() -> B) -> (A, B) {
    let number = THREAD_COUNT.replace(THREAD_COUNT.get() + 1);
    let mut second_result = None;
    let job: Box<dyn FnOnce() + '_> = Box::new(|| {
        THREAD_NUMBER.with(|cell| cell.set(number));
        second_result = Some(second());
    });
    // SAFETY: only the lifetime changes. The thread is joined before the borrows in `job` end, and
    // a panic exits the process without unwinding.
    let job: Box<dyn FnOnce()> = unsafe { std::mem::transmute(job) };
    let thread = loom::thread::spawn(job);
    let first_result = first();
    thread.join().unwrap();
    (first_result, second_result.unwrap())
}
