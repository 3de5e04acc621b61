//! A multi-worker TCP echo server that closes idle connections.
//!
//! ```text
//! cargo run --release --example idle_reaper              # then: nc 127.0.0.1 7878
//! cargo run --release --example idle_reaper -- --demo    # a self-test with real connections
//! ```

#[path = "../common/mod.rs"]
mod common;
mod demo;
mod load_generator;
mod server;
mod worker;

use std::error::Error;
use std::net::{Ipv4Addr, SocketAddr};
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use shardwheel::Builder;

use server::Server;

/// A TCP echo server that closes idle connections.
#[derive(Parser)]
struct Options {
    /// Where to listen.
    #[arg(long, default_value = "127.0.0.1:7878", conflicts_with = "demo")]
    listen: SocketAddr,
    /// How long a connection may be idle.
    #[arg(long, default_value = "5s", value_parser = humantime::parse_duration)]
    limit: Duration,
    /// How many event loops to run [default: one for each core].
    #[arg(long)]
    workers: Option<usize>,
    /// Connect to this server over loopback, leave some connections silent, and report.
    #[arg(long)]
    demo: bool,
    /// How many connections the demo opens [default: as many as the descriptor limit allows].
    #[arg(long, requires = "demo")]
    connections: Option<usize>,
}

fn main() -> ExitCode {
    run(&Options::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

fn run(options: &Options) -> Result<ExitCode, Box<dyn Error>> {
    let descriptor_limit = rlimit::increase_nofile_limit(u64::MAX)?;
    let builder =
        options.workers.into_iter().fold(Builder::new().pin_threads(true), Builder::shards);
    let address = if options.demo { (Ipv4Addr::LOCALHOST, 0).into() } else { options.listen };
    let server = Server::bind(address, builder, options.limit)?;
    let stop_handle = server.stop_handle();
    ctrlc::set_handler(move || stop_handle.stop())?;
    if options.demo {
        return demo::run(server, options.limit, options.connections, descriptor_limit);
    }
    eprintln!("echoing on {}; the idle limit is {:?}", server.address()?, options.limit);
    let counts = server.run()?;
    common::print_row("accepted", counts.accepted);
    common::print_row("closed as idle", counts.reaped);
    Ok(ExitCode::SUCCESS)
}
