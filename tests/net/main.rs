//! `IdleReaper` and `Shard::poll`: on given times, and on real loopback sockets.

#![cfg(feature = "mio")]

mod deferral;
mod example;
mod fixture;
mod memory;
mod model;
mod poll_timeout;
#[path = "../../examples/idle_reaper/server.rs"]
mod server;
mod shards;
mod sockets;
#[path = "../support/mod.rs"]
mod support;
#[path = "../../examples/idle_reaper/worker.rs"]
mod worker;

use std::time::Duration;

use support::{HOUR, YEAR, ms};

/// The lateness that a real-clock test tolerates, given that other tests load the machine.
const MAX_LATENESS: Duration = Duration::from_secs(5);
