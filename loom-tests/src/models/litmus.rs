//! Litmus tests: the modelled atomics allow exactly the outcomes that the memory model allows.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};

use super::{explore, race};
use crate::sys::sync::{AtomicBool, AtomicU64, fence};

models![store_load_order_requires_seq_cst_on_both_threads, load_races_with_load_then_store];

/// The orderings of one thread's store, optional fence, and load.
type ThreadOrderings = (Ordering, Option<Ordering>, Ordering);

fn store_load_order_requires_seq_cst_on_both_threads() {
    let strong: [ThreadOrderings; 2] = [(SeqCst, None, SeqCst), (Relaxed, Some(SeqCst), Relaxed)];
    let weak: [ThreadOrderings; 3] =
        [(Release, None, SeqCst), (SeqCst, None, Acquire), (Release, Some(Acquire), SeqCst)];
    for one in strong {
        for other in strong.into_iter().chain(weak) {
            let mut outcomes = vec![(true, true), (true, false), (false, true)];
            outcomes.extend(weak.contains(&other).then_some((false, false)));
            explore(3, outcomes, move || {
                let (x, y) = (AtomicBool::new(false), AtomicBool::new(false));
                race(|| store_then_load(&x, &y, one), || store_then_load(&y, &x, other))
            });
        }
    }
}

fn store_then_load(
    own: &AtomicBool,
    other: &AtomicBool,
    (store, fence_order, load): ThreadOrderings,
) -> bool {
    own.store(true, store);
    if let Some(order) = fence_order {
        fence(order);
    }
    other.load(load)
}

fn load_races_with_load_then_store() {
    explore(3, [0, 1], || {
        let x = AtomicU64::new(0);
        race(|| x.load(Relaxed), || x.store(x.load(Relaxed) + 1, Relaxed)).0
    });
}
