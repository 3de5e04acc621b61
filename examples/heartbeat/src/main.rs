//! Heartbeat timeouts for a million UDP connections, checked from end to end.
//!
//! `cargo run --release --example heartbeat`; add `-- --help` for the flags. The use of the library
//! is all in `server.rs`.

mod client;
#[path = "../../common/mod.rs"]
mod common;
mod options;
mod server;

use std::net::{Ipv4Addr, UdpSocket};
use std::process::ExitCode;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{io, thread};

use client::TrafficCounters;
use common::{print_progress, print_row};
use cpu_time::{ProcessTime, ThreadTime};
use options::Options;
use server::Server;

/// How long the server reads its socket between checks for dead connections.
const READ_SLICE: Duration = Duration::from_millis(50);
const PROGRESS_LINES: u32 = 15;

/// The peak memory use during the run, in bytes.
#[derive(Default)]
struct PeakMemory {
    /// As reported by `Stats::bytes`.
    reported: usize,
    /// The growth of resident memory since `Server::connections` was allocated.
    resident: usize,
}

fn main() -> ExitCode {
    match run(Options::from_command_line()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: Options) -> io::Result<()> {
    let (server_socket, client_socket) = create_socket_pair()?;
    let mut server = Server::new(server_socket, options)?;
    let Options { connections, interval, timeout, .. } = options;
    let (silent, shards) = (options.silent_count(), server.stats().shards.len());
    eprintln!(
        "{connections} connections on {shards} shards, a heartbeat every {interval:?}, \
         closed after {timeout:?} of silence; {silent} will go silent"
    );

    let traffic = TrafficCounters::default();
    let start = Instant::now();
    let (memory, (lag, client_cpu)) = thread::scope(|scope| {
        let client = scope.spawn(|| {
            let lag = client::run(&client_socket, options, &traffic);
            traffic.is_finished.store(true, Relaxed);
            (lag, ThreadTime::now().as_duration())
        });
        let memory = serve_until_finished(&mut server, options, &traffic);
        traffic.is_finished.store(true, Relaxed);
        (memory, client.join().expect("the client thread panicked"))
    });
    let (memory, lag) = (memory?, lag?);
    // Read the remaining datagrams. Deaths are ignored from here on, as the client has stopped.
    server.read_heartbeats(READ_SLICE * 4, &traffic)?;

    // The only threads are this one, the client's and the engine's.
    let server_cpu = ThreadTime::now().as_duration();
    let process_cpu = ProcessTime::now().as_duration();
    let engine_cpu = process_cpu.saturating_sub(server_cpu + client_cpu);
    let percent_of = |total| 100.0 * engine_cpu.div_duration_f64(total);
    let (core_percent, process_percent) = (percent_of(start.elapsed()), percent_of(process_cpu));
    let [reported, resident] =
        [memory.reported, memory.resident].map(|bytes| bytes as f64 / connections as f64);
    let closed = &server.closed;

    print_row("datagrams sent", traffic.sent.load(Relaxed));
    print_row("datagrams received", traffic.received.load(Relaxed));
    print_row("client's lag", lag);
    print_row("silent connections found", format!("{} of {silent}", closed.silent));
    print_row("live ones wrongly closed", closed.false_positives);
    print_row("closed early", closed.lateness.early_count());
    print_row("lateness", &closed.lateness);
    print_row("bytes per connection", format!("{reported:.1} by stats(), {resident:.1} resident"));
    print_row(
        "engine CPU",
        format!("{core_percent:.2}% of one core, {process_percent:.1}% of the process"),
    );

    let failures = [
        (traffic.unread_count(), "datagrams were lost"),
        (closed.false_positives, "live connections were closed (is the client's lag too long?)"),
        (silent - closed.silent, "silent connections were not found"),
        (closed.lateness.early_count(), "connections were closed early"),
    ];
    match failures.into_iter().find(|&(count, _)| count > 0) {
        Some((count, description)) => Err(io::Error::other(format!("{count} {description}"))),
        None => Ok(()),
    }
}

/// Returns the server's and the client's loopback sockets, connected to each other.
fn create_socket_pair() -> io::Result<(mio::net::UdpSocket, UdpSocket)> {
    let any_port = (Ipv4Addr::LOCALHOST, 0).into();
    let (server, client) = (mio::net::UdpSocket::bind(any_port)?, UdpSocket::bind(any_port)?);
    server.connect(client.local_addr()?)?;
    client.connect(server.local_addr()?)?;
    Ok((server, client))
}

/// Serves for `options.run_time()`. If silent connections are still open, continues for up to
/// `options.timeout` plus one second.
fn serve_until_finished(
    server: &mut Server,
    options: Options,
    traffic: &TrafficCounters,
) -> io::Result<PeakMemory> {
    let (planned_run_time, resident_before) = (options.run_time(), read_resident_bytes()?);
    let max_run_time = planned_run_time + options.timeout + Duration::from_secs(1);
    let mut memory = PeakMemory::default();
    // Each slice adds at most `2 * READ_SLICE`, so that a process stall does not shorten the run.
    let (mut served_time, mut last_progress_time) = (Duration::ZERO, Duration::ZERO);
    while served_time < max_run_time && !traffic.is_finished.load(Relaxed) {
        let slice_start = Instant::now();
        server.read_heartbeats(READ_SLICE, traffic)?;
        server.close_dead_connections();
        served_time += slice_start.elapsed().min(READ_SLICE * 2);
        if served_time >= last_progress_time + planned_run_time / PROGRESS_LINES {
            last_progress_time += planned_run_time / PROGRESS_LINES;
            let stats = server.stats();
            memory.reported = memory.reported.max(stats.bytes());
            memory.resident =
                memory.resident.max(read_resident_bytes()?.saturating_sub(resident_before));
            let (watched, received) = (stats.pending(), traffic.received.load(Relaxed));
            let closed = server.closed.silent + server.closed.false_positives;
            let message = format!("{watched} watched, {received} heartbeats, {closed} closed");
            print_progress(served_time, planned_run_time, message);
        }
        if served_time >= planned_run_time && server.closed.silent == options.silent_count() {
            break;
        }
    }
    Ok(memory)
}

fn read_resident_bytes() -> io::Result<usize> {
    let usage = memory_stats::memory_stats().map(|usage| usage.physical_mem);
    usage.ok_or_else(|| io::Error::other("could not read this process's memory use"))
}
