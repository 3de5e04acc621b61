//! `Keepalive`, on a manual clock and on other executors. `stalls.rs` has it on real sockets.

use std::assert_matches;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use shardwheel::time::KeepaliveEvent::{Dead, Ping, WriteIdle};
use shardwheel::time::{Engine, Keepalive};
use shardwheel::{BuildError, ManualClock, Policy};

use crate::support::{YEAR, ms, secs};
use crate::{poll_without_waiting, spawn_manual};

fn build_keepalive(policy: Policy) -> (Keepalive, ManualClock, Engine) {
    let (engine, clock) = spawn_manual();
    (Keepalive::with_handle(engine.handle(), policy).unwrap(), clock, engine)
}

#[test]
fn calls_agree_with_model() {
    for seed in 0..60 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (dead, write) = (rng.u64(2..60), rng.bool().then(|| rng.u64(1..60)));
        let ping = rng.bool().then(|| rng.u64(1..dead));
        let policy = Policy::dead_after(ms(dead));
        let (keepalive, clock, _engine) =
            build_keepalive(ping.map_or(policy, |p| policy.ping_after(ms(p))));
        let mut keepalive = keepalive.write_idle_after(write.map_or(Duration::MAX, ms));

        let (mut now, mut received_at, mut sent, mut pinged) = (0, 0, 0, None);
        for _ in 0..300 {
            let step = rng.u64(..12);
            clock.advance(ms(step));
            now += step;
            match rng.u8(..8) {
                0 => {
                    keepalive.received();
                    (received_at, pinged) = (now, None);
                }
                1 => {
                    keepalive.sent();
                    sent = now;
                }
                _ => {
                    let (due, event) = match (ping, pinged) {
                        (None, _) => (received_at + dead, Dead),
                        (Some(ping), None) => (received_at + ping, Ping),
                        (Some(ping), Some(pinged)) => (pinged + dead - ping, Dead),
                    };
                    let is_write_idle = write.is_some_and(|write| now >= sent + write);
                    let expected = (now >= due).then_some(event);
                    let expected = expected.or(is_write_idle.then_some(WriteIdle));
                    assert_eq!(
                        poll_without_waiting(keepalive.next()),
                        expected,
                        "seed {seed} at {now}"
                    );
                    match expected {
                        Some(Ping) => pinged = Some(now),
                        Some(WriteIdle) => sent = now,
                        Some(Dead) | None => {}
                    }
                }
            }
        }
    }
}

#[test]
fn jitter_spreads_expiries_and_only_delays() {
    let (engine, clock) = spawn_manual();
    let policy = Policy::dead_after(secs(10)).jitter(secs(4));
    let mut all: Vec<_> =
        (0..400).map(|_| Keepalive::with_handle(engine.handle(), policy).unwrap()).collect();
    let mut dead_after = |step| {
        clock.advance(step);
        all.iter_mut().filter_map(|keepalive| poll_without_waiting(keepalive.next())).count()
    };
    assert_eq!(dead_after(secs(10) - ms(1)), 0);
    assert!((100..300).contains(&dead_after(secs(2) + ms(1))));
    assert_eq!(dead_after(secs(2)), 400);
}

#[test]
fn new_rejects_invalid_policy_and_huge_timeout_never_expires() {
    let refused = Keepalive::new(Policy::dead_after(secs(1)).ping_after(secs(1)));
    assert_matches!(refused, Err(BuildError::PingAfter(_)));

    let (mut keepalive, clock, _engine) =
        build_keepalive(Policy::dead_after(Duration::MAX).jitter(secs(1)));
    clock.advance(450 * YEAR);
    assert_eq!(poll_without_waiting(keepalive.next()), None);
}

#[test]
fn next_defers_dead_behind_ready_branch_for_one_timeout_or_max_hold() {
    for (max_hold, expected) in [(YEAR, secs(1)), (ms(300), ms(300)), (ms(0), ms(0))] {
        let (keepalive, clock, _engine) = build_keepalive(Policy::dead_after(secs(1)));
        let mut keepalive = keepalive.max_hold(max_hold);
        // Each future is polled once and dropped, as when a later branch wins the `select!`.
        let mut busy_until = |step| {
            clock.advance(step);
            (0..100).find_map(|_| keepalive.next().now_or_never())
        };
        assert_eq!(busy_until(ms(999)), None);
        let deferral = (0..2000).map(ms).find(|_| busy_until(ms(1)) == Some(Dead));
        assert_eq!(deferral, Some(expected));
    }
}

#[test]
fn set_policy_restarts_timeout_and_keeps_old_policy_on_error() {
    let (mut keepalive, clock, _engine) =
        build_keepalive(Policy::dead_after(secs(2)).ping_after(secs(1)));
    clock.advance(secs(1));
    assert_eq!(poll_without_waiting(keepalive.next()), Some(Ping));
    keepalive.set_policy(Policy::dead_after(secs(5))).unwrap();
    clock.advance(secs(5) - ms(1));
    assert_matches!(
        keepalive.set_policy(Policy::dead_after(ms(1)).ping_after(ms(1))),
        Err(BuildError::PingAfter(_))
    );
    assert_eq!(poll_without_waiting(keepalive.next()), None);
    clock.advance(ms(1));
    assert_eq!(poll_without_waiting(keepalive.next()), Some(Dead));
}

#[test]
fn next_starts_response_timeout_after_ping_is_sent() {
    let mut keepalive = Keepalive::new(Policy::dead_after(ms(101)).ping_after(ms(1))).unwrap();
    smol::block_on(async {
        assert_eq!(keepalive.next().await, Ping);
        std::thread::sleep(ms(60));
        let sent = Instant::now();
        assert_eq!(keepalive.next().await, Dead);
        assert!(sent.elapsed() >= ms(100));
    });
}

#[test]
#[should_panic = "the timer engine has stopped"]
fn next_panics_on_stopped_engine() {
    let (mut keepalive, _clock, engine) = build_keepalive(Policy::dead_after(secs(1)));
    engine.stop();
    poll_without_waiting(keepalive.next());
}
