//! Every workload, with its contenders and its default sizes.

use std::time::Duration;

use super::contended::{CrossThreadCancel, HotTimer};
use super::expire::{Burst, CacheDelays, Expire, PAUSE, UniformDelays};
use super::heartbeat::Heartbeat;
use super::lateness::{FIRING_CPU, LIFETIME_CPU, Lateness, P50, P99, P999};
use super::lifecycle::{Build, ELAPSED, IDLE_CPU, Idle, RESIDENT, Shutdown, WAKE_UPS};
use super::local_rpc::LocalRpc;
use super::memory::{BYTES, HANDLE_BYTES, Memory, RETAINED_BYTES};
use super::steady::{
    OneShard, Reset, ResetAt, ResetEarlier, ResetMany, Rpc, RpcPrefetch, SteadyState,
};
use super::throughput::{FixedTimeout, MixedTimeout};
use super::{Aging, CPU, LATE_MAX, MILLION, RunMode, WALL, Workload, map_operations, server, time};
use crate::contenders::{
    create_one_shard, create_tokio_reference, list_delay_queues, list_jvm, list_local,
    list_schedulers, list_shared,
};

const FROM_100: &[u32] = &[100, 10_000, MILLION];
const ODD_TICK: Duration = Duration::from_millis(3);
type LargeValue = [u64; 32];

/// Returns the workloads in run order, most important first.
pub fn build_catalog() -> Vec<Workload> {
    let virtual_time = list_virtual_time_workloads()
        .into_iter()
        .map(|workload| workload.with_aging(Aging::VirtualTime));
    let groups = [
        server::list_task_workloads(),
        server::list_event_loop_workloads(),
        map_operations::list_workloads(),
        list_real_clock_workloads(),
        time::list_workloads(),
        virtual_time.collect(),
        server::list_aging_workloads(),
        server::list_memory_workloads(),
        list_edge_case_workloads().into_iter().map(Workload::disable_by_default).collect(),
    ];
    groups.into_iter().flatten().collect()
}

