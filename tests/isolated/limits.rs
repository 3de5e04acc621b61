//! Measurements of a whole process: resident memory, threads, a memory cap and the panic hook.
//! Pass `--nocapture` to see them.
#![cfg(target_os = "linux")]

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind, set_hook, take_hook};
use std::time::{Duration, Instant};

use crate::support::process::{resident_bytes, run_in_child_process};
use crate::support::values::Counter;
use crate::support::{HOUR, ShardedBackend, TimerBackend, WheelBackend, ms, secs, wait_until};
use cpu_time::ProcessTime;
use rlimit::Resource;
use shardwheel::{Builder, Key, ManualClock, Reason};

const MILLION: usize = 1_000_000;
const MIB: usize = 1 << 20;

/// The time and resident memory of a spike. Memory is relative to before the backend was built.
#[derive(Debug)]
struct SpikeCost {
    time_per_timer: Duration,
    peak: usize,
    /// Five seconds after the last of the spike fired.
    remaining_bytes: usize,
}

/// Schedules `count` timers over two seconds and fires them. Every 10 ms, it also schedules `churn`
/// timers of 100 ms.
fn measure_spike<S: TimerBackend<u64>>(count: usize, churn: usize) -> SpikeCost {
    const STEP: u64 = 10;
    let (before, started_at) = (resident_bytes(), ProcessTime::now());
    let (mut backend, mut rng) = (S::new(), fastrand::Rng::with_seed(1));
    let (mut peak, mut fired) = (0, 0);
    for now in (0..=9000).step_by(STEP as usize) {
        if now < 2000 {
            (0..count / 200)
                .for_each(|_| _ = backend.schedule_at_offset(ms(rng.u64(3000..=4000)), 1));
        }
        (0..churn).for_each(|_| _ = backend.schedule_at_offset(ms(now + 100), 0));
        let instant = backend.at(ms(now));
        for shard in 0..backend.shard_count() {
            while let Some(timer) = backend.pop_from(shard, instant) {
                assert!(timer.deadline <= instant && timer.deadline + ms(STEP) > instant);
                fired += timer.value as usize;
            }
        }
        if now <= 4000 && now % 500 == 0 {
            peak = peak.max(resident_bytes() - before);
        }
    }
    assert_eq!(fired, count);
    let time_per_timer = started_at.elapsed() / count as u32;
    let cost = SpikeCost {
        time_per_timer,
        peak,
        remaining_bytes: resident_bytes().saturating_sub(before),
    };
    eprintln!("{count} timers, {churn} more each step: {cost:?}");
    cost
}

/// The time bound is loose, because larger spikes miss more caches. It detects only superlinear
/// work.
fn assert_scales_linearly<S: TimerBackend<u64>>(count: usize) {
    let (small, large) = (measure_spike::<S>(MILLION, 0), measure_spike::<S>(count, 0));
    assert!(large.time_per_timer < 6 * small.time_per_timer);
    assert!((16 * count..=32 * count).contains(&large.peak));
    assert!(large.remaining_bytes <= large.peak / 10);
}

#[test]
fn spike_of_ten_million_in_wheel_scales_linearly_and_is_released() {
    run_in_child_process(|| assert_scales_linearly::<WheelBackend<_>>(10 * MILLION));
}

#[test]
fn spike_of_ten_million_in_shards_scales_linearly_and_is_released() {
    run_in_child_process(|| assert_scales_linearly::<ShardedBackend<_, 2>>(10 * MILLION));
}

#[test]
#[ignore = "takes 1.5 GB"]
fn spike_of_fifty_million_scales_linearly() {
    run_in_child_process(|| {
        assert_scales_linearly::<WheelBackend<_>>(50 * MILLION);
        assert_scales_linearly::<ShardedBackend<_, 2>>(50 * MILLION);
    });
}

const MAX_TIMERS: usize = 1 << 27;

