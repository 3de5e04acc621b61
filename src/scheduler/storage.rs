//! What a job's timer stores: [`JobData`] as its value, and [`JobFlags`] in its tag.
//!
//! Only the thread that has acquired the slot accesses the value, except that the shard reads
//! `sequence` to sort the due jobs. Any thread may change the flags, in the same CAS as the tick.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::schedule::{DeadlineSource, Schedule};
use super::wall_clock::WallClockRegistration;
use crate::key::Key;
use crate::shard::{Storage, Tag, TimerState, ValueCell};
use crate::sys::sync::{AtomicU64, zeroable};

/// A job's tag. `Tag::NONE` encodes a job that runs once, at a monotonic deadline.
#[derive(Clone, Copy)]
pub(super) struct JobFlags {
    pub(super) source: DeadlineSource,
    pub(super) repeats: bool,
    /// The job was rescheduled during the current borrow, so the borrower must keep its tick.
    pub(super) is_rescheduled: bool,
    /// `run_now` has requested a run of this repeating job, which has not been dispatched yet.
    pub(super) has_extra_run: bool,
}

impl JobFlags {
    const SOURCE_MASK: u16 = 0b11;
    const REPEATS: u16 = 1 << 2;
    const IS_RESCHEDULED: u16 = 1 << 3;
    const HAS_EXTRA_RUN: u16 = 1 << 4;

    #[inline]
    pub(super) fn from_state(state: TimerState) -> Self {
        use DeadlineSource::{Calendar, Monotonic, Override, WallClock};
        let Tag(bits) = state.tag;
        let sources = [Monotonic, Override, WallClock, Calendar];
        Self {
            source: sources[usize::from(bits & Self::SOURCE_MASK)],
            repeats: bits & Self::REPEATS != 0,
            is_rescheduled: bits & Self::IS_RESCHEDULED != 0,
            has_extra_run: bits & Self::HAS_EXTRA_RUN != 0,
        }
    }

    #[inline]
    pub(super) fn to_tag(self) -> Tag {
        Tag(self.source as u16
            | (u16::from(self.repeats) * Self::REPEATS)
            | (u16::from(self.is_rescheduled) * Self::IS_RESCHEDULED)
            | (u16::from(self.has_extra_run) * Self::HAS_EXTRA_RUN))
    }

    /// Updates the flags of a `state` whose tick a caller has just changed.
    #[inline]
    pub(super) fn mark_rescheduled(state: TimerState) -> TimerState {
        let (source, is_rescheduled) = (DeadlineSource::Override, state.is_borrowed);
        state.with_tag(Self { source, is_rescheduled, ..Self::from_state(state) }.to_tag())
    }

    /// Whether the job is borrowed for a run, and has not been rescheduled since.
    pub(super) fn is_run_current(state: TimerState) -> bool {
        state.is_borrowed && !Self::from_state(state).is_rescheduled
    }
}

/// The value of a job's timer.
pub(super) struct JobData {
    /// The number of jobs that the same thread had scheduled before this one. Jobs of one tick run
    /// in this order.
    pub(super) sequence: u64,
    pub(super) body: JobBody,
}

pub(super) enum JobBody {
    /// A closure that runs once, at the timer's tick. It needs no allocation if it is small.
    Inline(InlineClosure),
    Boxed(Box<BoxedJob>),
}

/// A job that repeats, uses the system clock, or is async.
pub(super) struct BoxedJob {
    pub(super) schedule: Schedule,
    pub(super) callback: Callback,
    pub(super) _registration: Option<WallClockRegistration>,
}

/// The user's code in a [`BoxedJob`].
pub(crate) struct Callback {
    /// Starts one run. For an async job, it returns the future that completes the run.
    pub(crate) call: Box<dyn FnMut(Key) -> Option<JobFuture> + Send>,
    /// `Some` for an async job.
    pub(crate) spawner: Option<Spawner>,
}

