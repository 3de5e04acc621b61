//! The operations that any thread may call on an engine.
//!
//! None of them waits. Each decides its race by a CAS on a slot's state, and then notifies the
//! shard's owner if that left the slot unregistered.
//!
//! Stopping races with scheduling. A shutdown sets `is_stopped` and then scans the slab. `schedule`
//! arms its slot and then reads `is_stopped`. Both are sequentially consistent, so the scan finds
//! the timer or `schedule` sees the flag. If both happen, the thread whose CAS ends the timer gets
//! the value.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Instant;

use crossbeam_utils::CachePadded;

use super::counters::Counters;
use super::notification_queue::NotificationQueue;
use super::pages::SlotRef;
use super::slab::Slab;
use super::slot_state::{Flag, SlotState, Tag, TimerState};
use super::stats::{ShardStats, Stats};
use super::storage::Storage;
use crate::error::{Reason, ScheduleError};
use crate::key::{Generation, Issuer, Key, ShardId, ShortKey, Slot};
use crate::route::Route;
use crate::sys::process::ForkGuard;
use crate::sys::sync::{AtomicBool, AtomicUsize, pin, thread_index};
use crate::util::{Clock, ClockListener, Nanos, Tick, TickScale};

/// The number of keys by which a batch's prefetches run ahead of its operations.
const PREFETCH_DISTANCE: usize = 16;
/// If a shard's owner lags the clock by less than this and has no deferred timers, `stats` reports
/// zero for `overdue` without scanning the slab.
const OVERDUE_THRESHOLD: Nanos = Nanos::from_millis(10);

/// The builder's settings that the shards need, after validation.
pub(crate) struct ShardConfig {
    pub(crate) scale: TickScale,
    pub(crate) clock: Clock,
    /// For each shard, the CPU core that its owner may pin itself to.
    pub(crate) cores: Vec<Option<usize>>,
    pub(crate) ring_capacity: usize,
    pub(crate) max_timers: Option<usize>,
}

/// The part of an engine that all threads share.
pub(crate) struct Shared<S> {
    pub(super) issuer: Issuer,
    pub(crate) scale: TickScale,
    pub(crate) clock: Clock,
    /// Contiguous, so that a key leads to its slot with as few loads as possible.
    pub(super) slabs: Arc<[Slab<S>]>,
    controls: Box<[ShardControl]>,
    /// The number of additional timers that `max_timers` allows.
    permits: Option<CachePadded<AtomicUsize>>,
    /// Armed once threads are spawned for the shards, since a forked child has none of them.
    pub(crate) fork_guard: ForkGuard,
}

/// Everything that callers share with one shard's owner, other than the slab.
pub(super) struct ShardControl {
    pub(super) notifications: NotificationQueue,
    pub(super) counters: Counters,
    pub(super) core: Option<usize>,
    is_stopped: AtomicBool,
    /// Set by the first [`Drain`](super::Drain). A second drain could take a timer that the first
    /// drain missed, and that `schedule` is about to withdraw.
    pub(super) is_draining: AtomicBool,
}

// User code never runs in the middle of a change, so a panic cannot leave one incomplete.
impl<S> UnwindSafe for Shared<S> {}
impl<S> RefUnwindSafe for Shared<S> {}

/// The operations on timers.
impl<S: Storage> Shared<S> {
    /// Returns `None` if memory allocation fails.
    pub(super) fn new(config: ShardConfig) -> Option<Self> {
        let new_control = |&core| {
            Some(ShardControl {
                notifications: NotificationQueue::new(config.ring_capacity)?,
                counters: Counters::new(),
                core,
                is_stopped: AtomicBool::new(false),
                is_draining: AtomicBool::new(false),
            })
        };
        Some(Self {
            issuer: Issuer::unique(),
            scale: config.scale,
            clock: config.clock,
            slabs: config.cores.iter().map(|_| Slab::new()).collect(),
            controls: config.cores.iter().map(new_control).collect::<Option<_>>()?,
            permits: config.max_timers.map(|count| CachePadded::new(AtomicUsize::new(count))),
            fork_guard: ForkGuard::new(),
        })
    }

