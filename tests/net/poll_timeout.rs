//! The timeout that `poll` uses.

use std::io::ErrorKind;
use std::thread::sleep;
use std::time::{Duration, Instant};

use mio::{Events, Poll, Token};
use shardwheel::IdleReaper;

use crate::fixture::{IdleReaperLoop, Reaper, Server, ShardReaper};
use crate::{MAX_LATENESS, ms};

fn assert_poll_duration<R: Reaper>() {
    let Server { mut reaper, mut poll, mut events, .. } = Server::<R>::new(ms(100), 8);
    let started_at = Instant::now();
    reaper.poll(&mut poll, &mut events, Some(ms(50)));
    assert!((ms(50)..MAX_LATENESS).contains(&started_at.elapsed()));

    for bound in [None, Some(Duration::MAX), Some(ms(u64::MAX))] {
        let started_at = Instant::now();
        reaper.watch(Token(1), started_at);
        reaper.poll(&mut poll, &mut events, bound);
        assert_eq!(reaper.pop(Instant::now()), Some(Token(1)));
        assert!((ms(100)..MAX_LATENESS).contains(&started_at.elapsed()));
    }
}

#[test]
fn poll_sleeps_until_deadline_or_bound() {
    assert_poll_duration::<IdleReaperLoop<false>>();
    assert_poll_duration::<ShardReaper>();
}

#[test]
fn poll_error_names_zero_event_capacity() {
    let (mut poll, mut events) = (Poll::new().unwrap(), Events::with_capacity(0));
    let error = IdleReaper::new(ms(1)).poll(&mut poll, &mut events, None).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(error.to_string().contains("capacity"), "{error}");
}

#[test]
fn next_timeout_ends_deferral() {
    let (mut poll, mut events) = (Poll::new().unwrap(), Events::with_capacity(8));
    let mut reaper = IdleReaper::new(Duration::from_secs(60));
    reaper.watch(Token(1), Instant::now());
    reaper.poll(&mut poll, &mut events, Some(Duration::ZERO)).unwrap();
    let later = Instant::now() + Duration::from_secs(61);
    assert_eq!(reaper.pop_idle(later), None);
    assert_eq!(reaper.next_timeout(later), Some(Duration::ZERO));
    assert_eq!(reaper.pop_idle(later), Some(Token(1)));
}

#[test]
fn stall_in_every_iteration_still_expires_idle_token() {
    let Server { mut reaper, mut poll, mut events, .. } =
        Server::<IdleReaperLoop<false>>::new(ms(30), 8);
    let reaped = (0..5).find_map(|iteration| {
        reaper.poll(&mut poll, &mut events, Some(Duration::ZERO));
        let now = Instant::now();
        if iteration == 0 {
            reaper.watch(Token(1), now);
        }
        sleep(ms(20));
        reaper.pop(now)
    });
    assert_eq!(reaped, Some(Token(1)));
}
