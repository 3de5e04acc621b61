//! The policy that defers idle timeouts while their reader is stalled, and all its constants.
//!
//! `docs/stalls.md` states the rule for users. A *reader* is a thread or a runtime worker that reads
//! from peers and reports their activity. Its *watermark* is the time up to which it has read all
//! input. A due timeout is deferred while a reader's watermark is before the deadline, or the reader
//! is recovering from a stall, until that reader has run for one more timeout.
//!
//! | Type | Role |
//! |---|---|
//! | `StallDetector` | Turns one reader's poll times into running time and recovery time |
//! | `DeferredQueue` | Holds the deferred timers of one wheel |
//! | `PollCycle` | Derives the watermark of a mio loop from its batches |
//! | [`Reader`], `runtime` | Publish the activity of a plain thread, and of tokio's workers |
//! | `StallRule` | Decides whether to defer a timeout, by sampling the engine's [`Readers`] |
//! | [`StallMonitor`] | Applies that decision to one shard of a layer |
//! | [`TaskDetector`] | Applies the rule to timeouts that a task polls |
//!
//! Readers only publish timestamps. All decisions are made when a timeout is due, so reporting
//! activity costs nothing extra.

mod constants;
mod detector;
mod monitor;
#[cfg_attr(not(feature = "mio"), allow(dead_code))]
mod poll_cycle;
mod queue;
mod reader;
mod registry;
mod rule;
#[cfg(feature = "tokio")]
mod runtime;

pub(crate) use detector::TaskDetector;
pub(crate) use monitor::StallMonitor;
pub(crate) use queue::{compress_timeout, decompress_timeout};
pub use reader::Reader;
pub(crate) use registry::Readers;
#[cfg(feature = "mio")]
pub(crate) use {poll_cycle::PollCycle, queue::DeferredQueue, rule::StallRule};
