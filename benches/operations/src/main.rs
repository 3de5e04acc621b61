//! Times schedule, reset, cancel and fire on `Wheel` and `Timers`, and beat on `Heartbeats`.
//!
//! All of it runs on one thread, with one shard and the real clock. Timers are visited in random
//! order, so the large sizes miss the cache as a server's do. The slots are fresh; `benches/compare`
//! has the figures on aged ones.

use std::hint::black_box;
use std::iter;
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, SamplingMode, criterion_group, criterion_main};
use shardwheel::{Builder, Heartbeats, Key, Policy, Shard, Timers, Wheel};

const SIZES: [usize; 3] = [100, 10_000, 1_000_000];
/// Longer than any benchmark runs, so no timer is due unless a benchmark advances the time.
const TIMEOUT: Duration = Duration::from_mins(10);

/// The operations that `Wheel` and `Timers` have in common.
trait TimerBackend {
    const NAME: &str;

    fn new() -> Self;
    fn schedule_at(&mut self, deadline: Instant, id: u64) -> Key;
    /// Moves a timer to [`TIMEOUT`] from now.
    fn reset(&mut self, key: Key) -> bool;
    fn cancel(&mut self, key: Key) -> Option<u64>;
    /// Pops every timer that is due at `now`, and returns the count.
    fn poll(&mut self, now: Instant) -> usize;
}

struct WheelBackend {
    wheel: Wheel<u64>,
    /// A `Wheel` reads no clock, so each `reset` advances this by 20 ns to simulate elapsed time.
    deadline: Instant,
}

impl TimerBackend for WheelBackend {
    const NAME: &str = "Wheel";

    fn new() -> Self {
        let now = Instant::now();
        Self { wheel: Wheel::new(now), deadline: now + TIMEOUT }
    }

    fn schedule_at(&mut self, deadline: Instant, id: u64) -> Key {
        self.wheel.schedule_at(deadline, id)
    }

    fn reset(&mut self, key: Key) -> bool {
        self.deadline += Duration::from_nanos(20);
        self.wheel.reset_at(key, self.deadline)
    }

    fn cancel(&mut self, key: Key) -> Option<u64> {
        self.wheel.cancel(key)
    }

    fn poll(&mut self, now: Instant) -> usize {
        iter::from_fn(|| self.wheel.pop_expired(now)).map(black_box).count()
    }
}

struct TimersBackend(Timers<u64>, Shard<u64>);

impl TimerBackend for TimersBackend {
    const NAME: &str = "Timers";

    fn new() -> Self {
        let (timers, mut shards) = Builder::new().shards(1).build().unwrap();
        Self(timers, shards.remove(0))
    }

    fn schedule_at(&mut self, deadline: Instant, id: u64) -> Key {
        self.0.schedule_at(id, deadline, id).unwrap()
    }

    fn reset(&mut self, key: Key) -> bool {
        self.0.reset(key, TIMEOUT)
    }

    fn cancel(&mut self, key: Key) -> Option<u64> {
        self.0.cancel(key)
    }

    fn poll(&mut self, now: Instant) -> usize {
        iter::from_fn(|| self.1.pop_expired(now)).map(black_box).count()
    }
}

/// Repeatedly fills and empties a backend, in simulated time.
struct Workload<S> {
    backend: S,
    now: Instant,
    /// Random delays over a range of one tick per 100 timers, so that every size fires 100 per
    /// tick.
    delays: Vec<Duration>,
    spread: Duration,
    keys: Vec<Key>,
    rng: fastrand::Rng,
}

impl<S: TimerBackend> Workload<S> {
    const MIN_DELAY: Duration = Duration::from_secs(1);