    /// Starts a timer at `tick`, or at the shard's next tick if `tick` has passed.
    #[inline(always)]
    pub(crate) fn schedule(
        &self,
        route: Route,
        tick: Tick,
        tag: Tag,
        mut value: S::Value,
    ) -> Result<Key, ScheduleError<S::Value>> {
        let shard = self.shard_of(route);
        let Some(slab) = self.slabs.get(shard.index()) else {
            return Err(ScheduleError::new(Reason::NoSuchShard, value));
        };
        if self.is_shard_stopped(shard) {
            return Err(self.record_refusal(shard, Reason::Stopped, value));
        }
        if !self.try_acquire_permit() {
            return Err(self.record_refusal(shard, Reason::Full, value));
        }
        let (slot, state) = loop {
            match slab.insert(value, tick, tag) {
                Ok(armed) => break armed,
                Err(unused) => value = unused,
            }
            if let Err(reason) = self.grow(shard) {
                self.release_permit();
                return Err(self.record_refusal(shard, reason, value));
            }
        };
        let key = self.issuer.key(shard, slot, state.generation());
        // A shutdown's scan may have passed the slot before it was armed.
        if self.is_shard_stopped(shard) {
            return self.withdraw(key);
        }
        self.notify(shard, slot, state);
        Ok(key)
    }

    /// Changes a pending timer's tick or tag. Returns `false` if it has ended or `change` returns `None`.
    ///
    /// `change` is also given the shard's `min_tick`, the first tick that its owner has yet to
    /// poll. It is called again if another thread changes the timer first.
    #[inline(always)]
    pub(crate) fn update(
        &self,
        key: Key,
        mut change: impl FnMut(TimerState, Tick) -> Option<TimerState>,
    ) -> bool {
        let Some((slab, slot, generation)) = self.find(key) else { return false };
        // The processor overlaps the cache misses of as many calls as fit in its reorder window. So
        // the usual case, one attempt to postpone a registered timer, is kept short.
        let state = slot.load();
        if state.is_pending(generation)
            && let Some(timer) = change(state.timer(), slab.min_tick())
            && state.has(Flag::REGISTERED)
            && timer.tick >= state.tick()
        {
            // A busy connection is reset many times within one tick, and then needs no write.
            let next = state.with_timer(timer);
            if next == state || slot.compare_exchange(state, next).is_ok() {
                return true;
            }
        }
        self.update_and_notify(key, change)
    }

    /// As [`Self::update`], for a change that depends on the timer's storage. It pins an epoch.
    pub(crate) fn update_with_storage(
        &self,
        key: Key,
        mut change: impl FnMut(TimerState, Tick, &S) -> Option<TimerState>,
    ) -> bool {
        let Some((_, slot, _)) = self.find(key) else { return false };
        slot.prefetch_storage();
        self.update_and_notify(key, |state, min_tick| {
            change(state, min_tick, slot.pinned_storage(&pin())?)
        })
    }

    /// As [`Self::update`], for each of a shard's timers. A timer armed during the scan may be
    /// missed.
    pub(crate) fn update_all(
        &self,
        shard: ShardId,
        mut change: impl FnMut(TimerState, Tick) -> Option<TimerState>,
    ) {
        for (slot, state) in self.slab(shard).pages.armed_slots_from(0) {
            self.update(self.issuer.key(shard, slot.index, state.generation()), &mut change);
        }
    }

    /// Makes a pending timer due now, ahead of all others.
    pub(crate) fn evict(&self, key: Key) -> bool {
        self.update(key, |state, _| Some(state.evicted()))
    }

    /// Ends a pending timer. Returns `None` if it had already ended, and `Some(None)` if its value is
    /// borrowed. The borrower then keeps the value.
    #[inline(always)]
    pub(crate) fn cancel(&self, key: Key) -> Option<Option<S::Value>> {
        let (slab, slot, generation) = self.find(key)?;
        slot.prefetch_storage();
        let mut state = slot.load();
        while state.is_pending(generation) {
            match slab.try_end(slot, state, state.ended()) {
                Ok(value) => return Some(value.inspect(|_| self.release_permit())),
                Err(found) => state = found,
            }
        }
        None
    }

    /// The general case of [`Self::update`]. It makes the CAS even if nothing changes, because only
    /// a successful CAS proves that what `change` read belonged to this timer.
    #[inline(never)]
    fn update_and_notify(
        &self,
        key: Key,
        mut change: impl FnMut(TimerState, Tick) -> Option<TimerState>,
    ) -> bool {
        let Some((slab, slot, generation)) = self.find(key) else { return false };
        let mut state = slot.load();
        while state.is_pending(generation)
            && let Some(timer) = change(state.timer(), slab.min_tick())
        {
            let next = state.with_timer(timer);
            match slot.compare_exchange(state, next) {
                Ok(()) => {
                    self.notify(key.shard(), slot.index, next);
                    return true;
                }
                Err(found) => state = found,
            }
        }
        false
    }

