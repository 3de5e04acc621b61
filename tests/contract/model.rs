//! Seeded random runs of `Wheel` and `Timers` against a sorted map.

use std::collections::{BTreeMap, HashMap};
use std::marker::PhantomData;
use std::time::{Duration, Instant};

use crate::support::values::{CacheLineAligned, LargeValue, LiveCounted, PageAligned, TestValue};
use crate::support::{
    SLOTS_PER_PAGE, ShardedBackend, TimerBackend, WheelBackend, ms, secs, test_each_backend,
};
use fastrand::Rng;
use shardwheel::Key;

const TICKS: [Duration; 4] =
    [ms(1), Duration::from_micros(10), Duration::from_nanos(7_300_001), secs(1)];

struct ModelRun<S, V = u64> {
    backend: S,
    value: PhantomData<V>,
    rng: Rng,
    tick: u64,
    /// Nanoseconds since the start.
    now: u64,
    /// The latest tick polled.
    polled_tick: u64,
    /// The seed of each pending timer's value, by tick and key.
    due: BTreeMap<(u64, Key), u64>,
    ticks: HashMap<Key, u64>,
    /// Timers on which `expire` was called. They are in neither `due` nor `ticks`.
    expired: HashMap<Key, u64>,
    /// The last deadline that each shard delivered.
    delivered: HashMap<usize, Instant>,
    /// Pending keys and stale ones.
    keys: Vec<Key>,
    /// Delays reach up to this level of the wheel.
    levels: u32,
}

impl<S: ModelBackend<V>, V: TestValue> ModelRun<S, V> {
    fn new(seed: u64, levels: u32) -> Self {
        let tick = TICKS[seed as usize % TICKS.len()];
        Self {
            backend: S::with_tick(tick),
            value: PhantomData,
            rng: Rng::with_seed(seed),
            tick: tick.as_nanos() as u64,
            now: 0,
            polled_tick: 0,
            due: BTreeMap::new(),
            ticks: HashMap::new(),
            expired: HashMap::new(),
            delivered: HashMap::new(),
            keys: Vec::new(),
            levels: if tick > ms(1) { levels.min(3) } else { levels },
        }
    }

    fn at(&self, nanos: u64) -> Instant {
        self.backend.start() + Duration::from_nanos(nanos)
    }

    /// Mostly a time within a few ticks of where a level's bucket begins; sometimes in the past.
    fn random_time(&mut self) -> u64 {
        let width = 1 << (8 * self.rng.u32(..=self.levels));
        let boundary = (self.now / self.tick / width + self.rng.u64(0..4)) * width;
        let tick = match self.rng.u8(..4) {
            0 => boundary + self.rng.u64(..width),
            _ => boundary.saturating_add_signed(self.rng.i64(-2..=2)),
        };
        let within = [0, 1, self.tick - 1, self.rng.u64(..self.tick)];
        tick * self.tick + within[self.rng.usize(..4)]
    }

    fn random_key(&mut self) -> Key {
        let recent = self.keys.len().saturating_sub(2 * self.ticks.len() + 5);
        self.keys[self.rng.usize(recent..self.keys.len())]
    }

    fn model_insert(&mut self, key: Key, deadline: u64, value: u64) {
        let tick = deadline.div_ceil(self.tick).max(self.polled_tick + 1);
        assert!(self.ticks.insert(key, tick).is_none());
        self.due.insert((tick, key), value);
        assert_eq!(self.backend.deadline(key), Some(self.at(tick * self.tick)));
    }

    fn model_remove(&mut self, key: Key) -> Option<u64> {
        self.due.remove(&(self.ticks.remove(&key)?, key))
    }

    fn schedule(&mut self) {
        let (deadline, value) = (self.random_time(), self.rng.u64(..));
        let key = self.backend.schedule_at(self.at(deadline), V::from_seed(value));
        self.keys.push(key);
        self.model_insert(key, deadline, value);
    }

    fn reset(&mut self) {
        let (key, deadline) = (self.random_key(), self.random_time());
        let value = self.model_remove(key);
        assert_eq!(self.backend.reset_at(key, self.at(deadline)), value.is_some());
        if let Some(value) = value {
            self.model_insert(key, deadline, value);
        }
    }

    fn cancel(&mut self) {
        let key = self.random_key();
        self.cancel_key(key);
    }

    fn cancel_key(&mut self, key: Key) {
        let value = self.model_remove(key).or_else(|| self.expired.remove(&key));
        assert_eq!(self.backend.cancel(key), value.map(V::from_seed));
    }

    fn set(&mut self) {
        let old = (self.rng.u8(..4) > 0).then(|| self.random_key());
        let deadline = (self.rng.u8(..4) > 0).then(|| self.random_time());
        let (mut key, new_value) = (old, self.rng.u64(..));
        self.backend
            .set(&mut key, deadline.map(|nanos| self.at(nanos)), || V::from_seed(new_value));
        let kept = old.and_then(|old| self.model_remove(old));
        let Some(deadline) = deadline else {
            self.expired.retain(|&expired, _| Some(expired) != old);
            return assert_eq!(key, None);
        };
        assert_eq!(key == old, kept.is_some());
        self.keys.push(key.unwrap());
        self.model_insert(key.unwrap(), deadline, kept.unwrap_or(new_value));
    }

