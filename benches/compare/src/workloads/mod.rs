//! The workloads. [`build_catalog`] lists them all.

mod catalog;
mod contended;
mod expire;
mod heartbeat;
mod lateness;
mod lifecycle;
mod local_rpc;
mod map_operations;
mod memory;
mod server;
mod steady;
#[cfg(test)]
mod tests;
mod throughput;
mod time;

use std::time::Duration;

use crate::case::{Case, LOSS_TIMEOUT, Metric};
use crate::contenders::{Contender, LocalConfig};
pub use catalog::build_catalog;

/// The delay of every timer, where a workload has only one.
const TIMEOUT: Duration = Duration::from_secs(60);

const MILLION: u32 = 1_000_000;

const WALL: Metric = Metric::new("wall_ns", "ns per op");
const CPU: Metric = Metric::new("cpu_ns", "CPU ns per op");
const LATE_MAX: Metric = Metric::new("late_max_ms", "max late, ms");

fn build_local_config(case: &Case) -> LocalConfig {
    LocalConfig { timers: case.timers as usize, tick: case.tick, timeout: TIMEOUT, aged: case.aged }
}

/// A benchmark, its contenders and its default parameters.
pub struct Workload {
    pub name: &'static str,
    pub description: &'static str,
    /// The metrics that get ratios. The first one is charted.
    pub ranked: Vec<Metric>,
    /// The metrics that are reported without ratios.
    pub unranked: Vec<Metric>,
    pub contenders: Vec<Contender>,
    pub tick: Duration,
    pub threads: Threads,
    /// The (timers, threads) pairs of the default run.
    pub parameters: Vec<(u32, u32)>,
    /// Whether the workload runs when `--workload` is not given.
    pub is_default: bool,
    /// Contenders that run only when named, to save time.
    pub opt_in: &'static [&'static str],
    /// Contenders that run at large sizes only when named.
    pub small_sizes_only: &'static [&'static str],
    pub run_mode: RunMode,
    pub aging: Aging,
}

/// How shardwheel's slots are [aged](crate::aging) before a workload.
#[derive(Clone, Copy, PartialEq)]
pub enum Aging {
    RealTime,
    VirtualTime,
    Never,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Threads {
    Exactly(u32),
    Any,
}

/// How a workload's processes are scheduled and repeated.
#[derive(Clone, Copy, PartialEq)]
pub enum RunMode {
    /// One process at a time, repeated in every round.
    Repeated,
    /// One process at a time. There is one round unless `--runs` is given.
    Once,
    /// One round, in which the contenders run in interleaved slices in one process.
    Interleaved,
    /// One round with all processes running concurrently, for workloads that mostly sleep.
    Concurrent,
}

impl Workload {
    /// One thread, a 1 ms tick, 10,000 and 1M timers, wall time ranked and CPU time shown.
    fn new(name: &'static str, description: &'static str, contenders: Vec<Contender>) -> Self {
        Self {
            name,
            description,
            ranked: vec![WALL],
            unranked: vec![CPU],
            contenders,
            tick: Duration::from_millis(1),
            threads: Threads::Exactly(1),
            parameters: vec![(10_000, 1), (1_000_000, 1)],
            is_default: true,
            opt_in: &[],
            small_sizes_only: &[],
            run_mode: RunMode::Repeated,
            aging: Aging::RealTime,
        }
    }

    fn with_metrics(self, ranked: &[Metric], unranked: &[Metric]) -> Self {
        Self { ranked: ranked.to_vec(), unranked: unranked.to_vec(), ..self }
    }

    fn with_sizes(self, sizes: &[u32]) -> Self {
        Self { parameters: sizes.iter().map(|&timers| (timers, 1)).collect(), ..self }
    }

    /// Fixes the thread count at `threads`, for all sizes set so far.
    fn with_threads(mut self, threads: u32) -> Self {
        self.parameters.iter_mut().for_each(|parameter_pair| parameter_pair.1 = threads);
        Self { threads: Threads::Exactly(threads), ..self }
    }

    /// Allows any thread count, and adds `sizes` on two threads and on all cores to the default
    /// run.
    fn with_thread_scaling(mut self, sizes: &[u32]) -> Self {
        let mut counts = vec![2, crate::process_stats::count_cores().max(2)];
        counts.dedup();
        for threads in counts {
            self.parameters.extend(sizes.iter().map(|&timers| (timers, threads)));
        }
        Self { threads: Threads::Any, ..self }
    }

    fn with_tick(self, tick: Duration) -> Self {
        Self { tick, ..self }
    }

    fn with_run_mode(self, run_mode: RunMode) -> Self {
        Self { run_mode, ..self }
    }

    fn add_contenders(mut self, contenders: impl IntoIterator<Item = Contender>) -> Self {
        self.contenders.extend(contenders);
        self
    }

    /// Removes the contenders in `names`, which do not support this workload.
    fn remove_contenders(mut self, names: &[&str]) -> Self {
        self.contenders.retain(|contender| !names.contains(&contender.name));
        self
    }

    fn disable_by_default(self) -> Self {
        Self { is_default: false, ..self }
    }

    fn with_aging(self, aging: Aging) -> Self {
        Self { aging, ..self }
    }

    fn with_small_sizes_only(self, small_sizes_only: &'static [&'static str]) -> Self {
        Self { small_sizes_only, ..self }
    }

    fn with_opt_in(self, opt_in: &'static [&'static str]) -> Self {
        Self { opt_in, ..self }
    }
}
