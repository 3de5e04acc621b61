//! Requests whose timeouts are always cancelled, in the caller's own loop.

use std::marker::PhantomData;
use std::sync::Barrier;
use std::time::Duration;

use super::throughput::{BATCH_SIZE, Measurement, TimeoutDistribution};
use super::{LOSS_TIMEOUT, build_local_config};
use crate::case::{Case, Faults, Sample};
use crate::contenders::{LocalBenchmark, LocalTimer};
use crate::random::Rng;

/// Its tick is 1 ms, so that a timeout in milliseconds is one in ticks.
pub struct LocalRpc<T>(PhantomData<T>);

/// Longer than any of the [`TimeoutDistribution`].
const MAX_TIMEOUT: Duration = Duration::from_mins(5);

impl<T: TimeoutDistribution> LocalBenchmark for LocalRpc<T> {
    fn run<C: LocalTimer>(case: &Case) -> Sample {
        let mut timer = C::new(build_local_config(case));
        let mut rng = Rng::new(0);
        let mut handles: Vec<_> = (0..u64::from(case.timers))
            .map(|id| timer.schedule(id, timer.to_time(T::next_millis(&mut rng))))
            .collect();

        // Each timer is replaced at least about once per virtual second, so none expires.
        let batches_per_tick = case.timers.div_ceil(1_000_000);
        let mut faults = Faults::default();
        let mut now = 0;
        let measurement = Measurement::run(case, &Barrier::new(1), || {
            for _ in 0..batches_per_tick {
                faults.lost += run_batch::<C, T>(&mut timer, &mut handles, &mut rng, now);
            }
            now += 1;
            timer.poll(timer.to_time(now), |_| faults.early += 1);
            BATCH_SIZE * batches_per_tick
        });
        let mut sample = Measurement::summarize(&[measurement]);

        // Let up to 1,000 timers expire and cancel the rest, to detect lost timers and ineffective
        // cancels.
        let kept_count = handles.len().min(1_000) as u64;
        for (id, handle) in (0..).zip(handles) {
            if id < kept_count {
                timer.release(handle);
            } else {
                faults.lost += u64::from(!timer.cancel(id, handle));
            }
        }
        let mut fired = 0u64;
        for later in (0..=case.to_ticks(MAX_TIMEOUT + LOSS_TIMEOUT)).step_by(5_000) {
            timer.poll(timer.to_time(now + later), |_| fired += 1);
        }
        faults.lost += kept_count.saturating_sub(fired);
        faults.doubled += fired.saturating_sub(kept_count);
        sample.faults = faults;
        sample
    }
}

/// Returns the number of timers that were not pending. Not inlined, so that it appears in profiles.
#[inline(never)]
fn run_batch<C: LocalTimer, T: TimeoutDistribution>(
    timer: &mut C,
    handles: &mut [C::Handle],
    rng: &mut Rng,
    now: u64,
) -> u64 {
    let mut deadline = timer.to_time(now + T::next_millis(rng));
    let mut missing = 0;
    for _ in 0..BATCH_SIZE {
        let id = rng.next_below(handles.len() as u32);
        if !T::FIXED {
            deadline = timer.to_time(now + T::next_millis(rng));
        }
        missing += u64::from(!timer.replace(id.into(), &mut handles[id as usize], deadline));
    }
    missing
}
