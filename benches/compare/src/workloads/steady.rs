//! Resets and requests on the real clock. Each thread works on its own share of the timers.

use std::array;
use std::marker::PhantomData;
use std::time::{Duration, Instant};

use super::TIMEOUT;
use super::throughput::{BATCH_SIZE, Measurement, TimeoutDistribution, measure_shared};
use crate::case::{Case, Sample};
use crate::contenders::handles::HandleSlice;
use crate::contenders::{SharedBenchmark, SharedConfig, SharedTimer};
use crate::random::Rng;

/// The operation that each thread repeats.
pub trait Operation {
    /// The timers that one call of `apply` touches.
    const TIMERS: u32 = 1;

    fn new(slice_len: u32, rng: &mut Rng) -> Self;

    fn initial_delay(_picks: &mut Rng) -> Duration {
        TIMEOUT
    }

    fn before_batch(&mut self) {}

    /// Returns how many of the affected timers were pending.
    fn apply<C: SharedTimer>(
        &mut self,
        timer: &C,
        slice: &mut HandleSlice<C::Handle>,
        rng: &mut Rng,
    ) -> u32;
}

pub struct SteadyState<O>(PhantomData<O>);

impl<O: Operation> SharedBenchmark for SteadyState<O> {
    fn run<C: SharedTimer>(case: &Case) -> Sample {
        measure::<C, O>(case, SharedConfig::new(case))
    }
}

pub struct OneShard<O>(PhantomData<O>);

impl<O: Operation> SharedBenchmark for OneShard<O> {
    fn run<C: SharedTimer>(case: &Case) -> Sample {
        measure::<C, O>(case, SharedConfig { route_mask: 0, ..SharedConfig::new(case) })
    }
}

fn measure<C: SharedTimer, O: Operation>(case: &Case, config: SharedConfig) -> Sample {
    let mut delays = Rng::new(u64::MAX);
    let initial_delay = || O::initial_delay(&mut delays);
    measure_shared::<C>(case, config, initial_delay, |timer, handles| {
        Measurement::run_on_threads(
            timer,
            handles.split_evenly(case.threads),
            |seed, mut slice, start| {
                let mut rng = Rng::new(seed);
                let mut operation = O::new(slice.len(), &mut rng);
                let mut missing = 0;
                let measurement = Measurement::run(case, start, || {
                    missing += u64::from(run_batch(timer, &mut operation, &mut slice, &mut rng));
                    BATCH_SIZE
                });
                (measurement, missing)
            },
        )
    })
}

/// Returns the number of timers that were not pending. Not inlined, so that it appears in profiles.
#[inline(never)]
fn run_batch<C: SharedTimer, O: Operation>(
    timer: &C,
    operation: &mut O,
    slice: &mut HandleSlice<C::Handle>,
    rng: &mut Rng,
) -> u32 {
    operation.before_batch();
    let mut missing = BATCH_SIZE;
    for _ in 0..BATCH_SIZE / O::TIMERS {
        missing -= operation.apply(timer, slice, rng);
    }
    missing
}

pub struct Reset;

impl Operation for Reset {
    fn new(_lane_len: u32, _picks: &mut Rng) -> Self {
        Self
    }

    #[inline]
    fn apply<C: SharedTimer>(
        &mut self,
        timer: &C,
        slice: &mut HandleSlice<C::Handle>,
        rng: &mut Rng,
    ) -> u32 {
        let (id, handle) = slice.get(rng.next_below(slice.len()));
        timer.reset(id, handle, TIMEOUT).into()
    }
}

/// The deadline advances by 1 ms per batch, so that a reset rarely targets the timer's current
/// tick.
pub struct ResetAt(Instant);

impl Operation for ResetAt {
    fn new(_lane_len: u32, _picks: &mut Rng) -> Self {
        Self(Instant::now() + TIMEOUT)
    }

    fn before_batch(&mut self) {
        self.0 += Duration::from_millis(1);
    }

    #[inline]
    fn apply<C: SharedTimer>(
        &mut self,
        timer: &C,
        slice: &mut HandleSlice<C::Handle>,
        rng: &mut Rng,
    ) -> u32 {
        let (id, handle) = slice.get(rng.next_below(slice.len()));
        timer.reset_at(id, handle, self.0).into()
    }
}

pub struct ResetMany;

impl Operation for ResetMany {
    const TIMERS: u32 = 64;

    fn new(_lane_len: u32, _picks: &mut Rng) -> Self {
        Self
    }

    #[inline]
    fn apply<C: SharedTimer>(
        &mut self,
        timer: &C,
        slice: &mut HandleSlice<C::Handle>,
        rng: &mut Rng,
    ) -> u32 {
        let indices: [u32; Self::TIMERS as usize] = array::from_fn(|_| rng.next_below(slice.len()));
        timer.reset_many(slice, indices, TIMEOUT) as u32
    }
}

