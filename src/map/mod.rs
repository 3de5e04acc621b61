//! [`TimerMap`]: entries that expire, looked up by your own key from any thread.
//!
//! [The guide](crate::guide::by_key) shows it as a session table, a cache and a lease table.

mod engine;
mod load;
mod table;
mod timer_map;

pub use engine::{MapEngine, MapShard};
pub use timer_map::TimerMap;
