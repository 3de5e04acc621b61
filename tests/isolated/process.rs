//! An engine with default settings in an ordinary process: forks, system call filters, locked
//! memory, and very many threads.
#![cfg(target_os = "linux")]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Barrier, mpsc};
use std::thread;

use shardwheel::{Builder, Heartbeats, ManualClock, Policy, Reason, Scheduler};

use crate::support::process::{
    forbid_setting_affinity, resident_bytes, run_in_child_process, run_in_fork,
};
use crate::support::{HOUR, SLOTS_PER_PAGE, TEST_TIMEOUT, ms};

#[test]
fn fork_stops_inherited_engine_which_drops_cleanly() {
    run_in_child_process(|| {
        let value = Arc::new(());
        let mut engines = Some((
            Builder::new().spawn(|_, _| ()).unwrap(),
            Heartbeats::spawn(Builder::new(), Policy::dead_after(HOUR), |_, _| ()).unwrap(),
            Scheduler::spawn(Builder::new()).unwrap(),
        ));
        engines.as_ref().unwrap().0.timers().schedule(1, HOUR, Arc::clone(&value)).unwrap();
        run_in_fork(|| {
            let (engine, beats, jobs) = engines.take().unwrap();
            let refusals = [
                engine.timers().schedule(1, ms(1), Arc::default()).unwrap_err().reason(),
                beats.heartbeats().watch(1).unwrap_err().reason(),
                jobs.scheduler().run_after(ms(1), || ()).unwrap_err().reason(),
            ];
            assert_eq!(refusals, [Reason::Stopped; 3]);
            drop((engine, beats, jobs));
            assert_eq!(Arc::strong_count(&value), 1);
        });
        assert!(!engines.unwrap().0.timers().is_stopped());
    });
}

#[test]
fn fork_child_can_poll_inherited_shards_and_spawn_engine() {
    run_in_child_process(|| {
        let _parent_engine = Builder::new().spawn(|_, _: shardwheel::Timer<()>| ()).unwrap();
        let (timers, mut shards) = Builder::new().shards(1).build().unwrap();
        run_in_fork(|| {
            timers.schedule(1, ms(1), "own loop").unwrap();
            assert_eq!(shards[0].pop_expired(timers.now() + HOUR).unwrap().value, "own loop");

            let (sender, fired) = mpsc::channel();
            let engine =
                Builder::new().spawn(move |_, timer| _ = sender.send(timer.value)).unwrap();
            engine.timers().schedule(1, ms(1), "own engine").unwrap();
            assert_eq!(fired.recv_timeout(TEST_TIMEOUT), Ok("own engine"));
        });
    });
}

#[test]
fn spawn_works_in_every_layer_when_setting_affinity_is_fatal() {
    run_in_child_process(|| {
        forbid_setting_affinity();
        let (sender, fired) = mpsc::channel();
        let [a, b, c] = [(); 3].map(|()| sender.clone());
        let engine = Builder::new().spawn(move |_, _| _ = a.send(())).unwrap();
        let policy = Policy::dead_after(ms(1));
        let beats = Heartbeats::spawn(Builder::new(), policy, move |_, _| _ = b.send(())).unwrap();
        let jobs = Scheduler::spawn(Builder::new()).unwrap();
        engine.timers().schedule(1, ms(1), ()).unwrap();
        beats.heartbeats().watch(1).unwrap();
        jobs.scheduler().run_after(ms(1), move || _ = c.send(())).unwrap();
        (0..3).for_each(|_| fired.recv_timeout(TEST_TIMEOUT).unwrap());
    });
}

fn read_page_fault_count() -> usize {
    // SAFETY: the struct is plain numbers, and the call fills it in.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage.ru_minflt as usize
    }
}

/// Under `mlockall`, every mapping is faulted in whole, so the faults count what was mapped.
#[test]
fn slab_growth_under_mlockall_maps_proportional_memory() {
    run_in_child_process(|| {
        // SAFETY: the call only changes how this process's later mappings are backed.
        let may_lock = unsafe { libc::geteuid() == 0 && libc::mlockall(libc::MCL_FUTURE) == 0 };
        if !may_lock {
            return eprintln!("skipped: this process may not lock enough memory");
        }
        let (timers, mut shards) =
            Builder::new().shards(1).clock(ManualClock::new()).build().unwrap();
        let mut faults_to_add = |pages: usize| {
            let before = read_page_fault_count();
            for _ in 0..pages {
                (0..SLOTS_PER_PAGE).for_each(|_| _ = timers.schedule(1, HOUR, 0_u64).unwrap());
                shards[0].next_timeout(timers.now());
            }
            read_page_fault_count() - before
        };
        let (first, second) = (faults_to_add(64), faults_to_add(64));
        assert!(
            second <= first + first / 4,
            "{first} page faults for the first 64 pages, {second} for the next"
        );
    });
}

#[test]
fn memory_stays_small_with_256_shards_and_600_threads() {
    const THREADS: usize = 600;
    const TIMERS: usize = THREADS * 256;
    run_in_child_process(|| {
        let phase = Barrier::new(THREADS + 1);
        let engine = std::sync::OnceLock::<shardwheel::Timers<u64>>::new();
        thread::scope(|scope| {
            for _ in 0..THREADS {
                scope.spawn(|| {
                    phase.wait();
                    phase.wait();
                    let timers = engine.get().unwrap();
                    timers.shards().for_each(|shard| _ = timers.schedule(shard, HOUR, 0).unwrap());
                    phase.wait();
                    phase.wait();
                });
            }
            phase.wait();
            let before = resident_bytes();
            let (timers, _shards) = Builder::new().shards(256).build().unwrap();
            let timers = engine.get_or_init(|| timers);
            phase.wait();
            phase.wait();
            let (bytes_per_timer, len) = ((resident_bytes() - before) / TIMERS, timers.len());
            phase.wait();
            eprintln!("{bytes_per_timer} bytes a timer");
            assert!(
                len == TIMERS && bytes_per_timer < 150,
                "{len} timers of {bytes_per_timer} bytes"
            );
        });
    });
}

#[test]
fn drain_of_million_timers_allocates_nothing_per_timer() {
    run_in_child_process(|| {
        let engine = Builder::new().clock(ManualClock::new()).spawn(|_, _| ()).unwrap();
        (0..1_000_000).for_each(|id| _ = engine.timers().schedule(id, HOUR, id).unwrap());
        let mut sum = 0;
        let memory = allocation_counter::measure(|| sum = engine.drain().map(|t| t.value).sum());
        assert_eq!(sum, (0..1_000_000).sum::<u64>());
        assert!(memory.bytes_max < 64 << 10, "{memory:?}");
    });
}

#[test]
fn run_in_fork_propagates_child_panic() {
    run_in_child_process(|| {
        assert!(catch_unwind(AssertUnwindSafe(|| run_in_fork(|| panic!()))).is_err())
    });
}
