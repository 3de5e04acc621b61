//! Watches and policies, on a manual clock.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use shardwheel::Liveness::{Dead, Ping};
use shardwheel::{Builder, HeartbeatShard, Heartbeats, Policy, Reason, Watch};

use crate::support::{ms, secs};
use crate::{Fixture, PING_30_DEAD_60, TEST_TIMEOUT, enable_record_reads};

const DAY: Duration = secs(86_400);

#[test]
fn watch_without_beats_emits_one_ping_then_dead() {
    let mut fixture = Fixture::new(PING_30_DEAD_60);
    let watch = fixture.beats.watch(7).unwrap();
    fixture.assert_event_after(secs(30), Ping { id: 7, watch });
    fixture.assert_event_after(secs(30), Dead { id: 7, watch });
    assert!(fixture.beats.is_empty());
    assert_eq!(fixture.advance(DAY), []);
    assert_eq!(fixture.beats.stats().fired(), 2);
}

#[test]
fn beat_after_ping_restarts_idle_timeout() {
    let mut fixture = Fixture::new(Policy::dead_after(secs(60)).ping_after(secs(5)));
    let watch = fixture.beats.watch(7).unwrap();
    for _ in 0..3 {
        fixture.assert_event_after(secs(5), Ping { id: 7, watch });
        assert_eq!(fixture.advance(secs(1)), []);
        assert!(fixture.beats.beat(watch));
    }
}

#[test]
fn beat_succeeds_until_dead_is_delivered() {
    let mut fixture = Fixture::new(Policy::dead_after(secs(60)));
    let watch = fixture.beats.watch(7).unwrap();
    fixture.clock.advance(secs(90));
    assert!(fixture.beats.beat(watch));
    fixture.assert_event_after(secs(60), Dead { id: 7, watch });
}

#[test]
fn ping_delivered_late_keeps_full_response_timeout() {
    let mut fixture = Fixture::new(PING_30_DEAD_60);
    let watch = fixture.beats.watch(7).unwrap();
    assert_eq!(fixture.advance(DAY), [Ping { id: 7, watch }]);
    fixture.assert_event_after(secs(30), Dead { id: 7, watch });
}

#[test]
fn watch_twice_with_same_id_gives_independent_watches() {
    let mut fixture = Fixture::new(Policy::dead_after(secs(60)));
    let [old, new] = [7, 7].map(|id| fixture.beats.watch(id).unwrap());
    assert_ne!(old, new);
    fixture.advance(secs(10));
    assert!(fixture.beats.beat(new));
    fixture.assert_event_after(secs(50), Dead { id: 7, watch: old });
    assert_eq!(fixture.beats.beat_many(&[old, new, new]), 2);
    fixture.assert_event_after(secs(60), Dead { id: 7, watch: new });
}

#[test]
fn watch_with_uses_given_route_and_policy() {
    let mut fixture = Fixture::new(PING_30_DEAD_60);
    let policy = Policy::dead_after(secs(5)).ping_after(secs(2));
    for shard in [0, 1].map(|index| fixture.shards[index].id()) {
        let watch = fixture.beats.watch_with(shard, 7, policy).unwrap();
        assert_eq!(watch.shard(), shard);
        fixture.advance(secs(1));
        assert!(fixture.beats.beat(watch));
        fixture.assert_event_after(secs(2), Ping { id: 7, watch });
        fixture.assert_event_after(secs(3), Dead { id: 7, watch });
    }
}

#[test]
fn set_policy_counts_as_beat_and_persists() {
    let mut fixture = Fixture::new(PING_30_DEAD_60);
    let watch = fixture.beats.watch(7).unwrap();
    assert!(
        fixture.beats.set_policy(watch, Policy::dead_after(secs(9)).ping_after(secs(1))).unwrap()
    );
    fixture.assert_event_after(secs(1), Ping { id: 7, watch });
    assert!(fixture.beats.set_policy(watch, Policy::dead_after(DAY)).unwrap());
    fixture.advance(secs(100));
    assert!(fixture.beats.beat(watch));
    fixture.assert_event_after(DAY, Dead { id: 7, watch });

    // The slot's next watch has the default policy again.
    let watch = fixture.beats.watch(7).unwrap();
    fixture.assert_event_after(secs(30), Ping { id: 7, watch });
}

