mod builder;
mod clock;
mod completion;
mod counts;
mod idle;
mod keys;
mod memory;
mod overload;
mod routing;
mod shutdown;
mod stats;
mod timing;
mod user_code;
mod wakeups;

use shardwheel::{Builder, ManualClock};

/// Settings for an engine with `shards` shards, and the clock that it will run on.
fn manual_clock_builder(shards: usize) -> (Builder, ManualClock) {
    let clock = ManualClock::new();
    (Builder::new().shards(shards).clock(clock.clone()), clock)
}
