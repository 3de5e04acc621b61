//! The registry of running jobs, which lets `cancel_and_wait` wait for one.
//!
//! A slot's state cannot show that a job is running, because the timer ends when its last run starts.
//! So each shard publishes its thread's job in `current_job`, and lists the runs that it has passed
//! to an executor in a table. Scheduling and a plain `cancel` never access either.
//!
//! Only the shard's thread writes `current_job`. Executors and waiters share the table under a mutex.
//!
//! # Races
//!
//! - **A cancel against the start of a run.** The shard sets `current_job` *before* the CAS that
//!   acquires the job, and inserts an executor's run *before* it clears `current_job`. A thread
//!   whose cancel lost to that CAS therefore finds the job in `current_job` or in the table until
//!   the run has finished.
//! - **A waiter against the end of a run.** The waiter sets `has_new_waiter` and then reads
//!   `current_job`. The shard clears `current_job` and then reads `has_new_waiter`. So either the
//!   waiter does not wait, or the shard notifies it.
//!
//! Each awaited job has its own [`Event`], so the end of a run wakes only that job's waiters.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::ControlFlow;
use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use event_listener::{Event, EventListener, Listener};

use crate::key::Key;
use crate::sys::sync::{AtomicBool, AtomicU64, Mutex, MutexGuard};
use crate::util::set_engine_thread;

/// The value of `current_job` between jobs.
const NO_JOB: u64 = 0;
/// The run table does not shrink below the capacity for this many runs.
const MIN_TABLE_LEN: usize = 256;

/// One shard's running jobs.
pub(crate) struct RunRegistry {
    /// The [hash](hash_key) of the job that the shard's thread is acquiring or running, or `NO_JOB`.
    current_job: AtomicU64,
    /// Set by each waiter and cleared by the shard's thread, both with `table` locked.
    has_new_waiter: AtomicBool,
    table: Mutex<RunTable>,
}

#[derive(Default)]
struct RunTable {
    /// The runs that executors hold.
    runs: HashMap<Key, (RunId, RunStatus)>,
    last_run_id: u32,
    /// An event for each running job that has waiters.
    events: HashMap<Key, Event>,
}

/// Distinguishes a repeating job's runs. The next run may be inserted before the previous run is
/// removed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct RunId(u32);

#[derive(Clone, Copy, PartialEq, Eq)]
enum RunStatus {
    /// A job's only run. Its timer has ended, so only removing it from the table can cancel it.
    QueuedOnce,
    /// A run of a repeating job, which detects a cancel in the slot's state.
    QueuedRepeating,
    Started,
}

impl RunRegistry {
    pub(crate) fn new() -> Self {
        Self {
            current_job: AtomicU64::new(NO_JOB),
            has_new_waiter: AtomicBool::new(false),
            table: Mutex::default(),
        }
    }

    /// The shard's thread calls this before it tries to acquire the job `key`.
    #[inline]
    pub(crate) fn set_current_job(&self, key: Key) {
        // Release: pairs with the load of `current_job` in `check_or_listen`. A waiter for the
        // previous job that reads this value must see all of that job's effects.
        self.current_job.store(hash_key(key), Release);
    }

    /// The shard's thread calls this when it has finished the job `key`, or inserted its run.
    #[inline]
    pub(crate) fn clear_current_job(&self, key: Key) {
        // SeqCst: pairs with the load of `current_job` in `check_or_listen`. With a weaker
        // ordering, the shard and a waiter could each miss the other's store, and the waiter would
        // never be notified.
        self.current_job.store(NO_JOB, SeqCst);
        // SeqCst: pairs with the store of `has_new_waiter` in `check_or_listen`, for the same
        // reason.
        if self.has_new_waiter.load(SeqCst) {
            let table = self.lock_table();
            self.has_new_waiter.store(false, Relaxed);
            notify_waiters(table, key);
        }
    }

    /// Records a run that is about to be passed to an executor.
    pub(crate) fn insert_run(&self, key: Key, repeats: bool) -> RunId {
        let mut table = self.lock_table();
        table.last_run_id = table.last_run_id.wrapping_add(1);
        let run_id = RunId(table.last_run_id);
        let status = if repeats { RunStatus::QueuedRepeating } else { RunStatus::QueuedOnce };
        table.runs.insert(key, (run_id, status));
        run_id
    }

    /// Marks an executor's run as started. Returns `false` if a waiter has cancelled it.
    pub(crate) fn try_start_run(&self, key: Key) -> bool {
        let mut table = self.lock_table();
        let Some((_, status)) = table.runs.get_mut(&key) else { return false };
        *status = RunStatus::Started;
        true
    }

    /// Removes an executor's run, and notifies the job's waiters.
    pub(crate) fn remove_run(&self, key: Key, run_id: RunId) {
        let mut table = self.lock_table();
        if table.runs.get(&key).is_some_and(|&(id, _)| id == run_id) {
            table.runs.remove(&key);
        }
        let required_len = table.runs.len().max(MIN_TABLE_LEN);
        if table.runs.capacity() > 8 * required_len {
            table.runs.shrink_to(2 * required_len);
            table.events.shrink_to_fit();
        }
        notify_waiters(table, key);
    }

