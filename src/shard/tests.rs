//! Tests that simulate a caller paused inside an operation, by calling its steps separately.
//!
//! The slab and the ring have their own tests of this kind.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::slot_state::SlotState;
use super::{Tag, ValueGuard};
use crate::util::Tick;
use crate::{Builder, Key, ManualClock, Shard, Timers};

const PAUSED: &str = "paused";
const OTHER: &str = "other";

struct ShardFixture {
    timers: Timers<&'static str>,
    shard: Shard<&'static str>,
    wake_count: Arc<AtomicUsize>,
}

impl ShardFixture {
    /// Builds one shard with one page, whose owner is parked without a timeout.
    fn new() -> Self {
        let builder = Builder::new().shards(1).max_timers(2).clock(ManualClock::new());
        let (timers, mut shards) = builder.build().unwrap();
        let (mut shard, wake_count) = (shards.remove(0), Arc::new(AtomicUsize::new(0)));
        let counter = Arc::clone(&wake_count);
        shard.wake_with(move || _ = counter.fetch_add(1, Relaxed));
        timers.shared.grow(shard.id()).unwrap();
        assert_eq!(shard.next_timeout(timers.now()), None);
        Self { timers, shard, wake_count }
    }

    /// Runs `schedule` up to and including the CAS that arms the slot.
    fn arm_without_notifying(&self, tick: u64) -> (Key, SlotState) {
        let (shared, shard) = (&self.timers.shared, self.shard.id());
        assert!(shared.try_acquire_permit());
        let (slot, state) = shared.slab(shard).insert(PAUSED, Tick(tick), Tag::NONE).unwrap();
        (shared.issuer.key(shard, slot, state.generation()), state)
    }

    /// Completes the `schedule` that `arm_without_notifying` began.
    fn send_notification(&self, (key, state): (Key, SlotState)) {
        self.timers.shared.notify(key.shard(), key.slot(), state);
    }

    fn pop(&mut self, tick: u64) -> Option<&'static str> {
        self.shard
            .pop_expired(self.timers.shared.scale.instant(Tick(tick)))
            .map(|timer| timer.value)
    }

    /// Asserts that the owner was unparked once, parks until tick 10, and then delivers `value`.
    #[track_caller]
    fn assert_fires_on_time(&mut self, value: &'static str) {
        assert_eq!(self.wake_count.load(Relaxed), 1);
        assert_eq!(self.shard.next_timeout(self.timers.now()), Some(Duration::from_millis(10)));
        assert_eq!([self.pop(9), self.pop(10), self.pop(10)], [None, Some(value), None]);
    }

    fn assert_other_timer_fires_on_time(&mut self) {
        self.timers.schedule(7, Duration::from_millis(10), OTHER).unwrap();
        self.assert_fires_on_time(OTHER);
    }
}

#[test]
fn schedule_paused_after_acquiring_permit_delays_no_other_timer() {
    let mut fixture = ShardFixture::new();
    assert!(fixture.timers.shared.try_acquire_permit());
    fixture.assert_other_timer_fires_on_time();
}

#[test]
fn schedule_paused_before_notifying_delays_and_loses_no_timer() {
    let mut fixture = ShardFixture::new();
    let notification = fixture.arm_without_notifying(5);
    fixture.assert_other_timer_fires_on_time();

    fixture.send_notification(notification);
    assert_eq!([fixture.pop(10), fixture.pop(10)], [Some(PAUSED), None]);
}

#[test]
fn reset_does_not_rely_on_unsent_notification() {
    let mut fixture = ShardFixture::new();
    let (key, _never_sent) = fixture.arm_without_notifying(5);
    assert!(fixture.timers.reset(key, Duration::from_millis(10)));
    fixture.assert_fires_on_time(PAUSED);
}

#[test]
fn notify_after_slot_reuse_does_not_affect_next_timer() {
    let mut fixture = ShardFixture::new();
    let notification @ (key, _) = fixture.arm_without_notifying(5);
    assert_eq!(fixture.timers.cancel(key), Some(PAUSED));
    let next = fixture.timers.schedule(7, Duration::from_millis(10), OTHER).unwrap();
    assert_eq!(next.slot(), key.slot());
    fixture.send_notification(notification);
    fixture.assert_fires_on_time(OTHER);
}

