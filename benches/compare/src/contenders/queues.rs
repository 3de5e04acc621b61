//! The `DelayQueue`s of tokio-util and shardwheel.
//!
//! Both read time from a tokio runtime, so each poll advances a runtime whose clock is paused.

use std::task::{Context, Poll, Waker};
use std::time::Instant;

use tokio::runtime::{self, EnterGuard, Runtime};

use super::clocks::TickConverter;
use super::traits::{LocalConfig, LocalTimer, Value};
use crate::aging::{self, LONG_DELAY};

struct PausedRuntime {
    runtime: &'static Runtime,
    now: Instant,
    _context: EnterGuard<'static>,
}

impl PausedRuntime {
    fn enter() -> Self {
        let runtime =
            runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        let runtime: &Runtime =
            Box::leak(Box::new(runtime.expect("failed to build the tokio runtime")));
        let _context = runtime.enter();
        Self { runtime, now: tokio::time::Instant::now().into_std(), _context }
    }

    #[inline]
    fn advance_to(&mut self, now: Instant) {
        self.runtime.block_on(tokio::time::advance(now - self.now));
        self.now = now;
    }
}

/// Implements [`LocalTimer`] for either queue. They have the same methods but share no trait.
macro_rules! delay_queue {
    ($name:ident, $($module:ident)::+) => {
        pub struct $name<V> {
            queue: $($module)::+::DelayQueue<V>,
            ticks: TickConverter,
            runtime: PausedRuntime,
        }

        impl<V: Value> LocalTimer for $name<V> {
            type Handle = $($module)::+::Key;
            type Time = Instant;

            fn new(config: LocalConfig) -> Self {
                let runtime = PausedRuntime::enter();
                let queue = $($module)::+::DelayQueue::with_capacity(config.timers);
                let mut this = Self { queue, ticks: TickConverter::new(runtime.now, config.tick), runtime };
                if config.aged {
                    aging::age_slots(
                        &mut this.queue,
                        config.timers,
                        |queue, id| queue.insert(V::new(id), LONG_DELAY),
                        |queue, key| drop(queue.remove(&key)),
                    );
                    let ticks = this.ticks;
                    this.ticks = ticks.wait_for_page_release(|now| this.poll(now, |_| panic!("a timer expired during aging")));
                }
                this
            }

            #[inline]
            fn to_time(&self, ticks: u64) -> Instant {
                self.ticks.to_instant(ticks)
            }

            #[inline]
            fn schedule(&mut self, id: u64, deadline: Instant) -> Self::Handle {
                self.queue.insert_at(V::new(id), deadline.into())
            }

            #[inline]
            fn cancel(&mut self, id: u64, handle: Self::Handle) -> bool {
                self.queue.remove(&handle).into_inner().into_id() == id
            }

            #[inline]
            fn reset(&mut self, _id: u64, handle: &mut Self::Handle, deadline: Instant) -> bool {
                self.queue.reset_at(handle, deadline.into());
                true
            }

            #[inline]
            fn poll(&mut self, now: Instant, mut fire: impl FnMut(u64)) {
                self.runtime.advance_to(now);
                let mut context = Context::from_waker(Waker::noop());
                while let Poll::Ready(Some(expired)) = self.queue.poll_expired(&mut context) {
                    fire(expired.into_inner().into_id());
                }
            }
        }
    };
}

delay_queue!(TokioQueue, tokio_util::time::delay_queue);
delay_queue!(ShardwheelQueue, shardwheel::tokio::delay_queue);
