//! Simulates every client with one thread and one socket. A heartbeat datagram contains the
//! connection id.
//!
//! Only the client writes `sent`, and only the server writes `received`. [`TrafficCounters`]
//! publishes no other data, so all accesses are `Relaxed`.

use std::net::UdpSocket;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};
use std::{io, thread};

use crate::common::Lateness;
use crate::options::{BEATS_BEFORE_SILENCE, Options};

/// A socket buffer of the default size holds this many datagrams, so none is dropped.
const MAX_UNREAD_DATAGRAMS: u64 = 128;
const SLEEP_INTERVAL: Duration = Duration::from_micros(500);

#[derive(Default)]
pub struct TrafficCounters {
    pub sent: AtomicU64,
    pub received: AtomicU64,
    pub is_finished: AtomicBool,
}

impl TrafficCounters {
    pub fn unread_count(&self) -> u64 {
        self.sent.load(Relaxed).saturating_sub(self.received.load(Relaxed))
    }
}

/// Sends heartbeats, staggered over `options.interval`, until `is_finished` is set. Returns how
/// late they were sent.
pub fn run(
    socket: &UdpSocket,
    options: Options,
    traffic: &TrafficCounters,
) -> io::Result<Lateness> {
    let mut lag = Lateness::default();
    let start = Instant::now();
    for round in 0.. {
        for id in 0..options.connections {
            let offset = options.interval.mul_f64(id as f64 / options.connections as f64);
            let send_time = start + options.interval * round + offset;
            let Some(now) = wait_until_sendable(send_time, traffic) else { return Ok(lag) };
            if round < BEATS_BEFORE_SILENCE || !options.goes_silent(id) {
                socket.send(&id.to_le_bytes())?;
                traffic.sent.fetch_add(1, Relaxed);
                lag.record(send_time, now);
            }
        }
    }
    Ok(lag)
}

/// Waits until `send_time` has passed and fewer than `MAX_UNREAD_DATAGRAMS` are unread. Returns the
/// current time, or `None` if the run has finished.
fn wait_until_sendable(send_time: Instant, traffic: &TrafficCounters) -> Option<Instant> {
    while !traffic.is_finished.load(Relaxed) {
        let now = Instant::now();
        if now < send_time {
            thread::sleep(SLEEP_INTERVAL);
        } else if traffic.unread_count() >= MAX_UNREAD_DATAGRAMS {
            thread::sleep(SLEEP_INTERVAL / 10);
        } else {
            return Some(now);
        }
    }
    None
}
