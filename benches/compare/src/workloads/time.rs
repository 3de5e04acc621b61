//! The workloads of `shardwheel::time`.

use std::thread;
use std::time::{Duration, Instant};

use tokio::runtime;

use super::lateness::{FIRING_CPU, LIFETIME_CPU};
use super::memory::{BYTES, Memory, RETAINED_BYTES};
use super::steady::{Operation, Reset, ResetAt, Rpc, SteadyState, replace_timer};
use super::throughput::FixedTimeout;
use super::{MILLION, RunMode, TIMEOUT, Workload};
use crate::aging;
use crate::case::{Case, Sample};
use crate::contenders::expiry_log::{self, ExpiryLog};
use crate::contenders::handles::HandleSlice;
use crate::contenders::time::{list_sleeps, list_timeouts};
use crate::contenders::{Class, Contender, Role, SharedTimer};
use crate::process_stats::{Stopwatch, nanos_per_operation};
use crate::random::Rng;
use crate::server::tasks;

/// The period over which the tasks' deadlines are evenly spread.
const WAKE_PERIOD: Duration = Duration::from_secs(1);

pub fn list_workloads() -> Vec<Workload> {
    let ours = |case: &Case| measure_sleeping_tasks(case, shardwheel::time::sleep_until);
    let tokio =
        |case: &Case| measure_sleeping_tasks(case, |at| tokio::time::sleep_until(at.into()));
    vec![
        Workload::new(
            "timeout",
            "Drop a random timeout, and make and poll another, always for 60 s.",
            list_timeouts::<SteadyState<Rpc<FixedTimeout>>>(),
        )
        .with_thread_scaling(&[10_000, MILLION])
        .with_opt_in(&["time-handle"]),
        Workload::new(
            "timeout-in-order",
            "Drop the oldest timeout, and make and poll another, always for 60 s.",
            list_timeouts::<SteadyState<ReplaceOldest>>(),
        )
        .with_thread_scaling(&[])
        .with_opt_in(&["time-handle", "pingora"]),
        Workload::new(
            "sleep-reset",
            "Reset a random Sleep to 60 s from now.",
            list_sleeps::<SteadyState<Reset>>(),
        ),
        Workload::new(
            "sleep-reset-at",
            "Reset a random Sleep to a later deadline that the caller already has.",
            list_sleeps::<SteadyState<ResetAt>>(),
        )
        .disable_by_default(),
        Workload::new(
            "sleep-memory",
            "Make and poll Sleeps, drop them all, and wait 6 s. The future itself counts.",
            list_sleeps::<Memory>(),
        )
        .with_metrics(&[BYTES], &[RETAINED_BYTES])
        .with_sizes(&[MILLION])
        .with_run_mode(RunMode::Concurrent),
        Workload::new(
            "sleep-tasks",
            "Spawn tokio tasks that each sleep once. They wake evenly over 1 s, on one worker for \
             each core; the figures are per task, the runtime's work included.",
            vec![
                Contender::native("time", Class::ThreadSafe, Role::Ours, ours),
                Contender::native("tokio", Class::ThreadSafe, Role::Peer, tokio),
            ],
        )
        .with_metrics(&[LIFETIME_CPU], &[FIRING_CPU]),
    ]
}

/// Replaces timers in FIFO order. The field is the index of the oldest timer.
struct ReplaceOldest(u32);

impl Operation for ReplaceOldest {
    fn new(_lane_len: u32, _picks: &mut Rng) -> Self {
        Self(0)
    }

    #[inline]
    fn apply<C: SharedTimer>(
        &mut self,
        timer: &C,
        slice: &mut HandleSlice<C::Handle>,
        _: &mut Rng,
    ) -> u32 {
        let oldest = self.0;
        self.0 = if oldest + 1 < slice.len() { oldest + 1 } else { 0 };
        replace_timer(timer, slice, oldest, TIMEOUT)
    }
}

fn measure_sleeping_tasks<F: Future + Send + 'static>(
    case: &Case,
    sleep_until: impl Fn(Instant) -> F + Copy + Send + 'static,
) -> Sample {
    let count = u64::from(case.timers);
    let expiry_log = ExpiryLog::open(case.timers);
    let ids = Rng::new(0).shuffle(0..count);
    let runtime = runtime::Builder::new_multi_thread().enable_time().build();
    let runtime = runtime.expect("failed to build the tokio runtime");
    if let Some(delay) = case.page_release_delay() {
        let timers = case.timers as usize;
        tasks::block_workers(&runtime, move || tasks::age_worker(timers)).wait();
        aging::wait_for_page_release(delay, || ());
    }

    let span = case.scale_duration(WAKE_PERIOD).as_nanos() as u64;
    // The delay lets every task start its sleep before the first deadline.
    let first = Instant::now() + Duration::from_millis(50) + Duration::from_micros(count);
    let deadline = move |id| first + Duration::from_nanos(id * span / count);
    let lifetime = Stopwatch::start();
    runtime.spawn(async move {
        for id in ids {
            tokio::spawn(async move {
                sleep_until(deadline(id)).await;
                expiry_log::record(id);
            });
            tokio::task::coop::consume_budget().await;
        }
    });
    thread::sleep(first - Instant::now());
    let firing = Stopwatch::start();
    expiry_log.wait_for_expiries(count, deadline(count - 1));
    let (lifetime_cpu, firing_cpu) = (lifetime.cpu_time(), firing.cpu_time());
    Sample::new(expiry_log.check_expiries(count, deadline).0)
        .with(LIFETIME_CPU, nanos_per_operation(lifetime_cpu, count))
        .with(FIRING_CPU, nanos_per_operation(firing_cpu, count))
}
