//! Plain threads that read heartbeats, and fall behind.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use shardwheel::Liveness::{Dead, Ping};
use shardwheel::{Builder, Policy};

use crate::support::{HOUR, micros, ms, secs, wait_until};
use crate::{Fixture, PING_30_DEAD_60, PeerGroup, TEST_TIMEOUT, spawn};

const ONE_SECOND: Policy = Policy::dead_after(secs(1));

#[test]
fn stall_of_reader_thread_expires_only_silent_peer() {
    let (engine, events) = spawn(Builder::new().shards(2), PeerGroup::POLICY);
    let (beats, (sender, messages)) = (engine.heartbeats(), mpsc::channel());
    let mut reader = beats.reader();
    let peers = PeerGroup::new(beats);
    thread::scope(|scope| {
        scope.spawn(move || {
            thread::sleep(2 * PeerGroup::TIMEOUT);
            while let Ok(watch) = reader.wait(|| messages.recv()) {
                beats.beat(watch);
            }
        });
        peers.send_until_silent_peer_expires(&events, move |watch| sender.send(watch).unwrap());
    });
}

#[test]
fn wait_in_progress_defers_no_expiry() {
    let mut fixture = Fixture::new(ONE_SECOND);
    let (mut reader, watch) = (fixture.beats.reader(), fixture.beats.watch(7).unwrap());
    reader.wait(|| fixture.assert_event_after(secs(1), Dead { id: 7, watch }));
    assert_eq!(fixture.beats.stats().stalls(), 0);
}

#[test]
fn stall_of_a_reader_defers_for_eight_times_its_length_up_to_the_timeout() {
    for (stall, recovery) in [(ms(50), ms(400)), (secs(20), secs(1))] {
        let mut fixture = Fixture::new(ONE_SECOND);
        let (mut reader, watch) = (fixture.beats.reader(), fixture.beats.watch(7).unwrap());
        assert_eq!(reader.wait(|| fixture.advance(ms(999))), []);
        assert_eq!(fixture.advance(stall), []);
        reader.wait(|| fixture.assert_event_after(recovery, Dead { id: 7, watch }));
    }
}

#[test]
fn max_hold_covers_the_stall_and_its_recovery_together() {
    let mut fixture = Fixture::with_builder(Builder::new().max_hold(ms(1500)), ONE_SECOND);
    let (mut reader, watch) = (fixture.beats.reader(), fixture.beats.watch(7).unwrap());
    assert_eq!(fixture.advance(secs(2)), []);
    reader.wait(|| fixture.assert_event_after(ms(500), Dead { id: 7, watch }));
}

#[test]
fn deferral_is_done_in_batches_and_its_memory_follows_the_watches() {
    const WATCH_COUNT: usize = 5000;
    let mut fixture =
        Fixture::with_builder(Builder::new().shards(1).max_hold(Duration::MAX), ONE_SECOND);
    let reader = fixture.beats.reader();
    let watches =
        Vec::from_iter((0..WATCH_COUNT as u64).map(|id| fixture.beats.watch(id).unwrap()));
    let bytes_before = fixture.beats.stats().bytes();
    assert_eq!(fixture.advance(secs(1)), []);
    assert_eq!(fixture.beats.stats().deferred(), 1024);
    assert_eq!(fixture.shards[0].next_timeout(fixture.clock.now()), Some(Duration::ZERO));

    // Each round leaves one stale entry for each watch.
    for _ in 0..20 {
        (0..30).for_each(|_| assert_eq!(fixture.advance(Duration::ZERO), []));
        assert!((WATCH_COUNT..=3 * WATCH_COUNT).contains(&fixture.beats.stats().deferred()));
        assert!(fixture.beats.stats().bytes() > bytes_before + 24 * WATCH_COUNT);
        assert_eq!(fixture.beats.beat_many(&watches), WATCH_COUNT);
        assert_eq!(fixture.advance(secs(1)), []);
    }
    drop(reader);
    let death_count: usize = (0..30).map(|_| fixture.advance(Duration::ZERO).len()).sum();
    assert_eq!((death_count, fixture.beats.stats().deferred()), (WATCH_COUNT, 0));
}

#[test]
fn wait_ratio_distinguishes_overloaded_reader_from_busy_reader() {
    for (wait, is_behind) in [(micros(1), true), (micros(100), false)] {
        let mut fixture = Fixture::new(ONE_SECOND);
        let mut reader = fixture.beats.reader();
        fixture.beats.watch(7).unwrap();
        let run_iteration =
            |_| [reader.wait(|| fixture.advance(wait)), fixture.advance(ms(1))].concat();
        assert_eq!((0..1000).flat_map(run_iteration).count(), usize::from(!is_behind));
    }
}

#[test]
fn deferral_follows_slowest_reader_until_it_is_dropped() {
    let mut fixture = Fixture::new(ONE_SECOND);
    let (mut quick, slow) = (fixture.beats.reader(), fixture.beats.reader());
    let watch = fixture.beats.watch(7).unwrap();
    quick.wait(|| {
        assert_eq!(fixture.advance(secs(5)), []);
        drop(slow);
        assert_eq!(fixture.advance(Duration::ZERO), [Dead { id: 7, watch }]);
    });
}

