//! The catalog's [server](crate::server) workloads.

use std::time::{Duration, Instant};

use super::memory::{BYTES, HANDLE_BYTES};
use super::{MILLION, RunMode, TIMEOUT, Workload};
use crate::case::{Case, Faults, Sample};
use crate::contenders::Class::{self, OneThread, ThreadSafe};
use crate::contenders::Role::{self, Control, Ours, Peer, Reference};
use crate::contenders::server_trait::{Server, ServerConfig, ServerSpec};
use crate::contenders::{Contender, EntryPoint, NexusQueue};
use crate::process_stats::read_resident_bytes;
use crate::server::event_loop::{Connections, Timeouts, start, start_without_syscall};
use crate::server::loop_peers::{NoTimer, RealClockAdapter, TimestampQueue, TokioSleeps};
use crate::server::loop_shardwheel::{
    BATCHED, CallMode, HeartbeatTimeouts, OWN_POLICY, PREFETCH, REPLACE, ReaperTimeouts, SINGLE,
    TimersTimeouts, WheelTimeouts, WithIdleThreads,
};
use crate::server::tasks::TimerKind;
use crate::server::{ADDED_CPU, MESSAGES_PER_TIMEOUT, TOTAL_CPU, WALL_PER_MESSAGE, handlers, maps};
use crate::{aging, task_server};

