//! A queue that yields each value after its delay, with the API of tokio-util's `delay_queue`.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::fmt;
use std::pin::Pin;
use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use futures_core::Stream;
use tokio::task::coop;
use tokio::time::{Instant, Sleep, sleep_until};

#[doc(no_inline)]
pub use crate::key::Key;
use crate::util::after;
use crate::wheel::Wheel;

/// A min-heap of deadlines. A record is stale if its entry has since been reset or removed.
type DeadlineHeap = BinaryHeap<Reverse<(Instant, Key)>>;

/// Yields each value once its deadline has passed, as `tokio_util::time::DelayQueue` does.
///
/// It is a [`Wheel`] with a 1 ms tick and one tokio `Sleep`, so it follows a paused
/// clock. Earlier ticks come first, and there is no order within a tick.
///
/// ```
/// use std::time::Duration;
/// use futures_util::StreamExt;
/// use shardwheel::tokio::DelayQueue;
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
/// let mut sessions = DelayQueue::new();
/// let busy = sessions.insert("busy", Duration::from_secs(60));
/// let idle = sessions.insert("idle", Duration::from_secs(60));
/// sessions.reset(&busy, Duration::from_secs(90));
///
/// assert_eq!(sessions.next().await.unwrap().into_inner(), "idle");
/// assert!(sessions.try_remove(&idle).is_none());
/// # }
/// ```
///
/// After an entry is yielded or removed, its [`Key`] is stale and never matches another entry. The
/// [guide](crate::guide::tokio_servers#delayqueue) lists the differences from tokio-util.
pub struct DelayQueue<T> {
    wheel: Wheel<T>,
    /// Entries are due up to this time. It follows `sleep`, and so may be behind the clock.
    now: Instant,
    /// The entries whose deadline was not after `now` when it was set. `wheel` would hold them
    /// until its next tick, but the queue yields them at once, with `now` as their deadline.
    overdue: BTreeSet<Key>,
    /// Finds the earliest entry, which `wheel` cannot. `peek` builds it, so it costs nothing until
    /// `peek` is called. The mutex exists only so that `peek` can build it through `&self`.
    heap: Mutex<Option<DeadlineHeap>>,
    /// Completes when `wheel` next has work. `None` if there is nothing to wait for.
    sleep: Option<Pin<Box<Sleep>>>,
    /// The waker of the task that polled last, or `None` if that task has been woken since.
    waker: Option<Waker>,
    reserved_capacity: usize,
}

impl<T> DelayQueue<T> {
    /// Creates an empty queue. Does not allocate.
    #[must_use]
    pub fn new() -> Self {
        Self::with_capacity(0)
    }

    /// Creates an empty queue that reports this [`capacity`](Self::capacity).
    #[must_use]
    pub fn with_capacity(capacity: usize) -> Self {
        let now = Instant::now();
        Self {
            wheel: Wheel::new(now.into_std()),
            now,
            overdue: BTreeSet::new(),
            heap: Mutex::new(None),
            sleep: None,
            waker: None,
            reserved_capacity: capacity,
        }
    }

    /// Adds `value`, to be yielded after `timeout`. `Duration::MAX` means never.
    ///
    /// # Panics
    ///
    /// If the queue already holds 2²⁷ entries.
    pub fn insert(&mut self, value: T, timeout: Duration) -> Key {
        self.insert_at(value, deadline_after(timeout))
    }

    /// Adds `value`, to be yielded at `when`.
    ///
    /// # Panics
    ///
    /// If the queue already holds 2²⁷ entries.
    pub fn insert_at(&mut self, value: T, when: Instant) -> Key {
        let key = self.wheel.schedule_at(when.into_std(), value);
        self.record_deadline(key, when);
        key
    }

    /// Sets an entry's deadline to `timeout` from now. Does nothing if `key` is stale.
    pub fn reset(&mut self, key: &Key, timeout: Duration) {
        self.reset_at(key, deadline_after(timeout));
    }

    /// Sets an entry's deadline to `when`. Does nothing if `key` is stale.
    pub fn reset_at(&mut self, key: &Key, when: Instant) {
        if self.wheel.reset_at(*key, when.into_std()) {
            self.overdue.remove(key);
            self.record_deadline(*key, when);
        }
    }

