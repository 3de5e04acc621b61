//! Workloads in which threads work on the same timers.

use std::collections::VecDeque;
use std::pin::{Pin, pin};
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::sync::{Barrier, Mutex};
use std::thread;

use super::TIMEOUT;
use super::throughput::{BATCH_SIZE, Measurement, measure_shared};
use crate::case::{Case, Sample};
use crate::contenders::{SharedBenchmark, SharedConfig, SharedTimer};
use crate::random::Rng;

/// The scheduling thread sends batches of its oldest handles to a second thread, which cancels them
/// and returns the batches for rescheduling.
pub struct CrossThreadCancel;

const MAX_BATCHES_IN_FLIGHT: usize = 4;

type HandleBatch<'a, 'h, H> = &'a mut [(u64, Pin<&'h mut H>)];

impl SharedBenchmark for CrossThreadCancel {
    fn run<C: SharedTimer>(case: &Case) -> Sample {
        let work = |timer: &C, handles: &mut crate::contenders::handles::HandleArray<C::Handle>| {
            let mut pinned_handles = Rng::new(0).shuffle(handles.as_slice().into_pins());
            let batch_len = (pinned_handles.len() / 16).clamp(1, 256);
            let mut batches: VecDeque<_> = pinned_handles.chunks_mut(batch_len).collect();
            let (to_cancel, pending) = mpsc::channel::<HandleBatch<C::Handle>>();
            let (to_refill, cancelled) = mpsc::channel();
            thread::scope(|scope| {
                let canceller = scope.spawn(move || {
                    let mut missing = 0;
                    while let Some(batch) = receive_spinning(&pending) {
                        missing += timer.with_context(|| cancel(timer, batch));
                        to_refill.send(batch).expect("the scheduler outlives this thread");
                    }
                    missing
                });
                let send =
                    move |batch| to_cancel.send(batch).expect("the cancelling thread is running");
                batches.drain(..MAX_BATCHES_IN_FLIGHT.min(batches.len())).for_each(&send);
                // With `threads: 1`, `Measurement::run` does the entire warm-up on this thread.
                let single_thread_case = Case { threads: 1, ..case.clone() };
                let measurement = timer.with_context(|| {
                    Measurement::run(&single_thread_case, &Barrier::new(1), || {
                        let batch =
                            receive_spinning(&cancelled).expect("the cancelling thread is running");
                        let scheduled = refill_batch(timer, batch);
                        batches.push_back(batch);
                        batches.pop_front().map(&send);
                        scheduled
                    })
                });
                drop(send);
                for batch in cancelled {
                    timer.with_context(|| refill_batch(timer, batch));
                }
                (vec![measurement], canceller.join().expect("the canceller did not panic"))
            })
        };
        measure_shared(case, SharedConfig::new(case), || TIMEOUT, work)
    }
}

/// Spins instead of blocking, because waking a thread takes longer than processing a batch.
fn receive_spinning<T>(channel: &Receiver<T>) -> Option<T> {
    loop {
        match channel.try_recv() {
            Err(TryRecvError::Empty) => thread::yield_now(),
            result => return result.ok(),
        }
    }
}

/// Returns the number of timers that were not pending.
fn cancel<C: SharedTimer>(timer: &C, batch: HandleBatch<C::Handle>) -> u64 {
    batch.iter_mut().map(|(id, handle)| u64::from(!timer.cancel(*id, handle.as_mut()))).sum()
}

fn refill_batch<C: SharedTimer>(timer: &C, batch: HandleBatch<C::Handle>) -> u32 {
    for (id, handle) in batch.iter_mut() {
        timer.schedule_into(*id, handle.as_mut(), TIMEOUT);
    }
    batch.len() as u32
}

/// Every thread resets the first timer.
pub struct HotTimer;

impl SharedBenchmark for HotTimer {
    fn run<C: SharedTimer>(case: &Case) -> Sample {
        measure_shared::<C>(
            case,
            SharedConfig::new(case),
            || TIMEOUT,
            |timer, handles| {
                let mut slice = handles.as_slice();
                let (id, handle) = slice.get(0);
                let copies = (0..case.threads).map(|_| C::duplicate(&handle)).collect();
                let only_handle = Mutex::new(handle);
                Measurement::run_on_threads(timer, copies, |_, copy: Option<C::Handle>, start| {
                    let mut copy = pin!(copy);
                    let mut reset = || match copy.as_mut().as_pin_mut() {
                        Some(handle) => timer.reset(id, handle, TIMEOUT),
                        None => timer.reset(
                            id,
                            only_handle.lock().expect("no other thread or task panicked").as_mut(),
                            TIMEOUT,
                        ),
                    };
                    let mut missing = 0;
                    let measurement = Measurement::run(case, start, || {
                        missing += (0..BATCH_SIZE).filter(|_| !reset()).count() as u64;
                        BATCH_SIZE
                    });
                    (measurement, missing)
                })
            },
        )
    }
}
