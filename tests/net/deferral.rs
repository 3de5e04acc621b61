//! Which events an `IdleReaper` defers once its loop polls, and which it never defers.

use std::io;
use std::thread::sleep;
use std::time::{Duration, Instant};

use mio::{Events, Poll, Token};
use shardwheel::{Builder, IdleEvent, IdleReaper};

use crate::support::{HOUR, ms, secs};

fn poll_once(reaper: &mut IdleReaper) {
    let (mut poll, mut events) = (Poll::new().unwrap(), Events::with_capacity(8));
    reaper.poll(&mut poll, &mut events, Some(Duration::ZERO)).unwrap();
}

#[test]
fn pop_event_defers_idle_events_but_not_deadlines_or_evictions() {
    // `polled` reads the real clock, so the limits are far longer than any pause of this thread.
    let mut reaper = IdleReaper::new(secs(10)).with_write_limit(secs(5));
    let [silent, late, evicted] = [0, 1, 2].map(Token);
    let start = Instant::now();
    [silent, late, evicted].into_iter().for_each(|token| reaper.watch(token, start));
    reaper.set_deadline(late, Some(start + secs(15)));
    reaper.expire(evicted);
    // A failed poll returns no events, so the loop counts as behind.
    reaper.polled(start, &Err(io::ErrorKind::Interrupted.into()), &Events::with_capacity(8));

    let events = Vec::from_iter(std::iter::from_fn(|| reaper.pop_event(start + secs(25))));
    assert_eq!(events, [(evicted, IdleEvent::Expired), (late, IdleEvent::Deadline)]);
}

#[test]
fn touch_with_time_before_poll_expires_no_token() {
    let mut reaper = IdleReaper::new(ms(20));
    let [touched, new, limited] = [0, 1, 2].map(Token);
    let stale = Instant::now();
    [touched, limited].into_iter().for_each(|token| reaper.watch(token, stale));
    sleep(ms(50));
    poll_once(&mut reaper);
    reaper.touch(touched, stale);
    reaper.watch(new, stale);
    reaper.set_limit(limited, ms(10), stale);
    assert_eq!(reaper.pop_idle(Instant::now()), None);
}

/// The iteration is far shorter than the limit, and touches more tokens than fit in one batch.
#[test]
fn touch_counts_from_end_of_its_own_iteration() {
    let mut reaper = IdleReaper::new(HOUR);
    let (tokens, silent) = (Vec::from_iter((0..1000).map(Token)), Token(1000));
    tokens.iter().chain([&silent]).for_each(|&token| reaper.watch(token, Instant::now()));
    let silent_due = reaper.due_at(silent);
    poll_once(&mut reaper);
    let now = Instant::now();
    tokens.iter().for_each(|&token| assert!(reaper.touch(token, now)));
    sleep(ms(5));
    let read_at = Instant::now();
    reaper.next_timeout(now);

    let due = |reaper: &IdleReaper| Vec::from_iter(tokens.iter().map(|&n| reaper.due_at(n)));
    let after_iteration = due(&reaper);
    assert!(after_iteration.iter().all(|&due| due >= Some(read_at + HOUR)));
    for _ in 0..2 {
        sleep(ms(5));
        poll_once(&mut reaper);
    }
    assert_eq!((due(&reaper), reaper.due_at(silent)), (after_iteration, silent_due));
}

#[test]
fn pop_idle_defers_each_token_for_its_own_limit_or_max_hold() {
    let interrupted = Err(io::ErrorKind::Interrupted.into());
    for (max_hold, expected_second) in [(HOUR, ms(400)), (ms(150), ms(150))] {
        let (mut reaper, start) = (IdleReaper::new(ms(400)).max_hold(max_hold), Instant::now());
        let [long, short] = [0, 1].map(Token);
        [long, short].into_iter().for_each(|token| reaper.watch(token, start));
        reaper.set_limit(short, ms(40), start + ms(370));
        let mut reported = Vec::new();
        while !reaper.is_empty() {
            assert!(
                start.elapsed() < crate::MAX_LATENESS,
                "a loop that never catches up must still reap"
            );
            reaper.polled(Instant::now(), &interrupted, &Events::with_capacity(8));
            reported.extend(reaper.pop_idle(Instant::now()).map(|token| (token, start.elapsed())));
            sleep(ms(1));
        }
        assert_eq!([reported[0].0, reported[1].0], [short, long]);
        assert!(reported[0].1 >= ms(410 + 40) && reported[1].1 >= ms(400) + expected_second);
    }
}

#[test]
fn max_hold_of_zero_disables_deferral() {
    let (mut reaper, start) = (IdleReaper::new(ms(10)).max_hold(Duration::ZERO), Instant::now());
    reaper.watch(Token(1), start);
    poll_once(&mut reaper);
    assert_eq!(reaper.pop_idle(start + HOUR), Some(Token(1)));

    let builders =
        [Builder::new(), Builder::new().max_hold(ms(0)), Builder::new().forgive_stalls(false)];
    let fired = builders.map(|builder| {
        let (timers, mut shards) = builder.shards(1).build().unwrap();
        timers.schedule(0, HOUR, ()).unwrap();
        shards[0]
            .poll(&mut Poll::new().unwrap(), &mut Events::with_capacity(8), Some(ms(0)))
            .unwrap();
        shards[0].pop_expired(start + 2 * HOUR).is_some()
    });
    assert_eq!(fired, [false, true, true]);
}