fn list_real_clock_workloads() -> Vec<Workload> {
    let lateness = |name, description| {
        Workload::new(name, description, list_shared::<Lateness, u64>())
            .add_contenders(list_jvm("lateness"))
            .with_metrics(&[P99, LIFETIME_CPU], &[FIRING_CPU, P50, P999, LATE_MAX])
            .with_run_mode(RunMode::Once)
    };
    vec![
        Workload::new(
            "reset",
            "Reset a random timer to 60 s from now.",
            list_shared::<SteadyState<Reset>, u64>(),
        )
        .add_contenders(list_jvm("rpc"))
        .with_sizes(FROM_100)
        .with_thread_scaling(&[MILLION])
        .with_opt_in(&["jdk", "netty"])
        .with_small_sizes_only(&["pingora", "delay-queue-mutex"]),
        Workload::new(
            "reset-at",
            "Reset a random timer to a later deadline that the caller already has.",
            list_shared::<SteadyState<ResetAt>, u64>(),
        )
        .add_contenders(list_jvm("rpc"))
        .with_thread_scaling(&[])
        .with_opt_in(&["netty", "jdk", "pingora", "sweep"])
        .disable_by_default(),
        Workload::new(
            "reset-many",
            "Reset 64 random timers at a time; the figures are per timer. Peers read the clock \
             once per batch, except tokio-singly, which reads it for each timer.",
            list_shared::<SteadyState<ResetMany>, u64>(),
        )
        .add_contenders([create_tokio_reference::<SteadyState<Reset>>("tokio-singly")])
        .add_contenders(list_jvm("rpc"))
        .with_thread_scaling(&[])
        .with_opt_in(&[
            "netty",
            "jdk",
            "sweep",
            "tokio-singly",
            "pingora",
            "delay-queue-mutex",
        ]),
        Workload::new(
            "reset-earlier",
            "Reset each timer, in shuffled order, to 5 s earlier than it was.",
            list_shared::<SteadyState<ResetEarlier>, u64>(),
        )
        .add_contenders(list_jvm("reset-earlier"))
        .with_thread_scaling(&[])
        .with_opt_in(&["jdk", "sweep"])
        .disable_by_default(),
        Workload::new(
            "rpc",
            "Cancel a random timer and schedule another, always for 60 s.",
            list_shared::<SteadyState<Rpc<FixedTimeout>>, u64>(),
        )
        .add_contenders(list_jvm("rpc"))
        .with_sizes(FROM_100)
        .with_thread_scaling(&[10_000, MILLION])
        .with_opt_in(&["sweep", "jdk", "delay-queue-mutex"]),
        Workload::new(
            "rpc-mixed",
            "Cancel a random timer and schedule another, for anything from 30 s to 5 min.",
            list_shared::<SteadyState<Rpc<MixedTimeout>>, u64>(),
        )
        .add_contenders(list_jvm("rpc-mixed"))
        .with_thread_scaling(&[])
        .with_opt_in(&["jdk", "sweep"])
        .disable_by_default(),
        Workload::new(
            "rpc-prefetch",
            "rpc, with each handle prefetched 16 calls ahead and our timer 8 calls ahead. \
             The JVM has no way to do either.",
            list_shared::<SteadyState<RpcPrefetch<FixedTimeout>>, u64>(),
        )
        .add_contenders(list_jvm("rpc"))
        .with_thread_scaling(&[])
        .with_opt_in(&["jdk", "sweep", "pingora", "delay-queue-mutex"]),
        Workload::new(
            "rpc-prefetch-mixed",
            "rpc-prefetch, for anything from 30 s to 5 min.",
            list_shared::<SteadyState<RpcPrefetch<MixedTimeout>>, u64>(),
        )
        .add_contenders(list_jvm("rpc-mixed"))
        .with_thread_scaling(&[])
        .with_opt_in(&["jdk", "sweep", "pingora", "delay-queue-mutex"]),
        Workload::new(
            "rpc-cross",
            "One thread schedules and another cancels, oldest first; the figures are per pair.",
            list_shared::<CrossThreadCancel, u64>(),
        )
        .add_contenders(list_jvm("rpc-cross"))
        .with_threads(2)
        .with_opt_in(&["jdk", "sweep"])
        .disable_by_default(),
        Workload::new(
            "job",
            "Cancel a random job and schedule another, always for 60 s. \
             Ours is a new closure that holds an id; the JVM's is one shared Runnable.",
            list_schedulers::<SteadyState<Rpc<FixedTimeout>>>(),
        )
        .add_contenders(list_jvm("rpc"))
        .with_thread_scaling(&[])
        .with_opt_in(&["jdk"]),
        lateness("lateness", "Timers fire evenly at a 1 ms tick: 1M over 10 s, or 10k over 2 s.")
            .add_contenders([create_one_shard::<Lateness>()])
            .with_opt_in(&["jdk", "sweep", "pingora", "delay-queue-mutex"])
            .with_small_sizes_only(&["tokio"]),
        lateness("lateness-100us", "lateness at a 100 us tick.")
            .with_tick(Duration::from_micros(100))
            .remove_contenders(&["tokio", "pingora", "delay-queue-mutex", "netty", "sweep"])
            .with_opt_in(&["jdk"])
            .disable_by_default(),
        Workload::new("idle", "Every timer is 10 min away.", list_shared::<Idle, u64>())
            .add_contenders(list_jvm("idle"))
            .with_metrics(&[], &[WAKE_UPS, IDLE_CPU])
            .with_sizes(&[10_000])
            .with_run_mode(RunMode::Concurrent),
        Workload::new(
            "memory",
            "Schedule timers with a u64 value, cancel them all, and wait 6 s. \
             For the JVM the figures are live heap, not resident memory.",
            list_shared::<Memory, u64>(),
        )
        .add_contenders(list_jvm("memory"))
        .with_metrics(&[BYTES], &[RETAINED_BYTES, HANDLE_BYTES])
        .with_sizes(&[MILLION])
        .with_run_mode(RunMode::Concurrent),
    ]
}