#[test]
fn expire_is_immediate_without_ping_and_rejects_beat() {
    let mut fixture = Fixture::new(PING_30_DEAD_60);
    let [watch, unwatched] = [7, 8].map(|id| fixture.beats.watch(id).unwrap());
    fixture.advance(secs(1));
    assert!(fixture.beats.expire(watch) && fixture.beats.expire(unwatched));
    assert!(!fixture.beats.beat(watch));
    assert!(!fixture.beats.set_policy(watch, Policy::dead_after(DAY)).unwrap());
    assert!(fixture.beats.unwatch(unwatched));
    assert_eq!(fixture.advance(Duration::ZERO), [Dead { id: 7, watch }]);
}

#[test]
fn stale_and_foreign_watches_have_no_effect() {
    let mut fixture = Fixture::with_builder(Builder::new().shards(1), Policy::dead_after(secs(60)));
    let other = Fixture::with_builder(Builder::new().shards(8), PING_30_DEAD_60);
    let mut stale: Vec<_> = (0..64).map(|id| other.beats.watch(id).unwrap()).collect();
    for _ in 0..1000 {
        let watch = fixture.beats.watch(1).unwrap();
        assert!(fixture.beats.unwatch(watch));
        fixture.advance(Duration::ZERO);
        stale.push(watch);
    }
    let mut random = fastrand::Rng::with_seed(1);
    stale.extend((0..1000).map(|_| Watch::from_bits(random.u128(..))));

    let watch = fixture.beats.watch(7).unwrap();
    assert_eq!(Watch::from_bits(watch.to_bits()), watch);
    fixture.advance(secs(1));
    assert_eq!(fixture.beats.beat_many(&stale), 0);
    for stale in stale {
        assert!(!fixture.beats.set_policy(stale, PING_30_DEAD_60).unwrap());
        assert!(
            !fixture.beats.beat(stale)
                && !fixture.beats.expire(stale)
                && !fixture.beats.unwatch(stale)
        );
    }
    fixture.assert_event_after(secs(59), Dead { id: 7, watch });
}

#[test]
fn watch_with_huge_timeouts_never_expires() {
    for huge in [Duration::MAX, ms(u64::MAX), DAY * 365 * 600] {
        let never = Policy::dead_after(huge);
        let policies = [
            (never, 0),
            (never.jitter(huge), 0),
            (never.ping_after(huge - secs(1)), 0),
            (never.ping_after(secs(1)), 3),
        ];
        for (policy, pings) in policies {
            let [mut by_default, mut own] = [policy, PING_30_DEAD_60].map(Fixture::new);
            let changed = own.beats.watch(0).unwrap();
            assert!(own.beats.set_policy(changed, policy).unwrap());
            assert!(own.beats.beat(own.beats.watch_with(1, 1, policy).unwrap()));
            assert!(by_default.beats.beat(by_default.beats.watch(2).unwrap()));

            let mut advance_both = |time| [by_default.advance(time), own.advance(time)].concat();
            assert_eq!(advance_both(DAY).len(), pings, "{policy:?}");
            assert_eq!(advance_both(DAY * 365 * 400), [], "{policy:?}");
            assert!(own.beats.set_policy(changed, Policy::dead_after(ms(10))).unwrap());
            own.assert_event_after(ms(10), Dead { id: 0, watch: changed });
        }
    }
}

#[test]
fn watch_with_zero_timeouts_takes_one_tick() {
    let mut fixture = Fixture::new(Policy::dead_after(Duration::ZERO));
    let watch = fixture.beats.watch(7).unwrap();
    fixture.assert_event_after(ms(1), Dead { id: 7, watch });

    let watch = fixture.beats.watch_with(7, 7, PING_30_DEAD_60.ping_after(Duration::ZERO)).unwrap();
    fixture.assert_event_after(ms(1), Ping { id: 7, watch });
    assert!(fixture.beats.beat(watch));
    fixture.assert_event_after(ms(1), Ping { id: 7, watch });
}

