//! The one tokio `Sleep` by which a runtime drives a shard.

use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use tokio::runtime;
use tokio::task::unconstrained;
use tokio::time::{Sleep, sleep_until};

use crate::time::clock::real_reading;
use crate::time::hosted::Alarm;
use crate::util::{DEFAULT_TICK, Nanos, after};

/// A search that the reactor disturbs is made again, this often at most.
const SEARCHES: usize = 3;

pub(super) struct TokioAlarm {
    runtime: runtime::Handle,
    start: Instant,
    is_simulated: bool,
    sleep: Pin<Box<Option<Sleep>>>,
}

impl TokioAlarm {
    pub(super) fn new(runtime: &runtime::Handle, start: Instant, is_simulated: bool) -> Self {
        Self { runtime: runtime.clone(), start, is_simulated, sleep: Box::pin(None) }
    }
}

impl Alarm for TokioAlarm {
    fn now(&self) -> Nanos {
        let now =
            if self.is_simulated { tokio::time::Instant::now().into() } else { Instant::now() };
        Nanos::from(now.saturating_duration_since(self.start))
    }

    fn is_simulated(&self) -> bool {
        self.is_simulated
    }

    fn is_real(&self) -> bool {
        !self.is_simulated || real_reading(|| tokio::time::Instant::now().into()).is_some()
    }

    fn set(&mut self, time: Nanos, waker: &Waker) -> Poll<()> {
        let deadline = after(self.start, Duration::from(time)).into();
        match self.sleep.as_mut().as_pin_mut() {
            Some(sleep) if sleep.deadline() == deadline => {}
            Some(sleep) => sleep.reset(deadline),
            None => {
                // The caller may be any thread.
                let _context = self.runtime.enter();
                self.sleep.set(Some(sleep_until(deadline)));
            }
        }
        poll_outside_budget(self.sleep.as_mut().as_pin_mut().expect("just set"), waker)
    }

    fn clear(&mut self) {
        self.sleep.set(None);
    }
}

/// Whether the current runtime's reactor has passed `deadline`.
pub(in crate::time) fn has_passed(deadline: Instant) -> bool {
    poll_outside_budget(pin!(sleep_until(deadline.into())), Waker::noop()).is_ready()
}

/// Where a new engine's ticks should begin: at the last start of one of the current runtime's own.
///
/// If the two did not line up, each deadline would be rounded up twice. tokio does not say where its
/// ticks begin, but the latest deadline that it has passed is such a place. A wrong answer only makes
/// timers up to a tick later.
pub(super) fn last_tick_boundary() -> Instant {
    let now = || tokio::time::Instant::now().into_std();
    let Some(boundary) = (0..SEARCHES).find_map(|_| latest_passed(now())) else { return now() };
    let now = now();
    now - Duration::from_nanos_u128((now - boundary).as_nanos() % DEFAULT_TICK.as_nanos())
}

/// Bisects for the latest deadline that has passed. `None` if the reactor moves on meanwhile.
fn latest_passed(now: Instant) -> Option<Instant> {
    let mut ever_earlier = (0..32).map_while(|power| now.checked_sub(DEFAULT_TICK * (1 << power)));
    let mut passed = ever_earlier.find(|&earlier| has_passed(earlier))?;
    let mut ahead = now + DEFAULT_TICK;
    loop {
        let middle = passed + (ahead - passed) / 2;
        if middle == passed {
            return (!has_passed(ahead)).then_some(passed);
        }
        if has_passed(middle) {
            passed = middle;
        } else {
            ahead = middle;
        }
    }
}

/// The budget belongs to whichever task happens to be running.
fn poll_outside_budget(sleep: Pin<&mut Sleep>, waker: &Waker) -> Poll<()> {
    pin!(unconstrained(sleep)).poll(&mut Context::from_waker(waker))
}
