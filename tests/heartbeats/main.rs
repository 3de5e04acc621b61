//! `Heartbeats` through its public API.

mod engine;
#[cfg(feature = "mio")]
mod event_loops;
mod model;
mod policies;
mod races;
mod readers;
#[cfg(feature = "tokio")]
mod runtimes;
#[cfg(unix)]
mod stalls;
#[path = "../support/mod.rs"]
mod support;

use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{iter, thread};

use shardwheel::{
    Builder, HeartbeatEngine, HeartbeatShard, Heartbeats, Liveness, ManualClock, Policy, Watch,
};
use support::{TEST_TIMEOUT, ms, secs};

const PING_30_DEAD_60: Policy = Policy::dead_after(secs(60)).ping_after(secs(30));

/// `Heartbeats` and its shards, without engine threads, on a manual clock.
struct Fixture {
    beats: Heartbeats,
    shards: Vec<HeartbeatShard>,
    clock: ManualClock,
}

impl Fixture {
    fn new(policy: Policy) -> Self {
        Self::with_builder(Builder::new().shards(2), policy)
    }

    fn with_builder(builder: Builder, policy: Policy) -> Self {
        let clock = ManualClock::new();
        let (beats, shards) = Heartbeats::build(builder.clock(clock.clone()), policy).unwrap();
        Self { beats, shards, clock }
    }

    /// Advances the clock by `by` in one step, and returns the due events in shard order.
    fn advance(&mut self, by: Duration) -> Vec<Liveness> {
        self.clock.advance(by);
        let now = self.clock.now();
        self.shards
            .iter_mut()
            .flat_map(|shard| iter::from_fn(move || shard.pop_event(now)))
            .collect()
    }

    /// Asserts that no event is due 1 ns before `delay` elapses, and that only `event` is due at
    /// `delay`.
    #[track_caller]
    fn assert_event_after(&mut self, delay: Duration, event: Liveness) {
        let one_nanosecond = Duration::from_nanos(1);
        assert_eq!(self.advance(delay - one_nanosecond), []);
        assert_eq!(self.advance(one_nanosecond), [event]);
    }
}

/// Spawns an engine that sends each event and its delivery time to the returned channel.
fn spawn(builder: Builder, policy: Policy) -> (HeartbeatEngine, Receiver<(Liveness, Instant)>) {
    let (sender, events) = mpsc::channel();
    let report = move |beats: &Heartbeats, event| _ = sender.send((event, beats.now()));
    (Heartbeats::spawn(builder, policy, report).unwrap(), events)
}

/// Fifty peers that send every tenth of the timeout, and one that is silent.
struct PeerGroup {
    live: Vec<Watch>,
    silent: Watch,
}

impl PeerGroup {
    const TIMEOUT: Duration = ms(600);
    const POLICY: Policy = Policy::dead_after(Self::TIMEOUT);
    const SILENT_ID: u64 = 50;

    fn new(beats: &Heartbeats) -> Self {
        let live = (0..Self::SILENT_ID).map(|id| beats.watch(id).unwrap()).collect();
        Self { live, silent: beats.watch(Self::SILENT_ID).unwrap() }
    }

    /// Calls `send` for each live peer until one `TIMEOUT` after the first event. Asserts that the
    /// only event is the silent peer's `Dead`.
    fn send_until_silent_peer_expires(
        &self,
        events: &Receiver<(Liveness, Instant)>,
        mut send: impl FnMut(Watch),
    ) {
        let (started_at, mut dead) = (Instant::now(), Vec::<(Liveness, Instant)>::new());
        while dead.first().is_none_or(|(_, expired_at)| expired_at.elapsed() < Self::TIMEOUT) {
            assert!(started_at.elapsed() < TEST_TIMEOUT, "the silent peer was never closed");
            self.live.iter().copied().for_each(&mut send);
            thread::sleep(Self::TIMEOUT / 10);
            dead.extend(events.try_iter());
        }
        assert_eq!(dead.len(), 1, "live peers were closed");
        assert_eq!(dead[0].0, Liveness::Dead { id: Self::SILENT_ID, watch: self.silent });
    }
}

/// Gives one watch its own policy, after which every beat in the engine reads its watch's record.
fn enable_record_reads(beats: &Heartbeats) {
    let watch = beats.watch(0).unwrap();
    beats.set_policy(watch, Policy::dead_after(secs(1_000_000))).unwrap();
    assert!(beats.unwatch(watch));
}
