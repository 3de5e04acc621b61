//! A timer that races with a shutdown is exactly one of rejected, cancelled, fired or returned.

use super::fixture::{Caller, ModelOwner, build_engine, ms};
use super::{explore, race};
use crate::Shard;
use crate::shard::Drain;

models![
    schedule_races_with_shutdown,
    grow_races_with_shutdown,
    cancel_races_with_shutdown,
    drain_races_with_firing,
];

pub(super) fn shut_down(owner: ModelOwner<Shard<char>>) -> String {
    owner.shard.shutdown().iter().map(|timer| timer.value).collect()
}

/// Returns the value if the schedule was rejected.
fn try_schedule(caller: &Caller) -> Option<char> {
    caller.0.schedule(0, ms(10), 'b').err().map(|error| error.into_inner())
}

fn rejected_or_returned() -> [(Option<char>, String); 2] {
    [(Some('b'), "".into()), (None, "b".into())]
}

fn schedule_races_with_shutdown() {
    explore(3, rejected_or_returned(), || {
        let (caller, owner) = build_engine();
        caller.cancel(caller.schedule(10, 'a'));
        race(|| try_schedule(&caller), || shut_down(owner))
    });
}

/// The scan must also find the segment and the page that the schedule adds.
fn grow_races_with_shutdown() {
    explore(2, rejected_or_returned(), || {
        let (caller, owner) = build_engine();
        race(|| try_schedule(&caller), || shut_down(owner))
    });
}

fn cancel_races_with_shutdown() {
    explore(3, [(Some('a'), "".into()), (None, "a".into())], || {
        let (caller, owner) = build_engine();
        let key = caller.schedule(10, 'a');
        race(|| caller.cancel(key), || shut_down(owner))
    });
}

/// A handler shuts its engine down while another shard's thread is still running.
fn drain_races_with_firing() {
    explore(3, [(1, "".into()), (0, "a@10".into())], || {
        let (caller, mut owner) = build_engine();
        let shard = caller.schedule(10, 'a').shard();
        let (drained, ()) =
            race(|| Drain::new(&caller.0.shared, [shard]).count(), || owner.poll(10));
        (drained, owner.run_to_end())
    });
}
