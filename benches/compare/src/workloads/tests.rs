//! Tests that the checks report faulty timers and accept correct ones.

use std::time::{Duration, Instant};

use super::expire::{Burst, CacheDelays, Expire, UniformDelays};
use super::heartbeat::Heartbeat;
use super::local_rpc::LocalRpc;
use super::throughput::MixedTimeout;
use crate::case::{Case, Faults};
use crate::contenders::expiry_log::{self, ExpiryLog};
use crate::contenders::{BTree, LocalBenchmark, LocalConfig, LocalTimer};

const CORRECT: u8 = 0;
const EARLY: u8 = 1;
const LOSSY: u8 = 2;
const DOUBLING: u8 = 3;

struct FaultyTimer<const FAULT: u8>(BTree<u64>);

impl<const FAULT: u8> LocalTimer for FaultyTimer<FAULT> {
    type Handle = u64;
    type Time = u64;

    fn new(config: LocalConfig) -> Self {
        Self(BTree::new(config))
    }

    fn to_time(&self, ticks: u64) -> u64 {
        ticks
    }

    fn schedule(&mut self, id: u64, deadline: u64) -> u64 {
        self.0.schedule(id, if FAULT == EARLY { deadline.saturating_sub(300) } else { deadline })
    }

    fn cancel(&mut self, id: u64, handle: u64) -> bool {
        // `LOSSY` reports success, so that the workload must detect the loss itself.
        self.0.cancel(id, handle) || FAULT == LOSSY
    }

    fn poll(&mut self, now: u64, mut fire: impl FnMut(u64)) {
        self.0.poll(now, |id| match (FAULT, id % 2) {
            (LOSSY, 0) => {}
            (DOUBLING, 0) => [id, id].into_iter().for_each(&mut fire),
            _ => fire(id),
        });
    }
}

fn measure_faults<J: LocalBenchmark, const FAULT: u8>() -> Faults {
    J::run::<FaultyTimer<FAULT>>(&Case::new_small()).faults
}

fn assert_detects_faults<J: LocalBenchmark>() {
    assert_eq!(measure_faults::<J, CORRECT>(), Faults::default());
    assert!(measure_faults::<J, LOSSY>().lost > 0);
    assert!(measure_faults::<J, DOUBLING>().any());
}

#[test]
fn run_detects_lost_and_duplicate_expiries() {
    assert_detects_faults::<Heartbeat>();
    assert_detects_faults::<LocalRpc<MixedTimeout>>();
    assert_detects_faults::<Expire<UniformDelays>>();
    assert_detects_faults::<Expire<CacheDelays>>();
    assert_detects_faults::<Burst>();
}

#[test]
fn run_detects_early_expiries() {
    assert!(measure_faults::<Heartbeat, EARLY>().early > 0);
    assert!(measure_faults::<Expire<UniformDelays>, EARLY>().early > 0);
    assert!(measure_faults::<Burst, EARLY>().early > 0);
}

#[test]
fn check_expiries_counts_each_fault_kind() {
    let record = ExpiryLog::open(6);
    let past = Instant::now();
    // Timer 0 is on time, 1 is early, 2 fires twice, 3 is lost, 4 fires but is not due, 5 stays
    // pending.
    [0, 1, 2, 2, 4].into_iter().for_each(expiry_log::record);
    let deadline = |id| {
        if id == 1 { past + Duration::from_hours(1) } else { past }
    };
    let (faults, lateness) = record.check_expiries(4, deadline);
    assert_eq!(faults, Faults { early: 2, lost: 1, doubled: 1 });
    assert_eq!(lateness.len(), 3);
}
