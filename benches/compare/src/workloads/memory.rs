//! Resident memory with all timers pending, and after all are cancelled.

use std::thread;
use std::time::{Duration, Instant};

use super::lifecycle::{start_filled, wait_for_background_threads};
use super::{TIMEOUT, build_local_config};
use crate::case::{Case, Faults, Metric, Sample};
use crate::contenders::expiry_log::ExpiryLog;
use crate::contenders::{LocalBenchmark, LocalTimer, SharedBenchmark, SharedTimer};
use crate::process_stats::read_resident_bytes;

pub const BYTES: Metric = Metric::new("bytes", "bytes per timer");
pub const HANDLE_BYTES: Metric = Metric::new("handle_bytes", "handle bytes");
pub const RETAINED_BYTES: Metric = Metric::new("left_bytes", "bytes per timer left");

/// The time that a contender has to release memory after the cancels.
const RELEASE_DELAY: Duration = Duration::from_secs(6);

pub struct Memory;

/// `peak` includes the caller's handle array, which is subtracted and reported separately.
fn build_sample(
    case: &Case,
    faults: Faults,
    handle_bytes: usize,
    peak: f64,
    retained: f64,
) -> Sample {
    let (timers, handle_bytes) = (f64::from(case.timers), handle_bytes as f64);
    Sample::new(faults)
        .with(BYTES, (peak / timers - handle_bytes).max(0.0))
        .with(HANDLE_BYTES, handle_bytes)
        .with(RETAINED_BYTES, (retained / timers).max(0.0))
}

impl SharedBenchmark for Memory {
    fn run<C: SharedTimer>(case: &Case) -> Sample {
        let expiry_log = ExpiryLog::open(case.timers);
        let before = read_resident_bytes();
        let (timer, mut handles) = start_filled::<C>(case);
        wait_for_background_threads(case);
        let peak = read_resident_bytes() - before;

        let cancels = handles.as_slice().into_pins().map(|(id, handle)| timer.cancel(id, handle));
        let missing = timer.with_context(|| cancels.filter(|was_pending| !was_pending).count());
        drop(handles);
        thread::sleep(case.scale_duration(RELEASE_DELAY));
        let retained = read_resident_bytes() - before;

        let (mut faults, _) = expiry_log.check_expiries(0, |_| Instant::now());
        faults.lost += missing as u64;
        let handle_bytes = if C::HANDLE_IS_TIMER { 0 } else { size_of::<C::Handle>() };
        build_sample(case, faults, handle_bytes, peak, retained)
    }
}

impl LocalBenchmark for Memory {
    fn run<C: LocalTimer>(case: &Case) -> Sample {
        let mut faults = Faults::default();
        let mut poll = |timer: &mut C, ticks: std::ops::Range<u64>| {
            ticks.for_each(|now| timer.poll(timer.to_time(now), |_| faults.early += 1));
        };
        let settled = case.to_ticks(Duration::from_secs(1));

        let before = read_resident_bytes();
        let mut timer = C::new(build_local_config(case));
        let deadline = timer.to_time(case.to_ticks(TIMEOUT));
        let ids = 0..u64::from(case.timers);
        let handles: Vec<_> = ids.map(|id| timer.schedule(id, deadline)).collect();
        poll(&mut timer, 1..settled);
        let peak = read_resident_bytes() - before;

        let cancels = (0..).zip(handles).map(|(id, handle)| timer.cancel(id, handle));
        faults.lost = cancels.filter(|was_pending| !was_pending).count() as u64;
        poll(&mut timer, settled..settled + case.to_ticks(RELEASE_DELAY));
        let retained = read_resident_bytes() - before;
        build_sample(case, faults, size_of::<C::Handle>(), peak, retained)
    }
}
