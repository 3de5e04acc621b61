//! Timekeeping that several contenders need.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::aging;

/// Converts between instants and whole ticks.
#[derive(Clone, Copy)]
pub struct TickConverter {
    pub origin: Instant,
    nanos: u64,
}

impl TickConverter {
    pub fn new(origin: Instant, tick: Duration) -> Self {
        let nanos = tick.as_nanos() as u64;
        Self { origin, nanos }
    }

    #[inline]
    pub fn to_instant(self, ticks: u64) -> Instant {
        self.origin + Duration::from_nanos(ticks * self.nanos)
    }

    #[inline]
    pub fn to_ticks_ceil(self, deadline: Instant) -> u64 {
        ((deadline - self.origin).as_nanos() as u64).div_ceil(self.nanos)
    }

    #[inline]
    pub fn to_ticks_floor(self, time: Instant) -> u64 {
        (time - self.origin).as_nanos() as u64 / self.nanos
    }

    /// Calls `poll` over [`aging::PAGE_RELEASE_DELAY`] of virtual time, and returns a converter
    /// whose origin is the end of that period.
    pub fn wait_for_page_release(self, mut poll: impl FnMut(Instant)) -> Self {
        let end = self.to_ticks_ceil(self.origin + aging::PAGE_RELEASE_DELAY);
        (0..end).step_by(10).for_each(|tick| poll(self.to_instant(tick)));
        Self { origin: self.to_instant(end), ..self }
    }

    fn now(&self) -> u64 {
        self.to_ticks_floor(Instant::now())
    }
}

/// A thread that calls `on_tick` with the tick number at the start of each tick, until dropped.
pub struct Ticker {
    stop: Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Ticker {
    pub fn spawn(ticks: TickConverter, mut on_tick: impl FnMut(u64) + Send + 'static) -> Self {
        let (stop, stopped) = mpsc::channel();
        let until_next = move || ticks.to_instant(ticks.now() + 1) - Instant::now();
        let thread = Some(thread::spawn(move || {
            while stopped.recv_timeout(until_next()) == Err(RecvTimeoutError::Timeout) {
                on_tick(ticks.now());
            }
        }));
        Self { stop, thread }
    }
}

impl Drop for Ticker {
    fn drop(&mut self) {
        // Errors are ignored: a panic has already been printed, and its timers count as lost.
        let _ = self.stop.send(());
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