type StartFn = fn(ServerConfig) -> Box<dyn Server>;
/// A server's name, class, role, [`ServerSpec::expected_message_cost`] in ns, and constructor.
type ServerRow = (&'static str, Class, Role, u64, StartFn);

/// Builds a workload from `rows` and two control servers that have no timer.
fn build_workload(
    name: &'static str,
    description: &'static str,
    (expected_message_cost, no_timer): (u64, StartFn),
    rows: &[ServerRow],
) -> Workload {
    let controls = ["no-timer", "control"]
        .map(|name| (name, ThreadSafe, Control, expected_message_cost, no_timer));
    let contenders =
        controls.iter().chain(rows).map(|&(name, class, role, expected_message_cost, start)| {
            let program = EntryPoint::Server(ServerSpec {
                start,
                expected_message_cost: Duration::from_nanos(expected_message_cost),
            });
            Contender { name, class, role, program }
        });
    Workload::new(name, description, contenders.collect())
        .with_metrics(&[ADDED_CPU], &[TOTAL_CPU, WALL_PER_MESSAGE, MESSAGES_PER_TIMEOUT])
        .with_run_mode(RunMode::Interleaved)
}

#[rustfmt::skip]
pub fn list_task_workloads() -> Vec<Workload> {
    use handlers::*;
    let no_timer: (u64, StartFn) = (700, task_server!(TimerKind::Other, run_no_timer));
    vec![
        build_workload("task-timeout", "A tokio task for each connection puts a timeout around each read.", no_timer, &[
            ("time", ThreadSafe, Ours, 800, task_server!(TimerKind::Ours, run_shardwheel_timeout)),
            ("tokio", ThreadSafe, Peer, 1_400, task_server!(TimerKind::Other, run_tokio_timeout)),
            #[cfg(tokio_unstable)]
            ("tokio-alt", ThreadSafe, Peer, 1_500, task_server!(TimerKind::TokioAlternative, run_tokio_timeout)),
            ("pingora", ThreadSafe, Peer, 2_000, task_server!(TimerKind::Other, run_pingora_timeout)),
            ("async-io", ThreadSafe, Peer, 3_000, task_server!(TimerKind::Other, run_async_io_timeout)),
        ])
        .with_thread_scaling(&[10_000, MILLION])
        .with_small_sizes_only(&["pingora", "async-io"]),
        build_workload("task-reset", "A tokio task for each connection keeps one timer, and restarts it after each read.", no_timer, &[
            ("time", ThreadSafe, Ours, 850, task_server!(TimerKind::Ours, run_shardwheel_reset)),
            ("Keepalive", ThreadSafe, Ours, 850, task_server!(TimerKind::Ours, run_shardwheel_keepalive)),
            ("IdleStream", ThreadSafe, Ours, 850, task_server!(TimerKind::Ours, run_shardwheel_idle_stream)),
            ("tokio", ThreadSafe, Peer, 1_050, task_server!(TimerKind::Other, run_tokio_reset)),
            ("tokio-keepalive", ThreadSafe, Peer, 1_150, task_server!(TimerKind::Other, run_tokio_keepalive)),
            ("tokio-idle-stream", ThreadSafe, Peer, 1_050, task_server!(TimerKind::Other, run_tokio_idle_stream)),
            #[cfg(tokio_unstable)]
            ("tokio-alt", ThreadSafe, Peer, 1_500, task_server!(TimerKind::TokioAlternative, run_tokio_reset)),
            ("async-io", ThreadSafe, Peer, 3_000, task_server!(TimerKind::Other, run_async_io_reset)),
            ("timestamp", ThreadSafe, Reference, 1_000, task_server!(TimerKind::Other, run_timestamp)),
        ])
        .with_thread_scaling(&[10_000, MILLION])
        .with_small_sizes_only(&[
            #[cfg(tokio_unstable)]
            "tokio-alt",
            "async-io",
        ]),
    ]
}

#[rustfmt::skip]
pub fn list_event_loop_workloads() -> Vec<Workload> {
    let no_timer: (u64, StartFn) = (650, start::<NoTimer>);
    vec![
        build_workload("loop-reset", "An event loop restarts a connection's timeout after each message.", no_timer, &[
            ("beat", ThreadSafe, Ours, 800, start::<HeartbeatTimeouts<SINGLE>>),
            ("beat-prefetch", ThreadSafe, Ours, 700, start::<HeartbeatTimeouts<PREFETCH>>),
            ("beat-many", ThreadSafe, Ours, 700, start::<HeartbeatTimeouts<BATCHED>>),
            ("beat-own-policy", ThreadSafe, Ours, 850, start::<HeartbeatTimeouts<OWN_POLICY>>),
            ("Timers", ThreadSafe, Ours, 800, start::<TimersTimeouts<SINGLE>>),
            ("Timers-prefetch", ThreadSafe, Ours, 700, start::<TimersTimeouts<PREFETCH>>),
            ("tokio", ThreadSafe, Peer, 850, start::<TokioSleeps>),
            ("IdleReaper", OneThread, Ours, 800, start::<ReaperTimeouts>),
            ("Wheel-prefetch", OneThread, Ours, 700, start::<WheelTimeouts<PREFETCH>>),
            ("nexus-queue", OneThread, Peer, 950, start::<RealClockAdapter<NexusQueue<u64>>>),
            ("timestamp", OneThread, Reference, 700, start::<TimestampQueue>),
        ]),
        build_workload("loop-map", "An event loop finds a connection's timeout by a u64 key, and restarts it.", no_timer, &[
            ("TimerMap", ThreadSafe, Ours, 1_200, start::<maps::TimerMapTimeouts<SINGLE>>),
            ("TimerMap-many", ThreadSafe, Ours, 900, start::<maps::TimerMapTimeouts<BATCHED>>),
            ("locked-delay-queue", ThreadSafe, Peer, 1_300, start::<maps::LockedMapQueue>),
            ("dashmap-sleeps", ThreadSafe, Peer, 1_300, start::<maps::SleepMap>),
            ("moka", ThreadSafe, Peer, 1_900, start::<maps::Moka>),
            ("dashmap-timestamp", ThreadSafe, Reference, 1_000, start::<maps::TimestampMap>),
        ])
        .with_small_sizes_only(&["moka"]),
    ]
}

#[rustfmt::skip]
pub fn list_aging_workloads() -> Vec<Workload> {
    fn start_unaged<const MODE: CallMode>(config: ServerConfig) -> Box<dyn Server> {
        start_without_syscall::<TimersTimeouts<MODE>>(ServerConfig { aged: false, ..config })
    }
    let build_aging_workload = |name, description, expected_message_cost, aged: StartFn, fresh: StartFn| {
        build_workload(name, description, (20, start_without_syscall::<NoTimer>), &[
            ("Timers", ThreadSafe, Ours, expected_message_cost, aged),
            ("fresh", ThreadSafe, Reference, expected_message_cost, fresh),
        ])
    };
    vec![
        build_aging_workload("age-reset", "Resets in a tight loop, on aged slots and on fresh ones.", 110, start_without_syscall::<TimersTimeouts<SINGLE>>, start_unaged::<SINGLE>),
        build_aging_workload("age-reset-threads", "age-reset, with 2,000 idle threads that have used the aged engine.", 110, start_without_syscall::<WithIdleThreads<SINGLE>>, start_unaged::<SINGLE>),
        build_aging_workload("age-rpc", "Cancel and schedule in a tight loop, on aged slots and on fresh ones.", 200, start_without_syscall::<TimersTimeouts<REPLACE>>, start_unaged::<REPLACE>),
        build_aging_workload("age-rpc-threads", "age-rpc, with 2,000 idle threads that have used the aged engine.", 200, start_without_syscall::<WithIdleThreads<REPLACE>>, start_unaged::<REPLACE>),
    ]
}

#[rustfmt::skip]
pub fn list_memory_workloads() -> Vec<Workload> {
    let bytes = |name, description, contenders| {
        Workload::new(name, description, contenders).with_metrics(&[BYTES], &[HANDLE_BYTES]).with_run_mode(RunMode::Concurrent).with_sizes(&[MILLION])
    };
    vec![
        bytes("watch-memory", "Watch connections.", vec![
            Contender::native("Heartbeats", ThreadSafe, Ours, measure_bytes_per_timeout::<HeartbeatTimeouts<SINGLE>>),
            Contender::native("IdleReaper", OneThread, Ours, measure_bytes_per_timeout::<ReaperTimeouts>),
        ]),
        bytes("map-memory", "Insert entries with u64 keys and values.", vec![
            Contender::native("TimerMap", ThreadSafe, Ours, measure_bytes_per_timeout::<maps::TimerMapTimeouts<SINGLE>>),
            Contender::native("locked-delay-queue", ThreadSafe, Peer, measure_bytes_per_timeout::<maps::LockedMapQueue>),
            Contender::native("dashmap-sleeps", ThreadSafe, Peer, measure_bytes_per_timeout::<maps::SleepMap>),
            Contender::native("moka", ThreadSafe, Peer, measure_bytes_per_timeout::<maps::Moka>),
            Contender::native("dashmap-timestamp", ThreadSafe, Reference, measure_bytes_per_timeout::<maps::TimestampMap>),
        ]),
    ]
}

/// Measures the resident bytes per timeout. Handles must be `Copy` keys, because they are
/// discarded.
fn measure_bytes_per_timeout<T: Timeouts<Handle: Copy>>(case: &Case) -> Sample {
    let before = read_resident_bytes();
    let timeout = 10 * TIMEOUT;
    let mut timeouts =
        T::new(ServerConfig { connections: case.timers, workers: 1, timeout, aged: case.aged });
    // The table is empty, so an unexpected expiry panics.
    let mut no_connections = Connections::new(timeout);
    if let Some(delay) = case.page_release_delay() {
        aging::wait_for_page_release(delay, || timeouts.poll(Instant::now(), &mut no_connections));
    }
    for id in 0..u64::from(case.timers) {
        timeouts.open(id, Instant::now());
        if id % 64 == 0 {
            timeouts.poll(Instant::now(), &mut no_connections);
        }
    }
    timeouts.poll(Instant::now(), &mut no_connections);
    let bytes = (read_resident_bytes() - before) / f64::from(case.timers);
    std::mem::forget(timeouts);
    Sample::new(Faults::default())
        .with(BYTES, bytes)
        .with(HANDLE_BYTES, size_of::<T::Handle>() as f64)
}
