//! Random calls, checked against a `BTreeMap` model.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::hash::Hash;
use std::time::Duration;
use std::{iter, mem};

use fastrand::Rng;
use shardwheel::{Builder, Reason};

use crate::support::{micros, ms};
use crate::{CollidingKey, Fixture};

struct Expected {
    value: u64,
    timeout: Duration,
    /// Counted from the start. Reads compare it exactly, and delivery rounds it up to a tick.
    deadline: Duration,
}

struct Model<K> {
    /// Includes entries that are past their deadline and undelivered.
    entries: BTreeMap<K, Expected>,
    /// Entries whose key is free, and which await delivery.
    evicted: Vec<(K, u64)>,
    now: Duration,
    max_timers: usize,
    is_strict: bool,
}

impl<K: Ord + Clone> Model<K> {
    fn len(&self) -> usize {
        self.entries.len() + self.evicted.len()
    }

    fn get_live(&mut self, key: &K) -> Option<&mut Expected> {
        self.entries.get_mut(key).filter(|entry| entry.deadline > self.now)
    }

    fn get_value(&mut self, key: &K) -> Option<u64> {
        self.get_live(key).map(|entry| entry.value)
    }

    fn touch(&mut self, key: &K, timeout: Option<Duration>) -> bool {
        let entry = self.entries.get_mut(key);
        let Some(entry) = entry.filter(|entry| !self.is_strict || entry.deadline > self.now) else {
            return false;
        };
        entry.timeout = timeout.unwrap_or(entry.timeout);
        entry.deadline = self.now + entry.timeout;
        true
    }

    fn evict(&mut self, key: &K) {
        self.evicted.extend(self.entries.remove_entry(key).map(|(key, old)| (key, old.value)));
    }

    /// Returns the live value if there is one, and inserts `value` otherwise.
    fn insert_if_absent(
        &mut self,
        key: &K,
        timeout: Duration,
        value: u64,
    ) -> Result<Option<u64>, Reason> {
        if let Some(old_value) = self.get_value(key) {
            return Ok(Some(old_value));
        }
        self.evict(key);
        if self.len() == self.max_timers {
            return Err(Reason::Full);
        }
        self.entries.insert(key.clone(), Expected { value, timeout, deadline: self.now + timeout });
        Ok(None)
    }

    fn remove_if(&mut self, key: &K, predicate: impl FnOnce(&u64) -> bool) -> Option<u64> {
        let Some(value) = self.get_value(key) else {
            self.evict(key);
            return None;
        };
        predicate(&value).then(|| self.entries.remove(key).unwrap().value)
    }

    fn pop_expired(&mut self, is_in_shard: impl Fn(&K) -> bool) -> Vec<(K, u64)> {
        let now = self.now;
        let due = self
            .entries
            .extract_if(.., |key, entry| is_in_shard(key) && round_up(entry.deadline) <= now);
        let evicted = self.evicted.extract_if(.., |(key, _)| is_in_shard(key));
        sorted(due.map(|(key, entry)| (key, entry.value)).chain(evicted))
    }
}

fn round_up(time: Duration) -> Duration {
    ms(time.as_nanos().div_ceil(1_000_000) as u64)
}

