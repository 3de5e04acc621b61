//! `shardwheel::time`, through its public API.

mod allocation;
mod executors;
mod interval;
mod model;
mod shard;
mod shutdown;
mod sleep;
#[path = "../support/mod.rs"]
mod support;
mod timeout;

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use shardwheel::time::{Engine, Handle};
use shardwheel::{Builder, ManualClock};
use support::{HOUR, ms, wait_until};

/// An engine of two shards on a manual clock.
fn spawn_manual_with(builder: Builder) -> (Engine, Handle, ManualClock) {
    let clock = ManualClock::new();
    let engine = Engine::spawn(builder.shards(2).clock(clock.clone())).unwrap();
    let handle = engine.handle().clone();
    (engine, handle, clock)
}

fn spawn_manual() -> (Engine, Handle, ManualClock) {
    spawn_manual_with(Builder::new())
}

/// A mock task, which polls futures manually and counts its wakeups.
struct MockTask {
    wake_counter: Arc<WakeCounter>,
    waker: Waker,
}

struct WakeCounter {
    wakes: AtomicUsize,
    on_wake: Box<dyn Fn() + Send + Sync>,
}

impl Wake for WakeCounter {
    fn wake(self: Arc<Self>) {
        self.wakes.fetch_add(1, SeqCst);
        (self.on_wake)();
    }
}

impl MockTask {
    fn new() -> Self {
        Self::on_wake(|| ())
    }

    fn on_wake(on_wake: impl Fn() + Send + Sync + 'static) -> Self {
        let wake_counter =
            Arc::new(WakeCounter { wakes: AtomicUsize::new(0), on_wake: Box::new(on_wake) });
        Self { waker: Arc::clone(&wake_counter).into(), wake_counter }
    }

    fn context(&self) -> Context<'_> {
        Context::from_waker(&self.waker)
    }

    fn poll<F: Future + Unpin>(&self, future: &mut F) -> Poll<F::Output> {
        Pin::new(future).poll(&mut self.context())
    }

    /// Polls `future`, and polls it again if it yielded by waking itself.
    fn poll_past_yield<F: Future + Unpin>(&self, future: &mut F) -> Poll<F::Output> {
        let wakes = self.wake_count();
        match self.poll(future) {
            Poll::Pending if self.wake_count() > wakes => {
                self.wake_counter.wakes.fetch_sub(1, SeqCst);
                self.poll(future)
            }
            outcome => outcome,
        }
    }

    /// Polls `future` once, asserts that it is pending, and returns it.
    #[track_caller]
    fn poll_expect_pending<F: Future + Unpin>(&self, mut future: F) -> F {
        assert!(self.poll(&mut future).is_pending());
        future
    }

    fn wake_count(&self) -> usize {
        self.wake_counter.wakes.load(SeqCst)
    }

    /// How many clones of the waker exist elsewhere.
    fn waker_clone_count(&self) -> usize {
        Arc::strong_count(&self.wake_counter) - 2
    }
}
