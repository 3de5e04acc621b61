//! The CPU time that a shared map's `get`, `insert` and `remove` add to an event loop's messages.
//!
//! All threads run the same operation concurrently, in phases. A control phase without a map call
//! precedes the measured ones, and its cost is subtracted. Neither map has a background thread, so
//! the workers' CPU time includes all maintenance.

use std::collections::HashSet;
use std::hint::black_box;
use std::os::unix::process::parent_id;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{process, thread};

use cpu_time::ThreadTime;
use moka::sync::Cache;
use shardwheel::Builder;
use shardwheel::map::{MapShard, TimerMap};

use super::{Aging, Workload};
use crate::case::{Case, Faults, Metric, Sample};
use crate::contenders::Class::ThreadSafe;
use crate::contenders::Contender;
use crate::contenders::Role::{Ours, Peer};
use crate::process_stats::nanos_per_operation;
use crate::random::{Rng, hash_id};
use crate::server::event_loop::EVENT_BATCH_SIZE;

const GET: Metric = Metric::new("get_ns", "CPU ns added per get");
const INSERT: Metric = Metric::new("insert_ns", "CPU ns added per insert");
const REMOVE: Metric = Metric::new("remove_ns", "CPU ns added per remove");

/// Longer than any run, so that no entry expires.
const TIME_TO_LIVE: Duration = Duration::from_mins(10);
/// The most messages that one thread handles in a phase.
const MAX_PHASE_LEN: u32 = 1024;

pub fn list_workloads() -> Vec<Workload> {
    fn build_workload<const ZIPF: bool>(name: &'static str, description: &'static str) -> Workload {
        let contenders = vec![
            Contender::native(
                "TimerMap",
                ThreadSafe,
                Ours,
                measure_map::<TimerMap<u64, u64>, ZIPF>,
            ),
            Contender::native("moka", ThreadSafe, Peer, measure_map::<Cache<u64, u64>, ZIPF>),
        ];
        Workload::new(name, description, contenders)
            .with_metrics(&[GET, INSERT, REMOVE], &[])
            .with_thread_scaling(&[10_000, 1_000_000])
            .with_aging(Aging::Never)
            .disable_by_default()
    }
    vec![
        build_workload::<false>(
            "map-uniform",
            "Event loops share a map, and get, insert or remove a uniformly random key.",
        ),
        build_workload::<true>("map-zipf", "map-uniform, with keys from a Zipf-like distribution."),
    ]
}

/// A map whose entries live for [`TIME_TO_LIVE`]. Both implementations use std's `RandomState`.
trait SharedMap: Sync + Sized {
    /// The state that one event loop polls.
    type Shard: Send;

    /// Returns the map, and a shard for each of `case.threads`.
    fn build(case: &Case) -> (Self, Vec<Self::Shard>);
    fn get(&self, key: u64) -> Option<u64>;
    fn insert(&self, key: u64, value: u64);
    fn remove(&self, key: u64) -> Option<u64>;
    fn count_entries(&self) -> u64;
    /// Called after each batch of [`EVENT_BATCH_SIZE`] messages.
    fn poll_shard(_shard: &mut Self::Shard, _now: Instant) {}
    /// Called at the end of a phase, so that deferred work is charged to the operation that caused
    /// it.
    fn flush_pending(&self) {}
}

impl SharedMap for TimerMap<u64, u64> {
    type Shard = MapShard<u64, u64>;

    fn build(case: &Case) -> (Self, Vec<Self::Shard>) {
        Self::build(Builder::new().shards(case.threads as usize))
            .expect("the builder settings are valid")
    }

    fn get(&self, key: u64) -> Option<u64> {
        self.get(&key)
    }

    fn insert(&self, key: u64, value: u64) {
        assert_eq!(self.insert(key, TIME_TO_LIVE, value).expect("the map is unbounded"), None);
    }

    fn remove(&self, key: u64) -> Option<u64> {
        self.remove(&key)
    }

    fn count_entries(&self) -> u64 {
        self.len() as u64
    }

    fn poll_shard(shard: &mut Self::Shard, now: Instant) {
        assert_eq!(shard.pop_expired(now), None, "an entry expired before TIME_TO_LIVE");
    }
}

