//! Hands a task's timer on from one sleep to the next.
//!
//! A task that wraps each wait in a timeout drops one sleep and at once arms another. So a dropped
//! sleep leaves its timer with the thread, as the *spare*. The next sleep with the same waker takes
//! it over, and touches nothing shared. The next one to be dropped cancels it.
//!
//! Only the wakers of tokio's tasks are kept so, since nobody can see that they are. At worst each
//! thread keeps one finished task's memory, or wakes one task in vain, until that timer's deadline.
//!
//! A spare belongs to its thread. Others read only a copy of its key, to leave it out of their counts.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::Waker;

use crossbeam_utils::CachePadded;

use super::engines;
use crate::key::{Key, ShardId};
use crate::time::armed::Armed;
use crate::time::clock::Time;
use crate::time::engine::WakerShared;
use crate::time::link::{Kind, Link};
use crate::time::waker_id::WakerId;
use crate::util::Tick;

/// The [`WakerId::vtable`] of tokio's tasks, or zero until one has been seen.
static TASK_WAKER_KIND: AtomicU8 = AtomicU8::new(0);

static SHOWN_KEYS: Mutex<Vec<Weak<ShownKey>>> = Mutex::new(Vec::new());

thread_local!(static PLACE: Place = Place::new());

/// The halves of a spare's key. A key that is torn, zeroed or stale names no pending timer.
type ShownKey = CachePadded<[AtomicU64; 2]>;

/// A timer, and the tick of the deadline that it served.
type Spare = (Arc<Link>, Armed, Tick);

/// Where a thread keeps its spare.
struct Place {
    /// The spare's link. Without one, `timer` and `tick` mean nothing.
    link: Cell<Option<Arc<Link>>>,
    timer: Cell<Armed>,
    tick: Cell<Tick>,
    shown: Arc<ShownKey>,
}

impl Place {
    #[cold]
    fn new() -> Self {
        let shown = Arc::default();
        shown_keys().push(Arc::downgrade(&shown));
        Self {
            link: Cell::new(None),
            timer: Cell::new(Armed::NONE),
            tick: Cell::new(Tick::ZERO),
            shown,
        }
    }

    #[inline]
    fn cancel_spare(&self) {
        // Dropping a waker may drop a task, whose sleeps then leave spares of their own.
        while let Some(link) = self.link.take() {
            cancel(link, self.timer.get());
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.cancel_spare();
    }
}

/// Cancels the spare of the thread that drops it, which could keep a stopped engine's memory alive.
pub(super) struct DiscardOnDrop;

impl Drop for DiscardOnDrop {
    fn drop(&mut self) {
        _ = PLACE.try_with(Place::cancel_spare);
        drop(engines::take_idle_link());
    }
}

pub(super) fn recognise_task_wakers(one_of_them: &Waker) {
    TASK_WAKER_KIND.store(WakerId::of(one_of_them).vtable, Relaxed);
}

#[inline]
fn is_task_waker(waker: WakerId) -> bool {
    waker.vtable != 0 && waker.vtable == TASK_WAKER_KIND.load(Relaxed)
}

/// Makes a dropped sleep's timer this thread's spare, or else cancels it.
#[inline]
pub(in crate::time) fn release(link: Arc<Link>, timer: &Armed, deadline: Time) {
    // The place is gone once the thread has begun to end.
    if !is_task_waker(timer.waker()) || PLACE.try_with(Place::cancel_spare).is_err() {
        return cancel(link, *timer);
    }
    PLACE.with(|place| {
        let key = timer.key(&link).to_bits();
        place.shown[0].store((key >> 64) as u64, Relaxed);
        place.shown[1].store(key as u64, Relaxed);
        place.timer.set(*timer);
        place.tick.set(link.tick(deadline));
        place.link.set(Some(link));
    });
}

/// Takes this thread's spare, if that will wake `waker`.
#[inline]
pub(in crate::time) fn take_spare(waker: &Waker) -> Option<Spare> {
    // A process that has no runtime need not set a place up.
    if TASK_WAKER_KIND.load(Relaxed) == 0 || PLACE.try_with(|_| ()).is_err() {
        return None;
    }
    let (timer, tick) = PLACE.with(|place| (place.timer.get(), place.tick.get()));
    if !timer.waker().is(waker) {
        return None;
    }
    let link = PLACE.with(|place| place.link.take())?;
    if !(timer.is_pending(&link, tick) && is_driven(&link)) {
        cancel(link, timer);
        return None;
    }
    PLACE.with(|place| place.shown[0].store(0, Relaxed));
    Some((link, timer, tick))
}

/// The shard of each spare that is one of this engine's timers.
pub(super) fn shards_of_spares(shared: &WakerShared) -> Vec<ShardId> {
    let read = |shown: Arc<ShownKey>| {
        let [high, low] = shown.each_ref().map(|half| u128::from(half.load(Relaxed)));
        Key::from_bits(high << 64 | low)
    };
    let places = shown_keys();
    let keys = places.iter().filter_map(Weak::upgrade).map(read);
    keys.filter(|&key| shared.state(key).is_some()).map(Key::shard).collect()
}

/// Whether the link's runtime is sure to run its timers. A `LocalSet` can take its tasks to another
/// runtime, and leave a current-thread one idle.
#[inline]
fn is_driven(link: &Link) -> bool {
    link.kind == Kind::MultiThread || engines::is_current(link)
}

#[inline]
fn cancel(link: Arc<Link>, timer: Armed) {
    timer.cancel(&link);
    engines::keep_idle_link(link);
}

fn shown_keys() -> MutexGuard<'static, Vec<Weak<ShownKey>>> {
    let mut keys = SHOWN_KEYS.lock().unwrap_or_else(PoisonError::into_inner);
    keys.retain(|key| key.strong_count() > 0);
    keys
}
