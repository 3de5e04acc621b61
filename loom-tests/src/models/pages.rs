//! Races stale keys and new timers with the release of a page.

use std::sync::atomic::Ordering::Relaxed;

use super::fixture::{Caller, ModelOwner, build_engine, builder, log};
use super::{explore, race};
use crate::key::Generation;
use crate::shard::slot_state::SlotState;
use crate::shard::{AtomicStorage, Tag, ValueGuard};
use crate::sys::sync::{AtomicU64, zeroable};
use crate::util::{Nanos, Tick};
use crate::{Key, ManualClock, Shard};

models![
    reset_with_guessed_key_races_with_first_grow,
    release_races_with_reset,
    reopen_races_with_reset,
    release_races_with_pinned_reader,
    read_races_with_restore_value,
    release_races_with_reuse,
    reopen_races_with_stale_notification,
];

/// The time of the owner's first scan for empty pages, in milliseconds.
const FIRST_SCAN: u64 = 2000;

/// Fills the first page, and schedules `a` alone in the second, due 10 ms after `FIRST_SCAN`.
fn build_with_second_page() -> (Caller, ModelOwner<Shard<char>>, Key) {
    let (caller, mut owner) = build_engine();
    caller.schedule(9000, '-');
    caller.schedule(9000, '-');
    let key = caller.schedule(FIRST_SCAN + 10, 'a');
    owner.poll(0);
    (caller, owner, key)
}

/// With `Key::from_bits`, a caller can use a key without synchronizing with its `schedule`.
fn reset_with_guessed_key_races_with_first_grow() {
    explore(2, [(true, log("a@20")), (false, log("a@10"))], || {
        let (caller, mut owner) = build_engine();
        let guess = caller.0.shared.issuer.key(owner.shard.id(), 0, Generation::FIRST);
        (race(|| caller.schedule(10, 'a'), || caller.reset(guess, 20)).1, owner.run_to_end())
    });
}

fn release_races_with_reset() {
    explore(2, [true, false], || {
        let (caller, mut owner, key) = build_with_second_page();
        let release = || {
            assert_eq!(caller.cancel(key), Some('a'));
            owner.poll(FIRST_SCAN);
        };
        let (was_reset, ()) = race(|| caller.reset(key, FIRST_SCAN + 20), release);
        assert_eq!((caller.slab_capacity(), owner.run_to_end()), (2, log("")));
        was_reset
    });
}

zeroable! {
    struct AtomicNumber {
        value: AtomicU64,
    }
}

impl AtomicStorage for AtomicNumber {
    type Value = u64;

    fn store(&self, value: u64) {
        self.value.store(value, Relaxed);
    }

    fn load(&self) -> u64 {
        self.value.load(Relaxed)
    }
}

/// The reader may have seen its timer pending, and be about to read the page's data. That must still
/// be mapped, and an update that succeeds must have read its own timer's value.
fn release_races_with_pinned_reader() {
    explore(2, [Some(7), None], || {
        let (shared, mut drivers) =
            builder(&ManualClock::new()).build_shards::<AtomicNumber>().unwrap();
        let schedule = |value| shared.schedule(0.into(), Tick(9000), Tag::NONE, value).unwrap();
        let [_, _, key] = [5, 6, 7].map(schedule);
        drivers[0].pop(Nanos::ZERO, |due| due.deliver());
        let release = || {
            assert_eq!(shared.cancel(key).flatten(), Some(7));
            drivers[0].pop(Nanos::from_millis(FIRST_SCAN), |due| due.deliver());
        };
        let read = || {
            let mut seen = None;
            let updated = shared.update_with_storage(key, |state, _, number| {
                seen = Some(number.load());
                Some(state)
            });
            seen.filter(|_| updated)
        };
        let (seen, ()) = race(read, release);
        assert_eq!(shared.slab(key.shard()).capacity(), 2);
        seen
    });
}

/// A reader that sees the new tick must see the value that was restored with it.
fn read_races_with_restore_value() {
    explore(2, [(10, 7), (10, 8), (20, 8)], || {
        let (shared, _drivers) =
            builder(&ManualClock::new()).build_shards::<AtomicNumber>().unwrap();
        let key = shared.schedule(0.into(), Tick(10), Tag::NONE, 7).unwrap();
        let replace = || {
            let mut guard = ValueGuard::borrow(&shared, key).unwrap();
            *guard = 8;
            guard.restore_value(|state, _| Some(state.with_tick(Tick(20))));
        };
        let read = || {
            let mut seen = (0, 0);
            assert!(shared.update_with_storage(key, |state, _, number| {
                seen = (state.tick.0, number.load());
                Some(state)
            }));
            seen
        };
        race(read, replace).0
    });
}

/// The slot is reused with the same deadline, so only the generation distinguishes its timers.
fn reopen_races_with_reset() {
    explore(2, [true, false], || {
        let (caller, mut owner, key) = build_with_second_page();
        let reopen = || {
            caller.cancel(key);
            owner.poll(FIRST_SCAN);
            let next = caller.schedule(FIRST_SCAN + 10, 'b');
            owner.poll(FIRST_SCAN);
            next
        };
        let (was_reset, next) = race(|| caller.reset(key, FIRST_SCAN + 20), reopen);
        assert_eq!((next.slot(), owner.run_to_end()), (key.slot(), log("b@2010")));
        was_reset
    });
}

/// The new timer keeps the page open, reopens it, or opens the next page while this one is closing.
fn release_races_with_reuse() {
    explore(2, [1, 2], || {
        let (caller, mut owner, key) = build_with_second_page();
        caller.cancel(key);
        let ((), next) = race(|| owner.poll(FIRST_SCAN), || caller.schedule(FIRST_SCAN + 20, 'b'));
        assert_eq!((caller.cancel(key), owner.run_to_end()), (None, log("b@2020")));
        next.slot() / 2
    });
}

/// A notification sent before a page was released arrives while another thread reopens the page.
fn reopen_races_with_stale_notification() {
    explore(2, [log("b@2020")], || {
        let (caller, mut owner, key) = build_with_second_page();
        caller.cancel(key);
        owner.poll(FIRST_SCAN);
        caller.0.shared.notify(key.shard(), key.slot(), SlotState::free(Generation::FIRST));
        race(|| caller.schedule(FIRST_SCAN + 20, 'b'), || owner.poll(FIRST_SCAN + 1));
        owner.run_to_end()
    });
}
