//! `Scheduler`, through the public API.

#[cfg(feature = "tokio")]
mod async_jobs;
mod calendar;
mod cancel_and_wait;
mod contention;
mod executor;
mod fixture;
mod jobs;
mod lateness;
mod memory;
mod model;
mod order;
mod run_now;
#[path = "../support/mod.rs"]
mod support;
mod wall_clock;
