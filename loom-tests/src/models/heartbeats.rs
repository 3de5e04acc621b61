//! Races beats and policy changes with pings, timeouts and the reuse of a watch's slot.

use super::fixture::{ModelOwner, builder, log, ms};
use super::{explore, race};
use crate::{HeartbeatShard, Heartbeats, ManualClock, Policy, Watch};

models![
    beat_races_with_ping,
    beat_races_with_timeout,
    beat_races_with_timeout_and_reuse,
    unwatch_and_reuse_races_with_ping,
    set_policy_races_with_ping,
    set_policy_races_with_timeout,
    set_policy_races_with_beat,
    set_policy_races_with_later_beat,
    set_policy_races_with_unwatch_and_reuse,
    beat_races_with_two_policy_changes,
    beat_from_late_reader_races_with_timeout,
    wait_with_backlog_races_with_timeout,
    unwatch_and_reuse_races_with_deferral_end,
];

fn dead_after(millis: u64) -> Policy {
    Policy::dead_after(ms(millis))
}

fn default_policy() -> Policy {
    dead_after(20).ping_after(ms(10))
}

fn watch(heartbeats: &Heartbeats, id: char, policy: Policy) -> Watch {
    heartbeats.watch_with(0, id.into(), policy).unwrap()
}

fn build_with_clock(
    clock: &ManualClock,
    policy: Policy,
) -> (Heartbeats, ModelOwner<HeartbeatShard>, Watch) {
    let (heartbeats, mut shards) = Heartbeats::build(builder(clock), default_policy()).unwrap();
    let watch = watch(&heartbeats, 'a', policy);
    (heartbeats, ModelOwner::new(shards.remove(0), clock.now()), watch)
}

/// Watches `a` from time 0, polls at `polled`, and leaves the clock at `now`.
fn build_with_watch(
    policy: Policy,
    polled: u64,
    now: u64,
) -> (Heartbeats, ModelOwner<HeartbeatShard>, Watch) {
    let clock = ManualClock::new();
    let (heartbeats, mut owner, watch) = build_with_clock(&clock, policy);
    owner.poll(polled);
    clock.advance(ms(now));
    (heartbeats, owner, watch)
}

fn beat_races_with_ping() {
    explore(4, [log("a@15 A@25"), log("a@10 a@15 A@25")], || {
        let (heartbeats, mut owner, watch) = build_with_watch(default_policy(), 0, 5);
        race(|| owner.poll(10), || assert!(heartbeats.beat(watch)));
        owner.run_to_end()
    });
}

fn beat_races_with_timeout() {
    explore(4, [(true, log("a@10 a@25 A@35")), (false, log("a@10 A@20"))], || {
        let (heartbeats, mut owner, watch) = build_with_watch(default_policy(), 10, 15);
        (race(|| owner.poll(20), || heartbeats.beat(watch)).1, owner.run_to_end())
    });
}

/// The beat may read the next watch's policy, by which the old deadline would need no change.
fn beat_races_with_timeout_and_reuse() {
    explore(3, [(true, log("B@11 A@15")), (false, log("A@10 B@11"))], || {
        let (heartbeats, mut owner, a) = build_with_watch(dead_after(10), 0, 5);
        let expire_and_reuse = || {
            owner.poll(10);
            watch(&heartbeats, 'b', dead_after(5));
        };
        (race(|| heartbeats.beat(a), expire_and_reuse).0, owner.run_to_end())
    });
}

/// The owner reads the watch's ID before its CAS on the slot's state, and must not ping the wrong
/// ID.
fn unwatch_and_reuse_races_with_ping() {
    explore(3, [log("b@15 B@25"), log("a@10 b@15 B@25")], || {
        let (heartbeats, mut owner, a) = build_with_watch(default_policy(), 0, 5);
        let replace = || {
            assert!(heartbeats.unwatch(a));
            watch(&heartbeats, 'b', default_policy());
        };
        race(|| owner.poll(10), replace);
        owner.run_to_end()
    });
}

fn set_policy_races_with_ping() {
    explore(3, [log("A@45"), log("a@10 A@45")], || {
        let (heartbeats, mut owner, watch) = build_with_watch(default_policy(), 0, 5);
        race(|| owner.poll(10), || assert!(heartbeats.set_policy(watch, dead_after(40)).unwrap()));
        owner.run_to_end()
    });
}

