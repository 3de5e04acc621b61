//! The command-line options, and the values derived from them.

use std::time::Duration;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, value_parser};

/// The number of heartbeats that a silent connection sends: one for `watch`, and one for `beat`.
pub const BEATS_BEFORE_SILENCE: u32 = 2;

/// Watches UDP connections on loopback, lets some go silent, and checks that just those are closed.
#[derive(Clone, Copy, Parser)]
#[command(name = "heartbeat", allow_negative_numbers = true)]
pub struct Options {
    /// How many connections to watch
    #[arg(long, default_value_t = 1_000_000, value_parser = value_parser!(u64).range(1..=100_000_000))]
    pub connections: u64,
    /// The time between one connection's heartbeats, such as 10s or 250ms
    #[arg(long, default_value = "10s", value_parser = parse_duration)]
    pub interval: Duration,
    /// The silence after which a connection is closed
    #[arg(long, default_value = "25s", value_parser = parse_duration)]
    pub timeout: Duration,
    /// The percentage of connections that go silent
    #[arg(long, value_name = "PERCENT", default_value = "1", value_parser = parse_percent)]
    pub silent: f64,
    /// The number of engine threads [default: one for each core]
    #[arg(long)]
    pub shards: Option<usize>,
}

impl Options {
    /// Parses the command line. Prints an error and exits if an option is invalid.
    pub fn from_command_line() -> Self {
        let options @ Self { interval, timeout, .. } = Self::parse();
        if timeout <= interval {
            let message =
                format!("--timeout ({timeout:?}) must be longer than --interval ({interval:?})");
            Self::command().error(ErrorKind::ArgumentConflict, message).exit();
        }
        options
    }

    /// The time from the start until the deadline of the last silent connection.
    pub fn run_time(&self) -> Duration {
        self.interval * BEATS_BEFORE_SILENCE + self.timeout
    }

    pub fn silent_count(&self) -> u64 {
        (self.connections as f64 * self.silent / 100.0).round() as u64
    }

    /// Returns `true` for `silent_count()` ids, evenly distributed among all ids.
    pub fn goes_silent(&self, id: u64) -> bool {
        let silent = self.silent_count();
        id * silent % self.connections < silent
    }
}

fn parse_duration(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let allowed = Duration::from_millis(1)..=Duration::from_hours(24);
    allowed.contains(&duration).then_some(duration).ok_or("must be from 1ms to 24h".into())
}

fn parse_percent(text: &str) -> Result<f64, &'static str> {
    let number = text.strip_suffix('%').unwrap_or(text).parse().ok();
    number
        .filter(|percentage| (0.0..=100.0).contains(percentage))
        .ok_or("must be a number from 0 to 100")
}
