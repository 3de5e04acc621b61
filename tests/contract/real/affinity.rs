//! Pinning under a narrowed affinity mask, as in a container.
#![cfg(target_os = "linux")]

use std::sync::mpsc;
use std::thread;

use core_affinity::CoreId;
use shardwheel::Builder;

use crate::support::{TEST_TIMEOUT, ms};

fn get_affinity() -> Vec<usize> {
    core_affinity::get_core_ids().unwrap().iter().map(|core| core.id).collect()
}

/// Returns each shard's `pinned_core`, and the affinity mask of its handler's thread.
fn spawn_and_get_affinities(builder: Builder) -> Vec<(Option<usize>, Vec<usize>)> {
    let (sender, masks) = mpsc::channel();
    let engine = builder.spawn(move |_, _| sender.send(get_affinity()).unwrap()).unwrap();
    let affinities = engine.timers().stats().shards.into_iter().map(|stats| {
        engine.timers().schedule(stats.shard, ms(1), ()).unwrap();
        (stats.pinned_core, masks.recv_timeout(TEST_TIMEOUT).unwrap())
    });
    affinities.collect()
}

#[test]
fn pin_threads_uses_only_allowed_cores() {
    let pinned_thread = thread::spawn(|| {
        let id = *get_affinity().last().unwrap();
        assert!(core_affinity::set_for_current(CoreId { id }));
        assert_eq!(
            spawn_and_get_affinities(Builder::new().pin_threads(true)),
            [(Some(id), vec![id])]
        );
        assert_eq!(
            spawn_and_get_affinities(Builder::new().shards(4).pin_threads(true)),
            vec![(Some(id), vec![id]); 4]
        );
    });
    pinned_thread.join().unwrap();
}

#[test]
fn pin_threads_assigns_cores_round_robin_and_keeps_caller_affinity() {
    let allowed = get_affinity();
    let round_robin = allowed.iter().cycle().take(3).map(|&core| (Some(core), vec![core]));
    assert_eq!(
        spawn_and_get_affinities(Builder::new().shards(3).pin_threads(true)),
        Vec::from_iter(round_robin)
    );
    assert_eq!(
        spawn_and_get_affinities(Builder::new().shards(1).pin_threads(false)),
        [(None, get_affinity())]
    );
    assert_eq!(get_affinity(), allowed);
}

#[test]
fn pin_current_thread_pins_unless_pinning_disabled() {
    let one_shard = || Builder::new().shards(1);
    for (builder, pin) in [
        (one_shard(), true),
        (one_shard().pin_threads(true), true),
        (one_shard().pin_threads(false), false),
    ] {
        let (timers, mut shards) = builder.build::<()>().unwrap();
        let (shard, core) = (shards.remove(0), get_affinity()[0]);
        assert_eq!(timers.stats().shards[0].pinned_core, None);
        let seen =
            thread::spawn(move || (shard.pin_current_thread(), get_affinity())).join().unwrap();
        assert_eq!(seen, (pin, if pin { vec![core] } else { get_affinity() }));
        assert_eq!(timers.stats().shards[0].pinned_core, pin.then_some(core));
    }
}

#[test]
fn spawn_does_not_pin_by_default() {
    assert_eq!(
        spawn_and_get_affinities(Builder::new().shards(2)),
        [(None, get_affinity()), (None, get_affinity())]
    );
}

#[test]
fn cores_pins_one_shard_per_listed_core_in_order() {
    let listed = Vec::from_iter(get_affinity().into_iter().rev().take(2));
    let expected = Vec::from_iter(listed.iter().map(|&core| (Some(core), vec![core])));
    assert_eq!(spawn_and_get_affinities(Builder::new().cores(listed)), expected);
}

#[test]
fn spawn_succeeds_when_pinning_fails() {
    assert_eq!(spawn_and_get_affinities(Builder::new().cores([1023])), [(None, get_affinity())]);
}