fn check_against_model<K>(seed: u64, key_count: u64, is_strict: bool)
where
    K: From<u64> + Hash + Ord + Clone + Debug + Send + Sync + 'static,
{
    println!("seed {seed}, key_count {key_count}, is_strict {is_strict}");
    let mut rng = Rng::with_seed(seed);
    let max_timers = [key_count as usize / 2, key_count as usize * 2, 10_000][rng.usize(..3)];
    let builder = Builder::new().shards(rng.usize(1..4)).ring_capacity(rng.usize(1..64));
    let mut fixture =
        Fixture::<K, u64>::with_builder(builder.max_timers(max_timers).forgive_stalls(!is_strict));
    let (map, start) = (fixture.map.clone(), fixture.map.now());
    let (entries, evicted, now) = Default::default();
    let mut model = Model { entries, evicted, now, max_timers, is_strict };
    let is_even = |value: &u64| value.is_multiple_of(2);

    for value in 0..5_000 {
        let key = K::from(rng.u64(..key_count));
        // Multiples of 250 µs make calls land exactly on deadlines, both on and between ticks.
        let timeout = micros(250 * (1 + (rng.u64(..key_count * 16) >> rng.u32(..4))));
        match rng.u32(..24) {
            0..=2 => {
                let expected = model.insert_if_absent(&key, timeout, value);
                if let Some(entry) = model.get_live(&key) {
                    entry.value = value;
                    model.touch(&key, Some(timeout));
                }
                let actual = map.insert(key.clone(), timeout, value);
                assert_eq!(
                    actual.map_err(|error| (error.reason(), error.into_inner())),
                    expected.map_err(|reason| (reason, (key, value)))
                );
            }
            3 => {
                let expected =
                    model.insert_if_absent(&key, timeout, value).map(|old| old.is_none());
                let actual = map.insert_if_absent(key, timeout, value);
                assert_eq!(actual.map_err(|error| error.reason()), expected);
            }
            4 => {
                let expected = model.insert_if_absent(&key, timeout, value);
                let actual = map.get_or_insert_with(key, timeout, || value);
                assert_eq!(
                    actual.map_err(|error| error.reason()),
                    expected.map(|old| old.unwrap_or(value))
                );
            }
            5 => {
                let expected = if model.touch(&key, None) {
                    Ok(false)
                } else {
                    model.insert_if_absent(&key, timeout, value).map(|_| true)
                };
                let actual = map.touch_or_insert_with(key, timeout, || value);
                assert_eq!(actual.map_err(|error| error.reason()), expected);
            }
            6 => assert_eq!(map.touch(&key), model.touch(&key, None)),
            7 => {
                let count = rng.usize(..80) >> rng.u32(..6);
                let batch: Vec<K> = (0..count).map(|_| rng.u64(..key_count).into()).collect();
                let expected = batch.iter().filter(|key| model.touch(key, None)).count();
                assert_eq!(map.touch_many(&batch), expected);
            }
            8 => assert_eq!(map.set_timeout(&key, timeout), model.touch(&key, Some(timeout))),
            9 => {
                let expected = model.get_value(&key).filter(|_| model.touch(&key, None));
                assert_eq!(map.touch_and_get(&key), expected);
            }
            10 => {
                let is_accepted = model.get_value(&key).filter(is_even).is_some();
                assert_eq!(map.touch_if(&key, is_even), is_accepted && model.touch(&key, None));
            }
            11 => {
                let replace = |old_value: &mut u64| mem::replace(old_value, value);
                let expected = model.get_live(&key).map(|entry| replace(&mut entry.value));
                assert_eq!(map.update(&key, replace), expected);
            }
            12 => assert_eq!(map.remove(&key), model.remove_if(&key, |_| true)),
            13 => assert_eq!(map.remove_if(&key, is_even), model.remove_if(&key, is_even)),
            14 => {
                assert_eq!(map.expire(&key), model.get_value(&key).is_some());
                model.evict(&key);
            }
            15 | 16 => {
                assert_eq!(map.get(&key), model.get_value(&key));
                assert_eq!(map.contains_key(&key), model.get_value(&key).is_some());
                let deadline = model.get_live(&key).map(|entry| start + round_up(entry.deadline));
                assert_eq!(map.deadline(&key), deadline);
            }
            17 if rng.u8(..8) == 0 => {
                let live = model.entries.iter().filter(|(_, entry)| entry.deadline > model.now);
                let expected = sorted(live.map(|(key, entry)| (key.clone(), entry.value)));
                assert_eq!(sorted(map.iter()), expected);
            }
            17..=20 => {
                let step = micros(250 * rng.u64(..8));
                fixture.clock.advance(step);
                model.now += step;
            }
            _ => {
                // Shard 0 lags: it skips seven polls in eight.
                for shard in &mut fixture.shards[usize::from(rng.u8(..8) != 0)..] {
                    let expected = model.pop_expired(|key| map.shard_of(key) == shard.id());
                    assert_eq!(sorted(iter::from_fn(|| shard.pop_expired(map.now()))), expected);
                }
            }
        }
        assert_eq!(map.len(), model.len());
    }

    let entries = model.entries.into_iter().map(|(key, entry)| (key, entry.value));
    let returned = fixture.shards.into_iter().flat_map(|shard| shard.shutdown());
    assert_eq!(sorted(returned), sorted(entries.chain(model.evicted)));
}

fn sorted<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items: Vec<T> = items.into_iter().collect();
    items.sort();
    items
}

#[test]
fn calls_agree_with_the_model() {
    (0..24).for_each(|seed| check_against_model::<u64>(seed, 2 << (seed % 8), false));
}

#[test]
fn calls_agree_with_the_model_when_deferral_is_disabled() {
    (0..24).for_each(|seed| check_against_model::<u64>(seed, 2 << (seed % 8), true));
}

#[test]
fn calls_agree_with_the_model_when_hashes_collide() {
    (0..12).for_each(|seed| check_against_model::<CollidingKey>(seed, 4 << (seed % 3), seed < 6));
}