#[test]
fn deferral_happens_once_for_permanently_blocked_reader() {
    let cases = [
        (Builder::new(), secs(1), secs(30)),
        (Builder::new(), HOUR, HOUR),
        (Builder::new().max_hold(secs(2)), HOUR, secs(2)),
    ];
    for (builder, timeout, deferral) in cases {
        let mut fixture = Fixture::with_builder(builder, Policy::dead_after(timeout));
        let (mut reader, watch) = (fixture.beats.reader(), fixture.beats.watch(7).unwrap());
        assert_eq!(fixture.advance(timeout), []);
        fixture.assert_event_after(deferral, Dead { id: 7, watch });
        let watch = fixture.beats.watch(8).unwrap();
        fixture.assert_event_after(timeout, Dead { id: 8, watch });

        reader.wait(|| fixture.advance(secs(1)));
        fixture.beats.watch(9).unwrap();
        assert_eq!(
            fixture.advance(timeout),
            [],
            "a reader that has caught up must defer expiry again"
        );
    }
}

#[test]
fn deferral_of_short_timeout_is_not_extended_by_long_timeout() {
    let mut fixture = Fixture::with_builder(Builder::new().shards(1), Policy::dead_after(HOUR));
    let _blocked = fixture.beats.reader();
    fixture.beats.watch(1).unwrap();
    fixture.advance(HOUR);
    let _reader = fixture.beats.reader();
    let watch = fixture.beats.watch_with(2, 2, ONE_SECOND).unwrap();
    assert_eq!(fixture.advance(secs(1)), []);
    fixture.assert_event_after(secs(30), Dead { id: 2, watch });
}

#[test]
fn deferral_allows_beat_expire_unwatch_and_shutdown() {
    let builder = Builder::new().shards(1).max_hold(Duration::MAX);
    let mut fixture = Fixture::with_builder(builder, PING_30_DEAD_60);
    let _reader = fixture.beats.reader();
    let [refreshed, evicted, unwatched, remaining] =
        [0, 1, 2, 3].map(|id| fixture.beats.watch(id).unwrap());
    assert_eq!(fixture.advance(secs(30)).len(), 4, "pings must not be deferred");
    assert_eq!(fixture.advance(secs(30)), []);

    assert!(fixture.beats.expire(evicted));
    assert_eq!(fixture.advance(Duration::ZERO), [Dead { id: 1, watch: evicted }]);
    assert!(fixture.beats.beat(refreshed));
    fixture.assert_event_after(secs(30), Ping { id: 0, watch: refreshed });
    assert!(fixture.beats.unwatch(unwatched));
    let successor = fixture.beats.watch(4).unwrap();
    fixture.assert_event_after(secs(30), Ping { id: 4, watch: successor });

    assert!(fixture.beats.unwatch(refreshed) && fixture.beats.unwatch(successor));
    assert_eq!(fixture.shards.remove(0).shutdown(), [(3, remaining)]);
}

#[test]
fn expiry_ignores_readers_when_deferral_disabled() {
    let mut fixture = Fixture::with_builder(Builder::new().forgive_stalls(false), ONE_SECOND);
    let (_reader, watch) = (fixture.beats.reader(), fixture.beats.watch(7).unwrap());
    fixture.assert_event_after(secs(1), Dead { id: 7, watch });
}

#[test]
fn stats_report_deferred_expiry() {
    let mut fixture = Fixture::new(ONE_SECOND);
    let reader = fixture.beats.reader();
    fixture.beats.watch(7).unwrap();
    (0..1720).for_each(|_| assert_eq!(fixture.advance(ms(1)), []));
    let stats = fixture.beats.stats();
    assert_eq!((stats.stalls(), stats.held(), stats.overdue()), (1, ms(720), ms(720)));

    drop(reader);
    assert_eq!(fixture.advance(ms(1)).len(), 1);
    fixture.advance(Duration::ZERO);
    fixture.advance(secs(1));
    let stats = fixture.beats.stats();
    assert_eq!((stats.stalls(), stats.held(), stats.lateness().max()), (1, ms(721), ms(721)));
}

#[test]
fn deferral_lets_engine_thread_sleep_and_shows_in_stats() {
    let (engine, events) = spawn(Builder::new().shards(1), Policy::dead_after(ms(10)));
    let (beats, reader) = (engine.heartbeats(), engine.heartbeats().reader());
    beats.watch(7).unwrap();
    wait_until("stats().held() exceeds 400 ms", || beats.stats().held() > ms(400));
    for _ in 0..10 {
        assert!(beats.stats().overdue() > ms(400));
        thread::sleep(ms(1));
    }
    let stats = beats.stats();
    assert!(u128::from(stats.wakeups()) < 60 + stats.held().as_millis() / 5);
    drop(reader);
    events.recv_timeout(TEST_TIMEOUT).unwrap();
}