#[test]
fn watch_rounds_timeouts_up_to_tick() {
    let policy = Policy::dead_after(ms(100)).ping_after(ms(45));
    let mut fixture = Fixture::with_builder(Builder::new().tick(ms(7)), policy);
    fixture.advance(ms(6));
    let watch = fixture.beats.watch(7).unwrap();
    fixture.assert_event_after(ms(56 - 6), Ping { id: 7, watch });
    fixture.assert_event_after(ms(112 - 56), Dead { id: 7, watch });
}

#[test]
fn jitter_only_delays_and_spreads_evenly() {
    const WATCHES: usize = 4000;
    let policy = Policy::dead_after(secs(60)).jitter(secs(2));
    let plain = Policy::dead_after(secs(10));
    for (default, has_beat) in [(policy, false), (policy, true), (plain, false), (plain, true)] {
        let mut fixture = Fixture::new(default);
        let watch = |id| fixture.beats.watch_with(id, id, policy).unwrap();
        let watches: Vec<_> = (0..WATCHES as u64).map(watch).collect();
        if has_beat {
            fixture.advance(secs(5));
            assert_eq!(fixture.beats.beat_many(&watches), WATCHES);
        }
        assert_eq!(fixture.advance(secs(60) - ms(1)), []);
        fixture.clock.advance(ms(1));
        for _ in 0..10 {
            let tenth = fixture.advance(ms(200)).len();
            assert!(
                tenth.abs_diff(WATCHES / 10) < WATCHES / 30,
                "{tenth} watches expired in a tenth of the jitter range"
            );
        }
        assert!(fixture.beats.is_empty());
    }
}

#[test]
fn watch_error_gives_reason_and_returns_id() {
    let bad = Policy::dead_after(secs(5)).ping_after(secs(5));
    let error = Heartbeats::build(Builder::new(), bad).unwrap_err();
    assert!(error.to_string().contains("ping_after"), "{error}");

    let mut fixture =
        Fixture::with_builder(Builder::new().shards(1).max_timers(1), PING_30_DEAD_60);
    let refusal = |route, policy| {
        let error = fixture.beats.watch_with(route, 9, policy).unwrap_err();
        (error.reason(), error.into_inner())
    };
    let [first, second] = [0, 1].map(|index| Fixture::new(PING_30_DEAD_60).shards[index].id());
    assert_eq!(refusal(first, bad), (Reason::InvalidPolicy, 9));
    assert_eq!(refusal(second, PING_30_DEAD_60), (Reason::NoSuchShard, 9));
    let watch = fixture.beats.watch(7).unwrap();
    assert_eq!(refusal(first, PING_30_DEAD_60), (Reason::Full, 9));
    assert!(fixture.beats.set_policy(watch, bad).is_err());
    fixture.assert_event_after(secs(30), Ping { id: 7, watch });
}

#[test]
fn watch_million_peers_takes_at_most_40_bytes_each_and_releases_them() {
    const WATCHES: usize = 1_000_000;
    let mut fixture = Fixture::new(PING_30_DEAD_60.jitter(secs(2)));
    let watches: Vec<_> = (0..WATCHES as u64).map(|id| fixture.beats.watch(id).unwrap()).collect();
    for (time, events) in [(secs(10), 0), (secs(40), WATCHES), (secs(10), 0)] {
        assert_eq!(fixture.beats.beat_many(&watches), WATCHES);
        assert_eq!(fixture.advance(time).len(), events);
        let bytes = fixture.beats.stats().bytes();
        assert!((32 * WATCHES..=40 * WATCHES).contains(&bytes), "{bytes} bytes");
    }
    assert!(watches.iter().all(|&watch| fixture.beats.unwatch(watch)));
    (0..50).for_each(|_| assert_eq!(fixture.advance(ms(100)), []));
    let bytes = fixture.beats.stats().bytes();
    assert!(bytes < 2 * WATCHES, "{bytes} bytes are still allocated");
}

