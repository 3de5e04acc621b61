//! A busy task or runtime defers the expiry of a silent peer by at most one more timeout.

use std::future::pending;
use std::io::ErrorKind;
use std::thread;
use std::time::{Duration, Instant};

use shardwheel::time::{Engine, Handle, Keepalive, KeepaliveEvent};
use shardwheel::tokio::IdleStream;
use shardwheel::{Builder, Policy};
use tokio::io::{AsyncReadExt, duplex};
use tokio::sync::mpsc::unbounded_channel;
use tokio::time::{sleep, timeout};

use crate::load::{block_workers, build_runtime, lock_cpu, spin_for, spin_in_slices};
use crate::support::{ms, secs};
use crate::{MAX_WAIT, assert_lateness, spawn_heartbeats};

/// Runs a `Keepalive` of 1.5 s beside a `select!` branch that receives a message every 50 ms and
/// awaits 100 ms for each, and is therefore always ready.
fn assert_expiry_beside_busy_branch(handle: Handle, max_lateness: Duration) {
    const TIMEOUT: Duration = ms(1500);
    let runtime = build_runtime(1);
    let (sender, mut messages) = unbounded_channel();
    runtime.spawn(async move {
        while sender.send(()).is_ok() {
            sleep(ms(50)).await;
        }
    });
    let deadline = Instant::now() + TIMEOUT;
    let connection = runtime.spawn(async move {
        let mut keepalive = Keepalive::with_handle(&handle, Policy::dead_after(TIMEOUT)).unwrap();
        while Instant::now() < deadline + MAX_WAIT {
            tokio::select! {
                // In random order, each iteration that skipped `keepalive` would add 100 ms.
                biased;
                event = keepalive.next() => {
                    assert_eq!(event, KeepaliveEvent::Dead);
                    return Some(Instant::now());
                }
                _ = messages.recv() => sleep(ms(100)).await,
            }
        }
        None
    });
    assert_lateness(runtime.block_on(connection).unwrap(), deadline, max_lateness);
}

#[test]
fn select_with_busy_branch_defers_keepalive_by_at_most_one_timeout() {
    assert_expiry_beside_busy_branch(Handle::default(), ms(2500));
}

#[test]
fn select_with_busy_branch_defers_keepalive_by_at_most_max_hold() {
    let engine = Engine::spawn(Builder::new().shards(1).max_hold(secs(1))).unwrap();
    // Below the timeout of 1.5 s, which is the deferral when `max_hold` is ignored.
    assert_expiry_beside_busy_branch(engine.handle().clone(), ms(1450));
}

#[test]
fn select_with_busy_branch_does_not_defer_keepalive_when_deferral_disabled() {
    let engine = Engine::spawn(Builder::new().shards(1).forgive_stalls(false)).unwrap();
    assert_expiry_beside_busy_branch(engine.handle().clone(), ms(800));
}

/// Runs a `Keepalive` and an `IdleStream` of 1 s on one worker beside `load`. The worker blocks for
/// 400 ms across their deadline.
fn assert_expiry_after_stall(load: impl Future<Output = ()> + Send + 'static) {
    const TIMEOUT: Duration = secs(1);
    let _cpu = lock_cpu();
    let runtime = build_runtime(1);
    runtime.spawn(load);
    let deadline = Instant::now() + TIMEOUT;
    let keepalive = runtime.spawn(async {
        let mut keepalive = Keepalive::new(Policy::dead_after(TIMEOUT)).unwrap();
        let event = timeout(TIMEOUT + MAX_WAIT, keepalive.next()).await.ok()?;
        assert_eq!(event, KeepaliveEvent::Dead);
        Some(Instant::now())
    });
    let idle_stream = runtime.spawn(async {
        let (socket, _silent_peer) = duplex(1);
        let mut stream = IdleStream::new(socket, TIMEOUT);
        let result = timeout(TIMEOUT + MAX_WAIT, stream.read_u8()).await.ok()?;
        assert_eq!(result.unwrap_err().kind(), ErrorKind::TimedOut);
        Some(Instant::now())
    });
    thread::sleep(ms(700));
    block_workers(&runtime, || thread::sleep(ms(400)));
    for (layer, task) in [("Keepalive", keepalive), ("IdleStream", idle_stream)] {
        println!("layer: {layer}");
        assert_lateness(runtime.block_on(task).unwrap(), deadline, ms(2500));
    }
}

#[test]
fn stall_at_90_percent_cpu_defers_expiry_by_at_most_one_timeout() {
    assert_expiry_after_stall(async {
        loop {
            // tokio rounds the sleep up to between 1 ms and 2 ms.
            spin_for(ms(15));
            sleep(ms(1)).await;
        }
    });
}

#[test]
fn stall_at_full_cpu_defers_expiry_by_at_most_one_timeout() {
    assert_expiry_after_stall(spin_in_slices(ms(10)));
}

#[test]
fn watch_expires_at_full_cpu_regardless_of_idle_task_count() {
    const TIMEOUT: Duration = ms(100);
    let _cpu = lock_cpu();
    let runtime = build_runtime(2);
    let (engine, expiries) = runtime.block_on(async { spawn_heartbeats(TIMEOUT) });
    for _ in 0..500_000 {
        runtime.spawn(pending::<()>());
    }
    // The global queue is FIFO, so the idle tasks have been dequeued when this one completes.
    runtime.block_on(runtime.spawn(async {})).unwrap();
    for _ in 0..16 {
        runtime.spawn(spin_in_slices(ms(1)));
    }
    thread::sleep(TIMEOUT);

    let deadline = Instant::now() + TIMEOUT;
    engine.heartbeats().watch(1).unwrap();
    assert_lateness(expiries.recv_timeout(TIMEOUT + MAX_WAIT).ok(), deadline, secs(1));
}