fn list_virtual_time_workloads() -> Vec<Workload> {
    vec![
        Workload::new(
            "heartbeat",
            "A 60 s timeout and a beat about every 10 s per connection, in random order, \
             for at least three timeouts; the figures are per beat, polling included.",
            list_local::<Heartbeat, u64>(),
        )
        .with_metrics(&[WALL], &[CPU, LATE_MAX])
        .with_sizes(FROM_100)
        .with_opt_in(&["tm-wheel-256", "btree", "delay-queue", "timer-queue-mutex"])
        .with_small_sizes_only(&["tm-wheel", "nexus-wheel", "Shard"]),
        Workload::new(
            "local-rpc",
            "Cancel a random timer and schedule another, always for 60 s, in the caller's loop.",
            list_local::<LocalRpc<FixedTimeout>, u64>(),
        )
        .with_sizes(FROM_100)
        .with_opt_in(&["btree", "delay-queue", "sweep"]),
        Workload::new(
            "local-rpc-mixed",
            "Cancel a random timer and schedule another, for 30 s to 5 min, in the caller's loop.",
            list_local::<LocalRpc<MixedTimeout>, u64>(),
        )
        .with_sizes(FROM_100)
        .remove_contenders(&["nexus-queue"])
        .with_opt_in(&["btree", "delay-queue", "sweep", "Shard", "timer-queue-mutex"]),
        Workload::new(
            "expire",
            "Insert timers with random delays up to 60 s and let them all fire; \
             the figures are per timer.",
            list_local::<Expire<UniformDelays>, u64>(),
        )
        .with_metrics(&[WALL], &[CPU, LATE_MAX])
        .with_sizes(FROM_100)
        .remove_contenders(&["nexus-queue"])
        .with_opt_in(&["delay-queue", "sweep"]),
        Workload::new(
            "queue-heartbeat",
            "heartbeat, on the DelayQueues.",
            list_delay_queues::<Heartbeat>(),
        )
        .with_sizes(&[10_000]),
        Workload::new(
            "queue-rpc",
            "local-rpc, on the DelayQueues.",
            list_delay_queues::<LocalRpc<FixedTimeout>>(),
        ),
        Workload::new(
            "queue-expire",
            "expire, on the DelayQueues.",
            list_delay_queues::<Expire<UniformDelays>>(),
        ),
        Workload::new(
            "expire-cache",
            "Insert cache entries with lifetimes from 1 s to 3 days and let them all expire; \
             the figures are per entry.",
            list_local::<Expire<CacheDelays>, u64>(),
        )
        .with_sizes(&[30 * MILLION])
        .with_run_mode(RunMode::Once)
        .disable_by_default()
        .remove_contenders(&["nexus-queue", "sweep"])
        .with_opt_in(&[
            "tm-wheel",
            "timer-queue",
            "nexus-wheel",
            "delay-queue",
            "btree",
            "lazy-heap",
            "Shard",
            "timer-queue-mutex",
        ]),
        Workload::new(
            "burst",
            "All timers fall due between 30.0 and 30.5 s. \
             A pause is one tick's poll, with all that it delivers.",
            list_local::<Burst, u64>(),
        )
        .with_metrics(&[PAUSE], &[LATE_MAX])
        .with_sizes(&[MILLION])
        .remove_contenders(&["nexus-queue"])
        .with_opt_in(&["timer-queue-mutex"]),
        Workload::new(
            "local-memory",
            "Schedule timers with a u64 value, cancel them all, and poll for 6 s more.",
            list_local::<Memory, u64>(),
        )
        .with_metrics(&[BYTES], &[RETAINED_BYTES, HANDLE_BYTES])
        .with_sizes(&[MILLION])
        .with_run_mode(RunMode::Concurrent),
    ]
}

/// Patterns that a timer is seldom tuned for. They run only when named.
fn list_edge_case_workloads() -> Vec<Workload> {
    vec![
        Workload::new(
            "odd-tick-heartbeat",
            "heartbeat at a 3 ms tick.",
            list_local::<Heartbeat, u64>(),
        )
        .with_aging(Aging::VirtualTime)
        .with_tick(ODD_TICK),
        Workload::new(
            "odd-tick-reset",
            "reset at a 3 ms tick, for those whose tick can be set.",
            list_shared::<SteadyState<Reset>, u64>(),
        )
        .with_tick(ODD_TICK)
        .with_thread_scaling(&[]),
        Workload::new(
            "big-values-rpc",
            "rpc with 256-byte values.",
            list_shared::<SteadyState<Rpc<FixedTimeout>>, LargeValue>(),
        )
        .remove_contenders(&["tokio", "pingora", "sweep"])
        .with_thread_scaling(&[]),
        Workload::new(
            "big-values-expire",
            "expire with 256-byte values.",
            list_local::<Expire<UniformDelays>, LargeValue>(),
        )
        .with_aging(Aging::VirtualTime)
        .remove_contenders(&["nexus-queue", "lazy-heap", "sweep"]),
        Workload::new(
            "one-shard",
            "rpc with every id routed to the same shard.",
            list_shared::<OneShard<Rpc<FixedTimeout>>, u64>(),
        )
        .with_thread_scaling(&[10_000, MILLION]),
        Workload::new(
            "hot-timer",
            "Every thread resets the same timer. A handle that cannot be copied is in a mutex.",
            list_shared::<HotTimer, u64>(),
        )
        .with_sizes(&[10_000])
        .with_thread_scaling(&[10_000]),
        Workload::new(
            "build",
            "Start a timer in a new process and schedule its first timers.",
            list_shared::<Build, u64>(),
        )
        .with_metrics(&[ELAPSED, RESIDENT], &[])
        .with_aging(Aging::Never)
        .with_sizes(&[100]),
        Workload::new(
            "shutdown",
            "Stop, and free everything, with all timers pending.",
            list_shared::<Shutdown, u64>(),
        )
        .with_metrics(&[ELAPSED], &[])
        .with_aging(Aging::Never)
        .with_sizes(&[10 * MILLION]),
    ]
}
