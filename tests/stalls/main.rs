//! Timeouts under stalls and CPU load: a live peer survives, and a silent peer is still reported.

#[cfg(feature = "tokio")]
mod backlog;
#[cfg(feature = "tower")]
mod deadlines;
#[cfg(feature = "tokio")]
mod lateness;
#[cfg(feature = "tokio")]
mod load;
mod readers;
#[cfg(feature = "tokio")]
mod server;
#[path = "../support/mod.rs"]
mod support;

use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use shardwheel::{Builder, HeartbeatEngine, Heartbeats, Policy};

use crate::support::secs;

/// How long after its deadline a test still waits for an expiry.
const MAX_WAIT: Duration = secs(5);

/// Spawns an engine, and returns it with a channel that receives the time of each expiry.
fn spawn_heartbeats(timeout: Duration) -> (HeartbeatEngine, Receiver<Instant>) {
    let (sender, expiries) = mpsc::channel();
    let on_event = move |_: &_, _| _ = sender.send(Instant::now());
    (Heartbeats::spawn(Builder::new(), Policy::dead_after(timeout), on_event).unwrap(), expiries)
}

/// Asserts that `expired_at` is within `max_lateness` after `deadline`. `None` means no expiry.
#[track_caller]
fn assert_lateness(expired_at: Option<Instant>, deadline: Instant, max_lateness: Duration) {
    let Some(expired_at) = expired_at else {
        panic!("no expiry {:?} after the deadline", deadline.elapsed());
    };
    assert!(expired_at >= deadline, "expired {:?} before the deadline", deadline - expired_at);
    let lateness = expired_at - deadline;
    assert!(lateness <= max_lateness, "lateness {lateness:?} exceeds {max_lateness:?}");
}
