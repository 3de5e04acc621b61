//! The command line.

use std::path::PathBuf;

use clap::{Parser, value_parser};

/// Times shardwheel beside other timers. Lists are separated by commas.
#[derive(Parser)]
pub struct Options {
    /// Run only these workloads
    #[arg(short, long, value_delimiter = ',')]
    pub workload: Vec<String>,

    /// Run only these contenders
    #[arg(short, long, value_delimiter = ',')]
    pub contender: Vec<String>,

    /// Numbers of timers, such as 100,10k,1M,10M
    #[arg(short, long, value_delimiter = ',', value_parser = parse_size)]
    pub size: Vec<u32>,

    /// Numbers of threads; workloads that cannot use them are left out
    #[arg(short, long, value_delimiter = ',', value_parser = value_parser!(u32).range(1..=1024))]
    pub threads: Vec<u32>,

    /// Run every contender this many times [default: 3, or 1 for peers over 1.2x worse than the
    /// best]
    #[arg(short, long, value_parser = value_parser!(u32).range(1..))]
    pub runs: Option<u32>,

    /// Milliseconds for which a throughput workload is timed
    #[arg(long, default_value_t = 150, value_parser = value_parser!(u64).range(1..=10_000))]
    pub window: u64,

    /// Include the workloads and contenders that the default run leaves out
    #[arg(long)]
    pub all: bool,

    /// Skip the aging of shardwheel's slots before each workload
    #[arg(long)]
    pub fresh: bool,

    /// Run every correctness check once at a small size; the measurements are not meaningful
    #[arg(long)]
    pub quick: bool,

    /// List the selected cases and exit
    #[arg(long)]
    pub list: bool,

    /// Leave out Netty and the JDK
    #[arg(long)]
    pub no_jvm: bool,

    /// The jar that holds Netty's HashedWheelTimer
    #[arg(long, value_name = "JAR", default_value = "/usr/share/java/netty-common.jar")]
    pub netty_jar: PathBuf,

    /// Seconds after which a measuring process is killed and reported as failed
    #[arg(long, default_value_t = 240, value_parser = value_parser!(u64).range(1..=86_400))]
    pub time_limit: u64,

    /// Seconds after which no new case is started
    #[arg(long, value_name = "SECONDS")]
    pub budget: Option<u64>,

    /// Where results.json, results.md and charts/ are written
    #[arg(short, long, value_name = "DIR", default_value = "target/compare")]
    pub out: PathBuf,

    /// Report from saved results without measuring; a case in a later file replaces the earlier one
    #[arg(long, value_name = "JSON", value_delimiter = ',')]
    pub from: Vec<PathBuf>,

    /// Fill the marked blocks of these pages, and put their charts in charts/ beside them
    #[arg(long, value_name = "PAGE", value_delimiter = ',')]
    pub into: Vec<PathBuf>,

    /// Run as the measuring process for this JSON request
    #[arg(long, hide = true)]
    pub measure: Option<String>,
}

fn parse_size(text: &str) -> Result<u32, &'static str> {
    let (digits, unit) = match text.as_bytes().last() {
        Some(b'k' | b'K') => (&text[..text.len() - 1], 1_000),
        Some(b'm' | b'M') => (&text[..text.len() - 1], 1_000_000),
        _ => (text, 1),
    };
    let size = digits.parse::<u32>().ok().and_then(|count| count.checked_mul(unit));
    let size = size.filter(|size| (1..=1_000_000_000).contains(size));
    size.ok_or("expected a count from 1 to 1000M, such as 100, 10k or 1M")
}

#[cfg(test)]
mod tests {
    use super::parse_size;

    #[test]
    fn parse_size_accepts_suffixes_and_rejects_invalid_input() {
        assert_eq!(["7", "10k", "30M"].map(parse_size), [Ok(7), Ok(10_000), Ok(30_000_000)]);
        for bad in ["", "0", "M", "-1", "1.5M", "5000M", "1é"] {
            assert!(parse_size(bad).is_err(), "{bad}");
        }
    }
}