#[test]
#[ignore = "takes 1.5 GB"]
fn schedule_at_capacity_fails_in_shard_panics_in_wheel_and_recovers() {
    run_in_child_process(|| {
        let mut sharded = <ShardedBackend<()>>::new();
        let schedule_timer = |_| sharded.timers.schedule(7, Duration::MAX, ());
        let last = (0..MAX_TIMERS).fold(None, |_, n| schedule_timer(n).ok()).unwrap();
        assert_eq!(schedule_timer(0).unwrap_err().reason(), Reason::Full);
        assert_last_slot_works(&mut sharded, last);
        drop(sharded);

        let mut local = WheelBackend::new();
        let last = (0..MAX_TIMERS)
            .fold(None, |_, _| Some(local.schedule_at_offset(Duration::MAX, ())))
            .unwrap();
        for _ in 0..2 {
            let panic =
                catch_unwind(AssertUnwindSafe(|| local.schedule_at_offset(HOUR, ()))).unwrap_err();
            assert!(panic.downcast_ref::<String>().unwrap().contains("holds at most"));
        }
        assert_last_slot_works(&mut local, last);
    });
}

fn assert_last_slot_works(backend: &mut impl TimerBackend<()>, last: Key) {
    assert_eq!((backend.len(), backend.cancel(last)), (MAX_TIMERS, Some(())));
    backend.schedule_at_offset(ms(5), ());
    assert_eq!(backend.run_event_loop(ms(0), ms(10)).fired, [(ms(5), ())]);
}

#[test]
fn memory_is_released_while_short_timers_churn() {
    run_in_child_process(|| {
        for run in [measure_spike::<WheelBackend<_>>, measure_spike::<ShardedBackend<_, 2>>] {
            let cost = run(2 * MILLION, 400);
            assert!(cost.remaining_bytes <= cost.peak / 10);
        }
    });
}

#[test]
fn memory_is_released_by_engine_without_further_calls() {
    run_in_child_process(|| {
        let before = resident_bytes();
        let engine = Builder::new().shards(2).pin_threads(false).spawn(|_, _| ()).unwrap();
        let schedule_timer = |id| engine.timers().schedule(id, HOUR, id).unwrap();
        let keys = Vec::from_iter((0..2 * MILLION as u64).map(schedule_timer));
        let peak = resident_bytes() - before - size_of_val(&keys[..]);
        assert!(keys.into_iter().all(|key| engine.timers().cancel(key).is_some()));
        let cancelled = Instant::now();
        wait_until("resident memory is within 10% of the peak above the baseline", || {
            resident_bytes() <= before + peak / 10
        });
        eprintln!("down to a tenth of {peak} bytes after {:?}", cancelled.elapsed());
    });
}

#[test]
fn memory_of_small_engine_stays_small() {
    run_in_child_process(|| {
        let small_engine = || {
            let clock = ManualClock::new();
            let engine = Builder::new().shards(2).clock(clock.clone()).spawn(|_, _| ()).unwrap();
            (0..100).for_each(|id| _ = engine.timers().schedule(id, secs(id), id).unwrap());
            clock.advance(secs(50));
            engine
        };
        // The first engine faults in the code pages.
        let _first = small_engine();
        let before = resident_bytes();
        let engines = [(); 10].map(|()| small_engine());
        let bytes_per_engine = (resident_bytes() - before) / engines.len();
        eprintln!("{bytes_per_engine} bytes for each engine of two shards");
        assert!(bytes_per_engine < MIB / 2);
    });
}

/// Runs `work` with the address space limited to its current size plus `headroom_bytes`.
pub fn run_with_memory_limit(headroom_bytes: usize, work: impl FnOnce()) {
    let (soft, hard) = Resource::AS.get().unwrap();
    let mapped = memory_stats::memory_stats().unwrap().virtual_mem;
    Resource::AS.set((mapped + headroom_bytes) as u64, hard).unwrap();
    work();
    Resource::AS.set(soft, hard).unwrap();
}