/// moka runs its housekeeping inside its calls, so it is not polled after each batch.
impl SharedMap for Cache<u64, u64> {
    type Shard = ();

    fn build(case: &Case) -> (Self, Vec<()>) {
        let builder = Self::builder().initial_capacity(case.timers as usize);
        (builder.time_to_live(TIME_TO_LIVE).build(), vec![(); case.threads as usize])
    }

    fn get(&self, key: u64) -> Option<u64> {
        self.get(&key)
    }

    fn insert(&self, key: u64, value: u64) {
        self.insert(key, value);
    }

    fn remove(&self, key: u64) -> Option<u64> {
        self.remove(&key)
    }

    fn count_entries(&self) -> u64 {
        self.entry_count()
    }

    fn flush_pending(&self) {
        self.run_pending_tasks();
    }
}

/// The key of entry `id` after `generation` replacements. It alternates between two keys.
fn derive_key(id: u32, generation: u32) -> u64 {
    hash_id(u64::from(id) * 2 + u64::from(generation % 2))
}

/// Returns an index below `bound`. With `ZIPF`, its probability is about proportional to
/// `1 / (index + 1)`.
fn pick_index<const ZIPF: bool>(rng: &mut Rng, bound: u32) -> u32 {
    if !ZIPF {
        return rng.next_below(bound);
    }
    let exponent = f64::from(rng.next_below(u32::MAX)) / f64::from(u32::MAX);
    f64::from(bound + 1).powf(exponent) as u32 - 1
}

/// One thread's event loop.
struct Worker<'a, M: SharedMap> {
    map: &'a M,
    shard: M::Shard,
    /// The total number of phases that all threads have started.
    started_phases: &'a AtomicU32,
    /// The value of `started_phases` at which the current phase may begin.
    barrier_target: u32,
    case: &'a Case,
    wrong_results: u64,
}

impl<M: SharedMap> Worker<'_, M> {
    /// Waits for the other threads, calls `operation` on each key and value, and returns the CPU
    /// time. `operation` returns whether its result was correct. With `None`, this is a control
    /// phase.
    fn run_phase(
        &mut self,
        entries: &[(u64, u64)],
        operation: Option<impl Fn(&M, u64, u64) -> bool>,
    ) -> Duration {
        // A blocking `Barrier` would wake the threads too far apart for short phases to overlap.
        self.barrier_target += self.case.threads;
        self.started_phases.fetch_add(1, Relaxed);
        while self.started_phases.load(Relaxed) < self.barrier_target {
            thread::yield_now();
        }
        let started = ThreadTime::now();
        for batch in entries.chunks(EVENT_BATCH_SIZE) {
            let now = black_box(Instant::now());
            for &(key, value) in batch {
                black_box((parent_id(), key));
                if let Some(operation) = &operation {
                    self.wrong_results += u64::from(!operation(self.map, key, value));
                }
            }
            if operation.is_some() {
                M::poll_shard(&mut self.shard, now);
            }
        }
        if operation.is_some() {
            self.map.flush_pending();
        }
        started.elapsed()
    }

    /// Returns the CPU nanoseconds that `get`, `insert` and `remove` each add to a message.
    fn measure_operations<const ZIPF: bool>(&mut self, thread_index: u32) -> [f64; 3] {
        let Case { timers: entry_count, threads: thread_count, window, .. } = *self.case;
        let owned_count = entry_count / thread_count;
        let phase_len = (owned_count / 16).clamp(1, MAX_PHASE_LEN);
        let phase_count = (window.as_micros() as u32).div_ceil(phase_len * thread_count).max(1);
        let warm_up_count = phase_count / 4;
        let mut rng = Rng::new(thread_index.into());
        let control = None::<fn(&M, u64, u64) -> bool>;
        let get = |map: &M, key, value| map.get(key) == Some(value);
        let remove = |map: &M, key, value| map.remove(key) == Some(value);
        let insert = |map: &M, key, value| {
            map.insert(key, value);
            true
        };
        let added_nanos = |cost, baseline| {
            let message_count = u64::from(phase_count * phase_len);
            nanos_per_operation(cost, message_count) - nanos_per_operation(baseline, message_count)
        };
        let [mut get_ns, mut insert_ns, mut remove_ns] = [0.0; 3];

        for phase in 0..warm_up_count + phase_count {
            let ids = (0..phase_len).map(|_| pick_index::<ZIPF>(&mut rng, entry_count));
            let entries: Vec<_> = ids.map(|id| (derive_key(id, 0), id.into())).collect();
            let baseline = self.run_phase(&entries, control);
            let get_cost = self.run_phase(&entries, Some(get));
            if phase >= warm_up_count {
                get_ns += added_nanos(get_cost, baseline);
            }
        }

        // Each thread replaces only its own ids, so it knows which keys are present.
        let to_id = |index: u32| index * thread_count + thread_index;
        let mut generations = vec![0; owned_count as usize];
        for phase in 0..warm_up_count + phase_count {
            let (mut picked, mut present, mut absent) = (HashSet::new(), Vec::new(), Vec::new());
            while picked.len() < phase_len as usize {
                let index = pick_index::<ZIPF>(&mut rng, owned_count);
                if picked.insert(index) {
                    let (id, generation) = (to_id(index), &mut generations[index as usize]);
                    present.push((derive_key(id, *generation), id.into()));
                    *generation += 1;
                    absent.push((derive_key(id, *generation), id.into()));
                }
            }
            let baseline = self.run_phase(&present, control);
            let remove_cost = self.run_phase(&present, Some(remove));
            let insert_cost = self.run_phase(&absent, Some(insert));
            if phase >= warm_up_count {
                remove_ns += added_nanos(remove_cost, baseline);
                insert_ns += added_nanos(insert_cost, baseline);
            }
        }

        for (index, generation) in (0..).zip(generations).filter(|&(_, count)| count > 0) {
            let id = to_id(index);
            let values = [generation - 1, generation].map(|n| self.map.get(derive_key(id, n)));
            self.wrong_results += u64::from(values != [None, Some(id.into())]);
        }
        [get_ns, insert_ns, remove_ns]
    }
}

