//! Resident memory at a spike of tokens, and five seconds after it.

use std::time::{Duration, Instant};

use mio::Token;
use shardwheel::IdleReaper;

const PEAK_TOKEN_COUNT: usize = 1_000_000;
const REMAINING_TOKEN_COUNT: usize = 1000;

pub fn run() {
    let resident = || memory_stats::memory_stats().expect("the OS reports memory").physical_mem;
    for (name, stride) in [("dense", 1), ("sparse", usize::MAX / PEAK_TOKEN_COUNT)] {
        let (before, start) = (resident(), Instant::now());
        let megabytes = || resident().saturating_sub(before) as f64 / 1e6;
        let mut reaper = IdleReaper::new(Duration::from_secs(60));
        (0..PEAK_TOKEN_COUNT).for_each(|n| reaper.watch(Token(n * stride), start));
        let peak = megabytes();
        (REMAINING_TOKEN_COUNT..PEAK_TOKEN_COUNT)
            .for_each(|n| assert!(reaper.forget(Token(n * stride))));
        for millis in 0..5000 {
            assert_eq!(reaper.pop_idle(start + Duration::from_millis(millis)), None);
        }
        println!(
            "{name}: {peak:.1} MB for {PEAK_TOKEN_COUNT} tokens, then {:.1} MB for {REMAINING_TOKEN_COUNT}",
            megabytes()
        );
    }
}
