//! The calls on a [`TimerMap`]. [`table`](super::table) states the locking rules.

use std::borrow::Borrow;
use std::fmt;
use std::hash::Hash;
use std::mem::{self, DropGuard};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::load::{Completion, Load, run_loader};
use super::table::{KeyHash, MapEntry, Stripe, StripeGuard, Table};
use crate::engine::{Builder, Layer, handle_methods};
use crate::error::{Reason, ScheduleError};
use crate::key::{Key, ShardId};
use crate::shard::{AtomicStorage, Due, Shared, Tag};
use crate::stall::{Reader, Readers};
use crate::sys::sync::{AtomicU32, zeroable};
use crate::util::{Nanos, Tick, drop_all};

/// The number of lookups that [`TimerMap::touch_many`] overlaps.
const BATCH_SIZE: usize = 16;

zeroable! {
    /// What a map's timer stores: the hash by which its entry is found.
    pub(crate) struct HashCell {
        hash: AtomicU32,
    }
}

// Relaxed: the CAS that arms the slot's state publishes `hash`. The owner's later CAS on that state
// confirms that the loaded `hash` belongs to the same timer.
impl AtomicStorage for HashCell {
    type Value = KeyHash;

    fn store(&self, hash: KeyHash) {
        self.hash.store(hash, Relaxed);
    }

    fn load(&self) -> KeyHash {
        self.hash.load(Relaxed)
    }
}

/// A concurrent map whose entries expire when they have not been touched for their timeout.
///
/// Each entry has its own timeout. No call returns a value after its deadline. Each value is moved
/// to exactly one destination: the expiry handler, the call that replaces or removes it, or the
/// shutdown. Clones share the map.
///
/// ```
/// use std::{sync::mpsc, time::Duration};
/// use shardwheel::{Builder, map::TimerMap};
///
/// let (sender, silent) = mpsc::channel();
/// let engine = TimerMap::spawn(Builder::new(), move |_, name, port| _ = sender.send((name, port)))?;
/// let map = engine.map();
///
/// map.insert(String::from("meter"), Duration::from_secs(30), 4001)?;
/// map.insert(String::from("pump"), Duration::from_millis(5), 4002)?;
/// assert!(map.touch("meter"));
///
/// assert_eq!(silent.recv(), Ok((String::from("pump"), 4002)));
/// assert_eq!(map.remove("meter"), Some(4001));
/// # Ok::<(), std::io::Error>(())
/// ```
///
/// # Panics
///
/// A predicate, an `update` closure and a value's `Clone` run under a lock. If they call the same
/// map, that call panics. A key's `Eq` runs under that lock too, and must not call the map.
/// Loaders and handlers may call the map.
pub struct TimerMap<K, V> {
    pub(super) shared: Arc<Shared<HashCell>>,
    pub(super) table: Arc<Table<K, V>>,
    pub(super) readers: Arc<Readers>,
    /// Whether deferral is off. If so, `touch` and `set_timeout` fail for an entry that is past its
    /// deadline.
    is_strict: bool,
}

// A panic in user code leaves the table consistent.
impl<K, V> UnwindSafe for TimerMap<K, V> {}
impl<K, V> RefUnwindSafe for TimerMap<K, V> {}

