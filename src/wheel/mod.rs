//! The single-threaded timer wheel.

mod bucket_lists;
pub(crate) mod buckets;
mod entry;
mod id_allocator;
mod levels;
pub(crate) mod paged_vec;
pub(crate) mod raw;

use std::fmt;
use std::iter::FusedIterator;
use std::time::{Duration, Instant};

use entry::Entry;
use raw::RawWheel;

use crate::error::BuildError;
use crate::key::{Generation, Issuer, Key, ShardId, Slot, Timer};
use crate::util::{DEFAULT_TICK, InstantCache, Tick, TickScale, drop_all};

/// Timers for one thread: no clock, no atomics, and every operation O(1).
///
/// The caller passes in the current time. A timer never fires before its deadline, and fires within
/// one tick of it if you poll as soon as [`next_timeout`](Self::next_timeout) has elapsed.
///
/// ```
/// use std::time::{Duration, Instant};
/// use shardwheel::Wheel;
///
/// let start = Instant::now();
/// let at = |secs| start + Duration::from_secs(secs);
/// let mut wheel = Wheel::new(start);
///
/// let busy = wheel.schedule_at(at(60), "busy");
/// wheel.schedule_at(at(60), "idle");
/// wheel.reset_at(busy, at(90));
///
/// assert_eq!(wheel.pop_expired(at(60)).map(|timer| timer.value), Some("idle"));
/// assert!(wheel.pop_expired(at(60)).is_none());
/// assert_eq!(wheel.cancel(busy), Some("busy"));
/// ```
pub struct Wheel<T> {
    issuer: Issuer,
    raw: RawWheel<T>,
    instants: InstantCache,
}

impl<T> Wheel<T> {
    /// Creates an empty wheel with a 1 ms tick, whose first tick begins at `start`. Does not
    /// allocate.
    #[must_use]
    pub fn new(start: Instant) -> Self {
        Self::with_tick(start, DEFAULT_TICK).expect("the default tick is valid")
    }

    /// Creates an empty wheel whose resolution is `tick`, and whose first tick begins at `start`.
    ///
    /// # Errors
    ///
    /// If `tick` is not between 10 µs and 1 minute.
    pub fn with_tick(start: Instant, tick: Duration) -> Result<Self, BuildError> {
        let scale = TickScale::new(start, tick)?;
        Ok(Self {
            issuer: Issuer::unique(),
            raw: RawWheel::new(scale),
            instants: InstantCache::new(&scale),
        })
    }

    /// Adds a timer. If `deadline` has passed, the timer fires at the next tick.
    ///
    /// # Panics
    ///
    /// If the wheel already holds 2²⁷ timers.
    pub fn schedule_at(&mut self, deadline: Instant, value: T) -> Key {
        let (slot, generation) = self.raw.insert(self.tick_for(deadline), value);
        self.new_key(slot, generation)
    }

    /// Moves a timer to an earlier or later `deadline`. Its key stays valid. Returns `false` if the
    /// timer has ended, or [`expire`](Self::expire) was called for it.
    pub fn reset_at(&mut self, key: Key, deadline: Instant) -> bool {
        let tick = self.tick_for(deadline);
        match self.raw.entry_mut(key.slot()) {
            Some(entry) if matches_key(self.issuer, key, entry) && entry.can_postpone_to(tick) => {
                entry.postpone(tick);
                true
            }
            _ => self.reset_slow_path(key, tick),
        }
    }

    /// Ends a timer and returns its value, or `None` if it had already ended.
    pub fn cancel(&mut self, key: Key) -> Option<T> {
        self.find(key)?;
        Some(self.raw.remove(key.slot()))
    }

    /// Makes a timer due immediately, ahead of any that are already due. It can still be cancelled,
    /// but no longer reset. Returns `false` if it has ended.
    ///
    /// ```
    /// # use std::time::{Duration, Instant};
    /// let now = Instant::now();
    /// let mut wheel = shardwheel::Wheel::new(now);
    /// let key = wheel.schedule_at(now + Duration::from_secs(60), "session");
    ///
    /// assert!(wheel.expire(key));
    /// assert_eq!(wheel.pop_expired(now).map(|timer| timer.value), Some("session"));
    /// ```
    pub fn expire(&mut self, key: Key) -> bool {
        let is_pending = self.find(key).is_some();
        if is_pending {
            self.raw.expire(key.slot());
        }
        is_pending
    }

