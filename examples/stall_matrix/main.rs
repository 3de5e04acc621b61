//! Measures every idle timeout on loopback sockets, under CPU load and stalls.
//!
//! ```sh
//! cargo run --all-features --example stall_matrix -- --rounds 50
//! ```
//!
//! Each cell of the matrix is one server with live and silent peers. The exit code is 1 if a live
//! peer expires, if any peer expires early, or if a silent peer is never reported.

mod cell;
mod event_log;
mod load;
mod mio_host;
mod mio_timeouts;
mod report;
mod sender;
mod server;
mod tokio_host;

use std::io;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;

use crate::cell::Cell;
use crate::load::Load;
use crate::report::Report;
use crate::server::Host;

/// The idle timeout of every peer.
const TIMEOUT: Duration = Duration::from_millis(200);

/// Measures false expiries and lateness of every idle timeout, under CPU load and stalls.
#[derive(Parser)]
struct Options {
    /// Rounds for each cell. A round adds silent peers and, in a cell with stalls, one stall.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..=500))]
    rounds: u32,
    /// Seeds the lengths and phases of the stalls.
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

fn main() -> io::Result<ExitCode> {
    let options = Options::parse();
    rlimit::increase_nofile_limit(20_000)?;
    let mut rng = fastrand::Rng::with_seed(options.seed);
    let mut report = Report::default();
    for host in Host::ALL {
        for has_stalls in [false, true] {
            for load in Load::ALL {
                let cell = Cell { host, load, has_stalls };
                eprintln!("{host}, {}", cell.describe_conditions());
                report.add_cell(cell, &cell.run(options.rounds, &mut rng)?);
            }
        }
    }
    print!("{report}");
    Ok(if report.has_failures() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