/// What an inserting call finds for its key, with the stripe locked.
enum Lookup<'a, K, V> {
    /// The entry at this index is within its deadline.
    Occupied(StripeGuard<'a, K, V>, usize),
    /// The timer has been scheduled for the new entry.
    Vacant(StripeGuard<'a, K, V>, Key),
}

/// Adding entries.
impl<K: Hash + Eq, V> TimerMap<K, V> {
    /// Gives `key` a value that expires `timeout` after its last touch, and returns the value that it
    /// replaced. The timeout starts now in either case. An old value that is past its deadline goes
    /// to the expiry handler instead.
    ///
    /// # Errors
    ///
    /// If the engine has stopped, or is full and `key` is new or past its deadline. The error
    /// contains the key and the value.
    ///
    /// ```
    /// # use std::time::Duration;
    /// use shardwheel::{Builder, Reason, map::TimerMap};
    ///
    /// let (map, _shards) = TimerMap::build(Builder::new().max_timers(1))?;
    /// let minute = Duration::from_secs(60);
    /// assert_eq!(map.insert(7, minute, "old")?, None);
    /// assert_eq!(map.insert(7, minute, "new")?, Some("old"));
    ///
    /// let refusal = map.insert(8, minute, "other").unwrap_err();
    /// assert_eq!((refusal.reason(), refusal.into_inner()), (Reason::Full, (8, "other")));
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn insert(
        &self,
        key: K,
        timeout: Duration,
        value: V,
    ) -> Result<Option<V>, ScheduleError<(K, V)>> {
        let (hash, timeout) = (self.table.hash(&key), Nanos::from(timeout));
        if self.shared.is_shard_stopped(self.table.shard_of(hash)) {
            return Err(ScheduleError::new(Reason::Stopped, (key, value)));
        }
        match self.find_or_reserve(hash, &key, Some(timeout)) {
            Ok(Lookup::Occupied(mut stripe, index)) => {
                let old_value = mem::replace(&mut stripe.entries[index].value, value);
                self.restart_timeout(stripe, hash, index, timeout);
                // Rust leaks a return value if a destructor panics while the function returns.
                drop(key);
                Ok(Some(old_value))
            }
            Ok(Lookup::Vacant(mut stripe, timer)) => {
                let slot = timer.slot();
                let entry = MapEntry::new(key, value, hash, slot, self.read_clock(), timeout);
                stripe.insert(entry);
                Ok(None)
            }
            Err(reason) => Err(ScheduleError::new(reason, (key, value))),
        }
    }

    /// Inserts `value` unless `key` has an entry, and returns whether it did. An existing entry is
    /// neither touched nor changed, and `value` is then dropped.
    ///
    /// # Errors
    ///
    /// If `key` is new, and the engine is full or has stopped. The error holds the key and the value.
    pub fn insert_if_absent(
        &self,
        key: K,
        timeout: Duration,
        value: V,
    ) -> Result<bool, ScheduleError<(K, V)>> {
        let (hash, timeout) = (self.table.hash(&key), Nanos::from(timeout));
        match self.find_or_reserve(hash, &key, Some(timeout)) {
            Ok(Lookup::Occupied(..)) => Ok(false),
            Ok(Lookup::Vacant(mut stripe, timer)) => {
                let slot = timer.slot();
                let entry = MapEntry::new(key, value, hash, slot, self.read_clock(), timeout);
                stripe.insert(entry);
                Ok(true)
            }
            Err(reason) => Err(ScheduleError::new(reason, (key, value))),
        }
    }

    /// Returns a clone of `key`'s value, without touching it. If there is none, it calls `load` and
    /// inserts the result, whose `timeout` starts when `load` returns.
    ///
    /// If several threads find `key` absent at once, one calls `load` and the others wait for its
    /// value. If `load` panics, one of the waiting threads calls its own `load`. `load` holds no
    /// lock, and may call the map. If such a call would wait for `load` itself, as a read of `key`
    /// would, it treats the key as absent.
    ///
    /// # Errors
    ///
    /// If `key` is new, and the engine is full or has stopped. `load` has not been called.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # let (map, _shards) = shardwheel::map::TimerMap::build(shardwheel::Builder::new())?;
    /// let minute = Duration::from_secs(60);
    /// assert_eq!(map.get_or_insert_with(7, minute, || "first")?, "first");
    /// assert_eq!(map.get_or_insert_with(7, minute, || "second")?, "first");
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn get_or_insert_with(
        &self,
        key: K,
        timeout: Duration,
        load: impl FnOnce() -> V,
    ) -> Result<V, ScheduleError<K>>
    where
        V: Clone,
    {
        let hash = self.table.hash(&key);
        let mut loaded = None;
        match self.find_or_reserve(hash, &key, None) {
            Ok(Lookup::Occupied(stripe, index)) => {
                let value = &stripe.entries[index].value;
                let value = self.table.run_user_code(|| value.clone());
                // Dropped before the return, as in `insert`, so that a panicking destructor cannot
                // leak `value`.
                drop((stripe, key, load));
                return Ok(value);
            }
            Ok(Lookup::Vacant(stripe, timer)) => {
                self.load_entry(stripe, hash, key, timer, Nanos::from(timeout), || {
                    loaded.insert(load()).clone()
                });
            }
            Err(reason) => {
                drop(load);
                return Err(ScheduleError::new(reason, key));
            }
        }
        Ok(loaded.expect("`load_entry` calls the loader"))
    }

    /// [Touches](Self::touch) `key`'s entry, or else inserts one with `timeout` and the value that
    /// `make` returns. Returns whether it inserted.
    ///
    /// `make` is a loader, as in [`get_or_insert_with`](Self::get_or_insert_with). While it runs,
    /// this call returns `false` at once on other threads, and a [`get`](Self::get) waits.
    ///
    /// # Errors
    ///
    /// If `key` is new, and the engine is full or has stopped. `make` has not been called.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # let (map, _shards) = shardwheel::map::TimerMap::build(shardwheel::Builder::new())?;
    /// let minute = Duration::from_secs(60);
    /// assert!(map.touch_or_insert_with(7, minute, || "first")?);
    /// assert!(!map.touch_or_insert_with(7, minute, || "second")?);
    /// assert_eq!(map.get(&7), Some("first"));
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn touch_or_insert_with(
        &self,
        key: K,
        timeout: Duration,
        make: impl FnOnce() -> V,
    ) -> Result<bool, ScheduleError<K>> {
        let hash = self.table.hash(&key);
        if self.touch_hashed(hash, &key) {
            return Ok(false);
        }
        match self.find_or_reserve(hash, &key, None) {
            Ok(Lookup::Occupied(mut stripe, index)) => {
                stripe.entries[index].touch(self.read_clock());
                Ok(false)
            }
            Ok(Lookup::Vacant(stripe, timer)) => {
                Ok(self.load_entry(stripe, hash, key, timer, Nanos::from(timeout), make))
            }
            Err(reason) => {
                drop(make);
                Err(ScheduleError::new(reason, key))
            }
        }
    }

    /// Locks the stripe, and finds `key`'s entry or else schedules a timer for a new one. With no
    /// `timeout`, that timer is never due.
    fn find_or_reserve(
        &self,
        hash: KeyHash,
        key: &K,
        timeout: Option<Nanos>,
    ) -> Result<Lookup<'_, K, V>, Reason> {
        let (shard, mut scheduled) = (self.table.shard_of(hash), None);
        loop {
            let (stripe, index) = self.lock_key(hash, key).ok_or(Reason::Stopped)?;
            if let Some(index) = index {
                if !self.has_expired(&stripe.entries[index]) {
                    return Ok(Lookup::Occupied(stripe, index));
                }
                self.evict(stripe, hash, index);
            } else if let Some(scheduled) = scheduled {
                let timer: DropGuard<Key, _> = scheduled?;
                // A shutdown locks each stripe after the stop, so it cannot miss this entry.
                if self.shared.is_shard_stopped(shard) {
                    return Err(Reason::Stopped);
                }
                return Ok(Lookup::Vacant(stripe, DropGuard::dismiss(timer)));
            } else {
                // Scheduling may call the shard's waker, which may call the map.
                drop(stripe);
                let tick = timeout.map_or(Tick::NEVER, |timeout| self.shared.tick_after(timeout));
                let timer = self.shared.schedule(shard.into(), tick, Tag::NONE, hash);
                scheduled = Some(
                    timer.map(|timer| self.cancel_on_drop(timer)).map_err(|error| error.reason()),
                );
            }
        }
    }

    /// Runs `load` with no lock held, and inserts its value. Returns `false` if the loader has itself
    /// inserted `key`.
    fn load_entry(
        &self,
        mut stripe: StripeGuard<'_, K, V>,
        hash: KeyHash,
        key: K,
        timer: Key,
        timeout: Nanos,
        load: impl FnOnce() -> V,
    ) -> bool {
        let (slot, timer) = (timer.slot(), self.cancel_on_drop(timer));
        stripe.loads.push(Load { key, hash, slot, completion: Completion::for_current_thread() });
        drop(stripe);
        let end_load = || {
            let mut stripe = self.table.lock(self.table.stripe_of(hash))?;
            let index = stripe.loads.iter().position(|load| load.slot == slot)?;
            Some((stripe.loads.swap_remove(index), stripe))
        };
        let on_panic = DropGuard::new((), |()| drop(end_load().map(|(load, _)| load)));
        let value = run_loader(load);
        DropGuard::dismiss(on_panic);
        let Some((Load { key, completion: _completion, .. }, mut stripe)) = end_load() else {
            return false;
        };
        if stripe.find(hash, &key).is_some() {
            return false;
        }
        let entry = MapEntry::new(key, value, hash, slot, self.read_clock(), timeout);
        let deadline = entry.deadline;
        stripe.insert(entry);
        drop(stripe);
        self.shorten_deadline(DropGuard::dismiss(timer), deadline);
        true
    }
}

