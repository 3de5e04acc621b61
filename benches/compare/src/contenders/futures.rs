//! Timers that are futures, measured without task overhead.
//!
//! Each future is stored unboxed in the handle array. It is polled once with a waker whose data
//! pointer is the timer id, so there is no task and no reference count.

use std::future::{self, Pending};
use std::pin::Pin;
use std::ptr;
use std::task::{Context, RawWaker, RawWakerVTable, Waker};
use std::time::{Duration, Instant};

use pingora_timeout::fast_timeout::FastOrTokioTimeout;
use tokio::runtime::{self, Runtime};
use tokio::time::Sleep;

use super::expiry_log;
use super::traits::{SharedConfig, SharedTimer};

static RECORD_ON_WAKE: RawWakerVTable = RawWakerVTable::new(
    |id| RawWaker::new(id, &RECORD_ON_WAKE),
    |id| expiry_log::record(id.addr() as u64),
    |id| expiry_log::record(id.addr() as u64),
    |_| (),
);

#[inline]
pub fn poll_once<F: Future>(id: u64, handle: Pin<&mut Option<F>>) {
    // SAFETY: the data pointer is an integer that is never dereferenced, and `record` is
    // thread-safe.
    let waker = unsafe { Waker::new(ptr::without_provenance(id as usize), &RECORD_ON_WAKE) };
    let future = handle.as_pin_mut().expect("a scheduled handle is Some");
    if future.poll(&mut Context::from_waker(&waker)).is_ready() {
        waker.wake();
    }
}

/// A runtime whose one worker does nothing but drive timers.
pub fn build_timer_runtime() -> Runtime {
    let runtime = runtime::Builder::new_multi_thread().worker_threads(1).enable_time().build();
    runtime.expect("failed to build the tokio runtime")
}

pub struct Tokio(Runtime);

impl SharedTimer for Tokio {
    type Handle = Option<Sleep>;
    const HANDLE_IS_TIMER: bool = true;

    fn start(_config: SharedConfig) -> Self {
        Self(build_timer_runtime())
    }

    #[inline]
    fn schedule_at(&self, _id: u64, deadline: Instant) -> Self::Handle {
        Some(tokio::time::sleep_until(deadline.into()))
    }

    #[inline]
    fn arm(&self, id: u64, handle: Pin<&mut Self::Handle>) {
        poll_once(id, handle);
    }

    #[inline]
    fn cancel(&self, _id: u64, mut handle: Pin<&mut Self::Handle>) -> bool {
        handle.set(None);
        true
    }

    #[inline]
    fn reset_at(&self, _id: u64, handle: Pin<&mut Self::Handle>, deadline: Instant) -> bool {
        handle.as_pin_mut().map(|sleep| sleep.reset(deadline.into())).is_some()
    }

    fn with_context<R>(&self, work: impl FnOnce() -> R) -> R {
        let _context = self.0.enter();
        work()
    }
}

/// `pingora-timeout` has no reset and no deadline parameter, so both create a new timeout.
pub struct Pingora;

impl SharedTimer for Pingora {
    type Handle = Option<pingora_timeout::Timeout<Pending<()>, FastOrTokioTimeout>>;
    const HANDLE_IS_TIMER: bool = true;

    fn start(_config: SharedConfig) -> Self {
        Self
    }

    #[inline]
    fn schedule(&self, _id: u64, delay: Duration) -> Self::Handle {
        Some(pingora_timeout::timeout(delay, future::pending()))
    }

    #[inline]
    fn schedule_at(&self, id: u64, deadline: Instant) -> Self::Handle {
        self.schedule(id, deadline - Instant::now())
    }

    #[inline]
    fn arm(&self, id: u64, handle: Pin<&mut Self::Handle>) {
        poll_once(id, handle);
    }

    #[inline]
    fn cancel(&self, _id: u64, mut handle: Pin<&mut Self::Handle>) -> bool {
        handle.set(None);
        true
    }

    #[inline]
    fn reset(&self, id: u64, handle: Pin<&mut Self::Handle>, delay: Duration) -> bool {
        self.schedule_into(id, handle, delay);
        true
    }

    #[inline]
    fn reset_at(&self, id: u64, handle: Pin<&mut Self::Handle>, deadline: Instant) -> bool {
        self.reset(id, handle, deadline - Instant::now())
    }
}
