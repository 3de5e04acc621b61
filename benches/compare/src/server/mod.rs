//! Measures the CPU time that a timer adds to each message in a server.
//!
//! Each contender is a complete server with its own connections. The servers run in short,
//! interleaved slices in one process, along with two control servers that have no timer. The
//! controls' mean is subtracted from every result, and their difference estimates the noise. A
//! server is suspended outside its slice, so all of the process's CPU time in a slice is its own.

pub mod event_loop;
pub mod handlers;
pub mod loop_peers;
pub mod loop_shardwheel;
pub mod maps;
pub mod tasks;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use crate::aging;
use crate::case::{Case, Faults, LOSS_TIMEOUT, Metric, Sample};
use crate::contenders::server_trait::{Server, ServerConfig, ServerSpec};
use crate::process_stats::{Stopwatch, nanos_per_operation};
use crate::random::Rng;

pub const ADDED_CPU: Metric = Metric::new("added_ns", "CPU ns added per message");
pub const TOTAL_CPU: Metric = Metric::new("total_ns", "CPU ns per message");
pub const WALL_PER_MESSAGE: Metric = Metric::new("wall_ns", "wall ns per message");
pub const MESSAGES_PER_TIMEOUT: Metric = Metric::new("per_timeout", "messages per timeout");

/// The maximum number of messages in one slice.
const SLICE_MESSAGES: usize = 50_000;
/// From this many connections up, each gets a message every sixth of the timeout.
const PACING_THRESHOLD: u32 = 100_000;
const PASSES_PER_TIMEOUT: u32 = 6;
/// The expected throughput of each additional worker, as a fraction of the first worker's.
const EXTRA_WORKER_THROUGHPUT: f64 = 0.6;
/// Below [`PACING_THRESHOLD`], each connection gets this many messages within one timeout.
const UNPACED_PASSES: u32 = 200;
const UNPACED_TIMEOUT: Duration = Duration::from_secs(60);
/// The minimum number of slices in a case, so that the noise can be estimated.
const MIN_SLICE_COUNT: usize = 4;

/// Returns one sample for each of `specs`. The first two must be the controls, which have no timer.
pub fn measure(case: &Case, specs: &[ServerSpec]) -> Vec<Sample> {
    // A pass sends one message to each connection of each server.
    let (passes, period, timeout) = if case.timers >= PACING_THRESHOLD {
        let single_worker_period =
            specs.iter().map(|spec| spec.expected_message_cost).sum::<Duration>() * case.timers;
        let period = single_worker_period
            .div_f64(1.0 + f64::from(case.threads - 1) * EXTRA_WORKER_THROUGHPUT);
        (PASSES_PER_TIMEOUT, period, period * PASSES_PER_TIMEOUT)
    } else {
        (if case.quick { 2 } else { UNPACED_PASSES }, Duration::ZERO, UNPACED_TIMEOUT)
    };
    let config =
        ServerConfig { connections: case.timers, workers: case.threads, timeout, aged: case.aged };
    let mut servers: Vec<_> = specs.iter().map(|spec| (spec.start)(config)).collect();
    if let Some(delay) = case.page_release_delay() {
        aging::wait_for_page_release(delay, || {
            servers.iter_mut().for_each(|server| server.serve(&Arc::default()))
        });
    }
    servers.iter_mut().for_each(|server| server.connect());

    let mut rng = Rng::new(0);
    run_interleaved(&mut servers, &generate_slices(case.timers, 1, &mut rng), period, &mut rng);
    let slices = generate_slices(case.timers, passes, &mut rng);
    let started = Instant::now();
    let costs = run_interleaved(&mut servers, &slices, period * passes, &mut rng);
    let per_timeout = f64::from(passes) * timeout.div_duration_f64(started.elapsed());

    let baseline = costs[0].mean().midpoint(costs[1].mean());
    let samples = costs.iter().zip(&mut servers).map(|(cost, server)| {
        // Noise is proportional to a slice's duration, so scale it by this server's cost.
        let noise = costs[0].estimate_noise(&costs[1]) * cost.mean() / baseline;
        Sample::new(check_server(server.as_mut()))
            .with(ADDED_CPU, cost.mean() - baseline)
            .with_noise(ADDED_CPU, noise)
            .with(TOTAL_CPU, cost.mean())
            .with(WALL_PER_MESSAGE, nanos_per_operation(cost.wall, cost.count_messages()))
            .with(MESSAGES_PER_TIMEOUT, per_timeout)
    });
    let mut samples: Vec<_> = samples.collect();
    for (sample, spec) in samples.iter_mut().zip(specs).skip(2) {
        let idle_faults = check_idle_timeouts(spec, config);
        sample.faults.early += idle_faults.early;
        sample.faults.lost += idle_faults.lost;
    }
    // The process is about to end, and closing millions of connections is slow.
    std::mem::forget(servers);
    samples
}