/// Calls on existing entries.
impl<K: Hash + Eq, V> TimerMap<K, V> {
    /// Restarts the timeout of `key`'s entry, and returns whether there was one. If this returns
    /// `true`, the old deadline is never delivered.
    ///
    /// A touch also renews an entry that is past its deadline but still undelivered, as it is while
    /// its [reader is stalled](crate::guide::stalls). Such an entry is not renewed if another call
    /// has since inserted or removed the key, or if deferral is off.
    #[inline]
    pub fn touch<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
    {
        self.touch_hashed(self.table.hash(key), key)
    }

    /// [Touches](Self::touch) each key, and returns the number of keys that had an entry. In a
    /// large map this is faster than touching them one by one, because the cache misses overlap.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # let (map, _shards) = shardwheel::map::TimerMap::build(shardwheel::Builder::new())?;
    /// map.insert(7, Duration::from_secs(30), "peer")?;
    /// assert_eq!(map.touch_many(&[7, 8, 7]), 2);
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn touch_many<'a, Q: Hash + Eq + ?Sized + 'a>(
        &self,
        keys: impl IntoIterator<Item = &'a Q>,
    ) -> usize
    where
        K: Borrow<Q>,
    {
        let (mut keys, mut touch_count) = (keys.into_iter().peekable(), 0);
        while keys.peek().is_some() {
            let batch: [_; BATCH_SIZE] =
                std::array::from_fn(|_| keys.next().map(|key| (self.table.hash(key), key)));
            // A lock operation waits for earlier loads, so all locks are taken before any lookup.
            let mut stripes = batch.map(|item| self.table.try_lock(self.table.stripe_of(item?.0)));
            let (now, mut remaining) = (self.read_clock(), batch);
            for (item, stripe) in remaining.iter_mut().zip(&mut stripes) {
                if let Some(stripe) = stripe
                    && let Some((hash, key)) = item.take()
                {
                    touch_count += usize::from(self.touch_locked(stripe, hash, key, now));
                }
            }
            drop(stripes);
            let remaining = remaining.into_iter().flatten();
            touch_count += remaining.filter(|&(hash, key)| self.touch_hashed(hash, key)).count();
        }
        touch_count
    }

