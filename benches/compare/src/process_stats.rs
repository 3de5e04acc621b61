//! Time, memory and context-switch statistics of this process, over all of its threads.

use std::fs;
use std::time::{Duration, Instant};

use cpu_time::ProcessTime;

/// Wall time and CPU time from a common start.
#[derive(Clone, Copy)]
pub struct Stopwatch {
    pub started: Instant,
    cpu: ProcessTime,
}

impl Stopwatch {
    pub fn start() -> Self {
        let cpu = ProcessTime::now();
        let started = Instant::now();
        Self { started, cpu }
    }

    pub fn wall_time(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn cpu_time(&self) -> Duration {
        self.cpu.elapsed()
    }
}

pub fn nanos_per_operation(total: Duration, count: u64) -> f64 {
    total.as_nanos() as f64 / count as f64
}

pub fn to_millis(span: Duration) -> f64 {
    span.as_secs_f64() * 1e3
}

pub fn read_resident_bytes() -> f64 {
    let stats = memory_stats::memory_stats().expect("the OS reports resident memory");
    stats.physical_mem as f64
}

/// Sums the voluntary context switches of all live threads except the main thread.
pub fn count_background_wakeups() -> u64 {
    let main = std::process::id().to_string();
    fs::read_dir("/proc/self/task")
        .expect("counting wake-ups needs Linux's /proc")
        .flatten()
        .filter(|thread| thread.file_name() != *main)
        .filter_map(|thread| {
            read_proc_field(thread.path().join("status"), "voluntary_ctxt_switches")
        })
        .map(|count| count.parse::<u64>().expect("voluntary_ctxt_switches is an integer"))
        .sum()
}

/// The value of the first `name: value` line in a file under `/proc`.
pub fn read_proc_field(path: impl AsRef<std::path::Path>, name: &str) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    let (_, value) = fields.find(|(key, _)| key.trim() == name)?;
    Some(value.trim().to_owned())
}

pub fn count_cores() -> u32 {
    std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32)
}
