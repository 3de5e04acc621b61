//! Lets hyper run its timeouts and keep-alives on a [`Handle`].

use std::pin::Pin;
use std::time::{Duration, Instant};

use hyper::rt;

use super::{Handle, Sleep};

impl rt::Sleep for Sleep {}

impl rt::Timer for Handle {
    fn sleep(&self, duration: Duration) -> Pin<Box<dyn rt::Sleep>> {
        Box::pin(Handle::sleep(self, duration))
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn rt::Sleep>> {
        Box::pin(Handle::sleep_until(self, deadline))
    }

    fn now(&self) -> Instant {
        Handle::now(self)
    }

    /// Allocates only if `sleep` came from another kind of timer.
    fn reset(&self, sleep: &mut Pin<Box<dyn rt::Sleep>>, deadline: Instant) {
        match sleep.as_mut().downcast_mut_pin::<Sleep>() {
            Some(mut ours) => ours.reset(deadline),
            None => *sleep = rt::Timer::sleep_until(self, deadline),
        }
    }
}
