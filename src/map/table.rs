//! A map's entries, stored inline in hash tables that each have a lock.
//!
//! A key's hash picks its *stripe*, and each stripe belongs to one shard. The stripe's lock decides
//! every race on an entry: the thread that removes the entry under that lock owns the key and the
//! value.
//!
//! Each entry has one pending timer that is due no later than the entry's deadline. A touch writes
//! only the entry. When the timer is due, the shard's owner locks the stripe, and either re-arms the
//! timer or removes the entry. A timer is ended only under the lock, until its shard stops.
//!
//! Under a lock, the only user code that runs is the key's `Eq`, `Clone`, and the closures that
//! inspect one value. Destructors, loaders, handlers and shard wakers run after it is released.

use std::borrow::Borrow;
use std::cell::Cell;
use std::hash::{BuildHasher, Hash, RandomState};
use std::mem::DropGuard;
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

use super::load::Load;
use crate::key::{ShardId, Slot};
use crate::sys::process::ForkGuard;
use crate::util::{CompactTable, Nanos};

/// A rehash moves the entries of one stripe: about `1 / MIN_STRIPE_COUNT` of the map, or less.
const MIN_STRIPE_COUNT: usize = 256;
const MIN_STRIPES_PER_SHARD: usize = 8;

thread_local! {
    /// The address of the table whose lock this thread holds while it runs user code, or zero.
    static LOCKED_TABLE: Cell<usize> = const { Cell::new(0) };
}

/// 32 bits keep an entry with a `u64` key and value at 40 bytes.
pub(super) type KeyHash = u32;

pub(super) struct MapEntry<K, V> {
    pub(super) key: K,
    pub(super) value: V,
    pub(super) deadline: Nanos,
    pub(super) timeout: Nanos,
    /// The timer's slot in the stripe's shard.
    slot: u32,
    /// Stored so that a rehash runs no user code.
    hash: KeyHash,
}

impl<K, V> MapEntry<K, V> {
    /// Set in `slot` once the entry no longer matches its key, and only awaits delivery.
    const EVICTED: u32 = 1 << 31;

    pub(super) fn new(
        key: K,
        value: V,
        hash: KeyHash,
        slot: Slot,
        now: Nanos,
        timeout: Nanos,
    ) -> Self {
        Self { key, value, deadline: now + timeout, timeout, slot, hash }
    }

    #[inline]
    pub(super) fn touch(&mut self, now: Nanos) {
        self.deadline = now + self.timeout;
    }

    pub(super) fn slot(&self) -> Slot {
        self.slot & !Self::EVICTED
    }

    pub(super) fn is_evicted(&self) -> bool {
        self.slot & Self::EVICTED != 0
    }

    fn has_key<Q: Eq + ?Sized>(&self, hash: KeyHash, key: &Q) -> bool
    where
        K: Borrow<Q>,
    {
        self.hash == hash && !self.is_evicted() && self.key.borrow() == key
    }

    /// An evicted entry is hashed by its slot, so that many evicted entries with the same key do
    /// not collide.
    fn table_hash(&self) -> u64 {
        expand_hash(if self.is_evicted() { self.slot } else { self.hash })
    }
}

