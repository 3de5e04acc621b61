//! Timeouts for mio event loops: [`IdleReaper`] for one loop, and `poll` for the shards of an engine.

mod poll;
mod reaper;
mod token_map;
mod token_timeouts;

pub(crate) use poll::poll_shard;
pub use reaper::{IdleEvent, IdleReaper};