    /// Restarts the timeout of `key`'s entry, and returns a clone of its value. Unlike
    /// [`touch`](Self::touch), it never renews an entry that is past its deadline.
    pub fn touch_and_get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
        V: Clone,
    {
        self.with_entry(key, |entry| {
            entry.touch(self.read_clock());
            entry.value.clone()
        })
    }

    /// Restarts the timeout of `key`'s entry if `predicate` accepts its value, and returns whether
    /// it did. It never renews an entry that is past its deadline, so it suits renewing a lease.
    pub fn touch_if<Q: Hash + Eq + ?Sized>(
        &self,
        key: &Q,
        predicate: impl FnOnce(&V) -> bool,
    ) -> bool
    where
        K: Borrow<Q>,
    {
        self.with_entry(key, |entry| {
            predicate(&entry.value).then(|| entry.touch(self.read_clock()))
        })
        .flatten()
        .is_some()
    }

    /// Gives `key`'s entry a new timeout, which starts now. Otherwise it is like [`touch`](Self::touch).
    pub fn set_timeout<Q: Hash + Eq + ?Sized>(&self, key: &Q, timeout: Duration) -> bool
    where
        K: Borrow<Q>,
    {
        let hash = self.table.hash(key);
        let Some((stripe, Some(index))) = self.lock_key(hash, key) else { return false };
        if self.is_strict && self.has_expired(&stripe.entries[index]) {
            return false;
        }
        self.restart_timeout(stripe, hash, index, Nanos::from(timeout));
        true
    }

