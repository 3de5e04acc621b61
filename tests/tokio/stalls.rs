//! The runtime's only worker blocks for longer than the limit, while live peers keep sending.

use std::io::{ErrorKind, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::thread;
use std::time::{Duration, Instant};

use shardwheel::time::{Engine, Handle, Keepalive};
use shardwheel::tokio::IdleStream;
use shardwheel::{Builder, Policy};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::runtime;

use crate::support::{TEST_TIMEOUT, ms};

const LIMIT: Duration = ms(400);
const PEERS: usize = 120;

/// Asserts that `try_receive` returns `true` for exactly the peers that sent during a stall. Covers
/// the runtime's timers and an engine's, and stalls that end after `LIMIT` or just before it.
fn assert_only_silent_peers_time_out<F>(try_receive: fn(TcpStream, Handle) -> F)
where
    F: Future<Output = bool> + Send + 'static,
{
    let engine = Engine::spawn(Builder::new().shards(1)).unwrap();
    let cases = [
        (runtime::Builder::new_current_thread(), Handle::default(), 2 * LIMIT),
        (runtime::Builder::new_current_thread(), Handle::default(), LIMIT - ms(2)),
        (runtime::Builder::new_multi_thread(), Handle::default(), 2 * LIMIT),
        (runtime::Builder::new_current_thread(), engine.handle().clone(), 2 * LIMIT),
    ];
    for (case, (mut runtime, handle, stall)) in cases.into_iter().enumerate() {
        // With 4 events per iteration, 120 sockets build the backlog that otherwise takes
        // thousands.
        let runtime = runtime.worker_threads(1).max_io_events_per_tick(4).enable_all().build();
        let runtime = runtime.unwrap();
        let received =
            runtime.block_on(runtime.spawn(stall_while_peers_send(try_receive, handle, stall)));
        let received = received.unwrap();
        let misclassified: Vec<_> =
            (0..PEERS).filter(|&peer| received[peer] != is_sender(peer)).collect();
        assert!(misclassified.is_empty(), "case {case}: {misclassified:?}");
    }
}

fn is_sender(peer: usize) -> bool {
    !peer.is_multiple_of(10)
}

async fn stall_while_peers_send<F>(
    try_receive: fn(TcpStream, Handle) -> F,
    handle: Handle,
    stall: Duration,
) -> Vec<bool>
where
    F: Future<Output = bool> + Send + 'static,
{
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let (mut peers, mut sockets) = (Vec::new(), Vec::new());
    for _ in 0..PEERS {
        sockets.push(TcpStream::connect(listener.local_addr().unwrap()).await.unwrap());
        peers.push(listener.accept().unwrap().0);
    }
    let started_at = Instant::now();
    let (started, mut all_started) = tokio::sync::mpsc::unbounded_channel::<()>();
    let spawn = |socket| {
        let (started, try_receive) = (started.clone(), try_receive(socket, handle.clone()));
        tokio::spawn(async move {
            drop(started);
            try_receive.await
        })
    };
    let tasks: Vec<_> = sockets.into_iter().map(spawn).collect();
    drop(started);
    all_started.recv().await;

    for (_, peer) in peers.iter_mut().enumerate().filter(|&(number, _)| is_sender(number)) {
        peer.write_all(b"x").unwrap();
    }
    thread::sleep(stall.saturating_sub(started_at.elapsed()));

    let mut received = Vec::new();
    for task in tasks {
        received.push(tokio::time::timeout(TEST_TIMEOUT, task).await.unwrap().unwrap());
    }
    assert!(started_at.elapsed() >= LIMIT);
    received
}

#[test]
fn stall_keeps_live_peers_when_keepalive_is_polled_first() {
    assert_only_silent_peers_time_out(|mut socket, handle| async move {
        let mut keepalive = Keepalive::with_handle(&handle, Policy::dead_after(LIMIT)).unwrap();
        tokio::select! {
            biased;
            _ = keepalive.next() => false,
            byte = socket.read_u8() => byte.is_ok(),
        }
    });
}

#[test]
fn stall_keeps_live_peers_while_another_branch_drains_backlog() {
    assert_only_silent_peers_time_out(|mut socket, handle| async move {
        let mut keepalive = Keepalive::with_handle(&handle, Policy::dead_after(LIMIT)).unwrap();
        // The backlog lasts for half a timeout after both the deadline and the stall.
        let (deadline, mut backlog_start) = (Instant::now() + LIMIT, None);
        let mut has_backlog = || {
            let now = Instant::now();
            now < deadline || now < *backlog_start.get_or_insert(now) + LIMIT / 2
        };
        // Each item uses a quarter of the task's budget, so that one round of all tasks is short even
        // under an emulator. Long rounds would extend the backlog past the longest deferral, `LIMIT`.
        let process_item = async || {
            for _ in 0..32 {
                tokio::task::coop::consume_budget().await;
            }
        };
        loop {
            tokio::select! {
                biased;
                _ = keepalive.next() => break false,
                () = process_item(), if has_backlog() => {}
                byte = socket.read_u8() => break byte.is_ok(),
            }
        }
    });
}

#[test]
fn stall_keeps_live_peers_in_idle_stream() {
    assert_only_silent_peers_time_out(|socket, handle| async move {
        let read = IdleStream::new(socket, LIMIT).on(&handle).read_u8().await;
        read.inspect_err(|error| assert_eq!(error.kind(), ErrorKind::TimedOut)).is_ok()
    });
}