pub(super) type JobFuture = Pin<Box<dyn Future<Output = ()> + Send>>;
/// Spawns a task on an async job's runtime.
pub(super) type Spawner = Arc<dyn Fn(JobFuture) + Send + Sync>;

impl JobData {
    #[inline]
    pub(super) fn new(body: JobBody) -> Self {
        // The counter is per thread, so that scheduling does not contend on it.
        thread_local!(static NEXT_SEQUENCE: Cell<u64> = const { Cell::new(0) });
        Self { sequence: NEXT_SEQUENCE.replace(NEXT_SEQUENCE.get() + 1), body }
    }

    pub(super) fn as_boxed(&self) -> Option<&BoxedJob> {
        if let JobBody::Boxed(job) = &self.body { Some(job) } else { None }
    }

    /// Returns the `BoxedJob` of a borrowed job, which is always boxed.
    pub(super) fn expect_boxed(&mut self) -> &mut BoxedJob {
        match &mut self.body {
            JobBody::Boxed(job) => job,
            JobBody::Inline(_) => unreachable!("a `JobBody::Inline` is never borrowed"),
        }
    }
}

zeroable! {
    /// Stores a [`JobData`] so that the shard can read `sequence` without acquiring the slot.
    pub(super) struct JobCell {
        sequence: AtomicU64,
        body: ValueCell<JobBody>,
    }
}

impl JobCell {
    #[inline]
    pub(super) fn sequence(&self) -> u64 {
        // Relaxed: the CAS on the slot's state that arms the timer publishes the store of
        // `sequence` in `put`.
        self.sequence.load(Relaxed)
    }
}

impl Storage for JobCell {
    type Value = JobData;

    #[inline]
    unsafe fn put(&self, data: JobData) {
        self.sequence.store(data.sequence, Relaxed);
        // SAFETY: the caller has acquired the slot and this cell is empty, so `body` is empty too.
        unsafe { self.body.put(data.body) }
    }

    #[inline]
    unsafe fn take(&self) -> JobData {
        // SAFETY: the caller has acquired the slot and this cell is full, so `body` is full too.
        JobData { sequence: self.sequence(), body: unsafe { self.body.take() } }
    }
}

/// A type-erased `FnOnce` that stores captures of up to three `usize`s inline, and boxes larger ones.
///
/// A box would add a cache miss to each cancel, and allocating it takes longer than scheduling does.
pub(super) struct InlineClosure {
    vtable: &'static ClosureVtable,
    /// Holds a closure of the type for which `vtable` was built.
    buffer: ClosureBuffer,
    /// That closure is `Send`, but need not be `Sync`.
    _auto_traits: PhantomData<Box<dyn FnOnce() + Send>>,
}

type ClosureBuffer = MaybeUninit<[usize; 3]>;

/// Each function consumes the closure in the buffer, which must have the vtable's type.
struct ClosureVtable {
    call: unsafe fn(*mut ClosureBuffer),
    /// `None` if the closure has no destructor, which saves an indirect call.
    drop: Option<unsafe fn(*mut ClosureBuffer)>,
}

impl InlineClosure {
    pub(super) fn new<F: FnOnce() + Send + 'static>(closure: F) -> Self {
        if Self::fits_inline::<F>() { Self::store(closure) } else { Self::store(Box::new(closure)) }
    }

    pub(super) fn call(self) {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: `vtable` matches the closure, and `ManuallyDrop` prevents a second use of it.
        unsafe { (this.vtable.call)(&raw mut this.buffer) }
    }

    const fn fits_inline<F>() -> bool {
        size_of::<F>() <= size_of::<ClosureBuffer>()
            && align_of::<F>() <= align_of::<ClosureBuffer>()
    }

    fn store<F: FnOnce() + Send + 'static>(closure: F) -> Self {
        assert!(Self::fits_inline::<F>());
        let mut buffer = ClosureBuffer::uninit();
        // SAFETY: the assertion shows that `buffer` has the size and alignment for an `F`.
        unsafe { (&raw mut buffer).cast::<F>().write(closure) };
        Self { vtable: const { &ClosureVtable::new::<F>() }, buffer, _auto_traits: PhantomData }
    }
}

