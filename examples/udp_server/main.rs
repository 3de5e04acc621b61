//! A UDP server with two mio workers, which find connections by id in one `TimerMap`.
//!
//! One worker stalls for longer than `TIMEOUT`, while its peers keep sending. The run fails unless
//! exactly the silent peers are closed.
//!
//! `cargo run --example udp_server --features map`

#[allow(dead_code, reason = "each example uses its own part")]
#[path = "../common/mod.rs"]
mod common;
mod worker;

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::process::ExitCode;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use common::print_row;
use shardwheel::Builder;
use worker::{ConnectionEntry, Connections, Worker};

const PEER_COUNT: u64 = 200;
const INTERVAL: Duration = Duration::from_millis(100);
const TIMEOUT: Duration = Duration::from_secs(1);
const STALL_AFTER: Duration = Duration::from_millis(500);
const STALL_DURATION: Duration = Duration::from_secs(2);
const MAX_RUN_TIME: Duration = Duration::from_secs(60);

fn goes_silent(id: u64) -> bool {
    id.is_multiple_of(5)
}

fn main() -> io::Result<ExitCode> {
    let (connections, shards) = Connections::build(Builder::new().shards(2).max_timers(10_000))?;
    let (closed_sender, closed_receiver) = mpsc::channel();
    let (resume_sender, resume_receiver) = mpsc::channel();
    let (mut addresses, mut workers, mut stall) = (Vec::new(), Vec::new(), Some(resume_sender));
    for shard in shards {
        let worker = Worker::bind(connections.clone(), shard, TIMEOUT)?;
        addresses.push(worker.address()?);
        let (closed_sender, mut stall, start) =
            (closed_sender.clone(), stall.take(), Instant::now());
        workers.push(thread::spawn(move || {
            worker.run(&closed_sender, || {
                if let Some(resume_sender) = stall.take_if(|_| start.elapsed() > STALL_AFTER) {
                    thread::sleep(STALL_DURATION);
                    _ = resume_sender.send(Instant::now());
                }
            })
        }));
    }

    let (mut closed_entries, stalled) =
        simulate_peers(&addresses, &closed_receiver, &resume_receiver)?;
    connections.stop();
    let (mut served_count, mut open_entries) = (0, Vec::new());
    for worker in workers {
        let (packets, entries) = worker.join().expect("a worker panicked")?;
        served_count += packets;
        open_entries.extend(entries);
    }
    closed_entries.extend(closed_receiver.try_iter());

    let live_closed = closed_entries.iter().filter(|(id, _)| !goes_silent(*id)).count();
    let silent_open = open_entries.iter().filter(|(id, _)| goes_silent(*id)).count();
    let recorded_count: u64 = closed_entries
        .iter()
        .chain(&open_entries)
        .map(|(_, peer)| peer.packets.load(Relaxed))
        .sum();
    print_row(
        "connections",
        format_args!("{} of {PEER_COUNT} peers", closed_entries.len() + open_entries.len()),
    );
    print_row(
        "packets",
        format_args!("{served_count} served, {recorded_count} counted by connections"),
    );
    print_row(
        "stall",
        format_args!("{STALL_DURATION:?} in one worker, with a timeout of {TIMEOUT:?}"),
    );
    print_row("closed", closed_entries.len());
    print_row("live peers closed", live_closed);
    print_row("silent peers left open", silent_open);

    let counts_match = (closed_entries.len() + open_entries.len()) as u64 == PEER_COUNT
        && recorded_count == served_count;
    let passed = stalled && counts_match && live_closed + silent_open == 0;
    print_row("result", if passed { "ok" } else { "FAILED" });
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Sends the peers' packets until `TIMEOUT` has passed since the stall and the silent peers are
/// closed. Returns the closed connections, and whether the stall occurred.
fn simulate_peers(
    workers: &[SocketAddr],
    closed_receiver: &Receiver<ConnectionEntry>,
    resume_receiver: &Receiver<Instant>,
) -> io::Result<(Vec<ConnectionEntry>, bool)> {
    let (socket, start) = (UdpSocket::bind("127.0.0.1:0")?, Instant::now());
    let silent = (0..PEER_COUNT).filter(|&id| goes_silent(id)).count();
    let (mut closed_entries, mut resumed_at) = (Vec::new(), None);
    for round in 0.. {
        for id in (0..PEER_COUNT).filter(|&id| round < 2 || !goes_silent(id)) {
            // After its first packet, each peer moves to the other worker, as on a change of address.
            let worker = (id as usize + usize::from(round > 0)) % workers.len();
            socket.send_to(&id.to_be_bytes(), workers[worker])?;
        }
        thread::sleep(INTERVAL);
        closed_entries.extend(closed_receiver.try_iter());
        resumed_at = resumed_at.or(resume_receiver.try_recv().ok());
        let is_past_stall_timeout = resumed_at.is_some_and(|at| at.elapsed() > TIMEOUT);
        if is_past_stall_timeout && closed_entries.len() >= silent || start.elapsed() > MAX_RUN_TIME
        {
            break;
        }
    }
    Ok((closed_entries, resumed_at.is_some()))
}
