//! `IdleReaper::touch` against `Wheel::reset_at`, on connections picked at random.
//!
//! Tokens and keys are stored beforehand in access order. The first column, the baseline of the
//! ratios, therefore excludes the lookup of a connection's key, which `touch` includes. The second
//! column looks the key up in an array, as a server with its own `Wheel` would.

use std::time::{Duration, Instant};

use mio::Token;
use shardwheel::{IdleReaper, Wheel};

use crate::{compute_median, run_interleaved};

const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const CALLS_PER_SLICE: usize = 1 << 20;
/// The time advances between batches, as it does between the iterations of an event loop.
const BATCH_SIZE: usize = 64;
const TIME_PER_BATCH: Duration = Duration::from_micros(10);
const ROUNDS: u32 = 15;

const NAMES: [&str; 6] =
    ["reset_at", "reset_at(keys[token])", "dense", "dense, own limit", "dense, deadline", "sparse"];

pub fn run(sizes: &[u32]) {
    println!("{:>10}{}", "tokens", NAMES.map(|name| format!("{name:>23}")).concat());
    for &size in sizes {
        let rounds = measure(size as usize);
        let format_cell = |variant| {
            let ratio = compute_median(&rounds, |nanos| nanos[variant] / nanos[0]);
            format!("{:>12.1} ns {ratio:>6.2}x", compute_median(&rounds, |nanos| nanos[variant]))
        };
        println!("{size:>10}{}", (0..NAMES.len()).map(format_cell).collect::<String>());
    }
}

fn measure(size: usize) -> Vec<[f64; NAMES.len()]> {
    let mut rng = fastrand::Rng::with_seed(size as u64);
    let mut now = Instant::now();
    let mut wheel = Wheel::new(now);
    let keys: Vec<_> = (0..size).map(|n| wheel.schedule_at(now + IDLE_TIMEOUT, Token(n))).collect();
    let deadline = Some(now + 100 * IDLE_TIMEOUT);
    // Sparse tokens are spaced as the addresses of boxed connections might be.
    let (dense, sparse) = ((0, 1), (usize::MAX / 2, 208));
    let configs = [
        (dense, IDLE_TIMEOUT, None),
        (dense, 2 * IDLE_TIMEOUT, None),
        (dense, IDLE_TIMEOUT, deadline),
        (sparse, IDLE_TIMEOUT, None),
    ];
    let mut reapers = configs.map(|((first, stride), limit, deadline)| {
        let (mut reaper, token) =
            (IdleReaper::new(IDLE_TIMEOUT), move |n| Token(first + n * stride));
        for token in (0..size).map(token) {
            reaper.watch(token, now);
            reaper.set_limit(token, limit, now);
            reaper.set_deadline(token, deadline);
        }
        (reaper, token)
    });
    run_interleaved(ROUNDS, |variant| {
        let indices = std::iter::repeat_with(|| rng.usize(..size)).take(CALLS_PER_SLICE);
        match variant {
            0 => measure_calls(indices.map(|n| keys[n]).collect(), &mut now, |key, _, deadline| {
                wheel.reset_at(key, deadline)
            }),
            1 => measure_calls(indices.collect(), &mut now, |n, _, deadline| {
                wheel.reset_at(keys[n], deadline)
            }),
            _ => {
                let (reaper, token) = &mut reapers[variant - 2];
                measure_calls(indices.map(token).collect(), &mut now, |token, now, _| {
                    reaper.touch(token, now)
                })
            }
        }
    })
}

/// Returns the nanoseconds per call. `call` receives an item, the current time and the new
/// deadline.
#[inline(never)]
fn measure_calls<T: Copy>(
    items: Vec<T>,
    now: &mut Instant,
    mut call: impl FnMut(T, Instant, Instant) -> bool,
) -> f64 {
    let start_time = Instant::now();
    for batch in items.chunks(BATCH_SIZE) {
        *now += TIME_PER_BATCH;
        let deadline = *now + IDLE_TIMEOUT;
        batch.iter().for_each(|&item| assert!(call(item, *now, deadline)));
    }
    start_time.elapsed().as_nanos() as f64 / items.len() as f64
}
