//! How a `Route` selects a shard.

use shardwheel::{Reason, Route, Timers};

use super::manual_clock_builder;
use crate::support::ms;

const IDS_PER_SHARD: usize = 1000;

/// Asserts that each shard's count is within 20% of `IDS_PER_SHARD`. For a random hash, that is
/// over six standard deviations.
#[track_caller]
fn assert_even(timers: &Timers<()>, label: &str, route: impl Fn(u64) -> Route) {
    let mut counts = vec![0_usize; timers.shards().len()];
    for n in 0..counts.len() * IDS_PER_SHARD {
        counts[timers.shard_of(route(n as u64)).index()] += 1;
    }
    let even = counts.iter().all(|count| count.abs_diff(IDS_PER_SHARD) < IDS_PER_SHARD / 5);
    assert!(even, "{label}: {counts:?}");
}

#[test]
fn route_spreads_sequential_and_strided_ids_evenly() {
    let powers = (0..48).flat_map(|bits| [1 << bits, (1 << bits) + 1, (2 << bits) - 1, 3 << bits]);
    let decimal = (1..14).map(|digits| 10_u64.pow(digits));
    // Fibonacci numbers are the worst case for a hash that multiplies by the golden ratio.
    let fibonacci = std::iter::successors(Some((1, 2)), |&(a, b)| Some((b, a + b))).take(68);
    let strides = (1..100).chain(powers).chain(decimal).chain(fibonacci.map(|(n, _)| n));
    let strides = Vec::from_iter(strides);
    for shards in [2, 3, 8, 48] {
        let (timers, _shards) = manual_clock_builder(shards).0.build().unwrap();
        for stride in &strides {
            assert_even(&timers, &format!("stride {stride}"), |n| n.wrapping_mul(*stride).into());
        }
    }
}

#[test]
fn route_spreads_hashed_names_evenly() {
    let (timers, _shards) = manual_clock_builder(5).0.build().unwrap();
    assert_even(&timers, "names", |n| Route::hash(format!("sensor-{n}").as_str()));
}

#[test]
fn route_selects_shard_that_fires_timer() {
    let (timers, mut shards) = manual_clock_builder(5).0.build().unwrap();
    assert!(timers.shards().eq(shards.iter().map(|shard| shard.id())));
    assert!(timers.shards().map(|shard| shard.index()).eq(0..5));
    let routes = (0..50).map(Route::from).chain(timers.shards().map(Route::from));
    for (route, now) in routes.zip((1..).map(|n| timers.now() + ms(n))) {
        let key = timers.schedule_at(route, now, ()).unwrap();
        assert_eq!(key.shard(), timers.shard_of(route));
        assert_eq!(shards[key.shard().index()].pop_expired(now).unwrap().key, key);
    }
    assert!(timers.shards().all(|shard| timers.shard_of(shard) == shard));
}

#[test]
fn route_to_nonexistent_shard_is_rejected() {
    let (larger, _shards) = manual_clock_builder(3).0.build::<()>().unwrap();
    let (timers, _shards) = manual_clock_builder(2).0.build().unwrap();
    let refusal = timers.schedule(larger.shards().last().unwrap(), ms(1), 7).unwrap_err();
    assert_eq!((refusal.reason(), refusal.into_inner()), (Reason::NoSuchShard, 7));
}

#[test]
fn route_from_any_string_type_equals_its_hash() {
    let (timers, _shards) = manual_clock_builder(64).0.build::<()>().unwrap();
    for name in (0..20).map(|n| format!("sensor-{n}")) {
        let shard = timers.shard_of(Route::hash(&name));
        let by_reference = [timers.shard_of(name.as_str()), timers.shard_of(&name)];
        assert_eq!((by_reference, timers.shard_of(name)), ([shard; 2], shard));
    }
}
