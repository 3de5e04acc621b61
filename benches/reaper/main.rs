//! Measures `IdleReaper`: echo throughput, the time per `touch`, lateness and memory.
//!
//! The differences are smaller than the variation between runs, so each result is a median over
//! short time slices that are interleaved in one process.

#[path = "../../examples/common/mod.rs"]
mod common;
mod echo;
mod lateness;
#[path = "../../examples/idle_reaper/load_generator.rs"]
mod load_generator;
mod memory;
mod touch;

use clap::{Parser, ValueEnum};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Echo,
    Touch,
    Lateness,
    Memory,
}

/// Measures what `IdleReaper` costs.
#[derive(Parser)]
struct Options {
    /// Run just this part.
    part: Option<Part>,
    /// How many slices each echo server gets.
    #[arg(long, default_value_t = 300, value_parser = clap::value_parser!(u32).range(1..))]
    slices: u32,
    /// How many connections to open [default: 64 for echo, 9000 for lateness].
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    connections: Option<u16>,
    /// The token counts at which to measure `touch`.
    #[arg(long, value_delimiter = ',', default_value = "100,10000,1000000,10000000")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..1 << 27))]
    tokens: Vec<u32>,
    /// Passed by `cargo bench`.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> std::io::Result<()> {
    let options = Options::parse();
    rlimit::increase_nofile_limit(u64::MAX)?;
    let is_selected = |part| options.part.is_none_or(|selected| selected == part);
    // Run this first, while the allocator has no freed memory to reuse.
    if is_selected(Part::Memory) {
        memory::run();
    }
    if is_selected(Part::Echo) {
        echo::run(options.connections.unwrap_or(64).into(), options.slices)?;
    }
    if is_selected(Part::Lateness) {
        lateness::run(options.connections.unwrap_or(9000).into())?;
    }
    if is_selected(Part::Touch) {
        touch::run(&options.tokens);
    }
    Ok(())
}

/// Calls `slice` for each of `N` variants in every round, in random order. Returns each round's
/// results.
fn run_interleaved<const N: usize>(
    rounds: u32,
    mut slice: impl FnMut(usize) -> f64,
) -> Vec<[f64; N]> {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut order: [usize; N] = std::array::from_fn(|variant| variant);
    let round = |_| {
        rng.shuffle(&mut order);
        let mut results = [0.0; N];
        order.iter().for_each(|&variant| results[variant] = slice(variant));
        results
    };
    (0..rounds).map(round).collect()
}

fn compute_median<const N: usize>(rounds: &[[f64; N]], metric: impl Fn(&[f64; N]) -> f64) -> f64 {
    let mut values: Vec<_> = rounds.iter().map(metric).collect();
    *values.select_nth_unstable_by(rounds.len() / 2, f64::total_cmp).1
}