    fn new(size: usize) -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        let spread = Duration::from_micros(10) * size as u32;
        let delays = (0..size).map(|_| Self::MIN_DELAY + spread.mul_f64(rng.f64()));
        let (delays, keys) = (delays.collect(), Vec::with_capacity(size));
        Self { backend: S::new(), now: Instant::now(), delays, spread, keys, rng }
    }

    /// Includes the shard's work of registering the timers.
    fn schedule(&mut self) {
        self.keys.clear();
        let deadlines = self.delays.iter().map(|&delay| self.now + delay);
        self.keys.extend(
            deadlines.zip(0..).map(|(deadline, id)| self.backend.schedule_at(deadline, id)),
        );
        assert_eq!(self.backend.poll(self.now), 0);
    }

    fn shuffle(&mut self) {
        self.rng.shuffle(&mut self.keys);
    }

    fn cancel(&mut self) {
        self.keys.iter().for_each(|&key| assert!(self.backend.cancel(key).is_some()));
    }

    /// Polls at every tick in which timers are due, and returns how many fired.
    fn fire(&mut self) -> usize {
        self.now += Self::MIN_DELAY;
        let ticks = self.spread.as_millis() + 1;
        let poll = |_| {
            self.now += Duration::from_millis(1);
            self.backend.poll(self.now)
        };
        (0..ticks).map(poll).sum()
    }
}

fn measure_time(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

/// Benchmarks `operation` at each size. `round` applies it once to every timer and returns the
/// elapsed time. One criterion iteration is one operation.
fn bench_operation<T>(
    criterion: &mut Criterion,
    (operation, backend): (&str, &str),
    set_up: impl Fn(usize) -> T,
    round: impl Fn(&mut T) -> Duration,
) {
    let mut group = criterion.benchmark_group(operation);
    group.sampling_mode(SamplingMode::Flat);
    for size in SIZES {
        let mut state = None;
        group.bench_function(BenchmarkId::new(backend, size), |bencher| {
            let state = state.get_or_insert_with(|| set_up(size));
            bencher.iter_custom(|operations| {
                let rounds = operations.div_ceil(size as u64);
                let time: Duration = (0..rounds).map(|_| round(state)).sum();
                time.mul_f64(operations as f64 / (rounds * size as u64) as f64)
            });
        });
    }
    group.finish();
}

fn create_shuffled<T>(size: usize, create_item: impl FnMut(u64) -> T) -> Vec<T> {
    let mut items: Vec<_> = (0..size as u64).map(create_item).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut items);
    items
}

fn bench_timers<S: TimerBackend>(criterion: &mut Criterion) {
    bench_operation(criterion, ("schedule", S::NAME), Workload::<S>::new, |workload| {
        let time = measure_time(|| workload.schedule());
        assert_eq!(workload.fire(), workload.keys.len());
        time
    });
    bench_operation(criterion, ("cancel", S::NAME), Workload::<S>::new, |workload| {
        workload.schedule();
        workload.shuffle();
        let time = measure_time(|| workload.cancel());
        assert_eq!(workload.fire(), 0);
        time
    });
    bench_operation(criterion, ("fire", S::NAME), Workload::<S>::new, |workload| {
        workload.schedule();
        measure_time(|| assert_eq!(workload.fire(), workload.delays.len()))
    });

    let set_up_pending = |size| {
        let (now, mut backend) = (Instant::now(), S::new());
        let keys = create_shuffled(size, |id| backend.schedule_at(now + TIMEOUT, id));
        backend.poll(now);
        (backend, keys)
    };
    bench_operation(criterion, ("reset", S::NAME), set_up_pending, |(backend, keys)| {
        measure_time(|| keys.iter().for_each(|&key| assert!(backend.reset(key))))
    });
}

fn bench_heartbeats(criterion: &mut Criterion) {
    let default = Policy::dead_after(TIMEOUT);
    let custom = Policy::dead_after(TIMEOUT * 2);
    for (name, policy) in [("default policy", default), ("own policy", custom)] {
        let set_up_watches = |size| {
            let (beats, mut shards) = Heartbeats::build(Builder::new().shards(1), default).unwrap();
            let watches = create_shuffled(size, |id| beats.watch_with(id, id, policy).unwrap());
            assert_eq!(shards[0].pop_event(beats.now()), None);
            (beats, shards, watches)
        };
        bench_operation(criterion, ("beat", name), set_up_watches, |(beats, _, watches)| {
            measure_time(|| watches.iter().for_each(|&watch| assert!(beats.beat(watch))))
        });
    }
}

criterion_group! {
    name = operations;
    config = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(2));
    targets = bench_timers::<WheelBackend>, bench_timers::<TimersBackend>, bench_heartbeats
}
criterion_main!(operations);