    /// Removes an entry, whether it is due or not.
    ///
    /// # Panics
    ///
    /// If `key` is stale. [`try_remove`](Self::try_remove) returns `None` instead.
    #[track_caller]
    pub fn remove(&mut self, key: &Key) -> Expired<T> {
        self.try_remove(key).expect(STALE_KEY_MESSAGE)
    }

    /// Removes an entry, or returns `None` if `key` is stale.
    pub fn try_remove(&mut self, key: &Key) -> Option<Expired<T>> {
        let removed = self.remove_entry(*key)?;
        if self.is_empty() {
            self.wake();
        }
        Some(removed)
    }

    /// Drops every entry. Their keys become stale.
    pub fn clear(&mut self) {
        if !self.is_empty() {
            self.wake();
        }
        self.reset_storage();
    }

    /// Returns an entry's value, or `None` if `key` is stale.
    #[must_use]
    pub fn get(&self, key: &Key) -> Option<&T> {
        self.wheel.get(*key)
    }

    /// Returns an entry's deadline, rounded up to its tick. If the deadline had already passed when
    /// it was set, the result may be later, up to the time of that call.
    ///
    /// # Panics
    ///
    /// If `key` is stale, in which case [`get`](Self::get) returns `None`.
    #[must_use]
    #[track_caller]
    pub fn deadline(&self, key: &Key) -> Instant {
        self.find_deadline(*key).expect(STALE_KEY_MESSAGE)
    }

    /// The key of the entry that will be yielded next, whether it is due or not.
    ///
    /// The first call builds a heap of the entries, in O(n). While the heap is in use, operations
    /// on the queue take amortized O(log n) instead of O(1).
    #[must_use]
    pub fn peek(&self) -> Option<Key> {
        let mut heap = self.heap.lock().unwrap_or_else(PoisonError::into_inner);
        let new_record = |key| Some(Reverse((self.find_deadline(key)?, key)));
        let heap = heap.get_or_insert_with(|| {
            self.wheel.iter().filter_map(|timer| new_record(timer.key)).collect()
        });
        while let Some(&Reverse((deadline, key))) = heap.peek() {
            if self.find_deadline(key) == Some(deadline) {
                return Some(key);
            }
            heap.pop();
        }
        None
    }

    /// Removes an entry that is due. `Ready(None)` means that the queue is empty; it can be polled
    /// again after an insert. This is cancel-safe, and takes part in tokio's cooperative budget.
    ///
    /// # Panics
    ///
    /// If it has to wait outside a tokio runtime that has time enabled.
    pub fn poll_expired(&mut self, cx: &mut Context<'_>) -> Poll<Option<Expired<T>>> {
        match &mut self.waker {
            Some(waker) => waker.clone_from(cx.waker()),
            None => self.waker = Some(cx.waker().clone()),
        }
        if self.is_empty() {
            self.sleep = None;
            return Poll::Ready(None);
        }
        loop {
            let budget = ready!(coop::poll_proceed(cx));
            if let Some(expired) = self.pop_due() {
                budget.made_progress();
                return Poll::Ready(Some(expired));
            }
            drop(budget);
            ready!(self.poll_advance(cx));
        }
    }

    /// The number of entries.
    #[must_use]
    pub fn len(&self) -> usize {
        self.wheel.len()
    }

    /// Whether there is no entry.
    #[must_use]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns the larger of [`len`](Self::len) and the reserved capacity. It does not reflect
    /// memory use: the queue allocates and releases pages on demand.
    #[must_use]
    pub fn capacity(&self) -> usize {
        self.reserved_capacity.max(self.len())
    }

    /// Raises the [`capacity`](Self::capacity) that is reported. It allocates nothing.
    pub fn reserve(&mut self, additional: usize) {
        self.reserved_capacity = self.reserved_capacity.max(self.len().saturating_add(additional));
    }

    /// Resets the reserved capacity to zero, and frees all memory if the queue is empty. A
    /// non-empty queue frees its empty pages as it is polled.
    pub fn shrink_to_fit(&mut self) {
        self.reserved_capacity = 0;
        if self.is_empty() {
            self.reset_storage();
        }
    }

    /// The same as [`shrink_to_fit`](Self::shrink_to_fit).
    pub fn compact(&mut self) {
        self.shrink_to_fit();
    }

    fn find_deadline(&self, key: Key) -> Option<Instant> {
        if self.overdue.contains(&key) {
            return Some(self.now);
        }
        self.wheel.deadline(key).map(Instant::from_std)
    }