    /// Cancels a timer that was armed as its shard stopped, unless the shutdown has taken it already.
    #[cold]
    pub(super) fn withdraw(&self, key: Key) -> Result<Key, ScheduleError<S::Value>> {
        match self.cancel(key).flatten() {
            Some(value) => Err(self.record_refusal(key.shard(), Reason::Stopped, value)),
            None => Ok(key),
        }
    }

    #[cold]
    pub(super) fn grow(&self, shard: ShardId) -> Result<(), Reason> {
        self.slab(shard).grow()?;
        // The owner must learn that it has a page to release later.
        if self.slab(shard).has_releasable_pages() {
            self.unpark(shard);
        }
        Ok(())
    }
}

/// Queries, and the engine as a whole.
impl<S> Shared<S> {
    /// The state of a pending timer.
    pub(crate) fn state(&self, key: Key) -> Option<TimerState> {
        let (_, slot, generation) = self.find(key)?;
        Some(slot.load()).filter(|state| state.is_pending(generation)).map(SlotState::timer)
    }

    /// The key of the pending timer in `slot`. The caller must know which timer that is.
    #[cfg(feature = "map")]
    pub(crate) fn key_in_slot(&self, shard: ShardId, slot: Slot) -> Option<Key> {
        let state = self.slab(shard).pages.known_slot(slot).load();
        state.has(Flag::ARMED).then(|| self.issuer.key(shard, slot, state.generation()))
    }

    /// A pending timer's deadline, rounded up to its tick.
    pub(crate) fn deadline(&self, key: Key) -> Option<Instant> {
        let state = self.state(key)?;
        Some(self.scale.instant(self.due_tick(key.shard(), state)))
    }

    /// Prefetches the timer's state and, if `with_value`, its value.
    #[inline]
    pub(crate) fn prefetch(&self, key: Key, with_value: bool) {
        if let Some((_, slot, _)) = self.find(key) {
            slot.prefetch_state();
            if with_value {
                slot.prefetch_storage();
            }
        }
    }

    /// Calls `apply` on each of `keys` after prefetching it, and counts the `true` results.
    #[inline]
    pub(crate) fn count_prefetched(
        &self,
        keys: impl Iterator<Item = Key> + Clone,
        with_value: bool,
        mut apply: impl FnMut(Key) -> bool,
    ) -> usize {
        let mut ahead = keys.clone().map(|key| self.prefetch(key, with_value));
        ahead.nth(PREFETCH_DISTANCE - 1);
        keys.filter(|&key| (ahead.next(), apply(key)).1).count()
    }

    pub(crate) fn shard_ids(&self) -> impl ExactSizeIterator<Item = ShardId> + use<S> {
        (0..self.slabs.len()).map(ShardId::new)
    }

    #[inline]
    pub(crate) fn shard_of(&self, route: Route) -> ShardId {
        route.shard(self.slabs.len())
    }

    /// The shard for a timer that has no route. Threads are assigned to the shards round-robin.
    pub(crate) fn shard_of_this_thread(&self) -> ShardId {
        ShardId::new(thread_index(self.slabs.len()))
    }

    /// The first tick that is at least `delay` from now.
    #[inline(always)]
    pub(crate) fn tick_after(&self, delay: impl Into<Nanos>) -> Tick {
        self.scale.round_up(self.clock.upper_bound() + delay.into())
    }

    /// The first tick that the shard's owner has yet to poll. Zero if there is no such shard.
    #[inline]
    pub(crate) fn min_tick(&self, shard: ShardId) -> Tick {
        self.slabs.get(shard.index()).map_or(Tick::ZERO, Slab::min_tick)
    }

    /// The tick to report for a timer. An evicted timer is due at the last tick that was polled.
    pub(crate) fn due_tick(&self, shard: ShardId, state: TimerState) -> Tick {
        if state.is_evicted() { self.min_tick(shard) - 1 } else { state.tick }
    }

    pub(crate) fn expand_key(&self, key: ShortKey) -> Key {
        key.issued_by(self.issuer)
    }

    /// Wakes a shard's owner if it is parked.
    pub(crate) fn unpark(&self, shard: ShardId) {
        self.control(shard).notifications.parker.unpark();
    }

    pub(crate) fn stop(&self) {
        self.shard_ids().for_each(|shard| self.stop_shard(shard));
    }

    pub(super) fn stop_shard(&self, shard: ShardId) {
        // Relaxed: `unpark` begins with the `SeqCst` fence that orders this store.
        self.control(shard).is_stopped.store(true, Relaxed);
        self.unpark(shard);
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.shard_ids().all(|shard| self.is_shard_stopped(shard))
    }

