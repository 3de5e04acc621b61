//! Report output for the self-checking examples: progress on stderr, then a table on stdout.

use std::fmt::{self, Display};
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

/// A histogram of how long after their deadlines events occurred. Displays as one line of
/// percentiles.
pub struct Lateness {
    nanos: Histogram<u64>,
    early_count: u64,
}

impl Lateness {
    /// Records `event_time - deadline`, or counts the event as early if that is negative.
    pub fn record(&mut self, deadline: Instant, event_time: Instant) {
        match event_time.checked_duration_since(deadline) {
            Some(lateness) => self.nanos.saturating_record(lateness.as_nanos() as u64),
            None => self.early_count += 1,
        }
    }

    /// The number of events that occurred before their deadline. The percentiles exclude them.
    pub fn early_count(&self) -> u64 {
        self.early_count
    }
}

impl Default for Lateness {
    fn default() -> Self {
        let nanos = Histogram::new_with_max(u64::MAX, 3).expect("the histogram bounds are valid");
        Self { nanos, early_count: 0 }
    }
}

impl Display for Lateness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.nanos.is_empty() {
            return f.write_str("no samples");
        }
        let millis = |percent| self.nanos.value_at_percentile(percent) as f64 / 1e6;
        for percent in [50.0, 99.0, 99.9] {
            write!(f, "p{percent} {:.2} ms, ", millis(percent))?;
        }
        write!(f, "max {:.2} ms", millis(100.0))
    }
}

/// Prints one row of the final report.
pub fn print_row(label: &str, value: impl Display) {
    println!("{label:<26}{value}");
}

/// Prints a progress line with the `elapsed` time and the run's expected `total` duration.
pub fn print_progress(elapsed: Duration, total: Duration, message: impl Display) {
    eprintln!("[{:>5.1} s of {:.1}] {message}", elapsed.as_secs_f64(), total.as_secs_f64());
}