    /// Blocks until the job `key`, whose timer has ended, is not running. Returns `true` if this
    /// cancelled its only run in an executor's queue.
    pub(super) fn wait_blocking(&self, key: Key) -> bool {
        let Some(_edge) = WaitEdge::try_insert(key) else { return false };
        loop {
            match self.check_or_listen(key) {
                ControlFlow::Break(has_cancelled) => return has_cancelled,
                ControlFlow::Continue(listener) => listener.wait(),
            }
        }
    }

    /// As [`Self::wait_blocking`], without blocking the thread.
    #[cfg(feature = "tokio")]
    pub(super) async fn wait_async(&self, key: Key) -> bool {
        let Some(_edge) = WaitEdge::try_insert(key) else { return false };
        loop {
            match self.check_or_listen(key) {
                ControlFlow::Break(has_cancelled) => return has_cancelled,
                ControlFlow::Continue(listener) => listener.await,
            }
        }
    }

    /// Returns the result of the wait, or a listener if the job `key` is still running.
    pub(crate) fn check_or_listen(&self, key: Key) -> ControlFlow<bool, EventListener> {
        let mut table = self.lock_table();
        // SeqCst: pairs with the load of `has_new_waiter` in `clear_current_job`.
        self.has_new_waiter.store(true, SeqCst);
        // SeqCst: pairs with the stores of `current_job` in `clear_current_job` and
        // `set_current_job`.
        let is_current = self.current_job.load(SeqCst) == hash_key(key);
        let status = table.runs.get(&key).map(|&(_, status)| status);
        if status == Some(RunStatus::QueuedOnce) {
            table.runs.remove(&key);
            ControlFlow::Break(true)
        } else if is_current || status == Some(RunStatus::Started) {
            ControlFlow::Continue(table.events.entry(key).or_default().listen())
        } else {
            ControlFlow::Break(false)
        }
    }

    fn lock_table(&self) -> MutexGuard<'_, RunTable> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Wakes the waiters of the job `key`. It unlocks `table` first, because wakers are user code.
fn notify_waiters(mut table: MutexGuard<'_, RunTable>, key: Key) {
    let event = table.events.remove(&key);
    drop(table);
    if let Some(event) = event {
        event.notify(usize::MAX);
    }
}

/// Hashes `key` to fit in one atomic. The result is never `NO_JOB`.
#[inline]
fn hash_key(key: Key) -> u64 {
    let (high, low) = ((key.to_bits() >> 64) as u64, key.to_bits() as u64);
    high.wrapping_mul(0x9E37_79B9_7F4A_7C15) ^ low | 1 << 63
}

thread_local! {
    /// The job whose code this thread is running.
    static CALLING_JOB: Cell<Option<Key>> = const { Cell::new(None) };
}

/// Runs `user_code` as part of the job `key`, so that it waits neither for that job nor for an
/// engine's threads. `user_code` must not unwind.
pub(super) fn run_as_job<R>(key: Key, user_code: impl FnOnce() -> R) -> R {
    let outer_job = CALLING_JOB.replace(Some(key));
    let was_engine_thread = set_engine_thread(true);
    let result = user_code();
    CALLING_JOB.set(outer_job);
    set_engine_thread(was_engine_thread);
    result
}

/// The wait-for graph of all engines' jobs, which never has a cycle. It maps the key bits of a waiting
/// job and of its target to the number of such waits.
static WAIT_GRAPH: std::sync::Mutex<BTreeMap<(u128, u128), usize>> =
    std::sync::Mutex::new(BTreeMap::new());

/// One wait in [`WAIT_GRAPH`], until it is dropped. It holds `None` if the waiter is not a job.
struct WaitEdge(Option<(u128, u128)>);

impl WaitEdge {
    /// Returns `None` if waiting would deadlock: `target` is the calling job, or is waiting for it
    /// directly or through other jobs.
    fn try_insert(target: Key) -> Option<Self> {
        let Some(waiter) = CALLING_JOB.get() else { return Some(Self(None)) };
        let (waiter, target) = (waiter.to_bits(), target.to_bits());
        let mut graph = WAIT_GRAPH.lock().unwrap_or_else(PoisonError::into_inner);
        let (mut stack, mut visited) = (vec![target], HashSet::new());
        while let Some(job) = stack.pop() {
            if job == waiter {
                return None;
            }
            if visited.insert(job) {
                stack.extend(graph.range((job, 0)..=(job, u128::MAX)).map(|(edge, _)| edge.1));
            }
        }
        *graph.entry((waiter, target)).or_default() += 1;
        Some(Self(Some((waiter, target))))
    }
}

impl Drop for WaitEdge {
    fn drop(&mut self) {
        let Some(edge) = self.0 else { return };
        let mut graph = WAIT_GRAPH.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(wait_count @ 2..) = graph.remove(&edge) {
            graph.insert(edge, wait_count - 1);
        }
    }
}
