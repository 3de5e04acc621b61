//! The timers under comparison. [`list_local`] and [`list_shared`] list them all.

mod clocks;
pub mod expiry_log;
mod futures;
pub mod handles;
mod handwritten;
mod jobs;
mod locked;
mod queues;
pub mod server_trait;
mod shardwheel_timers;
pub mod time;
mod traits;
mod wheels;

use serde::{Deserialize, Serialize};

use crate::case::{Case, Sample};
pub use clocks::TickConverter;
use server_trait::ServerSpec;
pub use traits::{LocalConfig, LocalTimer, SharedConfig, SharedTimer, Value};
pub use wheels::NexusQueue;

/// Ratios are only taken within a class.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Class {
    OneThread,
    ThreadSafe,
}

/// How a contender is used in the ratios.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Role {
    Ours,
    /// Competes for "best peer".
    Peer,
    /// Compared separately, in addition to the best peer.
    Reference,
    /// Not a general-purpose timer: reported, but excluded from the ratios.
    #[serde(rename = "Shown")]
    Unranked,
    /// A server with no timer, which the others are measured against.
    Control,
}

#[derive(Clone, Copy)]
pub enum EntryPoint {
    Native(fn(&Case) -> Sample),
    /// A workload of `java/Compare.java`, by its name there.
    Jvm(&'static str),
    Server(ServerSpec),
}

/// A contender, bound to one workload.
#[derive(Clone, Copy)]
pub struct Contender {
    pub name: &'static str,
    pub class: Class,
    pub role: Role,
    pub program: EntryPoint,
}

impl Contender {
    pub fn native(name: &'static str, class: Class, role: Role, run: fn(&Case) -> Sample) -> Self {
        let program = EntryPoint::Native(run);
        Self { name, class, role, program }
    }
}

/// A workload for any [`LocalTimer`]. It is monomorphized, so no timed call is dynamic.
pub trait LocalBenchmark {
    fn run<C: LocalTimer>(case: &Case) -> Sample;
}

/// A workload for any [`SharedTimer`] contender.
pub trait SharedBenchmark {
    fn run<C: SharedTimer>(case: &Case) -> Sample;
}

/// Lists the contenders that the caller's loop drives, with values of type `V`.
#[rustfmt::skip]
pub fn list_local<J: LocalBenchmark, V: Value>() -> Vec<Contender> {
    use {Class::*, Role::*};
    vec![
        Contender::native("Wheel", OneThread, Ours, J::run::<shardwheel_timers::ShardwheelWheel<V>>),
        Contender::native("tm-wheel", OneThread, Peer, J::run::<wheels::TmWheel<V, 5, 64>>),
        Contender::native("tm-wheel-256", OneThread, Peer, J::run::<wheels::TmWheel<V, 4, 256>>),
        Contender::native("timer-queue", OneThread, Peer, J::run::<wheels::TimerQueue<V>>),
        Contender::native("nexus-wheel", OneThread, Peer, J::run::<wheels::NexusWheel<V>>),
        Contender::native("nexus-queue", OneThread, Peer, J::run::<wheels::NexusQueue<V>>),
        Contender::native("delay-queue", OneThread, Peer, J::run::<queues::TokioQueue<V>>),
        Contender::native("btree", OneThread, Peer, J::run::<handwritten::BTree<V>>),
        Contender::native("lazy-heap", OneThread, Reference, J::run::<handwritten::LazyHeap>),
        Contender::native("sweep", OneThread, Unranked, J::run::<handwritten::Sweep>),
        Contender::native("Shard", ThreadSafe, Ours, J::run::<shardwheel_timers::ShardwheelShard<V>>),
        Contender::native("timer-queue-mutex", ThreadSafe, Peer, J::run::<locked::LockedQueue<V>>),
    ]
}

/// Lists the contenders that run their own threads on the real clock, with values of type `V`.
#[rustfmt::skip]
pub fn list_shared<J: SharedBenchmark, V: Value>() -> Vec<Contender> {
    use {Class::*, Role::*};
    vec![
        Contender::native("Timers", ThreadSafe, Ours, J::run::<shardwheel_timers::ShardwheelEngine<V>>),
        Contender::native("tokio", ThreadSafe, Peer, J::run::<futures::Tokio>),
        Contender::native("pingora", ThreadSafe, Peer, J::run::<futures::Pingora>),
        Contender::native("delay-queue-mutex", ThreadSafe, Peer, J::run::<locked::LockedDelayQueue<V>>),
        Contender::native("timer-queue-shards", ThreadSafe, Peer, J::run::<locked::QueueShards<V>>),
        Contender::native("sweep", ThreadSafe, Unranked, J::run::<handwritten::AtomicSweep>),
    ]
}

/// The two `DelayQueue`s.
pub fn list_delay_queues<J: LocalBenchmark>() -> Vec<Contender> {
    vec![
        Contender::native(
            "DelayQueue",
            Class::OneThread,
            Role::Ours,
            J::run::<queues::ShardwheelQueue<u64>>,
        ),
        Contender::native(
            "delay-queue",
            Class::OneThread,
            Role::Peer,
            J::run::<queues::TokioQueue<u64>>,
        ),
    ]
}

/// `Timers` with one shard, and so with one thread, as Netty's timer has.
pub fn create_one_shard<J: SharedBenchmark>() -> Contender {
    Contender::native(
        "Timers-1-shard",
        Class::ThreadSafe,
        Role::Ours,
        J::run::<shardwheel_timers::ShardwheelEngine<u64, true>>,
    )
}

/// tokio running benchmark `J`, as a reference row in another workload's table.
pub fn create_tokio_reference<J: SharedBenchmark>(name: &'static str) -> Contender {
    Contender::native(name, Class::ThreadSafe, Role::Reference, J::run::<futures::Tokio>)
}

/// shardwheel's `Scheduler`, whose timers hold closures as the JVM's do.
pub fn list_schedulers<J: SharedBenchmark>() -> Vec<Contender> {
    vec![Contender::native(
        "Scheduler",
        Class::ThreadSafe,
        Role::Ours,
        J::run::<jobs::ShardwheelScheduler>,
    )]
}

/// Netty's and the JDK's timers, on the named workload of `java/Compare.java`.
pub fn list_jvm(workload: &'static str) -> [Contender; 2] {
    ["netty", "jdk"].map(|name| Contender {
        name,
        class: Class::ThreadSafe,
        role: Role::Peer,
        program: EntryPoint::Jvm(workload),
    })
}

#[cfg(test)]
pub use handwritten::BTree;
