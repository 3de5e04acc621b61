//! Each free slot is acquired by one thread, after its previous user's last access, and `len` is
//! exact.

use super::fixture::{Caller, build_engine, build_engine_with, log, ms};
use super::{explore, race};
use crate::Key;

models![
    grow_races_with_grow,
    free_races_with_take_in_each_cache,
    take_races_with_take_for_one_cached_slot,
    schedule_races_with_first_page_deregistration,
    free_races_with_take_in_free_set,
    flush_races_with_cancel_and_schedule,
    len_is_exact_during_flush,
    schedule_races_with_schedule_for_last_permit,
];

/// As `race`, but `second` runs on a thread that shares the caller's thread cache.
fn race_on_one_cache<A, B>(first: impl FnOnce() -> A, second: impl FnOnce() -> B) -> (A, B) {
    let (first_result, ((), second_result)) = race(first, || race(|| (), second));
    (first_result, second_result)
}

fn grow_races_with_grow() {
    explore(2, [[0, 2], [2, 0]], || {
        let (caller, mut owner) = build_engine();
        let (a, b) = race(|| caller.schedule(10, 'a'), || caller.schedule(20, 'b'));
        assert_eq!((caller.0.len(), owner.run_to_end()), (2, log("a@10 b@20")));
        [a.slot(), b.slot()]
    });
}

/// Fills two pages with timers that are due long after the model ends.
fn fill_two_pages(caller: &Caller) -> [Key; 4] {
    [(); 4].map(|()| caller.schedule(9000, '-'))
}

/// A freed slot goes to the first empty one of the thread cache's `hot` entry, its `stack`, and the
/// free set. Acquiring the slot must happen after its previous value was taken.
fn free_races_with_take_in_each_cache() {
    for full_cache_count in 0..3 {
        explore(2, [true, false], move || {
            let (caller, mut owner) = build_engine();
            let keys = fill_two_pages(&caller);
            owner.poll(0);
            keys[..full_cache_count].iter().for_each(|&key| _ = caller.cancel(key));
            let free = || caller.cancel(keys[3]);
            let take = || {
                Vec::from_iter((0..=full_cache_count).map(|_| caller.schedule(9000, 'c').slot()))
            };
            let (_, taken) = race_on_one_cache(free, take);
            assert_eq!(caller.0.len(), 4);
            taken.contains(&keys[3].slot())
        });
    }
}

/// The only free slot is in the thread cache's `hot` entry, its `stack`, or the free set.
fn take_races_with_take_for_one_cached_slot() {
    for cache_index in 0..3 {
        explore(2, [true, false], move || {
            let (caller, mut owner) = build_engine();
            let keys = fill_two_pages(&caller);
            keys[..=cache_index].iter().for_each(|&key| _ = caller.cancel(key));
            (0..cache_index).for_each(|_| _ = caller.schedule(9000, '-'));
            let (c, _) =
                race_on_one_cache(|| caller.schedule(30, 'c'), || caller.schedule(40, 'd'));
            assert_eq!((caller.0.len(), owner.run_to_end()), (5, log("c@30 d@40")));
            c.slot() == keys[cache_index].slot()
        });
    }
}

/// The owner deregisters the slots of an empty shard. The new timer must stay registered.
fn schedule_races_with_first_page_deregistration() {
    explore(2, [log("b@9010")], || {
        let (caller, mut owner) = build_engine();
        let key = caller.schedule(9000, 'a');
        owner.poll(0);
        caller.cancel(key);
        race(|| caller.schedule(9010, 'b'), || owner.poll(2000));
        owner.poll(8950);
        owner.run_to_end()
    });
}

/// With the caches full, a freed slot goes to the free set.
fn free_races_with_take_in_free_set() {
    explore(2, [true, false], || {
        let (caller, mut owner) = build_engine();
        let keys = fill_two_pages(&caller);
        owner.poll(0);
        keys[..3].iter().for_each(|&key| _ = caller.cancel(key));
        let take = || [(); 2].map(|()| caller.schedule(9000, 'c').slot());
        let (_, taken) = race(|| caller.cancel(keys[3]), take);
        assert_eq!(caller.0.len(), 2);
        taken.contains(&keys[3].slot())
    });
}

fn len_is_exact_during_flush() {
    explore(2, [1], || {
        let (caller, mut owner) = build_engine();
        let keys = fill_two_pages(&caller);
        owner.poll(0);
        keys[..3].iter().for_each(|&key| _ = caller.cancel(key));
        race(|| caller.0.len(), || owner.poll(2000)).0
    });
}

fn flush_races_with_cancel_and_schedule() {
    explore(1, [true, false], || {
        let (caller, mut owner) = build_engine();
        let keys = ['a', 'b', 'c'].map(|value| caller.schedule(9000, value));
        owner.poll(0);
        let cancel_and_schedule = || {
            caller.cancel(keys[0]);
            caller.schedule(2010, 'd')
        };
        let scan_and_schedule = || {
            owner.poll(2000);
            caller.schedule(2020, 'e')
        };
        let (_, key) = race(cancel_and_schedule, scan_and_schedule);
        assert_eq!((caller.0.len(), owner.run_to_end()), (4, log("d@2010 e@2020")));
        key.slot() == keys[0].slot()
    });
}

fn schedule_races_with_schedule_for_last_permit() {
    explore(2, [(true, false), (false, true)], || {
        let (caller, _owner) = build_engine_with(|builder| builder.max_timers(2));
        caller.schedule(10, 'a');
        let schedule = || caller.0.schedule(0, ms(20), 'b').is_ok();
        race(schedule, schedule)
    });
}