    /// Prefetches a timer into the CPU cache, with no other effect. `key` may be stale.
    ///
    /// In a large wheel, most of a call's cost is one cache miss. Prefetch early, and the miss
    /// overlaps with your other work. See [`Timers::prefetch`](crate::Timers::prefetch) for more
    /// advice.
    ///
    /// ```
    /// # use std::time::{Duration, Instant};
    /// # let now = Instant::now();
    /// # let mut wheel = shardwheel::Wheel::new(now);
    /// # let key = wheel.schedule_at(now, ());
    /// wheel.prefetch(key);
    /// // Parse the message here.
    /// wheel.reset_at(key, now + Duration::from_secs(60));
    /// ```
    pub fn prefetch(&self, key: Key) {
        self.raw.prefetch(key.slot());
    }

    /// Makes the timer in `key` match `deadline`. A pending timer is reset. If there is none,
    /// `value()` is scheduled and its key is stored in `key`. If `deadline` is `None`, the timer is
    /// cancelled.
    ///
    /// This suits a protocol such as QUIC, which recomputes one optional deadline after each event.
    /// A timer for which [`expire`](Self::expire) was called cannot be reset, so it still fires.
    pub fn set(
        &mut self,
        key: &mut Option<Key>,
        deadline: Option<Instant>,
        value: impl FnOnce() -> T,
    ) {
        match (*key, deadline) {
            (_, None) => drop(key.take().and_then(|key| self.cancel(key))),
            (Some(key), Some(deadline)) if self.reset_at(key, deadline) => {}
            (_, Some(deadline)) => *key = Some(self.schedule_at(deadline, value())),
        }
    }

    /// Removes a timer that is due at `now`, earliest tick first. Returns `None` if none is due.
    ///
    /// You may stop calling it before it returns `None`. A `now` earlier than the latest `now`
    /// passed so far is treated as that latest value.
    #[inline(always)]
    pub fn pop_expired(&mut self, now: Instant) -> Option<Timer<T>> {
        let slot = self.raw.pop_due(self.raw.scale.since_start(now))?;
        Some(self.take_timer_at(slot))
    }

    /// Returns how long you may sleep before calling [`pop_expired`](Self::pop_expired), or `None`
    /// for no limit. The timeout may end before any timer is due, since the wheel also has to move
    /// timers between levels and release memory.
    pub fn next_timeout(&mut self, now: Instant) -> Option<Duration> {
        self.raw.next_timeout(self.raw.scale.since_start(now))
    }

    /// The number of pending timers.
    #[must_use]
    pub fn len(&self) -> usize {
        self.raw.len()
    }

    /// Whether no timer is pending.
    #[must_use]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns a timer's value, or `None` if it has ended.
    #[must_use]
    pub fn get(&self, key: Key) -> Option<&T> {
        self.find(key).map(Entry::value)
    }

    /// Returns a mutable reference to a timer's value, or `None` if it has ended.
    pub fn get_mut(&mut self, key: Key) -> Option<&mut T> {
        self.find(key)?;
        Some(self.raw[key.slot()].value_mut())
    }

    /// Returns a timer's deadline, rounded up to its tick, or `None` if it has ended.
    #[must_use]
    pub fn deadline(&self, key: Key) -> Option<Instant> {
        self.find(key).map(|entry| self.raw.scale.instant(entry.tick()))
    }

