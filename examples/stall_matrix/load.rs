//! The CPU load of a reading thread.

use std::hint::spin_loop;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

const SLICE: Duration = Duration::from_millis(1);
/// Long enough that the idle part at 90% exceeds the 1 ms resolution of a poll's timeout.
const PERIOD: Duration = Duration::from_millis(20);

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

/// A duty cycle: a thread spins for the first `percent` of each `PERIOD` of wall time.
#[derive(Clone, Copy)]
pub struct Load {
    pub percent: u32,
}

impl Load {
    pub const ALL: [Self; 3] = [Self { percent: 50 }, Self { percent: 90 }, Self { percent: 100 }];

    /// Spins for one `SLICE` and returns zero, or returns the idle time before the next slice.
    pub fn run_slice(self) -> Duration {
        let phase = Duration::from_nanos_u128(EPOCH.elapsed().as_nanos() % PERIOD.as_nanos());
        if phase >= PERIOD * self.percent / 100 {
            return PERIOD - phase;
        }
        let start = Instant::now();
        while start.elapsed() < SLICE {
            spin_loop();
        }
        Duration::ZERO
    }
}