    #[inline]
    pub(crate) fn is_shard_stopped(&self, shard: ShardId) -> bool {
        // SeqCst: pairs with the fences in `unpark` and `announce`. With a weaker ordering, a timer
        // could be armed in a slot that a shutdown has already scanned, or the owner could sleep
        // through a stop.
        self.control(shard).is_stopped.load(SeqCst) || self.fork_guard.is_in_child()
    }

    pub(crate) fn len(&self) -> usize {
        self.slabs.iter().map(Slab::len).sum()
    }

    pub(crate) fn counters(&self, shard: ShardId) -> &Counters {
        &self.control(shard).counters
    }

    pub(crate) fn stats(&self) -> Stats {
        let shard_stats = |shard| {
            let (slab, notifications) = (self.slab(shard), &self.control(shard).notifications);
            let counted = self.counters(shard).snapshot(shard);
            ShardStats {
                pending: slab.len(),
                overdue: self.measure_overdue_time(shard).into(),
                ring_overflows: notifications.overflow_count(),
                panics: counted.panics + notifications.parker.panic_count(),
                bytes: counted.bytes + slab.bytes() + notifications.ring.bytes(),
                ..counted
            }
        };
        Stats { shards: self.shard_ids().map(shard_stats).collect() }
    }

    /// How long ago the shard's earliest timer fell due. A blocked owner cannot report that, so this
    /// scans the slab, but only if the owner may have fallen behind.
    fn measure_overdue_time(&self, shard: ShardId) -> Nanos {
        let (ShardControl { notifications, counters, .. }, now) =
            (self.control(shard), self.clock.exact());
        let time_since = |tick| now - self.scale.start_of(tick).unwrap_or(now);
        let next_due = notifications.parker.parked_until().unwrap_or(Tick(counters.cursor.get()));
        let may_be_behind =
            time_since(next_due) >= OVERDUE_THRESHOLD || counters.deferred.get() > 0;
        if !may_be_behind || self.is_shard_stopped(shard) {
            return Nanos::ZERO;
        }
        let states = self.slab(shard).pages.armed_slots_from(0).map(|(_, state)| state);
        let ticks = states
            .filter(|state| state.can_fire())
            .map(|state| self.due_tick(shard, state.timer()));
        ticks.min().map_or(Nanos::ZERO, time_since)
    }

    pub(super) fn slab(&self, shard: ShardId) -> &Slab<S> {
        &self.slabs[shard.index()]
    }

    pub(super) fn control(&self, shard: ShardId) -> &ShardControl {
        &self.controls[shard.index()]
    }

    /// The slot that `key` names, and the generation that its timer has. `None` for a foreign key.
    #[inline]
    pub(super) fn find(&self, key: Key) -> Option<(&Slab<S>, SlotRef<'_, S>, Generation)> {
        let (shard_index, generation) = self.issuer.decode(key);
        let slab = self.slabs.get(usize::try_from(shard_index).ok()?)?;
        Some((slab, slab.pages.slot(key.slot())?, generation))
    }

    /// Notifies the owner if `state`, which the caller has just stored in `slot`, is not
    /// `REGISTERED`. That maintains the parent module's invariant. It notifies even if the slot was
    /// unregistered before, because the thread that cleared `REGISTERED` may be paused before its
    /// own notification.
    #[inline]
    pub(super) fn notify(&self, shard: ShardId, slot: Slot, state: SlotState) {
        if !state.has(Flag::REGISTERED) {
            self.control(shard).notifications.send(&self.slab(shard).pages, slot, state.timer());
        }
    }

    pub(super) fn try_acquire_permit(&self) -> bool {
        let decrement = |count: usize| count.checked_sub(1);
        self.permits
            .as_ref()
            .is_none_or(|permits| permits.try_update(Relaxed, Relaxed, decrement).is_ok())
    }

    pub(super) fn release_permit(&self) {
        if let Some(permits) = &self.permits {
            permits.fetch_add(1, Relaxed);
        }
    }

    #[cold]
    fn record_refusal<V>(&self, shard: ShardId, reason: Reason, value: V) -> ScheduleError<V> {
        self.counters(shard).count_refusal();
        ScheduleError::new(reason, value)
    }
}

impl<S: Send + Sync> ClockListener for Shared<S> {
    fn on_advance(&self) {
        self.shard_ids().for_each(|shard| self.unpark(shard));
    }
}
