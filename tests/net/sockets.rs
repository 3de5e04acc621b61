//! Common bugs of hand-written mio timeouts, checked on loopback connections.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use mio::{Interest, Token};
use socket2::SockRef;

use crate::fixture::{Reaper, Server, test_each_reaper};
use crate::{MAX_LATENESS, ms};

const LIMIT: Duration = ms(300);
const SILENT: Token = Token(usize::MAX);

test_each_reaper!(
    watch_of_reused_token_gets_full_limit,
    touch_on_write_keeps_slow_reader_and_expires_blocked_reader,
    stall_between_iterations_closes_only_silent_peer,
    stall_after_poll_closes_only_silent_peer,
    stall_before_read_closes_only_silent_peer,
    overload_defers_expiry_by_at_most_two_poll_cycles,
    poll_finds_live_socket_behind_events_of_closed_sockets,
);

fn watch_of_reused_token_gets_full_limit<R: Reaper>() {
    let mut server = Server::<R>::new(LIMIT, 8);
    let token = Token(3);
    let first = server.connect(token, Interest::READABLE);
    sleep(LIMIT + ms(5));
    drop(first);
    let (now, _) = server.wait();
    server.reaper.forget(token);
    let accepted = Instant::now();
    let mut second = server.connect(token, Interest::READABLE);
    assert_eq!(server.reap(now), []);

    assert_eq!(server.run_until_closed(), [token]);
    assert!((LIMIT..LIMIT + MAX_LATENESS).contains(&accepted.elapsed()));
    assert_eq!(second.read(&mut [0]).unwrap(), 0);
}

fn touch_on_write_keeps_slow_reader_and_expires_blocked_reader<R: Reaper>() {
    const TOTAL_BYTES: usize = 4 << 20;
    const CHUNK_BYTES: usize = 64 << 10;
    let (limit, slow, blocked) = (ms(500), Token(0), Token(1));
    let mut server = Server::<R>::new(limit, 8);
    let [mut reader, _blocked_peer] = [slow, blocked].map(|token| {
        let peer = server.connect(token, Interest::WRITABLE);
        // With default buffer sizes, the kernel would accept all of `TOTAL_BYTES` at once.
        SockRef::from(&peer).set_recv_buffer_size(2 * CHUNK_BYTES).unwrap();
        SockRef::from(&server.streams[&token]).set_send_buffer_size(2 * CHUNK_BYTES).unwrap();
        peer
    });
    let reading = thread::spawn(move || {
        for _ in 0..TOTAL_BYTES / CHUNK_BYTES {
            reader.read_exact(&mut [0; CHUNK_BYTES]).unwrap();
            sleep(ms(20));
        }
    });

    let started_at = Instant::now();
    let (mut remaining_bytes, mut progress) = ([TOTAL_BYTES; 2], [started_at; 2]);
    while !server.streams.is_empty() {
        let (now, ready) = server.wait();
        for token in ready {
            while remaining_bytes[token.0] > 0 {
                match (&server.streams[&token])
                    .write(&[0; CHUNK_BYTES][..CHUNK_BYTES.min(remaining_bytes[token.0])])
                {
                    Ok(written) => remaining_bytes[token.0] -= written,
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    Err(error) => panic!("{error}"),
                }
                progress[token.0] = now;
                server.reaper.touch(token, now);
            }
        }
        for token in server.reap(now) {
            assert!((limit..limit + MAX_LATENESS).contains(&progress[token.0].elapsed()));
        }
    }
    reading.join().unwrap();
    assert!(remaining_bytes[slow.0] == 0 && remaining_bytes[blocked.0] > 0, "{remaining_bytes:?}");
    assert!(progress[slow.0] - started_at > limit, "the transfer must outlast the limit");
}

/// Returns a server, 30 peers (far more than its batch of 4 events) and one silent peer.
fn build_server_with_peers<R: Reaper>() -> (Server<R>, Vec<TcpStream>, TcpStream) {
    let mut server = Server::<R>::new(LIMIT, 4);
    let silent = server.connect(SILENT, Interest::READABLE);
    let peers = (0..30).map(|n| server.connect(Token(n), Interest::READABLE)).collect();
    (server, peers, silent)
}

fn send(peers: &[TcpStream]) {
    peers.iter().for_each(|mut peer| peer.write_all(b"!").unwrap());
}

fn stall_while_sending(peers: &[TcpStream]) {
    for _ in 0..3 {
        sleep(LIMIT / 2);
        send(peers);
    }
}

