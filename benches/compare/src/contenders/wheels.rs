//! The single-threaded crates. Each preallocates its capacity if it can.

use std::time::{Duration, Instant};

use nexus_timer::{BoundedTimeoutQueue, BoundedWheel, TimeoutQueueBuilder, WheelBuilder};

use super::clocks::TickConverter;
use super::traits::{LocalConfig, LocalTimer, Value};

/// `tm-wheel`. The best `SLOTS` depends on the timer count, so two configurations are measured.
pub struct TmWheel<V, const LEVELS: usize, const SLOTS: usize>(
    tm_wheel::TimerDriver<V, LEVELS, SLOTS>,
);

impl<V: Value, const LEVELS: usize, const SLOTS: usize> LocalTimer for TmWheel<V, LEVELS, SLOTS> {
    type Handle = tm_wheel::TimerHandle;
    type Time = u64;

    fn new(config: LocalConfig) -> Self {
        let mut driver = tm_wheel::TimerDriver::default();
        driver.reserve(config.timers);
        Self(driver)
    }

    #[inline]
    fn to_time(&self, ticks: u64) -> u64 {
        ticks
    }

    #[inline]
    fn schedule(&mut self, id: u64, deadline: u64) -> Self::Handle {
        self.0.insert(V::new(id), deadline)
    }

    #[inline]
    fn cancel(&mut self, id: u64, handle: Self::Handle) -> bool {
        self.0.remove(handle).map(V::into_id) == Some(id)
    }

    #[inline]
    fn poll(&mut self, now: u64, fire: impl FnMut(u64)) {
        self.0.advance_to(now).map(V::into_id).for_each(fire);
    }
}

pub struct TimerQueue<V>(timer_queue::TimerQueue<V>);

impl<V: Value> LocalTimer for TimerQueue<V> {
    type Handle = timer_queue::Timer;
    type Time = u64;

    fn new(config: LocalConfig) -> Self {
        Self(timer_queue::TimerQueue::with_capacity(config.timers))
    }

    #[inline]
    fn to_time(&self, ticks: u64) -> u64 {
        ticks
    }

    #[inline]
    fn schedule(&mut self, id: u64, deadline: u64) -> Self::Handle {
        self.0.insert(deadline, V::new(id))
    }

    #[inline]
    fn cancel(&mut self, id: u64, handle: Self::Handle) -> bool {
        self.0.remove(handle).into_id() == id
    }

    #[inline]
    fn reset(&mut self, _id: u64, handle: &mut Self::Handle, deadline: u64) -> bool {
        self.0.reset(*handle, deadline);
        true
    }

    #[inline]
    fn poll(&mut self, now: u64, mut fire: impl FnMut(u64)) {
        while let Some(value) = self.0.poll(now) {
            fire(value.into_id());
        }
    }
}

pub struct NexusWheel<V: 'static> {
    wheel: BoundedWheel<V>,
    ticks: TickConverter,
    due: Vec<V>,
}

impl<V: Value> LocalTimer for NexusWheel<V> {
    type Handle = nexus_timer::TimerHandle<V>;
    type Time = Instant;

    fn new(config: LocalConfig) -> Self {
        let ticks = TickConverter::new(Instant::now(), config.tick);
        let builder = WheelBuilder::new().tick_duration(config.tick).bounded(config.timers);
        let wheel = builder.build(ticks.origin).expect("the builder settings are valid");
        Self { wheel, ticks, due: Vec::new() }
    }

    #[inline]
    fn to_time(&self, ticks: u64) -> Instant {
        self.ticks.to_instant(ticks)
    }

    #[inline]
    fn schedule(&mut self, id: u64, deadline: Instant) -> Self::Handle {
        self.wheel.schedule(deadline, V::new(id))
    }

    #[inline]
    fn cancel(&mut self, id: u64, handle: Self::Handle) -> bool {
        self.wheel.cancel(handle).map(V::into_id) == Some(id)
    }

    #[inline]
    fn reset(&mut self, _id: u64, handle: &mut Self::Handle, deadline: Instant) -> bool {
        replace_with::replace_with_or_abort(handle, |old| self.wheel.reschedule(old, deadline));
        true
    }

    #[inline]
    fn poll(&mut self, now: Instant, fire: impl FnMut(u64)) {
        self.wheel.poll_and_rebalance(now, &mut self.due);
        self.due.drain(..).map(V::into_id).for_each(fire);
    }

    #[inline]
    fn release(&mut self, handle: Self::Handle) {
        self.wheel.free(handle);
    }
}

/// A list in which every timer has the same timeout.
pub struct NexusQueue<V: 'static> {
    queue: BoundedTimeoutQueue<V>,
    ticks: TickConverter,
    timeout: Duration,
    due: Vec<V>,
}

/// `TimeoutQueue::schedule` takes a start time and `poll` the current time, so this holds both.
#[derive(Clone, Copy)]
pub struct QueueTime {
    instant: Instant,
    start_time: Instant,
}

impl<V: Value> LocalTimer for NexusQueue<V> {
    type Handle = nexus_timer::TimerHandle<V>;
    type Time = QueueTime;

    fn new(config: LocalConfig) -> Self {
        let LocalConfig { timers, tick, timeout, .. } = config;
        let ticks = TickConverter::new(Instant::now() + timeout, tick);
        let builder = TimeoutQueueBuilder::new(timeout).tick_duration(tick).bounded(timers);
        let queue = builder.build(ticks.origin).expect("the builder settings are valid");
        Self { queue, ticks, timeout, due: Vec::new() }
    }

    #[inline]
    fn to_time(&self, ticks: u64) -> QueueTime {
        let instant = self.ticks.to_instant(ticks);
        QueueTime { instant, start_time: instant - self.timeout }
    }

    #[inline]
    fn schedule(&mut self, id: u64, deadline: QueueTime) -> Self::Handle {
        self.queue.schedule(deadline.start_time, V::new(id))
    }

    #[inline]
    fn cancel(&mut self, id: u64, handle: Self::Handle) -> bool {
        self.queue.cancel(handle).map(V::into_id) == Some(id)
    }

    #[inline]
    fn poll(&mut self, now: QueueTime, fire: impl FnMut(u64)) {
        self.queue.poll(now.instant, &mut self.due);
        self.due.drain(..).map(V::into_id).for_each(fire);
    }

    #[inline]
    fn release(&mut self, handle: Self::Handle) {
        self.queue.free(handle);
    }
}
