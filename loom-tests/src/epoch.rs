//! A model of crossbeam-epoch's guarantee: a grace period ends only after each thread that was
//! pinned at its start has unpinned.
//!
//! As in crossbeam-epoch, a pin and the start of a grace period are each a `SeqCst` fence, and an
//! unpin is a `Release`. Unlike crossbeam-epoch, this frees garbage as early as the guarantee
//! allows.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

use super::execution::{MAX_THREADS, defer_drop, thread_number};
use super::{AtomicU64, AtomicUsize, fence};

struct Participant {
    /// Counts pins and unpins, so it is odd while the thread is pinned.
    transition_count: AtomicU64,
    guard_count: Cell<usize>,
}

type Participants = Rc<[Participant; MAX_THREADS]>;

thread_local!(static PARTICIPANTS: RefCell<Option<Participants>> = const { RefCell::new(None) });

/// Resets all participants, at the start of an execution.
pub(super) fn reset() {
    let participant =
        |_| Participant { transition_count: AtomicU64::new(0), guard_count: Cell::new(0) };
    PARTICIPANTS.set(Some(Rc::new(std::array::from_fn(participant))));
}

fn participants() -> Participants {
    PARTICIPANTS.with_borrow(Clone::clone).expect("epochs are only available inside `explore`")
}

pub(crate) struct Guard(());

pub(crate) fn pin() -> Guard {
    let participant = &participants()[thread_number()];
    if participant.guard_count.replace(participant.guard_count.get() + 1) == 0 {
        participant.transition_count.fetch_add(1, Relaxed);
        fence(SeqCst);
    }
    Guard(())
}

impl Drop for Guard {
    fn drop(&mut self) {
        let participant = &participants()[thread_number()];
        if participant.guard_count.replace(participant.guard_count.get() - 1) == 1 {
            participant.transition_count.fetch_add(1, Release);
        }
    }
}

pub(crate) struct GracePeriod {
    transition_count: [u64; MAX_THREADS],
    garbage: Mutex<Option<Box<dyn Any + Send>>>,
}

impl GracePeriod {
    pub(crate) fn begin(garbage: impl Send + 'static) -> Self {
        fence(SeqCst);
        let transition_count =
            participants().each_ref().map(|thread| thread.transition_count.load(Acquire));
        Self { transition_count, garbage: Mutex::new(Some(Box::new(garbage))) }
    }

    pub(crate) fn is_over(&self) -> bool {
        let has_unpinned = |(thread, transition_count): (&Participant, u64)| {
            transition_count.is_multiple_of(2)
                || thread.transition_count.load(Acquire) > transition_count
        };
        let is_over = participants().iter().zip(self.transition_count).all(has_unpinned);
        drop(self.garbage.lock().unwrap().take_if(|_| is_over));
        is_over
    }
}

impl Drop for GracePeriod {
    fn drop(&mut self) {
        defer_drop(self.garbage.get_mut().unwrap().take());
    }
}

/// Retains every value that was set, so that a stale load of `current` finds its value.
pub(crate) struct AtomicValue<T> {
    /// The current value's index, plus one.
    current: AtomicUsize,
    values: Mutex<Vec<T>>,
}

impl<T: Clone + Send + Sync + 'static> AtomicValue<T> {
    pub(crate) fn empty() -> Self {
        Self { current: AtomicUsize::new(0), values: Mutex::default() }
    }

    pub(crate) fn get(&self) -> Option<T> {
        let _guard = pin();
        let index = self.current.load(Acquire).checked_sub(1)?;
        Some(self.values.lock().unwrap()[index].clone())
    }

    pub(crate) fn set(&self, value: T) {
        let _guard = pin();
        self.values.lock().unwrap().push(value);
        let count = self.values.lock().unwrap().len();
        self.current.swap(count, AcqRel);
    }
}