    /// A clone of `key`'s value. It does not touch the entry.
    pub fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
        V: Clone,
    {
        self.with_entry(key, |entry| entry.value.clone())
    }

    /// Calls `change` on `key`'s value, and returns its result. It does not touch the entry.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # let (requests, _shards) = shardwheel::map::TimerMap::build(shardwheel::Builder::new())?;
    /// requests.insert_if_absent("client", Duration::from_secs(60), 0)?;
    /// assert_eq!(requests.update("client", |count| { *count += 1; *count }), Some(1));
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn update<Q: Hash + Eq + ?Sized, R>(
        &self,
        key: &Q,
        change: impl FnOnce(&mut V) -> R,
    ) -> Option<R>
    where
        K: Borrow<Q>,
    {
        self.with_entry(key, |entry| change(&mut entry.value))
    }

    /// Whether `key` has an entry, or a loader that is running. It does not touch the entry.
    pub fn contains_key<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
    {
        let hash = self.table.hash(key);
        self.table.lock(self.table.stripe_of(hash)).is_some_and(|stripe| {
            match stripe.find(hash, key) {
                Some(index) => !self.has_expired(&stripe.entries[index]),
                None => stripe.find_load(hash, key).is_some(),
            }
        })
    }

    /// When `key`'s entry is due unless it is touched, rounded up to a tick.
    pub fn deadline<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<Instant>
    where
        K: Borrow<Q>,
    {
        let deadline = self.with_entry(key, |entry| entry.deadline)?;
        Some(self.shared.scale.instant(self.shared.scale.round_up(deadline)))
    }

