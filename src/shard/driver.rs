//! A shard as its owner sees it: the buckets, and the loop that keeps them consistent with the slab.
//!
//! A pending timer that is not in the buckets has a notification in the queue. So the owner reads the
//! queue whenever time advances, before it reports that nothing is due, and after it announces a park.
//! The one exception is a timer that its layer has [deferred](Due::defer), and will retry.
//!
//! Every owner follows one protocol: [`pop`](Driver::pop) until `None`,
//! [`prepare_to_park`](Driver::prepare_to_park), sleep until that timeout or a call of the
//! [waker](Driver::wake_with), and [`mark_running`](Driver::mark_running).

#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use super::counters::Counters;
use super::drain::Drain;
use super::due::Due;
use super::parker::{Parker, WakeFn};
use super::ring::Head;
use super::shared::{ShardConfig, Shared};
use super::slab_owner::SlabOwner;
use super::storage::Storage;
use crate::key::{ShardId, Slot};
use crate::sys::process;
use crate::util::page::PageReleaser;
use crate::util::{InstantCache, Nanos, Tick};
use crate::wheel::buckets::{Buckets, DeferredTimer, MAX_DEFERRALS_PER_POLL, Slots};

/// The owner's handle to a shard. Dropping it stops the shard and drops its timers.
pub(crate) struct Driver<S: Storage> {
    shared: Arc<Shared<S>>,
    id: ShardId,
    slab: SlabOwner<S>,
    queue_head: Head,
    /// The only strong reference to the waker, so that the epoch collector never drops user code.
    waker: Option<Arc<WakeFn>>,
    buckets: Buckets,
    page_releaser: PageReleaser,
    instants: InstantCache,
    /// The latest time that was polled.
    now: Nanos,
    /// The start time of the first tick that has not been polled.
    next_tick_start: Nanos,
    /// Whether `pop` has run out of due timers since the current tick began.
    is_caught_up: bool,
    is_parked: bool,
    has_reported_stop: bool,
}

impl<S: Storage> Driver<S> {
    /// Builds an engine, and returns the driver of each shard in order. `None` if allocation fails.
    pub(crate) fn build_all(config: ShardConfig) -> Option<Vec<Self>>
    where
        S: Send + Sync + 'static,
    {
        let shared = Arc::new(Shared::new(config)?);
        if let Some(clock) = shared.clock.manual() {
            clock.add_listener(Arc::<Shared<S>>::downgrade(&shared));
        }
        let new_driver = |id: ShardId| Self {
            shared: Arc::clone(&shared),
            id,
            // SAFETY: the slabs are new, and each index is used once.
            slab: unsafe { SlabOwner::new(Arc::clone(&shared.slabs), id.index()) },
            queue_head: Head::default(),
            waker: None,
            buckets: Buckets::new(),
            page_releaser: PageReleaser::default(),
            instants: InstantCache::new(&shared.scale),
            now: Nanos::ZERO,
            next_tick_start: Nanos::ZERO,
            is_caught_up: true,
            is_parked: false,
            has_reported_stop: false,
        };
        Some(shared.shard_ids().map(new_driver).collect())
    }

    pub(crate) fn shared(&self) -> &Arc<Shared<S>> {
        &self.shared
    }

    pub(crate) fn id(&self) -> ShardId {
        self.id
    }

    /// The number of this shard's timers.
    pub(crate) fn len(&self) -> usize {
        self.slab.slab().len()
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.shared.is_shard_stopped(self.id)
    }

    pub(crate) fn counters(&self) -> &Counters {
        self.shared.counters(self.id)
    }

