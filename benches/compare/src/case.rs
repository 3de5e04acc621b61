//! The input ([`Case`]) and output ([`Sample`]) of a measuring process.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::aging;

/// How overdue a timer must be to count as lost.
pub const LOSS_TIMEOUT: Duration = Duration::from_secs(5);

/// One workload at one size.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Case {
    pub workload: String,
    pub timers: u32,
    pub threads: u32,
    pub tick: Duration,
    /// How long a throughput workload is timed for.
    pub window: Duration,
    /// Divides every wait by 20. The checks stay valid, but the measurements do not.
    pub quick: bool,
    /// Whether shardwheel's slots are [aged](aging) first.
    pub aged: bool,
}

impl Case {
    /// Returns the duration unchanged, or divided by 20 in a quick run.
    pub fn scale_duration(&self, full: Duration) -> Duration {
        if self.quick { full / 20 } else { full }
    }

    /// The time to [wait for page release](aging::wait_for_page_release), or `None` without aging.
    pub fn page_release_delay(&self) -> Option<Duration> {
        self.aged.then(|| self.scale_duration(aging::PAGE_RELEASE_DELAY))
    }

    /// Converts `duration` to ticks, rounding down.
    pub fn to_ticks(&self, duration: Duration) -> u64 {
        (duration.as_nanos() / self.tick.as_nanos()) as u64
    }

    /// Formats the timer and thread counts: "1M timers, 2 threads".
    pub fn format_parameters(&self) -> String {
        let timers = format!(
            "{} timer{}",
            format_count(self.timers),
            if self.timers == 1 { "" } else { "s" }
        );
        match self.threads {
            1 => timers,
            threads => format!("{timers}, {threads} threads"),
        }
    }
}

/// Formats `number` in command-line notation: "100", "10k" or "1M".
pub fn format_count(number: u32) -> String {
    match number {
        n if n % 1_000_000 == 0 => format!("{}M", n / 1_000_000),
        n if n % 1_000 == 0 => format!("{}k", n / 1_000),
        n => n.to_string(),
    }
}

/// The measurements from one process, by metric key.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sample {
    pub values: BTreeMap<String, f64>,
    /// The uncertainty of each value, for workloads that can estimate it from one run.
    #[serde(default)]
    pub noise: BTreeMap<String, f64>,
    pub faults: Faults,
}

impl Sample {
    pub fn new(faults: Faults) -> Self {
        Self { faults, ..Self::default() }
    }

    pub fn with_noise(mut self, metric: Metric, noise: f64) -> Self {
        self.noise.insert(metric.key.to_owned(), noise);
        self
    }

    pub fn with(mut self, metric: Metric, value: f64) -> Self {
        self.values.insert(metric.key.to_owned(), value);
        self
    }
}

/// A quantity that a workload reports. Lower is always better.
#[derive(Clone, Copy)]
pub struct Metric {
    pub key: &'static str,
    pub label: &'static str,
}

impl Metric {
    pub const fn new(key: &'static str, label: &'static str) -> Self {
        Self { key, label }
    }
}

/// Counts of timers that fired early, never fired, or fired more than once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Faults {
    pub early: u64,
    pub lost: u64,
    pub doubled: u64,
}

impl Faults {
    pub fn any(&self) -> bool {
        *self != Self::default()
    }
}

impl fmt::Display for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kinds = [(self.early, "early"), (self.lost, "lost"), (self.doubled, "doubled")];
        let nonzero = kinds.iter().filter(|(count, _)| *count > 0);
        let nonzero: Vec<_> = nonzero.map(|(count, kind)| format!("{count} {kind}")).collect();
        f.write_str(&nonzero.join(", "))
    }
}

#[cfg(test)]
impl Case {
    pub fn new_small() -> Self {
        Self {
            workload: "test".into(),
            timers: 1_000,
            threads: 1,
            tick: Duration::from_millis(1),
            window: Duration::from_millis(1),
            quick: true,
            aged: false,
        }
    }
}
