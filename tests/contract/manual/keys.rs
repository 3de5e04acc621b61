//! A key that names no pending timer does nothing.

use std::collections::HashSet;

use fastrand::Rng;
use shardwheel::{Builder, Key, Shard, Timers, Wheel};

use crate::support::{
    HOUR, SLOTS_PER_PAGE, ShardedBackend, TimerBackend, WheelBackend, ms, secs, test_each_backend,
};

/// The number of reuses of a slot after which the generation bits in its state word repeat.
const GENERATION_CYCLE: usize = 1 << 14;

test_each_backend!(
    stale_key_does_not_affect_reused_slot,
    stale_key_stays_stale_across_generation_wraparound,
    stale_key_stays_stale_after_page_release,
    foreign_key_is_stale,
    from_bits_garbage_is_safe_for_deadline_reset_and_cancel,
    to_bits_round_trips,
);

#[track_caller]
fn assert_stale(backend: &mut impl TimerBackend<u64>, key: Key) {
    assert_eq!(backend.deadline(key), None, "{key:?}");
    assert!(!backend.reset_at(key, backend.at(HOUR)), "{key:?}");
    assert_eq!(backend.cancel(key), None, "{key:?}");
}

fn stale_key_does_not_affect_reused_slot<S: TimerBackend<u64>>() {
    let mut backend = S::new();
    let stale = backend.schedule_at_offset(ms(1), 1);
    assert_eq!(backend.poll(ms(1)), [1]);
    backend.schedule_at_offset(ms(10), 2);
    assert_stale(&mut backend, stale);
    assert_eq!(backend.run_event_loop(ms(1), HOUR).fired, [(ms(10), 2)]);
}

fn stale_key_stays_stale_across_generation_wraparound<S: TimerBackend<u64>>() {
    let mut backend = S::new();
    let mut keys = Vec::new();
    for round in 0..5 * GENERATION_CYCLE {
        let now = round as u64;
        let key = backend.schedule_at_offset(ms(now + 1), now);
        for &stale in keys
            .iter()
            .rev()
            .skip(GENERATION_CYCLE - 1)
            .step_by(GENERATION_CYCLE)
            .chain(keys.last())
        {
            assert_stale(&mut backend, stale);
        }
        assert_eq!(backend.poll(ms(now + 1)), [now]);
        keys.push(key);
    }
    assert_eq!(HashSet::<&Key>::from_iter(&keys).len(), keys.len());
}

fn stale_key_stays_stale_after_page_release<S: TimerBackend<u64>>() {
    let mut backend = S::new();
    let mut stale = Vec::new();
    // `churn` takes one slot of the last page through zero, one and two generation cycles.
    for (round, churn) in (0..).zip([0, GENERATION_CYCLE, 2 * GENERATION_CYCLE, 0]) {
        let (now, due) = (secs(10 * round), secs(10 * round + 1));
        let mut keys =
            Vec::from_iter((0..2 * SLOTS_PER_PAGE + 1).map(|_| backend.schedule_at_offset(due, 1)));
        stale.iter().for_each(|&key| assert_stale(&mut backend, key));
        for _ in 0..churn {
            assert_eq!(backend.cancel(*keys.last().unwrap()), Some(1));
            backend.poll(now);
            keys.push(backend.schedule_at_offset(due, 1));
        }
        assert_eq!(
            backend.run_event_loop(now, now + secs(9)).fired,
            vec![(due, 1); 2 * SLOTS_PER_PAGE + 1]
        );
        keys.iter().for_each(|&key| assert_stale(&mut backend, key));
        stale.extend(keys);
    }
}

fn foreign_key_is_stale<S: TimerBackend<u64>>() {
    let mut backend = S::new();
    backend.schedule_at_offset(ms(1), 1);
    assert_stale(&mut backend, WheelBackend::new().schedule_at_offset(ms(1), 2));
    let mut other = <ShardedBackend<u64, 4>>::new();
    (0..20).for_each(|_| assert_stale(&mut backend, other.schedule_at_offset(ms(1), 2)));
    assert_eq!(backend.poll(ms(1)), [1]);
}

/// Returns corrupted copies of `key`. Bits close to a valid key pass the most validation checks.
fn mutate_key_bits(key: Key) -> impl Iterator<Item = Key> {
    let (bits, mut rng) = (key.to_bits(), Rng::with_seed(1));
    let flipped = (0..128).map(move |bit| bits ^ 1 << bit);
    let scrambled = (0..20_000).map(move |_| bits ^ rng.u128(..) >> rng.u32(..128));
    [0, 1, u128::MAX].into_iter().chain(flipped).chain(scrambled).map(Key::from_bits)
}

fn from_bits_garbage_is_safe_for_deadline_reset_and_cancel<S: TimerBackend<u64>>() {
    let mut backend = S::new();
    let ended = backend.schedule_at_offset(ms(1), 1);
    backend.cancel(ended);
    mutate_key_bits(ended).for_each(|garbage| assert_stale(&mut backend, garbage));

    // Garbage may happen to name a pending timer, which must then still end exactly once.
    let keys = Vec::from_iter((0..100).map(|value| backend.schedule_at_offset(ms(1), value)));
    let mut values = Vec::from_iter(mutate_key_bits(keys[0]).filter_map(|key| backend.cancel(key)));
    values.extend(backend.poll(ms(1)));
    values.sort();
    assert_eq!(values, Vec::from_iter(0..100));
}

#[test]
fn from_bits_garbage_is_safe_for_reset_many_expire_and_get_mut() {
    let (mut sharded, mut local) = (<ShardedBackend<u64, 2>>::new(), WheelBackend::new());
    let (shared_key, local_key) =
        (sharded.schedule_at_offset(ms(1), 1), local.schedule_at_offset(ms(1), 1));
    sharded.cancel(shared_key);
    local.cancel(local_key);
    let garbage = Vec::from_iter(mutate_key_bits(shared_key));
    assert_eq!(sharded.timers.reset_many(&garbage, ms(1)), 0);
    assert!(!garbage.iter().any(|&key| sharded.timers.expire(key)));
    assert!(mutate_key_bits(local_key).all(|key| local.wheel.get_mut(key).is_none()));
}

fn to_bits_round_trips<S: TimerBackend<u64>>() {
    let mut backend = S::new();
    let key = backend.schedule_at_offset(ms(1), 1);
    assert_eq!(Key::from_bits(key.to_bits()), key);
    assert_eq!(format!("{key:?}"), "Key(0/0#0)");
    assert_ne!(Key::from_bits(0).to_bits(), 0);
}

const _: () = {
    const fn assert_send_sync_clone<T: Send + Sync + Clone>() {}
    const fn assert_send<T: Send>() {}
    type NotSync = std::cell::Cell<u8>;
    assert!(size_of::<Option<Key>>() <= 16);
    assert_send_sync_clone::<(Key, Builder, Timers<NotSync>)>();
    assert_send::<(Shard<NotSync>, Wheel<NotSync>, shardwheel::Engine<NotSync>)>();
};
