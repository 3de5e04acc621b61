//! Timers written with the standard library only.
//!
//! The heap and the sweeps keep their state in an array indexed by id, which models a field in the
//! connection. They need no handle, and store no value except the id.

use std::cmp::Reverse;
use std::collections::binary_heap::PeekMut;
use std::collections::{BTreeMap, BinaryHeap};
use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::clocks::{TickConverter, Ticker};
use super::expiry_log;
use super::traits::{LocalConfig, LocalTimer, SharedConfig, SharedTimer, Value};

const NEVER: u64 = u64::MAX;
const SWEEP_PERIOD: Duration = Duration::from_secs(1);

/// Ordered by deadline, then id. The handle is the deadline.
pub struct BTree<V>(BTreeMap<(u64, u64), V>);

impl<V: Value> LocalTimer for BTree<V> {
    type Handle = u64;
    type Time = u64;

    fn new(_config: LocalConfig) -> Self {
        Self(BTreeMap::new())
    }

    #[inline]
    fn to_time(&self, ticks: u64) -> u64 {
        ticks
    }

    #[inline]
    fn schedule(&mut self, id: u64, deadline: u64) -> u64 {
        self.0.insert((deadline, id), V::new(id));
        deadline
    }

    #[inline]
    fn cancel(&mut self, id: u64, deadline: u64) -> bool {
        self.0.remove(&(deadline, id)).map(V::into_id) == Some(id)
    }

    #[inline]
    fn poll(&mut self, now: u64, mut fire: impl FnMut(u64)) {
        while let Some(first) = self.0.first_entry().filter(|first| first.key().0 <= now) {
            fire(first.remove().into_id());
        }
    }
}

/// A binary heap with lazy resets. A later deadline is only stored in `timers`, and is pushed when
/// the old entry reaches the top of `heap`.
pub struct LazyHeap {
    heap: BinaryHeap<Reverse<(u64, u64)>>,
    timers: Vec<HeapTimer>,
}

#[derive(Clone, Copy)]
struct HeapTimer {
    deadline: u64,
    /// The time of this timer's live heap entry. Any other entry is stale.
    queued: u64,
}

impl HeapTimer {
    const UNUSED: Self = Self { deadline: NEVER, queued: NEVER };
}

impl LocalTimer for LazyHeap {
    type Handle = ();
    type Time = u64;

    fn new(config: LocalConfig) -> Self {
        let heap = BinaryHeap::with_capacity(config.timers);
        Self { heap, timers: vec![HeapTimer::UNUSED; config.timers] }
    }

    #[inline]
    fn to_time(&self, ticks: u64) -> u64 {
        ticks
    }

    #[inline]
    fn schedule(&mut self, id: u64, deadline: u64) {
        let timer = &mut self.timers[id as usize];
        timer.deadline = deadline;
        if deadline < timer.queued {
            timer.queued = deadline;
            self.heap.push(Reverse((deadline, id)));
        }
    }

    #[inline]
    fn cancel(&mut self, id: u64, (): ()) -> bool {
        mem::replace(&mut self.timers[id as usize].deadline, NEVER) != NEVER
    }

    #[inline]
    fn poll(&mut self, now: u64, mut fire: impl FnMut(u64)) {
        while let Some(mut top) = self.heap.peek_mut().filter(|top| top.0.0 <= now) {
            let Reverse((queued, id)) = *top;
            let timer = &mut self.timers[id as usize];
            if timer.queued == queued {
                if (now + 1..NEVER).contains(&timer.deadline) {
                    timer.queued = timer.deadline;
                    *top = Reverse((timer.deadline, id));
                    continue;
                }
                if mem::replace(timer, HeapTimer::UNUSED).deadline != NEVER {
                    fire(id);
                }
            }
            PeekMut::pop(top);
        }
    }
}

/// An array of deadlines, read from end to end once a second.
pub struct Sweep {
    deadlines: Vec<u64>,
    period: u64,
    next_sweep: u64,
}

impl LocalTimer for Sweep {
    type Handle = ();
    type Time = u64;

    fn new(config: LocalConfig) -> Self {
        let period = SWEEP_PERIOD.div_duration_f64(config.tick) as u64;
        Self { deadlines: vec![NEVER; config.timers], period, next_sweep: period }
    }

    #[inline]
    fn to_time(&self, ticks: u64) -> u64 {
        ticks
    }

    #[inline]
    fn schedule(&mut self, id: u64, deadline: u64) {
        self.deadlines[id as usize] = deadline;
    }

    #[inline]
    fn cancel(&mut self, id: u64, (): ()) -> bool {
        mem::replace(&mut self.deadlines[id as usize], NEVER) != NEVER
    }

    #[inline]
    fn poll(&mut self, now: u64, mut fire: impl FnMut(u64)) {
        if now < self.next_sweep {
            return;
        }
        self.next_sweep = now + self.period;
        for (id, deadline) in (0..).zip(&mut self.deadlines) {
            if *deadline <= now {
                *deadline = NEVER;
                fire(id);
            }
        }
    }
}

/// [`Sweep`] on a background thread. A reset is a plain store, so it does not detect a race with
/// the sweep. The array publishes no other data, so every access is `Relaxed`.
pub struct AtomicSweep {
    deadlines: Arc<[AtomicU64]>,
    periods: TickConverter,
    _sweeper: Ticker,
}

impl SharedTimer for AtomicSweep {
    type Handle = ();

    fn start(config: SharedConfig) -> Self {
        let deadlines: Arc<[_]> = (0..config.timers).map(|_| AtomicU64::new(NEVER)).collect();
        let periods = TickConverter::new(Instant::now(), SWEEP_PERIOD);
        let swept = Arc::clone(&deadlines);
        let _sweeper = Ticker::spawn(periods, move |now| {
            for (id, deadline) in (0..).zip(swept.iter()) {
                let take_if_due = |deadline| (deadline <= now).then_some(NEVER);
                if deadline.try_update(Relaxed, Relaxed, take_if_due).is_ok() {
                    expiry_log::record(id);
                }
            }
        });
        Self { deadlines, periods, _sweeper }
    }

    #[inline]
    fn schedule_at(&self, id: u64, deadline: Instant) {
        self.deadlines[id as usize].store(self.periods.to_ticks_ceil(deadline), Relaxed);
    }

    #[inline]
    fn cancel(&self, id: u64, _handle: Pin<&mut ()>) -> bool {
        self.deadlines[id as usize].swap(NEVER, Relaxed) != NEVER
    }

    #[inline]
    fn reset_at(&self, id: u64, _handle: Pin<&mut ()>, deadline: Instant) -> bool {
        self.schedule_at(id, deadline);
        true
    }

    fn duplicate((): &()) -> Option<()> {
        Some(())
    }
}
