//! Methods specific to `Wheel`. `tests/contract` covers the behaviour that it shares with `Timers`.

#[path = "../support/mod.rs"]
mod support;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use shardwheel::Key;

use support::values::Counter;
use support::{HOUR, SLOTS_PER_PAGE, TimerBackend, WheelBackend, ms};

#[test]
fn expire_fires_immediately_and_allows_cancel_but_not_reset() {
    let mut backend = WheelBackend::new();
    let [fired, cancelled] = [1, 2].map(|value| backend.schedule_at_offset(HOUR, value));
    assert_eq!(backend.poll(ms(7)), []);
    assert!(backend.wheel.expire(fired) && backend.wheel.expire(cancelled));
    assert!(!backend.reset_at(fired, backend.at(HOUR)));
    assert_eq!(backend.cancel(cancelled), Some(2));

    let next = backend.schedule_at_offset(ms(50), 3);
    assert!(
        backend.reset_at(next, backend.at(ms(20))),
        "a reused slot must not stay marked as expired"
    );
    assert_eq!(backend.run_event_loop(ms(7), 2 * HOUR).fired, [(ms(7), 1), (ms(20), 3)]);
    assert!(!backend.wheel.expire(fired));
}

#[test]
fn expire_is_delivered_ahead_of_mass_expiry() {
    let mut backend = WheelBackend::new();
    let keys = Vec::from_iter((0..10_000).map(|n| backend.schedule_at_offset(ms(10 + n % 2), n)));
    let distant = backend.schedule_at_offset(HOUR, u64::MAX);
    let now = backend.at(ms(20));
    let first = backend.wheel.pop_expired(now).unwrap().key;
    for key in [distant, keys[5000], keys[5001]].into_iter().filter(|&key| key != first) {
        assert!(backend.wheel.expire(key));
        assert_eq!(backend.wheel.pop_expired(now).unwrap().key, key);
    }
}

#[test]
fn expire_retain_and_the_iterators_agree_with_a_map() {
    for seed in 0..20 {
        let (mut rng, mut backend) = (Rng::with_seed(seed), WheelBackend::new());
        // Each entry is `(value, deadline, whether expire was called)`.
        let mut model = BTreeMap::<Key, (u64, u64, bool)>::new();
        let (mut keys, mut now) = (vec![Key::from_bits(0)], 0);
        for value in 0..3000 {
            let key = keys[keys.len() - 1 - rng.usize(..keys.len().min(200))];
            let deadline = now + 1 + (rng.u64(..1 << 20) >> rng.u32(..20));
            backend.wheel.prefetch(key);
            match rng.u8(..40) {
                0..20 => {
                    keys.push(backend.schedule_at_offset(ms(deadline), value));
                    model.insert(keys[keys.len() - 1], (value, deadline, false));
                }
                20..25 => {
                    let is_pending = model.get_mut(&key).map(|timer| timer.2 = true).is_some();
                    assert_eq!(backend.wheel.expire(key), is_pending, "seed {seed}");
                }
                25..32 => {
                    let movable = model.get_mut(&key).filter(|timer| !timer.2);
                    let moved = movable.map(|timer| timer.1 = deadline).is_some();
                    assert_eq!(backend.reset_at(key, backend.at(ms(deadline))), moved);
                }
                32 => {
                    let keep = |value: &mut u64| {
                        *value += 1;
                        !value.is_multiple_of(13)
                    };
                    backend.wheel.retain(|timer| keep(timer.value));
                    model.retain(|_, timer| keep(&mut timer.0));
                }
                _ => {
                    now += rng.u64(..300);
                    for timer in backend.pop_all(backend.at(ms(now))) {
                        let (value, deadline, expired) = model.remove(&timer.key).unwrap();
                        assert!(value == timer.value && (expired || deadline <= now));
                    }
                    assert!(model.values().all(|timer| !timer.2 && timer.1 > now), "seed {seed}");
                }
            }
        }
        let expected = BTreeMap::from_iter(model.iter().map(|(&key, timer)| (key, timer.0)));
        assert_eq!(backend.wheel.iter().len(), expected.len());
        let borrowed = (&backend.wheel).into_iter().map(|timer| (timer.key, *timer.value));
        assert_eq!(BTreeMap::from_iter(borrowed), expected, "seed {seed}");
        let owned = backend.wheel.into_iter().map(|timer| (timer.key, timer.value));
        assert_eq!(BTreeMap::from_iter(owned), expected, "seed {seed}");
    }
}

#[test]
fn into_iter_drops_remainder_once() {
    let (mut backend, drops) = (WheelBackend::new(), Counter::default());
    (0..2 * SLOTS_PER_PAGE)
        .for_each(|_| _ = backend.schedule_at_offset(HOUR, drops.count_on_drop()));
    let mut timers = backend.wheel.into_iter();
    timers.nth(99);
    assert_eq!((drops.get(), timers.len()), (100, 2 * SLOTS_PER_PAGE - 100));
    drop(timers);
    assert_eq!(drops.get(), 2 * SLOTS_PER_PAGE);
}

#[test]
fn retain_panic_loses_no_other_timer() {
    let (mut backend, drops) = (WheelBackend::new(), Counter::default());
    for value in [drops.count_on_drop(), drops.panic_on_drop(), drops.count_on_drop()] {
        backend.schedule_at_offset(ms(5), value);
    }
    assert!(catch_unwind(AssertUnwindSafe(|| backend.wheel.retain(|_| false))).is_err());
    assert_eq!((drops.get(), backend.len()), (2, 1));
    assert_eq!(backend.poll(ms(5)).len(), 1);
}
