//! `IdleReaper` on times that the test chooses.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;
use mio::Token;
use shardwheel::{IdleEvent, IdleReaper, after};

use crate::{YEAR, ms};

const TICK: Duration = ms(1);

/// The expected state of one token. Times are offsets from the start.
struct Peer {
    limit: Duration,
    active: Duration,
    write_limit: Duration,
    sent: Duration,
    deadline: Option<Duration>,
    expired: bool,
}

impl Peer {
    /// The tick at which each event falls due.
    fn ticks(&self) -> [(u128, IdleEvent); 3] {
        let tick = |time: Duration| time.as_nanos().div_ceil(TICK.as_nanos());
        [
            (tick(self.deadline.unwrap_or(Duration::MAX)), IdleEvent::Deadline),
            (tick(self.active.saturating_add(self.limit)), IdleEvent::ReadIdle),
            (tick(self.sent.saturating_add(self.write_limit)), IdleEvent::WriteIdle),
        ]
    }

    fn next_event(&self) -> (u128, IdleEvent) {
        let first = self.ticks().into_iter().min_by_key(|&(tick, _)| tick).unwrap();
        if self.expired { (0, IdleEvent::Expired) } else { first }
    }

    fn tick(&self) -> u128 {
        self.next_event().0
    }
}

fn random_token(rng: &mut Rng) -> Token {
    let n = rng.usize(..40);
    // The middle strides straddle the edge of the array, which moves with the number of tokens.
    Token(rng.choice([n, n * 97, n * 509, n << 24, usize::MAX - n]).unwrap())
}

/// Longer than any backward step of the clock, so that no timer is set for a tick already polled.
fn random_duration(rng: &mut Rng) -> Duration {
    let micros = |rng: &mut Rng, upper_bound| Duration::from_micros(rng.u64(5_000..upper_bound));
    let spans = [micros(rng, 50_000), micros(rng, 500_000), micros(rng, 1 << 32), Duration::MAX];
    rng.choice(spans).unwrap()
}

