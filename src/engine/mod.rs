//! What every layer builds on: the settings, the [`Layer`] trait, and the two kinds of shard owner.
//!
//! A *layer* is an API on top of the lock-free `shard` module, such as `Heartbeats`. Its shards are
//! owned by the user's loops, each through an [`Owner`], or by the [`Threads`] of an engine.

mod builder;
mod layer;
#[cfg(feature = "tokio")]
mod runtime;
mod threads;

pub use builder::Builder;
pub(crate) use layer::{Layer, Owner, collect_with_capacity, handle_methods, shard_methods};
#[cfg(feature = "tokio")]
pub(crate) use runtime::current_runtime;
pub(crate) use threads::Threads;
