//! Samples each worker of a tokio runtime as a reader.
//!
//! Shard owners read tokio's worker metrics from their own threads, so an idle runtime is never
//! woken, and it needs neither a timer nor an I/O driver. A worker publishes its metrics when it
//! parks, and otherwise only once in 61 tasks. So when a worker shows no change, the owner spawns a
//! probe task, which records the worker that runs it.
//!
//! One task owns the [`RuntimeState`]. The workers become readers when that task first runs, so a
//! runtime that is only entered defers nothing. They stop being readers when the runtime drops it.

use std::future::pending;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use tokio::runtime::{Handle, RuntimeMetrics, worker_index};
use tokio::task::AbortHandle;

use super::constants::MIN_SAMPLE_PERIOD;
use super::reader::Sample;
use crate::engine::current_runtime;
use crate::util::{Clock, Nanos};

/// Ends the task that owns the [`RuntimeState`] when the engine is dropped.
#[derive(Default)]
pub(super) struct RuntimeRegistration(OnceLock<AbortHandle>);

impl Drop for RuntimeRegistration {
    fn drop(&mut self) {
        self.0.get().inspect(|task| task.abort());
    }
}

struct RuntimeState {
    handle: Handle,
    metrics: RuntimeMetrics,
    /// The number of probe tasks that each worker has run. Each queued probe holds one clone of
    /// this `Arc`.
    probe_counts: Arc<[AtomicU64]>,
}

impl RuntimeState {
    /// Spawns a probe task, unless one for each worker is queued already.
    fn spawn_probe(&self) {
        if Arc::strong_count(&self.probe_counts) <= self.probe_counts.len() {
            let probe_counts = Arc::clone(&self.probe_counts);
            self.handle.spawn(async move { probe_counts.get(worker_index()?).map(increment) });
        }
    }
}

fn increment(count: &AtomicU64) {
    count.fetch_add(1, Relaxed);
}

impl RuntimeRegistration {
    /// Spawns a task on the calling thread's runtime, if any, that calls `add_worker` for each
    /// worker. `add_worker` returns `None` if the engine has been dropped.
    pub(super) fn register(
        &self,
        clock: Clock,
        add_worker: impl Fn(WorkerSource) -> Option<()> + Send + 'static,
    ) {
        let Some(handle) = current_runtime() else { return };
        let task = handle.clone().spawn(async move {
            let metrics = handle.metrics();
            let probe_counts = (0..metrics.num_workers()).map(|_| AtomicU64::new(0)).collect();
            let runtime = Arc::new(RuntimeState { handle, metrics, probe_counts });
            for index in 0..runtime.probe_counts.len() {
                add_worker(WorkerSource::new(&runtime, index, clock.upper_bound()))?;
            }
            pending::<Option<()>>().await
        });
        _ = self.0.set(task.abort_handle());
    }
}

/// The metrics of one worker that change when it goes from one task to another.
#[derive(Clone, Copy, Default, PartialEq)]
struct WorkerCounters {
    /// Odd while the worker is parked.
    park_unpark_count: u64,
    busy_duration: Duration,
    probe_count: u64,
}

/// One owner's view of one worker.
#[derive(Clone)]
pub(super) struct WorkerSource {
    runtime: Weak<RuntimeState>,
    index: usize,
    counters: WorkerCounters,
    sampled_at: Nanos,
    polled_at: Nanos,
}

impl WorkerSource {
    fn new(runtime: &Arc<RuntimeState>, index: usize, now: Nanos) -> Self {
        let (runtime, counters) = (Arc::downgrade(runtime), WorkerCounters::default());
        Self { runtime, index, counters, sampled_at: now, polled_at: now }
    }

    pub(super) fn is_alive(&self) -> bool {
        self.runtime.strong_count() > 0
    }

    pub(super) fn sample(&mut self, now: Nanos) -> Option<Sample> {
        let runtime = self.runtime.upgrade()?;
        let counters = WorkerCounters {
            park_unpark_count: runtime.metrics.worker_park_unpark_count(self.index),
            busy_duration: runtime.metrics.worker_total_busy_duration(self.index),
            probe_count: runtime.probe_counts[self.index].load(Relaxed),
        };
        let previous = std::mem::replace(&mut self.counters, counters);
        let previous_sample = std::mem::replace(&mut self.sampled_at, now);
        let is_parked = counters.park_unpark_count % 2 == 1;
        if is_parked || counters != previous {
            self.polled_at = now;
        } else if now - self.polled_at >= MIN_SAMPLE_PERIOD / 2 {
            runtime.spawn_probe();
        }
        // A worker parks only when it has no task to run.
        let has_parked = counters.park_unpark_count != previous.park_unpark_count;
        let watermark = match (is_parked, has_parked) {
            (true, _) => now,
            (false, true) => previous_sample,
            (false, false) => Nanos::ZERO,
        };
        Some(Sample { poll_start: self.polled_at, poll_end: self.polled_at, watermark })
    }
}
