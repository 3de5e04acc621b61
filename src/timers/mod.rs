//! Plain timers that carry a value: the handle, and the two ways to fire them.

mod engine;
mod handle;
mod shard;

pub use engine::Engine;
pub use handle::{CancelOnDrop, Timers};
pub use shard::Shard;
