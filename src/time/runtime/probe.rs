//! The periodic wake-up that reveals a runtime's stalls to its idle timeouts.
//!
//! The watchdogs of one runtime and engine share a [`TaskDetector`] with one probe task. The task
//! exits when no watchdog holds the detector any more. It checks that under the lock of `PROBES`,
//! so no watchdog can take a detector that has lost its task.

use std::future::poll_fn;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use tokio::runtime::Id;

use crate::engine::current_runtime;
use crate::stall::TaskDetector;
use crate::time::Sleep;
use crate::time::clock::{self, Time};
use crate::time::link::Link;
use crate::util::Nanos;

/// A runtime, and the address of the engine that times its probe, or zero for tokio's own timer.
type ProbeId = (Id, usize);

static PROBES: Mutex<Vec<(ProbeId, Weak<Mutex<TaskDetector>>)>> = Mutex::new(Vec::new());

/// The detector for a `timeout` that waits on `link`, or `None` outside a runtime.
pub(in crate::time) fn shared_detector(
    link: Option<&Arc<Link>>,
    timeout: Nanos,
) -> Option<Arc<Mutex<TaskDetector>>> {
    let runtime = current_runtime()?;
    // A runtime whose tasks use another engine may have no timer of its own.
    let engine = Some(link?).filter(|link| !link.is_to_runtime());
    let id = (runtime.id(), engine.map_or(0, |link| Arc::as_ptr(&link.shared).addr()));
    let mut probes = lock(&PROBES);
    let existing = probes
        .iter()
        .filter(|(other, _)| *other == id)
        .find_map(|(_, detector)| detector.upgrade());
    if let Some(detector) = existing {
        lock(&detector).add_timeout(timeout);
        return Some(detector);
    }
    let now = Time::from(Instant::now()).as_nanos();
    let mut detector = TaskDetector::new(now);
    detector.add_timeout(timeout);
    detector.record_probe(now);
    let detector = Arc::new(Mutex::new(detector));
    probes.retain(|(_, detector)| detector.strong_count() > 0);
    probes.push((id, Arc::downgrade(&detector)));
    drop(probes);
    runtime.spawn(run_probe(Arc::clone(&detector), engine.cloned()));
    Some(detector)
}

async fn run_probe(detector: Arc<Mutex<TaskDetector>>, engine: Option<Arc<Link>>) {
    // On a paused clock, the wake-ups would make time advance.
    while let Some(now) = clock::real_reading(clock::now) {
        let period = Duration::from(lock(&detector).record_probe(Time::from(now).as_nanos()));
        match &engine {
            None => tokio::time::sleep(period).await,
            Some(link) => {
                let mut sleep = Sleep::after(Some(Arc::clone(link)), period);
                if poll_fn(|cx| sleep.try_poll(cx)).await.is_err() {
                    break;
                }
            }
        }
        let probes = lock(&PROBES);
        if Arc::strong_count(&detector) == 1 {
            drop(detector);
            return drop(probes);
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