    /// Removes `key`'s entry and returns its value, which then never expires. A value that is past
    /// its deadline goes to the expiry handler instead.
    pub fn remove<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        self.remove_if(key, |_| true)
    }

    /// As [`remove`](Self::remove), if `predicate` accepts the value.
    pub fn remove_if<Q: Hash + Eq + ?Sized>(
        &self,
        key: &Q,
        predicate: impl FnOnce(&V) -> bool,
    ) -> Option<V>
    where
        K: Borrow<Q>,
    {
        let hash = self.table.hash(key);
        let (mut stripe, Some(index)) = self.lock_key(hash, key)? else { return None };
        let entry = &stripe.entries[index];
        if self.has_expired(entry) {
            self.evict(stripe, hash, index);
            return None;
        }
        if !self.table.run_user_code(|| predicate(&entry.value)) {
            return None;
        }
        if let Some(timer) = self.find_timer(hash, entry) {
            self.shared.cancel(timer);
        }
        let MapEntry { key, value, .. } = stripe.remove(index);
        // Dropped before the return, as in `insert`, so that a panicking destructor cannot leak
        // `value`.
        drop((stripe, key));
        Some(value)
    }

    /// Expires `key`'s entry now, and returns whether there was one within its deadline.
    ///
    /// `key` can be inserted again at once. The shard delivers the expired entry before other due
    /// entries, and never defers it.
    pub fn expire<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
    {
        let hash = self.table.hash(key);
        let Some((stripe, Some(index))) = self.lock_key(hash, key) else { return false };
        let was_live = !self.has_expired(&stripe.entries[index]);
        self.evict(stripe, hash, index);
        was_live
    }

    /// Clones of the keys and values, in no particular order. An entry that is inserted or removed
    /// meanwhile may be left out. The iterator holds no lock between items.
    pub fn iter(&self) -> impl Iterator<Item = (K, V)>
    where
        K: Clone,
        V: Clone,
    {
        let clone_stripe = move |index| {
            let stripe = self.table.lock(index)?;
            let entries = stripe.entries.iter().filter(|entry| !entry.is_evicted());
            let clones =
                entries.map(|entry| (entry.deadline, entry.key.clone(), entry.value.clone()));
            Some(self.table.run_user_code(|| clones.collect::<Vec<_>>()))
        };
        let entries = (0..self.table.stripe_count()).filter_map(clone_stripe).flatten();
        entries.filter_map(|(deadline, key, value)| {
            // The entry may have been touched or replaced since it was cloned.
            let value =
                if self.shared.clock.has_reached(deadline) { self.get(&key)? } else { value };
            Some((key, value))
        })
    }

    /// The shard that delivers `key`'s entry. Each map hashes with a seed of its own.
    pub fn shard_of<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> ShardId
    where
        K: Borrow<Q>,
    {
        self.table.shard_of(self.table.hash(key))
    }

    #[inline]
    fn touch_hashed<Q: Eq + ?Sized>(&self, hash: KeyHash, key: &Q) -> bool
    where
        K: Borrow<Q>,
    {
        let stripe = self.table.lock(self.table.stripe_of(hash));
        stripe
            .is_some_and(|mut stripe| self.touch_locked(&mut stripe, hash, key, self.read_clock()))
    }

    /// A key whose loader is running counts as touched, since its timeout has yet to start.
    #[inline]
    fn touch_locked<Q: Eq + ?Sized>(
        &self,
        stripe: &mut Stripe<K, V>,
        hash: KeyHash,
        key: &Q,
        now: Nanos,
    ) -> bool
    where
        K: Borrow<Q>,
    {
        match stripe.find_mut(hash, key) {
            Some(entry) if self.is_strict && entry.deadline <= now && self.has_expired(entry) => {
                false
            }
            Some(entry) => {
                entry.touch(now);
                true
            }
            None => stripe.find_load(hash, key).is_some(),
        }
    }

    /// Calls `user_code` on `key`'s entry, if that is within its deadline.
    fn with_entry<Q: Hash + Eq + ?Sized, R>(
        &self,
        key: &Q,
        user_code: impl FnOnce(&mut MapEntry<K, V>) -> R,
    ) -> Option<R>
    where
        K: Borrow<Q>,
    {
        let (mut stripe, index) = self.lock_key(self.table.hash(key), key)?;
        let entry = &mut stripe.entries[index?];
        (!self.has_expired(entry)).then(|| self.table.run_user_code(|| user_code(entry)))
    }

    /// Locks `key`'s stripe once no loader is running for the key, and finds its entry.
    fn lock_key<Q: Eq + ?Sized>(
        &self,
        hash: KeyHash,
        key: &Q,
    ) -> Option<(StripeGuard<'_, K, V>, Option<usize>)>
    where
        K: Borrow<Q>,
    {
        let mut may_wait = true;
        loop {
            let mut stripe = self.table.lock(self.table.stripe_of(hash))?;
            let index = stripe.find(hash, key);
            if index.is_none()
                && may_wait
                && !self.table.fork_guard.is_in_child()
                && let Some(load_index) = stripe.find_load(hash, key)
            {
                let waiter = stripe.loads[load_index].completion.add_waiter();
                drop(stripe);
                may_wait = waiter.wait();
            } else {
                return Some((stripe, index));
            }
        }
    }
}

impl<K, V> TimerMap<K, V> {
    /// Registers a thread that reads from peers, so that timeouts are deferred while it is stalled.
    /// See [`Reader`].
    pub fn reader(&self) -> Reader {
        self.readers.add_reader(&self.shared.clock)
    }

    handle_methods!("entries that have not been removed or delivered");

    pub(super) fn new(shared: &Arc<Shared<HashCell>>, builder: &Builder) -> Self {
        Self {
            shared: Arc::clone(shared),
            table: Arc::new(Table::new(shared.shard_ids().len())),
            readers: Arc::default(),
            is_strict: builder.configured_max_hold() == Some(Nanos::ZERO),
        }
    }

    /// Takes the entries of `shards`, which have stopped. Those that are not consumed are dropped
    /// with the iterator.
    pub(super) fn drain_shards(
        &self,
        shards: &[ShardId],
    ) -> impl Iterator<Item = (K, V)> + use<K, V> {
        let stripes = shards.iter().flat_map(|&shard| self.table.stripes_of_shard(shard));
        let tables: Vec<_> = stripes.filter_map(|index| self.table.take_entries(index)).collect();
        let mut entries = DropGuard::new(tables.into_iter().flatten(), drop_all);
        std::iter::from_fn(move || entries.next().map(|entry| (entry.key, entry.value)))
    }

