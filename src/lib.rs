//! A lock-free, sharded timer engine for servers with very many connections.
//!
//! Most timeouts never fire: each message postpones one, and each reply cancels one. Here both
//! operations are lock-free, from any thread. Each CPU core owns one shard of the timers, and
//! sleeps until one is due.
//!
//! ```
//! use std::{sync::mpsc, time::Duration};
//!
//! let (sender, timed_out) = mpsc::channel();
//! let engine = shardwheel::Builder::new().spawn(move |_, timer| _ = sender.send(timer.value))?;
//! let timers = engine.timers();
//!
//! let answered = timers.schedule(1, Duration::from_secs(30), "request 1")?;
//! timers.schedule(2, Duration::from_millis(5), "request 2")?;
//!
//! assert_eq!(timers.cancel(answered), Some("request 1"));
//! assert_eq!(timed_out.recv(), Ok("request 2"));
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! # What holds for every timer
//!
//! - It never fires early. It fires within one tick, 1 ms by default, if its owner runs on time.
//! - It ends exactly once: it fires, is cancelled, or is returned by a shutdown.
//! - After it ends, calls with its [`Key`] return `false` or `None`, even if the slot is reused.
//! - Memory use is proportional to the pending timers, and is returned to the operating system
//!   after a spike.
//! - A panic in a handler loses no other timer.
//!
//! [The contract](guide::guarantees) has the rest, and the limits.
//!
//! # Where to start
//!
//! | For | Use |
//! |---|---|
//! | `sleep`, `timeout` and `interval`, under tokio or any executor | [`time`]; `tokio::time` has tokio's exact signatures |
//! | A connection's heartbeat, in its own task | [`time::Keepalive`], `tokio::IdleStream` |
//! | Pinging silent peers and closing dead ones, from any thread | [`Heartbeats`] |
//! | Timeouts found by your own key; an expiring cache | `map::TimerMap` |
//! | Idle connections in one mio loop | `IdleReaper` |
//! | Timeouts from any thread, fired by threads of the engine | [`Builder::spawn`], [`Timers`] |
//! | The same, fired in your own event loops | [`Builder::build`], [`Shard`] |
//! | Closures: delayed, repeating, or at a time of day | [`Scheduler`] |
//! | One thread and no clock, as in a cache or a simulation | [`Wheel`] |
//! | Tests that control the time | [`ManualClock`] |
//!
//! [`guide`] has a page on each, and one on [operating](guide::operating) an engine.
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `tokio` (default) | Timers that a tokio runtime drives, and the `tokio` module |
//! | `mio` (default) | `IdleReaper`, and `poll` on each kind of shard |
//! | `map` | The `map` module |
//! | `tower` | `tokio::TimeoutLayer` |
//! | `hyper` | `hyper::rt::Timer` for [`time::Handle`] |

#![deny(unsafe_code)]

mod engine;
mod error;
#[cfg(any(doc, doctest))]
pub mod guide;
mod heartbeats;
mod key;
#[cfg(feature = "map")]
pub mod map;
#[cfg(feature = "mio")]
mod net;
mod policy;
mod route;
mod scheduler;
mod shard;
mod stall;
mod sys;
pub mod time;
mod timers;
#[cfg(feature = "tokio")]
pub mod tokio;
mod util;
mod wheel;

pub use engine::Builder;
pub use error::{BuildError, Reason, ScheduleError};
pub use heartbeats::{HeartbeatEngine, HeartbeatShard, Heartbeats, Liveness, Watch};
pub use key::{Key, ShardId, Timer};
#[cfg(feature = "mio")]
pub use net::{IdleEvent, IdleReaper};
pub use policy::Policy;
pub use route::Route;
pub use scheduler::{Job, Repeat, Scheduler, SchedulerEngine};
#[cfg(shardwheel_loom)]
pub use shard::models;
pub use shard::{Lateness, ShardStats, Stats};
pub use stall::Reader;
pub use timers::{CancelOnDrop, Engine, Shard, Timers};
pub use util::{ManualClock, MissedTickBehavior, after};
pub use wheel::{Wheel, WheelIntoIter, WheelIter};
