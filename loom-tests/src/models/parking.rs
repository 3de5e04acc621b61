//! No wakeup is lost: either the owner sees new work before it parks, or its waker is called.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use loom::sync::atomic::AtomicBool;

use super::fixture::{Caller, ModelOwner, build_engine, build_engine_with};
use super::{explore, race};
use crate::{Key, Shard};

models![
    schedule_races_with_park,
    reset_earlier_races_with_park,
    overflow_races_with_park,
    grow_races_with_park,
    stop_races_with_park,
    unpark_does_not_carry_over_to_next_park,
    unpark_does_not_rely_on_paused_unpark,
    set_waker_races_with_unpark,
];

/// A flag that the waker sets and the next park consumes, like the token of `Thread::unpark`.
struct UnparkToken(Arc<AtomicBool>);

impl UnparkToken {
    fn new() -> Self {
        Self(Arc::new(AtomicBool::new(false)))
    }

    fn install(&self, owner: &mut ModelOwner<Shard<char>>) {
        let token = Arc::clone(&self.0);
        owner.shard.wake_with(move || _ = token.swap(true, Release));
    }

    /// Installs a new token, and marks `owner` as running.
    fn for_running_owner(owner: &mut ModelOwner<Shard<char>>) -> Self {
        let token = Self::new();
        token.install(owner);
        owner.shard.owner.driver.mark_running();
        token
    }

    fn take(&self) -> bool {
        self.0.swap(false, Acquire)
    }
}

/// Whether the owner saw the work, and whether it was unparked. At least one must be true.
const NO_LOST_WAKEUP: [(bool, bool); 3] = [(true, false), (false, true), (true, true)];

/// Builds a running owner, with `a` due at tick 30 and one free slot.
fn build_running_owner(
    ring_capacity: usize,
) -> (Caller, ModelOwner<Shard<char>>, UnparkToken, Key) {
    let (caller, mut owner) = build_engine_with(|builder| builder.ring_capacity(ring_capacity));
    let key = caller.schedule(30, 'a');
    owner.poll(0);
    let token = UnparkToken::for_running_owner(&mut owner);
    (caller, owner, token, key)
}

fn schedule_races_with_park() {
    explore(3, NO_LOST_WAKEUP, || {
        let (caller, mut owner, token, _) = build_running_owner(2);
        let (_, wake_at) = race(|| caller.schedule(10, 'b'), || owner.prepare_to_park());
        (wake_at == Some(10), token.take())
    });
}

fn reset_earlier_races_with_park() {
    explore(3, NO_LOST_WAKEUP, || {
        let (caller, mut owner, token, key) = build_running_owner(2);
        let (wake_at, _) = race(|| owner.prepare_to_park(), || caller.reset(key, 10));
        (wake_at == Some(10), token.take())
    });
}

fn overflow_races_with_park() {
    explore(3, NO_LOST_WAKEUP, || {
        let (caller, mut owner, token, key) = build_running_owner(1);
        caller.schedule(40, 'b');
        let (wake_at, _) = race(|| owner.prepare_to_park(), || caller.reset(key, 10));
        (wake_at == Some(10), token.take())
    });
}

/// The owner must wake up to scan the new page, although no timer is due by then.
fn grow_races_with_park() {
    explore(2, NO_LOST_WAKEUP, || {
        let (caller, mut owner) = build_engine();
        caller.schedule(9000, 'a');
        caller.schedule(9000, 'b');
        owner.prepare_to_park();
        let token = UnparkToken::for_running_owner(&mut owner);
        let (wake_at, _) = race(|| owner.prepare_to_park(), || caller.schedule(9000, 'c'));
        (wake_at == Some(2000), token.take())
    });
}

fn stop_races_with_park() {
    explore(3, NO_LOST_WAKEUP, || {
        let (caller, mut owner, token, _) = build_running_owner(2);
        let (wake_at, ()) = race(|| owner.prepare_to_park(), || caller.0.stop());
        (wake_at == Some(0), token.take())
    });
}

/// The unpark of the first park must not be mistaken for an unpark of the second.
fn unpark_does_not_carry_over_to_next_park() {
    explore(3, NO_LOST_WAKEUP, || {
        let (caller, mut owner, token, key) = build_running_owner(2);
        owner.prepare_to_park();
        caller.reset(key, 20);
        assert!(token.take());
        let (wake_at, _) = race(|| owner.prepare_to_park(), || caller.reset(key, 10));
        (wake_at == Some(10), token.take())
    });
}

/// When either `reset` returns, a call of the waker has completed on one of the two threads.
fn unpark_does_not_rely_on_paused_unpark() {
    explore(3, [1, 2], || {
        let (caller, mut owner, _, a) = build_running_owner(2);
        let b = caller.schedule(30, 'b');
        let pause = AtomicBool::new(false);
        let wake_count = Arc::new(std::sync::Mutex::new(0));
        let count = Arc::clone(&wake_count);
        owner.shard.wake_with(move || {
            pause.swap(true, Release);
            *count.lock().unwrap() += 1;
        });
        owner.prepare_to_park();
        let wake_count = || *wake_count.lock().unwrap();
        let reset = |key| assert!(caller.reset(key, 10) && wake_count() > 0);
        race(|| reset(a), || reset(b));
        wake_count()
    });
}

fn set_waker_races_with_unpark() {
    explore(3, NO_LOST_WAKEUP, || {
        let (caller, mut owner, _, key) = build_running_owner(2);
        owner.prepare_to_park();
        let token = UnparkToken::new();
        let replace_and_park = || {
            token.install(&mut owner);
            owner.prepare_to_park()
        };
        let (wake_at, _) = race(replace_and_park, || caller.reset(key, 10));
        (wake_at == Some(10), token.take())
    });
}