/// If `set_policy` returns `true`, the old policy must not expire the watch.
fn set_policy_races_with_timeout() {
    explore(3, [(true, log("A@45")), (false, log("A@20"))], || {
        let (heartbeats, mut owner, watch) = build_with_watch(dead_after(10), 0, 5);
        let set_policy = || heartbeats.set_policy(watch, dead_after(40)).unwrap();
        let is_alive = race(|| owner.poll(20), set_policy).1;
        (is_alive, owner.run_to_end())
    });
}

/// A beat that follows `set_policy` must not use the old policy.
fn set_policy_races_with_beat() {
    for (old, new) in [(default_policy(), 40), (dead_after(40), 15)] {
        explore(3, [format!("A@{}", 5 + new)], move || {
            let (heartbeats, mut owner, watch) = build_with_watch(old, 0, 5);
            let set_policy = || assert!(heartbeats.set_policy(watch, dead_after(new)).unwrap());
            race(|| assert!(heartbeats.beat(watch)), set_policy);
            owner.run_to_end()
        });
    }
}

/// `set_policy` may be paused after it has read the clock.
fn set_policy_races_with_later_beat() {
    for old_policy in [default_policy(), dead_after(90)] {
        explore(2, [log("A@50")], move || {
            let clock = ManualClock::new();
            let (heartbeats, mut owner, watch) = build_with_clock(&clock, old_policy);
            let beat_later = || {
                clock.advance(ms(10));
                assert!(heartbeats.beat(watch));
            };
            race(|| assert!(heartbeats.set_policy(watch, dead_after(40)).unwrap()), beat_later);
            owner.run_to_end()
        });
    }
}

fn set_policy_races_with_unwatch_and_reuse() {
    explore(3, [true, false], || {
        let (heartbeats, mut owner, a) = build_with_watch(default_policy(), 0, 5);
        let replace = || {
            assert!(heartbeats.unwatch(a));
            watch(&heartbeats, 'b', dead_after(25))
        };
        let (changed, b) = race(|| heartbeats.set_policy(a, dead_after(40)).unwrap(), replace);
        assert!(heartbeats.beat(b));
        assert_eq!((heartbeats.len(), owner.run_to_end()), (1, log("B@30")));
        changed
    });
}

/// The second change restores the state's original tick, with a different policy (an ABA case).
fn beat_races_with_two_policy_changes() {
    explore(3, [log("A@20")], || {
        let clock = ManualClock::new();
        let (heartbeats, mut owner, watch) = build_with_clock(&clock, dead_after(20));
        owner.poll(0);
        clock.advance(ms(5));
        let change_twice = || {
            assert!(heartbeats.set_policy(watch, dead_after(40)).unwrap());
            assert!(heartbeats.set_policy(watch, dead_after(15)).unwrap());
        };
        race(|| assert!(heartbeats.beat(watch)), change_twice);
        owner.run_to_end()
    });
}

/// The deadline passed while the peer's message was waiting for the reader.
fn beat_from_late_reader_races_with_timeout() {
    explore(2, [log("A@22")], || {
        let clock = ManualClock::new();
        let (heartbeats, mut owner, watch) = build_with_clock(&clock, dead_after(10));
        let mut reader = heartbeats.reader();
        clock.advance(ms(12));
        let catch_up = || {
            assert!(heartbeats.beat(watch));
            reader.wait(|| clock.advance(ms(1)));
        };
        race(|| owner.poll(12), catch_up);
        drop(reader);
        owner.poll(13);
        owner.run_to_end()
    });
}

/// A wait that has just begun does not show that the reader is idle.
fn wait_with_backlog_races_with_timeout() {
    explore(2, [log("A@22")], || {
        let clock = ManualClock::new();
        let (heartbeats, mut owner, watch) = build_with_clock(&clock, dead_after(10));
        let mut reader = heartbeats.reader();
        clock.advance(ms(12));
        race(|| owner.poll(12), || reader.wait(|| assert!(heartbeats.beat(watch))));
        drop(reader);
        owner.run_to_end()
    });
}

/// The owner has deferred a timeout. It must not apply to the next watch in the same slot.
fn unwatch_and_reuse_races_with_deferral_end() {
    explore(3, [(true, log("B@22")), (false, log("A@12 B@22"))], || {
        let clock = ManualClock::new();
        let (heartbeats, mut owner, a) = build_with_clock(&clock, dead_after(10));
        let reader = heartbeats.reader();
        clock.advance(ms(12));
        owner.poll(12);
        drop(reader);
        let replace = || (heartbeats.unwatch(a), watch(&heartbeats, 'b', dead_after(10))).0;
        (race(|| owner.poll(12), replace).1, owner.run_to_end())
    });
}
