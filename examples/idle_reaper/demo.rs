//! Runs the server against as many loopback clients as the file descriptor limit allows.

use std::error::Error;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use crate::common::print_row;
use crate::load_generator::LoadGenerator;
use crate::server::Server;

/// For the standard streams, the listener, and each loop's poll and waker.
const RESERVED_DESCRIPTORS: usize = 64;
/// Each connection needs an ephemeral port, and Linux has 28,232 by default.
const MAX_DEFAULT_CONNECTIONS: usize = 28_000;
const MAX_IDLE_TIMEOUT: Duration = Duration::from_hours(1);

pub fn run(
    server: Server,
    idle_timeout: Duration,
    connections: Option<usize>,
    descriptor_limit: u64,
) -> Result<ExitCode, Box<dyn Error>> {
    let (workers, stop_handle) = (server.worker_count(), server.stop_handle());
    let reserved = RESERVED_DESCRIPTORS.max(2 * workers + 16);
    let max_connections =
        usize::try_from(descriptor_limit).unwrap_or(usize::MAX).saturating_sub(reserved) / 2;
    let count = connections.unwrap_or(max_connections.min(MAX_DEFAULT_CONNECTIONS));
    if !(1..=max_connections).contains(&count) {
        let reason = format!(
            "with {descriptor_limit} descriptors, --connections must be 1 to {max_connections}"
        );
        return Err(reason.into());
    }
    if idle_timeout.is_zero() || idle_timeout > MAX_IDLE_TIMEOUT {
        return Err("the demo needs a --limit above 0s and at most 1h".into());
    }

    let mut load_generator = LoadGenerator::new(server.address()?, count, idle_timeout)?;
    let server_thread = thread::spawn(|| server.run());
    let finished = load_generator.run(|| stop_handle.is_stopped());
    stop_handle.stop();
    server_thread.join().expect("the server panicked")?;
    if !finished? {
        return Err("interrupted".into());
    }
    print_row("workers", workers);
    Ok(if load_generator.print_report() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