fn measure_map<M: SharedMap, const ZIPF: bool>(case: &Case) -> Sample {
    let (map, mut shards) = M::build(case);
    // The order is shuffled so that the most frequent ids are not adjacent in memory.
    for batch in Rng::new(u64::MAX).shuffle(0..case.timers).chunks(EVENT_BATCH_SIZE) {
        for &id in batch {
            map.insert(derive_key(id, 0), id.into());
        }
        for shard in &mut shards {
            M::poll_shard(shard, Instant::now());
        }
    }
    map.flush_pending();

    let started_phases = &AtomicU32::new(0);
    let create_worker = |shard| Worker {
        map: &map,
        shard,
        started_phases,
        barrier_target: 0,
        case,
        wrong_results: 0,
    };
    let mut workers: Vec<_> = shards.into_iter().map(create_worker).collect();
    let costs: Vec<_> = thread::scope(|scope| {
        let mut threads = Vec::new();
        for (thread_index, worker) in (0..).zip(&mut workers) {
            let work = move || worker.measure_operations::<ZIPF>(thread_index);
            // A worker that panicked would leave the others waiting for its next phase.
            threads.push(scope.spawn(move || replace_with::on_unwind(work, || process::abort())));
        }
        threads
            .into_iter()
            .map(|thread| thread.join().expect("a worker panic aborts the process"))
            .collect()
    });

    map.flush_pending();
    let wrong_results: u64 = workers.iter().map(|worker| worker.wrong_results).sum();
    let lost = wrong_results + map.count_entries().abs_diff(case.timers.into());
    let mut sample = Sample::new(Faults { lost, ..Faults::default() });
    for (index, metric) in [GET, INSERT, REMOVE].into_iter().enumerate() {
        let total: f64 = costs.iter().map(|cost| cost[index]).sum();
        sample = sample.with(metric, total / f64::from(case.threads));
    }
    // The process is about to exit, and dropping millions of entries is slow.
    std::mem::forget(workers);
    std::mem::forget(map);
    sample
}