/// Each pass over the timers reduces the delay by `DELAY_STEP`. Every hundredth pass restores
/// `MAX_DELAY`. Passes alternate between two orders, because a single order would make consecutive
/// timers adjacent in memory.
pub struct ResetEarlier {
    order: Vec<u32>,
    other_order: Vec<u32>,
    next: usize,
    delay: Duration,
}

impl ResetEarlier {
    const MAX_DELAY: Duration = Duration::from_mins(10);
    const DELAY_STEP: Duration = Duration::from_secs(5);
    const MIN_DELAY: Duration = Duration::from_secs(105);
}

impl Operation for ResetEarlier {
    fn new(slice_len: u32, rng: &mut Rng) -> Self {
        Self {
            order: rng.shuffle(0..slice_len),
            other_order: rng.shuffle(0..slice_len),
            next: 0,
            delay: Self::MAX_DELAY - Self::DELAY_STEP,
        }
    }

    fn initial_delay(_picks: &mut Rng) -> Duration {
        Self::MAX_DELAY
    }

    #[inline]
    fn apply<C: SharedTimer>(
        &mut self,
        timer: &C,
        slice: &mut HandleSlice<C::Handle>,
        _: &mut Rng,
    ) -> u32 {
        if self.next == self.order.len() {
            self.next = 0;
            std::mem::swap(&mut self.order, &mut self.other_order);
            self.delay = if self.delay > Self::MIN_DELAY {
                self.delay - Self::DELAY_STEP
            } else {
                Self::MAX_DELAY
            };
        }
        let (id, handle) = slice.get(self.order[self.next]);
        self.next += 1;
        timer.reset(id, handle, self.delay).into()
    }
}

/// [`Rpc`] by a caller that knows the next timers, as an event loop does. It prefetches each handle
/// [`PREFETCH_DISTANCE`] calls ahead, and the handle's timer at half that distance.
pub struct RpcPrefetch<T> {
    /// A ring buffer of the next indices. The oldest is at `next % PREFETCH_DISTANCE`.
    upcoming_indices: [u32; PREFETCH_DISTANCE],
    next: usize,
    timeouts: PhantomData<T>,
}

const PREFETCH_DISTANCE: usize = 16;

impl<T: TimeoutDistribution> Operation for RpcPrefetch<T> {
    fn new(slice_len: u32, rng: &mut Rng) -> Self {
        Self {
            upcoming_indices: array::from_fn(|_| rng.next_below(slice_len)),
            next: 0,
            timeouts: PhantomData,
        }
    }

    #[inline]
    fn initial_delay(rng: &mut Rng) -> Duration {
        Rpc::<T>::initial_delay(rng)
    }

    #[inline]
    fn apply<C: SharedTimer>(
        &mut self,
        timer: &C,
        slice: &mut HandleSlice<C::Handle>,
        rng: &mut Rng,
    ) -> u32 {
        let newest = rng.next_below(slice.len());
        slice.prefetch(newest);
        timer.prefetch(
            &slice
                .get(self.upcoming_indices[(self.next + PREFETCH_DISTANCE / 2) % PREFETCH_DISTANCE])
                .1,
        );
        let oldest =
            std::mem::replace(&mut self.upcoming_indices[self.next % PREFETCH_DISTANCE], newest);
        self.next += 1;
        replace_timer(timer, slice, oldest, Self::initial_delay(rng))
    }
}

/// Cancels the timer at `index` and schedules a new one. Returns 1 if the old timer was pending.
#[inline]
pub fn replace_timer<C: SharedTimer>(
    timer: &C,
    slice: &mut HandleSlice<C::Handle>,
    index: u32,
    delay: Duration,
) -> u32 {
    let (id, mut handle) = slice.get(index);
    let was_pending = timer.cancel(id, handle.as_mut());
    timer.schedule_into(id, handle, delay);
    was_pending.into()
}

pub struct Rpc<T>(PhantomData<T>);

impl<T: TimeoutDistribution> Operation for Rpc<T> {
    fn new(_lane_len: u32, _picks: &mut Rng) -> Self {
        Self(PhantomData)
    }

    #[inline]
    fn initial_delay(rng: &mut Rng) -> Duration {
        Duration::from_millis(T::next_millis(rng))
    }

    #[inline]
    fn apply<C: SharedTimer>(
        &mut self,
        timer: &C,
        slice: &mut HandleSlice<C::Handle>,
        rng: &mut Rng,
    ) -> u32 {
        let index = rng.next_below(slice.len());
        replace_timer(timer, slice, index, Self::initial_delay(rng))
    }
}