/// Spreads `hash` over 64 bits, since hashbrown uses both the lowest and the highest bits.
#[inline]
fn expand_hash(hash: u32) -> u64 {
    u64::from(hash).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

pub(super) struct Stripe<K, V> {
    pub(super) entries: CompactTable<MapEntry<K, V>>,
    /// The keys whose loaders are running.
    pub(super) loads: Vec<Load<K>>,
}

impl<K, V> Stripe<K, V> {
    /// The index of `key`'s entry, which may be past its deadline.
    pub(super) fn find<Q: Eq + ?Sized>(&self, hash: KeyHash, key: &Q) -> Option<usize>
    where
        K: Borrow<Q>,
    {
        self.entries.find(expand_hash(hash), |entry| entry.has_key(hash, key))
    }

    pub(super) fn find_mut<Q: Eq + ?Sized>(
        &mut self,
        hash: KeyHash,
        key: &Q,
    ) -> Option<&mut MapEntry<K, V>>
    where
        K: Borrow<Q>,
    {
        self.entries.find_mut(expand_hash(hash), |entry| entry.has_key(hash, key))
    }

    pub(super) fn find_load<Q: Eq + ?Sized>(&self, hash: KeyHash, key: &Q) -> Option<usize>
    where
        K: Borrow<Q>,
    {
        self.loads.iter().position(|load| load.hash == hash && load.key.borrow() == key)
    }

    /// The index of the entry whose timer is in `slot`. `hash` is the hash that the timer stores.
    pub(super) fn find_by_timer(&self, hash: KeyHash, slot: Slot) -> Option<usize> {
        let find = |hash, slot| self.entries.find(expand_hash(hash), |entry| entry.slot == slot);
        let evicted_slot = slot | MapEntry::<K, V>::EVICTED;
        find(hash, slot).or_else(|| find(evicted_slot, evicted_slot))
    }

    pub(super) fn insert(&mut self, entry: MapEntry<K, V>) {
        self.entries.insert(entry, MapEntry::table_hash);
    }

    pub(super) fn remove(&mut self, index: usize) -> MapEntry<K, V> {
        self.entries.remove(index, MapEntry::table_hash)
    }

    /// Frees the key of the entry at `index`. The entry stays until its timer delivers it.
    pub(super) fn mark_evicted(&mut self, index: usize) {
        let mut entry = self.remove(index);
        entry.slot |= MapEntry::<K, V>::EVICTED;
        self.insert(entry);
    }
}

pub(super) type StripeGuard<'a, K, V> = MutexGuard<'a, Stripe<K, V>>;

/// A stripe and its lock, in one cache line.
#[repr(align(64))]
struct LockedStripe<K, V>(Mutex<Stripe<K, V>>);

pub(super) struct Table<K, V> {
    hasher: RandomState,
    /// A multiple of `shard_count` long, so that each shard has equally many.
    stripes: Box<[LockedStripe<K, V>]>,
    shard_count: usize,
    /// Armed if the map has threads of its own.
    pub(super) fork_guard: ForkGuard,
}

impl<K, V> Table<K, V> {
    pub(super) fn new(shard_count: usize) -> Self {
        let stripes_per_shard = MIN_STRIPE_COUNT.div_ceil(shard_count).max(MIN_STRIPES_PER_SHARD);
        let new_stripe = |_| {
            LockedStripe(Mutex::new(Stripe { entries: CompactTable::default(), loads: Vec::new() }))
        };
        let stripes = (0..stripes_per_shard * shard_count).map(new_stripe).collect();
        Self { hasher: RandomState::new(), stripes, shard_count, fork_guard: ForkGuard::new() }
    }

    pub(super) fn hash<Q: Hash + ?Sized>(&self, key: &Q) -> KeyHash {
        self.hasher.hash_one(key) as KeyHash
    }

    pub(super) fn stripe_count(&self) -> usize {
        self.stripes.len()
    }

    pub(super) fn stripe_of(&self, hash: KeyHash) -> usize {
        ((u64::from(hash) * self.stripes.len() as u64) >> KeyHash::BITS) as usize
    }

    pub(super) fn shard_of(&self, hash: KeyHash) -> ShardId {
        ShardId::new(((u64::from(hash) * self.shard_count as u64) >> KeyHash::BITS) as usize)
    }

    pub(super) fn stripes_of_shard(&self, shard: ShardId) -> std::ops::Range<usize> {
        let stripes_per_shard = self.stripes.len() / self.shard_count;
        shard.index() * stripes_per_shard..(shard.index() + 1) * stripes_per_shard
    }

    /// Returns `None` only in a forked child, if a thread of the parent held the lock.
    ///
    /// # Panics
    ///
    /// If called inside [`Self::run_user_code`], where it could deadlock.
    pub(super) fn lock(&self, stripe_index: usize) -> Option<StripeGuard<'_, K, V>> {
        self.try_lock(stripe_index).or_else(|| self.lock_contended(stripe_index))
    }

    /// Panics where [`Self::lock`] does. A panic in user code leaves no stripe half changed, so
    /// poisoning is ignored.
    #[inline]
    pub(super) fn try_lock(&self, stripe_index: usize) -> Option<StripeGuard<'_, K, V>> {
        assert!(
            LOCKED_TABLE.get() != ptr::from_ref(self).addr(),
            "a TimerMap was called from a predicate, an update closure or a value's Clone, which run under its lock"
        );
        match self.stripes[stripe_index].0.try_lock() {
            Ok(stripe) => Some(stripe),
            Err(TryLockError::Poisoned(error)) => Some(error.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// Empties a stripe of a stopped shard, once its running loaders have inserted their values.
    pub(super) fn take_entries(
        &self,
        stripe_index: usize,
    ) -> Option<impl Iterator<Item = MapEntry<K, V>> + use<K, V>> {
        let mut stripe = self.lock(stripe_index)?;
        let mut may_wait = !self.fork_guard.is_in_child();
        while may_wait && let Some(load) = stripe.loads.first_mut() {
            let waiter = load.completion.add_waiter();
            drop(stripe);
            may_wait = waiter.wait();
            stripe = self.lock(stripe_index)?;
        }
        Some(stripe.entries.take_all())
    }

    /// Runs `user_code` while the caller holds one of this table's locks.
    pub(super) fn run_user_code<R>(&self, user_code: impl FnOnce() -> R) -> R {
        let outer_table = LOCKED_TABLE.replace(ptr::from_ref(self).addr());
        let _restore = DropGuard::new(outer_table, |outer_table| LOCKED_TABLE.set(outer_table));
        user_code()
    }

    #[cold]
    fn lock_contended(&self, stripe_index: usize) -> Option<StripeGuard<'_, K, V>> {
        let lock = || self.stripes[stripe_index].0.lock().unwrap_or_else(PoisonError::into_inner);
        (!self.fork_guard.is_in_child()).then(lock)
    }
}
