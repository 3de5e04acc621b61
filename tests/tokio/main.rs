//! `shardwheel::tokio` and `Keepalive`, through their public API.

#![cfg(feature = "tokio")]

mod delay_queue;
mod idle_stream;
mod keepalive;
mod paused;
mod runtime;
mod stalls;
#[path = "../support/mod.rs"]
mod support;
#[cfg(feature = "tower")]
mod tower;

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use shardwheel::time::Engine;
use shardwheel::{Builder, ManualClock};

/// An engine of one shard on a manual clock.
fn spawn_manual() -> (Engine, ManualClock) {
    let clock = ManualClock::new();
    (Engine::spawn(Builder::new().shards(1).clock(clock.clone())).unwrap(), clock)
}

/// Polls `future` up to 8 times, to allow for yields. Returns `None` if it stays pending.
fn poll_without_waiting<F: Future>(future: F) -> Option<F::Output> {
    let mut future = pin!(future);
    (0..8).find_map(|_| match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    })
}
