//! `Builder` settings at and beyond their limits, and the error messages.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use shardwheel::{Builder, Wheel};

use super::manual_clock_builder;
use crate::support::{micros, ms, secs};

const NANO: Duration = Duration::from_nanos(1);

#[test]
fn build_error_names_invalid_setting() {
    let new = Builder::new;
    let cases = [
        (new().shards(0), "shards must be from 1 to 1024, not 0"),
        (new().shards(1025), "shards"),
        (new().shards(1_000_000), "shards"),
        (new().shards(usize::MAX), "shards"),
        (new().tick(Duration::ZERO), "tick must be from 10µs to 60s, not 0ns"),
        (new().tick(micros(10) - NANO), "tick"),
        (new().tick(secs(60) + NANO), "tick"),
        (new().tick(Duration::MAX), "tick"),
        (new().ring_capacity(0), "ring_capacity must be from 1 to 16777216, not 0"),
        (new().ring_capacity((1 << 24) + 1), "ring_capacity"),
        (new().ring_capacity(usize::MAX), "ring_capacity"),
        (new().max_timers(0), "max_timers"),
    ];
    for (builder, message) in cases {
        let built = builder.clone().build::<()>().unwrap_err();
        let spawned = io::Error::from(builder.spawn::<(), _>(|_, _| ()).unwrap_err());
        assert!(built.to_string().starts_with(message), "{built}");
        assert_eq!(spawned.to_string(), built.to_string());
        assert_eq!(spawned.kind(), ErrorKind::InvalidInput);
    }
    let error = Wheel::<()>::with_tick(Instant::now(), Duration::ZERO).unwrap_err();
    assert!(error.to_string().starts_with("tick"), "{error}");
}

#[test]
fn build_accepts_extreme_settings() {
    let new = |shards| manual_clock_builder(shards).0;
    let extremes = [
        new(1024).ring_capacity(1).max_timers(1),
        new(1).ring_capacity(1 << 24).max_timers(usize::MAX),
        new(1).ring_capacity(3).tick(micros(10)),
        new(1).tick(secs(60)),
    ];
    for builder in extremes {
        let (timers, mut shards) = builder.build().unwrap();
        let last = shards.last_mut().unwrap();
        let key = timers.schedule(last.id(), secs(60), ()).unwrap();
        assert!(last.pop_expired(timers.now() + secs(60) - NANO).is_none());
        assert_eq!(last.pop_expired(timers.now() + secs(60)).unwrap().key, key);
    }
}

#[test]
fn schedule_error_converts_to_io_error_for_any_value_type() {
    struct NotDebug;
    let (timers, _shards) = manual_clock_builder(1).0.max_timers(1).build().unwrap();
    let refusal = || timers.schedule(7, ms(1), NotDebug).unwrap_err();
    timers.schedule(7, ms(1), NotDebug).unwrap();
    assert_eq!(format!("{:?}", refusal()), "ScheduleError { reason: Full, .. }");
    assert_eq!(refusal().to_string(), "the timer engine is full");
    assert_eq!(io::Error::from(refusal()).kind(), ErrorKind::QuotaExceeded);
    timers.stop();
    assert_eq!(io::Error::from(refusal()).to_string(), "the timer engine has stopped");
}

#[test]
fn debug_format_does_not_require_debug_value() {
    struct NotDebug;
    let (builder, clock) = manual_clock_builder(2);
    let (_, shards) = builder.clone().build::<NotDebug>().unwrap();
    let engine = builder.spawn::<NotDebug, _>(|_, _| ()).unwrap();
    let wheel = Wheel::<NotDebug>::new(clock.now());
    assert_eq!(
        format!("{engine:?} {:?} {wheel:?} {clock:?}", shards[1]),
        "Engine(Timers { len: 0, shards: 2, tick: 1ms, .. }) Shard(1) \
         Wheel { len: 0, tick: 1ms, .. } ManualClock(0ns)"
    );
}

#[test]
fn build_error_names_invalid_cores_and_thread_name() {
    let error = |builder: Builder| builder.build::<()>().unwrap_err().to_string();
    assert_eq!(error(Builder::new().cores([0, 5000])), "cores must have ids below 1024, not 5000");
    assert_eq!(error(Builder::new().cores([])), "shards must be from 1 to 1024, not 0");
    assert_eq!(error(Builder::new().cores(0..)), "shards must be from 1 to 1024, not 1025");
    assert!(error(Builder::new().thread_name("a\0b")).starts_with("thread_name "));
}

#[test]
fn catch_unwind_accepts_handles_and_types_need_no_bounds() {
    #[expect(dead_code)]
    struct Server<T>(shardwheel::Engine<T>, shardwheel::Shard<T>, shardwheel::Timers<T>);

    let (timers, _shards) = Builder::new().build::<std::cell::Cell<u8>>().unwrap();
    assert_eq!(std::panic::catch_unwind(|| timers.len()).ok(), Some(0));
}
