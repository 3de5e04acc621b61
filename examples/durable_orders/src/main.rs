//! Timers of hours to years that survive `kill -9`: an unpaid order is cancelled at its deadline.
//!
//! SQLite stores every order (`store.rs`), and a periodic loader schedules timers for those that
//! are due soon (`service.rs`). Kill the process at any time, and restart it:
//!
//! ```text
//! cargo run --example durable_orders -- orders.db
//! place 1 30s
//! place 2 1year
//! pay 2
//! status
//! ```
//!
//! To see that memory use depends on `--window`, and not on the number of orders:
//!
//! ```text
//! echo status | cargo run --example durable_orders -- million.db --fill 1000000
//! ```

mod commands;
mod service;
mod store;

use std::path::PathBuf;
use std::time::Duration;
use std::{io, thread};

use clap::Parser;
use humantime::parse_duration;
use service::{OrderService, exit_on_error, unix_millis_after};
use shardwheel::{Builder, Scheduler};
use store::{Result, Store};

const MONTH: Duration = Duration::from_hours(30 * 24);

/// Cancels unpaid orders on time. Reads "place ID TIME", "pay ID" and "status" from standard input.
#[derive(Parser)]
struct Options {
    /// The SQLite database. It is created if it does not exist.
    database: PathBuf,
    /// Only orders that are due within this duration have timers.
    #[arg(long, default_value = "1min", value_parser = parse_duration)]
    window: Duration,
    /// Insert this many orders at startup, due over the next 30 days.
    #[arg(long, default_value_t = 0)]
    fill: u32,
    /// How long to keep running after the input ends.
    #[arg(long, default_value = "0s", value_parser = parse_duration)]
    run_for: Duration,
}

fn main() {
    exit_on_error(run(Options::parse()));
}

fn run(Options { database, window, fill, run_for }: Options) -> Result<()> {
    let mut store = Store::open(&database)?;
    let engine = Scheduler::spawn(Builder::new().shards(1))?;
    store.insert_sample_orders(
        fill,
        unix_millis_after(engine.scheduler(), Duration::ZERO)?,
        MONTH.as_millis() as _,
    )?;
    let service = OrderService::open(store, engine.scheduler(), window)?;
    commands::serve_commands(&service, io::stdin().lock())?;
    thread::sleep(run_for);
    Ok(())
}