fn check_against_model(seed: u64) -> usize {
    let rng = &mut Rng::with_seed(seed);
    let (start, default_limit) = (Instant::now(), random_duration(rng));
    let write_limit = if rng.bool() { Duration::MAX } else { random_duration(rng) };
    let mut reaper =
        IdleReaper::with_tick(default_limit, start, TICK).unwrap().with_write_limit(write_limit);
    let mut peers = BTreeMap::<Token, Peer>::new();
    let (mut clock, mut reaped) = (Duration::ZERO, 0);
    for _ in 0..4000 {
        let token = random_token(rng);
        let time = clock.saturating_sub(Duration::from_micros(rng.u64(..3) * rng.u64(..2000)));
        let (now, peer) = (start + time, peers.get_mut(&token));
        match rng.u8(..16) {
            0..=2 => {
                reaper.watch(token, now);
                let (active, sent, deadline, expired) = (time, time, None, false);
                peers.insert(
                    token,
                    Peer { limit: default_limit, active, write_limit, sent, deadline, expired },
                );
            }
            3..=5 => {
                let is_watched = peer.map(|peer| peer.active = peer.active.max(time)).is_some();
                assert_eq!(reaper.touch(token, now), is_watched, "seed {seed}");
            }
            6 => assert_eq!(reaper.forget(token), peers.remove(&token).is_some(), "seed {seed}"),
            7 => {
                let limit = if rng.bool() { default_limit } else { random_duration(rng) };
                let is_watched =
                    peer.map(|peer| (peer.limit, peer.active) = (limit, time)).is_some();
                assert_eq!(reaper.set_limit(token, limit, now), is_watched, "seed {seed}");
            }
            8 => {
                let deadline = rng.bool().then(|| time.saturating_add(random_duration(rng)));
                let is_watched = peer.map(|peer| peer.deadline = deadline).is_some();
                let at = deadline.map(|deadline| after(start, deadline));
                assert_eq!(reaper.set_deadline(token, at), is_watched, "seed {seed}");
            }
            9 => {
                let first = peers.values().map(Peer::tick).min().filter(|&tick| tick < 1 << 40);
                let wait = reaper.next_timeout(start + clock).unwrap_or(Duration::MAX);
                let upper_bound = first.map(|tick| ms(tick as u64).saturating_sub(clock));
                assert!(
                    upper_bound.is_none_or(|upper_bound| wait <= upper_bound),
                    "seed {seed}: next_timeout is too long"
                );
            }
            10 => {
                let is_watched = peer.map(|peer| peer.sent = peer.sent.max(time)).is_some();
                assert_eq!(reaper.sent(token, now), is_watched, "seed {seed}");
            }
            11 => {
                let limit = random_duration(rng);
                let is_watched =
                    peer.map(|peer| (peer.write_limit, peer.sent) = (limit, time)).is_some();
                assert_eq!(reaper.set_write_limit(token, limit, now), is_watched, "seed {seed}");
            }
            12 => {
                let is_watched = peer.map(|peer| peer.expired = true).is_some();
                assert_eq!(reaper.expire(token), is_watched, "seed {seed}");
            }
            _ => {
                let longest = if rng.u8(..100) == 0 { 1 << 31 } else { 4000 };
                clock += Duration::from_micros(rng.u64(..longest));
                // A caller may stop popping at any point.
                for _ in 0..rng.usize(1..50) {
                    let ticks = peers.values().map(Peer::tick);
                    let first = ticks.min().filter(|&tick| tick <= clock.as_millis());
                    let now = start + clock;
                    let popped = match rng.bool() {
                        true => reaper.pop_event(now).map(|(token, event)| (token, Some(event))),
                        false => reaper.pop_idle(now).map(|token| (token, None)),
                    };
                    assert_eq!(popped.map(|(token, _)| peers[&token].tick()), first, "seed {seed}");
                    let Some((token, event)) = popped else { break };
                    let peer = peers.remove(&token).unwrap();
                    assert!(event.is_none_or(|event| event == peer.next_event().1), "seed {seed}");
                    if event == Some(IdleEvent::WriteIdle) {
                        peers.insert(token, Peer { sent: clock, ..peer });
                    }
                    reaped += 1;
                }
            }
        }
        assert_eq!(reaper.len(), peers.len(), "seed {seed}");
        let horizon = start + 100 * YEAR;
        let due_at =
            peers.get(&token).map(|peer| after(start, ms(peer.tick().min(1 << 60) as u64)));
        let clamp_to_horizon = |at: Option<Instant>| at.map(|at| at.min(horizon));
        if peers.get(&token).is_some_and(|peer| peer.expired) {
            assert!(reaper.due_at(token).unwrap() <= start + clock, "seed {seed}");
        } else {
            assert_eq!(
                clamp_to_horizon(reaper.due_at(token)),
                clamp_to_horizon(due_at),
                "seed {seed}"
            );
        }
    }
    reaped
}

#[test]
fn calls_agree_with_model() {
    let reaped: usize = (0..100).map(check_against_model).sum();
    assert!(reaped > 10_000, "only {reaped} tokens were reaped");
}

#[test]
fn watch_with_huge_limit_neither_panics_nor_fires() {
    for huge in [Duration::MAX, ms(u64::MAX), 5 * YEAR] {
        let start = Instant::now();
        let mut reaper = IdleReaper::with_tick(huge, start, TICK).unwrap();
        (0..4).for_each(|n| reaper.watch(Token(n), start));
        assert!(reaper.set_limit(Token(1), huge - ms(1), start));
        assert!(reaper.set_deadline(Token(2), Some(after(start, huge))));

        let later = start + Duration::from_hours(24);
        assert!((0..4).all(|n| reaper.touch(Token(n), later)));
        assert_eq!(reaper.pop_idle(later), None);
        assert!(reaper.next_timeout(later).is_none_or(|wait| wait > YEAR));
        assert!(reaper.set_limit(Token(3), ms(10), later));
        assert_eq!(reaper.pop_idle(later + ms(9)), None);
        assert_eq!(reaper.pop_idle(later + ms(10)), Some(Token(3)));
        assert_eq!(reaper.pop_idle(later + 4 * YEAR), None);
        assert!(reaper.touch(Token(0), after(later, Duration::MAX)));
        assert!((0..3).all(|n| reaper.forget(Token(n))));
    }
}

