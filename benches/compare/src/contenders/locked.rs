//! Single-threaded crates made thread-safe with mutexes.

use std::future;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Poll;
use std::time::Instant;

use crossbeam_utils::CachePadded;
use tokio::runtime::Runtime;
use tokio_util::time::{DelayQueue, delay_queue};

use super::clocks::{TickConverter, Ticker};
use super::expiry_log;
use super::futures::build_timer_runtime;
use super::traits::{LocalConfig, LocalTimer, SharedConfig, SharedTimer, Value};
use super::wheels::TimerQueue;
use crate::{process_stats, random};

/// High enough that two threads rarely contend for a lock.
const SHARDS_PER_CORE: u32 = 8;

#[inline]
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no thread has panicked")
}

/// One `timer-queue` whose mutex is locked on every call.
pub struct LockedQueue<V>(Mutex<TimerQueue<V>>);

impl<V: Value> LocalTimer for LockedQueue<V> {
    type Handle = timer_queue::Timer;
    type Time = u64;

    fn new(config: LocalConfig) -> Self {
        Self(Mutex::new(TimerQueue::new(config)))
    }

    #[inline]
    fn to_time(&self, ticks: u64) -> u64 {
        ticks
    }

    #[inline]
    fn schedule(&mut self, id: u64, deadline: u64) -> Self::Handle {
        lock(&self.0).schedule(id, deadline)
    }

    #[inline]
    fn cancel(&mut self, id: u64, handle: Self::Handle) -> bool {
        lock(&self.0).cancel(id, handle)
    }

    #[inline]
    fn reset(&mut self, id: u64, handle: &mut Self::Handle, deadline: u64) -> bool {
        lock(&self.0).reset(id, handle, deadline)
    }

    #[inline]
    fn poll(&mut self, now: u64, fire: impl FnMut(u64)) {
        lock(&self.0).poll(now, fire);
    }
}

/// `timer-queue`s chosen by a hash of the id, and one thread that polls them all every tick.
pub struct QueueShards<V> {
    shards: Arc<[CachePadded<Mutex<TimerQueue<V>>>]>,
    route_mask: u64,
    ticks: TickConverter,
    _poller: Ticker,
}

impl<V> QueueShards<V> {
    #[inline]
    fn lock_shard(&self, id: u64) -> MutexGuard<'_, TimerQueue<V>> {
        let hash = random::hash_id(id & self.route_mask);
        lock(&self.shards[random::scale_to_range(hash, self.shards.len() as u32) as usize])
    }
}

impl<V: Value> SharedTimer for QueueShards<V> {
    type Handle = timer_queue::Timer;

    fn start(config: SharedConfig) -> Self {
        let SharedConfig { timers, tick, route_mask, .. } = config;
        let count = process_stats::count_cores() * SHARDS_PER_CORE;
        // Reserve twice the mean, because hashing is uneven. Unused capacity is not resident.
        let shard_config =
            LocalConfig { timers: 2 * timers / count as usize, tick, timeout: tick, aged: false };
        let shards: Arc<[CachePadded<_>]> =
            (0..count).map(|_| Mutex::new(TimerQueue::new(shard_config)).into()).collect();
        let ticks = TickConverter::new(Instant::now(), tick);
        let polled = Arc::clone(&shards);
        let _poller = Ticker::spawn(ticks, move |now| {
            polled.iter().for_each(|shard| lock(shard).poll(now, expiry_log::record));
        });
        Self { shards, route_mask, ticks, _poller }
    }

    #[inline]
    fn schedule_at(&self, id: u64, deadline: Instant) -> Self::Handle {
        let deadline = self.ticks.to_ticks_ceil(deadline);
        self.lock_shard(id).schedule(id, deadline)
    }

    #[inline]
    fn cancel(&self, id: u64, handle: Pin<&mut Self::Handle>) -> bool {
        self.lock_shard(id).cancel(id, *handle)
    }

    #[inline]
    fn reset_at(&self, id: u64, mut handle: Pin<&mut Self::Handle>, deadline: Instant) -> bool {
        let deadline = self.ticks.to_ticks_ceil(deadline);
        self.lock_shard(id).reset(id, &mut handle, deadline)
    }

    fn duplicate(handle: &Self::Handle) -> Option<Self::Handle> {
        Some(*handle)
    }
}

/// One `DelayQueue`, drained by a task.
pub struct LockedDelayQueue<V> {
    queue: Arc<Mutex<DelayQueue<V>>>,
    runtime: Runtime,
}

impl<V: Value> SharedTimer for LockedDelayQueue<V> {
    type Handle = delay_queue::Key;

    fn start(config: SharedConfig) -> Self {
        let runtime = build_timer_runtime();
        let queue = Arc::new(Mutex::new(DelayQueue::with_capacity(config.timers)));
        let drained = Arc::clone(&queue);
        runtime.spawn(tokio::task::unconstrained(future::poll_fn(move |context| {
            let mut queue = lock::<DelayQueue<V>>(&drained);
            while let Poll::Ready(Some(expired)) = queue.poll_expired(context) {
                expiry_log::record(expired.into_inner().into_id());
            }
            Poll::<()>::Pending
        })));
        Self { queue, runtime }
    }

    #[inline]
    fn schedule_at(&self, id: u64, deadline: Instant) -> Self::Handle {
        lock(&self.queue).insert_at(V::new(id), deadline.into())
    }

    #[inline]
    fn cancel(&self, id: u64, handle: Pin<&mut Self::Handle>) -> bool {
        lock(&self.queue).remove(&handle).into_inner().into_id() == id
    }

    #[inline]
    fn reset_at(&self, _id: u64, handle: Pin<&mut Self::Handle>, deadline: Instant) -> bool {
        lock(&self.queue).reset_at(&handle, deadline.into());
        true
    }

    fn duplicate(handle: &Self::Handle) -> Option<Self::Handle> {
        Some(*handle)
    }

    fn with_context<R>(&self, work: impl FnOnce() -> R) -> R {
        let _context = self.runtime.enter();
        work()
    }
}