#[test]
fn schedule_during_stop_returns_value_to_caller_or_shutdown() {
    let fixture = ShardFixture::new();
    let [first, second] = [(); 2].map(|()| fixture.arm_without_notifying(5).0);
    fixture.timers.stop();
    assert_eq!(fixture.timers.shared.withdraw(first).unwrap_err().into_inner(), PAUSED);
    assert_eq!(Vec::from_iter(fixture.shard.shutdown().iter().map(|timer| timer.key)), [second]);
    assert_eq!(fixture.timers.shared.withdraw(second), Ok(second));
}

#[test]
fn pop_reports_original_deadline_after_late_notification() {
    let mut fixture = ShardFixture::new();
    let notification = fixture.arm_without_notifying(5);
    assert_eq!(fixture.pop(10), None);
    fixture.send_notification(notification);
    let scale = fixture.timers.shared.scale;
    assert_eq!(
        fixture.shard.pop_expired(scale.instant(Tick(10))).unwrap().deadline,
        scale.instant(Tick(5))
    );
}

#[test]
fn schedule_does_not_unpark_running_owner() {
    let mut fixture = ShardFixture::new();
    fixture.shard.owner.driver.mark_running();
    fixture.timers.schedule(7, Duration::from_millis(10), OTHER).unwrap();
    assert_eq!(fixture.wake_count.load(Relaxed), 0);
}

impl ShardFixture {
    /// Runs `racing_call` after the owner finds a timer due at tick 5, and asserts that the owner's
    /// CAS to deliver it then fails.
    #[track_caller]
    fn race_with_delivery(&mut self, racing_call: impl FnOnce(&Timers<&'static str>, Key)) {
        self.timers.schedule(7, Duration::from_millis(5), OTHER).unwrap();
        let mut racing_call = Some(racing_call);
        let event = self.shard.owner.driver.pop(crate::util::Nanos::from_millis(5), |due| {
            assert_eq!(due.min_tick(), Tick(6));
            racing_call.take().unwrap()(&self.timers, due.key());
            due.deliver()
        });
        assert!(event.is_none() && racing_call.is_none());
    }
}

#[test]
fn reset_during_delivery_registers_timer_again() {
    let mut fixture = ShardFixture::new();
    fixture.race_with_delivery(|timers, key| assert!(timers.reset(key, Duration::from_millis(9))));
    assert_eq!([fixture.pop(8), fixture.pop(9)], [None, Some(OTHER)]);
}

#[test]
fn cancel_during_delivery_leaves_slot_reusable() {
    let mut fixture = ShardFixture::new();
    fixture.race_with_delivery(|timers, key| assert_eq!(timers.cancel(key), Some(OTHER)));
    fixture.timers.schedule(7, Duration::from_millis(9), OTHER).unwrap();
    assert_eq!([fixture.pop(8), fixture.pop(9)], [None, Some(OTHER)]);
}

#[test]
fn borrow_during_delivery_delays_firing_until_guard_drops() {
    let mut fixture = ShardFixture::new();
    let mut guard = None;
    fixture.race_with_delivery(|timers, key| {
        guard = ValueGuard::borrow(&timers.shared, key).map(ValueGuard::detach)
    });
    assert!(ValueGuard::borrow(&fixture.timers.shared, guard.as_ref().unwrap().key()).is_none());
    assert_eq!(fixture.pop(9), None);
    drop(guard);
    assert_eq!(fixture.pop(9), Some(OTHER));
}

#[test]
fn update_all_changes_only_pending_timers() {
    let mut fixture = ShardFixture::new();
    let schedule = |value| fixture.timers.schedule(7, Duration::from_secs(1), value).unwrap();
    let [_, ended] = [OTHER, PAUSED].map(schedule);
    fixture.timers.cancel(ended);
    fixture
        .timers
        .shared
        .update_all(fixture.shard.id(), |state, _| Some(state.with_tick(Tick(10))));
    assert_eq!([fixture.pop(9), fixture.pop(10), fixture.pop(10)], [None, Some(OTHER), None]);
}
