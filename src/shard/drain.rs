//! Shutdown: ends the timers of stopped shards one at a time, and yields them.
//!
//! Any thread may drain, even while the owner still runs, since each timer is acquired by the same
//! CAS as in a cancel. This is the one place where the `shard` module waits for another thread. It
//! waits for a [`ValueGuard`](super::ValueGuard) that is not detached, and such a guard lives for a
//! few instructions.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::shared::Shared;
use super::slot_state::Flag;
use super::storage::Storage;
use crate::key::{ShardId, Slot, Timer};
use crate::sys::sync::yield_now;
use crate::util::{InstantCache, drop_all};

/// Yields the timers of some stopped shards. Dropping it drops the remaining timers.
pub(crate) struct Drain<S: Storage> {
    shared: Arc<Shared<S>>,
    /// The remaining shards. The last element is being scanned.
    shards: Vec<ShardId>,
    next_slot: Slot,
    instants: InstantCache,
}

impl<S: Storage> Drain<S> {
    /// Stops `shards`. A shard that another drain has claimed is skipped.
    pub(crate) fn new(shared: &Arc<Shared<S>>, shards: impl IntoIterator<Item = ShardId>) -> Self {
        let claim = |&shard: &ShardId| {
            shared.stop_shard(shard);
            !shared.control(shard).is_draining.swap(true, Relaxed)
        };
        let mut shards: Vec<ShardId> = shards.into_iter().filter(claim).collect();
        shards.reverse();
        Self {
            shared: Arc::clone(shared),
            shards,
            next_slot: 0,
            instants: InstantCache::new(&shared.scale),
        }
    }

    /// Keeps `drivers` alive with the iterator. A driver releases the empty pages when it is dropped.
    pub(crate) fn with_drivers<D>(self, drivers: D) -> impl Iterator<Item = Timer<S::Value>> {
        self.inspect(move |_| _ = &drivers)
    }
}

impl<S: Storage> Iterator for Drain<S> {
    type Item = Timer<S::Value>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let (shared, shard) = (&*self.shared, *self.shards.last()?);
            let Some((slot, state)) =
                shared.slab(shard).pages.armed_slots_from(self.next_slot).next()
            else {
                self.shards.pop();
                self.next_slot = 0;
                continue;
            };
            self.next_slot = slot.index;
            let is_brief_borrow = state.has(Flag::BORROWED) && !state.has(Flag::DETACHED);
            // In a forked child, the thread that would restore the value does not exist.
            if is_brief_borrow && !shared.fork_guard.is_in_child() {
                yield_now();
            } else if let Ok(Some(value)) = shared.slab(shard).try_end(slot, state, state.ended()) {
                shared.release_permit();
                self.next_slot += 1;
                let key = shared.issuer.key(shard, slot.index, state.generation());
                let deadline =
                    self.instants.get(shared.due_tick(shard, state.timer()), &shared.scale);
                return Some(Timer { key, deadline, value });
            }
        }
    }
}

impl<S: Storage> Drop for Drain<S> {
    fn drop(&mut self) {
        drop_all(self);
    }
}
