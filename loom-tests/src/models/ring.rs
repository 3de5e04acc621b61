//! The ring, and the notification queue's overflow path for a full ring.

use std::iter;

use super::fixture::{build_engine_with, log};
use super::{explore, race};
use crate::key::Slot;
use crate::shard::ring::{Head, PushResult, Ring};

models![
    push_wraps_and_fills_ring_during_pop,
    pop_is_not_blocked_by_paused_producer,
    push_paused_across_wraparounds_loses_nothing,
    overflow_races_with_rescan,
    overflow_twice_races_with_rescan,
];

/// Returns the slot if it was queued.
fn push(ring: &Ring, slot: Slot) -> Option<Slot> {
    (ring.push(slot) != PushResult::Full).then_some(slot)
}

fn drain(ring: &Ring, head: &mut Head) -> Vec<Slot> {
    iter::from_fn(|| ring.pop(head)).collect()
}

fn push_wraps_and_fills_ring_during_pop() {
    let outcomes = [vec![0, 1], vec![0, 2], vec![0, 1, 2], vec![0, 2, 1]];
    explore(3, outcomes, || {
        let (ring, mut head) = (Ring::new(2).unwrap(), Head::default());
        push(&ring, 0);
        let (first, (one, two)) =
            race(|| ring.pop(&mut head), || race(|| push(&ring, 1), || push(&ring, 2)));
        let read: Vec<_> = first.into_iter().chain(drain(&ring, &mut head)).collect();
        assert_eq!((read.contains(&1), read.contains(&2)), (one.is_some(), two.is_some()));
        read
    });
}

fn pop_is_not_blocked_by_paused_producer() {
    explore(3, [vec![2], vec![1, 2], vec![2, 1]], || {
        let (ring, mut head) = (Ring::new(2).unwrap(), Head::default());
        let push_and_read = || {
            push(&ring, 2);
            drain(&ring, &mut head)
        };
        race(|| push(&ring, 1), push_and_read).1
    });
}

fn push_paused_across_wraparounds_loses_nothing() {
    explore(4, [vec![1, 2, 9], vec![1, 2], vec![9, 2], vec![1, 9]], || {
        let (ring, mut head) = (Ring::new(1).unwrap(), Head::default());
        let rounds = || [1, 2].map(|slot| (push(&ring, slot), ring.pop(&mut head)));
        let (paused_push, rounds) = race(|| push(&ring, 9), rounds);
        let queued = rounds.iter().filter_map(|round| round.0).chain(paused_push).count();
        let read: Vec<_> =
            rounds.iter().filter_map(|round| round.1).chain(drain(&ring, &mut head)).collect();
        assert_eq!(read.len(), queued);
        read
    });
}

fn overflow_races_with_rescan() {
    explore(3, [(0, log("a@10 b@20")), (1, log("a@10 b@20"))], || {
        let (caller, mut owner) = build_engine_with(|builder| builder.ring_capacity(1));
        caller.schedule(10, 'a');
        race(|| owner.poll(1), || caller.schedule(20, 'b'));
        (caller.0.stats().shards[0].ring_overflows, owner.run_to_end())
    });
}

/// The second notification finds its ancestors' bits in the overflow set already set, while the
/// rescan is clearing them.
fn overflow_twice_races_with_rescan() {
    explore(2, [(1, log("a@10 b@20")), (2, log("a@10 b@20"))], || {
        let (caller, mut owner) = build_engine_with(|builder| builder.ring_capacity(1));
        let key = caller.schedule(30, 'a');
        caller.schedule(20, 'b');
        race(|| owner.poll(1), || assert!(caller.reset(key, 10)));
        (caller.0.stats().shards[0].ring_overflows, owner.run_to_end())
    });
}
