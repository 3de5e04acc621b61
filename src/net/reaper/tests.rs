//! Tests of the cost of calls, counted in the tokens and timers that they visit.

use super::*;
use crate::Builder;
use crate::net::token_map::STEP_COUNT;

const LIMIT: Duration = Duration::from_secs(60);

fn count_steps<R>(work: impl FnOnce() -> R) -> usize {
    let before = STEP_COUNT.get();
    work();
    STEP_COUNT.get() - before
}

/// Watches, touches and forgets each token.
#[track_caller]
fn assert_few_steps(tokens: impl Iterator<Item = usize>, count: usize) {
    let tokens = Vec::from_iter(tokens.take(count).map(Token));
    let (mut reaper, now) = (IdleReaper::new(LIMIT), Instant::now());
    let calls: [fn(&mut IdleReaper, Token, Instant); 3] = [
        |reaper, token, now| reaper.watch(token, now),
        |reaper, token, now| assert!(reaper.touch(token, now)),
        |reaper, token, _| assert!(reaper.forget(token)),
    ];
    for call in calls {
        let costs =
            Vec::from_iter(tokens.iter().map(|&n| count_steps(|| call(&mut reaper, n, now))));
        let (total, max) = (costs.iter().sum::<usize>(), costs.iter().max().unwrap());
        assert!(total < 10 * count, "{} steps a call", total / count);
        assert!(*max < 20_000, "one call took {max} steps");
    }
}

#[test]
fn watch_takes_few_steps_for_tokens_routed_to_one_of_many_workers() {
    for workers in [48, 192] {
        let (timers, _shards) = Builder::new().shards(workers).build::<()>().unwrap();
        assert_few_steps((1 << 24..).filter(|&id| timers.shard_of(id as u64).index() == 5), 20_000);
    }
}

#[test]
fn watch_takes_few_steps_for_tokens_that_collide_under_common_hashes() {
    let (timers, _shards) = Builder::new().shards(1024).build::<()>().unwrap();
    assert_few_steps((1 << 24..).filter(|&id| timers.shard_of(id as u64).index() == 0), 5000);
    // Multiplying by this undoes Fibonacci hashing.
    const INVERSE: u64 = 0xF1DE_83E1_9937_733D;
    assert_few_steps((1..).map(|n: u64| n.wrapping_mul(INVERSE) as usize), 20_000);
    assert_few_steps((1..).map(|n| n << (usize::BITS - 16)), 20_000);
}

#[test]
fn rehash_moves_at_most_two_small_tables() {
    assert_few_steps((1 << 24..).step_by(208), 1_000_000);
}

#[test]
fn end_iteration_visits_only_the_active_connections() {
    let (mut poll, mut events) = (Poll::new().unwrap(), Events::with_capacity(8));
    let mut reaper = IdleReaper::new(LIMIT);
    (0..100_000).for_each(|n| reaper.watch(Token(n), Instant::now()));
    reaper.set_limit(Token(0), Duration::from_millis(20), Instant::now());
    for _ in 0..5 {
        let iteration = || {
            reaper.poll(&mut poll, &mut events, Some(Duration::ZERO)).unwrap();
            reaper.touch(Token(0), Instant::now());
            std::thread::sleep(Duration::from_millis(11));
        };
        let steps = count_steps(iteration);
        assert!(steps < 10, "{steps} steps");
    }
}

#[test]
fn touch_logs_no_more_than_the_connections_in_an_endless_iteration() {
    let (mut reaper, now) = (IdleReaper::new(LIMIT), Instant::now());
    reaper.begin_iteration();
    for n in 0..100_000 {
        reaper.watch(Token(n), now);
        reaper.touch(Token(n), now);
        reaper.forget(Token(n.wrapping_sub(100)));
    }
    let steps = count_steps(|| reaper.next_timeout(now));
    assert!((100..5000).contains(&steps), "{steps} steps");
}
