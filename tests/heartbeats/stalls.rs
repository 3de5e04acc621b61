//! The process is stopped with SIGSTOP, while one peer goes on sending and one is silent.

use std::assert_matches;
use std::sync::mpsc::Receiver;
use std::thread::sleep;
use std::time::{Duration, Instant};

use shardwheel::Liveness::{Dead, Ping};
use shardwheel::{Builder, HeartbeatEngine, Liveness, Policy, Watch};

use crate::support::process::{ParentProcess, run_in_stoppable_child};
use crate::support::{ms, secs};
use crate::{TEST_TIMEOUT, spawn};

/// How long after a stall the live peer's heartbeat is read.
const BACKLOG_DELAY: Duration = ms(200);
/// Allows for signal delivery to every thread, and for a deferral's rounding to a tick.
const TOLERANCE: Duration = ms(50);

struct Server {
    engine: HeartbeatEngine,
    events: Receiver<(Liveness, Instant)>,
    live: Watch,
    silent: Watch,
}

impl Server {
    fn new(builder: Builder, policy: Policy) -> Self {
        let (engine, events) = spawn(builder.shards(2), policy);
        let [live, silent] = [0, 1].map(|id| engine.heartbeats().watch(id).unwrap());
        Self { engine, events, live, silent }
    }

    /// Stalls for `length`, and beats the live peer after `BACKLOG_DELAY`. Returns a lower bound on
    /// the end of the stall.
    fn stall_then_beat(&self, parent: &ParentProcess, length: Duration) -> Instant {
        let end = Instant::now() + length;
        parent.stall(length);
        sleep(BACKLOG_DELAY);
        self.beat_live_peer();
        end
    }

    fn beat_live_peer(&self) {
        assert!(self.engine.heartbeats().beat(self.live), "the live peer was closed");
    }

    /// Beats the live peer until the silent peer expires, and returns the time of that expiry.
    fn wait_for_silent_expiry(&self) -> Instant {
        let test_deadline = Instant::now() + TEST_TIMEOUT;
        while Instant::now() < test_deadline {
            self.beat_live_peer();
            if let Ok((event @ Dead { .. }, expired_at)) = self.events.recv_timeout(ms(50)) {
                assert_eq!(event, Dead { id: 1, watch: self.silent });
                return expired_at;
            }
        }
        panic!("the silent peer was never closed");
    }
}

#[track_caller]
fn assert_deferred_for(resumed: Instant, expired_at: Instant, expected_deferral: Duration) {
    let actual_deferral = expired_at - resumed;
    assert!(
        actual_deferral + TOLERANCE >= expected_deferral
            && actual_deferral < expected_deferral + secs(2),
        "deferred for {actual_deferral:?}, expected {expected_deferral:?}"
    );
}

#[test]
fn stall_longer_than_timeout_defers_expiry_for_one_timeout() {
    run_in_stoppable_child(|parent| {
        let server = Server::new(Builder::new(), Policy::dead_after(secs(1)));
        let resumed = server.stall_then_beat(parent, secs(3));
        assert_deferred_for(resumed, server.wait_for_silent_expiry(), secs(1));
    });
}

#[test]
fn stall_during_long_sleep_is_detected() {
    run_in_stoppable_child(|parent| {
        let server = Server::new(Builder::new(), Policy::dead_after(secs(2)));
        sleep(ms(100));
        // The stall ends just before the deadline, which passes before the backlog is read.
        let resumed = server.stall_then_beat(parent, ms(1800));
        assert_deferred_for(resumed, server.wait_for_silent_expiry(), ms(1800));
    });
}

#[test]
fn stall_sequence_expires_only_silent_peer() {
    run_in_stoppable_child(|parent| {
        let server = Server::new(Builder::new(), Policy::dead_after(ms(700)));
        let resumed: Vec<_> = (0..6).map(|_| server.stall_then_beat(parent, ms(750))).collect();
        let expired_at = server.wait_for_silent_expiry();
        assert!(
            expired_at > resumed[0] + BACKLOG_DELAY && expired_at < resumed[5],
            "the silent peer did not expire between the first and last stalls"
        );
    });
}

#[test]
fn stall_defers_neither_pings_nor_evictions() {
    run_in_stoppable_child(|parent| {
        let policy = Policy::dead_after(secs(60)).ping_after(secs(1));
        let server = Server::new(Builder::new(), policy);
        let resumed = Instant::now() + secs(2);
        parent.stall(secs(2));
        let next = || server.events.recv_timeout(TEST_TIMEOUT).unwrap();
        assert_matches!([next(), next()], [(Ping { .. }, _), (Ping { .. }, _)]);
        assert!(server.engine.heartbeats().expire(server.silent));
        let (event, expired_at) = next();
        assert_eq!(event, Dead { id: 1, watch: server.silent });
        assert!(expired_at < resumed + secs(2) - TOLERANCE);
    });
}

#[test]
fn stall_expires_all_watches_when_deferral_disabled() {
    run_in_stoppable_child(|parent| {
        let server = Server::new(Builder::new().forgive_stalls(false), Policy::dead_after(secs(2)));
        let resumed = Instant::now() + ms(2100);
        parent.stall(ms(2100));
        for _ in [server.live, server.silent] {
            let (event, expired_at) = server.events.recv_timeout(TEST_TIMEOUT).unwrap();
            assert!(matches!(event, Dead { .. }) && expired_at < resumed + secs(2) - TOLERANCE);
        }
    });
}

#[test]
fn stall_deferral_is_not_shortened_by_later_short_stalls() {
    run_in_stoppable_child(|parent| {
        let server = Server::new(Builder::new(), Policy::dead_after(secs(3)));
        sleep(ms(700));
        parent.stall(ms(2100));
        // The reader takes a second to get to the live peer's heartbeat.
        for _ in 0..10 {
            sleep(ms(55));
            parent.stall(ms(45));
        }
        server.wait_for_silent_expiry();
    });
}

#[test]
fn stall_during_reader_wait_defers_expiry_for_backlog() {
    run_in_stoppable_child(|parent| {
        let server = Server::new(Builder::new(), Policy::dead_after(secs(1)));
        let mut reader = server.engine.heartbeats().reader();
        reader.wait(|| server.stall_then_beat(parent, ms(1500)));
        reader.wait(|| server.wait_for_silent_expiry());
    });
}
