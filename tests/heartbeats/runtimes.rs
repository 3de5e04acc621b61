//! The tokio runtime in which an engine is spawned acts as a reader. These runtimes have no time or
//! I/O driver.

use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Instant;

use shardwheel::{Builder, HeartbeatEngine, Liveness, Policy};
use tokio::runtime::{self, Runtime};
use tokio::sync::mpsc::unbounded_channel;
use tokio::task::yield_now;

use crate::support::{ms, secs, wait_until};
use crate::{PeerGroup, TEST_TIMEOUT, spawn};

fn build_current_thread_runtime() -> Runtime {
    runtime::Builder::new_current_thread().build().unwrap()
}

fn build_two_worker_runtime() -> Runtime {
    runtime::Builder::new_multi_thread().worker_threads(2).build().unwrap()
}

/// Spawns an engine, and lets the runtime run.
fn spawn_in(
    runtime: &Runtime,
    builder: Builder,
    policy: Policy,
) -> (HeartbeatEngine, Receiver<(Liveness, Instant)>) {
    runtime.block_on(async {
        let spawned = spawn(builder.shards(2), policy);
        tokio::spawn(yield_now()).await.unwrap();
        spawned
    })
}

#[test]
fn stall_of_worker_expires_only_silent_peer() {
    for runtime in [build_current_thread_runtime(), build_two_worker_runtime()] {
        let (engine, events) = spawn_in(&runtime, Builder::new(), PeerGroup::POLICY);
        let (beats, (sender, mut messages)) = (engine.heartbeats().clone(), unbounded_channel());
        let peers = PeerGroup::new(&beats);
        let peers = thread::spawn(move || {
            peers.send_until_silent_peer_expires(&events, |watch| sender.send(watch).unwrap());
        });
        let reader = runtime.spawn(async move {
            thread::sleep(2 * PeerGroup::TIMEOUT);
            while let Some(watch) = messages.recv().await {
                beats.beat(watch);
            }
        });
        runtime.block_on(reader).unwrap();
        peers.join().unwrap();
    }
}

#[test]
fn expiry_proceeds_on_always_busy_runtime() {
    let runtime = build_two_worker_runtime();
    let (engine, events) = spawn_in(&runtime, Builder::new(), Policy::dead_after(ms(50)));
    for _ in 0..8 {
        runtime.spawn(async {
            loop {
                thread::sleep(ms(1));
                yield_now().await;
            }
        });
    }
    engine.heartbeats().watch(7).unwrap();
    events.recv_timeout(TEST_TIMEOUT).unwrap();
}

#[test]
fn expiry_is_not_deferred_by_entered_or_dropped_runtime() {
    let policy = Policy::dead_after(ms(10));
    let entered = build_current_thread_runtime();
    let in_entered = {
        let _context = entered.enter();
        spawn(Builder::new(), policy)
    };
    let in_dropped = [build_current_thread_runtime(), build_two_worker_runtime()]
        .map(|dropped_runtime| spawn_in(&dropped_runtime, Builder::new(), policy));
    for (engine, events) in in_dropped.into_iter().chain([in_entered]) {
        engine.heartbeats().watch(7).unwrap();
        events.recv_timeout(TEST_TIMEOUT).unwrap();
    }
}

#[test]
fn expiry_is_deferred_once_by_runtime_that_is_no_longer_driven() {
    let (runtime, max_hold) = (build_current_thread_runtime(), secs(2));
    let (engine, events) =
        spawn_in(&runtime, Builder::new().max_hold(max_hold), Policy::dead_after(ms(10)));
    let [first, second] = [1, 2].map(|id| {
        let started_at = Instant::now();
        // Each shard samples the workers for itself, so both watches take one route.
        engine.heartbeats().watch_with(0, id, Policy::dead_after(ms(10))).unwrap();
        events.recv_timeout(TEST_TIMEOUT).unwrap().1 - started_at
    });
    assert!(
        first >= max_hold && second < max_hold,
        "first expiry after {first:?}, second after {second:?}"
    );
}

#[test]
fn spawn_in_runtime_lets_workers_park_and_leaves_no_task_after_drop() {
    let runtime = build_two_worker_runtime();
    let (engine, events) = spawn_in(&runtime, Builder::new(), Policy::dead_after(ms(10)));
    engine.heartbeats().watch(7).unwrap();
    events.recv_timeout(TEST_TIMEOUT).unwrap();

    let metrics = runtime.metrics();
    let activity = || [0, 1].map(|worker| metrics.worker_park_unpark_count(worker));
    wait_until("both workers park", || activity().iter().all(|count| count % 2 == 1));
    thread::sleep(ms(100));
    let before = activity();
    thread::sleep(ms(200));
    assert_eq!((activity(), metrics.num_alive_tasks()), (before, 1));
    drop(engine);
    wait_until("the task ends", || metrics.num_alive_tasks() == 0);
}

#[test]
fn wait_async_works_in_block_on_body() {
    let runtime = build_two_worker_runtime();
    let (engine, events) = spawn_in(&runtime, Builder::new(), PeerGroup::POLICY);
    let (beats, (sender, mut messages)) = (engine.heartbeats(), unbounded_channel());
    let (mut reader, peers) = (beats.reader(), PeerGroup::new(beats));
    let peers = thread::spawn(move || {
        peers.send_until_silent_peer_expires(&events, |watch| sender.send(watch).unwrap());
    });
    runtime.block_on(async {
        thread::sleep(2 * PeerGroup::TIMEOUT);
        while let Some(watch) = reader.wait_async(messages.recv()).await {
            beats.beat(watch);
        }
    });
    peers.join().unwrap();
}

#[test]
fn wait_async_defers_expiry_while_executor_is_stalled() {
    let (engine, events) = spawn(Builder::new().shards(2), PeerGroup::POLICY);
    let (beats, (sender, mut messages)) = (engine.heartbeats(), unbounded_channel());
    let (mut reader, peers) = (beats.reader(), PeerGroup::new(beats));
    let peers = thread::spawn(move || {
        peers.send_until_silent_peer_expires(&events, |watch| sender.send(watch).unwrap());
    });
    let reads = async {
        while let Some(watch) = reader.wait_async(messages.recv()).await {
            beats.beat(watch);
        }
    };
    let stalls = async { thread::sleep(2 * PeerGroup::TIMEOUT) };
    futures_executor::block_on(futures_util::future::join(reads, stalls));
    peers.join().unwrap();
}

#[test]
fn stall_past_max_hold_defers_again_after_worker_recovers() {
    let (runtime, max_hold) = (build_two_worker_runtime(), ms(300));
    let (engine, events) =
        spawn_in(&runtime, Builder::new().max_hold(max_hold), Policy::dead_after(ms(10)));
    let beats = engine.heartbeats();
    let shard = beats.watch_with(0, 0, Policy::dead_after(secs(3600))).unwrap().shard();
    for _ in 0..2 {
        let ((enter, entered), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
        runtime.spawn(async move { (enter.send(()), released.recv()) });
        entered.recv().unwrap();
        let started_at = Instant::now();
        beats.watch_with(shard, 1, Policy::dead_after(ms(10))).unwrap();
        assert!(events.recv_timeout(TEST_TIMEOUT).unwrap().1 - started_at >= max_hold);
        thread::sleep(ms(50));
        drop(release);
        thread::sleep(secs(2));
    }
}