#[test]
fn pop_idle_reports_zero_limit_and_past_deadline_at_next_tick() {
    let start = Instant::now();
    let mut reaper = IdleReaper::with_tick(Duration::ZERO, start, TICK).unwrap();
    let now = start + ms(100);
    assert_eq!(reaper.pop_idle(now), None);
    (0..2).for_each(|n| reaper.watch(Token(n), now));
    reaper.set_limit(Token(1), Duration::MAX, now);
    reaper.set_deadline(Token(1), Some(start));
    assert_eq!(reaper.pop_idle(now), None);
    assert_eq!(std::iter::from_fn(|| reaper.pop_idle(now + TICK)).count(), 2);
}

#[test]
fn set_deadline_expires_active_peer_unless_cleared() {
    let start = Instant::now();
    let mut reaper = IdleReaper::with_tick(ms(100), start, TICK).unwrap();
    let (slow_sender, finisher) = (Token(0), Token(1));
    for token in [slow_sender, finisher] {
        reaper.watch(token, start);
        reaper.set_deadline(token, Some(start + ms(1000)));
    }
    let mut reaped = Vec::new();
    for elapsed in 1..3000 {
        let now = start + ms(elapsed);
        reaper.touch(slow_sender, now);
        if elapsed < 500 {
            reaper.touch(finisher, now);
        } else if elapsed == 500 {
            reaper.set_deadline(finisher, None);
            reaper.set_limit(finisher, ms(2000), now);
        }
        reaped.extend(reaper.pop_idle(now).map(|token| (token, elapsed)));
    }
    assert_eq!(reaped, [(slow_sender, 1000), (finisher, 2500)]);
}

#[test]
fn sent_and_touch_restart_only_their_own_limits() {
    let start = Instant::now();
    let mut reaper = IdleReaper::with_tick(ms(100), start, TICK).unwrap().with_write_limit(ms(40));
    let (send_only, receive_only) = (Token(0), Token(1));
    [send_only, receive_only].into_iter().for_each(|token| reaper.watch(token, start));
    let mut events = Vec::new();
    for elapsed in 1..130 {
        let now = start + ms(elapsed);
        reaper.sent(send_only, now);
        reaper.touch(receive_only, now);
        events.extend(reaper.pop_event(now).map(|(token, event)| (elapsed, token, event)));
    }
    let ping = |elapsed| (elapsed, receive_only, IdleEvent::WriteIdle);
    assert_eq!(events, [ping(40), ping(80), (100, send_only, IdleEvent::ReadIdle), ping(120)]);
}

#[test]
fn next_timeout_splits_long_wait_to_allow_for_overshoot() {
    let start = Instant::now();
    let mut reaper = IdleReaper::with_tick(ms(10_000), start, TICK).unwrap();
    reaper.watch(Token(0), start);
    let (mut now, mut wakeups) = (start, 0);
    while reaper.pop_idle(now).is_none() {
        // As mio and a niced Linux process would stretch it.
        let wait = reaper.next_timeout(now).unwrap().as_micros().div_ceil(1000);
        now += ms(wait as u64).mul_f64(1.005);
        wakeups += 1;
    }
    assert!((ms(10_000)..ms(10_002)).contains(&(now - start)), "{:?}", now - start);
    assert!(wakeups <= 4, "{wakeups}");
}

#[test]
fn with_tick_error_names_invalid_tick() {
    let error = IdleReaper::with_tick(ms(1), Instant::now(), Duration::ZERO).unwrap_err();
    assert!(error.to_string().contains("tick"), "{error}");
}