    /// Calls `on_expire` for each timer that is due at `now`, until it returns an event. Evicted
    /// timers come first, and then the rest in tick order.
    ///
    /// `on_expire` ends, re-arms, defers or borrows the timer. It must not run user code. If it
    /// leaves the timer due, it is called again. After `MAX_DEFERRALS_PER_POLL` deferrals, `pop`
    /// returns `None`, and `prepare_to_park` returns zero.
    #[inline]
    pub(crate) fn pop<E>(
        &mut self,
        now: Nanos,
        mut on_expire: impl FnMut(&mut Due<'_, S>) -> Option<E>,
    ) -> Option<E> {
        if !self.advance(now) {
            return None;
        }
        let (mut has_read_queue, mut deferral_count) = (false, 0);
        loop {
            while let Some(slot) =
                self.slab.pop_evicted().or_else(|| self.buckets.pop_due(&mut self.slab))
            {
                let (event, is_deferred) = self.expire_if_due(slot, &mut on_expire);
                deferral_count += usize::from(is_deferred);
                if event.is_some() || deferral_count == MAX_DEFERRALS_PER_POLL {
                    return event;
                }
            }
            // Read the queue at most once here, so that continuous notifications cannot keep the
            // owner in this loop.
            if has_read_queue || !self.read_notifications() {
                break;
            }
            has_read_queue = true;
        }
        self.is_caught_up = true;
        self.run_maintenance();
        None
    }

    /// As [`Self::pop`], for evicted timers only.
    pub(crate) fn pop_evicted<E>(
        &mut self,
        now: Nanos,
        mut on_expire: impl FnMut(&mut Due<'_, S>) -> Option<E>,
    ) -> Option<E> {
        while self.advance(now)
            && let Some(slot) = self.slab.pop_evicted()
        {
            if let (Some(event), _) = self.expire_if_due(slot, &mut on_expire) {
                return Some(event);
            }
        }
        None
    }

    /// Calls `on_expire` again for a deferred timer, unless the timer has been reset or has ended.
    pub(crate) fn retry<E>(
        &mut self,
        timer: DeferredTimer,
        now: Nanos,
        on_expire: impl FnOnce(&mut Due<'_, S>) -> Option<E>,
    ) -> Option<E> {
        self.now = self.now.max(now);
        // A thread that changed the timer found `REGISTERED` clear, and so sent a notification.
        let state = self.slab.slot(timer.slot).load();
        let is_unchanged = state.can_fire() && state.tick() == timer.tick && !self.is_stopped();
        if is_unchanged { self.expire_if_due(timer.slot, on_expire).0 } else { None }
    }

    /// Prefetches what [`Self::retry`] will access.
    pub(crate) fn prefetch(&self, timer: DeferredTimer) {
        self.slab.prefetch_for_fire(timer.slot);
    }

    /// How long the owner may sleep from `now`. A caller that sets an earlier deadline will wake
    /// it.
    pub(crate) fn prepare_to_park(&mut self, now: Nanos) -> Option<Duration> {
        self.read_notifications();
        let mut tick = self.next_tick();
        self.parker().announce(tick);
        if self.read_notifications() {
            tick = tick.min(self.next_tick());
            self.parker().set_next_wake(tick);
        }
        self.counters().bucket_bytes.set(self.buckets.bytes() as u64);
        if self.is_stopped() {
            // The stop's unpark may have ended an earlier park. Return zero once, so that the
            // owner's loop sees that the shard has stopped.
            let is_reported = std::mem::replace(&mut self.has_reported_stop, true);
            return if is_reported { None } else { Some(Duration::ZERO) };
        }
        // Likewise, a manual clock may have jumped since the owner read it.
        let clock = &self.shared.clock;
        let now = if clock.manual().is_some() { now.max(clock.exact()) } else { now };
        let maintenance_at = self.slab.needs_maintenance().then(|| self.page_releaser.due_at());
        let timeout = self.shared.scale.time_until(tick, maintenance_at, now.max(self.now));
        self.is_parked = timeout != Some(Duration::ZERO);
        timeout
    }

    /// No timer that the owner knows of is due before this tick. A tick that has already been
    /// polled means that a timer may be due now.
    pub(crate) fn next_tick(&self) -> Tick {
        if self.slab.has_evicted() { self.buckets.polled() } else { self.buckets.next_wake() }
    }

    /// Tells callers that they need not wake the owner until it next prepares to park.
    pub(crate) fn mark_running(&mut self) {
        self.parker().set_next_wake(Parker::RUNNING);
    }

    /// Counts the end of the park that was last announced, if it has not been counted yet.
    pub(crate) fn count_wakeup(&mut self) {
        if std::mem::take(&mut self.is_parked) {
            self.counters().wakeups.add(1);
        }
    }

    /// Sets how callers unpark the owner.
    pub(crate) fn wake_with(&mut self, waker: Arc<WakeFn>) {
        self.parker().set_waker(&waker);
        self.waker = Some(waker);
    }

    /// Returns `false` if the shard has no CPU core assigned, or the system call fails.
    pub(crate) fn pin_current_thread(&self) -> bool {
        let core =
            self.shared.control(self.id).core.filter(|&core| process::pin_current_thread(core));
        self.counters().pinned_core.set(core.map_or(0, |core| core as u64 + 1));
        core.is_some()
    }

    fn parker(&self) -> &Parker {
        &self.shared.control(self.id).notifications.parker
    }

    /// Moves the wheel to `now`. Returns `false` if the shard has stopped.
    #[inline]
    fn advance(&mut self, now: Nanos) -> bool {
        if self.is_stopped() {
            return false;
        }
        self.count_wakeup();
        self.now = self.now.max(now);
        if self.now >= self.next_tick_start {
            self.begin_tick();
        }
        if self.shared.control(self.id).notifications.take_eviction_flag() {
            self.read_notifications();
        }
        true
    }

    /// Calls `on_expire` for a slot that is out of the buckets, if its timer is due. Returns the
    /// event, and whether the timer was deferred.
    #[inline]
    fn expire_if_due<E>(
        &mut self,
        index: Slot,
        on_expire: impl FnOnce(&mut Due<'_, S>) -> Option<E>,
    ) -> (Option<E>, bool) {
        let Self { shared, slab, instants, id, now, .. } = self;
        shared.counters(*id).cursor.set(self.buckets.cursor().0);
        let (slot, mut event, mut is_deferred) = (slab.slot(index), None, false);
        let state = slot.load();
        if state.can_fire() && state.tick() <= self.buckets.cursor() {
            let mut due = Due { shared, shard: *id, slot, state, instants, is_deferred, now: *now };
            event = on_expire(&mut due);
            is_deferred = due.is_deferred;
        }
        // If the timer is still pending, whichever thread changed it last, it must be registered
        // again.
        if !is_deferred {
            slab.register(&mut self.buckets, index);
        }
        (event, is_deferred)
    }

    #[inline(never)]
    fn begin_tick(&mut self) {
        let tick = self.shared.scale.round_down(self.now);
        self.next_tick_start = self.shared.scale.start_of(tick + 1).unwrap_or(Nanos::MAX);
        self.buckets.poll(tick);
        self.slab.slab().set_min_tick(tick + 1);
        self.read_notifications();
        // Maintenance waits until nothing is due, but on an overloaded shard that never happens.
        if !std::mem::take(&mut self.is_caught_up) {
            self.run_maintenance();
        }
    }

    /// Processes the queued notifications. Returns `false` if the queue was empty.
    #[inline]
    fn read_notifications(&mut self) -> bool {
        let Self { shared, slab, buckets, queue_head, id, .. } = self;
        let notifications = &shared.control(*id).notifications;
        if notifications.is_empty(queue_head) {
            return false;
        }
        slab.claim_bucket_reservations(buckets);
        notifications.receive(queue_head, &shared.slab(*id).pages, |slots| {
            slots.iter().for_each(|&slot| slab.prefetch_for_register(slot));
            slots.iter().for_each(|&slot| slab.process_notification(buckets, slot));
        });
        true
    }

    fn run_maintenance(&mut self) {
        if self.now >= self.page_releaser.due_at() {
            self.release_pages();
        }
        self.slab.collect_garbage();
        self.counters().cursor.set(self.buckets.cursor().0);
        self.counters().bucket_bytes.set(self.buckets.bytes() as u64);
    }

    #[cold]
    fn release_pages(&mut self) {
        // An empty shard also deregisters the slots of its cancelled timers, so that it can sleep.
        let has_work =
            self.slab.slab().has_releasable_pages() || !self.buckets.is_empty() && self.len() == 0;
        let scan_pages = || if has_work { self.slab.scan_pages() } else { Vec::new() };
        for page in self.page_releaser.take_batch(self.now, scan_pages) {
            self.slab.release_page(&mut self.buckets, page);
        }
    }
}

impl<S: Storage> Drop for Driver<S> {
    fn drop(&mut self) {
        let Counters { bucket_bytes, deferred, deferred_bytes, .. } = self.counters();
        for gauge in [bucket_bytes, deferred, deferred_bytes] {
            gauge.set(0);
        }
        drop(Drain::new(&self.shared, [self.id]));
    }
}
