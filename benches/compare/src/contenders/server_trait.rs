//! The interface that a contender in a [server workload](crate::server) implements.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

#[derive(Clone, Copy)]
pub struct ServerConfig {
    pub connections: u32,
    pub workers: u32,
    pub timeout: Duration,
    pub aged: bool,
}

/// A server under test. A connection's timer starts with its first message.
pub trait Server {
    /// Opens the connections.
    fn connect(&mut self);
    /// Handles a message on each of these connections, and any timers that are due.
    fn serve(&mut self, ids: &Arc<[u32]>);
    fn expiry_counts(&self) -> &ExpiryCounts;
    /// The messages that were sent and never handled.
    fn count_unread(&self) -> u64 {
        0
    }
}

/// A server's constructor, and its expected time per message with many connections. The expected
/// costs determine the message rate and the timeout.
#[derive(Clone, Copy)]
pub struct ServerSpec {
    pub start: fn(ServerConfig) -> Box<dyn Server>,
    pub expected_message_cost: Duration,
}

/// Counts the connections that timed out.
#[derive(Default)]
pub struct ExpiryCounts {
    pub total: AtomicU64,
    pub early: AtomicU64,
}

impl ExpiryCounts {
    /// Counts an expiry at the current time. `last_message` comes from [`to_timestamp`].
    #[cold]
    pub fn record(&self, last_message: u64, timeout: Duration) {
        let is_early = Duration::from_nanos(to_timestamp(Instant::now()) - last_message) < timeout;
        self.early.fetch_add(is_early.into(), Relaxed);
        self.total.fetch_add(1, Relaxed);
    }
}

/// Converts `time` to nanoseconds since a fixed origin. The result is never zero.
#[inline]
pub fn to_timestamp(time: Instant) -> u64 {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(|| Instant::now() - Duration::from_secs(1));
    (time - *ORIGIN).as_nanos() as u64
}