    /// Updates `overdue` and `heap` for an entry's new `deadline`, and wakes the task if `sleep`
    /// would complete too late for it.
    fn record_deadline(&mut self, key: Key, deadline: Instant) {
        if deadline <= self.now {
            self.overdue.insert(key);
        }
        self.drop_stale_heap();
        if self.heap_mut().is_some()
            && let (Some(rounded), Some(heap)) = (self.find_deadline(key), self.heap_mut())
        {
            heap.push(Reverse((rounded, key)));
        }
        if self.waker.is_some()
            && self.sleep.as_ref().is_none_or(|sleep| deadline < sleep.deadline())
        {
            self.wake();
        }
    }

    fn remove_entry(&mut self, key: Key) -> Option<Expired<T>> {
        let deadline = self.find_deadline(key)?;
        self.overdue.remove(&key);
        self.drop_stale_heap();
        Some(Expired { value: self.wheel.cancel(key)?, deadline, key })
    }

    /// Removes the earliest entry, if it is due.
    fn pop_due(&mut self) -> Option<Expired<T>> {
        // Among equal deadlines, yield the entry that `peek` returns.
        if self.heap_mut().is_some()
            && let Some(key) = self.peek()
            && self.deadline(&key) <= self.now
        {
            return self.remove_entry(key);
        }
        let Some(timer) = self.wheel.pop_expired(self.now.into_std()) else {
            return self.remove_entry(*self.overdue.first()?);
        };
        let is_overdue = self.overdue.remove(&timer.key);
        let deadline = if is_overdue { self.now } else { timer.deadline.into() };
        Some(Expired { value: timer.value, deadline, key: timer.key })
    }

    /// Waits until `wheel` may have work, and advances `now` to that time. It does not read the
    /// clock, so that after a stall the runtime polls its sockets before more entries expire.
    fn poll_advance(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Some(timeout) = self.wheel.next_timeout(self.now.into_std()) else {
            self.sleep = None;
            return Poll::Pending;
        };
        let wake_at = after(self.now.into_std(), timeout).into();
        let sleep = self.sleep.get_or_insert_with(|| Box::pin(sleep_until(wake_at)));
        if sleep.deadline() != wake_at {
            sleep.as_mut().reset(wake_at);
        }
        ready!(sleep.as_mut().poll(cx));
        self.now = wake_at;
        Poll::Ready(())
    }

    /// Drops every entry, and frees their memory.
    fn reset_storage(&mut self) {
        self.overdue.clear();
        *self.heap_mut() = None;
        // The values are dropped last, so that the queue is consistent if a destructor panics.
        self.wheel = Wheel::new(self.now.into_std());
    }

    /// Drops `heap` once most of its records are stale, since rebuilding it then costs less.
    fn drop_stale_heap(&mut self) {
        let max_len = 2 * self.len() + 64;
        self.heap_mut().take_if(|heap| heap.len() > max_len);
    }

    fn heap_mut(&mut self) -> &mut Option<DeadlineHeap> {
        self.heap.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

impl<T> Stream for DelayQueue<T> {
    type Item = Expired<T>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Expired<T>>> {
        self.get_mut().poll_expired(cx)
    }
}

// Values are never pinned.
impl<T> Unpin for DelayQueue<T> {}

impl<T> Default for DelayQueue<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> fmt::Debug for DelayQueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DelayQueue").field("len", &self.len()).finish_non_exhaustive()
    }
}

const STALE_KEY_MESSAGE: &str = "invalid key: its entry is not in this DelayQueue";

#[inline]
fn deadline_after(timeout: Duration) -> Instant {
    after(Instant::now().into_std(), timeout).into()
}

/// An entry that a [`DelayQueue`] has yielded, or that was removed from it.
#[derive(Debug)]
pub struct Expired<T> {
    value: T,
    deadline: Instant,
    key: Key,
}

impl<T> Expired<T> {
    /// The value.
    pub fn get_ref(&self) -> &T {
        &self.value
    }

    /// The value.
    pub fn get_mut(&mut self) -> &mut T {
        &mut self.value
    }

    /// Takes the value.
    pub fn into_inner(self) -> T {
        self.value
    }

    /// The [deadline](DelayQueue::deadline) that the entry had.
    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    /// The key that the entry had, which is now stale.
    pub fn key(&self) -> Key {
        self.key
    }
}
