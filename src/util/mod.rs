//! Building blocks that know nothing of wheels or engines: time, clocks, pages and panics.

mod clock;
#[cfg(any(feature = "map", feature = "mio"))]
#[cfg_attr(not(feature = "map"), allow(dead_code))]
mod compact_table;
mod manual_clock;
mod missed_tick;
pub(crate) mod page;
mod stopwatch;
mod tick_scale;
mod units;
mod user_code;

pub(crate) use clock::Clock;
#[cfg(any(feature = "map", feature = "mio"))]
pub(crate) use compact_table::CompactTable;
pub use manual_clock::ManualClock;
pub(crate) use manual_clock::{ClockListener, Participant};
pub use missed_tick::MissedTickBehavior;
pub(crate) use missed_tick::missed_tick_tolerance;
pub use tick_scale::after;
pub(crate) use tick_scale::{DEFAULT_TICK, InstantCache, TickScale};
pub(crate) use units::{Nanos, Tick};
pub(crate) use user_code::{catch_panic, drop_all, is_engine_thread, set_engine_thread};