    /// Pops up to `max_count` timers from each shard. Asserts that timers in `expired` come first,
    /// and the rest in deadline order.
    fn poll(&mut self, now: u64, max_count: usize) {
        self.now = self.now.max(now);
        self.polled_tick = self.now / self.tick;
        for shard in 0..self.backend.shard_count() {
            for _ in 0..max_count {
                let mut due = self.due.keys().take_while(|(tick, _)| *tick <= self.polled_tick);
                let first =
                    due.find(|(_, key)| key.shard().index() == shard).map(|(tick, _)| *tick);
                let fired = self.backend.pop_from(shard, self.at(now));
                let deadline = first.map(|tick| self.at(tick * self.tick));
                let Some(timer) = fired else {
                    assert_eq!(first, None);
                    assert!(self.expired.keys().all(|key| key.shard().index() != shard));
                    break;
                };
                let value = self.expired.remove(&timer.key).or_else(|| {
                    assert!(self.expired.keys().all(|key| key.shard().index() != shard));
                    assert!(self.delivered.insert(shard, timer.deadline) <= Some(timer.deadline));
                    assert_eq!(Some(timer.deadline), deadline);
                    assert_eq!(self.ticks.get(&timer.key).copied(), first);
                    self.model_remove(timer.key)
                });
                assert_eq!(Some(timer.value), value.map(V::from_seed));
                assert!(timer.deadline <= self.at(self.now));
            }
        }
    }

    /// Advances by `next_timeout` and polls. Asserts that the timeout passes no timer's tick.
    fn sleep(&mut self) {
        let wait = self.backend.next_timeout(self.at(self.now)).map(|wait| wait.as_nanos() as u64);
        if let Some(((tick, _), _)) = self.due.first_key_value() {
            assert!(wait.unwrap() <= (tick * self.tick).saturating_sub(self.now));
        }
        assert!(self.expired.is_empty() || wait == Some(0));
        self.poll(self.now + wait.unwrap_or(0), usize::MAX);
    }

    fn step(&mut self) {
        match self.rng.u8(..100) {
            0..32 => self.schedule(),
            32..50 => self.reset(),
            50..56 => self.set(),
            56..62 => S::run_backend_specific_step(self),
            62..75 => self.cancel(),
            75..90 => self.sleep(),
            90..99 => {
                let near =
                    self.now.saturating_add_signed(self.rng.i64(-2..300) * self.tick as i64 / 2);
                let max_count = self.rng.usize(1..8);
                self.poll(near, max_count);
            }
            _ => {
                let far = self.random_time();
                self.poll(far, usize::MAX);
            }
        }
        assert_eq!(self.backend.len(), self.due.len() + self.expired.len());
    }

    fn finish(&mut self) {
        let last = self.due.last_key_value().map_or(0, |((tick, _), _)| *tick);
        self.poll(last * self.tick, usize::MAX);
        assert_eq!(self.backend.len(), 0);
    }
}

/// Adds the random calls that are specific to one backend.
trait ModelBackend<V>: TimerBackend<V> {
    fn run_backend_specific_step(run: &mut ModelRun<Self, V>);
}

impl<V: TestValue> ModelBackend<V> for WheelBackend<V> {
    fn run_backend_specific_step(run: &mut ModelRun<Self, V>) {
        let (key, new_value) = (run.random_key(), run.rng.u64(..));
        let value =
            run.ticks.get(&key).map(|&tick| run.due.insert((tick, key), new_value).unwrap());
        let wheel = &mut run.backend.wheel;
        assert_eq!(wheel.get(key), value.map(V::from_seed).as_ref());
        assert!(wheel.get(key).is_none_or(|value| std::ptr::from_ref(value).is_aligned()));
        assert_eq!(
            wheel.get_mut(key).map(|value| *value = V::from_seed(new_value)).is_some(),
            value.is_some()
        );

        // Calls that visit the whole wheel get rarer as it grows. `clear` and `drain` are rarer
        // still.
        if run.rng.usize(..run.due.len() + 1) > 50 {
            return;
        }
        let start = run.at(0);
        let model_key =
            |deadline: Instant, key| ((deadline - start).as_nanos() as u64 / run.tick, key);
        let (wheel, due) = (&mut run.backend.wheel, &mut run.due);
        assert_eq!(wheel.iter().count(), due.len());
        assert!(wheel.iter().all(|t| *t.value == V::from_seed(due[&model_key(t.deadline, t.key)])));
        match run.rng.u8(..40) {
            0 => wheel.clear(),
            1 => {
                let drain = wheel.drain();
                assert_eq!(drain.len(), due.len());
                for timer in drain.take(run.rng.usize(..=2 * due.len())) {
                    let value = due.remove(&model_key(timer.deadline, timer.key));
                    assert_eq!(Some(timer.value), value.map(V::from_seed));
                }
            }
            _ => return,
        }
        run.due.clear();
        run.ticks.clear();
    }
}

