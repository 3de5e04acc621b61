//! What stands in for the `runtime` module without the `tokio` feature: no thread is in a runtime.

use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use super::armed::Armed;
use super::clock::Time;
use super::link::Link;
use crate::error::Reason;
use crate::shard::Stats;
use crate::stall::TaskDetector;
use crate::util::{Nanos, Tick};

/// Defines each function to ignore its arguments and give a constant.
macro_rules! constants {
    ($(fn $name:ident($($argument:ty),*) -> $output:ty = $value:expr;)*) => {$(
        #[inline]
        pub(super) fn $name($(_: $argument),*) -> $output {
            $value
        }
    )*};
}

constants! {
    fn link() -> Result<Option<Arc<Link>>, Reason> = Ok(None);
    fn stats() -> Option<Stats> = None;
    fn pending() -> Option<usize> = None;
    fn is_worker() -> bool = false;
    fn pausable_now() -> Option<Instant> = None;
    fn has_passed(Instant) -> bool = false;
    fn has_budget() -> bool = true;
    fn poll_budget(&mut Context<'_>) -> Poll<()> = Poll::Ready(());
    fn poll_sockets(&mut Context<'_>, Time, Time) -> Poll<()> = Poll::Ready(());
    fn shared_detector(Option<&Arc<Link>>, Nanos) -> Option<Arc<Mutex<TaskDetector>>> = None;
    fn take_spare(&Waker) -> Option<(Arc<Link>, Armed, Tick)> = None;
    fn release(Arc<Link>, &Armed, Time) -> () = ();
}
