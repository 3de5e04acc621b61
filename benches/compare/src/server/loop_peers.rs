//! The competitors of shardwheel in an [event loop](super::event_loop).

use std::cell::RefCell;
use std::pin::Pin;
use std::ptr;
use std::task::{Context, RawWaker, RawWakerVTable, Waker};
use std::time::{Duration, Instant};

use timer_queue::TimerQueue;
use tokio::runtime::{self, Runtime};
use tokio::time::Sleep;

use super::event_loop::{Connections, Timeouts};
use crate::contenders::server_trait::{ServerConfig, to_timestamp};
use crate::contenders::{LocalConfig, LocalTimer, TickConverter};
use crate::prefetch::prefetch;

const TICK: Duration = Duration::from_millis(1);

pub struct NoTimer;

impl Timeouts for NoTimer {
    type Handle = ();

    fn new(_config: ServerConfig) -> Self {
        Self
    }

    fn open(&mut self, _id: u64, _now: Instant) {}

    #[inline]
    fn touch(&mut self, _id: u64, _handle: Pin<&mut ()>, _now: Instant) -> bool {
        true
    }

    fn poll(&mut self, _now: Instant, _connections: &mut Connections<()>) {}
}

/// A lazy timeout: `touch` does nothing, because the loop already stores `last_message`. An expired
/// `timer-queue` entry is reinserted at the deadline computed from that timestamp.
pub struct TimestampQueue {
    queue: TimerQueue<u64>,
    timeout: u64,
}

impl TimestampQueue {
    const NANOS_PER_TICK: u64 = TICK.as_nanos() as u64;

    fn compute_deadline(&self, last_message: u64) -> u64 {
        (last_message + self.timeout).div_ceil(Self::NANOS_PER_TICK)
    }
}

impl Timeouts for TimestampQueue {
    type Handle = ();

    fn new(config: ServerConfig) -> Self {
        let queue = TimerQueue::with_capacity(config.connections as usize);
        Self { queue, timeout: config.timeout.as_nanos() as u64 }
    }

    fn open(&mut self, id: u64, now: Instant) {
        self.queue.insert(self.compute_deadline(to_timestamp(now)), id);
    }

    #[inline]
    fn touch(&mut self, _id: u64, _handle: Pin<&mut ()>, _now: Instant) -> bool {
        true
    }

    fn poll(&mut self, now: Instant, connections: &mut Connections<()>) {
        let now = to_timestamp(now) / Self::NANOS_PER_TICK;
        while let Some(id) = self.queue.poll(now) {
            let deadline = self.compute_deadline(connections.last_message(id));
            if deadline <= now {
                connections.close(id);
            } else {
                self.queue.insert(deadline, id);
            }
        }
    }
}

/// A contender of the virtual-time workloads, on the real clock.
pub struct RealClockAdapter<C: LocalTimer> {
    timer: C,
    ticks: TickConverter,
    timeout: Duration,
    /// The `now` of this batch and its deadline, so that the conversion is made once.
    batch: (Instant, C::Time),
}

impl<C: LocalTimer> RealClockAdapter<C> {
    #[inline]
    fn compute_deadline(&mut self, now: Instant) -> C::Time {
        if self.batch.0 != now {
            self.batch = (now, self.timer.to_time(self.ticks.to_ticks_ceil(now + self.timeout)));
        }
        self.batch.1
    }
}

impl<C: LocalTimer + 'static> Timeouts for RealClockAdapter<C>
where
    C::Handle: Unpin,
{
    type Handle = C::Handle;

    fn new(ServerConfig { connections, timeout, .. }: ServerConfig) -> Self {
        let timer =
            C::new(LocalConfig { timers: connections as usize, tick: TICK, timeout, aged: false });
        let ticks = TickConverter::new(Instant::now() - TICK, TICK);
        Self { batch: (ticks.origin, timer.to_time(0)), timer, ticks, timeout }
    }

    fn open(&mut self, id: u64, now: Instant) -> C::Handle {
        let deadline = self.compute_deadline(now);
        self.timer.schedule(id, deadline)
    }

    #[inline]
    fn touch(&mut self, id: u64, handle: Pin<&mut C::Handle>, now: Instant) -> bool {
        let deadline = self.compute_deadline(now);
        self.timer.reset(id, handle.get_mut(), deadline)
    }

    fn poll(&mut self, now: Instant, connections: &mut Connections<C::Handle>) {
        let mut fired = Vec::new();
        self.timer.poll(self.timer.to_time(self.ticks.to_ticks_floor(now)), |id| fired.push(id));
        for id in fired {
            self.timer.release(connections.close_and_take(id));
        }
    }
}

/// A tokio runtime that the event loop drives explicitly. Each waker holds only a connection id.
pub struct Reactor(Runtime);

thread_local!(static WOKEN: RefCell<Vec<u64>> = const { RefCell::new(Vec::new()) });

impl Reactor {
    pub fn new() -> Self {
        Self(
            runtime::Builder::new_current_thread()
                .enable_time()
                .build()
                .expect("failed to build the tokio runtime"),
        )
    }

    pub fn with_context<R>(&self, work: impl FnOnce() -> R) -> R {
        let _context = self.0.enter();
        work()
    }

    pub fn arm(id: u64, sleep: Pin<&mut Sleep>) {
        fn wake(id: *const ()) {
            WOKEN.with_borrow_mut(|woken| woken.push(id.addr() as u64));
        }
        static RECORD_ID_VTABLE: RawWakerVTable =
            RawWakerVTable::new(|id| RawWaker::new(id, &RECORD_ID_VTABLE), wake, wake, |_| ());
        // SAFETY: the data pointer is an integer that is never dereferenced.
        let waker = unsafe { Waker::new(ptr::without_provenance(id as usize), &RECORD_ID_VTABLE) };
        if sleep.poll(&mut Context::from_waker(&waker)).is_ready() {
            waker.wake();
        }
    }

    /// Fires the timers that are due, and returns the ids that were woken.
    pub fn poll_timers(&self) -> Vec<u64> {
        self.0.block_on(tokio::task::yield_now());
        WOKEN.take()
    }
}

/// A tokio `Sleep` stored unboxed in each connection.
pub struct TokioSleeps(Reactor, Duration);

impl Timeouts for TokioSleeps {
    type Handle = Sleep;

    fn new(config: ServerConfig) -> Self {
        Self(Reactor::new(), config.timeout)
    }

    fn open(&mut self, _id: u64, now: Instant) -> Sleep {
        self.0.with_context(|| tokio::time::sleep_until((now + self.1).into()))
    }

    fn arm(&mut self, id: u64, sleep: Pin<&mut Sleep>) {
        Reactor::arm(id, sleep);
    }

    #[inline]
    fn prefetch(&self, sleep: &Sleep) {
        prefetch(sleep);
    }

    #[inline]
    fn touch(&mut self, _id: u64, sleep: Pin<&mut Sleep>, now: Instant) -> bool {
        sleep.reset((now + self.1).into());
        true
    }

    fn poll(&mut self, _now: Instant, connections: &mut Connections<Sleep>) {
        self.0.poll_timers().into_iter().for_each(|id| connections.close(id));
    }
}
