//! The core's guarantees, through the public API. `tests/README.md` maps each guarantee to its
//! tests.
//!
//! Tests under `manual::` control the clock and are deterministic. Tests under `real::` race
//! threads or read the real clock: they check "never early" exactly, and tolerate lateness.

mod allocation;
mod manual;
mod model;
mod real;
#[path = "../support/mod.rs"]
mod support;

use std::sync::mpsc::{self, Receiver};

use shardwheel::{Builder, Engine, Timer};

/// Spawns an engine whose handler sends each fired timer to the returned channel.
fn spawn_forwarding_engine<T: Send + 'static>(builder: Builder) -> (Engine<T>, Receiver<Timer<T>>) {
    let (sender, fired) = mpsc::channel();
    let engine = builder.spawn(move |_, timer| drop(sender.send(timer)));
    (engine.unwrap(), fired)
}
