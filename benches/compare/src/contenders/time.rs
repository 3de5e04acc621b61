//! `shardwheel::time` and its peers, held and polled as in [`futures`](super::futures). All but
//! `time-handle` and pingora are made in the context of a tokio runtime.

use std::future::{Pending, pending};
use std::pin::Pin;
use std::time::{Duration, Instant};

use shardwheel::{Builder, time};
use tokio::runtime::Runtime;

use super::futures::{Pingora, Tokio, build_timer_runtime, poll_once};
use super::{Class, Contender, Role, SharedBenchmark, SharedConfig, SharedTimer};
use crate::aging;

/// `timeout` around a future that is never ready.
#[rustfmt::skip]
pub fn list_timeouts<J: SharedBenchmark>() -> Vec<Contender> {
    use {Class::*, Role::*};
    vec![
        Contender::native("time", ThreadSafe, Ours, J::run::<FutureAdapter<ShardwheelTimeout>>),
        Contender::native("time-handle", ThreadSafe, Ours, J::run::<FutureAdapter<HandleTimeout>>),
        Contender::native("tokio", ThreadSafe, Peer, J::run::<FutureAdapter<TokioTimeout>>),
        Contender::native("pingora", ThreadSafe, Peer, J::run::<Pingora>),
    ]
}

/// A bare `Sleep`.
pub fn list_sleeps<J: SharedBenchmark>() -> Vec<Contender> {
    vec![
        Contender::native(
            "time",
            Class::ThreadSafe,
            Role::Ours,
            J::run::<FutureAdapter<ShardwheelSleep>>,
        ),
        Contender::native("tokio", Class::ThreadSafe, Role::Peer, J::run::<Tokio>),
    ]
}

/// Makes futures that are ready at a deadline.
trait FutureFactory: Sync {
    type Future: Future + Send;

    fn start() -> Self;
    fn create_after(&self, delay: Duration) -> Self::Future;
    fn create_until(&self, deadline: Instant) -> Self::Future;

    /// Resets the future in place. Returns `false` if that is unsupported, and the caller replaces
    /// it.
    #[inline]
    fn reset(_future: Pin<&mut Self::Future>, _deadline: Instant) -> bool {
        false
    }

    #[inline]
    fn reset_after(future: Pin<&mut Self::Future>, delay: Duration) -> bool {
        Self::reset(future, Instant::now() + delay)
    }

    /// Ages the slots of the engine that makes the futures.
    fn age_slots(&self, timers: usize) {
        aging::age_sleeps(timers, time::sleep);
    }

    fn runtime(&self) -> Option<&Runtime> {
        None
    }
}

struct FutureAdapter<S>(S);

impl<S: FutureFactory> SharedTimer for FutureAdapter<S> {
    type Handle = Option<S::Future>;
    const HANDLE_IS_TIMER: bool = true;

    fn start(config: SharedConfig) -> Self {
        let this = Self(S::start());
        if let Some(delay) = config.page_release_delay {
            this.with_context(|| this.0.age_slots(config.timers));
            aging::wait_for_page_release(delay, || ());
        }
        this
    }

    #[inline]
    fn schedule(&self, _id: u64, delay: Duration) -> Self::Handle {
        Some(self.0.create_after(delay))
    }

    #[inline]
    fn schedule_at(&self, _id: u64, deadline: Instant) -> Self::Handle {
        Some(self.0.create_until(deadline))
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
    fn reset(&self, id: u64, mut handle: Pin<&mut Self::Handle>, delay: Duration) -> bool {
        if !handle.as_mut().as_pin_mut().is_some_and(|future| S::reset_after(future, delay)) {
            self.schedule_into(id, handle, delay);
        }
        true
    }

    #[inline]
    fn reset_at(&self, id: u64, mut handle: Pin<&mut Self::Handle>, deadline: Instant) -> bool {
        if !handle.as_mut().as_pin_mut().is_some_and(|future| S::reset(future, deadline)) {
            handle.set(self.schedule_at(id, deadline));
            self.arm(id, handle);
        }
        true
    }

    fn with_context<R>(&self, work: impl FnOnce() -> R) -> R {
        let _context = self.0.runtime().map(Runtime::enter);
        work()
    }
}

struct ShardwheelSleep(Runtime);

impl FutureFactory for ShardwheelSleep {
    type Future = time::Sleep;

    fn start() -> Self {
        Self(build_timer_runtime())
    }

    fn runtime(&self) -> Option<&Runtime> {
        Some(&self.0)
    }

    #[inline]
    fn create_after(&self, delay: Duration) -> Self::Future {
        time::sleep(delay)
    }

    #[inline]
    fn create_until(&self, deadline: Instant) -> Self::Future {
        time::sleep_until(deadline)
    }

    #[inline]
    fn reset(mut sleep: Pin<&mut Self::Future>, deadline: Instant) -> bool {
        sleep.reset(deadline);
        true
    }

    #[inline]
    fn reset_after(mut sleep: Pin<&mut Self::Future>, delay: Duration) -> bool {
        sleep.reset_after(delay);
        true
    }
}

struct ShardwheelTimeout(Runtime);

impl FutureFactory for ShardwheelTimeout {
    type Future = time::Timeout<Pending<()>>;

    fn start() -> Self {
        Self(build_timer_runtime())
    }

    fn runtime(&self) -> Option<&Runtime> {
        Some(&self.0)
    }

    #[inline]
    fn create_after(&self, delay: Duration) -> Self::Future {
        time::timeout(delay, pending())
    }

    #[inline]
    fn create_until(&self, deadline: Instant) -> Self::Future {
        time::timeout_at(deadline, pending())
    }
}

struct HandleTimeout(time::Engine);

impl FutureFactory for HandleTimeout {
    type Future = time::Timeout<Pending<()>>;

    fn start() -> Self {
        Self(time::Engine::spawn(Builder::new()).expect("failed to spawn the time engine"))
    }

    fn age_slots(&self, timers: usize) {
        let sleep = |delay| self.0.handle().sleep(delay);
        aging::run_on_each_shard(|| aging::age_sleeps(timers, sleep));
    }

    #[inline]
    fn create_after(&self, delay: Duration) -> Self::Future {
        self.0.handle().timeout(delay, pending())
    }

    #[inline]
    fn create_until(&self, deadline: Instant) -> Self::Future {
        self.0.handle().timeout_at(deadline, pending())
    }
}

struct TokioTimeout(Runtime);

impl FutureFactory for TokioTimeout {
    type Future = tokio::time::Timeout<Pending<()>>;

    fn start() -> Self {
        Self(build_timer_runtime())
    }

    #[inline]
    fn create_after(&self, delay: Duration) -> Self::Future {
        tokio::time::timeout(delay, pending())
    }

    #[inline]
    fn create_until(&self, deadline: Instant) -> Self::Future {
        tokio::time::timeout_at(deadline.into(), pending())
    }

    fn runtime(&self) -> Option<&Runtime> {
        Some(&self.0)
    }
}
