//! Threads that contend for a few leases in a `TimerMap`. No lease may have two holders.

use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{io, thread};

use fastrand::Rng;
use shardwheel::Builder;
use shardwheel::map::TimerMap;

use crate::common::print_row;
use crate::tracker::require;

const THREAD_COUNT: u64 = 3;
const LEASE_COUNT: usize = 2;
const LEASE_DURATION: Duration = Duration::from_micros(300);

/// A lease's last known holder, and a lower bound of its deadline.
type Grant = Mutex<Option<(u64, Instant)>>;

pub fn run_soak(
    builder: Builder,
    seed: u64,
    is_finished: impl Fn() -> bool + Sync,
) -> io::Result<()> {
    let engine = TimerMap::spawn(builder, |_, _, _| ())?;
    let (map, grants, is_finished) = (engine.map(), &Default::default(), &is_finished);
    let grant_count: u64 = thread::scope(|scope| {
        let spawn = |holder| {
            let rng = Rng::with_seed(seed.rotate_left(16) ^ holder);
            scope.spawn(move || contend_for_leases(map, grants, holder, rng, is_finished))
        };
        let threads = Vec::from_iter((0..THREAD_COUNT).map(spawn));
        threads.into_iter().map(|thread| thread.join().expect("a contender panicked")).sum()
    });
    print_row("leases granted", grant_count);
    Ok(())
}

/// Returns how many leases `holder` acquired.
fn contend_for_leases(
    map: &TimerMap<usize, u64>,
    grants: &[Grant; LEASE_COUNT],
    holder: u64,
    mut rng: Rng,
    is_finished: impl Fn() -> bool,
) -> u64 {
    let mut grant_count = 0;
    while !is_finished() {
        let (lease, deadline) = (rng.usize(..LEASE_COUNT), Instant::now() + LEASE_DURATION);
        match rng.u8(..4) {
            0 | 1 => match map.insert_if_absent(lease, LEASE_DURATION, holder) {
                Ok(true) => {
                    record_grant(&grants[lease], holder, deadline);
                    grant_count += 1;
                }
                Ok(false) => {}
                Err(_) => require(false, "a lease was refused with an error"),
            },
            2 => {
                if map.touch_if(&lease, |&id| id == holder) {
                    record_grant(&grants[lease], holder, deadline);
                }
            }
            _ => {
                grants[lease].lock().unwrap().take_if(|(id, _)| *id == holder);
                let released = map.remove_if(&lease, |&id| id == holder);
                require(
                    released.is_none_or(|id| id == holder),
                    "remove_if released another holder's lease",
                );
            }
        }
        if rng.u8(..32) == 0 {
            // A pause that may outlast this thread's leases.
            thread::sleep(LEASE_DURATION * rng.u32(..3));
        }
    }
    grant_count
}

/// Records that `holder` has the lease until `deadline`, and checks that no other thread has it.
fn record_grant(grant: &Grant, holder: u64, deadline: Instant) {
    let mut grant = grant.lock().unwrap();
    let now = Instant::now();
    if now < deadline {
        let previous = grant.replace((holder, deadline));
        let is_exclusive = previous.is_none_or(|(id, deadline)| id == holder || deadline <= now);
        require(is_exclusive, "a lease had two holders");
    }
}