#[test]
fn shutdown_of_one_shard_returns_its_watches_and_keeps_others_running() {
    let mut fixture = Fixture::new(Policy::dead_after(secs(60)));
    let watches: Vec<_> = (0..20).map(|id| (id, fixture.beats.watch(id).unwrap())).collect();
    let shard = fixture.shards.remove(0);
    let (own, others): (HashSet<_>, _) =
        watches.into_iter().partition(|(_, watch)| watch.shard() == shard.id());
    assert!(!own.is_empty() && !others.is_empty());
    assert_eq!(HashSet::from_iter(shard.shutdown()), own);
    for (id, watch) in own {
        assert!(!fixture.beats.beat(watch));
        assert_eq!(fixture.beats.watch(id).unwrap_err().reason(), Reason::Stopped);
    }
    assert!(!fixture.shards[0].is_stopped());
    let deaths: HashSet<_> = others.into_iter().map(|(id, watch)| Dead { id, watch }).collect();
    assert_eq!(HashSet::from_iter(fixture.advance(secs(60))), deaths);
}

#[test]
fn deadline_returns_time_of_next_event() {
    let mut fixture = Fixture::new(PING_30_DEAD_60);
    let (watch, start) = (fixture.beats.watch(7).unwrap(), fixture.clock.now());
    fixture.beats.prefetch(watch);
    assert_eq!(fixture.beats.deadline(watch), Some(start + secs(30)));
    fixture.advance(secs(40));
    assert_eq!(fixture.beats.deadline(watch), Some(start + secs(70)));
    fixture.advance(secs(30));
    fixture.beats.prefetch(watch);
    assert_eq!(fixture.beats.deadline(watch), None);
}

#[test]
fn set_policy_keeps_many_distinct_policies() {
    let mut fixture = Fixture::new(PING_30_DEAD_60);
    let policy = |id| Policy::dead_after(secs(10_000 + id)).ping_after(secs(id));
    let start = |id| match id % 2 {
        0 => fixture.beats.watch_with(id, id, policy(id)).unwrap(),
        _ => fixture.beats.watch(id).unwrap(),
    };
    let watches: Vec<_> = (1..=3000).map(|id| (id, start(id))).collect();
    for &(id, watch) in watches.iter().step_by(2) {
        assert!(fixture.beats.set_policy(watch, policy(id)).unwrap());
    }
    fixture.advance(ms(500));
    assert!(watches.iter().all(|&(_, watch)| fixture.beats.beat(watch)));
    watches.iter().for_each(|&(id, watch)| fixture.assert_event_after(secs(1), Ping { id, watch }));
    assert_eq!(fixture.advance(secs(7000)), []);
    watches.iter().for_each(|&(id, watch)| fixture.assert_event_after(secs(1), Dead { id, watch }));
}

#[test]
fn shutdown_works_from_waker_inside_set_policy() {
    for has_own_policies in [false, true] {
        let mut fixture = Fixture::with_builder(Builder::new().shards(1), PING_30_DEAD_60);
        if has_own_policies {
            enable_record_reads(&fixture.beats);
        }
        let watch = fixture.beats.watch(7).unwrap();
        let owner = Arc::new(Mutex::new(None::<HeartbeatShard>));
        let (owner_clone, (sender, returned)) = (Arc::clone(&owner), mpsc::channel());
        let mut shard = fixture.shards.remove(0);
        shard.wake_with(move || {
            let shard = owner_clone.lock().unwrap().take();
            shard.into_iter().for_each(|shard| sender.send(shard.shutdown()).unwrap());
        });
        shard.next_timeout(fixture.clock.now());
        *owner.lock().unwrap() = Some(shard);

        thread::spawn(move || fixture.beats.set_policy(watch, Policy::dead_after(secs(1))));
        assert_eq!(returned.recv_timeout(TEST_TIMEOUT), Ok(vec![(7, watch)]));
    }
}
