//! A tokio gateway with one task per connection, and a load generator that checks it.
//!
//! Each client chooses its keep-alive, and one that reconnects takes over from its old connection.
//! The gateway's workers are stalled for longer than any timeout, and only the silent clients may
//! be closed. `server.rs` is the part to copy, and `metrics.rs` serves the engine's statistics.
//!
//! ```text
//! cargo run --release --example gateway -- --clients 2000
//! ```

#[expect(dead_code, reason = "this example prints only rows")]
#[path = "../../common/mod.rs"]
mod common;
mod demo;
mod load_generator;
mod metrics;
mod server;

use std::io;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, value_parser};
use common::print_row;
use demo::{Gateway, run_clients};

/// Runs a gateway on loopback, stalls it, and checks that it closes only the clients it should.
#[derive(Parser)]
#[command(name = "gateway")]
struct Options {
    /// How many clients connect
    #[arg(long, default_value_t = 1_000, value_parser = value_parser!(u64).range(1..=20_000))]
    clients: u64,
    /// The shortest keep-alive that a client chooses, in milliseconds. The run takes 15 times this
    #[arg(long, default_value_t = 500, value_parser = value_parser!(u64).range(50..=60_000))]
    keep_alive_ms: u64,
}

fn main() -> ExitCode {
    let failures = run(&Options::parse()).unwrap_or_else(|error| vec![error.to_string()]);
    failures.iter().take(10).for_each(|failure| eprintln!("error: {failure}"));
    if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn run(options: &Options) -> io::Result<Vec<String>> {
    // Both ends of each connection are in this process, and some clients have two connections.
    let required_descriptors = 3 * options.clients + 64;
    let descriptor_limit = rlimit::increase_nofile_limit(required_descriptors)?;
    if descriptor_limit < required_descriptors {
        let message = format!(
            "--clients needs {required_descriptors} file descriptors, but the limit is {descriptor_limit}"
        );
        return Err(io::Error::other(message));
    }

    let gateway = Gateway::start()?;
    eprintln!("statistics: http://{}/metrics", gateway.metrics_address);
    let keep_alive = Duration::from_millis(options.keep_alive_ms);
    let mut report = run_clients(&gateway, options.clients, keep_alive)?;
    let counts = gateway.stop()?;
    report.check_counts(&counts);

    print_row("clients", options.clients);
    print_row("closed as dead", format!("{} ({} were silent)", counts.dead, report.silent));
    print_row("taken over", format!("{} ({} reconnected)", counts.taken_over, report.reconnecting));
    print_row("failures", report.failures.len());
    Ok(report.failures)
}
