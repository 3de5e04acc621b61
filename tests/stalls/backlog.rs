//! Every worker blocks while thousands of live peers send. None expires while its input is unread.

use std::io::Write;
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use tokio::runtime;
use tokio::time::timeout_at;

use crate::load::{block_workers, build_runtime, lock_cpu, spin_in_slices};
use crate::server::{Layer, Server, connect_sockets};
use crate::support::{ms, wait_until};

/// The client side of one connection.
struct Client {
    socket: TcpStream,
    /// When the write of each byte returned.
    write_times: Vec<Instant>,
}

impl Client {
    fn send_byte(&mut self) {
        // The write fails if the server has closed the connection.
        if self.socket.write_all(b".").is_ok() {
            self.write_times.push(Instant::now());
        }
    }
}

fn connect_clients(count: usize) -> (Vec<Client>, Vec<TcpStream>) {
    let pairs = connect_sockets(count).into_iter();
    pairs.map(|(socket, accepted)| (Client { socket, write_times: Vec::new() }, accepted)).unzip()
}

fn sleep_until(time: Instant) {
    thread::sleep(time.saturating_duration_since(Instant::now()));
}

/// Counts the peers that expired with an unread byte that was written before their deadline. A peer
/// whose sending thread was itself delayed past the deadline expires correctly, and is not counted.
fn count_false_expiries(server: &Server, clients: &[Client], timeout: Duration) -> usize {
    let peers = server.snapshot_peers().into_iter().zip(clients);
    let false_expiries = peers.filter(|(peer, client)| {
        let deadline = peer.restarted_at.unwrap() + timeout;
        let first_unread = client.write_times.get(peer.byte_count);
        peer.has_expired && first_unread.is_some_and(|&written_at| written_at < deadline)
    });
    false_expiries.count()
}

/// 3,000 peers send every 100 ms. For each `(run_time, stall_time)` of `schedule`, both workers run
/// and then block.
fn assert_senders_survive(layer: Layer, schedule: &[(Duration, Duration)]) {
    const TIMEOUT: Duration = ms(400);
    const PEER_COUNT: usize = 3000;
    const SEND_INTERVAL: Duration = ms(100);
    const GROUP_COUNT: u32 = 50;
    let _cpu = lock_cpu();
    let runtime = build_runtime(2);
    let (mut clients, sockets) = connect_clients(PEER_COUNT);
    let server = Server::start(&runtime, layer, TIMEOUT, sockets);
    thread::scope(|scope| {
        let stalls = scope.spawn(|| {
            for &(run_time, stall_time) in schedule {
                thread::sleep(run_time);
                block_workers(&runtime, || thread::sleep(stall_time));
            }
            thread::sleep(TIMEOUT);
        });
        while !stalls.is_finished() {
            let mut send_time = Instant::now();
            for group in clients.chunks_mut(PEER_COUNT / GROUP_COUNT as usize) {
                group.iter_mut().for_each(Client::send_byte);
                send_time += SEND_INTERVAL / GROUP_COUNT;
                sleep_until(send_time);
            }
        }
    });
    assert_eq!(count_false_expiries(&server, &clients, TIMEOUT), 0, "false expiries in {layer:?}");
}

/// Each stall ends just after the earliest deadlines, so the timers themselves are hardly late.
const SHORT_STALLS: [(Duration, Duration); 4] = [(ms(350), ms(310)); 4];
const CONSECUTIVE_STALLS: [(Duration, Duration); 2] = [(ms(200), ms(700)); 2];

#[test]
fn stall_shorter_than_timeout_keeps_live_peers_in_heartbeats() {
    assert_senders_survive(Layer::Heartbeats, &SHORT_STALLS);
}

#[cfg(feature = "map")]
#[test]
fn stall_shorter_than_timeout_keeps_live_peers_in_timer_map() {
    assert_senders_survive(Layer::TimerMap, &SHORT_STALLS);
}

#[test]
fn stall_soon_after_another_keeps_live_peers_in_heartbeats() {
    assert_senders_survive(Layer::Heartbeats, &CONSECUTIVE_STALLS);
}

#[cfg(feature = "map")]
#[test]
fn stall_soon_after_another_keeps_live_peers_in_timer_map() {
    assert_senders_survive(Layer::TimerMap, &CONSECUTIVE_STALLS);
}

/// 4,000 peers send one byte during a stall that ends 10 ms after their last deadline. Another task
/// keeps the worker busy for over half a timeout, during which each poll returns only 8 events.
fn assert_backlog_is_read_before_expiry(layer: Layer) {
    const TIMEOUT: Duration = ms(800);
    let _cpu = lock_cpu();
    let runtime = runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .max_io_events_per_tick(128)
        .max_io_events_per_busy_tick(8)
        .enable_all()
        .build()
        .unwrap();
    let (mut clients, sockets) = connect_clients(4000);
    let server = Server::start(&runtime, layer, TIMEOUT, sockets);
    let stall_end = Instant::now() + TIMEOUT + ms(10);
    // The load ends at a fixed time, so that a slow host also reads the backlog within `TIMEOUT`.
    let load_end = stall_end + TIMEOUT * 3 / 5;
    runtime.spawn(async move { timeout_at(load_end.into(), spin_in_slices(ms(1))).await });
    block_workers(&runtime, || {
        clients.iter_mut().for_each(Client::send_byte);
        sleep_until(stall_end);
    });
    wait_until("every peer has been read or has expired", || {
        server.snapshot_peers().iter().all(|peer| peer.byte_count > 0 || peer.has_expired)
    });
    assert_eq!(count_false_expiries(&server, &clients, TIMEOUT), 0, "false expiries in {layer:?}");
}

#[test]
fn stall_with_small_event_batches_keeps_live_peers_in_heartbeats() {
    assert_backlog_is_read_before_expiry(Layer::Heartbeats);
}

#[cfg(feature = "map")]
#[test]
fn stall_with_small_event_batches_keeps_live_peers_in_timer_map() {
    assert_backlog_is_read_before_expiry(Layer::TimerMap);
}

#[test]
fn stall_with_small_event_batches_keeps_live_peers_in_keepalive() {
    assert_backlog_is_read_before_expiry(Layer::Keepalive);
}

#[test]
fn stall_with_small_event_batches_keeps_live_peers_in_idle_stream() {
    assert_backlog_is_read_before_expiry(Layer::IdleStream);
}
