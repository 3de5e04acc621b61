//! Which calls find an entry that is past its deadline and still undelivered.

use std::time::Duration;

use shardwheel::Builder;
use shardwheel::map::TimerMap;

use crate::Fixture;
use crate::support::{HOUR, micros, ms, secs};

/// A map whose key 1 has the value `"old"`, and has just reached its deadline.
fn build_overdue_map(builder: Builder) -> Fixture<u32, &'static str> {
    let fixture = Fixture::with_builder(builder.shards(1));
    fixture.map.insert(1, ms(100), "old").unwrap();
    fixture.clock.advance(ms(100) - micros(1));
    assert_eq!(fixture.map.get(&1), Some("old"));
    fixture.clock.advance(micros(1));
    fixture
}

#[test]
fn get_and_other_reads_find_nothing_at_deadline() {
    let mut fixture = build_overdue_map(Builder::new());
    let map = &fixture.map;
    assert_eq!((map.get(&1), map.touch_and_get(&1), map.deadline(&1)), (None, None, None));
    assert_eq!((map.update(&1, |_| ()), map.iter().count()), (None, 0));
    assert!(!map.contains_key(&1) && !map.touch_if(&1, |_| true));
    assert_eq!(fixture.advance_and_pop(Duration::ZERO), [(1, "old")]);
}

#[cfg(feature = "tokio")]
#[test]
fn get_finds_nothing_after_the_deadline_while_a_tokio_worker_is_blocked() {
    use std::sync::mpsc;

    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(1).enable_all().build().unwrap();
    let engine = runtime.block_on(async { TimerMap::spawn(Builder::new(), |_, _, _| ()).unwrap() });
    let ((report_blocked, blocked), (_unblock, unblocked)) =
        (mpsc::channel(), mpsc::channel::<()>());
    runtime.spawn(async move {
        report_blocked.send(()).unwrap();
        _ = unblocked.recv();
    });
    blocked.recv().unwrap();
    engine.map().insert(1, ms(100), "old").unwrap();
    std::thread::sleep(ms(150));
    assert_eq!((engine.map().get(&1), engine.map().len()), (None, 1));
}

#[test]
fn touch_fails_at_the_deadline_when_deferral_is_disabled() {
    for builder in [Builder::new().forgive_stalls(false), Builder::new().max_hold(Duration::ZERO)] {
        let mut fixture = build_overdue_map(builder);
        let _reader = fixture.map.reader();
        assert!(!fixture.map.touch(&1) && !fixture.map.set_timeout(&1, HOUR));
        assert_eq!(fixture.map.touch_many(&[1]), 0);
        assert_eq!(fixture.map.touch_or_insert_with(1, HOUR, || "new"), Ok(true));
        assert_eq!(fixture.advance_and_pop(Duration::ZERO), [(1, "old")]);
    }
}

#[test]
fn touch_never_rescues_an_entry_after_another_caller_acquired_its_key() {
    let acquisitions: [fn(&TimerMap<u32, &'static str>); 3] = [
        |map| assert_eq!(map.insert(1, HOUR, "new"), Ok(None)),
        |map| assert_eq!(map.insert_if_absent(1, HOUR, "new"), Ok(true)),
        |map| assert_eq!(map.get_or_insert_with(1, HOUR, || "new"), Ok("new")),
    ];
    for acquire in acquisitions {
        let mut fixture = Fixture::new();
        let _reader = fixture.map.reader();
        fixture.map.insert(1, ms(100), "old").unwrap();
        assert_eq!(fixture.advance_and_pop(secs(1)), [], "the stalled reader defers the expiry");
        acquire(&fixture.map);
        assert!(fixture.map.touch(&1));
        assert_eq!(fixture.map.remove(&1), Some("new"));
        assert!(!fixture.map.touch(&1) && !fixture.map.set_timeout(&1, HOUR));
        assert_eq!(fixture.advance_and_pop(Duration::ZERO), [(1, "old")]);
    }
}