impl<V: TestValue, const SHARDS: usize, const RING: usize> ModelBackend<V>
    for ShardedBackend<V, SHARDS, RING>
{
    fn run_backend_specific_step(run: &mut ModelRun<Self, V>) {
        if run.rng.bool() {
            let key = run.random_key();
            let value = run.model_remove(key);
            run.expired.extend(value.map(|value| (key, value)));
            return assert_eq!(run.backend.timers.expire(key), run.expired.contains_key(&key));
        }
        let keys = Vec::from_iter((0..run.rng.u8(..5)).map(|_| run.random_key()));
        // The clock itself stays at the start, so a delay is a deadline.
        let deadline = run.random_time();
        let mut moved = run.backend.timers.reset_many(&keys, Duration::from_nanos(deadline));
        for key in keys {
            if let Some(value) = run.model_remove(key) {
                run.model_insert(key, deadline, value);
                moved -= 1;
            }
        }
        assert_eq!(moved, 0);
    }
}

fn calls_agree_with_model<S: ModelBackend<u64>>() {
    for seed in 0..100 {
        let mut run = ModelRun::<S>::new(seed, seed as u32 / 4 % 5);
        run.schedule();
        (0..1500).for_each(|_| run.step());
        run.finish();
    }
}

/// Schedules enough timers to overfill buckets, and to allocate and release pages repeatedly.
fn calls_agree_through_spikes<S: ModelBackend<u64>>() {
    for seed in 0..4 {
        let mut run = ModelRun::<S>::new(seed, 2);
        for _ in 0..2 {
            (0..30_000).for_each(|_| run.schedule());
            (0..5000).for_each(|_| run.step());
            (0..30_000).for_each(|_| run.cancel());
            run.finish();
            run.poll(run.now + 3_000_000_000, 1);
            (0..20).for_each(|_| run.sleep());
        }
    }
}

/// Reuses a few slots until the low bits of their generations wrap several times.
fn calls_agree_across_generation_wraparound<S: ModelBackend<u64>>() {
    let mut run = ModelRun::<S>::new(0, 1);
    for round in 0..120_000 {
        run.schedule();
        let newest = *run.keys.last().unwrap();
        let older = run.keys[run.keys.len().saturating_sub(1 + (1 << 14))..][0];
        run.cancel_key(older);
        run.cancel_key(newest);
        if round % 5000 == 0 {
            run.sleep();
        }
    }
    run.keys.sort();
    assert!(run.keys.array_windows().all(|[one, next]| one != next));
}

/// Crosses into a second page, and ends with timers pending.
fn check_value_type<S: ModelBackend<V>, V: TestValue>() {
    let mut run = ModelRun::<S, V>::new(0, 2);
    (0..SLOTS_PER_PAGE + 100).for_each(|_| run.schedule());
    (0..1000).for_each(|_| run.step());
    run.finish();
    run.poll(run.now + 3_000_000_000, 1);
    (0..300).for_each(|_| run.schedule());
    (0..50).for_each(|_| run.cancel());
}

fn schedule_stores_zero_sized_values<S: ModelBackend<()>>() {
    check_value_type::<S, _>();
}

fn schedule_stores_large_values<S: ModelBackend<LargeValue>>() {
    check_value_type::<S, _>();
}

fn schedule_stores_cache_line_aligned_values<S: ModelBackend<CacheLineAligned>>() {
    check_value_type::<S, _>();
}

fn schedule_stores_values_aligned_beyond_os_page<S: ModelBackend<PageAligned>>() {
    check_value_type::<S, _>();
}

fn drop_runs_once_per_value<S: ModelBackend<LiveCounted>>() {
    check_value_type::<S, _>();
    assert_eq!(LiveCounted::live_count(), 0);
}

test_each_backend!(
    calls_agree_with_model,
    calls_agree_through_spikes,
    calls_agree_across_generation_wraparound
);
test_each_backend!(@ three_shards: super::ShardedBackend<_, 3, 1>;
    calls_agree_with_model calls_agree_through_spikes calls_agree_across_generation_wraparound
);
test_each_backend!(@ wheel_value_layouts: super::WheelBackend<_>;
    schedule_stores_zero_sized_values schedule_stores_large_values drop_runs_once_per_value
    schedule_stores_cache_line_aligned_values schedule_stores_values_aligned_beyond_os_page
);
test_each_backend!(@ timers_value_layouts: super::ShardedBackend<_>;
    schedule_stores_zero_sized_values schedule_stores_large_values drop_runs_once_per_value
    schedule_stores_cache_line_aligned_values schedule_stores_values_aligned_beyond_os_page
);
