//! Shards in mio loops, which are readers for each other.

use std::mem::DropGuard;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use mio::net::UdpSocket;
use mio::{Events, Interest, Poll, Token, Waker};
use shardwheel::Liveness::Dead;
use shardwheel::{Builder, HeartbeatShard, Heartbeats, Policy, Watch};

use crate::support::{ms, secs};
use crate::{PeerGroup, TEST_TIMEOUT};

struct Worker {
    shard: HeartbeatShard,
    poll: Poll,
    events: Events,
}

impl Worker {
    fn new(mut shard: HeartbeatShard) -> Self {
        let poll = Poll::new().unwrap();
        let waker = Waker::new(poll.registry(), Token(0)).unwrap();
        shard.wake_with(move || waker.wake().unwrap());
        Self { shard, poll, events: Events::with_capacity(8) }
    }

    fn poll(&mut self, bound: Option<Duration>) {
        self.shard.poll(&mut self.poll, &mut self.events, bound).unwrap();
    }
}

fn build_workers<const N: usize>(policy: Policy) -> (Heartbeats, [Worker; N]) {
    let (beats, mut shards) = Heartbeats::build(Builder::new().shards(N), policy).unwrap();
    (beats, std::array::from_fn(|_| Worker::new(shards.remove(0))))
}

/// Stops the workers, even if the test fails.
fn stop_on_drop(beats: &Heartbeats) -> impl Drop {
    DropGuard::new(beats, Heartbeats::stop)
}

#[test]
fn stall_of_one_worker_defers_expiry_on_other() {
    let (beats, mut workers) = build_workers::<2>(PeerGroup::POLICY);
    let mut socket = UdpSocket::bind(([127, 0, 0, 1], 0).into()).unwrap();
    workers[0].poll.registry().register(&mut socket, Token(1), Interest::READABLE).unwrap();
    workers.iter_mut().for_each(|worker| worker.poll(Some(Duration::ZERO)));
    let (peers, (report, events)) = (PeerGroup::new(&beats), mpsc::channel());

    thread::scope(|scope| {
        let _stop = stop_on_drop(&beats);
        for (mut worker, socket) in workers.into_iter().zip([Some(&socket), None]) {
            let (beats, report) = (&beats, &report);
            scope.spawn(move || {
                if socket.is_some() {
                    thread::sleep(2 * PeerGroup::TIMEOUT);
                }
                while !worker.shard.is_stopped() {
                    worker.poll(None);
                    let mut bits = [0; 16];
                    while socket.is_some_and(|socket| socket.recv_from(&mut bits).is_ok()) {
                        beats.beat(Watch::from_bits(u128::from_le_bytes(bits)));
                    }
                    while let Some(event) = worker.shard.pop_event(beats.now()) {
                        report.send((event, beats.now())).unwrap();
                    }
                }
            });
        }
        let peer = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
        peer.connect(socket.local_addr().unwrap()).unwrap();
        let send = |watch: Watch| _ = peer.send(&watch.to_bits().to_le_bytes()).unwrap();
        peers.send_until_silent_peer_expires(&events, send);
    });
}

#[test]
fn expiry_is_not_deferred_by_worker_that_sleeps_or_stops_polling() {
    let policy = Policy::dead_after(ms(50));
    let (beats, [mut reaping, mut sleeping, mut other]) = build_workers(policy);
    other.poll(Some(Duration::ZERO));
    other.shard.next_timeout(beats.now());
    sleeping.poll(Some(Duration::ZERO));
    thread::scope(|scope| {
        let _stop = stop_on_drop(&beats);
        scope.spawn(|| sleeping.poll(None));
        let (started_at, watch) = (Instant::now(), beats.watch_with(reaping.shard.id(), 7, policy));
        let event = loop {
            reaping.poll(Some(secs(1)));
            assert!(started_at.elapsed() < TEST_TIMEOUT);
            if let Some(event) = reaping.shard.pop_event(beats.now()) {
                break event;
            }
        };
        assert_eq!(event, Dead { id: 7, watch: watch.unwrap() });
    });
}

#[test]
fn watch_between_polls_does_not_wake_worker() {
    let (beats, [mut worker]) = build_workers(PeerGroup::POLICY);
    worker.poll(Some(Duration::ZERO));
    beats.watch(7).unwrap();
    worker.poll(Some(Duration::ZERO));
    assert!(worker.events.is_empty());
}

/// With no watches, the planned sleep is unbounded. If it counted as lasting until the next
/// `pop_event`, a stall that ends just before the deadline would be mistaken for sleep.
#[test]
fn poll_return_ends_sleep_for_stall_detection() {
    let (beats, [mut worker]) = build_workers(Policy::dead_after(ms(300)));
    worker.poll(Some(Duration::ZERO));
    let started_at = Instant::now();
    beats.watch(7).unwrap();
    thread::sleep(ms(280));
    while worker.shard.pop_event(beats.now()).is_none() {
        assert!(started_at.elapsed() < TEST_TIMEOUT);
        worker.poll(Some(secs(1)));
    }
    assert!(started_at.elapsed() >= ms(2 * 280), "{:?}", started_at.elapsed());
}