    /// Iterates over the pending timers, in no particular order.
    pub fn iter(&self) -> WheelIter<'_, T> {
        WheelIter { next_slot: 0, len: self.len(), wheel: self }
    }

    /// Cancels each timer for which `keep` returns `false`, in no particular order.
    ///
    /// ```
    /// # use std::time::{Duration, Instant};
    /// let now = Instant::now();
    /// let mut wheel = shardwheel::Wheel::new(now);
    /// for user in ["ada", "bob", "ada"] {
    ///     wheel.schedule_at(now + Duration::from_secs(60), user);
    /// }
    ///
    /// wheel.retain(|timer| *timer.value != "ada");
    /// assert_eq!(Vec::from_iter(wheel.into_iter().map(|timer| timer.value)), ["bob"]);
    /// ```
    pub fn retain(&mut self, mut keep: impl FnMut(Timer<&mut T>) -> bool) {
        let mut next_slot = 0;
        while let Some(slot) = self.raw.next_armed(next_slot) {
            let Timer { key, deadline, .. } = self.timer_at(slot);
            if !keep(Timer { key, deadline, value: self.raw[slot].value_mut() }) {
                self.raw.remove(slot);
            }
            next_slot = slot + 1;
        }
    }

    /// Removes every timer, in no particular order. Dropping the iterator drops the remaining
    /// timers.
    pub fn drain(&mut self) -> impl ExactSizeIterator<Item = Timer<T>> {
        WheelDrain { next_slot: 0, len: self.len(), wheel: self }
    }

    /// Drops every timer. Their keys become stale.
    pub fn clear(&mut self) {
        drop(self.drain());
    }

    fn new_key(&self, slot: Slot, generation: Generation) -> Key {
        self.issuer.key(ShardId::new(0), slot, generation)
    }

    /// Returns the entry of the timer with `key`, if it is pending.
    fn find(&self, key: Key) -> Option<&Entry<T>> {
        let entry = self.raw.entry(key.slot())?;
        (matches_key(self.issuer, key, entry) && entry.is_armed()).then_some(entry)
    }

    fn tick_for(&self, deadline: Instant) -> Tick {
        self.raw.clamp_to_unpolled(self.raw.scale.deadline_tick(deadline))
    }

    #[inline(never)]
    fn reset_slow_path(&mut self, key: Key, tick: Tick) -> bool {
        let can_move = self.find(key).is_some_and(|entry| !entry.is_expired());
        if can_move {
            self.raw.reset(key.slot(), tick);
        }
        can_move
    }

    fn timer_at(&self, slot: Slot) -> Timer<&T> {
        let entry = &self.raw[slot];
        let key = self.new_key(slot, entry.generation());
        let deadline = self.raw.scale.instant(entry.tick());
        Timer { key, deadline, value: entry.value() }
    }

    fn take_timer_at(&mut self, slot: Slot) -> Timer<T> {
        let entry = &self.raw[slot];
        let key = self.new_key(slot, entry.generation());
        let deadline = self.instants.get(entry.tick(), &self.raw.scale);
        Timer { key, deadline, value: self.raw.remove(slot) }
    }
}

/// Whether `key` came from `issuer` and has the current generation of `entry`, its slot's entry.
fn matches_key<T>(issuer: Issuer, key: Key, entry: &Entry<T>) -> bool {
    key == issuer.key(ShardId::new(0), key.slot(), entry.generation())
}

impl<T> fmt::Debug for Wheel<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Wheel")
            .field("len", &self.len())
            .field("tick", &self.raw.scale.tick())
            .finish_non_exhaustive()
    }
}

/// An iterator over the pending timers of a [`Wheel`], in no particular order.
pub struct WheelIter<'a, T> {
    wheel: &'a Wheel<T>,
    next_slot: Slot,
    len: usize,
}

/// An iterator that moves the timers out of a [`Wheel`], in no particular order.
pub struct WheelIntoIter<T> {
    wheel: Wheel<T>,
    next_slot: Slot,
    len: usize,
}

struct WheelDrain<'a, T> {
    wheel: &'a mut Wheel<T>,
    next_slot: Slot,
    len: usize,
}

impl<T> Drop for WheelDrain<'_, T> {
    fn drop(&mut self) {
        drop_all(self);
    }
}

/// Implements the iterator traits, given the method of `Wheel` that turns a slot into an item.
macro_rules! impl_iterator {
    ($name:ident $(<$life:lifetime>)?, $value:ty, $item_at:ident) => {
        impl<$($life,)? T> Iterator for $name<$($life,)? T> {
            type Item = Timer<$value>;

            fn next(&mut self) -> Option<Self::Item> {
                self.len = self.len.checked_sub(1)?;
                let slot = self.wheel.raw.next_armed(self.next_slot)?;
                self.next_slot = slot + 1;
                Some(self.wheel.$item_at(slot))
            }

            fn size_hint(&self) -> (usize, Option<usize>) {
                (self.len, Some(self.len))
            }
        }

        impl<$($life,)? T> ExactSizeIterator for $name<$($life,)? T> {}

        impl<$($life,)? T> FusedIterator for $name<$($life,)? T> {}

        impl<$($life,)? T> fmt::Debug for $name<$($life,)? T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($name)).field("len", &self.len()).finish_non_exhaustive()
            }
        }
    };
}

impl_iterator!(WheelIter<'a>, &'a T, timer_at);
impl_iterator!(WheelIntoIter, T, take_timer_at);
impl_iterator!(WheelDrain<'a>, T, take_timer_at);

impl<'a, T> IntoIterator for &'a Wheel<T> {
    type Item = Timer<&'a T>;
    type IntoIter = WheelIter<'a, T>;

    fn into_iter(self) -> WheelIter<'a, T> {
        self.iter()
    }
}

impl<T> IntoIterator for Wheel<T> {
    type Item = Timer<T>;
    type IntoIter = WheelIntoIter<T>;

    fn into_iter(self) -> WheelIntoIter<T> {
        WheelIntoIter { next_slot: 0, len: self.len(), wheel: self }
    }
}
