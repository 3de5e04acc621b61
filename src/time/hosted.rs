//! Runs a shard inside an async runtime, with no thread of its own.
//!
//! The shard's owner is whoever holds its lock. Three parties want it:
//!
//! | Who | When | Does |
//! |---|---|---|
//! | The runtime's reactor, through the alarm's waker | A tick is due | Fires timers, and sets the alarm |
//! | A caller, through the unparker | It needs an earlier alarm | Sets the alarm |
//! | The shard's task | One of the others has woken it | Both |
//!
//! The first two work in place, so timers do not wait behind the runtime's queue of tasks. They never
//! wait for the lock: if it is taken, they wake the task, which takes the lock after its holder and
//! so misses nothing. A caller is in the middle of a poll, and must not run other timers' wakers. So
//! it also leaves to the task a tick that the reactor has already passed.
//!
//! Timers are only fired up to a time by which the reactor has polled its sockets. A poll that a signal
//! interrupts, as after a SIGSTOP, reads none. So an alarm that rings late is set once more first.
//!
//! The runtime drops the task when it shuts down, and that stops the shard.

use std::pin::Pin;
use std::sync::{Arc, PoisonError};
use std::task::{Context, Poll, Wake, Waker};

use super::engine::{Batch, WakerDriver, wake_sleepers};
use crate::engine::Layer;
use crate::sys::sync::{Mutex, MutexGuard};
use crate::util::{DEFAULT_TICK, Nanos, catch_panic};

/// How many ticks the task catches up on before it yields.
const STEPS: usize = 32;
/// An alarm that rings later than this may follow a poll that was interrupted.
const LATE: Nanos = Nanos::from_millis(5);

/// One of the runtime's own timers. Times count from the shard's tick zero.
pub(crate) trait Alarm: Send + 'static {
    fn now(&self) -> Nanos;

    /// Whether a test could pause the clock, which then jumps to the alarm when the runtime is idle.
    fn is_simulated(&self) -> bool;

    /// Whether the clock has never been paused.
    fn is_real(&self) -> bool;

    /// Has the reactor wake `waker` at `time`, or is ready if the reactor has passed that time.
    fn set(&mut self, time: Nanos, waker: &Waker) -> Poll<()>;

    fn clear(&mut self);
}

/// A shard's task, for the runtime to spawn. It never completes.
pub(crate) struct ShardTask<A: Alarm>(Arc<Hosted<A>>);

struct Hosted<A> {
    /// `None` once the task has been dropped, which breaks the cycles through the wakers.
    owner: Mutex<Option<Owner<A>>>,
    /// `None` until the task's first poll, which needs no wake-up.
    task: Mutex<Option<Waker>>,
}

struct Owner<A> {
    driver: WakerDriver,
    batch: Batch,
    alarm: A,
    alarm_waker: Waker,
    /// The latest time up to which timers were fired.
    now: Nanos,
    /// When the shard next has work.
    due: Nanos,
    /// After a late alarm: the time before which nothing fires.
    not_before: Option<Nanos>,
}

/// What came of setting the alarm.
#[derive(Clone, Copy, PartialEq)]
enum Next {
    Waits,
    /// The reactor has passed this time, at which the shard has work.
    Passed(Nanos),
}

impl<A: Alarm> ShardTask<A> {
    pub(crate) fn new(mut driver: WakerDriver, alarm: A) -> Self {
        let hosted = Arc::new(Hosted { owner: Mutex::new(None), task: Mutex::new(None) });
        let unparked = Arc::clone(&hosted);
        driver.wake_with(Arc::new(move || unparked.run_in_place(|_| ())));
        let alarm_waker = Waker::from(Arc::clone(&hosted));
        let owner = Owner {
            driver,
            batch: Batch::default(),
            alarm,
            alarm_waker,
            now: Nanos::ZERO,
            due: Nanos::ZERO,
            not_before: None,
        };
        *lock(&hosted.owner) = Some(owner);
        Self(hosted)
    }
}

impl<A: Alarm> Future for ShardTask<A> {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        *lock(&self.0.task) = Some(cx.waker().clone());
        if let Some(owner) = &mut *lock(&self.0.owner) {
            for _ in 0..STEPS {
                match owner.set_alarm() {
                    Next::Waits => return Poll::Pending,
                    Next::Passed(time) => owner.fire(time),
                }
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}

impl<A: Alarm> Drop for ShardTask<A> {
    fn drop(&mut self) {
        let owner = lock(&self.0.owner).take();
        if let Some(Owner { driver, .. }) = &owner {
            wake_sleepers(driver.shared(), [driver.id()]);
        }
    }
}

impl<A: Alarm> Hosted<A> {
    /// Does `work` and sets the alarm, or else leaves that to the task.
    fn run_in_place(&self, work: impl FnOnce(&mut Owner<A>)) {
        let mut is_done = false;
        if let Ok(mut owner) = self.owner.try_lock()
            && let Some(owner) = &mut *owner
        {
            work(owner);
            is_done = owner.set_alarm() == Next::Waits;
            if !is_done && owner.alarm.is_real() {
                // The task may be queued on a worker that goes on to block.
                let soon = owner.alarm.now() + Nanos::from(DEFAULT_TICK);
                _ = owner.alarm.set(soon, &owner.alarm_waker);
            }
        }
        if !is_done {
            let task = lock(&self.task).clone();
            task.into_iter().for_each(Waker::wake);
        }
    }
}

impl<A: Alarm> Wake for Hosted<A> {
    /// The alarm rings. If that happens while it is being set, the lock is taken. Otherwise this is
    /// the reactor, which has just polled its sockets.
    fn wake(self: Arc<Self>) {
        self.run_in_place(Owner::on_alarm);
    }
}

impl<A: Alarm> Owner<A> {
    fn on_alarm(&mut self) {
        let now = self.alarm.now();
        let is_late = now - self.due > LATE && self.alarm.is_real();
        if is_late && self.not_before.is_none() {
            self.not_before = Some(now + Nanos(1));
        } else {
            self.fire(now);
        }
    }

    fn fire(&mut self, now: Nanos) {
        (self.now, self.not_before) = (self.now.max(now), None);
        self.driver.mark_running();
        while let Some(waker) = self.batch.pop(&mut self.driver, self.now) {
            if catch_panic(|| waker.wake()).is_none() {
                self.driver.counters().count_panic();
            }
        }
    }

    fn set_alarm(&mut self) -> Next {
        let wait = self.driver.prepare_to_park(self.now);
        // What cancelled timers have left in the buckets must not make a paused clock jump.
        let is_needless = self.alarm.is_simulated() && self.driver.len() == 0;
        let Some(wait) = wait.filter(|_| !is_needless) else {
            self.alarm.clear();
            return Next::Waits;
        };
        self.due = (self.now + wait.into()).max(self.not_before.unwrap_or_default());
        if self.due == self.now || self.alarm.set(self.due, &self.alarm_waker).is_ready() {
            return Next::Passed(self.due);
        }
        Next::Waits
    }
}

/// Wakers' panics are caught under these locks, so no panic leaves a change half made.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
