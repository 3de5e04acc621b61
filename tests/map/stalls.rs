//! An entry does not expire while a stalled reader has unread messages for it.

use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use shardwheel::Builder;
use shardwheel::map::{MapEngine, TimerMap};

use crate::Fixture;
use crate::support::{HOUR, TEST_TIMEOUT, ms, secs};

const TIMEOUT: Duration = ms(600);
const STALL: Duration = ms(1200);
/// The only silent peer. Peers with lower ids keep sending.
const SILENT_PEER: u8 = 30;

fn insert_all_peers(map: &TimerMap<u8, ()>) {
    (0..=SILENT_PEER).for_each(|peer| _ = map.insert(peer, TIMEOUT, ()));
}

fn spawn() -> (MapEngine<u8, ()>, Receiver<u8>) {
    let (report, expired) = mpsc::channel();
    let on_expiry = move |_: &_, peer, ()| _ = report.send(peer);
    (TimerMap::spawn(Builder::new().shards(2), on_expiry).unwrap(), expired)
}

/// Sends for the live peers until a timeout after the first expiry, and returns all that expired.
fn send_until_expiry(expired: &Receiver<u8>, send: impl Fn(u8)) -> Vec<u8> {
    let (mut end, mut expired_peers) = (Instant::now() + TEST_TIMEOUT, Vec::new());
    while Instant::now() < end {
        (0..SILENT_PEER).for_each(&send);
        thread::sleep(TIMEOUT / 8);
        for peer in expired.try_iter() {
            end = end.min(Instant::now() + TIMEOUT);
            expired_peers.push(peer);
        }
    }
    expired_peers
}

#[test]
fn stall_of_reader_thread_expires_only_silent_peer() {
    let ((engine, expired), (sender, messages)) = (spawn(), mpsc::channel());
    let (map, mut reader) = (engine.map().clone(), engine.map().reader());
    insert_all_peers(&map);
    thread::spawn(move || {
        thread::sleep(STALL);
        while let Ok(peer) = reader.wait(|| messages.recv()) {
            map.touch(&peer);
        }
    });
    assert_eq!(send_until_expiry(&expired, |peer| sender.send(peer).unwrap()), [SILENT_PEER]);
}

#[cfg(feature = "tokio")]
#[test]
fn stall_of_tokio_worker_expires_only_silent_peer() {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(1).enable_all().build().unwrap();
    let (engine, expired) = runtime.block_on(async { spawn() });
    let (map, (sender, mut messages)) =
        (engine.map().clone(), tokio::sync::mpsc::unbounded_channel());
    runtime.spawn(async move {
        insert_all_peers(&map);
        thread::sleep(STALL);
        while let Some(peer) = messages.recv().await {
            map.touch(&peer);
        }
    });
    assert_eq!(send_until_expiry(&expired, |peer| sender.send(peer).unwrap()), [SILENT_PEER]);
}

#[cfg(feature = "mio")]
#[test]
fn stall_of_one_loop_defers_expiry_on_other_shard() {
    use mio::{Events, Interest, Poll, Token};

    let (map, shards) = TimerMap::build(Builder::new().shards(2)).unwrap();
    let socket = mio::net::UdpSocket::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let peers = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    peers.connect(socket.local_addr().unwrap()).unwrap();
    let (report, expired) = mpsc::channel();
    for (mut shard, mut socket) in shards.into_iter().zip([Some(socket), None]) {
        let (map, report) = (map.clone(), report.clone());
        thread::spawn(move || {
            let (mut poll, mut events) = (Poll::new().unwrap(), Events::with_capacity(4));
            if let Some(socket) = &mut socket {
                poll.registry().register(socket, Token(0), Interest::READABLE).unwrap();
                shard.poll(&mut poll, &mut events, Some(Duration::ZERO)).unwrap();
                // On Windows, a socket reports no further event until a read returns `WouldBlock`.
                while socket.recv(&mut [0]).is_ok() {}
                insert_all_peers(&map);
                thread::sleep(STALL);
            }
            let mut packet = [0];
            while !shard.is_stopped() {
                shard.poll(&mut poll, &mut events, Some(ms(20))).unwrap();
                while socket.as_ref().is_some_and(|socket| socket.recv(&mut packet).is_ok()) {
                    map.touch(&packet[0]);
                }
                while let Some((peer, ())) = shard.pop_expired(map.now()) {
                    _ = report.send(peer);
                }
            }
        });
    }
    let expired_peers = send_until_expiry(&expired, |peer| _ = peers.send(&[peer]).unwrap());
    map.stop();
    assert_eq!(expired_peers, [SILENT_PEER]);
}

#[test]
fn deferral_is_ended_by_touch_remove_or_expire() {
    let mut fixture = Fixture::new();
    let reader = fixture.map.reader();
    for key in ["touched", "removed", "evicted", "silent"] {
        fixture.map.insert(key, secs(1), ()).unwrap();
    }
    assert_eq!(fixture.advance_and_pop(secs(5)), []);

    assert!(fixture.map.touch("touched"));
    assert_eq!(fixture.map.remove("removed"), None);
    assert_eq!(fixture.advance_and_pop(Duration::ZERO), [("removed", ())]);
    assert!(!fixture.map.expire("evicted"));
    assert_eq!(
        fixture.advance_and_pop(Duration::ZERO),
        [("evicted", ())],
        "an eviction is never deferred"
    );
    drop(reader);
    assert_eq!(fixture.advance_and_pop(ms(999)), [("silent", ())]);
    assert_eq!(fixture.advance_and_pop(ms(1)), [("touched", ())]);
}

#[test]
fn deferral_for_blocked_reader_lasts_30_seconds_or_entry_timeout() {
    for (timeout, deferral) in [(secs(1), secs(30)), (HOUR, HOUR)] {
        let mut fixture = Fixture::new();
        let _reader = fixture.map.reader();
        fixture.map.insert(1, timeout, ()).unwrap();
        assert_eq!(fixture.advance_and_pop(timeout), []);
        assert_eq!(fixture.advance_and_pop(deferral - ms(1)), []);
        assert_eq!(fixture.advance_and_pop(ms(1)), [(1, ())]);
    }
}
