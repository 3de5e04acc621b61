//! The resident memory of an `IdleReaper`.
#![cfg(all(target_os = "linux", not(shardwheel_portable)))]

use std::time::Instant;

use mio::Token;
use shardwheel::IdleReaper;

use crate::support::process::{resident_bytes, run_in_child_process};
use crate::support::{HOUR, ms};

const CONNECTIONS: usize = 400_000;
/// The documented upper bound for each watched token.
const MAX_BYTES_PER_TOKEN: usize = 80;

#[test]
fn watch_of_sequential_tokens_stays_within_documented_memory() {
    run_in_child_process(|| {
        let mut tokens = Vec::from_iter((0..CONNECTIONS).map(Token));
        let (before, now) = (resident_bytes(), Instant::now());
        let (mut reaper, mut rng) = (IdleReaper::new(HOUR), fastrand::Rng::with_seed(1));
        tokens.iter().for_each(|&token| reaper.watch(token, now));
        for next in CONNECTIONS..20 * CONNECTIONS {
            let closed = std::mem::replace(&mut tokens[rng.usize(..CONNECTIONS)], Token(next));
            assert!(reaper.forget(closed));
            reaper.watch(Token(next), now);
            if next % CONNECTIONS == 0 {
                let bytes_per_token = resident_bytes().saturating_sub(before) / CONNECTIONS;
                assert!(
                    bytes_per_token <= MAX_BYTES_PER_TOKEN,
                    "{bytes_per_token} bytes each after {next} tokens"
                );
            }
        }
    });
}

#[test]
fn memory_is_released_after_spike_for_any_token_stride() {
    run_in_child_process(|| {
        for stride in [1, 2, 3, 8192, usize::MAX / CONNECTIONS] {
            let (before, start) = (resident_bytes(), Instant::now());
            let mut reaper = IdleReaper::new(HOUR);
            (0..CONNECTIONS).for_each(|n| reaper.watch(Token(n * stride), start));
            let bytes_per_token = (resident_bytes() - before) / CONNECTIONS;
            assert!(
                (30..=MAX_BYTES_PER_TOKEN).contains(&bytes_per_token),
                "stride {stride}: {bytes_per_token} bytes each"
            );
            (100..CONNECTIONS).for_each(|n| assert!(reaper.forget(Token(n * stride))));
            (0..5000).for_each(|n| assert_eq!(reaper.pop_idle(start + ms(n)), None));
            let remaining_bytes = resident_bytes().saturating_sub(before);
            assert!(remaining_bytes < 2 << 20, "stride {stride}: {remaining_bytes} bytes stay");
        }
    });
}