    fn read_clock(&self) -> Nanos {
        self.shared.clock.upper_bound()
    }

    fn has_expired(&self, entry: &MapEntry<K, V>) -> bool {
        self.shared.clock.has_reached(entry.deadline)
    }

    /// The timer of an entry in a locked stripe. `None` only during a shutdown.
    fn find_timer(&self, hash: KeyHash, entry: &MapEntry<K, V>) -> Option<Key> {
        self.shared.key_in_slot(self.table.shard_of(hash), entry.slot())
    }

    fn cancel_on_drop(&self, timer: Key) -> DropGuard<Key, impl FnOnce(Key)> {
        DropGuard::new(timer, |timer| _ = self.shared.cancel(timer))
    }

    /// Marks the entry at `index` as evicted, so that lookups by key skip it. Then releases the
    /// lock, and makes the shard deliver the entry next.
    fn evict(&self, mut stripe: StripeGuard<'_, K, V>, hash: KeyHash, index: usize) {
        let timer = self.find_timer(hash, &stripe.entries[index]);
        stripe.mark_evicted(index);
        drop(stripe);
        if let Some(timer) = timer {
            self.shared.evict(timer);
        }
    }

    /// Starts a new `timeout` for an entry, and releases the lock.
    fn restart_timeout(
        &self,
        mut stripe: StripeGuard<'_, K, V>,
        hash: KeyHash,
        index: usize,
        timeout: Nanos,
    ) {
        let entry = &mut stripe.entries[index];
        let is_shorter = timeout < mem::replace(&mut entry.timeout, timeout);
        entry.touch(self.read_clock());
        if is_shorter && let Some(timer) = self.find_timer(hash, entry) {
            let deadline = entry.deadline;
            drop(stripe);
            self.shorten_deadline(timer, deadline);
        }
    }

    /// Makes `timer` due no later than `deadline`. It may call the shard's waker.
    fn shorten_deadline(&self, timer: Key, deadline: Nanos) {
        let tick = self.shared.scale.round_up(deadline);
        self.shared.update(timer, |state, min_tick| {
            Some(state.with_tick(state.tick.min(tick.max(min_tick))))
        });
    }
}

impl<K, V> Layer for TimerMap<K, V> {
    type Storage = HashCell;
    type Event = (K, V);
    const THREAD_NAME: &'static str = "sw-map";

    fn on_expire(
        &mut self,
        due: &mut Due<'_, HashCell>,
        try_defer: impl FnOnce(&mut Due<'_, HashCell>, Nanos) -> bool,
    ) -> Option<(K, V)> {
        let (hash, state) = (due.storage().load(), due.state());
        let mut stripe = self.table.lock(self.table.stripe_of(hash))?;
        let Some(index) = stripe.find_by_timer(hash, due.key().slot()) else {
            // The timer is scheduled before its entry is inserted.
            _ = due.rearm(state.with_tick(due.min_tick()));
            return None;
        };
        let entry = &stripe.entries[index];
        if !entry.is_evicted() {
            // Even a tick that has passed is re-armed, so that earlier deadlines come first.
            let tick = self.shared.scale.round_up(entry.deadline);
            if tick > state.tick {
                _ = due.rearm(state.with_tick(tick));
                return None;
            }
            if try_defer(due, entry.timeout) {
                return None;
            }
        }
        // This fails if the slot has been reused, and so the entry belongs to a later timer.
        due.deliver()?;
        let entry = stripe.remove(index);
        Some((entry.key, entry.value))
    }
}

impl<K, V> Clone for TimerMap<K, V> {
    fn clone(&self) -> Self {
        Self {
            shared: Arc::clone(&self.shared),
            table: Arc::clone(&self.table),
            readers: Arc::clone(&self.readers),
            is_strict: self.is_strict,
        }
    }
}

impl<K, V> fmt::Debug for TimerMap<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TimerMap").field("len", &self.len()).finish_non_exhaustive()
    }
}
