//! Liveness for connections: a watch is one timer, and a beat is a reset.
//!
//! A beat, a ping, a death and a change of policy each take one CAS on the timer's state, which
//! decides every race between them. [`record`] says what a watch stores, and how that is read safely.

mod engine;
mod handle;
mod record;

pub use engine::{HeartbeatEngine, HeartbeatShard};
pub use handle::{Heartbeats, Liveness, Watch};