impl Drop for InlineClosure {
    #[inline]
    fn drop(&mut self) {
        if let Some(drop) = self.vtable.drop {
            // SAFETY: `vtable` matches the closure, and `call` has not consumed it.
            unsafe { drop(&raw mut self.buffer) }
        }
    }
}

impl ClosureVtable {
    const fn new<F: FnOnce()>() -> Self {
        // SAFETY: the caller guarantees that `buffer` holds an `F`, and does not use it again.
        let call: unsafe fn(*mut ClosureBuffer) = |buffer| unsafe { buffer.cast::<F>().read()() };
        // SAFETY: the caller guarantees that `buffer` holds an `F`, and does not use it again.
        let drop = |buffer: *mut ClosureBuffer| unsafe { buffer.cast::<F>().drop_in_place() };
        Self { call, drop: if std::mem::needs_drop::<F>() { Some(drop) } else { None } }
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::Arc;
    use std::thread;

    use super::*;

    /// Consumes a closure in each way that a job can. It captures an `Arc` and the result of
    /// `make_capture`, so a sanitizer detects a double drop, a leak or a dangling pointer.
    fn assert_consumed_once<T: PartialEq + Send + 'static>(
        is_inline: bool,
        make_capture: fn() -> T,
    ) {
        let consumers: [(fn(InlineClosure), bool); 4] = [
            (InlineClosure::call, false),
            (drop, false),
            (|closure| thread::spawn(|| closure.call()).join().unwrap(), false),
            (|closure| _ = catch_unwind(AssertUnwindSafe(|| closure.call())).unwrap_err(), true),
        ];
        for (consume, panics) in consumers {
            let shared = Arc::new((make_capture, panics));
            let (owner, capture) = (Arc::clone(&shared), make_capture());
            let job = move || {
                assert!(black_box(&raw const capture).is_aligned() && capture == owner.0());
                assert!(!owner.1, "a job panics on purpose");
            };
            let mut closure = None;
            let allocations =
                allocation_counter::measure(|| closure = Some(InlineClosure::new(job)));
            assert_eq!(allocations.count_total, u64::from(!is_inline));
            // Move it through memory that is then freed, as a slot's memory can be.
            let closure = *black_box(Box::new(closure.unwrap()));
            assert_eq!(Arc::strong_count(&shared), 2);
            consume(closure);
            assert_eq!(Arc::strong_count(&shared), 1);
        }
    }

    #[test]
    fn new_stores_captures_of_up_to_three_usizes_inline() {
        assert_consumed_once(true, || ());
        assert_consumed_once(true, || (1u8, 2u16));
        assert_consumed_once(true, || Box::new(7u64));
        assert_consumed_once(true, || Box::<str>::from("fills the buffer exactly"));
    }

    #[test]
    fn new_boxes_larger_or_more_aligned_captures() {
        #[derive(PartialEq)]
        #[repr(align(16))]
        struct Aligned;

        assert_consumed_once(false, || [9u8; 2 * size_of::<usize>() + 1]);
        assert_consumed_once(false, || String::from("one usize too large"));
        assert_consumed_once(false, || Aligned);
    }

    #[test]
    fn drop_leaks_no_capture_when_a_destructor_panics() {
        struct PanicOnDrop;

        impl Drop for PanicOnDrop {
            fn drop(&mut self) {
                panic!("a destructor panics on purpose");
            }
        }
        for consume in [InlineClosure::call, drop] {
            let shared = Arc::new(());
            let captures = (PanicOnDrop, Arc::clone(&shared));
            let closure = InlineClosure::new(move || _ = black_box(&captures));
            assert!(catch_unwind(AssertUnwindSafe(|| consume(closure))).is_err());
            assert_eq!(Arc::strong_count(&shared), 1);
        }
    }
}