/// Returns the connection ids of each slice. Each pass is reshuffled, because a repeated order
/// would make consecutive timers adjacent in memory.
fn generate_slices(connections: u32, passes: u32, rng: &mut Rng) -> Vec<Arc<[u32]>> {
    let ids: Vec<_> = (0..passes).flat_map(|_| rng.shuffle(0..connections)).collect();
    ids.chunks(SLICE_MESSAGES.min(ids.len().div_ceil(MIN_SLICE_COUNT))).map(Arc::from).collect()
}

/// Runs each of `slices` on every server, in random server order, paced over at least `span`.
fn run_interleaved(
    servers: &mut [Box<dyn Server>],
    slices: &[Arc<[u32]>],
    span: Duration,
    rng: &mut Rng,
) -> Vec<ServerCost> {
    let mut costs = vec![ServerCost::default(); servers.len()];
    let started = Instant::now();
    for (slice_index, ids) in slices.iter().enumerate() {
        thread::sleep(started + span * slice_index as u32 / slices.len() as u32 - Instant::now());
        for index in rng.shuffle(0..servers.len()) {
            let stopwatch = Stopwatch::start();
            servers[index].serve(ids);
            let cost = &mut costs[index];
            cost.slices.push((stopwatch.cpu_time(), ids.len() as u64));
            cost.wall += stopwatch.wall_time();
        }
    }
    costs
}

/// The measured time of one server.
#[derive(Clone, Default)]
struct ServerCost {
    /// The CPU time and message count of each slice.
    slices: Vec<(Duration, u64)>,
    wall: Duration,
}

impl ServerCost {
    fn count_messages(&self) -> u64 {
        self.slices.iter().map(|(_, messages)| messages).sum()
    }

    /// CPU nanoseconds per message. A median would omit work that occurs in bursts.
    fn mean(&self) -> f64 {
        nanos_per_operation(self.slices.iter().map(|(cpu, _)| cpu).sum(), self.count_messages())
    }

    /// Estimates the noise from two identical servers: the difference between their means, or twice
    /// its standard error if that is larger.
    fn estimate_noise(&self, other: &Self) -> f64 {
        let difference = self.mean() - other.mean();
        let slices = self.slices.iter().zip(&other.slices);
        let differences =
            slices.map(|(a, b)| nanos_per_operation(a.0, a.1) - nanos_per_operation(b.0, b.1));
        let squares: f64 =
            differences.map(|slice_difference| (slice_difference - difference).powi(2)).sum();
        difference.abs().max(2.0 * squares.sqrt() / self.slices.len() as f64)
    }
}

/// Counts early timeouts as `early`, and unread messages as `lost`.
fn check_server(server: &mut dyn Server) -> Faults {
    serve_until(server, |server| server.count_unread() == 0);
    Faults {
        early: server.expiry_counts().early.load(Relaxed),
        lost: server.count_unread(),
        doubled: 0,
    }
}

/// Starts a server with 32 connections that receive three messages and then go idle. A connection
/// that does not time out counts as `lost`.
fn check_idle_timeouts(spec: &ServerSpec, config: ServerConfig) -> Faults {
    let (connections, timeout) = (32, Duration::from_millis(20));
    let mut server = (spec.start)(ServerConfig { connections, timeout, aged: false, ..config });
    server.connect();
    for _ in 0..3 {
        server.serve(&(0..connections).collect());
        thread::sleep(timeout / 8);
    }
    let count_open = |server: &dyn Server| {
        u64::from(connections).saturating_sub(server.expiry_counts().total.load(Relaxed))
    };
    serve_until(server.as_mut(), |server| count_open(server) == 0);
    Faults {
        early: server.expiry_counts().early.load(Relaxed),
        lost: count_open(&*server),
        doubled: 0,
    }
}

fn serve_until(server: &mut dyn Server, is_done: impl Fn(&dyn Server) -> bool) {
    let started = Instant::now();
    while !is_done(server) && started.elapsed() < LOSS_TIMEOUT {
        server.serve(&Arc::default());
        thread::sleep(Duration::from_millis(1));
    }
}