/// Asserts that the silent peer is closed first, and no other peer before `resumed + LIMIT`.
fn assert_only_silent_peer_closes<R: Reaper>(mut server: Server<R>, resumed: Instant) {
    while !server.streams.is_empty() {
        for token in server.run_until_closed() {
            let is_first = !server.streams.contains_key(&SILENT);
            assert!(is_first, "{token:?} was closed before the silent peer");
            assert!(
                token == SILENT || resumed.elapsed() >= LIMIT,
                "live peer {token:?} was closed"
            );
        }
    }
}

fn stall_between_iterations_closes_only_silent_peer<R: Reaper>() {
    let (server, peers, _silent) = build_server_with_peers::<R>();
    stall_while_sending(&peers);
    assert_only_silent_peer_closes(server, Instant::now());
}

fn stall_after_poll_closes_only_silent_peer<R: Reaper>() {
    let (mut server, peers, _silent) = build_server_with_peers::<R>();
    server.reaper.poll(&mut server.poll, &mut server.events, Some(Duration::ZERO));
    stall_while_sending(&peers);
    let resumed = Instant::now();
    assert_eq!(server.reap(resumed), []);
    assert_only_silent_peer_closes(server, resumed);
}

/// The read consumes the data sent during the stall, so no later event reports the peer as active.
fn stall_before_read_closes_only_silent_peer<R: Reaper>() {
    let (mut server, peers, _silent) = build_server_with_peers::<R>();
    send(&peers);
    let (now, ready) = server.wait();
    assert!(!ready.is_empty());
    stall_while_sending(&peers);
    let resumed = Instant::now();
    ready.into_iter().for_each(|token| server.read(token, now));
    assert_eq!(server.reap(now), []);
    assert_only_silent_peer_closes(server, resumed);
}

/// `SIGSTOP` also interrupts the poll. The peers stop with us, so their data is sent as we resume.
#[cfg(unix)]
#[test]
fn stall_by_sigstop_closes_only_silent_peer() {
    use crate::fixture::{IdleReaperLoop, ShardReaper};
    use crate::support::process::{ParentProcess, run_in_stoppable_child};

    fn check<R: Reaper>(parent: &ParentProcess) {
        let (mut server, peers, _silent) = build_server_with_peers::<R>();
        thread::scope(|scope| {
            let stalling = scope.spawn(|| {
                sleep(ms(20));
                parent.stall(2 * LIMIT);
            });
            server.wait();
            stalling.join().unwrap();
        });
        send(&peers);
        let resumed = Instant::now();
        assert_eq!(server.reap(resumed), []);
        assert_only_silent_peer_closes(server, resumed);
    }

    run_in_stoppable_child(|parent| {
        check::<IdleReaperLoop<false>>(parent);
        check::<IdleReaperLoop<true>>(parent);
        check::<ShardReaper>(parent);
    });
}

/// On Windows, the events of closed sockets fill batches that then look empty.
fn poll_finds_live_socket_behind_events_of_closed_sockets<R: Reaper>() {
    let (mut server, peers, _silent) = build_server_with_peers::<R>();
    server.reaper.poll(&mut server.poll, &mut server.events, Some(Duration::ZERO));
    let (live, closing) = peers.split_at(1);
    send(closing);
    sleep(ms(20));
    for token in (1..peers.len()).map(Token) {
        server.streams.remove(&token);
        server.reaper.forget(token);
    }
    stall_while_sending(live);
    assert_only_silent_peer_closes(server, Instant::now());
}

/// The length of a poll cycle depends on the busy sockets, not on the number of other timers.
fn overload_defers_expiry_by_at_most_two_poll_cycles<R: Reaper>() {
    let (mut server, peers, _silent) = build_server_with_peers::<R>();
    let due = Instant::now() + LIMIT + ms(2);
    sleep(LIMIT / 2);
    let others = (1000..21_000).map(Token);
    others.for_each(|token| server.reaper.watch(token, Instant::now()));
    let poll_cycle_events = (peers.len() + 1).next_multiple_of(server.events.capacity()) + 8;
    let mut events_since_due = 0;
    send(&peers);
    let closed = loop {
        let is_due = Instant::now() >= due;
        let (now, ready) = server.wait();
        assert_eq!(ready.len(), server.events.capacity());
        events_since_due += if is_due { ready.len() } else { 0 };
        for token in ready {
            server.read(token, now);
            send(&peers[token.0..=token.0]);
        }
        match server.reap(now) {
            closed if closed.is_empty() => assert!(events_since_due < 2 * poll_cycle_events),
            closed => break closed,
        }
    };
    assert_eq!(closed, [SILENT]);
}