#[test]
fn schedule_returns_out_of_memory_and_loses_no_timer() {
    run_in_child_process(|| {
        for headroom_bytes in [0, 1, 3, 4, 7, 16, 45].map(|mib| mib * MIB) {
            let mut backend = <ShardedBackend<u64, 2>>::new();
            run_with_memory_limit(headroom_bytes, || {
                // No shard has been polled, so no timer is in a wheel yet when memory runs out.
                let schedule_timer =
                    |id| backend.timers.schedule(id, ms(1 + id % 100_000), id).err();
                let refusal = (0..).find_map(schedule_timer).unwrap();
                assert_eq!(refusal.reason(), Reason::OutOfMemory);
                let accepted = refusal.into_inner();
                assert_eq!(backend.len() as u64, accepted);
                assert!(accepted as usize >= headroom_bytes.saturating_sub(8 * MIB) / 64);

                let mut sum = 0;
                for (now, shard) in [0, 50, 100].into_iter().flat_map(|s| [(s, 0), (s, 1)]) {
                    while let Some(timer) = backend.pop_from(shard, backend.at(secs(now))) {
                        sum += timer.value;
                    }
                }
                assert_eq!((sum, backend.len()), ((0..accepted).sum(), 0));
            });
            backend.schedule_at_offset(HOUR, 0);
        }
    });
}

#[test]
fn build_fails_when_memory_or_threads_are_unavailable() {
    run_in_child_process(|| {
        run_with_memory_limit(8 * MIB, || {
            let ring = Builder::new().ring_capacity(1 << 24).build::<()>().unwrap_err();
            assert_eq!(std::io::Error::from(ring).kind(), std::io::ErrorKind::OutOfMemory);
        });
        let threads = count_proc_entries("task");
        run_with_memory_limit(9 * MIB, || {
            let stacks = Builder::new().shards(16).spawn::<(), _>(|_, _| ()).unwrap_err();
            assert!(stacks.to_string().starts_with("could not start the timer engine"));
        });
        wait_until("the threads that started have exited", || {
            count_proc_entries("task") == threads
        });
    });
}

fn count_proc_entries(directory: &str) -> usize {
    fs::read_dir(format!("/proc/self/{directory}")).unwrap().count()
}

#[test]
fn drop_engine_leaks_no_thread_descriptor_or_memory() {
    run_in_child_process(|| {
        let drops = Counter::default();
        let spawn_and_stop = |round: u64| {
            let engine = Builder::new().shards(2).pin_threads(false).spawn(|_, _| ()).unwrap();
            for id in 0..1000 {
                engine.timers().schedule(id, ms(id), drops.count_on_drop()).unwrap();
            }
            if round.is_multiple_of(2) {
                engine.shutdown();
            }
        };
        let handles = (count_proc_entries("task"), count_proc_entries("fd"));
        (0..20).for_each(spawn_and_stop);
        let before = resident_bytes();
        (20..200).for_each(spawn_and_stop);
        wait_until("the thread and descriptor counts return to their baseline", || {
            (count_proc_entries("task"), count_proc_entries("fd")) == handles
        });
        assert_eq!(drops.get(), 200 * 1000);
        assert!(resident_bytes() < before + MIB, "{} bytes more", resident_bytes() - before);
    });
}

#[test]
fn handler_panic_reaches_panic_hook() {
    run_in_child_process(|| {
        let (clock, seen) = (ManualClock::new(), Counter::default());
        let engine =
            Builder::new().clock(clock.clone()).spawn(|_, _| panic!("on purpose")).unwrap();
        engine.timers().schedule(7, ms(1), ()).unwrap();
        let counter = seen.clone();
        set_hook(Box::new(move |_| _ = counter.add()));
        clock.advance(ms(1));
        drop(take_hook());
        assert_eq!(seen.get(), 1);
    });
}
