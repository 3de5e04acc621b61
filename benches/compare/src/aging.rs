//! Raises the generation of shardwheel's slots to that of a long-running server.
//!
//! Reusing each of a million slots 16,384 times would take minutes. However, a page that is
//! released and reallocated starts every slot at the page's highest generation. So [`age_slots`]
//! ages a few slots per page and empties every page, and [`wait_for_page_release`] waits until the
//! pages are released.

use std::io::{self, Read};
use std::pin::Pin;
use std::sync::Barrier;
use std::task::{Context, RawWaker, RawWakerVTable, Waker};
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use shardwheel::{Timers, Wheel};

use crate::process_stats;

/// The delay of the timers that [`age_slots`] schedules. It exceeds every workload's duration.
pub const LONG_DELAY: Duration = Duration::from_hours(100 * 24);
/// Empty pages are released within this time.
pub const PAGE_RELEASE_DELAY: Duration = Duration::from_secs(4);
/// The line that a measuring process prints when it has aged its slots and waits to be resumed.
pub const READY: &str = "ready";

const REUSE_COUNT: u32 = (1 << 14) + 16;
const PAGE_SLOTS: u64 = 8192;
/// Up to this many timers, every slot is aged directly.
const DIRECT_AGING_LIMIT: u64 = 256;
/// glibc serves later allocations from its heap once a mapping smaller than this is freed, which
/// would distort the memory workloads.
const MAPPING_BYTES: usize = 33 << 20;

/// Ages enough slots to hold `timers` timers. `schedule` must put every timer on the same shard.
///
/// A shard never releases its first page. Above [`DIRECT_AGING_LIMIT`] timers, that page is filled
/// with timers that stay pending, with ids from `timers` up, so that the workload uses none of its
/// slots.
pub fn age_slots<S, H>(
    timer: &mut S,
    timers: usize,
    schedule: impl Fn(&mut S, u64) -> H,
    cancel: impl Fn(&mut S, H),
) {
    let slots = timers as u64;
    let ages_every_slot = slots <= DIRECT_AGING_LIMIT;
    if !ages_every_slot {
        (slots..slots + PAGE_SLOTS).for_each(|id| mem::forget(schedule(timer, id)));
    }
    let mut handles = Vec::with_capacity(MAPPING_BYTES / size_of::<H>().max(1));
    for id in 0..slots {
        if ages_every_slot || id % (PAGE_SLOTS / 4) == 0 || id + 1 == slots {
            // The free list is LIFO, so each iteration reuses the same slot.
            for _ in 0..REUSE_COUNT {
                let handle = schedule(timer, id);
                cancel(timer, handle);
            }
        }
        handles.push(schedule(timer, id));
    }
    handles.into_iter().for_each(|handle| cancel(timer, handle));
}

/// Calls [`age_slots`] on every shard of `timers`. `value` maps a timer id to its value.
pub fn age_timers<V: Send + 'static>(timers: &Timers<V>, count: usize, value: fn(u64) -> V) {
    // The margin covers uneven hashing and the free slots in per-thread caches.
    let timers_per_shard = count / timers.shards().len() * 17 / 16 + 128;
    for shard in timers.shards() {
        age_slots(
            &mut (),
            timers_per_shard,
            |(), id| {
                timers
                    .schedule(shard, LONG_DELAY, value(id))
                    .expect("the timer capacity is not exhausted")
            },
            |(), key| assert!(timers.cancel(key).is_some()),
        );
    }
}

/// Runs `work` on one thread per core, for engines that select the shard by the calling thread.
pub fn run_on_each_shard(work: impl Fn() + Sync) {
    let barrier = Barrier::new(process_stats::count_cores() as usize);
    thread::scope(|scope| {
        for _ in 0..process_stats::count_cores() {
            scope.spawn(|| {
                work();
                barrier.wait();
            });
        }
    });
}

/// Calls [`age_slots`] on `wheel`, whose current time is `now`.
pub fn age_wheel<V>(wheel: &mut Wheel<V>, count: usize, now: Instant, value: fn(u64) -> V) {
    let deadline = now + LONG_DELAY;
    age_slots(
        wheel,
        count,
        |wheel, id| wheel.schedule_at(deadline, value(id)),
        |wheel, key| assert!(wheel.cancel(key).is_some()),
    );
}

/// Calls [`age_slots`] on the engine that `sleep` uses.
pub fn age_sleeps<F: Future + Unpin>(count: usize, sleep: impl Fn(Duration) -> F) {
    static NOOP_VTABLE: RawWakerVTable =
        RawWakerVTable::new(|data| RawWaker::new(data, &NOOP_VTABLE), |_| (), |_| (), |_| ());
    // Each sleep needs a distinct waker, or it could reuse the previous sleep's cached timer.
    let arm = |wakers: &mut usize, _| {
        *wakers += 1;
        // SAFETY: the vtable does nothing with the pointer.
        let waker = unsafe { Waker::new(ptr::without_provenance(*wakers), &NOOP_VTABLE) };
        let mut sleep = sleep(LONG_DELAY);
        assert!(Pin::new(&mut sleep).poll(&mut Context::from_waker(&waker)).is_pending());
        sleep
    };
    age_slots(&mut 0, count, arm, |_, sleep| drop(sleep));
}

/// Calls `poll` every 20 ms for `duration`, prints [`READY`], and blocks until the runner closes
/// standard input. This lets many processes wait concurrently before any is timed.
pub fn wait_for_page_release(duration: Duration, mut poll: impl FnMut()) {
    let started = Instant::now();
    while started.elapsed() < duration {
        poll();
        thread::sleep(Duration::from_millis(20));
    }
    if !cfg!(test) {
        println!("{READY}");
        io::stdin().read_to_end(&mut Vec::new()).expect("standard input can be read");
    }
}
