//! `SlotSet` loses no member, and taking a member happens after the writes that preceded its
//! insert.

use std::iter;

use loom::cell::Cell;

use super::{explore, race};
use crate::shard::slot_set::{SlotBatch, SlotSet};
use crate::sys::sync::Zeroable;

models![
    prune_races_with_insert,
    prune_on_two_threads_races_with_insert,
    take_races_with_take,
    take_all_races_with_insert,
    take_full_leaf_races_with_last_insert,
];

fn build_set(members: &[u32]) -> SlotSet {
    let set = SlotSet::zero();
    members.iter().for_each(|&member| set.insert(SlotBatch::single(member)));
    set
}

/// Returns an empty set in which the ancestors' bits for the first leaf are still set.
fn build_emptied_set() -> SlotSet {
    let set = build_set(&[0]);
    assert_eq!(take(&set), 1);
    set
}

/// Takes the lowest batch, and returns it as a bitmask of members.
fn take(set: &SlotSet) -> u32 {
    set.take_lowest().map_or(0, |batch| batch.mask << batch.first)
}

fn take_rest(set: &SlotSet) -> u32 {
    iter::repeat_with(|| take(set)).take_while(|&taken| taken != 0).sum()
}

/// Writes to `payload`, and inserts `member`. The thread that takes `member` may then write to it.
fn write_and_insert(set: &SlotSet, member: u32, payload: &Cell<()>) {
    payload.set(());
    set.insert(SlotBatch::single(member));
}

fn prune_races_with_insert() {
    for member in [1, 2] {
        explore(4, [(1 << member, 0), (0, 1 << member)], move || {
            let (set, payload) = (build_emptied_set(), Cell::new(()));
            let take_and_write =
                || Some(take(&set)).filter(|&taken| taken != 0).inspect(|_| payload.set(()));
            let (taken, ()) = race(take_and_write, || write_and_insert(&set, member, &payload));
            (taken.unwrap_or(0), take_rest(&set))
        });
    }
}

/// One thread temporarily clears a branch's bit, and the other then finds the branch empty.
fn prune_on_two_threads_races_with_insert() {
    explore(4, [(2, 0, 0), (0, 2, 0)], || {
        let set = build_emptied_set();
        let insert_and_take = || {
            set.insert(SlotBatch::single(1));
            take(&set)
        };
        let (one, other) = race(|| take(&set), insert_and_take);
        (one, other, take_rest(&set))
    });
}

fn take_races_with_take() {
    explore(3, [(0b11, 0b1_0000), (0b1_0000, 0b11)], || {
        let set = build_set(&[0, 1, 4]);
        race(|| take(&set), || take(&set))
    });
}

fn take_all_races_with_insert() {
    for member in [1, 2, 4] {
        explore(4, [(vec![0, member], vec![]), (vec![0], vec![member])], move || {
            let (set, payload) = (build_set(&[0]), Cell::new(()));
            let take_all = || {
                let mut taken = Vec::new();
                set.take_all(|member| taken.push(member));
                taken.contains(&member).then(|| payload.set(()));
                taken
            };
            (race(take_all, || write_and_insert(&set, member, &payload)).0, take_all())
        });
    }
}

fn take_full_leaf_races_with_last_insert() {
    explore(3, [(true, 0), (false, 0b11)], || {
        let (set, payload) = (build_set(&[0]), Cell::new(()));
        let take_and_write = || set.take_full_leaf(0).then(|| payload.set(())).is_some();
        (race(take_and_write, || write_and_insert(&set, 1, &payload)).0, take_rest(&set))
    });
}
