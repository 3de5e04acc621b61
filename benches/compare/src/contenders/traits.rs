//! The traits that a contender implements.
//!
//! Ids are less than the config's `timers`, and each id has at most one timer at a time. No
//! workload resets or cancels a timer that has fired.

use std::hint::black_box;
use std::pin::Pin;
use std::time::{Duration, Instant};

use super::handles::{HandleArray, HandleSlice};
use crate::case::Case;

/// A timer's payload: its id, optionally padded to a larger size.
pub trait Value: Send + Unpin + 'static {
    fn new(id: u64) -> Self;
    fn into_id(self) -> u64;
}

impl Value for u64 {
    #[inline]
    fn new(id: u64) -> Self {
        id
    }

    #[inline]
    fn into_id(self) -> u64 {
        self
    }
}

impl Value for [u64; 32] {
    #[inline]
    fn new(id: u64) -> Self {
        [id; 32]
    }

    #[inline]
    fn into_id(self) -> u64 {
        black_box(self)[0]
    }
}

#[derive(Clone, Copy)]
pub struct LocalConfig {
    /// The maximum number of pending timers, for contenders that can preallocate.
    pub timers: usize,
    pub tick: Duration,
    /// The delay of every timer, in the workloads that use only one.
    pub timeout: Duration,
    /// Whether to [age](crate::aging) shardwheel's slots.
    pub aged: bool,
}

/// A timer driven by its caller's loop, on virtual time counted in ticks from zero.
pub trait LocalTimer {
    type Handle;
    /// The timer's native time type, so that no extra conversion is measured.
    type Time: Copy;

    fn new(config: LocalConfig) -> Self;
    fn to_time(&self, ticks: u64) -> Self::Time;
    fn schedule(&mut self, id: u64, deadline: Self::Time) -> Self::Handle;
    /// Returns whether timer `id` was pending.
    fn cancel(&mut self, id: u64, handle: Self::Handle) -> bool;
    /// Calls `fire` with the id of every timer that is due at `now`.
    fn poll(&mut self, now: Self::Time, fire: impl FnMut(u64));

    /// Sets a new deadline. Returns whether the timer was pending.
    #[inline]
    fn reset(&mut self, id: u64, handle: &mut Self::Handle, deadline: Self::Time) -> bool {
        self.replace(id, handle, deadline)
    }

    /// Cancels the timer and schedules a new one. Returns whether the old timer was pending.
    #[inline]
    fn replace(&mut self, id: u64, handle: &mut Self::Handle, deadline: Self::Time) -> bool {
        replace_with::replace_with_or_abort_and_return(handle, |old| {
            (self.cancel(id, old), self.schedule(id, deadline))
        })
    }

    /// Frees a handle without cancelling its timer.
    #[inline]
    fn release(&mut self, _handle: Self::Handle) {}
}

#[derive(Clone, Copy)]
pub struct SharedConfig {
    /// The maximum number of pending timers, for contenders that can preallocate.
    pub timers: usize,
    pub tick: Duration,
    /// A sharded timer selects the shard from `id & route_mask`.
    pub route_mask: u64,
    /// The time to wait for page release after [aging](crate::aging), or `None` to skip aging.
    pub page_release_delay: Option<Duration>,
}

impl SharedConfig {
    pub fn new(case: &Case) -> Self {
        Self {
            timers: case.timers as usize,
            tick: case.tick,
            route_mask: u64::MAX,
            page_release_delay: case.page_release_delay(),
        }
    }
}

/// A thread-safe timer on the real clock. It reports each expiry to
/// [`expiry_log::record`](crate::contenders::expiry_log::record), from any thread.
pub trait SharedTimer: Sync + Sized {
    /// Kept pinned in an array, as it would be in a connection's state.
    type Handle: Send;
    /// The handle holds the timer itself, so its size counts as the timer's memory.
    const HANDLE_IS_TIMER: bool = false;

    fn start(config: SharedConfig) -> Self;
    fn schedule_at(&self, id: u64, deadline: Instant) -> Self::Handle;
    /// Returns whether timer `id` was pending. An implementation that cannot tell returns `true`.
    fn cancel(&self, id: u64, handle: Pin<&mut Self::Handle>) -> bool;
    /// Sets a new deadline. Returns whether the timer was pending.
    fn reset_at(&self, id: u64, handle: Pin<&mut Self::Handle>, deadline: Instant) -> bool;

    #[inline]
    fn schedule(&self, id: u64, delay: Duration) -> Self::Handle {
        self.schedule_at(id, Instant::now() + delay)
    }

    /// Called after a new handle is pinned. A handle that is a future is polled here.
    fn arm(&self, _id: u64, _handle: Pin<&mut Self::Handle>) {}

    /// Schedules a timer and overwrites `handle`, whose previous timer is no longer needed.
    #[inline]
    fn schedule_into(&self, id: u64, mut handle: Pin<&mut Self::Handle>, delay: Duration) {
        handle.set(self.schedule(id, delay));
        self.arm(id, handle);
    }

    #[inline]
    fn reset(&self, id: u64, handle: Pin<&mut Self::Handle>, delay: Duration) -> bool {
        self.reset_at(id, handle, Instant::now() + delay)
    }

    /// Creates and arms `count` handles. `schedule` maps an index to a timer id and its handle.
    fn create_handles(
        &self,
        count: u32,
        schedule: impl FnMut(u64) -> (u64, Self::Handle),
    ) -> HandleArray<Self::Handle> {
        self.with_context(|| HandleArray::new(count, schedule, |id, handle| self.arm(id, handle)))
    }

    /// Schedules the ids `0..count`. Each handle's index is its id.
    fn schedule_all(
        &self,
        count: u32,
        mut delay: impl FnMut() -> Duration,
    ) -> HandleArray<Self::Handle> {
        self.create_handles(count, |id| (id, self.schedule(id, delay())))
    }

    /// Resets the timers at `indices`. Returns how many were pending.
    #[inline]
    fn reset_many<const N: usize>(
        &self,
        slice: &mut HandleSlice<'_, Self::Handle>,
        indices: [u32; N],
        delay: Duration,
    ) -> usize {
        let deadline = Instant::now() + delay;
        let pending = indices.into_iter().filter(|&index| {
            let (id, handle) = slice.get(index);
            self.reset_at(id, handle, deadline)
        });
        pending.count()
    }

    /// Hints that this handle's timer is about to be accessed.
    #[inline]
    fn prefetch(&self, _handle: &Self::Handle) {}

    /// A second handle to the same timer, where the timer allows one.
    fn duplicate(_handle: &Self::Handle) -> Option<Self::Handle> {
        None
    }

    /// Runs `work` in the thread-local context that the timer needs, such as a tokio runtime's.
    fn with_context<R>(&self, work: impl FnOnce() -> R) -> R {
        work()
    }

    /// Shuts the timer down. Returns the number of pending timers, if the implementation reports
    /// it.
    fn stop(self) -> Option<usize> {
        None
    }
}
